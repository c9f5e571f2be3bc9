// SPDX-License-Identifier: MPL-2.0
//! Publishing events, and subscribing to them (RFC 3).

use base64::prelude::{BASE64_STANDARD, Engine};
use ferroflux_wire::proto::broker::{Publish, Subscribe, Unsubscribe};
use ferroflux_wire::{Body, Error, Kind, Message};

use crate::Client;

impl Client {
    /// Publishes an event to every rank, and gives its place in the instance's one order of events.
    pub fn publish(&mut self, topic: &str, body: &impl Body) -> Result<u32, Error> {
        let payload = body.encode().map(|bytes| BASE64_STANDARD.encode(bytes));
        Ok(self
            .call(&Publish {
                topic: topic.into(),
                flags: 0,
                payload,
            })?
            .seq)
    }

    /// Asks for the events whose topics begin with `prefix`; [`Client::next_event`] gives them.
    ///
    /// ```
    /// use ferroflux_client::{Client, Json};
    /// use serde_json::json;
    ///
    /// let mut listener = Client::connect()?;
    /// listener.subscribe("solver.")?;
    ///
    /// Client::connect()?.publish("solver.step", &json!({"residual": 0.25}))?;
    ///
    /// let event = listener.next_event()?;
    /// assert_eq!(event.topic, "solver.step");
    /// assert_eq!(event.body::<Json>()?["residual"], 0.25);
    /// listener.unsubscribe("solver.")?;
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn subscribe(&mut self, prefix: &str) -> Result<(), Error> {
        self.call(&Subscribe { topic: prefix.into() }).map(drop)
    }

    /// Takes back one [`Client::subscribe`]. Events that have arrived are still given.
    pub fn unsubscribe(&mut self, prefix: &str) -> Result<(), Error> {
        self.call(&Unsubscribe { topic: prefix.into() }).map(drop)
    }

    /// Waits for the next event.
    pub fn next_event(&mut self) -> Result<Message, Error> {
        self.recv_matching(|message| matches!(message.kind, Kind::Event { .. }))
    }
}
