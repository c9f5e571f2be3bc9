// SPDX-License-Identifier: MPL-2.0
//! `flux shell-host`, which only a broker runs.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::json;

use crate::command::Run;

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
