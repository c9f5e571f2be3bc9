// SPDX-License-Identifier: MPL-2.0
//! Connections: clients of the local socket, outside modules, and the enclosing instance.
//!
//! Each gets one read in a round, so none starves the others. One that sends nonsense or stops reading is dropped.

mod listener;
mod methods;
pub(crate) mod stream;

use std::collections::VecDeque;
use std::io;

use ferroflux_format::{Rank, Timestamp, UserId};
use ferroflux_wire::proto::broker::{Drained, ENCLOSING_SERVICE};
use ferroflux_wire::{Cred, Empty, Errno, Error, Flags, Hop, Kind, Message, Roles};
pub use listener::{Listener, connect};
pub(super) use methods::methods;
use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
use rustc_hash::FxHashMap;
use stream::{Progress, Stream};

use super::route::Provider;
use super::tracking::Traffic;
use super::{Broker, Cx};
use crate::{Caller, Level};

const READ_BYTES: usize = 256 << 10;
/// With less than this unread, a client counts as drained.
const DRAINED_BYTES: usize = 256 << 10;
/// With more than this unread, a client's requests are not read.
const PAUSE_BYTES: usize = 64 << 20;
/// With more than this unread, a client is dropped.
const DROP_BYTES: usize = 256 << 20;
/// The most pairs of a service and a rank that one client may call.
const MAX_CALLEES: usize = 1 << 20;

/// The number of a connection, and its token in the event loop. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientId(pub u64);

impl ClientId {
    /// Lower tokens belong to the event loop.
    pub const FIRST: ClientId = ClientId(16);
}

/// Who is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    /// A process that connected to the local socket.
    Process(u32),
    /// An outside module.
    Module,
    /// The broker of the enclosing instance.
    Enclosing,
}

pub struct Connection {
    party: Party,
    stream: Stream,
    cred: Cred,
    traffic: Traffic,
    subscriptions: Vec<String>,
    drain_waiters: Vec<Caller<Drained>>,
    pub last_heard: Timestamp,
    readable: bool,
    dirty: bool,
    /// Why it is about to be dropped.
    fault: Option<String>,
}

impl Connection {
    /// Only the owner may speak for another user (RFC 12).
    fn vouch(&self, claimed: Cred) -> Cred {
        if !self.cred.is_owner() {
            return self.cred;
        }
        Cred {
            userid: if claimed.userid == UserId::UNKNOWN { self.cred.userid } else { claimed.userid },
            roles: if claimed.roles == Roles::NONE { self.cred.roles } else { claimed.roles },
        }
    }

    /// The number of requests that it has yet to answer.
    pub fn open_requests(&self) -> usize {
        self.traffic.open.len()
    }
}

/// All connections.
pub struct Clients {
    /// A simulated broker has none.
    registry: Option<Registry>,
    listener: Listener,
    connections: FxHashMap<ClientId, Connection>,
    next: ClientId,
    /// Those that may have input.
    readable: Vec<ClientId>,
    /// Those that have output, or room for it again.
    dirty: Vec<ClientId>,
    scratch: Vec<u8>,
    /// Requests that came before the modules had started; `None` once they have.
    early: Option<VecDeque<Message>>,
}

impl Clients {
    pub fn new(registry: Registry, listener: Listener) -> Clients {
        Clients { registry: Some(registry), scratch: vec![0; READ_BYTES], listener, ..Clients::none() }
    }

    /// Those of a simulated broker, to which nothing can connect.
    pub fn none() -> Clients {
        let (registry, listener) = (None, Listener::default());
        let (connections, readable, dirty) = Default::default();
        let (scratch, early) = (Vec::new(), Some(VecDeque::new()));
        Clients { registry, listener, connections, next: ClientId::FIRST, readable, dirty, scratch, early }
    }

    pub fn count(&self) -> usize {
        self.connections.len()
    }

    pub fn get(&self, id: ClientId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    /// Takes over a socket that does not block.
    pub fn add(&mut self, mut socket: UnixStream, party: Party, cred: Cred) -> io::Result<ClientId> {
        let id = self.next;
        self.next.0 += 1;
        let registry = self.registry.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        registry.register(&mut socket, Token(id.0 as usize), Interest::READABLE | Interest::WRITABLE)?;
        let greeting: &[u8] = if matches!(party, Party::Process(_)) { &[0] } else { &[] };
        let stream = Stream::new(socket, greeting);
        let connection = Connection {
            party,
            stream,
            cred,
            traffic: Traffic::default(),
            subscriptions: Vec::new(),
            drain_waiters: Vec::new(),
            last_heard: Timestamp::ZERO,
            readable: false,
            dirty: true,
            fault: None,
        };
        self.connections.insert(id, connection);
        self.dirty.push(id);
        Ok(id)
    }

    /// Notes what the event loop says of a connection.
    pub fn wake(&mut self, event: &mio::event::Event) {
        let id = ClientId(event.token().0 as u64);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.stream.closing |= event.is_read_closed() || event.is_error();
        if (event.is_readable() || connection.stream.closing) && !std::mem::replace(&mut connection.readable, true) {
            self.readable.push(id);
        }
        if connection.stream.backlog() > 0 && !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
    }

    /// Whether a connection can be read or written without waiting.
    pub fn is_ready(&self) -> bool {
        let unpaused = |id| self.connections.get(id).is_some_and(|c| c.stream.backlog() <= PAUSE_BYTES);
        !self.dirty.is_empty() || self.readable.iter().any(unpaused)
    }

    /// Queues a message for a connection, if that is still there.
    pub fn send(&mut self, id: ClientId, mut message: Message) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.traffic.open.sent(&message);
        if connection.party == Party::Enclosing {
            message.topic = message.method().to_owned().into();
            message.cred = Cred::UNKNOWN;
        }
        if connection.stream.backlog() > DROP_BYTES {
            connection.fault = Some(format!("it has left over {} MiB unread", DROP_BYTES >> 20));
        } else if let Err(error) = connection.stream.push(&message) {
            connection.fault = Some(format!("{}: {error}", message.topic));
        }
        if !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
    }

    /// Queues an event for each connection that asked for it and may see it.
    pub fn broadcast(&mut self, event: &Message) {
        let wants = |connection: &Connection| {
            connection.subscriptions.iter().any(|prefix| event.topic.starts_with(prefix.as_str()))
                && (!event.flags.contains(Flags::PRIVATE) || connection.cred.acts_for(event.cred.userid))
        };
        let ids: Vec<_> = self.connections.iter().filter(|(_, c)| wants(c)).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.send(id, event.clone()));
    }
}

impl Broker {
    /// Has the requests under [`ENCLOSING_SERVICE`] sent through a connection.
    pub(super) fn add_enclosing(&mut self, socket: UnixStream) -> Result<(), Error> {
        let id = self.clients.add(socket, Party::Enclosing, Cred::owner(self.owner))?;
        self.routes.add(ENCLOSING_SERVICE, Provider::Client(id))
    }

    /// Lets the requests through that clients made while the modules were starting.
    pub(super) fn open_to_clients(&mut self) {
        self.queue.extend(self.clients.early.take().into_iter().flatten());
    }

    /// Reads once from each connection that has input.
    pub(super) fn read_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.readable) {
            let Some(connection) = self.clients.connections.get_mut(&id) else { continue };
            let mut messages = Vec::new();
            let progress = if connection.stream.backlog() > PAUSE_BYTES {
                Ok(Progress::More)
            } else {
                connection.stream.read(&mut self.clients.scratch, |message| messages.push(message))
            };
            connection.last_heard = cx.now();
            connection.readable = progress == Ok(Progress::More);
            if connection.readable {
                self.clients.readable.push(id);
            }
            self.admit(id, messages);
            match progress {
                Ok(Progress::Closed) => self.close_client(id, None, cx),
                Err(error) => self.close_client(id, Some(error.to_string()), cx),
                Ok(Progress::More | Progress::Exhausted) => {}
            }
        }
    }

    fn admit(&mut self, id: ClientId, messages: Vec<Message>) {
        let Some(connection) = self.clients.connections.get_mut(&id) else { return };
        // The broker's helpers serve modules that are starting, so they cannot wait for them.
        let waits = matches!(connection.party, Party::Process(pid) if !self.helpers.contains(pid));
        for mut message in messages {
            message.cred = connection.vouch(message.cred);
            let is_request = matches!(message.kind, Kind::Request { .. });
            if is_request {
                message.route.push(Hop::Client(self.rank, id.0));
            } else if matches!(message.kind, Kind::Event { .. }) {
                message.route.clear();
            }
            connection.traffic.received(&message);
            match &mut self.clients.early {
                Some(early)
                    if waits && is_request && self.routes.provider(message.service()) != Some(Provider::Own) =>
                {
                    early.push_back(message);
                }
                _ => self.queue.push_back(message),
            }
        }
        if connection.traffic.callees.len() > MAX_CALLEES {
            connection.fault = Some(format!("it has called over {MAX_CALLEES} services"));
            self.clients.dirty.push(id);
        }
    }

    /// Writes to each connection that has output.
    pub(super) fn write_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.dirty) {
            let Some(connection) = self.clients.connections.get_mut(&id) else { continue };
            connection.dirty = false;
            // One that has closed is not dropped here: what it sent before that is still to be read.
            let _ = connection.stream.write();
            if let Some(fault) = connection.fault.take() {
                self.close_client(id, Some(fault), cx);
            } else if connection.stream.backlog() < DRAINED_BYTES {
                connection.drain_waiters.drain(..).for_each(|waiter| cx.reply(&waiter, Empty));
            }
        }
    }

    /// Ends a connection once what has arrived is read, even if another process still has the other end.
    pub(super) fn close_when_read(&mut self, id: ClientId) {
        if let Some(connection) = self.clients.connections.get(&id) {
            let _ = connection.stream.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Ends a connection, and speaks for it to those that it had dealings with.
    pub(super) fn close_client(&mut self, id: ClientId, fault: Option<String>, cx: &mut Cx) {
        let Some(mut connection) = self.clients.connections.remove(&id) else { return };
        // A child that is being spawned shares the descriptor for a moment, so closing it may not be enough.
        let _ = self.clients.registry.as_ref().map(|registry| registry.deregister(&mut connection.stream.socket));
        if let Some(fault) = fault {
            cx.log(Level::Warning, format_args!("dropped {}: {fault}", describe(connection.party, self.rank, id)));
        }
        self.routes.remove_all_of(Provider::Client(id));
        if connection.party == Party::Module {
            self.await_exit(id, cx);
        }
        connection.drain_waiters.iter().for_each(|waiter| cx.reply(waiter, Empty));
        let farewells = connection.traffic.farewells(Error::new(Errno::ENOSYS, "the service has gone"));
        match &mut self.clients.early {
            Some(early) if matches!(connection.party, Party::Process(pid) if !self.helpers.contains(pid)) => {
                early.extend(farewells);
            }
            _ => self.queue.extend(farewells),
        }
    }
}

fn describe(party: Party, rank: Rank, id: ClientId) -> String {
    match party {
        Party::Process(pid) => format!("{} (process {pid})", Hop::Client(rank, id.0)),
        Party::Module => "the connection of a module".into(),
        Party::Enclosing => "the connection to the enclosing instance".into(),
    }
}
