// SPDX-License-Identifier: MPL-2.0
//! `flux queue status`, and `enable`, `disable`, `start` and `stop`, which print the part of it that they change.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::text;
use ferroflux_wire::Rpc;
use ferroflux_wire::proto::job_manager::{AllocQuery, QueueEnable, QueueList, QueueStart, QueueState, QueueStatus};

use crate::command::Run;

/// One line of a queue's status.
type Line = fn(&QueueState) -> String;

fn line(subject: &str, state: &str, reason: Option<&str>) -> String {
    let reason = reason
        .filter(|reason| !reason.is_empty())
        .map(|reason| format!(": {}", text::escape(reason)));
    format!("{subject} is {state}{}", reason.unwrap_or_default())
}

fn submission(queue: &QueueState) -> String {
    line(
        "Job submission",
        if queue.enable { "enabled" } else { "disabled" },
        queue.disable_reason.as_deref(),
    )
}

fn scheduling(queue: &QueueState) -> String {
    line(
        "Scheduling",
        if queue.start { "started" } else { "stopped" },
        queue.stop_reason.as_deref(),
    )
}

#[derive(clap::Args)]
struct QueueSelectionArgs {
    /// The queue, if there are named ones
    #[arg(value_name = "QUEUE")]
    name: Option<String>,
    /// The same as QUEUE
    #[arg(short, long, conflicts_with = "name", value_name = "QUEUE")]
    queue: Option<String>,
    /// Every queue
    #[arg(short, long, conflicts_with_all = ["name", "queue"])]
    all: bool,
    /// Also say how many jobs wait and run
    #[arg(short, long)]
    verbose: bool,
}

impl QueueSelectionArgs {
    fn name(&self) -> Option<String> {
        self.name.clone().or_else(|| self.queue.clone())
    }

    fn print(&self, flux: &mut Client, lines: &[Line]) -> Result<ExitCode> {
        let every = if self.name().is_none() {
            flux.call(&QueueList)?.queues
        } else {
            Vec::new()
        };
        let names = if every.is_empty() {
            vec![self.name()]
        } else {
            every.into_iter().map(Some).collect()
        };
        let mut out = io::stdout().lock();
        for name in names {
            let prefix = name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
            let state = flux.call(&QueueStatus { name })?;
            for line in lines {
                writeln!(out, "{prefix}{}", line(&state))?;
            }
        }
        if self.verbose {
            let counts = flux.call(&AllocQuery)?;
            writeln!(out, "{} alloc requests queued", counts.queue_length)?;
            writeln!(out, "{} alloc requests pending to scheduler", counts.alloc_pending)?;
            writeln!(out, "{} running jobs", counts.running)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
struct QueueChangeArgs {
    #[command(flatten)]
    selection: QueueSelectionArgs,
    /// Print only errors
    #[arg(long)]
    quiet: bool,
    /// Forget the change when the instance restarts
    #[arg(long)]
    nocheckpoint: bool,
}

impl QueueChangeArgs {
    fn send(&self, request: &impl Rpc, line: Line) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        flux.call(request)?;
        if self.quiet {
            Ok(ExitCode::SUCCESS)
        } else {
            self.selection.print(&mut flux, &[line])
        }
    }

    fn set_submission(&self, enable: bool, reason: Option<String>) -> Result<ExitCode> {
        let (name, all) = (self.selection.name(), self.selection.all);
        let request = QueueEnable {
            name,
            all,
            enable,
            reason,
            nocheckpoint: self.nocheckpoint,
        };
        self.send(&request, submission)
    }

    fn set_scheduling(&self, start: bool, reason: Option<String>) -> Result<ExitCode> {
        let (name, all) = (self.selection.name(), self.selection.all);
        let request = QueueStart {
            name,
            all,
            start,
            reason,
            nocheckpoint: self.nocheckpoint,
        };
        self.send(&request, scheduling)
    }
}

/// Say whether the queues take jobs and schedule them
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue status --verbose")]
pub struct QueueStatusArgs {
    #[command(flatten)]
    selection: QueueSelectionArgs,
}

impl Run for QueueStatusArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.selection.print(&mut Client::connect()?, &[submission, scheduling])
    }
}

/// Let jobs be submitted to a queue
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue enable batch")]
pub struct Enable {
    #[command(flatten)]
    change: QueueChangeArgs,
}

impl Run for Enable {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.change.set_submission(true, None)
    }
}

/// Refuse new jobs in a queue
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue disable batch -m 'maintenance until noon'")]
pub struct Disable {
    #[command(flatten)]
    change: QueueChangeArgs,
    /// The reason that submitters are given
    #[arg(short, long, value_name = "REASON", default_value = "disabled by administrator")]
    message: String,
}

impl Run for Disable {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.change.set_submission(false, Some(self.message))
    }
}

/// Give resources to the jobs of a queue
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue start --all")]
pub struct QueueStartArgs {
    #[command(flatten)]
    change: QueueChangeArgs,
}

impl Run for QueueStartArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.change.set_scheduling(true, None)
    }
}

/// Give no more resources to the jobs of a queue; running jobs go on
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue stop batch -m 'replacing a switch'")]
pub struct Stop {
    #[command(flatten)]
    change: QueueChangeArgs,
    /// The reason that `flux queue status` shows
    #[arg(short, long, value_name = "REASON")]
    message: Option<String>,
}

impl Run for Stop {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.change.set_scheduling(false, self.message)
    }
}
