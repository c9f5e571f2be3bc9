// SPDX-License-Identifier: MPL-2.0
//! Commands for the tasks of running jobs.

mod exec;
mod guest;
mod host;
mod input;
mod multi_prog;
mod pmix;
mod tasks;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_format::JobId;
use ferroflux_job::{JobRecord, parse_eventlog};
use ferroflux_wire::proto::job_info::MAIN_LOG;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<exec::RunningExecArgs>("job exec"),
    Command::new::<tasks::Hostpids>("job hostpids"),
    Command::new::<tasks::RunningTasksArgs>("job tasks"),
    Command::new::<multi_prog::MultiProg>("multi-prog"),
    Command::new::<guest::GuestShellArgs>("guest-shell"),
    Command::new::<pmix::PmixServerArgs>(ferroflux_shell::PMIX_SERVER_COMMAND),
    Command::new::<host::ShellHostArgs>(ferroflux_wire::proto::shell::HostSettings::COMMAND),
];

/// Follows a job until `is_reached` holds for it or it is inactive, and returns its record then.
fn wait_until(
    flux: &mut Client,
    id: JobId,
    timeout: Option<Duration>,
    is_reached: impl Fn(&JobRecord) -> bool,
) -> Result<JobRecord> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut record = JobRecord::default();
    let mut log = flux.follow_log(id, MAIN_LOG)?;
    while let Some(lines) = log.next_before(flux, deadline)? {
        for event in parse_eventlog(&lines) {
            record.apply(&event?);
        }
        if is_reached(&record) {
            break;
        }
    }
    log.close(flux)?;
    Ok(record)
}

/// Whether the job's present attempt has started, and is not known to be followed by another.
fn has_started(record: &JobRecord) -> bool {
    record.attempt().is_some_and(|attempt| attempt.has_started) && !record.will_run_again()
}

/// Waits until a job has started, which may be past. The start of an attempt that was requeued does not count.
fn wait_for_start(flux: &mut Client, id: JobId, timeout: Option<Duration>) -> Result<()> {
    if !has_started(&wait_until(flux, id, timeout, has_started)?) {
        bail!("job {id} ended before it started");
    }
    Ok(())
}
