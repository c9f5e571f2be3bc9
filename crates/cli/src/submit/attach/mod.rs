// SPDX-License-Identifier: MPL-2.0
//! `flux job attach`, which is also the second half of `flux run` and `flux alloc`.

mod input;
mod kept;
mod peer;
mod session;
mod signals;
mod status;
mod tail;
pub mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::job::AttemptNumber;
use ferroflux_format::{Idset, JobId};

use self::session::Session;
use super::console::is_closed_pipe;
use super::describe::JobOptions;
use crate::command::Run;
use crate::output::warning;

/// Show a job's output, send it input and signals, and exit as it does
#[derive(clap::Parser)]
#[command(
    after_help = "Ctrl-C twice cancels the job. Ctrl-C and then Ctrl-Z leaves it running.
SIGTERM, SIGHUP, SIGALRM, SIGUSR1 and SIGUSR2 are passed on to it.

Example:
  flux job attach $(flux job last)"
)]
pub struct Attach {
    /// The job
    id: JobId,
    #[command(flatten)]
    options: AttachOptions,
}

impl Run for Attach {
    fn run(self) -> Result<ExitCode> {
        self.options.attach(&mut crate::reconnecting::connect()?, self.id)
    }
}

/// How to attach.
#[derive(clap::Args, Default)]
pub struct AttachOptions {
    /// Begin each line with the rank of its task
    #[arg(short, long)]
    pub label_io: bool,
    /// Send standard input only to these tasks, and close that of the others
    #[arg(short = 'i', long, value_name = "IDSET", conflicts_with = "read_only")]
    pub stdin_ranks: Option<Idset>,
    /// Send standard input as soon as it is read, which is also the default
    #[arg(short, long)]
    pub unbuffered: bool,
    /// Of the output so far, show only the last lines [default: 10]
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "10")]
    pub tail: Option<usize>,
    /// Show only this attempt, counted from 0, and exit with its exit code [default: the last]
    #[arg(long, value_name = "N")]
    pub attempt: Option<AttemptNumber>,
    /// Send the job no input and no signals
    #[arg(short, long)]
    pub read_only: bool,
    /// Exit only after this event, such as clean [default: finish]
    #[arg(short, long, value_name = "NAME")]
    pub wait_event: Option<String>,
    /// Show the job's events
    #[arg(short = 'E', long)]
    pub show_events: bool,
    /// Show the events of its execution
    #[arg(short = 'X', long)]
    pub show_exec: bool,
    /// Show at once what the job waits for, even without a terminal
    #[arg(long)]
    pub show_status: bool,
    /// Do not say where output went
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the job's id
    #[arg(short, long)]
    pub verbose: bool,
    /// The job reads a file, so our standard input is left for the next command.
    #[arg(skip)]
    pub keep_stdin: bool,
    /// This command submitted the job. It shows every attempt, and cancels the job if its output is closed.
    #[arg(skip)]
    pub owns_job: bool,
}

impl AttachOptions {
    /// The options for a job that has just been submitted with `job`.
    pub fn for_submitter(job: &JobOptions) -> AttachOptions {
        AttachOptions {
            label_io: job.label_io,
            verbose: job.verbose > 0,
            show_events: job.verbose > 1,
            show_exec: job.verbose > 2,
            quiet: job.quiet,
            keep_stdin: job.input.is_some(),
            owns_job: true,
            ..AttachOptions::default()
        }
    }

    /// Stays with a job until it has finished and its output is shown, and gives its exit code.
    pub fn attach(&self, flux: &mut Client, id: JobId) -> Result<ExitCode> {
        if self.verbose {
            warning!("jobid: {id}");
        }
        let result = Session::open(flux, id, self).and_then(Session::run);
        if self.owns_job && result.as_ref().is_err_and(is_closed_pipe) {
            // The job may be over already, and nobody is left to tell.
            let _ = flux.cancel_job(id, "its output was closed");
        }
        result.map(ExitCode::from)
    }
}
