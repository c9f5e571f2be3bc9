// SPDX-License-Identifier: MPL-2.0
//! `flux job requeue`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::JobSelector;
use ferroflux_wire::proto::job_manager::RequeueJob;

use super::selection::{IndexOption, request_each};
use crate::command::Run;
use ferroflux_client::job::MemberStatus;

/// End the tasks of running jobs, and put the jobs back in the queue under the same ids
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job requeue --hold ƒ2x8Tq\n  flux job requeue $FLUX_JOB_ID")]
pub struct RequeueArgs {
    /// Hold the jobs there, until `flux job urgency JOBID default` releases them
    #[arg(long)]
    hold: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs; @JOBID is the running jobs of an array
    #[arg(required = true, value_name = "JOBID")]
    ids: Vec<JobSelector>,
}

impl Run for RequeueArgs {
    fn run(self) -> Result<ExitCode> {
        request_each(
            "flux-job",
            &self.index.select(&self.ids)?,
            &[MemberStatus::Running],
            |id| RequeueJob { id, hold: self.hold },
        )
    }
}
