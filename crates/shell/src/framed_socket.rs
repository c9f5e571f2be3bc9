// SPDX-License-Identifier: MPL-2.0
//! A socket between a host and its child: a guest's shell, or a PMIx server. Each frame has its length in front.
//! Nothing blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub struct FramedSocket {
    socket: UnixStream,
    inbox: BytesMut,
    outbox: BytesMut,
    longest: usize,
}

impl FramedSocket {
    /// It takes no frame that is longer than `longest`.
    pub fn new(socket: UnixStream, longest: usize, registry: &Registry, token: Token) -> io::Result<FramedSocket> {
        socket.set_nonblocking(true)?;
        registry.register(
            &mut SourceFd(&socket.as_raw_fd()),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(FramedSocket {
            socket,
            inbox: BytesMut::new(),
            outbox: BytesMut::new(),
            longest,
        })
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.outbox.put_u64(frame.len() as u64);
        self.outbox.put_slice(frame);
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    /// Writes as much as the socket takes. If the other end has gone, [`FramedSocket::receive`] will say so.
    pub fn flush(&mut self) {
        while !self.outbox.is_empty() {
            match self.socket.write(&self.outbox) {
                Ok(written) => self.outbox.advance(written),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.outbox.clear(),
            }
        }
    }

    /// The next frame, if it has come. A frame that is too long is `InvalidData`, and any other error is the end.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<Bytes>> {
        loop {
            match self.inbox.first_chunk().map(|length| u64::from_be_bytes(*length)) {
                Some(length) if length > self.longest as u64 => return Err(ErrorKind::InvalidData.into()),
                Some(length) if self.inbox.len() - 8 >= length as usize => {
                    self.inbox.advance(8);
                    return Ok(Some(self.inbox.split_to(length as usize).freeze()));
                }
                _ => {}
            }
            match self.socket.read(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.inbox.put_slice(&buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}
