// SPDX-License-Identifier: MPL-2.0
//! `flux kvs eventlog append`, `get` and `wait-event` (RFC 18).

use std::io;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::kvs::{LookupFlags, TreeObject};
use ferroflux_format::duration::Fsd;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Timestamp, json};
use ferroflux_wire::Errno;
use serde_json::value::RawValue;

use super::KvsNamespaceArgs;
use crate::command::Run;
use crate::output::{EventOptions, EventPrinter};

/// Add an event to an eventlog
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs eventlog append run.log step '{\"number\": 1}'")]
pub struct KvsEventlogAppendArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Its time, in seconds since the epoch [default: now]
    #[arg(short, long, value_name = "SECONDS")]
    timestamp: Option<f64>,
    /// The eventlog, which is made if it is missing
    key: String,
    /// The name of the event
    name: String,
    /// Its context: a JSON object, whose words are joined by blanks
    #[arg(allow_hyphen_values = true)]
    context: Vec<String>,
}

impl Run for KvsEventlogAppendArgs {
    fn run(self) -> Result<ExitCode> {
        ensure!(
            self.timestamp.is_none_or(|time| time.is_finite() && time > 0.0),
            "--timestamp must be above zero"
        );
        let text = if self.context.is_empty() {
            "{}".to_owned()
        } else {
            self.context.join(" ")
        };
        let context: &RawValue = json::parse(text.as_bytes()).context("the context")?;
        ensure!(context.get().starts_with('{'), "the context must be a JSON object");
        let mut line = Vec::new();
        eventlog::append(
            &mut line,
            self.timestamp.map_or_else(Timestamp::now, Timestamp::from_secs_f64),
            &self.name,
            context,
        );
        self.namespace.open(&mut Client::connect()?).append(&self.key, line)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// An eventlog, and how its events are printed.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct KvsEventlogLogArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Wait for a key or namespace that does not exist
    #[arg(short = 'W', long)]
    waitcreate: bool,
    /// Short for --format=json
    #[arg(short, long, conflicts_with_all = ["human", "format"])]
    unformatted: bool,
    #[command(flatten)]
    events: EventOptions,
    /// The eventlog
    key: String,
}

impl KvsEventlogLogArgs {
    fn printer(&self) -> EventPrinter {
        if self.unformatted {
            self.events.as_json()
        } else {
            self.events
        }
        .printer()
    }

    /// Gives each line to `each` until that breaks or the log ends. A line may come in several appends.
    fn read(
        &self,
        flags: LookupFlags,
        timeout: Option<Duration>,
        mut each: impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (mut flux, began, mut held) = (Client::connect()?, Instant::now(), Vec::new());
        let flags = flags.with(LookupFlags::WAITCREATE, self.waitcreate);
        let mut watch = self.namespace.open(&mut flux).watch(&self.key, flags)?;
        let left = || timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
        while let Some(TreeObject::Val(bytes)) = watch.next_object(&mut flux, left())? {
            held.extend_from_slice(&bytes);
            let whole = memchr::memrchr(b'\n', &held).map_or(0, |newline| newline + 1);
            for line in eventlog::lines(held.drain(..whole).as_slice()) {
                if each(line).with_context(|| self.key.clone())?.is_break() {
                    return Ok(());
                }
            }
        }
        ensure!(
            held.is_empty(),
            "{} is not an eventlog: it does not end with a newline",
            self.key
        );
        Ok(())
    }
}

/// Print an eventlog
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs eventlog get --watch --human run.log")]
pub struct KvsEventlogGetArgs {
    #[command(flatten)]
    log: KvsEventlogLogArgs,
    /// Go on printing events as they are added
    #[arg(short, long)]
    watch: bool,
    /// Stop after N events
    #[arg(short, long, value_name = "N")]
    count: Option<NonZeroUsize>,
    /// Fetch a large eventlog in parts
    #[arg(short = 'S', long, conflicts_with = "watch")]
    stream: bool,
}

impl Run for KvsEventlogGetArgs {
    fn run(self) -> Result<ExitCode> {
        let flags = LookupFlags::VALUE.with(LookupFlags::WATCH | LookupFlags::APPEND, self.watch);
        let (mut printer, mut out) = (self.log.printer(), io::stdout().lock());
        let mut left = self.count.map_or(usize::MAX, NonZeroUsize::get);
        self.log
            .read(flags.with(LookupFlags::STREAM, self.stream), None, |line| {
                printer.write(line, &mut out)?;
                left -= 1;
                Ok(if left == 0 {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait for an event in an eventlog, and print it
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs eventlog wait-event --waitcreate --timeout=1m run.log done")]
pub struct KvsEventlogWaitEventArgs {
    #[command(flatten)]
    log: KvsEventlogLogArgs,
    /// Fail if it has not come after this long
    #[arg(short, long, value_name = "FSD")]
    timeout: Option<Fsd>,
    /// Do not print it
    #[arg(short, long)]
    quiet: bool,
    /// Print the events before it too
    #[arg(short, long)]
    verbose: bool,
    /// The name of the event
    event: String,
}

impl Run for KvsEventlogWaitEventArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut printer, mut out, mut is_found) = (self.log.printer(), io::stdout().lock(), false);
        let timeout = self
            .timeout
            .map(|timeout| timeout.0)
            .filter(|&timeout| timeout != Duration::MAX);
        let read = self
            .log
            .read(LookupFlags::WATCH | LookupFlags::APPEND, timeout, |line| {
                let entry = RawEntry::parse(line).context("not an eventlog entry")?;
                is_found = entry.name == self.event;
                if if is_found { !self.quiet } else { self.verbose } {
                    printer.write(line, &mut out)?;
                } else {
                    printer.pass_over(&entry);
                }
                Ok(if is_found {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            });
        match read {
            Err(error)
                if error
                    .downcast_ref::<ferroflux_wire::Error>()
                    .is_some_and(|error| error.errno == Errno::ETIMEDOUT) =>
            {
                bail!("timeout while waiting for the event {}", self.event)
            }
            Ok(()) if !is_found => bail!("{} ended without the event {}", self.log.key, self.event),
            read => read.map(|()| ExitCode::SUCCESS),
        }
    }
}
