// SPDX-License-Identifier: MPL-2.0
//! Sends standard input to a job's tasks.
//!
//! Each piece is answered when the tasks have taken it, and only then is the next one read. So a task that does not
//! read holds up the writer of our input, and nothing else.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use ferroflux_client::{Client, Errno, Error, Message};
use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_wire::proto::exec::Stdin;
use ferroflux_wire::{Empty, Json, Matchtag, json_body, rpc};
use rustix::buffer::spare_capacity;
use serde::{Deserialize, Serialize};

const PIECE_BYTES: usize = 256 << 10;

/// The context of the `shell.init` event (RFC 50).
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Shell {
    /// Under flux-core, the service that takes input, and the rank that it is on.
    service: Option<String>,
    leader_rank: Option<Rank>,
    pty: Option<Json>,
}

impl Shell {
    /// Whether the job has a terminal that a user is expected at.
    pub fn is_interactive(&self) -> bool {
        self.pty.is_some()
    }
}

/// Input as flux-core's shell takes it: an I/O object of RFC 24.
#[derive(Serialize, Deserialize)]
struct ShellStdin {
    stream: String,
    rank: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<String>,
    eof: bool,
}

json_body!(ShellStdin);
rpc!(ShellStdin => Empty, "shell.stdin");

impl From<&Stdin> for ShellStdin {
    fn from(piece: &Stdin) -> ShellStdin {
        let data = (!piece.data.is_empty()).then(|| BASE64.encode(&piece.data));
        let rank = piece.ranks.as_ref().map_or("all".into(), Idset::to_string);
        ShellStdin {
            stream: "stdin".into(),
            rank,
            encoding: data.as_ref().map(|_| "base64".into()),
            data,
            eof: piece.eof,
        }
    }
}

/// Standard input on its way to one job.
pub struct Forwarder {
    id: JobId,
    ranks: Option<Idset>,
    /// The shell's own service, once the instance has been found to lack our topic.
    shell_service: Option<(Rank, String)>,
    unanswered: Option<(Matchtag, Stdin)>,
    has_ended: bool,
}

impl Forwarder {
    /// Begins by closing the input of the tasks that are not among `ranks`.
    pub fn start(flux: &mut Client, id: JobId, ranks: Option<Idset>, task_count: u32) -> Result<Forwarder, Error> {
        let others = ranks.as_ref().map(|ranks| Idset::below(task_count).difference(ranks));
        let mut forwarder = Forwarder { id, ranks, shell_service: None, unanswered: None, has_ended: false };
        if others.as_ref().is_some_and(|others| !others.is_empty()) {
            forwarder.send(flux, Stdin { id, ranks: others, data: Bytes::new(), eof: true })?;
        }
        Ok(forwarder)
    }

    /// Whether the next piece should be read.
    pub fn is_hungry(&self) -> bool {
        !self.has_ended && self.unanswered.is_none()
    }

    /// Reads and sends what standard input has ready. One that can't be read has ended.
    pub fn read(&mut self, flux: &mut Client) -> Result<(), Error> {
        let mut data = Vec::with_capacity(PIECE_BYTES);
        if let Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) =
            rustix::io::read(io::stdin(), spare_capacity(&mut data))
        {
            return Ok(());
        }
        self.has_ended = data.is_empty();
        self.send(flux, Stdin { id: self.id, ranks: self.ranks.clone(), data: data.into(), eof: self.has_ended })
    }

    pub fn matches(&self, message: &Message) -> bool {
        self.unanswered.as_ref().is_some_and(|(tag, _)| *tag == message.tag())
    }

    /// Takes the answer to a piece. After an error nothing more is sent.
    pub fn accept(&mut self, flux: &mut Client, answer: Message, shell: Option<&Shell>) -> Result<(), Error> {
        let (Some((_, piece)), Err(error)) = (self.unanswered.take(), answer.into_result::<Empty>()) else {
            return Ok(());
        };
        if error.errno == Errno::ENOSYS && self.shell_service.is_none() {
            self.shell_service = shell.and_then(|shell| shell.leader_rank.zip(shell.service.clone()));
            if self.shell_service.is_some() {
                return self.send(flux, piece);
            }
        }
        self.has_ended = true;
        // The job is over, or reads a file, or has had the end of its input from someone else.
        let is_expected = [Errno::ENOENT, Errno::ENOSYS, Errno::EROFS, Errno::EPIPE].contains(&error.errno);
        if is_expected || piece.data.is_empty() { Ok(()) } else { Err(error) }
    }

    fn send(&mut self, flux: &mut Client, piece: Stdin) -> Result<(), Error> {
        let tag = match &self.shell_service {
            Some((rank, service)) => flux.send_to_service(*rank, service, &ShellStdin::from(&piece))?.tag(),
            None => flux.send(&piece)?.tag(),
        };
        self.unanswered = Some((tag, piece));
        Ok(())
    }
}
