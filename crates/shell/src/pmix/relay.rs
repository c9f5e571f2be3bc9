// SPDX-License-Identifier: MPL-2.0
//! Copying bytes between one client and libpmix, without blocking.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use bytes::{Buf, BytesMut};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

/// The connection of a client, and the one to libpmix that stands for it.
pub struct Relay {
    client: TcpStream,
    library: UnixStream,
    /// The bytes that each side has not taken yet.
    for_client: BytesMut,
    for_library: BytesMut,
    is_accepted: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RelayState {
    Open,
    Closed,
    /// libpmix has turned the client away. The client does not know yet.
    Refused,
}

impl Relay {
    /// `client` must be registered with `token` already. The events of `library` will have it too.
    pub fn new(client: TcpStream, library: UnixStream, registry: &Registry, token: Token) -> io::Result<Relay> {
        library.set_nonblocking(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&library.as_raw_fd()), token, interest)?;
        Ok(Relay {
            client,
            library,
            for_client: BytesMut::new(),
            for_library: BytesMut::new(),
            is_accepted: false,
        })
    }

    /// Ends the client's connection, even if this process has inherited another descriptor for it.
    pub fn close(self, registry: &Registry) {
        let _ = registry.deregister(&mut SourceFd(&self.client.as_raw_fd()));
        let _ = self.client.shutdown(Shutdown::Both);
    }

    /// Copies all that can be copied now.
    pub fn advance(&mut self, buffer: &mut [u8]) -> RelayState {
        if !copy(&self.client, &mut self.for_library, &self.library, buffer) {
            return RelayState::Closed;
        }
        // libpmix answers a client's greeting with a status of four bytes, which is 0 for success. Some versions
        // refuse a client by closing its connection instead.
        while !self.is_accepted {
            match self.library.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return RelayState::Open,
                Ok(0) | Err(_) => return RelayState::Refused,
                Ok(count) => self.for_client.extend_from_slice(&buffer[..count]),
            }
            match self.for_client.first_chunk() {
                Some([0, 0, 0, 0]) => self.is_accepted = true,
                Some(_) => return RelayState::Refused,
                None => {}
            }
        }
        if copy(&self.library, &mut self.for_client, &self.client, buffer) {
            RelayState::Open
        } else {
            RelayState::Closed
        }
    }
}

/// Copies until either side would block, and returns whether `source` is still open. It reads only when nothing is
/// `pending`, so a source is found closed only after all its bytes have been written.
fn copy(mut source: impl Read, pending: &mut BytesMut, mut sink: impl Write, buffer: &mut [u8]) -> bool {
    loop {
        while !pending.is_empty() {
            match sink.write(pending) {
                Ok(count) => pending.advance(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                // The sink has gone, which the copy in the other direction will find.
                Err(_) => pending.clear(),
            }
        }
        match source.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
            Ok(0) | Err(_) => return false,
            Ok(count) => pending.extend_from_slice(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    /// A relay, and the far ends of its two connections.
    fn relay() -> (TcpStream, Relay, UnixStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        accepted.set_nonblocking(true).unwrap();
        let (ours, library) = UnixStream::pair().unwrap();
        let relay = Relay::new(accepted, ours, mio::Poll::new().unwrap().registry(), Token(0)).unwrap();
        (client, relay, library)
    }

    #[test]
    fn all_that_the_library_has_sent_arrives_before_the_end() {
        let (mut client, mut relay, mut library) = relay();
        let sent: Vec<u8> = (0..8 << 20).map(|index: u32| (index / 4) as u8).collect();
        thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || library.write_all(sent).unwrap());
            scope.spawn(move || {
                while relay.advance(&mut [0; 4096]) == RelayState::Open {
                    thread::yield_now();
                }
            });
            let mut received = Vec::new();
            client.read_to_end(&mut received).unwrap();
            assert!(received == *sent);
        });
    }

    #[test]
    fn a_refusal_is_kept_from_the_client() {
        for answer in [&[][..], &[0, 0], &(-12_i32).to_be_bytes()] {
            let (mut client, mut relay, mut library) = relay();
            library.write_all(answer).unwrap();
            library.shutdown(Shutdown::Both).unwrap();
            assert_eq!(relay.advance(&mut [0; 16]), RelayState::Refused);
            client.set_nonblocking(true).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
    }
}
