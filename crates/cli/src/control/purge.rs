// SPDX-License-Identifier: MPL-2.0
//! `flux job purge`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::JobSelector;
use ferroflux_format::duration::Fsd;
use ferroflux_wire::proto::job_manager::{self, GetStats, PurgeId};

use super::selection::{ChosenJobs, ENDED, IndexOption};
use crate::command::Run;

/// The most jobs that flux-core removes with one request.
const PORTABLE_BATCH: usize = 100;

/// Remove inactive jobs and their records for good
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job purge --age-limit=7d --force")]
pub struct PurgeArgs {
    /// Remove the jobs that have been inactive for longer than this
    #[arg(long, value_name = "DURATION")]
    age_limit: Option<Fsd>,
    /// Remove the oldest jobs until so many are left
    #[arg(long, value_name = "COUNT")]
    num_limit: Option<u32>,
    /// How many jobs one transaction removes
    #[arg(long, value_name = "COUNT", default_value_t = PORTABLE_BATCH, value_parser = parse_batch)]
    batch: usize,
    /// Do it; otherwise only count the jobs
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    index: IndexOption,
    /// Remove these jobs; @JOBID is the inactive jobs of an array
    #[arg(value_name = "JOBID", conflicts_with_all = ["age_limit", "num_limit"])]
    ids: Vec<JobSelector>,
}

fn parse_batch(text: &str) -> Result<usize> {
    Ok(text.parse::<std::num::NonZeroUsize>()?.get())
}

impl Run for PurgeArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, force, mut total) = (Client::connect()?, self.force, 0);
        let selection = self.index.select(&self.ids)?;
        let jobs = ChosenJobs::new("flux-job", &mut flux, &selection, &ENDED)?;
        let failures = jobs.request(&mut flux, |id| PurgeId { id, force }, |_, purged| total += purged.count)?;
        if failures > 0 && total == 0 {
            return Ok(ExitCode::FAILURE);
        }
        let request = job_manager::Purge {
            age_limit: self.age_limit.map_or(-1.0, |limit| limit.0.as_secs_f64()),
            num_limit: self.num_limit.map_or(-1, i64::from),
            batch: self.batch,
            force,
        };
        let mut more = self.ids.is_empty();
        while more {
            let count = flux.call(&request)?.count;
            total += count;
            more = force && count > 0;
        }
        let inactive = flux.call(&GetStats)?.inactive_jobs;
        if force {
            writeln!(io::stdout(), "purged {total} inactive jobs, {inactive} remaining")?;
        } else {
            writeln!(io::stdout(), "use --force to purge {total} of {inactive} inactive jobs")?;
        }
        Ok(u8::from(failures > 0).into())
    }
}
