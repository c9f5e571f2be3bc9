// SPDX-License-Identifier: MPL-2.0
//! Commands that reach other nodes, other instances and launchers.

mod exec;
mod pmi;
mod proxy;
mod relay;
mod sproc;
mod uri;

use ferroflux_wire::proto::rexec::HELPER_COMMAND;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<exec::Exec>("exec"),
    Command::new::<exec::ExecHostArgs>(HELPER_COMMAND),
    Command::new::<sproc::Ps>("sproc ps"),
    Command::new::<sproc::SprocKillArgs>("sproc kill"),
    Command::new::<sproc::SprocWaitArgs>("sproc wait"),
    Command::new::<uri::Resolve>("uri"),
    Command::new::<proxy::Proxy>("proxy"),
    Command::new::<relay::RelayArgs>("relay"),
    Command::new::<pmi::PmiArgs>("pmi"),
];
