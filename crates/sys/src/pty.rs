// SPDX-License-Identifier: MPL-2.0
//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

/// Both sides of a new pseudo-terminal of 24 rows and 80 columns.
#[derive(Debug)]
pub struct Pty {
    /// The side that the user reads and writes.
    pub controller: OwnedFd,
    /// The side that a program has as its terminal.
    pub terminal: OwnedFd,
}

impl Pty {
    /// Opens a pseudo-terminal, which does not become the caller's controlling terminal.
    pub fn open() -> io::Result<Pty> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let controller = openpt(flags)?;
        unlockpt(&controller)?;
        let terminal = ioctl_tiocgptpeer(&controller, flags)?;
        resize(&controller, 24, 80)?;
        Ok(Pty { controller, terminal })
    }
}

/// Sets a terminal's size, which sends SIGWINCH to the program in its foreground.
pub fn resize(terminal: impl AsFd, rows: u16, columns: u16) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?)
}
