// SPDX-License-Identifier: MPL-2.0
//! Holds requests until a service is ready for them.

use ferroflux_wire::{Error, Rpc};

use crate::{Access, Caller, Context, Methods, Service};

type Waiter<S> = Box<dyn FnOnce(&mut S, Result<(), Error>, &mut Context<S>)>;

/// A queue of work that waits until the service `S` is ready.
///
/// A gate has no flag of its own that says whether it is open, because the service's state already says so. Register
/// topics through [`Methods::gated`], and when the service becomes ready, call
/// `mem::take(&mut self.gate).release(self, cx)`.
///
/// The queue has no bound of its own. A held request of a guest counts against that guest's share of the service.
pub struct Gate<S> {
    waiters: Vec<Waiter<S>>,
}

impl<S> Default for Gate<S> {
    fn default() -> Self {
        Gate { waiters: Vec::new() }
    }
}

impl<S: Service> Gate<S> {
    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Runs `then` when the gate is released, or with the error if it fails.
    pub fn wait(&mut self, then: impl FnOnce(&mut S, Result<(), Error>, &mut Context<S>) + 'static) {
        self.waiters.push(Box::new(then));
    }

    /// Holds a request that came through [`Methods::defer`]. An error of the gate or of the handler is the response.
    pub fn hold<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
        handler: impl FnOnce(&mut S, &Caller<R>, &mut Context<S>) -> Result<(), Error> + 'static,
    ) {
        let caller = caller.clone();
        self.wait(move |service, ready, cx| {
            let has_left = cx.has_left(&caller);
            if let Err(error) = ready.and_then(|()| handler(service, &caller, cx)) {
                cx.reject(&caller, error);
            }
            // The caller disconnected while its request was held. The request still takes effect, as it would have
            // without the gate. The disconnect is repeated, since a stream that the handler has just opened would
            // otherwise never end.
            if has_left {
                service.disconnect(caller.sender(), cx);
            }
        });
    }

    /// Runs the waiting work, in the order of its arrival.
    pub fn release(self, service: &mut S, cx: &mut Context<S>) {
        for waiter in self.waiters {
            waiter(service, Ok(()), cx);
        }
    }

    /// Fails the waiting work, because the service could not get ready.
    pub fn fail(self, error: &Error, service: &mut S, cx: &mut Context<S>) {
        for waiter in self.waiters {
            waiter(service, Err(error.clone()), cx);
        }
    }
}

/// Returns the gate at which a request must wait, or `None` if the service is ready for it.
pub type ClosedGate<S> = for<'a> fn(&'a mut S, &mut Context<S>) -> Option<&'a mut Gate<S>>;

/// Registers topics whose requests wait at a [`Gate`]; see [`Methods::gated`].
pub struct GatedMethods<'a, S> {
    methods: &'a mut Methods<S>,
    closed_gate: ClosedGate<S>,
}

impl<S: Service> Methods<S> {
    /// Registers topics that are served only when `closed_gate` returns `None`. A request is checked and decoded
    /// before it waits.
    pub fn gated(&mut self, closed_gate: ClosedGate<S>) -> GatedMethods<'_, S> {
        GatedMethods {
            methods: self,
            closed_gate,
        }
    }
}

impl<S: Service> GatedMethods<'_, S> {
    /// Like [`Methods::answer`].
    pub fn answer<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut S, R, &Caller<R>, &mut Context<S>) -> Result<R::Reply, Error> + Copy + 'static,
    ) {
        self.defer(access, move |service, request, caller, cx| {
            let reply = handler(service, request, caller, cx)?;
            cx.reply(caller, reply);
            Ok(())
        });
    }

    /// Like [`Methods::defer`].
    pub fn defer<R: Rpc>(
        &mut self,
        access: Access,
        handler: impl Fn(&mut S, R, &Caller<R>, &mut Context<S>) -> Result<(), Error> + Copy + 'static,
    ) {
        let closed_gate = self.closed_gate;
        self.methods.defer(access, move |service, request, caller, cx| {
            let Some(gate) = closed_gate(service, cx) else {
                return handler(service, request, caller, cx);
            };
            gate.hold(caller, move |service, caller, cx| handler(service, request, caller, cx));
            Ok(())
        });
    }
}
