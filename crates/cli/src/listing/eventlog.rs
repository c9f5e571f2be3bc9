// SPDX-License-Identifier: MPL-2.0
//! `flux job eventlog` and `flux job wait-event`.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroU64;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use ferroflux_client::{Client, Errno, Error};
use ferroflux_format::JobId;
use ferroflux_format::duration::Fsd;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_wire::proto::job_info::{EXEC_LOG, INPUT_LOG, MAIN_LOG, OUTPUT_LOG, is_guest_key};

use crate::command::Run;
use crate::output::{ContextMatch, EventOptions};

/// One eventlog of one job, and how to print it.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct EventlogLogArgs {
    #[command(flatten)]
    events: EventOptions,
    /// Another eventlog than the main one: exec, output, input, or a key such as guest.mylog
    #[arg(short, long, default_value = MAIN_LOG, hide_default_value = true)]
    path: String,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
}

impl EventlogLogArgs {
    fn key(&self) -> &str {
        match self.path.as_str() {
            "exec" | "exec.eventlog" => EXEC_LOG,
            "output" => OUTPUT_LOG,
            "input" => INPUT_LOG,
            key => key,
        }
    }

    /// Requires that a log other than the standard ones exists once the job has started. A misspelt name would otherwise be
    /// waited for until the job ends.
    fn require(&self, flux: &mut Client, deadline: Option<Instant>) -> Result<(), Error> {
        if [MAIN_LOG, EXEC_LOG, OUTPUT_LOG, INPUT_LOG].contains(&self.key()) {
            return Ok(());
        }
        if is_guest_key(self.key()) {
            flux.wait_event(
                self.id,
                "start",
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            )?;
        }
        match flux.job_key(self.id, self.key()) {
            // The log may be an earlier attempt's, and the present one may not have started.
            Err(error) if error.errno == Errno::ENOENT && !flux.job_record(self.id)?.past_attempts().is_empty() => {
                Ok(())
            }
            found => found.map(drop),
        }
    }
}

/// Print the events of a job
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job eventlog -H $id\n  flux job eventlog --follow --path=exec $id")]
pub struct EventlogArgs {
    #[command(flatten)]
    log: EventlogLogArgs,
    /// Go on printing events until the job is inactive
    #[arg(short = 'F', long)]
    follow: bool,
}

impl Run for EventlogArgs {
    fn run(self) -> Result<ExitCode> {
        let EventlogArgs { log, follow } = self;
        let (mut flux, mut printer, mut out) = (
            if follow {
                crate::reconnecting::connect()?
            } else {
                Client::connect()?
            },
            log.events.printer(),
            BufWriter::new(io::stdout().lock()),
        );
        let mut print = |lines: &[u8]| -> Result<()> {
            eventlog::lines(lines)
                .try_for_each(|line| printer.write(line, &mut out))
                .with_context(|| log.key().to_owned())?;
            Ok(out.flush()?)
        };
        if follow {
            log.require(&mut flux, None)?;
            let mut reader = flux.follow_log(log.id, log.key())?;
            while let Some(lines) = reader.next(&mut flux)? {
                print(&lines)?;
            }
        } else {
            print(&flux.job_key(log.id, log.key())?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait for an event of a job, which may have happened already
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux job wait-event $id start\n  flux job wait-event -t 1m -m type=cancel $id exception"
)]
pub struct EventlogWaitEventArgs {
    #[command(flatten)]
    log: EventlogLogArgs,
    /// Give up after this long, such as 30s or 5m
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
    /// Take only an event whose context has this key and value
    #[arg(short, long, value_name = "KEY=VALUE")]
    match_context: Vec<ContextMatch>,
    /// Wait for the Nth such event
    #[arg(short, long, value_name = "N", default_value = "1")]
    count: NonZeroU64,
    /// Don't print the event
    #[arg(short, long)]
    quiet: bool,
    /// Print the events before it too
    #[arg(short, long)]
    verbose: bool,
    /// Wait for the eventlog to be made, if the running job does not have it yet
    #[arg(short = 'W', long)]
    waitcreate: bool,
    /// The event's name, such as start, finish or clean
    event: String,
}

impl Run for EventlogWaitEventArgs {
    fn run(self) -> Result<ExitCode> {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout.0));
        let timed_out = |error: &anyhow::Error| {
            error
                .downcast_ref::<Error>()
                .is_some_and(|error| error.errno == Errno::ETIMEDOUT)
        };
        match self.wait(&mut crate::reconnecting::connect()?, deadline) {
            Ok(true) => Ok(ExitCode::SUCCESS),
            Ok(false) => bail!("event '{}' never received: the eventlog has ended", self.event),
            Err(error) if timed_out(&error) => bail!("wait-event timeout on event '{}'", self.event),
            Err(error) => Err(error),
        }
    }
}

impl EventlogWaitEventArgs {
    /// Whether the event came.
    fn wait(&self, flux: &mut Client, deadline: Option<Instant>) -> Result<bool> {
        if !self.waitcreate {
            self.log.require(flux, deadline)?;
        }
        let (mut printer, mut out, mut remaining) = (self.log.events.printer(), io::stdout().lock(), self.count.get());
        let mut reader = flux.follow_log(self.log.id, self.log.key())?;
        while let Some(lines) = reader.next_before(flux, deadline)? {
            for line in eventlog::lines(&lines) {
                let entry = RawEntry::parse(line).with_context(|| format!("{} is no eventlog", self.log.key()))?;
                remaining -=
                    u64::from(entry.name == self.event && self.match_context.iter().all(|it| it.matches(&entry)));
                let is_shown = if remaining == 0 { !self.quiet } else { self.verbose };
                if is_shown {
                    printer.write(line, &mut out)?;
                } else {
                    printer.pass_over(&entry);
                }
                if remaining == 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
