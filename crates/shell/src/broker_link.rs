// SPDX-License-Identifier: MPL-2.0
//! A host's connection to one broker. Sending never blocks, so the host can pause tasks even while the broker hangs.

use std::os::fd::{AsFd, AsRawFd};

use ferroflux_client::{Client, Pending};
use ferroflux_wire::proto::shell::{FollowOrders, Notices, Orders};
use ferroflux_wire::{Error, Flags, Matchtag, Message, Target, codec};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

pub struct BrokerLink {
    client: Client,
    orders: Pending<FollowOrders>,
    token: Token,
    /// Encoded notices, of which the first `sent` bytes have been written. The steps' credit bounds the rest.
    outbox: Vec<u8>,
    sent: usize,
    /// Whether the poll also reports when the socket has room.
    awaits_room: bool,
}

/// The result of a read from the stream of orders.
pub enum Incoming {
    Orders(Orders),
    NothingYet,
    /// The broker has told the host to exit.
    End,
}

impl BrokerLink {
    /// Asks for orders. The events of the connection will have `token`.
    pub fn open(mut client: Client, request: &FollowOrders, registry: &Registry, token: Token) -> Result<Self, Error> {
        let orders = client.send(request)?;
        registry.register(&mut SourceFd(&client.as_fd().as_raw_fd()), token, Interest::READABLE)?;
        Ok(BrokerLink {
            client,
            orders,
            token,
            outbox: Vec::new(),
            sent: 0,
            awaits_room: false,
        })
    }

    pub fn close(self, registry: &Registry) {
        // A task that is being spawned shares the descriptor for a moment, so closing it may not be enough.
        let _ = registry.deregister(&mut SourceFd(&self.client.as_fd().as_raw_fd()));
    }

    /// Whether messages have been read from the socket already, so that no event will report them.
    pub fn has_buffered(&self) -> bool {
        self.client.has_buffered()
    }

    pub fn receive(&mut self) -> Result<Incoming, Error> {
        let Some(message) = self.client.try_recv()? else {
            return Ok(Incoming::NothingYet);
        };
        Ok(self.orders.decode(message)?.map_or(Incoming::End, Incoming::Orders))
    }

    /// Queues some notices, or none, and writes as much as the socket takes.
    pub fn send(&mut self, notices: Notices, registry: &Registry) -> Result<(), Error> {
        if !notices.0.is_empty() {
            let message = Message {
                flags: Flags::NO_RESPONSE,
                ..Message::request(notices, Target::Any, Matchtag::NONE)
            };
            codec::encode(&message, &mut self.outbox).map_err(Error::protocol)?;
        }
        while self.sent < self.outbox.len() {
            match net::send(
                &self.client,
                &self.outbox[self.sent..],
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(std::io::Error::from(error).into()),
            }
        }
        // The rest is moved to the front only when that is cheap compared with what was written.
        if self.sent >= self.outbox.len() / 2 {
            self.outbox.drain(..self.sent);
            self.sent = 0;
        }
        if self.awaits_room == self.outbox.is_empty() {
            self.awaits_room = !self.awaits_room;
            let mut interest = Interest::READABLE;
            if self.awaits_room {
                interest |= Interest::WRITABLE;
                // The system may refuse, which costs only speed.
                let _ = net::sockopt::set_socket_send_buffer_size(&self.client, codec::SOCKET_BYTES);
            }
            registry.reregister(&mut SourceFd(&self.client.as_fd().as_raw_fd()), self.token, interest)?;
        }
        Ok(())
    }
}
