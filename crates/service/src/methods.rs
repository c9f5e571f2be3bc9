// SPDX-License-Identifier: MPL-2.0
//! The table of a service's topics: who may call each, and the function that handles it.
//!
//! A request is checked for its caller's role and for the streaming flag, and its payload is decoded, before a
//! handler sees it.

use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Cred, Error, Event, Message, Mode, Roles, Rpc};
use rustc_hash::FxHashMap;

use super::{Caller, Context, Interface};

/// Who may call a topic (RFC 12).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The instance owner alone.
    Owner,
    /// Guests too. The handler decides what each may see or touch.
    Anyone,
    /// Guests too, except in private mode, since the answer counts or names the jobs of all users.
    Unconfined,
}

impl Access {
    fn admits(self, cred: Cred) -> bool {
        cred.is_owner() || (self != Access::Owner && cred.roles.contains(Roles::USER))
    }
}

pub(super) type Handler<S> = Box<dyn Fn(&mut S, Message, &mut Context<S>)>;

/// The topics of the service `S`.
pub struct Methods<S> {
    pub(super) requests: FxHashMap<&'static str, (Access, Handler<S>)>,
    /// The handlers of responses with no matchtag. The key is the method without the service's name, since an outside
    /// service may have any name (RFC 32).
    pub(super) keyed: FxHashMap<&'static str, Handler<S>>,
    pub(super) events: FxHashMap<&'static str, Handler<S>>,
}

impl<S: 'static> Methods<S> {
    pub(super) fn new() -> Self {
        Methods {
            requests: FxHashMap::default(),
            keyed: FxHashMap::default(),
            events: FxHashMap::default(),
        }
    }

    /// Serves `R` with a handler whose result is the response.
    pub fn answer<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut S, R, &Caller<R>, &mut Context<S>) -> Result<R::Reply, Error> + 'static,
    ) {
        self.serve(access, move |service, request, caller, cx| {
            let reply = handler(service, request, caller, cx)?;
            cx.reply(caller, reply);
            Ok(())
        });
    }

    /// Serves `R` with a handler that responds through the [`Context`], now or later, or whose topic takes no
    /// response. An error that it returns is the response.
    pub fn defer<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut S, R, &Caller<R>, &mut Context<S>) -> Result<(), Error> + 'static,
    ) {
        self.serve(access, move |service, request, caller, cx| {
            // A guest's request that wrongly asks for no response is dropped. Nothing would limit the number of those,
            // or end them when the guest disconnects.
            if !caller.wants_response() && R::MODE != Mode::NoReply && !caller.cred().is_owner() {
                return Ok(());
            }
            cx.open(caller);
            handler(service, request, caller, cx)
        });
    }

    fn serve<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut S, R, &Caller<R>, &mut Context<S>) -> Result<(), Error> + 'static,
    ) {
        let checked = move |service: &mut S, message, cx: &mut Context<S>| {
            let (caller, payload) = Caller::<R>::split(message, cx.charge.take());
            let caller = if R::MODE == Mode::Reply {
                caller.without_streaming()
            } else {
                caller
            };
            let result = match admit(access, caller.cred(), R::MODE, caller.is_streaming(), caller.topic()) {
                Ok(()) => payload
                    .into_body()
                    .and_then(|request| handler(service, request, &caller, cx)),
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                cx.reject(&caller, error);
            }
        };
        self.requests.insert(R::TOPIC, (access, Box::new(checked)));
    }

    /// Handles the responses to requests of type `R` that were sent with no matchtag (see [`Mode::Keyed`]).
    pub fn keyed<R: Rpc>(&mut self, handler: impl Fn(&mut S, Result<R::Reply, Error>, &mut Context<S>) + 'static) {
        let method = R::TOPIC.split_once('.').map_or("", |(_, method)| method);
        self.keyed.insert(
            method,
            Box::new(move |service, message, cx| handler(service, message.into_result(), cx)),
        );
    }

    /// Handles the events of type `E` that the owner publishes.
    pub fn event<E: Event>(&mut self, handler: impl Fn(&mut S, E, &mut Context<S>) + 'static) {
        let checked = move |service: &mut S, message: Message, cx: &mut Context<S>| {
            if message.cred.is_owner() {
                match message.into_result() {
                    Ok(event) => handler(service, event, cx),
                    Err(error) => cx.log(Level::Error, format_args!("event {}: {error}", E::TOPIC)),
                }
            }
        };
        self.events.insert(E::TOPIC, Box::new(checked));
    }

    pub(super) fn interface(&self) -> Interface {
        let mut topics: Vec<_> = self
            .requests
            .iter()
            .map(|(topic, (access, _))| (*topic, *access))
            .collect();
        topics.sort_unstable_by_key(|(topic, _)| *topic);
        Interface {
            topics,
            events: self.events.keys().copied().collect(),
        }
    }
}

fn admit(access: Access, cred: Cred, mode: Mode, streaming: bool, topic: &str) -> Result<(), Error> {
    if !access.admits(cred) {
        return Err(Error::denied(format_args!("{topic} is only for the instance owner")));
    }
    if access == Access::Unconfined && cred.is_confined() {
        return Err(Error::denied(
            "the instance is in private mode, so only its owner and admins may count jobs",
        ));
    }
    if mode == Mode::Stream && !streaming {
        return Err(Error::protocol(format_args!(
            "{topic} answers with a stream: set the streaming flag"
        )));
    }
    Ok(())
}
