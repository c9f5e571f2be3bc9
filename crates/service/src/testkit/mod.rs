// SPDX-License-Identifier: MPL-2.0
//! Runs one service in a test, which plays its clients and the other services.
//!
//! Each step gives the service an input and runs it until it has nothing left to do. [`Service::check_invariants`] is
//! called after every batch. A [`FakeKvs`] answers the requests to the KVS. Every other message waits for the test to
//! take it, and a message that is still there when the [`Rig`] is dropped fails the test.

mod kvs;

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Hostlist, Rank, Timestamp, UserId};
use ferroflux_wire::proto::broker::Drained;
use ferroflux_wire::proto::module::Disconnect;
use ferroflux_wire::{Body, Cred, Empty, Error, Event, Flags, Hop, Kind, Matchtag, Message, Payload, Rpc, Target};
pub use kvs::FakeKvs;

use crate::{Config, Context, Effect, Hosted, Input, Module, Phase, Service, Setup, Tree};

/// The instance owner.
pub const OWNER: UserId = UserId(1000);

/// The setup of rank 0 in an instance with a broker on each of `hosts`, and with a configuration in TOML.
pub fn setup(hosts: &str, config: &str) -> Setup {
    let hosts: Hostlist = hosts.parse().expect("a hostlist");
    Setup {
        rank: Rank::LEADER,
        tree: Tree::named("kary:2", hosts.len() as u32).expect("a known topology"),
        hosts: Arc::new(hosts),
        owner: OWNER,
        rundir: "/nonexistent".into(),
        statedir: None,
        enclosing_job: None,
        attributes: Arc::default(),
        config: Arc::new(Config::from_text(config).expect("a valid configuration")),
        arguments: Vec::new(),
    }
}

/// A request of the service that the test has taken. Answer it with [`Rig::respond`].
pub struct Request<R> {
    /// Its payload.
    pub body: R,
    /// The rest of its message.
    pub header: Message,
}

/// A service under test.
pub struct Rig<S> {
    /// The time on the service's steady clock.
    pub now: Timestamp,
    /// The credentials of the test's next requests.
    pub cred: Cred,
    /// The connection that the test's next requests come from.
    pub client: u64,
    /// Whether the test's payloads are encoded and decoded, as those of another process are.
    pub encodes_payloads: bool,
    /// The KVS.
    pub kvs: FakeKvs,
    /// The lines that the service has logged.
    pub log: Vec<String>,
    /// Why the service has failed or has halted the broker. A test that expects this must `take` it, or it fails.
    pub failure: Option<String>,
    hosted: Hosted<S>,
    finished: Vec<Phase>,
    last_tag: Matchtag,
    /// The service's requests, responses and events that the test has yet to take, oldest first.
    outbox: VecDeque<Message>,
    intercepted: BTreeSet<&'static str>,
    ignored: BTreeSet<&'static str>,
}

impl<S: Service> Rig<S> {
    /// Hosts a service, and does not start it yet.
    pub fn new(service: S) -> Self {
        Rig {
            now: Timestamp::from_secs(1000),
            cred: Cred::owner(OWNER),
            client: 1,
            encodes_payloads: false,
            kvs: FakeKvs::default(),
            log: Vec::new(),
            failure: None,
            hosted: Hosted::new(service),
            finished: Vec::new(),
            last_tag: Matchtag::NONE,
            outbox: VecDeque::new(),
            intercepted: BTreeSet::new(),
            ignored: BTreeSet::new(),
        }
    }

    /// Hosts a service and starts it.
    pub fn started(service: S) -> Self {
        let mut rig = Rig::new(service);
        rig.enter(Phase::Start);
        rig
    }

    /// Starts `successor` as after a crash. The KVS and the clock stay, and the messages that were not taken are lost.
    pub fn restart(&mut self, successor: S) {
        self.hosted = Hosted::new(successor);
        self.finished.clear();
        self.outbox.clear();
        self.enter(Phase::Start);
    }

    /// The service's state.
    pub fn service(&self) -> &S {
        &self.hosted.service
    }

    /// Begins a phase of the service's life.
    pub fn enter(&mut self, phase: Phase) {
        self.give([Input::Phase(phase)]);
    }

    /// Whether the service has finished a phase.
    pub fn has_finished(&self, phase: Phase) -> bool {
        self.finished.contains(&phase)
    }

    /// Moves the clock on in one jump, and runs the timers that are due.
    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        self.give([]);
    }

    /// Runs a function as if it were one of the service's handlers.
    pub fn with<T>(&mut self, work: impl FnOnce(&mut S, &mut Context<S>) -> T) -> T {
        let mut effects = Vec::new();
        let result = self.hosted.with(self.now, &mut effects, work);
        let inputs: Vec<_> = effects
            .into_iter()
            .filter_map(|effect| self.carry_out(effect))
            .collect();
        self.give(inputs);
        result
    }

    /// Gives the service inputs in one batch, and runs it until it has nothing left to do.
    pub fn give(&mut self, inputs: impl IntoIterator<Item = Input>) {
        let mut inputs = Vec::from_iter(inputs);
        loop {
            let mut effects = Vec::new();
            for input in inputs {
                self.hosted.handle(input, self.now, &mut effects);
            }
            self.hosted.flush(self.now, &mut effects);
            self.hosted.check_invariants().expect("the service's invariants hold");
            inputs = effects
                .into_iter()
                .filter_map(|effect| self.carry_out(effect))
                .collect();
            if inputs.is_empty() && self.hosted.deadline().is_none_or(|time| time > self.now) {
                return;
            }
        }
    }

    /// Carries out an effect as the broker would. Returns the input that results at once, if there is one.
    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Send(message) => return self.route(message).map(Input::Message),
            Effect::Work(work) => return Some(Input::Worked(work.run())),
            Effect::Log(_, line) => self.log.push(line),
            Effect::Done(phase) => self.finished.push(phase),
            Effect::Fail(cause) | Effect::Halt(cause) => self.failure = Some(cause),
        }
        None
    }

    fn route(&mut self, message: Message) -> Option<Message> {
        if matches!(message.kind, Kind::Request { .. }) && !self.intercepted.contains(&*message.topic) {
            if message.topic == Drained::TOPIC {
                return message.answer(Ok(Payload::of(Empty)));
            }
            if let Some(result) = self.kvs.serve(&message) {
                return message.answer(result);
            }
        }
        if !self.ignored.contains(&*message.topic) {
            self.outbox.push_back(message);
        }
        None
    }

    fn payload(&self, body: impl Body) -> Payload {
        if self.encodes_payloads {
            body.encode().into()
        } else {
            Payload::of(body)
        }
    }

    /// Leaves the requests with this topic to the test, although the rig could answer them.
    pub fn intercept(&mut self, topic: &'static str) {
        self.intercepted.insert(topic);
    }

    /// Undoes [`Rig::intercept`], for later requests.
    pub fn stop_intercepting(&mut self, topic: &str) {
        self.intercepted.remove(topic);
    }

    /// Drops the messages with this topic, now and later, because the test is not about them.
    pub fn ignore(&mut self, topic: &'static str) {
        self.ignored.insert(topic);
        self.outbox.retain(|message| message.topic != topic);
    }

    /// Builds a client's request with a new matchtag, for a test that changes it or gives several in one batch.
    pub fn request<R: Rpc>(&mut self, request: R) -> Message {
        self.last_tag = self.last_tag.next();
        let mut message = Message::request_as::<R>(self.payload(request), Target::Any, self.last_tag);
        message.cred = self.cred;
        message.route.push(Hop::Client(Rank::LEADER, self.client));
        message
    }

    /// Sends a request to the service.
    pub fn send<R: Rpc>(&mut self, request: R) -> Matchtag {
        let message = self.request(request);
        self.give([Input::Message(message)]);
        self.last_tag
    }

    /// Sends a request that the service answers at once.
    #[track_caller]
    pub fn call<R: Rpc>(&mut self, request: R) -> Result<R::Reply, Error> {
        let tag = self.send(request);
        self.response(tag)
    }

    /// Tells the service that [`Rig::client`] has gone.
    pub fn disconnect(&mut self) {
        let message = self.request(Disconnect);
        self.give([Input::Message(Message {
            flags: Flags::NO_RESPONSE,
            ..message
        })]);
    }

    /// Gives the service an event of the instance owner.
    pub fn publish<E: Event>(&mut self, event: E) {
        let message = Message::event(E::TOPIC, event.encode().into());
        self.give([Input::Message(Message {
            cred: Cred::owner(OWNER),
            ..message
        })]);
    }

    /// Takes the oldest message of the service that is wanted.
    pub fn take(&mut self, is_wanted: impl Fn(&Message) -> bool) -> Option<Message> {
        self.outbox.remove(self.outbox.iter().position(is_wanted)?)
    }

    /// Takes every message of the service that is wanted, oldest first.
    pub fn take_all(&mut self, is_wanted: impl Fn(&Message) -> bool) -> Vec<Message> {
        let (wanted, others): (Vec<_>, _) = self.outbox.drain(..).partition(is_wanted);
        self.outbox = others.into();
        wanted
    }

    /// Takes the oldest response to a request. `T` is the type of its reply, or `Json`.
    #[track_caller]
    pub fn response<T: Body>(&mut self, tag: Matchtag) -> Result<T, Error> {
        self.expect("response", |message| is_response(message, tag))
            .into_result()
    }

    /// Takes the responses that a request has had so far.
    pub fn responses<T: Body>(&mut self, tag: Matchtag) -> Vec<Result<T, Error>> {
        self.take_all(|message| is_response(message, tag))
            .into_iter()
            .map(Message::into_result)
            .collect()
    }

    /// Takes the oldest event of type `E` that the service has published.
    #[track_caller]
    pub fn take_event<E: Event>(&mut self) -> E {
        let event = self.expect(E::TOPIC, |message| {
            matches!(message.kind, Kind::Event { .. }) && message.topic == E::TOPIC
        });
        event.into_result().expect("a valid event")
    }

    /// Takes the service's oldest request of type `R`, whether to this instance or to the enclosing one.
    #[track_caller]
    pub fn take_request<R: Rpc>(&mut self) -> Request<R> {
        let mut header = self.expect(R::TOPIC, is_request::<R>);
        Request {
            body: mem::take(&mut header.payload).into_body().expect("a valid request"),
            header,
        }
    }

    /// Responds to a request of the service. A stream may get any number of responses.
    pub fn respond<R: Rpc>(&mut self, request: &Request<R>, result: Result<R::Reply, Error>) {
        self.respond_to(request.header.clone(), result.map(|reply| self.payload(reply)));
    }

    /// Takes the service's oldest request of type `R`, and responds with the result of `handler`.
    #[track_caller]
    pub fn serve<R: Rpc>(&mut self, handler: impl FnOnce(R) -> Result<R::Reply, Error>) {
        let Request { body, header } = self.take_request();
        self.respond_to(header, handler(body).map(|reply| self.payload(reply)));
    }

    /// Lets the KVS answer the oldest intercepted request of type `R`.
    #[track_caller]
    pub fn serve_from_kvs<R: Rpc>(&mut self) {
        let request = self.expect(R::TOPIC, is_request::<R>);
        let result = self.kvs.serve(&request).expect("a topic of the fake KVS");
        self.respond_to(request, result);
    }

    /// Gives the service a response with no matchtag to its requests of type `R`; see [`crate::Methods::keyed`].
    pub fn respond_keyed<R: Rpc>(&mut self, result: Result<impl Body, Error>) {
        let header = Message::request_as::<R>(Payload::None, Target::Any, Matchtag::NONE);
        self.respond_to(header, result.map(|reply| self.payload(reply)));
    }

    fn respond_to(&mut self, request: Message, result: Result<Payload, Error>) {
        self.give(request.answer(result).map(Input::Message));
    }

    /// Whether a request of type `R` waits to be taken.
    pub fn has_request<R: Rpc>(&self) -> bool {
        self.outbox.iter().any(is_request::<R>)
    }

    #[track_caller]
    fn expect(&mut self, name: &str, is_wanted: impl Fn(&Message) -> bool) -> Message {
        let Some(message) = self.take(is_wanted) else {
            panic!("no {name} is among {:#?}", self.describe_outbox())
        };
        message
    }
}

impl<S> Rig<S> {
    /// Fails the test if the service has sent a message that the test has not taken.
    #[track_caller]
    pub fn assert_idle(&self) {
        assert_eq!(self.failure, None, "the service has failed");
        assert!(
            self.outbox.is_empty(),
            "messages are left over: {:#?}",
            self.describe_outbox()
        );
    }

    fn describe_outbox(&self) -> Vec<String> {
        self.outbox
            .iter()
            .map(|message| format!("{} {:?} {:?}", message.topic, message.kind, message.payload))
            .collect()
    }
}

impl<S> Drop for Rig<S> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_idle();
        }
    }
}

fn is_response(message: &Message, tag: Matchtag) -> bool {
    matches!(message.kind, Kind::Response { .. }) && message.tag() == tag
}

fn is_request<R: Rpc>(message: &Message) -> bool {
    matches!(message.kind, Kind::Request { .. }) && (message.topic == R::TOPIC || message.method() == R::TOPIC)
}
