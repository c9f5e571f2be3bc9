// SPDX-License-Identifier: MPL-2.0
//! Connections: clients of the local socket, outside modules, and the enclosing instance.
//!
//! Each connection of the owner gets one read in a round, and guests take [`turns`], so none starves the others. A
//! connection that sends malformed data or stops reading is dropped.

mod accounts;
mod calls;
mod exchange;
mod listener;
mod methods;
mod roles;
pub(crate) mod stream;
mod turns;

use std::collections::VecDeque;
use std::io::{self, Write};

use accounts::{ConnectionUsage, GuestAccounts};
use calls::OpenCalls;
use ferroflux_format::{Timestamp, UserId};
use ferroflux_wire::proto::broker::Drained;
use ferroflux_wire::{Cred, Errno, Error, Flags, Message, Roles};
pub use listener::{Listener, connect};
pub(super) use methods::methods;
use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
pub(super) use roles::AccessControl;
use rustc_hash::FxHashMap;
use stream::MessageStream;
pub(super) use turns::takes_turns;

use super::tracking::Traffic;
use crate::Caller;

const READ_BYTES: usize = 256 << 10;
/// With less than this unread, a client counts as drained.
const DRAINED_BYTES: usize = 256 << 10;
/// With more than this unread, a client's requests are not read.
const PAUSE_BYTES: usize = 64 << 20;
const GUEST_PAUSE_BYTES: usize = 4 << 20;
/// How much of an emptied buffer a guest's connection keeps.
const GUEST_KEPT_BYTES: usize = 16 << 10;
/// With more than this unread, a client is dropped.
const DROP_BYTES: usize = 256 << 20;
/// The most open requests of one client.
const MAX_CALLS: usize = 1 << 21;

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
    stream: MessageStream,
    cred: Cred,
    traffic: Traffic,
    calls: OpenCalls,
    /// Its usage as it was last added to its guest's account.
    charged: ConnectionUsage,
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
    fn effective_cred(&self, claimed: Cred) -> Cred {
        if !self.cred.is_owner() {
            return self.cred;
        }
        Cred {
            userid: if claimed.userid == UserId::UNKNOWN {
                self.cred.userid
            } else {
                claimed.userid
            },
            roles: if claimed.roles == Roles::NONE {
                self.cred.roles
            } else {
                claimed.roles
            },
        }
    }

    /// The user, unless that is the owner.
    fn guest(&self) -> Option<UserId> {
        (!self.cred.is_owner()).then_some(self.cred.userid)
    }

    fn is_paused(&self) -> bool {
        self.stream.backlog()
            > if self.cred.is_owner() {
                PAUSE_BYTES
            } else {
                GUEST_PAUSE_BYTES
            }
    }

    /// Checks that there is room for a message from it. `account` is the total usage of its guest.
    fn check(&self, message: &Message, account: Option<ConnectionUsage>) -> Result<(), Error> {
        match account {
            Some(account) => account.check(self, message),
            None if self.calls.count() >= MAX_CALLS && calls::opens_call(message) => Err(Error::new(
                Errno::EAGAIN,
                format_args!("a client may have {MAX_CALLS} open requests"),
            )),
            None => Ok(()),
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
    accounts: GuestAccounts,
    /// The owner's connections that may have input.
    readable: Vec<ClientId>,
    /// The connections that have output to write, or have become writable.
    dirty: Vec<ClientId>,
    scratch: Vec<u8>,
    /// Requests that came before the modules had started; `None` once they have.
    early: Option<VecDeque<Message>>,
}

impl Clients {
    pub fn new(registry: Registry, listener: Listener) -> Clients {
        Clients {
            registry: Some(registry),
            scratch: vec![0; READ_BYTES],
            listener,
            ..Clients::none()
        }
    }

    /// No connections and no listener, for a simulated broker.
    pub fn none() -> Clients {
        let (registry, listener) = (None, Listener::default());
        let (connections, accounts, readable, dirty) = Default::default();
        let (scratch, early) = (Vec::new(), Some(VecDeque::new()));
        Clients {
            registry,
            listener,
            connections,
            accounts,
            next: ClientId::FIRST,
            readable,
            dirty,
            scratch,
            early,
        }
    }

    pub fn count(&self) -> usize {
        self.connections.len()
    }

    pub fn get(&self, id: ClientId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    /// Takes over a socket that does not block.
    pub fn add(&mut self, mut socket: UnixStream, party: Party, cred: Cred) -> io::Result<ClientId> {
        if !cred.is_owner() && !self.accounts.of(cred.userid).usage.has_room_for_connection() {
            let _ = socket.write(&[Errno::EDQUOT.0 as u8]);
            return Err(io::Error::other(format!(
                "user {} has as many as a guest may",
                cred.userid
            )));
        }
        let id = self.next;
        self.next.0 += 1;
        let registry = self.registry.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        registry.register(
            &mut socket,
            Token(id.0 as usize),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let greeting: &[u8] = if matches!(party, Party::Process(_)) { &[0] } else { &[] };
        let mut stream = MessageStream::new(socket, greeting);
        if !cred.is_owner() {
            stream.kept_bytes = GUEST_KEPT_BYTES;
            stream.may_grow = false;
        }
        let mut connection = Connection {
            party,
            stream,
            cred,
            traffic: Traffic::default(),
            calls: OpenCalls::default(),
            charged: ConnectionUsage::default(),
            subscriptions: Vec::new(),
            drain_waiters: Vec::new(),
            last_heard: Timestamp::ZERO,
            readable: false,
            dirty: true,
            fault: None,
        };
        self.accounts.update(&mut connection);
        self.connections.insert(id, connection);
        self.dirty.push(id);
        Ok(id)
    }

    /// Records a readiness event of a connection.
    pub fn wake(&mut self, event: &mio::event::Event) {
        let id = ClientId(event.token().0 as u64);
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.stream.closing |= event.is_read_closed() || event.is_error();
        if (event.is_readable() || connection.stream.closing) && !std::mem::replace(&mut connection.readable, true) {
            match connection.guest() {
                Some(guest) => self.accounts.of(guest).queue.readable.push_back(id),
                None => self.readable.push(id),
            }
        }
        if connection.stream.backlog() > 0 && !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
    }

    /// Whether a connection can be read or written without waiting.
    pub fn is_ready(&self) -> bool {
        let unpaused = |id| {
            self.connections
                .get(id)
                .is_some_and(|connection| !connection.is_paused())
        };
        !self.dirty.is_empty() || self.readable.iter().any(unpaused)
    }

    /// Queues a message for a connection, if that is still there.
    pub fn send(&mut self, id: ClientId, message: Message) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.calls.answered(&message);
            self.push(id, message);
        }
    }

    fn push(&mut self, id: ClientId, mut message: Message) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.traffic.open.sent(&message);
        if connection.party == Party::Enclosing {
            message.topic = message.method().to_owned().into();
            message.cred = Cred::UNKNOWN;
        }
        if connection.fault.is_some() {
            return;
        }
        if connection.stream.backlog() > DROP_BYTES {
            connection.fault = Some(format!("it has left over {} MiB unread", DROP_BYTES >> 20));
        } else if let Err(error) = connection.stream.push(&message) {
            connection.fault = Some(format!("{}: {error}", message.topic));
        }
        if !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
        if self
            .accounts
            .update(connection)
            .is_some_and(|account| account.unread > accounts::MAX_UNREAD_BYTES)
        {
            let guest = connection.guest();
            self.drop_slowest_reader(guest);
        }
    }

    /// Frees the memory of the connection that has left the most unread, among those of a guest.
    fn drop_slowest_reader(&mut self, guest: Option<UserId>) {
        let theirs = self
            .connections
            .iter_mut()
            .filter(|(_, connection)| connection.guest() == guest);
        if let Some((id, slowest)) = theirs.max_by_key(|(_, connection)| connection.stream.backlog()) {
            slowest.fault = Some(format!(
                "its user has left over {} MiB unread",
                accounts::MAX_UNREAD_BYTES >> 20
            ));
            slowest.stream.discard();
            self.accounts.update(slowest);
            self.dirty.push(*id);
        }
    }

    /// Queues an event for each connection that asked for it and may see it.
    pub fn broadcast(&mut self, event: &Message) {
        let wants = |connection: &Connection| {
            connection
                .subscriptions
                .iter()
                .any(|prefix| event.topic.starts_with(prefix.as_str()))
                && (!event.flags.contains(Flags::PRIVATE) || connection.cred.acts_for(event.cred.userid))
        };
        let ids: Vec<_> = self
            .connections
            .iter()
            .filter(|(_, c)| wants(c))
            .map(|(id, _)| *id)
            .collect();
        for id in ids {
            self.send(id, event.clone());
        }
    }
}
