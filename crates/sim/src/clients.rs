// SPDX-License-Identifier: MPL-2.0
//! Connections to a broker's socket. Each makes requests of one service, and hears when its broker goes.

use std::collections::BTreeMap;

use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::{Errno, Error, Flags, Hop, Kind, Matchtag, Message, Payload, Rpc, Target};

use crate::world::World;

/// Takes each response, and an error if the broker goes first.
type Listener = Box<dyn FnMut(&mut World, Result<Message, Error>)>;

/// The number of a connection. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

struct Client {
    rank: Rank,
    service: &'static str,
    /// Absent while it runs.
    listener: Option<Listener>,
}

#[derive(Default)]
pub struct Clients {
    made: u64,
    open: BTreeMap<ClientId, Client>,
}

impl World {
    /// Whether a rank has a broker whose modules have started.
    pub fn is_open(&self, rank: Rank) -> bool {
        self.stage(rank) >= Some(Stage::Quorum)
    }

    /// Makes one request on a connection of its own.
    pub fn call<R: Rpc>(
        &mut self,
        rank: Rank,
        request: R,
        then: impl FnOnce(&mut World, Result<R::Reply, Error>) + 'static,
    ) {
        if !self.is_open(rank) {
            return then(self, Err(Error::new(Errno::ENOENT, "there is no broker to connect to")));
        }
        let mut then = Some(then);
        self.stream(rank, request, move |world, reply| {
            if let Some(then) = then.take() {
                then(world, reply);
            }
        });
    }

    /// Opens a connection, and sends its request.
    pub fn stream<R: Rpc>(
        &mut self,
        rank: Rank,
        request: R,
        each: impl FnMut(&mut World, Result<R::Reply, Error>) + 'static,
    ) -> ClientId {
        let id = self.open::<R>(rank, each);
        self.send(id, Message::request(request, Target::Any, Matchtag(1)));
        id
    }

    /// Opens a connection for a request of type `R`. It is closed after the last response.
    pub fn open<R: Rpc>(
        &mut self,
        rank: Rank,
        mut each: impl FnMut(&mut World, Result<R::Reply, Error>) + 'static,
    ) -> ClientId {
        let listener: Listener = Box::new(move |world, response| each(world, response.and_then(Message::into_result)));
        self.clients.made += 1;
        let (id, service) = (
            ClientId(self.clients.made),
            R::TOPIC.split('.').next().unwrap_or_default(),
        );
        let client = Client {
            rank,
            service,
            listener: Some(listener),
        };
        self.clients.open.insert(id, client);
        id
    }

    /// Sends a request over a connection, if that is still open.
    pub fn send(&mut self, id: ClientId, mut request: Message) {
        let Some(&Client { rank, .. }) = self.clients.open.get(&id) else {
            return;
        };
        request.route.push(Hop::Client(rank, id.0));
        if let Some(process) = &self.node(rank).process {
            process.shared.borrow_mut().port.push(request);
        }
        self.wake(rank);
    }

    /// Closes a connection. Its service is told, as a broker would tell it.
    pub fn hang_up(&mut self, id: ClientId) {
        let Some(client) = self.clients.open.get(&id) else {
            return;
        };
        let kind = Kind::Request {
            target: Target::Any,
            tag: Matchtag::NONE,
        };
        let disconnect = Message::new(kind, format!("{}.disconnect", client.service), Payload::None);
        let message = Message {
            flags: Flags::NO_RESPONSE,
            ..disconnect
        };
        self.send(id, message);
        self.clients.open.remove(&id);
    }

    /// Hands a connection a response.
    pub fn respond(&mut self, id: ClientId, response: Message) {
        let Some(mut listener) = self.clients.open.get_mut(&id).and_then(|client| client.listener.take()) else {
            return;
        };
        if response.is_last_response() {
            self.hang_up(id);
        }
        listener(self, Ok(response));
        if let Some(client) = self.clients.open.get_mut(&id) {
            client.listener = Some(listener);
        }
    }

    /// Tells the connections of a rank that their broker has gone.
    pub fn reset_clients(&mut self, rank: Rank) {
        let lost: Vec<_> = self
            .clients
            .open
            .extract_if(.., |_, client| client.rank == rank)
            .collect();
        for mut listener in lost.into_iter().filter_map(|(_, client)| client.listener) {
            listener(self, Err(Errno::ECONNRESET.into()));
        }
    }
}
