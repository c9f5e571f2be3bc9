// SPDX-License-Identifier: MPL-2.0
//! Sends standard input to a job's tasks.
//!
//! Each piece is answered when the tasks have taken it, and only then is the next one read. So a task that does not
//! read holds up the writer of our input, and nothing else. The pieces are numbered, so one whose answer was lost in a
//! restart can be sent again.
//!
//! The input is one stream for the whole job. The execution service gives each attempt the pieces that earlier attempts
//! took, so the forwarder only has to keep a piece that arrived while no attempt was running.

use std::hash::{BuildHasher, RandomState};
use std::io;

use bytes::Bytes;
use ferroflux_client::{Client, Errno, Error, Message};
use ferroflux_format::{Idset, JobId};
use ferroflux_wire::proto::exec::{Stdin, StdinOnce};
use ferroflux_wire::{Empty, Matchtag};
use rustix::buffer::spare_capacity;

use super::peer::PeerShellInit;

const PIECE_BYTES: usize = 256 << 10;

/// Standard input on its way to one job.
pub struct Forwarder {
    id: JobId,
    ranks: Option<Idset>,
    /// The job's shell, once the instance has been found to lack our topic.
    shell: Option<PeerShellInit>,
    /// The random number that names us to the job.
    writer: u64,
    /// How many pieces the job has taken.
    answered: u64,
    unanswered: Option<(Matchtag, Stdin)>,
    /// A piece to send again, because its answer was lost in a restart or because no attempt was running.
    unsent: Option<Stdin>,
    has_ended: bool,
    /// Whether an attempt is running, as far as we know.
    is_running: bool,
    /// Whether an attempt has started since the unanswered piece was sent.
    has_restarted: bool,
}

impl Forwarder {
    /// Begins by closing the input of the tasks that are not among `ranks`.
    pub fn start(flux: &mut Client, id: JobId, ranks: Option<Idset>, task_count: u32) -> Result<Forwarder, Error> {
        let others = ranks.as_ref().map(|ranks| Idset::below(task_count).difference(ranks));
        let writer = RandomState::new().hash_one(id);
        let mut forwarder = Forwarder {
            id,
            ranks,
            shell: None,
            writer,
            answered: 0,
            unanswered: None,
            unsent: None,
            has_ended: false,
            is_running: true,
            has_restarted: false,
        };
        if others.as_ref().is_some_and(|others| !others.is_empty()) {
            let input = Stdin {
                id,
                ranks: others,
                data: Bytes::new(),
                eof: true,
            };
            forwarder.send(flux, input)?;
        }
        Ok(forwarder)
    }

    /// Stops sending, because the attempt has ended.
    pub fn pause(&mut self) {
        self.is_running = false;
    }

    /// Goes on sending, because another attempt has started.
    pub fn resume(&mut self) {
        self.is_running = true;
        self.has_restarted = true;
    }

    /// Whether the next piece should be read.
    pub fn wants_more(&self) -> bool {
        self.is_running && !self.has_ended && self.unanswered.is_none() && self.unsent.is_none()
    }

    /// Reads and sends the bytes that standard input has ready. An error in reading counts as its end.
    pub fn read(&mut self, flux: &mut Client) -> Result<(), Error> {
        let mut data = Vec::with_capacity(PIECE_BYTES);
        if let Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) =
            rustix::io::read(io::stdin(), spare_capacity(&mut data))
        {
            return Ok(());
        }
        self.has_ended = data.is_empty();
        let input = Stdin {
            id: self.id,
            ranks: self.ranks.clone(),
            data: data.into(),
            eof: self.has_ended,
        };
        self.send(flux, input)
    }

    pub fn matches(&self, message: &Message) -> bool {
        self.unanswered.as_ref().is_some_and(|(tag, _)| *tag == message.tag())
    }

    /// Takes the answer to a piece. After an error nothing more is sent.
    pub fn accept(&mut self, flux: &mut Client, answer: Message, shell: Option<&PeerShellInit>) -> Result<(), Error> {
        let (Some((_, piece)), Err(error)) = (self.unanswered.take(), answer.into_result::<Empty>()) else {
            self.answered += 1;
            return Ok(());
        };
        if error.errno == Errno::ECONNRESET {
            let is_safe = self.shell.is_none() || piece.data.is_empty();
            self.unsent = is_safe.then_some(piece);
            return if is_safe {
                Ok(())
            } else {
                Err(error.context("the last piece may not have arrived"))
            };
        }
        if error.errno == Errno::ENOENT {
            // The attempt that the piece was meant for is over. If we have seen the next one start, the piece goes there
            // now. Otherwise it waits for that, or for the end of the job.
            self.is_running &= self.has_restarted;
            self.unsent = Some(piece);
            return Ok(());
        }
        if error.errno == Errno::ENOSYS && self.shell.is_none() && shell.is_some() {
            self.shell = shell.cloned();
            return self.send(flux, piece);
        }
        self.has_ended = true;
        // The job is over, or reads a file, or has had the end of its input from someone else.
        let is_expected = [Errno::ENOSYS, Errno::EROFS, Errno::EPIPE].contains(&error.errno);
        if is_expected || piece.data.is_empty() {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Sends the piece that has to be sent again, if there is one and an attempt is running.
    pub fn repeat(&mut self, flux: &mut Client) -> Result<(), Error> {
        self.unsent
            .take_if(|_| self.is_running)
            .map_or(Ok(()), |piece| self.send(flux, piece))
    }

    fn send(&mut self, flux: &mut Client, piece: Stdin) -> Result<(), Error> {
        let tag = match &self.shell {
            Some(shell) => shell.send(flux, &piece)?,
            None => flux
                .send(&StdinOnce {
                    writer: self.writer,
                    number: self.answered + 1,
                    input: piece.clone(),
                })?
                .tag(),
        };
        self.unanswered = Some((tag, piece));
        self.has_restarted = false;
        Ok(())
    }
}
