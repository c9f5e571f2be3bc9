// SPDX-License-Identifier: MPL-2.0
//! `flux shell-host`, which only a broker runs.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::json;

use crate::command::Run;

/// Internal: run the tasks of jobs for a broker
#[derive(clap::Parser)]
#[command(hide = true, after_help = "A broker starts this by itself, when its first job comes.")]
pub struct ShellHost {
    /// Only kill what the host with this process id, which has died, left running
    #[arg(long, value_name = "PID")]
    sweep: Option<u32>,
    /// What the host must know of its broker, as JSON
    #[arg(required_unless_present = "sweep", conflicts_with = "sweep")]
    settings: Option<String>,
}

impl Run for ShellHost {
    fn run(self) -> Result<ExitCode> {
        self.sweep.into_iter().for_each(ferroflux_shell::sweep_session);
        if let Some(settings) = self.settings {
            // `pkill flux` must spare the process that keeps the tasks, or else ends all that they have started.
            rustix::thread::set_name(c"shell-host")?;
            ferroflux_shell::run(json::parse(settings.as_bytes())?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
