// SPDX-License-Identifier: MPL-2.0
//! Connections: clients of the local socket, outside modules, and the enclosing instance.
//!
//! Each of the owner's gets one read in a round, and guests take [`turns`], so none starves the others. One that sends
//! nonsense or stops reading is dropped.

mod accounts;
mod calls;
mod listener;
mod methods;
mod roles;
pub(crate) mod stream;
mod turns;

use std::collections::VecDeque;
use std::io::{self, Write};

use accounts::{Accounts, Usage};
use calls::Calls;
use ferroflux_format::{Rank, Timestamp, UserId};
use ferroflux_wire::codec::Arrival;
use ferroflux_wire::proto::broker::{Drained, ENCLOSING_SERVICE};
use ferroflux_wire::{Cred, Empty, Errno, Error, Flags, Hop, Kind, Message, Roles};
pub use listener::{Listener, connect};
pub(super) use methods::methods;
use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
pub(super) use roles::Door;
use rustc_hash::FxHashMap;
use stream::{Progress, Stream};
pub(super) use turns::takes_turns;

use super::route::Provider;
use super::tracking::Traffic;
use super::{Broker, Cx};
use crate::{Caller, Level};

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
/// The most pairs of a service and a rank that one client may call.
const MAX_CALLEES: usize = 1 << 20;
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
    stream: Stream,
    cred: Cred,
    traffic: Traffic,
    calls: Calls,
    /// What its guest's account has of it.
    charged: Usage,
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

    /// The user, unless that is the owner.
    fn guest(&self) -> Option<UserId> {
        (!self.cred.is_owner()).then_some(self.cred.userid)
    }

    fn is_paused(&self) -> bool {
        self.stream.backlog() > if self.cred.is_owner() { PAUSE_BYTES } else { GUEST_PAUSE_BYTES }
    }

    /// Checks that there is room for a message from it. `account` is what its guest has.
    fn check(&self, message: &Message, account: Option<Usage>) -> Result<(), Error> {
        match account {
            Some(account) => account.check(self, message),
            None if self.calls.count() >= MAX_CALLS && calls::opens_call(message) => {
                Err(Error::new(Errno::EAGAIN, format_args!("a client may have {MAX_CALLS} open requests")))
            }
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
    accounts: Accounts,
    /// Those of the owner that may have input.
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
        let (connections, accounts, readable, dirty) = Default::default();
        let (scratch, early) = (Vec::new(), Some(VecDeque::new()));
        Clients { registry, listener, connections, accounts, next: ClientId::FIRST, readable, dirty, scratch, early }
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
            return Err(io::Error::other(format!("user {} has as many as a guest may", cred.userid)));
        }
        let id = self.next;
        self.next.0 += 1;
        let registry = self.registry.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        registry.register(&mut socket, Token(id.0 as usize), Interest::READABLE | Interest::WRITABLE)?;
        let greeting: &[u8] = if matches!(party, Party::Process(_)) { &[0] } else { &[] };
        let mut stream = Stream::new(socket, greeting);
        if !cred.is_owner() {
            stream.kept_bytes = GUEST_KEPT_BYTES;
        }
        let mut connection = Connection {
            party,
            stream,
            cred,
            traffic: Traffic::default(),
            calls: Calls::default(),
            charged: Usage::default(),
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

    /// Notes what the event loop says of a connection.
    pub fn wake(&mut self, event: &mio::event::Event) {
        let id = ClientId(event.token().0 as u64);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.stream.closing |= event.is_read_closed() || event.is_error();
        if (event.is_readable() || connection.stream.closing) && !std::mem::replace(&mut connection.readable, true) {
            match connection.guest() {
                Some(guest) => self.accounts.of(guest).line.readable.push_back(id),
                None => self.readable.push(id),
            }
        }
        if connection.stream.backlog() > 0 && !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
    }

    /// Whether a connection can be read or written without waiting.
    pub fn is_ready(&self) -> bool {
        let unpaused = |id| self.connections.get(id).is_some_and(|connection| !connection.is_paused());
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
        let Some(connection) = self.connections.get_mut(&id) else { return };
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
        if self.accounts.update(connection).is_some_and(|account| account.unread > accounts::MAX_UNREAD_BYTES) {
            let guest = connection.guest();
            self.drop_slowest_reader(guest);
        }
    }

    /// Frees the memory of the connection that has left the most unread, among those of a guest.
    fn drop_slowest_reader(&mut self, guest: Option<UserId>) {
        let theirs = self.connections.iter_mut().filter(|(_, connection)| connection.guest() == guest);
        if let Some((id, slowest)) = theirs.max_by_key(|(_, connection)| connection.stream.backlog()) {
            slowest.fault = Some(format!("its user has left over {} MiB unread", accounts::MAX_UNREAD_BYTES >> 20));
            slowest.stream.discard();
            self.accounts.update(slowest);
            self.dirty.push(*id);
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

    /// Reads once from each of the owner's connections that has input.
    pub(super) fn read_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.readable) {
            if self.read_client(id, cx) {
                self.clients.readable.push(id);
            }
        }
    }

    /// Reads once from a connection, and tells whether it may have more.
    fn read_client(&mut self, id: ClientId, cx: &mut Cx) -> bool {
        let Some(connection) = self.clients.connections.get_mut(&id) else { return false };
        let room = self.clients.accounts.update(connection).map_or(usize::MAX, |account| account.room_for_message());
        let mut arrivals = Vec::new();
        let progress = if connection.is_paused() {
            Ok(Progress::More)
        } else {
            connection.stream.read_within(&mut self.clients.scratch, room, |arrival| arrivals.push(arrival))
        };
        connection.last_heard = cx.now();
        connection.readable = progress == Ok(Progress::More);
        self.admit(id, arrivals);
        match &progress {
            Ok(Progress::Closed) => self.close_client(id, None, cx),
            Err(error) => self.close_client(id, Some(error.to_string()), cx),
            Ok(Progress::More | Progress::Exhausted) => {}
        }
        progress == Ok(Progress::More)
    }

    fn admit(&mut self, id: ClientId, arrivals: Vec<Arrival>) {
        let Some(connection) = self.clients.connections.get_mut(&id) else { return };
        // The broker's helpers serve modules that are starting, so they cannot wait for them.
        let waits = matches!(connection.party, Party::Process(pid) if !self.helpers.contains(pid));
        let mut refusals = Vec::new();
        for arrival in arrivals {
            let (verdict, mut message) = match arrival {
                Arrival::Whole(message) => {
                    let account = self.clients.accounts.update(connection);
                    (connection.check(&message, account), message)
                }
                Arrival::Skipped(message, bytes) => (Err(accounts::no_room_for(bytes)), message),
            };
            if let Err(error) = verdict {
                refusals.extend(message.answer(Err(error)));
                continue;
            }
            if !connection.may_send(&message) {
                continue;
            }
            message.cred = connection.vouch(message.cred);
            let is_request = matches!(message.kind, Kind::Request { .. });
            if is_request {
                connection.calls.sent(&message);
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
        let (callees, most) = match self.clients.accounts.update(connection) {
            Some(account) => (account.callees, accounts::MAX_CALLEES),
            None => (connection.traffic.callees.len(), MAX_CALLEES),
        };
        if callees > most {
            connection.fault = Some(format!("it has called over {most} services"));
            self.clients.dirty.push(id);
        }
        refusals.into_iter().for_each(|refusal| self.clients.push(id, refusal));
    }

    /// Writes to each connection that has output.
    pub(super) fn write_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.dirty) {
            let Some(connection) = self.clients.connections.get_mut(&id) else { continue };
            connection.dirty = false;
            // One that has closed is not dropped here: what it sent before that is still to be read.
            let _ = connection.stream.write();
            self.clients.accounts.update(connection);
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
        self.clients.accounts.release(&connection);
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
        let mut errno = Errno::ENOSYS;
        if connection.party == Party::Enclosing {
            errno = Errno::ECONNRESET;
            self.await_enclosing(cx);
        }
        let farewells = connection.traffic.farewells(Error::new(errno, "the service has gone"));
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
