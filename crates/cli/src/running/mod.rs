// SPDX-License-Identifier: MPL-2.0
//! Commands for the tasks of running jobs.

mod exec;
mod guest;
mod host;
mod input;
mod multi_prog;
mod tasks;

use std::time::Duration;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_format::JobId;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<exec::Exec>("job exec"),
    Command::new::<tasks::Hostpids>("job hostpids"),
    Command::new::<tasks::Tasks>("job tasks"),
    Command::new::<multi_prog::MultiProg>("multi-prog"),
    Command::new::<guest::GuestShell>("guest-shell"),
    Command::new::<host::ShellHost>(ferroflux_wire::proto::shell::HostSettings::COMMAND),
];

/// Waits until a job has started, which may be past.
fn wait_for_start(flux: &mut Client, id: JobId, timeout: Option<Duration>) -> Result<()> {
    if flux.wait_event(id, "start", timeout)?.is_none() {
        bail!("job {id} ended before it started");
    }
    Ok(())
}
