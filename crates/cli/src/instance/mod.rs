// SPDX-License-Identifier: MPL-2.0
//! Commands that start instances, and that talk to the brokers themselves.

mod attr;
mod broker;
mod config;
mod event;
mod fluxion;
mod keygen;
mod log;
mod metrics;
mod module;
mod overlay;
mod ping;
mod pmix_client;
mod shutdown;
mod start;
mod system;
mod trace;
mod uptime;
mod version;

use anyhow::{Context, Result};
use ferroflux_client::Client;
use ferroflux_format::Rank;

use crate::command::Command;
use crate::control::targets;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<pmix_client::PmixClientArgs>(ferroflux_broker::PMIX_CLIENT_COMMAND),
    Command::new::<start::StartArgs>("start"),
    Command::new::<broker::BrokerArgs>("broker"),
    Command::new::<shutdown::ShutdownArgs>("shutdown"),
    Command::new::<keygen::Keygen>("keygen"),
    Command::new::<attr::AttrGetArgs>("getattr"),
    Command::new::<attr::AttrListArgs>("lsattr"),
    Command::new::<attr::AttrSetArgs>("setattr"),
    Command::new::<config::ConfigGetArgs>("config get"),
    Command::new::<config::Builtin>("config builtin"),
    Command::new::<config::ConfigSetArgs>("config set"),
    Command::new::<config::Unset>("config unset"),
    Command::new::<config::ConfigLoadArgs>("config load"),
    Command::new::<config::ConfigReloadArgs>("config reload"),
    Command::new::<event::Pub>("event pub"),
    Command::new::<event::Sub>("event sub"),
    Command::new::<log::LogDmesgArgs>("dmesg"),
    Command::new::<log::Logger>("logger"),
    Command::new::<module::ModuleLoadArgs>("module load"),
    Command::new::<module::ModuleReloadArgs>("module reload"),
    Command::new::<module::ModuleRemoveArgs>("module remove"),
    Command::new::<module::ModuleRemoveArgs>("module unload"),
    Command::new::<module::ModuleListArgs>("module list"),
    Command::new::<module::ModuleStatsArgs>("module stats"),
    Command::new::<module::ModuleDebugArgs>("module debug"),
    Command::new::<trace::Modules>("module trace"),
    Command::new::<trace::Links>("overlay trace"),
    Command::new::<overlay::OverlayStatusArgs>("overlay status"),
    Command::new::<overlay::Errors>("overlay errors"),
    Command::new::<overlay::OverlayLookupArgs>("overlay lookup"),
    Command::new::<overlay::ParentOf>("overlay parentof"),
    Command::new::<overlay::Disconnect>("overlay disconnect"),
    Command::new::<metrics::Metrics>("metrics"),
    Command::new::<ping::PingArgs>("ping"),
    Command::new::<uptime::Uptime>("uptime"),
    Command::new::<version::VersionArgs>("version"),
];

/// The level that `-v`, `-vv` or `--verbose=LEVEL` ask for.
fn verbosity(levels: &[u8]) -> u8 {
    levels.iter().copied().fold(0, u8::saturating_add)
}

/// The rank that a number or a host's name stands for.
fn rank_of(flux: &mut Client, name: &str) -> Result<Rank> {
    if let Ok(rank) = name.parse() {
        return Ok(rank);
    }
    let position = targets::hosts(flux)?
        .position(name)
        .with_context(|| format!("{name} is neither a rank nor a host"))?;
    Ok(Rank(position as u32))
}
