// SPDX-License-Identifier: MPL-2.0
//! `flux job timeleft`.

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ferroflux_client::Client;
use ferroflux_format::duration::Fsd;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::State;
use ferroflux_wire::proto::resource::SchedStatusGet;

use crate::command::Run;

/// Print how many whole seconds a job has left, or 4294967295 if it has no limit
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux run -t 10m flux job timeleft --human")]
pub struct TimeLeft {
    /// Print a duration with a unit, such as 1.5h
    #[arg(short = 'H', long)]
    human: bool,
    /// The job [default: the one that runs this command, or else the instance]
    #[arg(value_name = "JOBID")]
    id: Option<JobId>,
}

impl Run for TimeLeft {
    fn run(self) -> Result<ExitCode> {
        let own_job = || env::var("FLUX_JOB_ID").ok().map(|id| id.parse().context("FLUX_JOB_ID"));
        let id = self.id.map(Ok).or_else(own_job).transpose()?;
        let mut flux = Client::connect()?;
        let expiration = match id.map(|id| flux.job(id)).transpose()? {
            None => flux.call(&SchedStatusGet)?.all.expiration,
            Some(job) if job.state < State::Run => bail!("job {} has not started", job.id),
            Some(job) if job.state == State::Run => job.expiration,
            Some(_) => Some(Timestamp::now()),
        };
        let limit = expiration.filter(|time| *time != Timestamp::ZERO);
        let left = limit.map_or(Duration::MAX, |time| time.since(Timestamp::now()));
        if self.human {
            writeln!(io::stdout(), "{}", Fsd(left))?;
        } else {
            writeln!(io::stdout(), "{}", left.as_secs().min(u32::MAX.into()))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
