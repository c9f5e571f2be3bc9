// SPDX-License-Identifier: MPL-2.0
//! Moving messages between the connections and the broker's queue, and ending a connection.

use ferroflux_format::Rank;
use ferroflux_wire::codec::Decoded;
use ferroflux_wire::proto::broker::ENCLOSING_SERVICE;
use ferroflux_wire::{Cred, Empty, Errno, Error, Hop, Kind};
use mio::net::UnixStream;

use super::stream::ReadStatus;
use super::{ClientId, DRAINED_BYTES, Party, accounts};
use crate::Level;
use crate::broker::route::Provider;
use crate::broker::{Broker, Cx};

/// The most pairs of a service and a rank that one client may call.
const MAX_CALLEES: usize = 1 << 20;

impl Broker {
    /// Has the requests under [`ENCLOSING_SERVICE`] sent through a connection.
    pub(in crate::broker) fn add_enclosing(&mut self, socket: UnixStream) -> Result<(), Error> {
        let id = self.clients.add(socket, Party::Enclosing, Cred::owner(self.owner))?;
        self.routes.add(ENCLOSING_SERVICE, Provider::Client(id))
    }

    /// Lets the requests through that clients made while the modules were starting.
    pub(in crate::broker) fn open_to_clients(&mut self) {
        self.queue.extend(self.clients.early.take().into_iter().flatten());
    }

    /// Reads once from each of the owner's connections that has input.
    pub(in crate::broker) fn read_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.readable) {
            if self.read_client(id, cx) {
                self.clients.readable.push(id);
            }
        }
    }

    /// Reads once from a connection, and tells whether it may have more.
    pub(super) fn read_client(&mut self, id: ClientId, cx: &mut Cx) -> bool {
        let Some(connection) = self.clients.connections.get_mut(&id) else {
            return false;
        };
        let room = self
            .clients
            .accounts
            .update(connection)
            .map_or(usize::MAX, |account| account.room_for_message());
        let mut arrivals = Vec::new();
        let progress = if connection.is_paused() {
            Ok(ReadStatus::More)
        } else {
            connection
                .stream
                .read_within(&mut self.clients.scratch, room, |decoded| arrivals.push(decoded))
        };
        connection.last_heard = cx.now();
        connection.readable = progress == Ok(ReadStatus::More);
        self.admit(id, arrivals);
        match &progress {
            Ok(ReadStatus::Closed) => self.close_client(id, None, cx),
            Err(error) => self.close_client(id, Some(error.to_string()), cx),
            Ok(ReadStatus::More | ReadStatus::Exhausted) => {}
        }
        progress == Ok(ReadStatus::More)
    }

    /// Checks the messages from a connection against its limits and rights, sets their credentials, and queues them.
    fn admit(&mut self, id: ClientId, arrivals: Vec<Decoded>) {
        let Some(connection) = self.clients.connections.get_mut(&id) else {
            return;
        };
        // The broker's helpers serve modules that are starting, so they cannot wait for them.
        let waits = matches!(connection.party, Party::Process(pid) if !self.helpers.contains(pid));
        let mut refusals = Vec::new();
        for decoded in arrivals {
            let (verdict, mut message) = match decoded {
                Decoded::Whole(message) => {
                    let account = self.clients.accounts.update(connection);
                    (connection.check(&message, account), message)
                }
                Decoded::Skipped(message, bytes) => (Err(accounts::no_room_for(bytes)), message),
            };
            if let Err(error) = verdict {
                refusals.extend(message.answer(Err(error)));
                continue;
            }
            if !connection.may_send(&message) {
                continue;
            }
            message.cred = connection.effective_cred(message.cred);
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
        // A refusal bypasses `Clients::send`, which would close an earlier request that has the same matchtag.
        for refusal in refusals {
            self.clients.push(id, refusal);
        }
    }

    /// Writes to each connection that has output.
    pub(in crate::broker) fn write_clients(&mut self, cx: &mut Cx) {
        for id in std::mem::take(&mut self.clients.dirty) {
            let Some(connection) = self.clients.connections.get_mut(&id) else {
                continue;
            };
            connection.dirty = false;
            // A write error does not drop the connection, since messages that it sent before closing may be unread.
            let _ = connection.stream.write();
            self.clients.accounts.update(connection);
            if let Some(fault) = connection.fault.take() {
                self.close_client(id, Some(fault), cx);
            } else if connection.stream.backlog() < DRAINED_BYTES {
                for waiter in connection.drain_waiters.drain(..) {
                    cx.reply(&waiter, Empty);
                }
            }
        }
    }

    /// Ends a connection once what has arrived is read, even if another process still has the other end.
    pub(in crate::broker) fn close_when_read(&mut self, id: ClientId) {
        if let Some(connection) = self.clients.connections.get(&id) {
            let _ = connection.stream.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Ends a connection, fails the requests that it had not answered, and disconnects it from the services it called.
    pub(in crate::broker) fn close_client(&mut self, id: ClientId, fault: Option<String>, cx: &mut Cx) {
        let Some(mut connection) = self.clients.connections.remove(&id) else {
            return;
        };
        self.clients.accounts.release(&connection);
        // A child that is being spawned shares the descriptor for a moment, so closing it may not be enough.
        if let Some(registry) = &self.clients.registry {
            let _ = registry.deregister(&mut connection.stream.socket);
        }
        if let Some(fault) = fault {
            cx.log(
                Level::Warning,
                format_args!("dropped {}: {fault}", describe(connection.party, self.rank, id)),
            );
        }
        self.routes.remove_all_of(Provider::Client(id));
        if connection.party == Party::Module {
            self.await_exit(id, cx);
        }
        for waiter in &connection.drain_waiters {
            cx.reply(waiter, Empty);
        }
        let mut errno = Errno::ENOSYS;
        if connection.party == Party::Enclosing {
            errno = Errno::ECONNRESET;
            self.await_enclosing(cx);
        }
        let departure_messages = connection
            .traffic
            .departure_messages(Error::new(errno, "the service has gone"));
        // If the client's requests still wait for the modules, its disconnects must not overtake them.
        match &mut self.clients.early {
            Some(early) if matches!(connection.party, Party::Process(pid) if !self.helpers.contains(pid)) => {
                early.extend(departure_messages);
            }
            _ => self.queue.extend(departure_messages),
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
