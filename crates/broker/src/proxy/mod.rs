// SPDX-License-Identifier: MPL-2.0
//! A socket that stands in for a broker's own, for `flux proxy`. Its user carries messages to and from the broker.

mod router;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;
use std::{io, mem, process};

use ferroflux_wire::{Error, Hop, Message};
use mio::net::UnixListener;
use router::Router;
use rustix::event::{PollFd, PollFlags};

use crate::broker::clients::stream::{MessageStream, ReadStatus};

const READ_BYTES: usize = 256 << 10;
/// When the only client has more than this unread, the proxy stops reading from the broker.
const PAUSE_BYTES: usize = 1 << 20;
/// With more than this unread, a client is dropped, as a broker would drop it.
const DROP_BYTES: usize = 256 << 20;

/// The clients' side of a proxy. Nothing here blocks.
pub struct Proxy {
    listener: UnixListener,
    streams: BTreeMap<Hop, MessageStream>,
    router: Router,
    /// flux-core's services know a client by its first hop alone, so names must differ from those of other proxies.
    prefix: String,
    accepted: u64,
    scratch: Vec<u8>,
}

impl Proxy {
    /// Listens at `path`, which must be in a directory that only this user can enter.
    pub fn bind(path: &Path) -> io::Result<Proxy> {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u32;
        let prefix = format!("proxy-{}-{started:x}", process::id());
        let (streams, router, accepted) = Default::default();
        Ok(Proxy {
            listener: UnixListener::bind(path)?,
            streams,
            router,
            prefix,
            accepted,
            scratch: vec![0; READ_BYTES],
        })
    }

    /// The descriptors to poll before the next [`Proxy::collect`] or [`Proxy::flush`].
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let streams = self.streams.values().map(|stream| {
            PollFd::new(
                &stream.socket,
                if stream.backlog() > 0 {
                    PollFlags::IN | PollFlags::OUT
                } else {
                    PollFlags::IN
                },
            )
        });
        streams.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    /// Whether to leave the broker's messages unread for now, so that its services slow down. That is safe only with
    /// one client: of two, the slow one may be waiting for the other.
    pub fn is_congested(&self) -> bool {
        self.streams.len() == 1 && self.streams.values().all(|stream| stream.backlog() > PAUSE_BYTES)
    }

    /// Accepts clients and reads from them, and gives the messages for the broker.
    pub fn collect(&mut self) -> Vec<Message> {
        while let Ok((socket, _)) = self.listener.accept() {
            self.accepted += 1;
            let name = Hop::parse(format!("{}-{}", self.prefix, self.accepted).as_bytes());
            self.streams.insert(name, MessageStream::new(socket, &[0]));
        }
        self.streams.retain(|name, stream| {
            let progress = stream.read(&mut self.scratch, |message| self.router.take_from_client(name, message));
            let stays =
                matches!(progress, Ok(ReadStatus::More | ReadStatus::Exhausted)) && stream.backlog() <= DROP_BYTES;
            if !stays {
                self.router.lose_client(name);
            }
            stays
        });
        mem::take(&mut self.router.to_broker)
    }

    /// Takes a message from the broker.
    pub fn deliver(&mut self, message: Message) {
        self.router.take_from_broker(message);
    }

    /// Fails the clients' open requests. The next [`Proxy::collect`] is for a new connection to the broker.
    pub fn reset(&mut self, error: &Error) {
        self.router.lose_broker(error);
    }

    /// Writes to the clients. One that has gone is noticed when it is next read.
    pub fn flush(&mut self) {
        for (name, message) in self.router.to_clients.drain(..) {
            // The message came through the same codec, with a longer route, so it fits.
            if let Some(stream) = self.streams.get_mut(&name) {
                let _ = stream.push(&message);
            }
        }
        for stream in self.streams.values_mut() {
            let _ = stream.write();
        }
    }

    /// Whether messages for the broker wait for a [`Proxy::collect`].
    pub fn has_messages(&self) -> bool {
        !self.router.to_broker.is_empty()
    }
}
