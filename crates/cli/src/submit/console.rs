// SPDX-License-Identifier: MPL-2.0
//! Where a command writes about its jobs: its own streams, or log files.
//!
//! Writes are gathered until the destination changes, so they keep their order and cost few system calls. Only one
//! file is open at a time, however many jobs have one.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use ferroflux_format::text;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::warning;

const BUFFER_BYTES: usize = 64 << 10;

/// One destination.
#[derive(Clone, PartialEq, Eq)]
pub enum ConsoleSink {
    Stdout,
    Stderr,
    /// A file from [`Console::create`].
    File(Rc<Path>),
}

/// The destinations for one job.
#[derive(Clone)]
pub struct Sinks {
    pub out: ConsoleSink,
    pub err: ConsoleSink,
}

impl Sinks {
    /// The command's own streams.
    pub const STANDARD: Sinks = Sinks {
        out: ConsoleSink::Stdout,
        err: ConsoleSink::Stderr,
    };
}

/// The writer of every sink. Flush it before waiting for anything.
pub struct Console {
    sink: ConsoleSink,
    buffer: Vec<u8>,
    /// Whether the buffer has more than the lines of [`Console::say`].
    has_output: bool,
    created: BTreeSet<Rc<Path>>,
    progress: Option<ProgressBar>,
    /// The terminal is raw, so a message has to return the carriage itself.
    pub is_raw: bool,
}

impl Console {
    pub fn new() -> Console {
        Console {
            sink: ConsoleSink::Stdout,
            buffer: Vec::new(),
            has_output: false,
            created: BTreeSet::new(),
            progress: None,
            is_raw: false,
        }
    }

    /// Shows a bar that counts to `total` jobs, or says why it can't.
    pub fn show_progress(&mut self, total: u64, with_rate: bool) {
        let rate = if with_rate { " {per_sec:0}" } else { "" };
        let template = format!("{{pos}}/{{len}} {{msg}} {{wide_bar}} {{percent:>3}}% {{elapsed_precise}}{rate}");
        let bar = ProgressStyle::with_template(&template)
            .ok()
            .map(|style| ProgressBar::new(total).with_style(style));
        self.progress = bar.filter(|bar| !bar.is_hidden());
        if self.progress.is_none() {
            warning!("flux: --progress shows nothing, as standard error is no terminal that can draw a bar");
        }
    }

    /// Whether there is a bar.
    pub fn shows_progress(&self) -> bool {
        self.progress.is_some()
    }

    /// Moves the bar, if there is one. `running` is known only for jobs that are waited for.
    pub fn set_progress(&self, done: u64, failed: u64, running: Option<u64>) {
        let Some(bar) = &self.progress else { return };
        let active = bar.length().unwrap_or_default().saturating_sub(done);
        bar.set_position(done);
        bar.set_message(match running.map(|running| running.min(active)) {
            Some(running) => format!("PD:{} R:{running} CD:{} F:{failed}", active - running, done - failed),
            None => format!("({failed} failed)"),
        });
    }

    /// Leaves the bar as it stands, and writes what is left.
    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        if let Some(bar) = self.progress.take() {
            bar.abandon();
        }
        Ok(())
    }

    /// The sink for a file, which is emptied the first time.
    pub fn create(&mut self, path: &Path) -> Result<ConsoleSink> {
        if let Some(known) = self.created.get(path) {
            return Ok(ConsoleSink::File(Rc::clone(known)));
        }
        File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        let path = Rc::from(path);
        self.created.insert(Rc::clone(&path));
        Ok(ConsoleSink::File(path))
    }

    /// Writes bytes as they are.
    pub fn write(&mut self, sink: &ConsoleSink, bytes: &[u8]) -> Result<()> {
        self.make_room(sink, bytes.len())?;
        if bytes.len() >= BUFFER_BYTES {
            return self.write_through(bytes);
        }
        self.buffer.extend_from_slice(bytes);
        self.has_output = true;
        Ok(())
    }

    /// Writes a line of ours. Control characters in it, which can only be from a user's text, are made visible.
    ///
    /// It is no error if standard output has no reader for it. The lines there are job ids, and a pipe into `head -1`
    /// must not cut a submission short.
    pub fn say(&mut self, sink: &ConsoleSink, message: impl Display) -> Result<()> {
        let end = if self.is_raw { "\r\n" } else { "\n" };
        let line = format!("{}{end}", text::escape(&message.to_string()));
        self.make_room(sink, line.len())?;
        self.buffer.extend_from_slice(line.as_bytes());
        Ok(())
    }

    /// Prepares the buffer for `length` more bytes to `sink`.
    fn make_room(&mut self, sink: &ConsoleSink, length: usize) -> Result<()> {
        if *sink != self.sink || self.buffer.len() + length > BUFFER_BYTES {
            self.flush()?;
            self.sink = sink.clone();
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = if self.buffer.is_empty() {
            Ok(())
        } else {
            self.write_through(&self.buffer)
        };
        self.buffer.clear();
        let has_only_ids = !std::mem::take(&mut self.has_output) && self.sink == ConsoleSink::Stdout;
        match written {
            Err(error) if has_only_ids && is_closed_pipe(&error) => Ok(()),
            written => written,
        }
    }

    fn write_through(&self, bytes: &[u8]) -> Result<()> {
        let write = || match &self.sink {
            ConsoleSink::Stdout => io::stdout()
                .write_all(bytes)
                .and_then(|()| io::stdout().flush())
                .context("cannot write"),
            ConsoleSink::Stderr => io::stderr().write_all(bytes).context("cannot write"),
            ConsoleSink::File(path) => {
                let written = File::options()
                    .append(true)
                    .open(path)
                    .and_then(|mut file| file.write_all(bytes));
                written.with_context(|| format!("cannot write {}", path.display()))
            }
        };
        match &self.progress {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }
}

/// Whether a write has failed because nobody reads its pipe any more.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}

impl Drop for Console {
    /// Flushes after an error too, since the buffer may hold the ids of jobs that were accepted.
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
