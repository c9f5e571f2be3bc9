// SPDX-License-Identifier: MPL-2.0
//! Messages over one socket that never blocks.

use std::io::{self, ErrorKind, Read};

use ferroflux_wire::Message;
use ferroflux_wire::codec::{self, CodecError, Decoded, Decoder};
use mio::net::UnixStream;
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{SendFlags, send};

/// How much of an emptied buffer is kept, unless a stream says otherwise.
const KEPT_BYTES: usize = 4 << 20;

/// The state of a socket after a read.
#[derive(Debug, PartialEq, Eq)]
pub enum ReadStatus {
    /// No more input is waiting.
    Exhausted,
    /// There may be more.
    More,
    /// The other end has closed.
    Closed,
}

pub struct MessageStream {
    pub socket: UnixStream,
    decoder: Decoder,
    unsent: Vec<u8>,
    /// How much at the start of `unsent` has been written.
    sent: usize,
    /// The other end is closing, so a short read is not the last one.
    pub closing: bool,
    /// How much of an emptied buffer is kept.
    pub kept_bytes: usize,
    /// Whether the socket gets a larger buffer when it is next full.
    pub may_grow: bool,
}

impl MessageStream {
    /// A stream whose first bytes are `greeting`.
    pub fn new(socket: UnixStream, greeting: &[u8]) -> MessageStream {
        MessageStream {
            socket,
            decoder: Decoder::default(),
            unsent: greeting.into(),
            sent: 0,
            closing: false,
            kept_bytes: KEPT_BYTES,
            may_grow: true,
        }
    }

    /// Reads once, through `scratch`.
    pub fn read(&mut self, scratch: &mut [u8], mut sink: impl FnMut(Message)) -> Result<ReadStatus, CodecError> {
        self.read_within(
            scratch,
            usize::MAX,
            |(Decoded::Whole(message) | Decoded::Skipped(message, _))| sink(message),
        )
    }

    /// The size of the message that has begun to arrive.
    pub fn expected(&self) -> usize {
        self.decoder.expected()
    }

    /// Reads once, skipping any message that is larger than `room`.
    pub fn read_within(
        &mut self,
        scratch: &mut [u8],
        room: usize,
        sink: impl FnMut(Decoded),
    ) -> Result<ReadStatus, CodecError> {
        match self.socket.read(scratch) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(ReadStatus::Exhausted),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(ReadStatus::More),
            Ok(0) | Err(_) => Ok(ReadStatus::Closed),
            Ok(count) => {
                self.decoder.feed_within(&scratch[..count], room, sink)?;
                Ok(if count == scratch.len() || self.closing {
                    ReadStatus::More
                } else {
                    ReadStatus::Exhausted
                })
            }
        }
    }

    /// Adds a message to those that the next write takes.
    pub fn push(&mut self, message: &Message) -> Result<(), CodecError> {
        codec::encode(message, &mut self.unsent)
    }

    /// The bytes that the other end has not taken.
    pub fn backlog(&self) -> usize {
        self.unsent.len() - self.sent
    }

    /// Drops the unwritten bytes, after which the stream is of no further use.
    pub fn discard(&mut self) {
        self.unsent = Vec::new();
        self.sent = 0;
    }

    /// Writes as much as the socket takes. After an error nothing is left to write.
    pub fn write(&mut self) -> io::Result<()> {
        while self.backlog() > 0 {
            match send(&self.socket, &self.unsent[self.sent..], SendFlags::NOSIGNAL) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) if std::mem::take(&mut self.may_grow) => {
                    // The system may refuse, which costs only speed.
                    let _ = set_socket_send_buffer_size(&self.socket, codec::SOCKET_BYTES);
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => {
                    self.discard();
                    return Err(error.into());
                }
            }
        }
        if self.sent >= self.backlog() {
            self.unsent.drain(..std::mem::take(&mut self.sent));
        }
        if self.unsent.capacity() > self.kept_bytes.max(4 * self.unsent.len()) {
            self.unsent.shrink_to_fit();
        }
        Ok(())
    }
}
