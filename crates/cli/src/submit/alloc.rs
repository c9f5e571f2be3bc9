// SPDX-License-Identifier: MPL-2.0
//! `flux alloc`: starts an instance as a job, and attaches to it or leaves it in the background.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::job::{MAIN_LOG, OUTPUT_LOG};
use ferroflux_format::JobId;
use ferroflux_job::{Event, parse_eventlog};
use ferroflux_jobspec::{NestedInstance, RetryPolicy};
use ferroflux_wire::proto::broker::StateWait;
use signal_hook::iterator::Signals;

use super::attach::AttachOptions;
use super::console::{Console, ConsoleSink, Sinks};
use super::describe::{Builder, Fill, InstanceOptions, JobOptions, slurm};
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
pub struct AllocCommand {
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

impl Run for AllocCommand {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_instances(option)
    }

    fn run(self) -> Result<ExitCode> {
        let instance = NestedInstance {
            background: self.bg,
            ..NestedInstance::default()
        };
        let mut request = self.instance.request(&self.command, instance, &Fill::default())?;
        request.shell.interactive = !self.bg && self.job.input.is_none() && io::stdin().is_terminal();
        let job = Builder::new(&self.job).build(request, &Fill::default())?;
        ensure!(
            self.bg || !self.command.is_empty() || !RetryPolicy::of(&job.jobspec.attributes.system).requeue,
            "an interactive shell cannot be run again: --retry and --requeue need a command, or --bg"
        );
        if self.job.dry_run {
            return job.print().map(|()| ExitCode::SUCCESS);
        }
        let mut flux = crate::reconnecting::connect()?;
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

/// Waits for the end of the attempt that follows `requeues` others, and tells whether the job will run again. It fails if
/// the attempt has not ended within [`TIME_TO_END`].
fn is_requeued(flux: &mut Client, id: JobId, requeues: usize) -> Result<bool> {
    let deadline = Instant::now() + TIME_TO_END;
    let mut log = flux.follow_log(id, MAIN_LOG)?;
    let mut seen = 0;
    while seen <= requeues {
        let Some(lines) = log.next_before(flux, Some(deadline))? else {
            return Ok(false);
        };
        for event in parse_eventlog(&lines) {
            match event?.event {
                Event::Requeue(_) => seen += 1,
                Event::Finish(_) => return Ok(log.close(flux).map(|()| false)?),
                _ => {}
            }
        }
    }
    log.close(flux)?;
    Ok(true)
}

/// Returns once the job's instance answers, or has run its command with success.
fn wait_until_ready(flux: &mut Client, id: JobId) -> Result<()> {
    for requeues in 0.. {
        let ready = flux
            .job_uri(id, true)
            .and_then(|uri| Client::connect_to(&uri)?.call(&StateWait));
        let Err(error) = ready else { return Ok(()) };
        // The instance may have failed, or run its command already. If it does not end, we merely can't reach it.
        match is_requeued(flux, id, requeues) {
            Ok(true) => {}
            Ok(false) => break,
            Err(_) => bail!("job {id} is running, but its instance does not answer: {error}"),
        }
    }
    let outcome = flux.job_outcome(id)?;
    if outcome.is_success() {
        return Ok(());
    }
    let (mut log, mut printer, mut console) = (flux.follow_log(id, OUTPUT_LOG)?, Printer::default(), Console::new());
    while let Some(lines) = log.next(flux)? {
        let sinks = Sinks {
            out: ConsoleSink::Stderr,
            err: ConsoleSink::Stderr,
        };
        printer.print(&lines, &sinks, &mut console)?;
    }
    bail!(
        "job {id} ended before its instance was ready: {}",
        ending::outcome(&outcome)
    )
}
