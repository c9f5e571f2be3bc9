// SPDX-License-Identifier: MPL-2.0
//! `flux job explain`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::text::escape;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Priority, State};
use ferroflux_sched::amount_in_words;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::QueueStatus;
use ferroflux_wire::proto::sched::{self, Explanation, Supply};
use serde_json::json;

use crate::command::Run;
use crate::output::{safe, short_duration, when};

/// Say why a job waits: which resource is short, which nodes are ruled out, and which jobs are ahead
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job explain $(flux job last)")]
pub struct Explain {
    /// Print JSON
    #[arg(short, long)]
    json: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl Run for Explain {
    fn run(self) -> Result<ExitCode> {
        let (id, mut flux, mut out) = (self.id, Client::connect()?, io::stdout().lock());
        match flux.call(&sched::Explain { id }) {
            Ok(explanation) if self.json => {
                let mut object = serde_json::to_value(explanation)?;
                object["state"] = State::Sched.to_string().into();
                safe::write_json(&mut out, &object)?;
            }
            Ok(explanation) => write_explanation(&mut out, &explanation)?,
            Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENOSYS) => {
                let job = flux.job(id)?;
                let (state, reason) = (job.state.to_string(), reason_elsewhere(&mut flux, &job, error.errno)?);
                match reason {
                    _ if self.json => {
                        safe::write_json(&mut out, &json!({"id": id, "state": state, "reason_pending": reason}))?
                    }
                    Some(reason) => writeln!(out, "{id} waits: {}", escape(&reason))?,
                    None => writeln!(out, "{id} is not waiting: its state is {state}")?,
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Why a job waits of which the scheduler says nothing but `errno`, if it does wait.
fn reason_elsewhere(flux: &mut Client, job: &JobInfo, errno: Errno) -> Result<Option<String>> {
    Ok(Some(match job.state {
        State::Run | State::Cleanup | State::Inactive => return Ok(None),
        State::Depend if !job.dependencies.is_empty() => format!("it depends on {}", job.dependencies.join(", ")),
        State::Depend => "it has a dependency that is not met".to_owned(),
        State::New | State::Priority => "it has no priority yet".to_owned(),
        State::Sched if job.priority == Some(Priority::HELD) => {
            format!("it is held; `flux job urgency {} default` releases it", job.id)
        }
        State::Sched => match flux.call(&QueueStatus { name: job.queue.clone() })? {
            queue if !queue.start => {
                format!("its queue is stopped{}", queue.stop_reason.map_or(String::new(), |why| format!(" ({why})")))
            }
            _ if errno == Errno::ENOSYS => "no scheduler is loaded, or one that does not explain itself".to_owned(),
            _ => "it has not been passed to the scheduler yet".to_owned(),
        },
    }))
}

fn write_explanation(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    let Explanation { reason, policy, resources, nodes, ruled_out, ahead_count, ahead } = explanation;
    writeln!(out, "{} waits: {}", reason.id, escape(&reason.reason_pending))?;
    if let Some(start) = reason.t_estimate {
        let time = when::format(start.as_secs_f64(), "%F %T").unwrap_or_default();
        writeln!(
            out,
            "Its reservation starts at {time}, in {}.",
            short_duration(start.since(Timestamp::now()).as_secs_f64())
        )?;
    }
    writeln!(out, "\n{:<12} {:>10} {:>10} {:>10}", "RESOURCE", "NEEDED", "FREE", "TOTAL")?;
    for Supply { kind, unit, needed, free, total } in resources {
        let columns = [needed, free, total].map(|amount| amount_in_words(*amount, unit.as_deref().unwrap_or_default()));
        let columns = columns.map(|amount| format!(" {:>10}", escape(&amount))).concat();
        writeln!(out, "{:<12}{columns}{}", escape(kind), if needed > free { "  short" } else { "" })?;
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
