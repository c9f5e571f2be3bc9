// SPDX-License-Identifier: MPL-2.0
//! Sends standard input to the tasks of `flux job exec`. A piece is read only once they have taken the last.

use std::io;

use anyhow::{Context, Result};
use ferroflux_client::{Client, Errno, Message};
use ferroflux_format::JobId;
use ferroflux_wire::proto::exec::TasksInput;
use ferroflux_wire::{Empty, Matchtag};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno as Os;

use crate::submit::attach::terminal::is_in_background;

const PIECE_BYTES: usize = 256 << 10;
/// How often to look whether we have come to the foreground.
const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Standard input on its way to one step of a job.
pub struct InputForwarder {
    id: JobId,
    /// The step, while it takes input.
    step: Option<u32>,
    unanswered: Option<Matchtag>,
}

impl InputForwarder {
    /// It reads nothing until [`InputForwarder::begin`].
    pub fn new(id: JobId) -> InputForwarder {
        InputForwarder {
            id,
            step: None,
            unanswered: None,
        }
    }

    pub fn begin(&mut self, step: u32) {
        self.step = Some(step);
    }

    /// Sends input until a response with the tag `awaited` comes, and returns that.
    pub fn feed_until(&mut self, flux: &mut Client, awaited: Matchtag) -> Result<Message> {
        loop {
            let message = match self.step.filter(|_| self.unanswered.is_none() && !flux.has_buffered()) {
                Some(step) => self.wait_and_send(flux, step).and_then(|()| Ok(flux.try_recv()?))?,
                None => Some(flux.recv()?),
            };
            let Some(message) = message else { continue };
            if message.tag() == awaited {
                return Ok(message);
            }
            if self.unanswered.take_if(|tag| *tag == message.tag()).is_some() {
                match message.into_result::<Empty>() {
                    // The tasks have ended, and the response that says so is on its way.
                    Err(error) if error.errno == Errno::ENOENT => self.step = None,
                    result => drop(result.context("cannot send input")?),
                }
            }
        }
    }

    /// Waits for the instance or for input, and sends any input that is ready. A read error ends the input.
    fn wait_and_send(&mut self, flux: &mut Client, step: u32) -> Result<()> {
        let (stdin, may_read) = (io::stdin(), !is_in_background());
        let mut sources = [PollFd::new(flux, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        match poll(&mut sources[..1 + usize::from(may_read)], (!may_read).then_some(&TICK)) {
            Ok(_) | Err(Os::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if sources[1].revents().is_empty() {
            return Ok(());
        }
        let mut data = Vec::with_capacity(PIECE_BYTES);
        if !matches!(
            rustix::io::read(&stdin, spare_capacity(&mut data)),
            Err(Os::AGAIN | Os::INTR)
        ) {
            self.step = self.step.filter(|_| !data.is_empty());
            self.unanswered = Some(
                flux.send(&TasksInput {
                    id: self.id,
                    step,
                    data: data.into(),
                })?
                .tag(),
            );
        }
        Ok(())
    }
}
