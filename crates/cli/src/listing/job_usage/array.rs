// SPDX-License-Identifier: MPL-2.0
//! `flux job usage @ID`: the jobs of an array that needed the most, and advice for a request that suits them all.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use ferroflux_client::Client;
use ferroflux_client::job::{JobId, JobInfo, JobResult, Timestamp};
use ferroflux_job::Exception;
use serde::Serialize;

use super::{AttemptUse, MIN_RUNTIME_FOR_CORES, TABLE, advise, measure};
use crate::control::selection::{ENDED, JobSelection, list_in_pages};
use crate::output::{Format, counted, safe};

/// The reason why a job is shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Extreme {
    Longest,
    Largest,
    Busiest,
    TimedOut,
    OutOfMemory,
}

impl Extreme {
    const ALL: [Extreme; 5] = [
        Self::Longest,
        Self::Largest,
        Self::Busiest,
        Self::TimedOut,
        Self::OutOfMemory,
    ];

    fn label(self) -> &'static str {
        match self {
            Self::Longest => "longest",
            Self::Largest => "largest",
            Self::Busiest => "busiest",
            Self::TimedOut => "timed out",
            Self::OutOfMemory => "out of memory",
        }
    }

    fn is_at_limit(self) -> bool {
        matches!(self, Self::TimedOut | Self::OutOfMemory)
    }

    /// The figure by which a job competes, unless it does not. Of the jobs that reached no limit, only those that
    /// completed show what they need.
    fn figure(self, job: &JobInfo) -> Option<f64> {
        let (runtime, memory) = (job.runtime(Timestamp::ZERO)?, job.max_rss.unwrap_or(0) as f64);
        let is_out_of_memory = || {
            let exception = job.fatal_exception();
            exception.is_some_and(|(kind, note)| Exception::fatal(kind, note).is_out_of_memory())
        };
        match (self, job.result?) {
            (Self::Longest, JobResult::Completed) | (Self::TimedOut, JobResult::Timeout) => Some(runtime),
            (Self::Largest, JobResult::Completed) => Some(memory),
            (Self::Busiest, JobResult::Completed) if runtime >= MIN_RUNTIME_FOR_CORES => Some(job.cpu_time? / runtime),
            (Self::OutOfMemory, JobResult::Failed) if is_out_of_memory() => Some(memory),
            _ => None,
        }
    }
}

/// The job with the largest figure of one kind.
#[derive(Serialize)]
struct ExtremeJob {
    id: JobId,
    /// How many jobs it was chosen from.
    njobs: usize,
    attempts: Vec<AttemptUse>,
    #[serde(skip)]
    ntasks: u64,
}

fn find_extremes(flux: &mut Client, selection: &JobSelection) -> Result<BTreeMap<Extreme, ExtremeJob>> {
    let ids = selection.resolve(flux, &ENDED)?;
    let mut leaders = BTreeMap::new();
    list_in_pages(flux, &ids, false, |jobs| {
        for job in &jobs {
            for extreme in Extreme::ALL {
                let Some(figure) = extreme.figure(job) else { continue };
                let (most, id, njobs) = leaders.entry(extreme).or_insert((figure, job.id, 0));
                *njobs += 1;
                if figure > *most {
                    (*most, *id) = (figure, job.id);
                }
            }
        }
        Ok(())
    })?;
    let mut extremes = BTreeMap::new();
    for (extreme, (_, id, njobs)) in leaders {
        let (attempts, _, ntasks) = measure(flux, id)?;
        extremes.insert(
            extreme,
            ExtremeJob {
                id,
                njobs,
                attempts,
                ntasks,
            },
        );
    }
    Ok(extremes)
}

/// While some jobs reach a limit, the advice is to raise it, and the jobs that completed are no reason to ask for less.
fn advise_array(extremes: &BTreeMap<Extreme, ExtremeJob>) -> Vec<String> {
    let at_limit = extremes.iter().filter(|(extreme, _)| extreme.is_at_limit());
    let advice: Vec<_> = at_limit
        .flat_map(|(_, job)| advise(&job.attempts, job.ntasks))
        .collect();
    if !advice.is_empty() {
        return advice;
    }
    // `advise` takes the most time and memory of all attempts, and the cores of the last, which here is the busiest.
    let attempts: Vec<_> = extremes.values().flat_map(|job| job.attempts.clone()).collect();
    advise(&attempts, extremes.values().last().map_or(1, |job| job.ntasks))
}

pub(super) fn report(flux: &mut Client, selection: &JobSelection, is_json: bool) -> Result<()> {
    let extremes = find_extremes(flux, selection)?;
    let (advice, mut out) = (advise_array(&extremes), io::stdout().lock());
    if is_json {
        let report = serde_json::json!({"extremes": extremes, "advice": advice});
        return Ok(safe::write_json(&mut out, &report)?);
    }
    ensure!(
        !extremes.is_empty(),
        "none of the jobs has completed or reached a limit, so their needs are not known"
    );
    let rows = extremes
        .iter()
        .filter_map(|(extreme, job)| Some((extreme, job, job.attempts.last()?)));
    let format = Format::<AttemptUse>::parse(TABLE)?;
    let columns = format.fit(rows.clone().map(|(.., attempt)| attempt), true)?;
    let mut line = format!("{:<13} {:>12} {:>12} ", "JOB", "AMONG", "JOBID");
    columns.header(&mut line)?;
    writeln!(out, "{line}")?;
    for (extreme, job, attempt) in rows {
        line = format!(
            "{:<13} {:>12} {:>12} ",
            extreme.label(),
            counted(job.njobs, "job"),
            job.id
        );
        columns.row(attempt, &mut line)?;
        writeln!(out, "{line}")?;
    }
    Ok(writeln!(out, "\nNext time, ask for {}", advice.join(" "))?)
}
