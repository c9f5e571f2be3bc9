// SPDX-License-Identifier: MPL-2.0
//! `flux shell-host`, which only a broker runs.

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{Timestamp, json};
use ferroflux_imp::cgroup::OwnCgroups;
use ferroflux_wire::proto::log::{Level, LogRecord};

use crate::command::Run;
use crate::control::targets::myself;

/// Internal: run the tasks of jobs for a broker
#[derive(clap::Parser)]
#[command(
    hide = true,
    after_help = "A broker starts this by itself, when its first job comes."
)]
pub struct ShellHostArgs {
    /// Only kill the processes that a dead host with this process id left running
    #[arg(long, value_name = "PID")]
    sweep: Option<u32>,
    /// The broker's settings for the host, as JSON
    #[arg(required_unless_present = "sweep", conflicts_with = "sweep")]
    settings: Option<String>,
}

impl Run for ShellHostArgs {
    fn run(self) -> Result<ExitCode> {
        // A sweep needs this too, since the cgroups of jobs are found below its own.
        enter_jobs_unit();
        if let Some(pid) = self.sweep {
            ferroflux_shell::sweep_session(pid);
        }
        if let Some(settings) = self.settings {
            // `pkill flux` must not match the tasks' parent, because they die with it.
            rustix::thread::set_name(c"shell-host")?;
            ferroflux_shell::run(json::parse(settings.as_bytes())?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Moves this process to the systemd unit that `FLUX_JOBS_UNIT` names, if it names one. Jobs are then in that unit.
///
/// systemd before 254 starts a service at the top of its cgroup. Version 2 forbids that while controllers are enabled
/// there for jobs, so a broker with jobs in its own unit could not be started again.
fn enter_jobs_unit() {
    if let Some(unit) = env::var_os("FLUX_JOBS_UNIT").filter(|unit| !unit.is_empty())
        && let Err(error) = OwnCgroups::find(myself()).move_to_sibling(unit.as_ref())
    {
        // The jobs can run all the same. The standard error of a shell host leads nowhere.
        let _ = log_error(format!("FLUX_JOBS_UNIT: jobs stay in the broker's unit: {error}"));
    }
}

fn log_error(text: String) -> Result<()> {
    let mut broker = Client::connect()?;
    let rank = broker.attr("rank")?.parse()?;
    broker.call(&LogRecord::new(
        Level::Error,
        Timestamp::now(),
        rank,
        "shell-host".into(),
        text,
    ))?;
    Ok(())
}
