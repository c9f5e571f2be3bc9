// SPDX-License-Identifier: MPL-2.0
//! The line that tells a waiting user why the job has not started.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::job::State;
use ferroflux_format::{JobId, Timestamp, text};
use ferroflux_job::{JobRecord, Priority};

use super::AttachOptions;
use crate::submit::console::{Console, ConsoleSink};

/// The line is not drawn for a job that starts sooner than this.
const DELAY: Duration = Duration::from_secs(2);
const ERASE_LINE: &str = "\r\x1b[K";
/// A line that wrapped could not be erased.
const NO_WRAP: &str = "\x1b[?7l";
const WRAP: &str = "\x1b[?7h";

/// A line on standard error that is redrawn in place, and erased before anything else is written.
pub struct StatusLine {
    /// When it may first be drawn. `None` once the job has started, or if it is not wanted.
    from: Option<Instant>,
    is_drawn: bool,
}

impl StatusLine {
    pub fn new(options: &AttachOptions) -> StatusLine {
        let is_interactive = || {
            let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
            has_terminal && !options.show_events && std::env::var_os("FLUX_ATTACH_NONINTERACTIVE").is_none()
        };
        let delay = if options.show_status {
            Some(Duration::ZERO)
        } else {
            is_interactive().then_some(DELAY)
        };
        StatusLine {
            from: delay.map(|delay| Instant::now() + delay),
            is_drawn: false,
        }
    }

    /// Whether it has to be drawn again as time passes.
    pub fn is_active(&self) -> bool {
        self.from.is_some()
    }

    pub fn draw(&mut self, flux: &mut Client, id: JobId, job: &JobRecord, console: &mut Console) -> Result<()> {
        let Some(from) = self.from else { return Ok(()) };
        let is_held = job.priority() == Some(Priority::HELD);
        let not_before = job.past_attempts().last().and_then(|past| past.requeue.not_before);
        let is_delayed = not_before.is_some_and(|time| Timestamp::now() < time);
        let doing = match job.state() {
            State::New => return Ok(()),
            State::Depend => "waits for its dependencies",
            State::Priority => "waits for a priority",
            State::Sched if is_held => "is held",
            State::Sched if is_delayed => "waits for its retry delay to pass",
            State::Sched => "waits for resources",
            State::Run if job.attempt().is_some_and(|attempt| !attempt.has_started) => "is starting",
            _ => {
                self.from = None;
                return self.clear(console);
            }
        };
        if Instant::now() < from {
            return Ok(());
        }
        self.is_drawn = true;
        let queued = job.past_attempts().last().map_or(job.times().submit, |past| past.t_end);
        let waited = Timestamp::now().since(queued).as_secs();
        let clock = format!("{:02}:{:02}:{:02}", waited / 3600, waited / 60 % 60, waited % 60);
        let is_queued = job.state() == State::Sched && !is_held && !is_delayed;
        let reason = if is_queued {
            flux.job(id).ok().and_then(|job| job.wait_reason())
        } else {
            None
        };
        let reason = reason.map(|reason| format!(" ({reason})"));
        let line = format!("flux-job: {clock} {id} {doing}{}", reason.unwrap_or_default());
        console.write(
            &ConsoleSink::Stderr,
            format!("{ERASE_LINE}{NO_WRAP}{}{WRAP}", text::escape(&line)).as_bytes(),
        )
    }

    pub fn clear(&mut self, console: &mut Console) -> Result<()> {
        if std::mem::take(&mut self.is_drawn) {
            console.write(&ConsoleSink::Stderr, ERASE_LINE.as_bytes())
        } else {
            Ok(())
        }
    }
}
