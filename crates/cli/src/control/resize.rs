// SPDX-License-Identifier: MPL-2.0
//! `flux job grow` and `flux job shrink`.

use std::io::{self, Write};
use std::num::NonZeroU32;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::JobId;
use ferroflux_wire::proto::job_manager;

use super::targets;
use crate::command::Run;

/// Add nodes to a running job, at once or not at all, and print their hosts
///
/// No task starts on them: use `flux job exec`.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job grow $FLUX_JOB_ID -N2")]
pub struct ResizeGrowArgs {
    /// How many more nodes; each gives the job what one of its own does
    #[arg(short = 'N', long, value_name = "N")]
    nodes: NonZeroU32,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl Run for ResizeGrowArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let hosts = targets::hosts(&mut flux)?;
        let added = flux
            .call(&job_manager::Grow {
                id: self.id,
                nnodes: self.nodes.get(),
            })?
            .ranks;
        writeln!(io::stdout(), "{}", targets::hosts_of(&added, &hosts))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// End a running job's tasks on some of its nodes, and give the nodes back
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job shrink $FLUX_JOB_ID 2-3\n  flux job shrink ƒ2x8Tq 'node[14-15]'")]
pub struct ResizeShrinkArgs {
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
    /// The nodes, as broker ranks or as hosts
    targets: String,
}

impl Run for ResizeShrinkArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let (ranks, all_known) = targets::ranks_of(&self.targets, &targets::hosts(&mut flux)?)?;
        ensure!(all_known, "the instance lacks a host of {}", self.targets);
        flux.call(&job_manager::Shrink { id: self.id, ranks })?;
        Ok(ExitCode::SUCCESS)
    }
}
