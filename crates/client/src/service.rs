// SPDX-License-Identifier: MPL-2.0
//! Offering a service: taking requests and responding to them (RFC 6).

use ferroflux_wire::proto::broker::{ServiceAdd, ServiceRemove};
use ferroflux_wire::{Body, Empty, Errno, Error, Kind, Message};

use crate::Client;

impl Client {
    /// Has the requests whose topics begin with `service.` sent here; [`Client::next_request`] gives them.
    ///
    /// The broker establishes who sent each request, as [`Message::cred`]. It refuses guests, unless the topic is among
    /// `access.guest-topics` in its configuration. When a caller goes away the service gets `SERVICE.disconnect`, which takes no response.
    ///
    /// ```
    /// use ferroflux_client::{Client, Empty, Errno, Error, Json};
    /// use serde_json::json;
    ///
    /// let mut server = Client::connect()?;
    /// server.offer("countdown")?;
    /// let serving = std::thread::spawn(move || {
    ///     loop {
    ///         let request = server.next_request()?;
    ///         match request.method() {
    ///             _ if !request.cred.is_owner() => server.refuse(&request, Errno::EPERM)?,
    ///             "start" => {
    ///                 for left in (0..request.body::<Json>()?["from"].as_u64().unwrap_or(0)).rev() {
    ///                     server.respond(&request, Ok(json!({"left": left})))?;
    ///                 }
    ///                 server.end_stream(&request)?;
    ///             }
    ///             "quit" => return server.withdraw("countdown").and(server.respond(&request, Ok(Empty))),
    ///             _ => server.refuse(&request, Errno::ENOSYS)?,
    ///         }
    ///     }
    /// });
    ///
    /// let mut flux = Client::connect()?;
    /// let stream = flux.stream_json("countdown.start", json!({"from": 2}))?;
    /// let responses: Vec<Json> = flux.responses(stream).collect::<Result<_, _>>()?;
    /// assert_eq!(responses, [json!({"left": 1}), json!({"left": 0})]);
    ///
    /// flux.call_json("countdown.quit", json!({}))?;
    /// serving.join().unwrap()?;
    /// assert_eq!(flux.call_json("countdown.quit", json!({})).unwrap_err().errno, Errno::ENOSYS);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn offer(&mut self, service: &str) -> Result<(), Error> {
        self.call(&ServiceAdd {
            service: service.into(),
        })
        .map(drop)
    }

    /// Takes back an offer. Closing the connection does so too.
    pub fn withdraw(&mut self, service: &str) -> Result<(), Error> {
        self.call(&ServiceRemove {
            service: service.into(),
        })
        .map(drop)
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

    /// Responds to a request with an error, which ends it.
    pub fn refuse(&mut self, request: &Message, error: impl Into<Error>) -> Result<(), Error> {
        self.respond(request, Err::<Empty, _>(error.into()))
    }

    /// Ends the responses to a streaming request in good order.
    pub fn end_stream(&mut self, request: &Message) -> Result<(), Error> {
        self.refuse(request, Errno::ENODATA)
    }
}
