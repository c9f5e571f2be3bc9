// SPDX-License-Identifier: MPL-2.0
//! `flux job kill` and `flux job killall`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobSelector, UserId};
use ferroflux_sys::signal;
use ferroflux_wire::proto::job_manager;

use super::raise::report;
use super::selection::{IndexOption, request_each};
use super::targets::{myself, parse_user};
use crate::command::Run;
use ferroflux_client::job::MemberStatus;

/// Send a signal to the tasks of running jobs
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job kill --signal=USR1 $(flux job last)")]
pub struct KillArgs {
    /// The signal, by name or number
    #[arg(short, long, default_value = "SIGTERM", value_parser = signal::parse)]
    signal: i32,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs; @JOBID is the running jobs of an array
    #[arg(required = true, value_name = "JOBID")]
    ids: Vec<JobSelector>,
}

impl Run for KillArgs {
    fn run(self) -> Result<ExitCode> {
        request_each(
            "flux-job",
            &self.index.select(&self.ids)?,
            &[MemberStatus::Running],
            |id| job_manager::Kill {
                id,
                signum: self.signal,
            },
        )
    }
}

/// Send a signal to all of a user's running jobs
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job killall -f --signal=STOP")]
pub struct KillAllArgs {
    /// The signal, by name or number
    #[arg(short, long, default_value = "SIGTERM", value_parser = signal::parse)]
    signal: i32,
    /// Whose jobs; the instance owner may say `all` [default: your own]
    #[arg(short, long, value_parser = parse_user)]
    user: Option<UserId>,
    /// Do it; otherwise only count the jobs
    #[arg(short, long)]
    force: bool,
}

impl Run for KillAllArgs {
    fn run(self) -> Result<ExitCode> {
        let userid = self.user.unwrap_or_else(myself);
        let request = job_manager::KillAll {
            dry_run: !self.force,
            userid,
            signum: self.signal,
        };
        report(Client::connect()?.call(&request)?, self.force.then_some("Signaled"))
    }
}
