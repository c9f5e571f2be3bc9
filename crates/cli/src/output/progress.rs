// SPDX-License-Identifier: MPL-2.0
//! The progress of a long command: one line on standard error, if that is a terminal, which goes when the work ends.

use std::io::{self, Read};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const TICK: Duration = Duration::from_millis(200);

/// The line that is showing.
static SHOWING: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn showing() -> std::sync::MutexGuard<'static, Option<ProgressBar>> {
    SHOWING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether standard error is our terminal, and no other job of the shell has it.
fn is_in_foreground() -> bool {
    rustix::termios::tcgetpgrp(io::stderr()).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Hides the progress line while `write` writes to the terminal.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    let bar = showing().clone();
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Shows progress until it is dropped. The default shows nothing.
#[derive(Default)]
pub struct Meter(Option<ProgressBar>);

impl Meter {
    fn new(doing: &str, measure: &str, total: Option<u64>) -> Meter {
        let style = ProgressStyle::with_template(&format!("{{spinner}} {{msg}} {measure}{{elapsed_precise}}"));
        let Some(style) = style.ok().filter(|_| is_in_foreground()) else {
            return Meter(None);
        };
        let bar = total
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(style)
            .with_message(doing.to_owned());
        bar.tick();
        bar.enable_steady_tick(TICK);
        *showing() = Some(bar.clone());
        Meter(Some(bar))
    }

    /// A meter for work whose progress is unknown.
    pub fn waiting(doing: &str) -> Meter {
        Meter::new(doing, "", None)
    }

    /// A meter that counts items called `unit`, out of `total` if that is known.
    pub fn counting(doing: &str, unit: &str, total: Option<u64>) -> Meter {
        let measure = if total.is_some() {
            "{wide_bar} {pos}/{len}"
        } else {
            "{pos}"
        };
        Meter::new(doing, &format!("{measure} {unit} "), total)
    }

    /// A meter that counts bytes, out of `total` if that is known; see [`Meter::watch`].
    pub fn reading(doing: &str, total: Option<u64>) -> Meter {
        Meter::new(
            doing,
            if total.is_some() {
                "{wide_bar} {bytes}/{total_bytes} "
            } else {
                "{bytes} "
            },
            total,
        )
    }

    /// Counts one more.
    pub fn step(&self) {
        if let Some(bar) = &self.0 {
            bar.inc(1);
        }
    }

    /// Counts what is read from `source`.
    pub fn watch<'a>(&self, source: Box<dyn Read + 'a>) -> Box<dyn Read + 'a> {
        match &self.0 {
            Some(bar) => Box::new(bar.wrap_read(source)),
            None => source,
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(bar) = &self.0 {
            bar.finish_and_clear();
            *showing() = None;
        }
    }
}
