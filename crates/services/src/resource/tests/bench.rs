// SPDX-License-Identifier: MPL-2.0
//! The service, with stand-ins for the KVS, the brokers and the enclosing instance, and a clock of its own.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_resource::Topology;
use ferroflux_resource::topology::Core;
use ferroflux_service::{Config, Effect, Hosted, Input, Module, Phase, Setup, Tree};
use ferroflux_wire::proto::broker::{GroupGet, GroupMembers};
use ferroflux_wire::proto::kvs::{Applied, Apply, Op, ReadMany, Values};
use ferroflux_wire::proto::resource::{Acquire, Acquired, Hardware, Survey, Surveyed};
use ferroflux_wire::{Body, Cred, Errno, Error, Json, Kind, Matchtag, Message, Payload, Roles, Rpc, Target};
use serde_json::json;

use crate::resource::ResourceService;

/// What outlasts the service.
#[derive(Clone, Default)]
pub struct World {
    pub kvs: BTreeMap<String, Vec<u8>>,
    pub now: Timestamp,
    pub nested: bool,
}

pub struct Bench {
    pub world: World,
    service: Hosted<ResourceService>,
    /// The service's requests that the test is to answer.
    open: Vec<Message>,
    responses: Vec<Message>,
    last_tag: Matchtag,
    pub log: Vec<String>,
}

impl Bench {
    /// A service with one broker on each of `hosts`. None is online yet.
    pub fn start(hosts: &str, config: &str, world: World) -> Self {
        let hosts: ferroflux_format::Hostlist = hosts.parse().unwrap();
        let setup = Setup {
            rank: Rank(0),
            tree: Tree::named("kary:2", hosts.len() as u32).unwrap(),
            hosts: Arc::new(hosts),
            owner: UserId(1),
            rundir: "/nonexistent".into(),
            statedir: None,
            enclosing_job: world.nested.then(JobId::default),
            attributes: Arc::default(),
            config: Arc::new(Config::from_text(config).unwrap()),
            arguments: Vec::new(),
        };
        let service = Hosted::new(ResourceService::new(&setup).unwrap());
        let (open, responses, log) = Default::default();
        let mut bench = Self { world, service, open, responses, last_tag: Matchtag::NONE, log };
        bench.run(Some(Input::Phase(Phase::Start)));
        if !bench.world.nested {
            bench.group(GroupGet::ONLINE, "");
        }
        bench
    }

    /// Gives the service an input, and then the answers of the KVS, until it has nothing more to do.
    pub fn run(&mut self, input: Option<Input>) {
        let mut inputs = VecDeque::from_iter(input);
        loop {
            let mut effects = Vec::new();
            inputs.drain(..).for_each(|input| self.service.handle(input, self.world.now, &mut effects));
            self.service.flush(self.world.now, &mut effects);
            for effect in effects {
                match effect {
                    Effect::Send(message) => inputs.extend(self.route(message).map(Input::Message)),
                    Effect::Log(_, text) | Effect::Fail(text) | Effect::Halt(text) => self.log.push(text),
                    Effect::Work(_) | Effect::Done(_) => {}
                }
            }
            if inputs.is_empty() {
                return;
            }
        }
    }

    fn route(&mut self, message: Message) -> Option<Message> {
        let kvs = &mut self.world.kvs;
        let reply = match (&message.kind, &*message.topic) {
            (Kind::Request { .. }, ReadMany::TOPIC) => {
                let keys = message.payload.clone().into_body::<ReadMany>().unwrap().keys;
                let read = |path| kvs.get(path).map(|value: &Vec<u8>| value.clone().into()).ok_or(Errno::ENOENT.into());
                Payload::of(Values { values: keys.iter().map(|key| &key.path).map(read).collect() })
            }
            (Kind::Request { .. }, Apply::TOPIC) => {
                for op in message.payload.clone().into_body::<Apply>().unwrap().ops {
                    match op {
                        Op::Put(key, value) => drop(kvs.insert(key.path, value.to_bytes().into())),
                        Op::Append(key, value) => kvs.entry(key.path).or_default().extend(value.to_bytes()),
                        other => panic!("unexpected {other:?}"),
                    }
                }
                Payload::of(Applied { rootseq: 0 })
            }
            (kind, _) => {
                if matches!(kind, Kind::Request { .. }) { &mut self.open } else { &mut self.responses }.push(message);
                return None;
            }
        };
        message.answer(Ok(reply))
    }

    pub fn pass(&mut self, seconds: u64) {
        self.world.now += Duration::from_secs(seconds);
        self.run(None);
    }

    /// Answers the oldest open request that `is_meant`. A stream stays open.
    fn answer_where(&mut self, is_meant: impl Fn(&Message) -> bool, reply: impl Body) {
        let index = self.open.iter().position(is_meant).expect("the service has made no such request");
        let response = self.open[index].clone().answer(Ok(Payload::of(reply))).unwrap();
        if response.is_last_response() {
            self.open.remove(index);
        }
        self.run(Some(Input::Message(response)));
    }

    pub fn answer(&mut self, topic: &str, reply: impl Body) {
        self.answer_where(|request| request.topic == topic, reply);
    }

    pub fn group(&mut self, name: &str, members: &str) {
        let follows =
            |request: &Message| request.payload.clone().into_body::<GroupGet>().is_ok_and(|get| get.name == name);
        self.answer_where(follows, GroupMembers { members: members.parse().unwrap() });
    }

    /// Answers the oldest survey: each of `ranks` has this many cores, and a GiB for each.
    pub fn report(&mut self, ranks: &str, cores: u32) {
        let core = |cpu| Core { cpus: Idset::single(cpu), package: 0, domain: 0 };
        let topology = Topology::new((0..cores).map(core).collect(), Vec::new(), [(0, u64::from(cores) << 30)].into());
        let kinds = vec![Hardware { ranks: ranks.parse().unwrap(), topology: Arc::new(topology) }];
        self.answer(Survey::TOPIC, Surveyed { kinds });
    }

    pub fn send<R: Rpc>(&mut self, request: R) -> Matchtag {
        self.last_tag = self.last_tag.next();
        let mut message = Message::request(request, Target::Any, self.last_tag);
        message.cred = Cred { userid: UserId(1), roles: Roles::OWNER };
        self.run(Some(Input::Message(message)));
        self.last_tag
    }

    /// Takes the responses that a request has had since they were last taken.
    pub fn responses<R: Rpc>(&mut self, tag: Matchtag) -> Vec<Result<R::Reply, Error>> {
        self.responses.extract_if(.., |response| response.tag() == tag).map(Message::into_result).collect()
    }

    pub fn call<R: Rpc>(&mut self, request: R) -> Result<R::Reply, Error> {
        let tag = self.send(request);
        self.responses::<R>(tag).pop().expect("the request was not answered")
    }

    /// The first response to an [`Acquire`], which must be the only one that has come.
    pub fn acquired(&mut self, tag: Matchtag) -> Acquired {
        let [first] = self.responses::<Acquire>(tag).try_into().unwrap();
        first.unwrap()
    }

    /// The later responses to an [`Acquire`], as they would go on the wire.
    pub fn updates(&mut self, tag: Matchtag) -> Json {
        self.responses::<Acquire>(tag).into_iter().map(|update| json!(update.unwrap())).collect()
    }
}
