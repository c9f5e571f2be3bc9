// SPDX-License-Identifier: MPL-2.0
//! Typed requests, their responses and streams (RFC 6).

use std::marker::PhantomData;
use std::time::Duration;

use ferroflux_wire::{Errno, Error, Flags, Json, Kind, Matchtag, Message, Mode, Payload, Rpc, Target, json_body, rpc};
use serde::{Deserialize, Serialize};

use crate::Client;

/// A request of type `R` that has been sent.
#[derive(Debug)]
pub struct Pending<R> {
    tag: Matchtag,
    request: PhantomData<fn(R)>,
}

impl<R: Rpc> Pending<R> {
    /// Its matchtag, which the service's cancel request takes.
    pub fn tag(&self) -> Matchtag {
        self.tag
    }

    /// Whether `message` is a response to it.
    pub fn matches(&self, message: &Message) -> bool {
        matches!(message.kind, Kind::Response { tag, .. } if tag == self.tag)
    }

    /// Reads a response that [`Pending::matches`]. The orderly end of a stream is `None`.
    pub fn decode(&self, response: Message) -> Result<Option<R::Reply>, Error> {
        match response.into_result() {
            Err(error) if error.is_end() => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<R> Clone for Pending<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Pending<R> {}

/// A request whose topic and payload are known only at run time; see [`Client::stream_json`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Untyped(Json);
json_body!(Untyped);
rpc!(Untyped => either Json, "");

impl Client {
    /// Sends a JSON object to any topic, and waits for the response.
    ///
    /// ```
    /// use serde_json::json;
    ///
    /// let mut flux = ferroflux_client::Client::connect()?;
    /// assert_eq!(flux.call_json("attr.get", json!({"name": "rank"}))?["value"], "0");
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn call_json(&mut self, topic: &str, payload: Json) -> Result<Json, Error> {
        let pending = self.send_with(Target::Any, &Untyped(payload), |message| {
            message.topic = topic.to_owned().into()
        })?;
        self.wait(&pending)
    }

    /// Sends a JSON object to any topic that answers with a stream. [`Client::responses`] gives them.
    pub fn stream_json(&mut self, topic: &str, payload: Json) -> Result<Pending<Untyped>, Error> {
        self.send_with(Target::Any, &Untyped(payload), |message| {
            message.topic = topic.to_owned().into();
            message.flags = message.flags.with(Flags::STREAMING);
        })
    }

    /// Sends a request to the nearest service that has its topic, and waits for the response.
    ///
    /// [`proto`](crate::proto) has the requests of the built-in services, and [`rpc!`](crate::rpc) declares others:
    ///
    /// ```
    /// use ferroflux_client::{Client, json_body, rpc};
    ///
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Get { name: String }
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Attribute { value: String }
    /// json_body!(Get, Attribute);
    /// rpc!(Get => Attribute, "attr.get");
    ///
    /// let mut flux = Client::connect()?;
    /// assert_eq!(flux.call(&Get { name: "rank".into() })?.value, "0");
    ///
    /// // Requests can be sent first, and their responses collected in any order.
    /// let (size, nothing) = (flux.send(&Get { name: "size".into() })?, flux.send(&Get { name: "nothing".into() })?);
    /// assert!(flux.wait(&nothing).is_err() && flux.wait(&size).is_ok());
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn call<R: Rpc>(&mut self, request: &R) -> Result<R::Reply, Error> {
        self.call_to(Target::Any, request)
    }

    /// Sends a request to a rank, and waits for the response.
    pub fn call_to<R: Rpc>(&mut self, target: impl Into<Target>, request: &R) -> Result<R::Reply, Error> {
        let pending = self.send_to(target, request)?;
        self.wait(&pending)
    }

    /// Sends a request without waiting. Collect its response with [`Client::wait`] or [`Client::next`].
    pub fn send<R: Rpc>(&mut self, request: &R) -> Result<Pending<R>, Error> {
        self.send_to(Target::Any, request)
    }

    /// Sends a request to a rank without waiting.
    pub fn send_to<R: Rpc>(&mut self, target: impl Into<Target>, request: &R) -> Result<Pending<R>, Error> {
        self.send_with(target, request, |_| {})
    }

    /// Sends a request that may be answered either way, asking for a stream.
    pub fn send_streaming<R: Rpc>(&mut self, request: &R) -> Result<Pending<R>, Error> {
        self.send_streaming_to(Target::Any, request)
    }

    /// Like [`Client::send_streaming`], to a rank.
    pub fn send_streaming_to<R: Rpc>(&mut self, target: impl Into<Target>, request: &R) -> Result<Pending<R>, Error> {
        self.send_with(target, request, |message| {
            message.flags = message.flags.with(Flags::STREAMING)
        })
    }

    /// Sends a request to a service of another name than the one in its topic.
    pub fn send_to_service<R: Rpc>(
        &mut self,
        target: impl Into<Target>,
        service: &str,
        request: &R,
    ) -> Result<Pending<R>, Error> {
        self.send_with(target, request, |message| {
            message.topic = format!("{service}.{}", message.method()).into()
        })
    }

    /// Like [`Client::send`], but holds the request back as [`Client::queue_message`] does.
    pub fn queue<R: Rpc>(&mut self, request: &R) -> Result<Pending<R>, Error> {
        self.queue_with(Target::Any, request, |_| {})
    }

    /// Waits for the response to a request.
    pub fn wait<R: Rpc>(&mut self, pending: &Pending<R>) -> Result<R::Reply, Error> {
        self.recv_matching(|message| pending.matches(message))?.into_result()
    }

    /// Waits for the next response of a stream; `None` at its orderly end.
    pub fn next<R: Rpc>(&mut self, pending: &Pending<R>) -> Result<Option<R::Reply>, Error> {
        pending.decode(self.recv_matching(|message| pending.matches(message))?)
    }

    /// Waits for each response to a request in turn, up to its last. An error is the last item.
    ///
    /// ```
    /// use ferroflux_client::proto::job_info::EventlogWatch;
    ///
    /// # let mut flux = ferroflux_client::Client::connect()?;
    /// # let id = flux.submit(ferroflux_client::jobspec::Jobspec::from_command(["/bin/true"], Default::default()), Default::default())?;
    /// let watch = flux.send(&EventlogWatch { id, path: "eventlog".into(), flags: 0 })?;
    /// let lines = flux.responses(watch).collect::<Result<Vec<_>, _>>()?;
    /// assert!(lines.last().and_then(|line| line.event.as_ref()).is_some_and(|event| event.contains("clean")));
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn responses<R: Rpc>(&mut self, pending: Pending<R>) -> impl Iterator<Item = Result<R::Reply, Error>> {
        let mut is_open = true;
        std::iter::from_fn(move || {
            if !is_open {
                return None;
            }
            let response = self.recv_matching(|message| pending.matches(message));
            is_open = response.as_ref().is_ok_and(|response| !response.is_last_response());
            response.and_then(|response| pending.decode(response)).transpose()
        })
    }

    /// Like [`Client::next`], but fails with `ETIMEDOUT` once `timeout` has passed.
    pub fn next_within<R: Rpc>(
        &mut self,
        pending: &Pending<R>,
        timeout: Option<Duration>,
    ) -> Result<Option<R::Reply>, Error> {
        pending.decode(
            self.recv_within(timeout, |message| pending.matches(message))?
                .ok_or(Errno::ETIMEDOUT)?,
        )
    }

    /// Sends a service's cancel request for a stream, and discards what the stream still brings.
    pub fn cancel<R: Rpc>(&mut self, pending: &Pending<R>, cancel: &impl Rpc) -> Result<(), Error> {
        self.abandon(pending.tag);
        self.send(cancel)?;
        while !self
            .recv_matching(|message| pending.matches(message))?
            .is_last_response()
        {}
        Ok(())
    }

    fn send_with<R: Rpc>(
        &mut self,
        target: impl Into<Target>,
        request: &R,
        adjust: impl FnOnce(&mut Message),
    ) -> Result<Pending<R>, Error> {
        let pending = self.queue_with(target.into(), request, adjust)?;
        self.flush()?;
        Ok(pending)
    }

    fn queue_with<R: Rpc>(
        &mut self,
        target: Target,
        request: &R,
        adjust: impl FnOnce(&mut Message),
    ) -> Result<Pending<R>, Error> {
        self.last_tag = self.last_tag.next();
        let tag = if matches!(R::MODE, Mode::Keyed | Mode::NoReply) {
            Matchtag::NONE
        } else {
            self.last_tag
        };
        let mut message = Message::request_as::<R>(Payload::from(request.encode()), target, tag);
        adjust(&mut message);
        self.queue_message(&message)?;
        Ok(Pending {
            tag,
            request: PhantomData,
        })
    }
}
