// SPDX-License-Identifier: MPL-2.0
//! `flux alloc`: starts an instance as a job, and attaches to it or leaves it in the background.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::job::OUTPUT_LOG;
use ferroflux_format::JobId;
use ferroflux_jobspec::{ByteString, RetryPolicy};
use ferroflux_wire::proto::broker::StateWait;
use signal_hook::iterator::Signals;

use super::attach::AttachOptions;
use super::console::{Console, Sink, Sinks};
use super::describe::{Builder, Fill, InitialProgram, InstanceOptions, JobOptions, set, slurm};
use super::output::Printer;
use crate::command::Run;
use crate::output::{ending, warning};

/// How long an instance that has stopped answering is given to finish as a job.
const TIME_TO_END: Duration = Duration::from_secs(30);

/// Start an instance on resources of this one, and run a shell or a command in it
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux alloc -N2 -t 1h
  id=$(flux alloc --bg -N4); flux proxy $id flux run -N4 hostname; flux shutdown $id")]
pub struct Alloc {
    /// The program and its arguments [default: an interactive shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Print the job's id once the instance is ready, and leave it running
    #[arg(long)]
    bg: bool,
    #[command(flatten)]
    instance: InstanceOptions,
    #[command(flatten)]
    job: JobOptions,
}

impl Run for Alloc {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_instances(option)
    }

    fn run(self) -> Result<ExitCode> {
        let program = match &self.command[..] {
            [] if self.bg => InitialProgram::None,
            words => InitialProgram::Command(words.iter().map(ByteString::from_os_str).collect()),
        };
        let mut jobspec = self.instance.jobspec(program)?;
        if !self.bg && self.job.input.is_none() && io::stdin().is_terminal() {
            set(&mut jobspec.attributes.system.shell.options, "pty.interactive", 1);
        }
        let job = Builder::new(&self.job).build(jobspec, &Fill::default())?;
        ensure!(
            self.bg || !self.command.is_empty() || !RetryPolicy::of(&job.jobspec.attributes.system).requeue,
            "an interactive shell cannot be run again: --retry and --requeue need a command, or --bg"
        );
        if self.job.dry_run {
            return job.print().map(|()| ExitCode::SUCCESS);
        }
        let mut flux = crate::patience::connect()?;
        let id = job.submit(&mut flux)?;
        if !self.bg {
            return AttachOptions::for_submitter(&self.job).attach(&mut flux, id);
        }
        if self.job.verbose > 0 {
            warning!("jobid: {id}");
        }
        name_job_if_interrupted(id)?;
        wait_until_ready(&mut flux, id)?;
        if !self.job.quiet {
            writeln!(io::stdout(), "{id}")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The job outlives this command, so whoever stops waiting for it has to learn its id.
fn name_job_if_interrupted(id: JobId) -> Result<()> {
    let mut signals = Signals::new([libc::SIGINT, libc::SIGTERM])?;
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            warning!("flux-alloc: job {id} goes on; `flux cancel {id}` ends it");
            std::process::exit(128 + signal);
        }
    });
    Ok(())
}

fn wait_until_ready(flux: &mut Client, id: JobId) -> Result<()> {
    match flux.job_uri(id, true).and_then(|uri| Client::connect_to(&uri)?.call(&StateWait)) {
        Ok(_) => return Ok(()),
        // The instance may have failed, or run its command already. If it does not end, we merely can't reach it.
        Err(error) if flux.wait_event(id, "finish", Some(TIME_TO_END)).is_err() => {
            bail!("job {id} is running, but its instance does not answer: {error}");
        }
        Err(_) => {}
    }
    let outcome = flux.job_outcome(id)?;
    if outcome.is_success() {
        return Ok(());
    }
    let (mut log, mut printer, mut console) = (flux.follow_log(id, OUTPUT_LOG)?, Printer::default(), Console::new());
    while let Some(lines) = log.next(flux)? {
        printer.print(&lines, &Sinks { out: Sink::Stderr, err: Sink::Stderr }, &mut console)?;
    }
    bail!("job {id} ended before its instance was ready: {}", ending::outcome(&outcome))
}
