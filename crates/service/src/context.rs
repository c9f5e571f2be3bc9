// SPDX-License-Identifier: MPL-2.0
//! The actions that a service can take: it responds, calls, publishes, logs and sets timers.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockOffset;
use ferroflux_format::{Rank, Timestamp, UserId};
use ferroflux_wire::proto::broker::{Drained, ENCLOSING_SERVICE};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{
    Cred, Errno, Error, Event, Flags, Hop, Matchtag, Message, Payload, Roles, Rpc, Sender, Target, Topic,
};
use rustc_hash::FxHashMap;

use super::shares::Charge;
use super::{CallKey, Caller, Effect, Phase, Work, WorkResult};

type Once<S, T> = Box<dyn FnOnce(&mut S, T, &mut Context<S>)>;
type Repeated<S> = Box<dyn FnMut(&mut S, Message, &mut Context<S>)>;

/// The function that handles the responses to a request.
enum Continuation<S> {
    Once(Once<S, Message>),
    /// It is `None` while the function runs, so that the function can call [`Context::forget`] on its own stream.
    Stream(Option<Repeated<S>>),
}

/// A timer that has been set. Timers that are due together run in the order in which they were set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer(Timestamp, u64);

/// The clock, the timers and the open requests of the service `S`. Its methods queue effects for the broker.
pub struct Context<S> {
    pub(super) rank: Rank,
    pub(super) now: Timestamp,
    pub(super) clock_offset: ClockOffset,
    pub(super) effects: Vec<Effect>,
    pub(super) phase: Option<Phase>,
    /// The memory charged for the request that is being delivered, if it is a guest's.
    pub(super) charge: Option<Arc<Charge>>,
    last_tag: Matchtag,
    calls: FxHashMap<Matchtag, Continuation<S>>,
    timers_set: u64,
    timers: BTreeMap<Timer, Once<S, ()>>,
    works_started: u64,
    works: FxHashMap<u64, Once<S, Box<dyn Any + Send>>>,
    /// Requests that were deferred and have not had their last response.
    open: BTreeMap<CallKey, Topic>,
}

impl<S: 'static> Context<S> {
    pub(super) fn new() -> Self {
        Context {
            rank: Rank(0),
            now: Timestamp::default(),
            clock_offset: ClockOffset::last_measured(),
            effects: Vec::new(),
            phase: None,
            charge: None,
            last_tag: Matchtag::NONE,
            calls: FxHashMap::default(),
            timers_set: 0,
            timers: BTreeMap::new(),
            works_started: 0,
            works: FxHashMap::default(),
            open: BTreeMap::new(),
        }
    }

    /// The time on the [steady clock](ferroflux_format::clock), for delays and timers. It never goes back or jumps.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// The time on the wall clock, for times that are stored, sent or shown. It jumps when the system's clock is set.
    pub fn wall_time(&self) -> Timestamp {
        self.to_wall(self.now)
    }

    /// Converts a time of the steady clock to the wall clock.
    pub fn to_wall(&self, steady: Timestamp) -> Timestamp {
        self.clock_offset.to_wall(steady)
    }

    /// Converts a time of the wall clock to the steady clock.
    pub fn to_steady(&self, wall: Timestamp) -> Timestamp {
        self.clock_offset.to_steady(wall)
    }

    /// Sends a response: the only one, or the next of a stream.
    pub fn reply<R: Rpc>(&mut self, caller: &Caller<R>, reply: R::Reply) {
        self.respond(caller, Ok(reply));
    }

    /// Fails a request, which ends it.
    pub fn reject<R: Rpc>(&mut self, caller: &Caller<R>, error: impl Into<Error>) {
        self.respond(caller, Err(error.into()));
    }

    /// Ends a stream normally, with `ENODATA`.
    pub fn end<R: Rpc>(&mut self, caller: &Caller<R>) {
        self.reject(caller, Errno::ENODATA);
    }

    /// Replies or rejects, as `result` says.
    pub fn respond<R: Rpc>(&mut self, caller: &Caller<R>, result: Result<R::Reply, Error>) {
        if caller.wants_response() {
            let response = caller.response(result.map(Payload::of));
            if response.is_last_response() {
                self.open.remove(caller.key());
            }
            self.effects.push(Effect::Send(response));
        }
    }

    /// Sends a request to the first broker on the way to rank 0 that serves its topic; see [`Dispatch::call`].
    pub fn call<R: Rpc>(
        &mut self,
        request: R,
        then: impl FnOnce(&mut S, Result<R::Reply, Error>, &mut Self) + 'static,
    ) -> Matchtag {
        self.to(Target::Any).call(request, then)
    }

    /// Opens a stream, routed as [`Context::call`] is; see [`Dispatch::stream`].
    pub fn stream<R: Rpc>(
        &mut self,
        request: R,
        each: impl FnMut(&mut S, Result<R::Reply, Error>, &mut Self) + 'static,
    ) -> Matchtag {
        self.to(Target::Any).stream(request, each)
    }

    /// Sends a request with no continuation, routed as [`Context::call`] is; see [`Dispatch::send`].
    pub fn send<R: Rpc>(&mut self, request: R) {
        self.to(Target::Any).send(request);
    }

    /// Addresses the next request to a rank, or upstream.
    pub fn to(&mut self, target: impl Into<Target>) -> Dispatch<'_, S> {
        Dispatch {
            cx: self,
            target: target.into(),
            topic: None,
            cred: Cred::UNKNOWN,
        }
    }

    /// Addresses the next request to the instance that this one is a job of. It fails with `ENOSYS` if there is none.
    pub fn enclosing(&mut self) -> Dispatch<'_, S> {
        Dispatch {
            cx: self,
            target: Target::Any,
            topic: Some(Rename::Enclosing),
            cred: Cred::UNKNOWN,
        }
    }

    /// Makes the next request on behalf of a caller. It still has the owner's rights. If the caller is a guest, the time
    /// that it takes counts against that guest, and it keeps its order only with that guest's other requests.
    pub fn on_behalf_of(&mut self, caller: Cred) -> Dispatch<'_, S> {
        let cred = if caller.is_owner() {
            Cred::UNKNOWN
        } else {
            Cred {
                roles: Roles::OWNER.with(Roles::USER),
                ..caller
            }
        };
        Dispatch {
            cred,
            ..self.to(Target::Any)
        }
    }

    /// Stops listening for the responses to a request. It does not tell the service: send its cancel topic for that.
    pub fn forget(&mut self, tag: Matchtag) {
        self.calls.remove(&tag);
    }

    /// Runs `then` once the caller has read nearly all that it was sent, or has gone. A service that streams without
    /// bound waits for this every megabyte or so.
    pub fn when_drained<R: Rpc>(&mut self, caller: &Caller<R>, then: impl FnOnce(&mut S, &mut Self) + 'static) {
        match caller.sender().entry() {
            Some(&Hop::Client(rank, client)) => {
                self.to(rank)
                    .call(Drained { client }, |service, _, cx| then(service, cx));
            }
            _ => {
                self.soon(then);
            }
        }
    }

    /// Publishes an event to every rank.
    pub fn publish<E: Event>(&mut self, event: E) {
        self.emit(Message::event(E::TOPIC, event.encode().into()));
    }

    /// Publishes an event that only the owner and `user` may see.
    pub fn publish_to<E: Event>(&mut self, user: UserId, event: E) {
        let (flags, cred) = (Flags::PRIVATE, Cred::owner(user));
        self.emit(Message {
            flags,
            cred,
            ..Message::event(E::TOPIC, event.encode().into())
        });
    }

    /// Routes a message that was built by hand.
    pub fn emit(&mut self, message: Message) {
        self.effects.push(Effect::Send(message));
    }

    /// Writes to the broker's log. From [`Level::Error`] up it also reaches the user's terminal.
    pub fn log(&mut self, level: Level, text: impl Display) {
        self.effects.push(Effect::Log(level, text.to_string()));
    }

    /// Runs `then` at a time of the steady clock. For a time in the past, this is [`Context::soon`].
    pub fn at(&mut self, time: Timestamp, then: impl FnOnce(&mut S, &mut Self) + 'static) -> Timer {
        self.timers_set += 1;
        let timer = Timer(time, self.timers_set);
        self.timers.insert(timer, Box::new(|service, (), cx| then(service, cx)));
        timer
    }

    /// Runs `then` after a delay.
    pub fn after(&mut self, delay: Duration, then: impl FnOnce(&mut S, &mut Self) + 'static) -> Timer {
        self.at(self.now + delay, then)
    }

    /// Runs `then` after the other work that is ready, and never inside this call.
    pub fn soon(&mut self, then: impl FnOnce(&mut S, &mut Self) + 'static) -> Timer {
        self.at(self.now, then)
    }

    /// Asks for another [`super::Service::flush`] after the other work that is ready. A service that does long work in
    /// slices calls this to yield between them.
    pub fn wake(&mut self) {
        self.soon(|_, _| {});
    }

    /// Removes a timer, if it has not run.
    pub fn cancel(&mut self, timer: Timer) {
        self.timers.remove(&timer);
    }

    /// Runs `work` on another thread, and `then` on its result. This is how a service syncs a disk or hashes a tree
    /// without delaying others. Several may run at once, and finish in any order.
    pub fn offload<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut S, T, &mut Self) + 'static,
    ) {
        self.works_started += 1;
        let then = |service: &mut S, result: Box<dyn Any + Send>, cx: &mut _| {
            then(
                service,
                *result.downcast().expect("an outcome has the type of its work"),
                cx,
            );
        };
        self.works.insert(self.works_started, Box::new(then));
        self.effects
            .push(Effect::Work(Work(self.works_started, Box::new(|| Box::new(work())))));
    }

    /// Ends the phase for which the service returned [`super::PhaseStatus::Later`]. Does nothing outside such a phase.
    pub fn done(&mut self) {
        let Some(phase) = self.phase.take() else { return };
        if phase == Phase::Stop {
            self.abandon_open_requests();
        }
        self.effects.push(Effect::Done(phase));
    }

    /// Gives up: the broker unloads the service at once. During the start of an instance, the start fails.
    pub fn fail(&mut self, cause: impl Display) {
        self.abandon_open_requests();
        self.effects.push(Effect::Fail(cause.to_string()));
    }

    /// Makes the broker exit with an error, after an orderly stop. The services stop in the usual order, and running
    /// jobs are kept.
    pub fn halt(&mut self, cause: impl Display) {
        self.effects.push(Effect::Halt(cause.to_string()));
    }

    fn abandon_open_requests(&mut self) {
        for (CallKey { sender, tag }, topic) in std::mem::take(&mut self.open) {
            let error = Error::new(Errno::ENOSYS, format_args!("the service of {topic} has stopped"));
            self.emit(Message::response(sender.0, topic, tag, Flags::NONE, Err(error)));
        }
    }

    pub(super) fn open<R: Rpc>(&mut self, caller: &Caller<R>) {
        if caller.is_tracked() {
            self.open.insert(caller.key().clone(), caller.topic().clone());
        }
    }

    /// Whether the caller of a deferred request has disconnected. It is valid only before the request's last response.
    pub(super) fn has_left<R: Rpc>(&self, caller: &Caller<R>) -> bool {
        caller.is_tracked() && !self.open.contains_key(caller.key())
    }

    pub(super) fn close_all_of(&mut self, sender: &Sender) {
        self.open
            .extract_if(CallKey::all_of(sender.clone()), |_, _| true)
            .for_each(drop);
    }

    /// Runs the continuation of the request that `response` answers.
    pub(super) fn resume(&mut self, service: &mut S, response: Message) {
        let tag = response.tag();
        match self.calls.remove(&tag) {
            Some(Continuation::Once(then)) => then(service, response, self),
            Some(Continuation::Stream(Some(mut each))) => {
                if !response.is_last_response() {
                    self.calls.insert(tag, Continuation::Stream(None));
                }
                each(service, response, self);
                if let Some(Continuation::Stream(slot @ None)) = self.calls.get_mut(&tag) {
                    *slot = Some(each);
                }
            }
            Some(Continuation::Stream(None)) | None => {}
        }
    }

    pub fn collect(&mut self, service: &mut S, WorkResult(number, result): WorkResult) {
        if let Some(then) = self.works.remove(&number) {
            then(service, result, self);
        }
    }

    /// Runs the timers that are due. Timers that they set wait for the next flush, so a service can yield by setting
    /// one.
    pub(super) fn run_timers(&mut self, service: &mut S) {
        let (now, newest) = (self.now, self.timers_set);
        while let Some(entry) = self.timers.first_entry()
            && matches!(*entry.key(), Timer(time, number) if time <= now && number <= newest)
        {
            entry.remove()(service, (), self);
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.timers.first_key_value().map(|(timer, _)| timer.0)
    }

    fn expect(&mut self, continuation: Continuation<S>) -> Matchtag {
        self.last_tag = self.last_tag.next();
        while self.calls.contains_key(&self.last_tag) {
            self.last_tag = self.last_tag.next();
        }
        self.calls.insert(self.last_tag, continuation);
        self.last_tag
    }
}

enum Rename {
    Service(String),
    Enclosing,
}

/// The destination of the next request; see [`Context::to`].
pub struct Dispatch<'a, S> {
    cx: &'a mut Context<S>,
    target: Target,
    topic: Option<Rename>,
    cred: Cred,
}

impl<S: 'static> Dispatch<'_, S> {
    /// Sends the request to a service of another name than the one in its topic.
    pub fn service(self, name: impl Into<String>) -> Self {
        Dispatch {
            topic: Some(Rename::Service(name.into())),
            ..self
        }
    }

    /// Sends a request, and runs `then` on its response.
    pub fn call<R: Rpc>(
        self,
        request: R,
        then: impl FnOnce(&mut S, Result<R::Reply, Error>, &mut Context<S>) + 'static,
    ) -> Matchtag {
        let then = move |service: &mut S, response: Message, cx: &mut _| then(service, response.into_result(), cx);
        let tag = self.cx.expect(Continuation::Once(Box::new(then)));
        let message = Message::request(request, self.target, tag);
        self.post(message);
        tag
    }

    /// Sends a streaming request, and runs `each` on every response. The last is an error, for which
    /// [`Error::is_end`] holds if all went well.
    pub fn stream<R: Rpc>(
        self,
        request: R,
        mut each: impl FnMut(&mut S, Result<R::Reply, Error>, &mut Context<S>) + 'static,
    ) -> Matchtag {
        let each = move |service: &mut S, response: Message, cx: &mut _| each(service, response.into_result(), cx);
        let tag = self.cx.expect(Continuation::Stream(Some(Box::new(each))));
        let mut message = Message::request(request, self.target, tag);
        message.flags = message.flags.with(Flags::STREAMING);
        self.post(message);
        tag
    }

    /// Sends a request with no matchtag. Its responses, if any, go to [`super::Methods::keyed`] or are dropped.
    pub fn send<R: Rpc>(self, request: R) {
        let message = Message::request(request, self.target, Matchtag::NONE);
        self.post(message);
    }

    fn post(self, mut message: Message) {
        message.cred = self.cred;
        match self.topic {
            Some(Rename::Service(name)) if name != message.service() => {
                message.topic = format!("{name}.{}", message.method()).into();
            }
            Some(Rename::Enclosing) => message.topic = format!("{ENCLOSING_SERVICE}.{}", message.topic).into(),
            Some(Rename::Service(_)) | None => {}
        }
        self.cx.emit(message);
    }
}
