// SPDX-License-Identifier: MPL-2.0
//! The host's end of a task's standard output or error.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, mem};

use bytes::Bytes;
use rustix::io::{Errno, ioctl_fionbio, read};
use rustix::pipe::fcntl_setpipe_size;

/// An unfinished line is passed on when it is this long.
const LONGEST_LINE: usize = 1 << 20;
/// The capacity of a pipe unless it is enlarged.
const USUAL_PIPE: usize = 64 << 10;

/// Output that a task writes.
pub struct TaskOutput {
    descriptor: OwnedFd,
    is_terminal: bool,
    buffers_lines: bool,
    is_enlarged: bool,
    unfinished_line: Vec<u8>,
    /// Whether it is among those that wait to be read.
    pub is_ready: bool,
    /// Whether every writer has closed it, so that no more events will come.
    pub is_hung_up: bool,
}

/// The state of the stream after a read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadState {
    More,
    NothingYet,
    Closed,
}

impl TaskOutput {
    pub fn pipe(descriptor: OwnedFd, buffers_lines: bool) -> io::Result<TaskOutput> {
        ioctl_fionbio(&descriptor, true)?;
        Ok(TaskOutput {
            descriptor,
            is_terminal: false,
            buffers_lines,
            is_enlarged: false,
            unfinished_line: Vec::new(),
            is_ready: false,
            is_hung_up: false,
        })
    }

    pub fn terminal(controller: OwnedFd) -> io::Result<TaskOutput> {
        Ok(TaskOutput {
            is_terminal: true,
            ..TaskOutput::pipe(controller, false)?
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Reads once, through `buffer`, and returns the output that may be passed on.
    pub fn read(&mut self, buffer: &mut [u8]) -> (Bytes, ReadState) {
        let count = match read(&self.descriptor, &mut *buffer) {
            Err(Errno::AGAIN) => return (Bytes::new(), ReadState::NothingYet),
            Err(Errno::INTR) => return (Bytes::new(), ReadState::More),
            Ok(0) | Err(_) => return (self.take_unfinished_line(), ReadState::Closed),
            Ok(count) => count,
        };
        if count >= USUAL_PIPE && !mem::replace(&mut self.is_enlarged, true) {
            // Fewer, larger reads for a task that fills its pipe. The system may refuse, which costs only speed.
            let _ = fcntl_setpipe_size(&self.descriptor, buffer.len());
        }
        // A short read has emptied a pipe, but a terminal gives only a little at a time.
        let is_empty = count < buffer.len() && !self.is_terminal && !self.is_hung_up;
        (
            self.finished_lines(&buffer[..count]),
            if is_empty {
                ReadState::NothingYet
            } else {
                ReadState::More
            },
        )
    }

    fn finished_lines(&mut self, data: &[u8]) -> Bytes {
        let end = match memchr::memrchr(b'\n', data) {
            _ if !self.buffers_lines => data.len(),
            Some(newline) => newline + 1,
            None if self.unfinished_line.len() + data.len() >= LONGEST_LINE => data.len(),
            None => {
                self.unfinished_line.extend_from_slice(data);
                return Bytes::new();
            }
        };
        let lines = [&self.unfinished_line, &data[..end]].concat();
        self.unfinished_line = data[end..].to_vec();
        lines.into()
    }

    pub fn take_unfinished_line(&mut self) -> Bytes {
        mem::take(&mut self.unfinished_line).into()
    }
}

impl AsFd for TaskOutput {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
