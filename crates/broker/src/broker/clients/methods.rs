// SPDX-License-Identifier: MPL-2.0
//! The methods with which a client subscribes to events and offers services.

use ferroflux_wire::codec::MAX_NAME_BYTES;
use ferroflux_wire::proto::broker::{Drained, ServiceAdd, ServiceRemove, Subscribe, Unsubscribe};
use ferroflux_wire::{Empty, Errno, Error, Hop, Rpc};

use super::{ClientId, Clients, Connection, DRAINED_BYTES};
use crate::broker::Broker;
use crate::broker::route::Provider;
use crate::{Access, Caller, Methods};

/// The most subscriptions of one connection, or of all those of a guest.
const MAX_SUBSCRIPTIONS: usize = 10_000;

pub(in crate::broker) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Anyone, |broker, Subscribe { topic }, caller, _| {
        let (id, _) = broker.connection_of(caller)?;
        let Clients {
            connections, accounts, ..
        } = &mut broker.clients;
        let connection = connections.get_mut(&id).ok_or(Errno::ECONNRESET)?;
        if topic.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format_args!("a topic may have {MAX_NAME_BYTES} bytes")));
        }
        if accounts
            .update(connection)
            .map_or(connection.subscriptions.len(), |all| all.subscriptions)
            >= MAX_SUBSCRIPTIONS
        {
            return Err(Error::invalid(format_args!(
                "a client may have {MAX_SUBSCRIPTIONS} subscriptions"
            )));
        }
        connection.subscriptions.push(topic);
        accounts.update(connection);
        Ok(Empty)
    });
    methods.answer(Access::Anyone, |broker, Unsubscribe { topic }, caller, _| {
        let subscriptions = &mut broker.connection_of(caller)?.1.subscriptions;
        let missing = || Error::not_found(format_args!("there is no subscription to {topic:?}"));
        subscriptions.swap_remove(
            subscriptions
                .iter()
                .position(|prefix| *prefix == topic)
                .ok_or_else(missing)?,
        );
        Ok(Empty)
    });
    methods.answer(Access::Owner, |broker, ServiceAdd { service }, caller, _| {
        let (id, _) = broker.connection_of(caller)?;
        if service.is_empty() || service.contains('.') {
            return Err(Error::invalid(format_args!(
                "{service:?} cannot name a service: expected one word, no dot"
            )));
        }
        if broker.routes.provider(&service).is_some() {
            return Err(Error::new(
                Errno::EEXIST,
                format_args!("the service {service} exists already"),
            ));
        }
        broker.routes.add(&service, Provider::Client(id)).map(|()| Empty)
    });
    methods.answer(Access::Owner, |broker, ServiceRemove { service }, caller, _| {
        let (id, _) = broker.connection_of(caller)?;
        if broker.routes.provider(&service) != Some(Provider::Client(id)) {
            return Err(Error::not_found(format_args!(
                "this client offers no service named {service}"
            )));
        }
        broker.routes.remove(&service);
        Ok(Empty)
    });
    methods.defer(Access::Owner, |broker, Drained { client }, caller, cx| {
        match broker.clients.connections.get_mut(&ClientId(client)) {
            Some(connection) if connection.stream.backlog() >= DRAINED_BYTES => {
                connection.drain_waiters.push(caller.clone());
            }
            _ => cx.reply(caller, Empty),
        }
        Ok(())
    });
}

impl Broker {
    /// The connection through which a request came straight to this broker.
    pub(in crate::broker) fn connection_of<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
    ) -> Result<(ClientId, &mut Connection), Error> {
        let Some(&Hop::Client(_, number)) = caller.sender().0.last() else {
            return Err(Error::invalid(format_args!(
                "{} must go to the broker that the client is on",
                R::TOPIC
            )));
        };
        let id = ClientId(number);
        Ok((id, self.clients.connections.get_mut(&id).ok_or(Errno::ECONNRESET)?))
    }
}
