// SPDX-License-Identifier: MPL-2.0
//! The user's terminal, when a job has one of its own that should get every key.

use std::io;

use rustix::termios::{self, OptionalActions, Termios};

/// Keeps the terminal raw until it is dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` if standard input is not a terminal that we may change.
    pub fn enter() -> Option<RawMode> {
        let saved = termios::tcgetattr(io::stdin()).ok().filter(|_| !is_in_background())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok()?;
        Some(RawMode(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Whether standard input is our terminal, and another process group has it. Reading would then stop this process.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, serde::Serialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
}

/// The size of ours, if we have one.
pub fn size() -> Option<TerminalSize> {
    let size = termios::tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0)?;
    Some(TerminalSize {
        rows: size.ws_row,
        cols: size.ws_col,
    })
}
