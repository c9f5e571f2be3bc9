// SPDX-License-Identifier: MPL-2.0
//! The host's end of a task's standard input.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::{Buf, Bytes};
use rustix::io::{Errno, ioctl_fionbio, write};

/// At the start of a line this ends a terminal's input. Elsewhere it only passes the unfinished line on.
const CONTROL_D: &[u8] = b"\x04";

/// Input that waits for a task to take it.
pub struct TaskInput {
    descriptor: OwnedFd,
    is_terminal: bool,
    /// Most tasks are never written to, so the descriptor is prepared only when one is.
    is_prepared: bool,
    queue: VecDeque<Bytes>,
    backlog: usize,
    in_line: bool,
    ended: bool,
}

impl TaskInput {
    pub fn pipe(descriptor: OwnedFd) -> TaskInput {
        let queue = VecDeque::new();
        TaskInput {
            descriptor,
            is_terminal: false,
            is_prepared: false,
            queue,
            backlog: 0,
            in_line: false,
            ended: false,
        }
    }

    pub fn terminal(controller: OwnedFd) -> TaskInput {
        TaskInput {
            is_terminal: true,
            ..TaskInput::pipe(controller)
        }
    }

    /// Adds to the input, unless it has ended.
    pub fn push(&mut self, data: &Bytes, eof: bool) {
        if self.ended {
            return;
        }
        if let Some(&last) = data.last() {
            self.in_line = !matches!(last, b'\n' | b'\r');
            self.enqueue(data.clone());
        }
        if eof && self.is_terminal {
            // A terminal stays open for whoever attaches next.
            self.enqueue(CONTROL_D.repeat(1 + usize::from(self.in_line)).into());
            self.in_line = false;
        } else {
            self.ended = eof;
        }
    }

    fn enqueue(&mut self, data: Bytes) {
        self.backlog += data.len();
        self.queue.push_back(data);
    }

    /// The bytes that the task has not taken.
    pub fn backlog(&self) -> usize {
        self.backlog
    }

    /// Writes as much as the task takes, and returns whether the input is still needed. `watch` is called before the
    /// first write, to register the descriptor with the poll.
    pub fn drain(&mut self, watch: impl FnOnce(BorrowedFd) -> std::io::Result<()>) -> bool {
        if !self.queue.is_empty() && !self.is_prepared {
            self.is_prepared = true;
            if ioctl_fionbio(&self.descriptor, true).is_err() || watch(self.descriptor.as_fd()).is_err() {
                return false;
            }
        }
        while let Some(data) = self.queue.front_mut() {
            match write(&self.descriptor, data) {
                Ok(count) => {
                    self.backlog -= count;
                    data.advance(count);
                    self.queue.pop_front_if(|data| data.is_empty());
                }
                Err(Errno::INTR) => {}
                Err(error) => return error == Errno::AGAIN,
            }
        }
        !self.ended
    }
}
