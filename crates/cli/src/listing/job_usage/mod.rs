// SPDX-License-Identifier: MPL-2.0
//! `flux job usage`: the measured use of each attempt of one job, and advice for its next request.

mod array;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ferroflux_client::{Client, Errno};
use ferroflux_format::{JobId, JobSelector, Timestamp, duration, size};
use ferroflux_job::{Event, JobRecord, JobResult, Outcome, RequeueCause, State, Usage};
use ferroflux_jobspec::{Demand, Jobspec, Resource, Summary, Totals};
use ferroflux_wire::job_updates::with_updates;
use ferroflux_wire::proto::exec::GetUsage;
use serde::Serialize;

use crate::command::Run;
use crate::control::selection::IndexOption;
use crate::output::{Column, Format, Row, Style, safe};

const TABLE: &str = "{attempt:>7} {status:<9} {runtime!F:>8} {time_limit!F:>8h} {cpu_time!F:>8h} {cores_used:>10.2fh} \
                     {ncores:>6} {max_rss:>8h} {memory:>8h}";

/// The room that advice leaves above the measured time and memory.
const TIME_MARGIN: f64 = 1.5;
const MEMORY_MARGIN: f64 = 1.25;
/// Memory is advised in multiples of this.
const MEMORY_STEP: u64 = 16 << 20;
/// The average load of a shorter run is mostly that of its start, and says nothing about its cores.
const MIN_RUNTIME_FOR_CORES: f64 = 1.0;

/// Compare the time, cores and memory that a job has used with its request, and say what to ask for next time
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job usage $(flux job last)")]
pub struct JobUsage {
    /// Print JSON
    #[arg(short, long)]
    json: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The job, or @JOBID for those of an array that needed the most
    #[arg(value_name = "JOBID")]
    id: JobSelector,
}

/// The limits that a job asked for.
#[derive(Clone, Copy, Default, Serialize)]
struct Requested {
    /// In seconds.
    time_limit: Option<f64>,
    /// The memory of each slot and of each node, in bytes.
    mem: Option<u64>,
    mem_per_node: Option<u64>,
    /// Whether the options for each task's cores and memory apply to it. They don't to a job that is sized by resource,
    /// nor to an instance, whose tasks are brokers.
    #[serde(skip)]
    is_sized_by_task: bool,
    /// Whether it asks for whole nodes, so that fewer cores for each task would free none.
    #[serde(skip)]
    has_whole_nodes: bool,
}

/// One line of the table.
#[derive(Clone, Default, Serialize)]
struct AttemptUse {
    attempt: usize,
    status: &'static str,
    runtime: f64,
    nnodes: u64,
    ncores: u64,
    #[serde(flatten)]
    usage: Option<Usage>,
    requested: Requested,
    /// How it ended, unless it still runs, or was stopped for a cause that says nothing about its needs.
    #[serde(skip)]
    outcome: Option<Outcome>,
}

impl AttemptUse {
    /// How many cores it kept busy, on average.
    fn cores_used(&self) -> Option<f64> {
        (self.runtime > 0.0).then_some(self.usage?.cpu_seconds() / self.runtime)
    }
}

impl Row for AttemptUse {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("attempt", "ATTEMPT", |row| row.attempt.into()),
        Column::new("status", "STATUS", |row| row.status.into()),
        Column::new("runtime", "TIME", |row| row.runtime.into()),
        Column::new("time_limit", "LIMIT", |row| row.requested.time_limit.into()),
        Column::new("cpu_time", "CPU-TIME", |row| row.usage.map(Usage::cpu_seconds).into()),
        Column::new("cores_used", "CORES-BUSY", |row| row.cores_used().into()),
        Column::new("ncores", "CORES", |row| row.ncores.into()),
        Column::new("max_rss", "MAX-RSS", |row| {
            row.usage.map(|usage| size::format(usage.max_rss)).into()
        }),
        Column::new("memory", "MEMORY", |row| match row.requested {
            Requested {
                mem: None,
                mem_per_node: Some(bytes),
                ..
            } => format!("{}/node", size::format(bytes)).into(),
            Requested { mem, .. } => mem.map(size::format).into(),
        }),
    ];
}

impl Run for JobUsage {
    fn run(self) -> Result<ExitCode> {
        let (selection, mut flux) = (self.index.select(&[self.id])?, Client::connect()?);
        let JobSelector::Job(id) = self.id else {
            return array::report(&mut flux, &selection, self.json).map(|()| ExitCode::SUCCESS);
        };
        let (mut attempts, requested, ntasks) = measure(&mut flux, id)?;
        let (advice, mut out) = (advise(&attempts, ntasks), io::stdout().lock());
        if self.json {
            let report = serde_json::json!({"id": id, "requested": requested, "attempts": attempts, "advice": advice});
            safe::write_json(&mut out, &report)?;
            return Ok(ExitCode::SUCCESS);
        }
        ensure!(!attempts.is_empty(), "job {} has not run, so nothing was measured", id);
        Format::parse(TABLE)?.write(
            &mut attempts,
            Style {
                header: true,
                ..Style::default()
            },
            &mut out,
        )?;
        if advice.is_empty() {
            writeln!(out, "\nNo attempt has completed, so the job may need more than this.")?;
        } else {
            writeln!(out, "\nNext time, ask for {}", advice.join(" "))?;
        }
        if let Some(option) = memory_if_one_process(&attempts) {
            writeln!(
                out,
                "If each task is a single process, {option} is enough. Several at once may need that much each."
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Requested {
    fn of(jobspec: &Jobspec) -> Self {
        let memory_in = |is_holder: fn(&Resource) -> bool| {
            let holder = Resource::walk(&jobspec.resources).find(|vertex| is_holder(vertex))?;
            let memory = holder.with.iter().find(|vertex| vertex.kind == Resource::MEMORY)?;
            Some(memory.count.min().saturating_mul(size::unit(memory.unit.as_deref()?)?))
        };
        let summary = Summary::of(jobspec);
        Requested {
            time_limit: Demand::of(jobspec).duration.map(|limit| limit.as_secs_f64()),
            mem: memory_in(Resource::is_slot),
            mem_per_node: memory_in(|vertex| vertex.kind == Resource::NODE),
            is_sized_by_task: !summary.runs_brokers && summary.tasks_per_node.or(summary.tasks_per_core).is_none(),
            has_whole_nodes: Totals::of(&jobspec.resources).whole_nodes,
        }
    }
}

/// A job's record, and the request of each of its past attempts, followed by the present one.
fn replay(flux: &mut Client, id: JobId) -> Result<(JobRecord, Vec<Requested>)> {
    let stored = flux.job_key_without_updates(id, "jobspec")?;
    let requested = |record: &JobRecord| -> Result<Requested> {
        let jobspec = with_updates("jobspec", stored.clone(), record)?;
        Ok(Requested::of(&Jobspec::from_stored_json(&jobspec)?))
    };
    let (mut record, mut requests) = (JobRecord::default(), Vec::new());
    for event in flux.job_events(id)? {
        // The limits of `--retry-grow` are recorded after the exception that ends an attempt, and are for the next.
        let ends_attempt = match &event.event {
            Event::Exception(exception) => exception.requeue.is_some(),
            other => matches!(other, Event::Requeue(_)),
        };
        if ends_attempt && requests.len() == record.past_attempts().len() {
            requests.push(requested(&record)?);
        }
        record.apply(&event);
    }
    requests.push(requested(&record)?);
    Ok((record, requests))
}

/// The use of each attempt, the job's present request, and its number of tasks.
fn measure(flux: &mut Client, id: JobId) -> Result<(Vec<AttemptUse>, Requested, u64)> {
    // The live figures are asked for first. If the attempt ends meanwhile, the listing has its final ones.
    let live = match flux.call(&GetUsage { id }) {
        Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENOSYS) => None,
        answer => Some(answer?),
    };
    let (job, now) = (flux.job(id)?, Timestamp::now());
    let (record, requests) = replay(flux, id)?;
    let present = requests.last().copied().unwrap_or_default();
    let mut attempts = Vec::new();
    for (attempt, span) in job.attempt_spans().enumerate() {
        let runtime = span.t_cleanup.unwrap_or(now).since(span.t_run).as_secs_f64();
        let mut row = AttemptUse {
            attempt,
            runtime,
            nnodes: span.nnodes,
            ncores: span.ncores,
            requested: requests.get(attempt).copied().unwrap_or(present),
            ..AttemptUse::default()
        };
        if let Some(past) = record.past_attempts().get(attempt) {
            row.status = "REQUEUED";
            row.usage = past.requeue.usage;
            // The end of the instance's allocation has the exception of a time limit too, but that is not the job's.
            row.outcome = (past.requeue.cause == RequeueCause::Failure).then(|| past.requeue.outcome());
        } else {
            let running = live
                .as_ref()
                .filter(|live| usize::from(live.attempt.0) == attempt)
                .map(|live| live.usage);
            let stored = job.cpu_time.zip(job.max_rss);
            row.status = job.status();
            row.usage = stored
                .map(|(time, max_rss)| Usage {
                    cpu_time: duration::saturating(time),
                    max_rss,
                })
                .or(running);
            row.outcome = (job.state != State::Run && record.outcome() != Outcome::default()).then(|| record.outcome());
        }
        attempts.push(row);
    }
    Ok((attempts, present, job.ntasks.unwrap_or(1).max(1)))
}

/// The options for the next submission.
///
/// Only a run that completed shows all that the job needs, so only that is a reason to ask for less. One that reached
/// a limit is a reason to double the limit.
fn advise(attempts: &[AttemptUse], ntasks: u64) -> Vec<String> {
    let Some((last, outcome)) = attempts.iter().rev().find_map(|row| Some((row, row.outcome.as_ref()?))) else {
        return Vec::new();
    };
    let time_option = |seconds: f64| format!("--time-limit={}m", (seconds / 60.0).ceil().max(1.0));
    let Requested {
        time_limit,
        mem,
        mem_per_node,
        is_sized_by_task,
        has_whole_nodes,
    } = last.requested;
    if outcome.result() == JobResult::Timeout {
        return vec![time_option(2.0 * time_limit.unwrap_or(last.runtime))];
    }
    if outcome
        .exception
        .as_ref()
        .is_some_and(|exception| exception.is_out_of_memory())
    {
        let limit = mem
            .map(|bytes| ("mem", bytes))
            .or(mem_per_node.map(|bytes| ("mem-per-node", bytes)));
        let limit = limit.or(last.usage.map(|usage| ("mem", usage.max_rss)));
        return limit
            .map(|(name, bytes)| memory_option(name, bytes.saturating_mul(2)))
            .into_iter()
            .collect();
    }
    if !outcome.is_success() {
        return Vec::new();
    }
    // A later attempt may have gone on from a checkpoint, so the job as a whole needs the most that any has used.
    let longest = attempts.iter().map(|row| row.runtime).fold(0.0, f64::max);
    let mut advice = vec![time_option(longest * TIME_MARGIN)];
    let Some(per_task) = memory_with_margin(attempts).filter(|_| is_sized_by_task) else {
        return advice;
    };
    if let Some(busy) = last.cores_used().filter(|_| last.runtime >= MIN_RUNTIME_FOR_CORES) {
        let cores_per_task = (busy / ntasks as f64).ceil().max(1.0) as u64;
        if !has_whole_nodes && cores_per_task < last.ncores / ntasks {
            advice.push(format!("--cores-per-task={cores_per_task}"));
        }
    }
    if mem.is_some() {
        advice.push(memory_option("mem", per_task));
    } else if mem_per_node.is_some() {
        let tasks_per_node = ntasks.div_ceil(last.nnodes.max(1));
        advice.push(memory_option("mem-per-node", per_task.saturating_mul(tasks_per_node)));
    }
    advice
}

/// The memory option for a completed job that asked for no memory, if each of its tasks is one process.
///
/// Such a job usually has no cgroup, so only the largest process of a task was measured. As a limit, that figure would
/// kill a task that runs several processes at once, so it is not a part of the advice.
fn memory_if_one_process(attempts: &[AttemptUse]) -> Option<String> {
    let last = attempts.last()?;
    let requested = last.requested;
    let may_ask = requested.is_sized_by_task && !requested.has_whole_nodes;
    let has_asked = requested.mem.or(requested.mem_per_node).is_some();
    if !may_ask || has_asked || !last.outcome.as_ref()?.is_success() {
        return None;
    }
    Some(memory_option("mem", memory_with_margin(attempts)?))
}

/// The peak memory of the largest task of any attempt, with some room.
fn memory_with_margin(attempts: &[AttemptUse]) -> Option<u64> {
    let max_rss = attempts.iter().filter_map(|row| Some(row.usage?.max_rss)).max()?;
    Some((max_rss as f64 * MEMORY_MARGIN) as u64)
}

fn memory_option(name: &str, bytes: u64) -> String {
    let bytes = bytes.div_ceil(MEMORY_STEP).max(1).saturating_mul(MEMORY_STEP);
    format!("--{name}={}M", bytes >> 20)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use ferroflux_job::{Exception, WaitStatus};

    use super::*;

    /// Two tasks with four cores and 1G each, which have kept three cores busy for ten minutes.
    fn attempt(status: Option<i32>, exception: Option<(&str, &str)>) -> AttemptUse {
        let exception = exception.map(|(kind, note)| Arc::new(Exception::fatal(kind, note)));
        AttemptUse {
            runtime: 600.0,
            nnodes: 1,
            ncores: 8,
            usage: Some(Usage {
                cpu_time: Duration::from_secs(1800),
                max_rss: 100 << 20,
            }),
            requested: Requested {
                time_limit: Some(3600.0),
                mem: Some(1 << 30),
                mem_per_node: None,
                is_sized_by_task: true,
                has_whole_nodes: false,
            },
            outcome: status.map(|status| Outcome {
                status: Some(WaitStatus(status)),
                exception,
            }),
            ..AttemptUse::default()
        }
    }

    fn advice(status: Option<i32>, exception: Option<(&str, &str)>) -> String {
        advise(&[attempt(status, exception)], 2).join(" ")
    }

    #[test]
    fn the_advice_adds_no_limit_on_memory_and_divides_no_whole_node() {
        let mut attempts = [attempt(Some(0), None)];
        assert_eq!(memory_if_one_process(&attempts), None);
        attempts[0].requested.mem = None;
        assert_eq!(advise(&attempts, 2), ["--time-limit=15m", "--cores-per-task=2"]);
        assert_eq!(memory_if_one_process(&attempts).unwrap(), "--mem=128M");
        attempts[0].requested.has_whole_nodes = true;
        assert_eq!(advise(&attempts, 2), ["--time-limit=15m"]);
        assert_eq!(memory_if_one_process(&attempts), None);
    }

    #[test]
    fn only_a_completed_run_is_a_reason_to_ask_for_less() {
        assert_eq!(advice(Some(0), None), "--time-limit=15m --cores-per-task=2 --mem=128M");
        assert_eq!(advice(Some(256), None), "");
        assert_eq!(advice(None, None), "");
    }

    #[test]
    fn a_limit_that_was_reached_is_doubled() {
        assert_eq!(advice(Some(14), Some(("timeout", ""))), "--time-limit=120m");
        assert_eq!(
            advice(Some(9), Some(("exec", "a process was killed for lack of memory"))),
            "--mem=2048M"
        );
    }
}
