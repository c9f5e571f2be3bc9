// SPDX-License-Identifier: MPL-2.0
//! `flux job list`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_wire::proto::job_list::{AttributeSet, JobConstraint, JobFilter, Wanted};

use super::filter::{self, Statuses};
use crate::command::Run;
use crate::output::safe;

/// Print jobs as the listing service has them (RFC 43), a line of JSON each
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job list --states=inactive | jq .waitstatus")]
pub struct ListArgs {
    /// Print no more than N jobs; 0 is no limit
    #[arg(short, long, value_name = "N", default_value = "0")]
    count: usize,
    /// Only jobs with these states or results [default: pending,running]
    #[arg(short, long, value_name = "STATE,...")]
    states: Vec<Statuses>,
    /// The jobs of this user, or of `all` [default: your own]
    #[arg(short, long, value_name = "NAME|UID")]
    user: Option<String>,
    /// Include inactive jobs
    #[arg(short, long, conflicts_with = "states")]
    all_user: bool,
    /// Include inactive jobs, and those of every user
    #[arg(short = 'A', long, conflicts_with_all = ["states", "user"])]
    all: bool,
}

impl Run for ListArgs {
    fn run(self) -> Result<ExitCode> {
        let user = filter::of_user(if self.all { Some("all") } else { self.user.as_deref() })?;
        let default = if self.all || self.all_user {
            Statuses::ALL
        } else {
            Statuses::ACTIVE
        };
        let constraint = JobConstraint::And(vec![user, Statuses::union_or(&self.states, default).constraint()]);
        let wanted = Wanted::Filter(JobFilter {
            max_entries: self.count,
            constraint,
            ..JobFilter::default()
        });
        let mut out = BufWriter::new(io::stdout().lock());
        Client::connect()?.fetch_job_pages(wanted, false, |jobs| {
            for job in &jobs {
                safe::write_json(&mut out, &job.only(AttributeSet::default()))?;
            }
            anyhow::Ok(())
        })?;
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}
