// SPDX-License-Identifier: MPL-2.0
//! `flux job taskmap`: which tasks of a job run on which node (RFC 34).

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::job::EXEC_LOG;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Hostlist, JobId, Taskmap};
use ferroflux_resource::ResourceSet;
use serde::Deserialize;

use crate::command::Run;

/// Show which tasks of a job run on which node, or convert such a map
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux job taskmap --to=hosts $(flux job last)
  flux job taskmap --to=raw '[[0,4,2,1]]'")]
pub struct ShowTaskmap {
    /// A job, whose start is waited for, or a map in any form
    #[arg(value_name = "JOBID|TASKMAP")]
    source: String,
    /// Print the tasks on this node of the job
    #[arg(long, value_name = "NODEID", group = "query")]
    taskids: Option<u32>,
    /// Print how many tasks are on this node
    #[arg(long, value_name = "NODEID", group = "query")]
    ntasks: Option<u32>,
    /// Print the node of this task
    #[arg(long, value_name = "TASKID", group = "query")]
    nodeid: Option<u32>,
    /// Print the host of this task
    #[arg(long, value_name = "TASKID", group = "query")]
    hostname: Option<u32>,
    /// Print the whole map in this form
    #[arg(long, value_name = "FORM", group = "query")]
    to: Option<TaskmapForm>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum TaskmapForm {
    Raw,
    Pmi,
    Multiline,
    Hosts,
}

impl Run for ShowTaskmap {
    fn run(self) -> Result<ExitCode> {
        let id = self.source.parse::<JobId>().ok();
        let map = id.map_or_else(|| Ok(self.source.parse()?), map_of)?;
        let hosts = || hosts_of(id.context("only a job's map has hosts")?);
        let node_of = |task| {
            map.node_of(task)
                .with_context(|| format!("there are only {} tasks", map.task_count()))
        };
        let mut out = BufWriter::new(io::stdout().lock());
        if let Some(node) = self.taskids.or(self.ntasks) {
            ensure!(node < map.node_count(), "there are only {} nodes", map.node_count());
            let tasks = map.tasks_on(node);
            writeln!(
                out,
                "{}",
                if self.ntasks.is_some() {
                    tasks.len().to_string()
                } else {
                    tasks.to_string()
                }
            )?;
        } else if let Some(task) = self.nodeid {
            writeln!(out, "{}", node_of(task)?)?;
        } else if let Some(task) = self.hostname {
            writeln!(
                out,
                "{}",
                hosts()?
                    .get(node_of(task)? as usize)
                    .context("the job has given up that node")?
            )?;
        } else {
            match self.to {
                None => writeln!(out, "{map}")?,
                Some(TaskmapForm::Raw) => writeln!(out, "{}", map.to_raw())?,
                Some(TaskmapForm::Pmi) => writeln!(out, "{}", map.to_pmi())?,
                Some(TaskmapForm::Multiline) => {
                    for task in 0..map.task_count() {
                        writeln!(out, "{task}: {}", node_of(task)?)?;
                    }
                }
                Some(TaskmapForm::Hosts) => {
                    for (node, host) in (0..map.node_count()).zip(hosts()?.iter()) {
                        writeln!(out, "{host}: {}", map.tasks_on(node))?;
                    }
                }
            }
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The context of the `shell.start` event (RFC 50).
#[derive(Deserialize)]
pub struct TaskmapContext {
    pub taskmap: Taskmap,
}

fn map_of(id: JobId) -> Result<Taskmap> {
    let mut flux = Client::connect()?;
    let attempt = flux.job_record(id)?.attempt_number();
    let mut log = flux.follow_attempt_log(id, EXEC_LOG, attempt, 0)?;
    while let Some(lines) = log.next(&mut flux)? {
        for line in eventlog::lines(&lines) {
            let entry = RawEntry::parse(line)?;
            if entry.name == "shell.start" {
                return Ok(entry.context_as::<TaskmapContext>()?.taskmap);
            }
        }
    }
    bail!("job {id} has no task map, since it started no tasks")
}

fn hosts_of(id: JobId) -> Result<Hostlist> {
    Ok(ResourceSet::from_json(&Client::connect()?.job_key(id, "R")?)?
        .hosts()
        .clone())
}
