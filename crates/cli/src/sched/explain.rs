// SPDX-License-Identifier: MPL-2.0
//! `flux job explain`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::text::escape;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{AttemptNumber, JobRecord, Outcome, Requeue, RequeueCause, State};
use ferroflux_sched::amount_in_words;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::{GetHolds, Hold};
use ferroflux_wire::proto::sched::{self, Explanation, Supply};
use serde::Serialize;
use serde_json::json;

use crate::command::Run;
use crate::output::{ending, safe, short_duration, when};

/// Say why a job waits, and how each of its attempts ended
///
/// For a job that waits for resources, it says which one is short, which nodes are ruled out, and which jobs are ahead.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job explain $(flux job last)")]
pub struct ExplainArgs {
    /// Print JSON
    #[arg(short, long)]
    json: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl Run for ExplainArgs {
    fn run(self) -> Result<ExitCode> {
        let (id, mut flux, mut out) = (self.id, Client::connect()?, io::stdout().lock());
        let (mut report, mut text, mut last_hosts) = (json!({"id": id}), Vec::new(), None);
        match flux.call(&sched::Explain { id }) {
            Ok(explanation) => {
                write_explanation(&mut text, &explanation)?;
                report = serde_json::to_value(explanation)?;
                report["state"] = State::Sched.name().into();
            }
            Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENOSYS) => {
                let job = flux.job(id)?;
                let reason = reason_outside_scheduler(&mut flux, &job, error.errno)?;
                match &reason {
                    Some(reason) => writeln!(text, "{id} waits: {}", escape(reason))?,
                    None => writeln!(text, "{id} is not waiting: its state is {}", job.state)?,
                }
                report["state"] = job.state.name().into();
                report["reason_pending"] = reason.into();
                last_hosts = job.nodelist;
            }
            Err(error) => return Err(error.into()),
        }
        let attempts = match flux.job_record(id) {
            // How another user's attempts ended is private.
            Err(error) if error.errno == Errno::EPERM => Vec::new(),
            job => ended_attempts(&job?, last_hosts),
        };
        if self.json {
            report["attempts"] = serde_json::to_value(attempts)?;
            safe::write_json(&mut out, &report)?;
        } else {
            out.write_all(&text)?;
            write_attempts(&mut out, &attempts)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Why a job waits that the scheduler has answered for with `errno`. It is `None` if the job does not wait.
fn reason_outside_scheduler(flux: &mut Client, job: &JobInfo, errno: Errno) -> Result<Option<String>> {
    if !job.state.is_pending() {
        return Ok(None);
    }
    let hold = match flux.call(&GetHolds { ids: vec![job.id] }) {
        // flux-core has no such topic, and only its listing tells.
        Err(error) if error.errno == Errno::ENOSYS => job.wait_reason(),
        holds => holds?.jobs.first().map(|(id, hold)| describe_hold(*id, hold)),
    };
    let otherwise = match errno {
        Errno::ENOSYS => "the scheduler has it, and does not explain itself",
        _ => "it has not been passed to the scheduler yet",
    };
    Ok(Some(hold.unwrap_or_else(|| otherwise.to_owned())))
}

/// The job manager's words, with a hint where the user can use one.
fn describe_hold(id: JobId, hold: &Hold) -> String {
    match hold {
        Hold::Held => format!("{hold}; `flux job urgency {id} default` releases it"),
        Hold::RetryDelay(time) => format!("{hold} until {}", date_of(*time)),
        Hold::TooLong(end) => format!(
            "{hold}, which ends at {}. It runs at a later start on this statedir, or once `flux update {id} \
             duration=TIME` has shortened its limit",
            date_of(*end)
        ),
        _ => hold.to_string(),
    }
}

/// A delay or a time limit can be so long that its end is beyond the calendar.
fn date_of(time: Timestamp) -> String {
    when::format(time.as_secs_f64(), "%F %T").unwrap_or_else(|| "a date beyond the year 9999".to_owned())
}

/// An attempt that has ended.
#[derive(Serialize)]
struct EndedAttempt {
    attempt: AttemptNumber,
    t_run: Timestamp,
    t_cleanup: Timestamp,
    /// Why the job went back to the queue, unless this was its last attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<RequeueCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodelist: Option<String>,
    #[serde(flatten)]
    outcome: Outcome,
    description: String,
}

/// The eventlog lacks the hosts of the last attempt, so `last_hosts` gives them.
fn ended_attempts(job: &JobRecord, last_hosts: Option<String>) -> Vec<EndedAttempt> {
    let requeued = |t_run, t_cleanup, requeue: &Requeue| EndedAttempt {
        attempt: requeue.attempt,
        t_run,
        t_cleanup,
        cause: Some(requeue.cause),
        nodelist: Some(requeue.nodelist.to_string()),
        outcome: requeue.outcome(),
        description: ending::requeue(requeue),
    };
    let mut attempts: Vec<_> = job
        .past_attempts()
        .iter()
        .map(|past| requeued(past.t_run, past.t_end, &past.requeue))
        .collect();
    if let (Some(last), Some(t_cleanup)) = (job.attempt(), job.t_cleanup()) {
        let outcome = job.outcome();
        let description = if outcome.is_success() {
            "completed".to_owned()
        } else {
            format!("ended the job: {}", ending::outcome(&outcome))
        };
        attempts.push(match &last.requeue {
            Some(requeue) => requeued(last.t_run, t_cleanup, requeue),
            None => EndedAttempt {
                attempt: job.attempt_number(),
                t_run: last.t_run,
                t_cleanup,
                cause: None,
                nodelist: last_hosts,
                outcome,
                description,
            },
        });
    }
    attempts
}

fn write_attempts(out: &mut impl Write, attempts: &[EndedAttempt]) -> io::Result<()> {
    if !attempts.is_empty() {
        writeln!(out)?;
    }
    for EndedAttempt {
        attempt,
        t_run,
        t_cleanup,
        nodelist,
        description,
        ..
    } in attempts
    {
        let start = date_of(*t_run);
        let runtime = short_duration(t_cleanup.since(*t_run).as_secs_f64());
        let hosts = nodelist
            .as_ref()
            .map(|hosts| format!(" on {hosts}"))
            .unwrap_or_default();
        writeln!(
            out,
            "{}",
            escape(&format!("Attempt {attempt} ({start}, {runtime}{hosts}) {description}"))
        )?;
    }
    Ok(())
}

fn write_explanation(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    let Explanation {
        reason,
        policy,
        resources,
        nodes,
        ruled_out,
        ahead_count,
        ahead,
    } = explanation;
    writeln!(out, "{} waits: {}", reason.id, escape(&reason.reason_pending))?;
    if let Some(start) = reason.t_estimate {
        let time = date_of(start);
        writeln!(
            out,
            "Its reservation starts at {time}, in {}.",
            short_duration(start.since(Timestamp::now()).as_secs_f64())
        )?;
    }
    writeln!(
        out,
        "\n{:<12} {:>10} {:>10} {:>10}",
        "RESOURCE", "NEEDED", "FREE", "TOTAL"
    )?;
    for Supply {
        kind,
        unit,
        needed,
        free,
        total,
    } in resources
    {
        let columns = [needed, free, total].map(|amount| amount_in_words(*amount, unit.as_deref().unwrap_or_default()));
        let columns = columns.map(|amount| format!(" {:>10}", escape(&amount))).concat();
        writeln!(
            out,
            "{:<12}{columns}{}",
            escape(kind),
            if needed > free { "  short" } else { "" }
        )?;
    }
    writeln!(out, "\n{:>6}  CONDITION", "NODES")?;
    for condition in ruled_out {
        writeln!(out, "{:>6}  {}", condition.nodes, escape(&condition.condition))?;
    }
    let left = nodes.saturating_sub(ruled_out.iter().map(|condition| condition.nodes).sum());
    writeln!(out, "{left:>6}  could take a part of the job now\n")?;
    let named = ahead.iter().map(JobId::to_string).collect::<Vec<_>>().join(" ");
    match ahead_count.map(|count| count.saturating_sub(ahead.len() as u64)) {
        None => {}
        Some(0) if ahead.is_empty() => writeln!(out, "No job is ahead of it.")?,
        Some(0) => writeln!(out, "Ahead of it: {named}")?,
        Some(more) => writeln!(out, "Ahead of it: {named} and {more} more")?,
    }
    writeln!(out, "The policy of its queue is {}.", escape(policy))
}
