// SPDX-License-Identifier: MPL-2.0
//! The ZeroMQ sockets of the overlay: a ROUTER for the children and a DEALER to the parent, both under CURVE (RFC 12).

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_wire::codec::{self, CodecError};
use ferroflux_wire::{Errno, Error, Message};
use ferroflux_zmq::{Authenticator, Context, EventKind, Frame, KeyPair, PublicKey, Socket};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::attributes::Attributes;
use crate::settings::Timing;

/// How many messages are taken from a socket before others have a turn.
const BATCH: usize = 1024;
/// A frame of this size keeps its buffer, and a smaller one is copied so that it keeps no shared buffer alive.
const OWNED_FRAME_BYTES: usize = 8 << 10;
const LINGER: Duration = Duration::from_secs(5);
const RECONNECT: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(2));

/// The ZeroMQ routing id of a child's socket. Each start of a broker has a new one.
pub type Identity = Arc<[u8]>;

/// A message or a connection event from the sockets.
pub enum OverlayInput {
    FromParent(Result<Message, CodecError>),
    FromChild(Identity, Result<Message, CodecError>),
    ParentEvent(EventKind),
    /// An event on a connection from a child or from an unknown peer. libzmq does not say which connection.
    ChildEvent(EventKind),
    /// A peer at this address had a key that is not listed.
    Refused(String),
}

/// Carries messages to a broker's neighbours: its [`Sockets`], or a simulation.
pub trait Transport {
    /// Sends to a child, or else to the parent, and says whether the peer is still there.
    fn send(&mut self, child: Option<&Identity>, message: &Message) -> bool;

    /// Reads pending input, and returns whether there may be more. A lost parent is reported after its last message.
    fn receive(&mut self, arrivals: &mut Vec<OverlayInput>) -> bool;

    /// Gives the messages that are queued for the parent time to be sent before the process ends.
    fn linger(&self) {}
}

pub struct Sockets {
    parent: Option<Socket>,
    children: Option<(Socket, Authenticator)>,
    context: Context,
    keys: KeyPair,
    timing: Timing,
    uses_ipv6: bool,
}

fn failure(error: ferroflux_zmq::Error) -> Error {
    Error::new(Errno(error.errno().cast_unsigned()), error)
}

impl Sockets {
    pub fn new(keys: KeyPair, timing: Timing, uses_ipv6: bool) -> Result<Sockets, Error> {
        Ok(Sockets {
            parent: None,
            children: None,
            context: Context::new().map_err(failure)?,
            keys,
            timing,
            uses_ipv6,
        })
    }

    pub fn public_key(&self) -> PublicKey {
        self.keys.public()
    }

    /// Queues have no limit, since no message may be dropped. Flow control and the timeout on a silent peer bound them.
    fn prepare(&self, socket: &mut Socket) -> Result<(), ferroflux_zmq::Error> {
        socket.set_send_high_water_mark(None)?;
        socket.set_recv_high_water_mark(None)?;
        socket.set_max_message_size(codec::MAX_MESSAGE_BYTES)?;
        socket.set_ipv6(self.uses_ipv6)?;
        socket.set_tcp_user_timeout(self.timing.tcp_user_timeout.unwrap_or_default())?;
        socket.start_monitor().map(drop)
    }

    /// Listens for children, and gives the endpoint as it was bound.
    pub fn listen(&mut self, endpoint: &str) -> Result<String, Error> {
        let router = self.children.take().map_or_else(|| self.router(), Ok);
        let bound = router.and_then(|router| self.children.insert(router).0.bind(endpoint));
        bound.map_err(|error| failure(error).context(format_args!("cannot listen at {endpoint}")))
    }

    fn router(&self) -> Result<(Socket, Authenticator), ferroflux_zmq::Error> {
        let (authenticator, mut socket) = (Authenticator::new(&self.context)?, self.context.router()?);
        self.prepare(&mut socket)?;
        socket.set_backlog(4096)?;
        socket.set_curve_server(&self.keys)?;
        Ok((socket, authenticator))
    }

    /// Admits the children that have this key.
    pub fn allow(&mut self, key: PublicKey) {
        if let Some((_, authenticator)) = &mut self.children {
            authenticator.allow(key);
        }
    }

    /// Starts to connect to the parent, and keeps trying.
    pub fn connect(&mut self, endpoint: &str, key: &PublicKey, attributes: &mut Attributes) -> Result<(), Error> {
        attributes.set("tbon.parent-endpoint", endpoint);
        let identity = attributes.get("broker.uuid").unwrap_or_default();
        let connect = || {
            let mut socket = self.context.dealer()?;
            self.prepare(&mut socket)?;
            socket.set_routing_id(identity.as_bytes())?;
            socket.set_reconnect_interval(RECONNECT.0, RECONNECT.1)?;
            socket.set_connect_timeout(self.timing.connect_timeout.unwrap_or_default())?;
            socket.set_curve_client(&self.keys, key)?;
            socket.connect(endpoint).map(|()| socket)
        };
        self.parent = Some(connect().map_err(|e| failure(e).context(format_args!("cannot connect to {endpoint}")))?);
        Ok(())
    }

    fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.parent.iter().chain(self.children.iter().map(|(socket, _)| socket))
    }

    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        let monitors = self.sockets().filter_map(Socket::monitor).map(AsRawFd::as_raw_fd);
        let authenticator = self.children.iter().map(|(_, authenticator)| authenticator.as_raw_fd());
        for descriptor in self
            .sockets()
            .map(AsRawFd::as_raw_fd)
            .chain(monitors)
            .chain(authenticator)
        {
            registry.register(&mut SourceFd(&descriptor), token, Interest::READABLE)?;
        }
        Ok(())
    }
}

impl Transport for Sockets {
    fn linger(&self) {
        if let Some(socket) = &self.parent {
            let _ = socket.set_linger(LINGER);
        }
    }

    fn send(&mut self, child: Option<&Identity>, message: &Message) -> bool {
        let socket = if child.is_some() {
            self.children.as_ref().map(|(socket, _)| socket)
        } else {
            self.parent.as_ref()
        };
        let mut frames: Vec<Vec<u8>> = child.iter().map(|identity| identity.to_vec()).collect();
        codec::for_each_frame(message, |frame| frames.push(frame.into()));
        socket.is_some_and(|socket| socket.send(frames).is_ok())
    }

    fn receive(&mut self, arrivals: &mut Vec<OverlayInput>) -> bool {
        let mut has_more = false;
        if let Some(socket) = &self.parent {
            let events = events_of(socket);
            // The messages are read to their end if the connection has closed behind them.
            let most = if events.is_empty() { BATCH } else { usize::MAX };
            has_more |= take(socket, most, |frames| {
                arrivals.push(OverlayInput::FromParent(codec::from_frames(frames)))
            });
            arrivals.extend(events.into_iter().map(OverlayInput::ParentEvent));
        }
        if let Some((socket, authenticator)) = &self.children {
            let verdicts = std::iter::from_fn(|| authenticator.next_verdict().ok()?);
            arrivals.extend(
                verdicts
                    .filter(|verdict| !verdict.admitted)
                    .map(|v| OverlayInput::Refused(v.address)),
            );
            arrivals.extend(events_of(socket).into_iter().map(OverlayInput::ChildEvent));
            has_more |= take(socket, BATCH, |frames| {
                if let [identity, rest @ ..] = frames {
                    arrivals.push(OverlayInput::FromChild(identity[..].into(), codec::from_frames(rest)));
                }
            });
        }
        has_more
    }
}

fn events_of(socket: &Socket) -> Vec<EventKind> {
    std::iter::from_fn(|| socket.next_event().ok()?)
        .map(|event| event.kind)
        .collect()
}

/// Passes up to `most` messages to `sink`, and returns whether there may be more.
fn take(socket: &Socket, most: usize, mut sink: impl FnMut(&[Bytes])) -> bool {
    let own = |frame: Frame| {
        if frame.len() >= OWNED_FRAME_BYTES {
            Bytes::from_owner(frame)
        } else {
            Bytes::copy_from_slice(&frame)
        }
    };
    let mut frames = Vec::new();
    for _ in 0..most {
        if socket.recv(&mut frames) != Ok(true) {
            return false;
        }
        sink(&frames.drain(..).map(own).collect::<Vec<_>>());
    }
    true
}
