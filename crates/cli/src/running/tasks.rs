// SPDX-License-Identifier: MPL-2.0
//! `flux job tasks` and `flux job hostpids`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ferroflux_client::Client;
use ferroflux_format::duration::Fsd;
use ferroflux_format::{Idset, JobId, json, text};
use ferroflux_job::{Attempt, AttemptNumber, JobRecord, WaitStatus};
use ferroflux_wire::Errno;
use ferroflux_wire::proto::exec::{ListTasks, TaskList};
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::shell::StartedTask;
use serde_json::json;

use super::{has_started, wait_for_start, wait_until};
use crate::command::Run;
use crate::control::targets;

/// List the tasks of a job that runs or has run: rank, host, process id, state and exit status
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job tasks $(flux job last)")]
pub struct RunningTasksArgs {
    /// Leave out the line of headings
    #[arg(short, long)]
    no_header: bool,
    /// Print a line of JSON for each task
    #[arg(long)]
    json: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl Run for RunningTasksArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let record = JobRecord::replay(&flux.job_key(self.id, MAIN_LOG)?)?;
        if !has_started(&record) {
            bail!(
                "job {} has not started{}",
                self.id,
                if record.has_ever_started() { " again" } else { "" }
            );
        }
        let tasks = match running_tasks(&mut flux, self.id, None)? {
            Some(tasks) => tasks,
            None => recorded_tasks(&mut flux, self.id, record.attempt_number())?,
        };
        let (hosts, mut out) = (hosts_of(&mut flux, &tasks)?, BufWriter::new(io::stdout().lock()));
        let width = hosts.iter().map(String::len).fold("HOST".len(), usize::max);
        if !(self.no_header || self.json) {
            writeln!(out, "{:>6} {:width$} {:>8} {:7} EXIT", "RANK", "HOST", "PID", "STATE")?;
        }
        for (
            StartedTask {
                rank,
                broker,
                pid,
                status,
                ..
            },
            host,
        ) in tasks.into_iter().zip(hosts)
        {
            let state = status.map_or(
                "running",
                |status| if status.signal().is_some() { "killed" } else { "exited" },
            );
            let code = status.map(WaitStatus::exit_code);
            if self.json {
                let task = json!({
                    "rank": rank, "host": host, "broker_rank": broker, "pid": pid,
                    "state": state, "exit_code": code, "wait_status": status,
                });
                writeln!(out, "{task}")?;
            } else {
                let code = code.map_or("-".to_owned(), |code| code.to_string());
                writeln!(
                    out,
                    "{rank:>6} {:width$} {pid:>8} {state:7} {code}",
                    text::escape(&host)
                )?;
            }
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Print HOST:PID for each task of a job, waiting until they have all been started
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job hostpids --ranks=0 $(flux job last)")]
pub struct Hostpids {
    /// The text between the tasks; \n is a newline
    #[arg(short, long, value_name = "STRING", default_value = ",")]
    delimiter: String,
    /// Only these task ranks
    #[arg(short, long, value_name = "IDSET")]
    ranks: Option<Idset>,
    /// Give up after this time
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl Run for Hostpids {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, began, timeout) = (
            Client::connect()?,
            Instant::now(),
            self.timeout.map(|timeout| timeout.0),
        );
        wait_for_start(&mut flux, self.id, timeout)?;
        let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
        let Some(mut tasks) = running_tasks(&mut flux, self.id, left)? else {
            bail!("job {} has no running tasks", self.id)
        };
        if let Some(ranks) = &self.ranks {
            let missing = ranks.difference(&tasks.iter().map(|task| task.rank).collect());
            if !missing.is_empty() {
                bail!("job {} has no task {missing}", self.id);
            }
            tasks.retain(|task| ranks.contains(task.rank));
        }
        let hosts = hosts_of(&mut flux, &tasks)?;
        let pairs: Vec<_> = hosts
            .iter()
            .zip(&tasks)
            .map(|(host, task)| format!("{host}:{}", task.pid))
            .collect();
        writeln!(io::stdout(), "{}", pairs.join(&self.delimiter.replace("\\n", "\n")))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The tasks of a job that has started, unless it is over.
fn running_tasks(flux: &mut Client, id: JobId, timeout: Option<Duration>) -> Result<Option<Vec<StartedTask>>> {
    let pending = flux.send(&ListTasks { id })?;
    match flux.next_within(&pending, timeout) {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        other => Ok(other?.map(|list| list.tasks)),
    }
}

fn recorded_tasks(flux: &mut Client, id: JobId, number: AttemptNumber) -> Result<Vec<StartedTask>> {
    let none = || format!("job {id} has no tasks");
    // The list is stored before the finish is logged. A mock job, which may be far from that, has none.
    let jobspec: serde_json::Value = json::parse(&flux.job_key(id, "jobspec")?)?;
    if jobspec.pointer("/attributes/system/exec/test").is_some() {
        bail!("{}: it is a mock", none());
    }
    let has_ended =
        |record: &JobRecord| record.attempt_number() > number || record.attempt().is_some_and(Attempt::has_ended);
    let record = wait_until(flux, id, None, has_ended)?;
    if record.attempt_number() > number || record.will_run_again() {
        bail!("{}: it has just been requeued", none());
    }
    match flux.job_key(id, &format!("guest.{}", TaskList::KEY)) {
        Err(error) if error.errno == Errno::ENOENT => bail!("{}: none could be started", none()),
        list => Ok(json::parse::<TaskList>(&list?)
            .context("the job's list of tasks")?
            .tasks),
    }
}

fn hosts_of(flux: &mut Client, tasks: &[StartedTask]) -> Result<Vec<String>> {
    let hosts = targets::hosts(flux)?;
    Ok(tasks
        .iter()
        .map(|task| {
            hosts
                .get(task.broker.index())
                .unwrap_or_else(|| task.broker.to_string())
        })
        .collect())
}
