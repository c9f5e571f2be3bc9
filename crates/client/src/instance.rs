// SPDX-License-Identifier: MPL-2.0
//! A broker's attributes and events, and offering a service.

use ferroflux_wire::proto::broker::{AttrGet, ServiceAdd, Subscribe};
use ferroflux_wire::{Body, Errno, Error, Kind, Message};

use crate::Client;

impl Client {
    /// Reads an attribute of the broker, such as `size` or `rank`.
    pub fn attr(&mut self, name: &str) -> Result<String, Error> {
        Ok(self.call(&AttrGet { name: name.into() })?.value)
    }

    /// Reads an attribute that need not be set.
    pub fn optional_attr(&mut self, name: &str) -> Result<Option<String>, Error> {
        match self.attr(name) {
            Err(error) if error.errno == Errno::ENOENT => Ok(None),
            other => other.map(Some),
        }
    }

    /// Asks for the events whose topics begin with `prefix`; [`Client::next_event`] gives them.
    pub fn subscribe(&mut self, prefix: &str) -> Result<(), Error> {
        self.call(&Subscribe { topic: prefix.into() }).map(drop)
    }

    /// Waits for the next event.
    pub fn next_event(&mut self) -> Result<Message, Error> {
        self.recv_matching(|message| matches!(message.kind, Kind::Event { .. }))
    }

    /// Has the requests whose topics begin with `service.` sent here; [`Client::next_request`] gives them.
    pub fn offer(&mut self, service: &str) -> Result<(), Error> {
        self.call(&ServiceAdd { service: service.into() }).map(drop)
    }

    /// Waits for the next request to a service that this client offers.
    pub fn next_request(&mut self) -> Result<Message, Error> {
        self.recv_matching(|message| matches!(message.kind, Kind::Request { .. }))
    }

    /// Responds to a request, unless it wants no response. A stream takes several, of which the last is an error.
    pub fn respond(&mut self, request: &Message, result: Result<impl Body, Error>) -> Result<(), Error> {
        let response = request.clone().answer(result.map(|reply| reply.encode().into()));
        response.map_or(Ok(()), |response| self.send_message(&response))
    }
}
