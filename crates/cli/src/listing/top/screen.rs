// SPDX-License-Identifier: MPL-2.0
//! The terminal under `flux top`: its alternate screen, and the keys and signals that come from it.

use std::io::{self, IsTerminal, Read, Write};
use std::thread;

use anyhow::{Context, Result};
use libc::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::submit::attach::terminal::{self, RawMode};

/// The alternate screen, with no cursor and no wrapping; and the way back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const PAGE: isize = 15;

/// What the user asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    /// Down by so many jobs.
    Move(isize),
    Queue {
        forward: bool,
    },
    Ended,
    Open,
    Back,
    Quit,
    Suspend,
    Redraw,
}

/// Turns bytes into keys, wherever reads happen to cut an escape sequence.
#[derive(Default)]
struct Keyboard {
    sequence: Vec<u8>,
}

impl Keyboard {
    fn take(&mut self, byte: u8) -> Option<Key> {
        if self.sequence == b"\x1b" && !b"[O".contains(&byte) {
            self.sequence.clear();
        }
        self.sequence.push(byte);
        if matches!(self.sequence[..], [0x1b] | [0x1b, _] | [0x1b, _, .., b'0'..=b'?']) {
            return None;
        }
        Some(match std::mem::take(&mut self.sequence)[..] {
            [b'j'] | [_, _, b'B'] => Key::Move(1),
            [b'k'] | [_, _, b'A'] => Key::Move(-1),
            [b' '] | [_, _, b'6', b'~'] => Key::Move(PAGE),
            [_, _, b'5', b'~'] => Key::Move(-PAGE),
            [b'G'] | [_, _, b'F'] | [_, _, b'4', b'~'] => Key::Move(isize::MAX),
            [b'g'] | [_, _, b'H'] | [_, _, b'1', b'~'] => Key::Move(isize::MIN),
            [b'l'] | [_, _, b'C'] => Key::Queue { forward: true },
            [b'h'] | [_, _, b'D'] => Key::Queue { forward: false },
            [b'd'] => Key::Ended,
            [b'\r' | b'\n'] => Key::Open,
            [b'q'] => Key::Back,
            // Control with C or D, with Z, and with L.
            [.., 0x03 | 0x04] => Key::Quit,
            [0x1a] => Key::Suspend,
            [0x0c] => Key::Redraw,
            _ => return None,
        })
    }
}

/// Hands each key to `take`, from other threads, for as long as it returns true.
pub fn read_keys(take: impl Fn(Key) -> bool + Clone + Send + 'static) -> Result<()> {
    let (mut signals, take_signal) = (Signals::new([SIGHUP, SIGINT, SIGTERM, SIGWINCH])?, take.clone());
    thread::spawn(move || {
        signals.forever().all(|signal| take_signal(if signal == SIGWINCH { Key::Redraw } else { Key::Quit }))
    });
    thread::spawn(move || {
        let (mut keyboard, bytes) = (Keyboard::default(), io::stdin().lock().bytes().map_while(Result::ok));
        bytes.filter_map(|byte| keyboard.take(byte)).chain([Key::Quit]).all(take)
    });
    Ok(())
}

/// The terminal, which is as it was once this is dropped.
pub struct Screen {
    /// The lines that it shows.
    shown: Vec<String>,
    _raw: RawMode,
}

impl Screen {
    pub fn is_possible() -> bool {
        io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    }

    pub fn enter() -> Result<Screen> {
        let screen = Screen { shown: Vec::new(), _raw: RawMode::enter().context("the terminal is not ours to use")? };
        io::stdout().write_all(ENTER.as_bytes())?;
        Ok(screen)
    }

    /// Its width and height. The last column is left out, since terminals disagree about a line that fills it.
    pub fn size(&self) -> (usize, usize) {
        terminal::size().map_or((79, 24), |size| (usize::from(size.cols).saturating_sub(1), size.rows.into()))
    }

    /// Writes the lines that have changed.
    pub fn show(&mut self, lines: &[String]) -> io::Result<()> {
        let changed = lines.iter().enumerate().filter(|&(row, line)| self.shown.get(row) != Some(line));
        let update: String = changed.map(|(row, line)| format!("\x1b[{}H{line}\x1b[K", row + 1)).collect();
        self.shown = lines.to_vec();
        io::stdout().write_all(update.as_bytes()).and_then(|()| io::stdout().flush())
    }

    /// Has every line written again.
    pub fn forget(&mut self) {
        self.shown.clear();
    }

    /// Stops this process, with the terminal as it was, until it is in the foreground again.
    pub fn suspend(self) -> Result<Screen> {
        drop(self);
        signal_hook::low_level::raise(libc::SIGTSTP)?;
        // In the background this stops the process again, until the shell gives it the terminal.
        rustix::termios::tcdrain(io::stdout())?;
        Screen::enter()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = io::stdout().write_all(LEAVE.as_bytes()).and_then(|()| io::stdout().flush());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_one_key_or_none() {
        let mut keyboard = Keyboard::default();
        let keys: Vec<_> =
            b"j\x1b[A\x1bOB\x1b[1;5q\x1b[6~\x1bq".iter().filter_map(|&byte| keyboard.take(byte)).collect();
        assert_eq!(keys, [Key::Move(1), Key::Move(-1), Key::Move(1), Key::Move(PAGE), Key::Back]);
    }
}
