// SPDX-License-Identifier: MPL-2.0
//! The job manager alone. The test plays the KVS, an outside scheduler and an execution service, so that it can choose
//! the order of their messages, fail the disk, and crash at any point. Every payload passes through JSON.

mod durability;
mod protocols;
mod requests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Rank, Timestamp};
use ferroflux_job::{Flags, Fold, State, Urgency, parse_eventlog};
use ferroflux_jobspec::{Demand, Jobspec, Summary};
use ferroflux_service::{Effect, Input, Module, Phase, Tree};
use ferroflux_wire::proto::broker::Drained;
use ferroflux_wire::proto::exec::Start;
use ferroflux_wire::proto::job_manager::{ExecHello, NewJob, SchedHello, SchedReady, SubmitJobs, Submitted};
use ferroflux_wire::proto::kvs::{
    Applied, Apply, Data, EntryKind, List, ListEntry, Listing, Op, Read, ReadMany, Values,
};
use ferroflux_wire::proto::sched::AllocWhole;
use ferroflux_wire::{Body, Bytes, Cred, Empty, Errno, Hop, Kind, Matchtag, Message, Payload, Rpc, Target};
use serde_json::{from_value, json};

use super::*;

const OWNER: UserId = UserId(1000);
const CLIENT: u64 = 1;
const SCHEDULER: u64 = 2;
const EXECUTOR: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Disk {
    Working,
    /// Transactions wait for [`Rig::sync`].
    Slow,
    Full,
}

struct Rig {
    manager: Hosted<JobManager>,
    config: &'static str,
    now: Timestamp,
    cred: Cred,
    kvs: BTreeMap<String, Vec<u8>>,
    disk: Disk,
    unsynced: Option<Message>,
    last_tag: Matchtag,
    /// The requests and events that the job manager has sent to others than the KVS.
    sent: VecDeque<Message>,
    responses: VecDeque<Message>,
    log: Vec<String>,
}

fn host(config: &str) -> Hosted<JobManager> {
    let setup = Setup {
        rank: Rank::LEADER,
        tree: Tree::named("kary:2", 1).unwrap(),
        hosts: Arc::default(),
        owner: OWNER,
        rundir: "/nonexistent".into(),
        statedir: None,
        enclosing_job: None,
        attributes: Arc::default(),
        config: Config::from_text(config).unwrap().into(),
        arguments: Vec::new(),
    };
    Hosted::new(JobManager { receipts: receipt::Receipts::new(true), ..JobManager::new(&setup).unwrap() })
}

/// A job of one core, with these system attributes.
fn job(id: u64, system: Json) -> NewJob {
    let jobspec = json!({
        "version": 1,
        "resources": [{"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 1}]}],
        "tasks": [{"command": ["app"], "slot": "task", "count": {"per_slot": 1}}],
        "attributes": {"system": system},
    });
    let parsed: Jobspec = from_value(jobspec.clone()).unwrap();
    NewJob {
        id: JobId(id),
        userid: OWNER,
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
        signed: Vec::new(),
        jobspec: jobspec.to_string().into(),
        demand: Demand::of(&parsed).into(),
        summary: Summary::of(&parsed).into(),
        dependencies: parsed.attributes.system.dependencies,
        is_confined: false,
    }
}

fn plain(id: u64) -> NewJob {
    job(id, json!({"duration": 0}))
}

fn dependent(id: u64, dependencies: &[&str]) -> NewJob {
    let parsed: Vec<ferroflux_jobspec::Dependency> = dependencies.iter().map(|text| text.parse().unwrap()).collect();
    job(id, json!({"duration": 0, "job": {"name": "step"}, "dependencies": parsed}))
}

fn resources(ranks: &str) -> Json {
    json!({"version": 1, "execution": {"R_lite": [{"rank": ranks, "children": {"core": "0"}}]}})
}

impl Rig {
    /// A job manager with no scheduler and no execution service.
    fn bare(config: &'static str) -> Rig {
        let mut rig = Rig {
            manager: host(config),
            config,
            now: Timestamp::from_secs(1000),
            cred: Cred::owner(OWNER),
            kvs: BTreeMap::new(),
            disk: Disk::Working,
            unsynced: None,
            last_tag: Matchtag::NONE,
            sent: VecDeque::new(),
            responses: VecDeque::new(),
            log: Vec::new(),
        };
        rig.crash();
        rig
    }

    fn new(config: &'static str) -> Rig {
        let mut rig = Rig::bare(config);
        rig.connect(json!({"mode": "unlimited"}));
        rig
    }

    /// Starts a new job manager on what was synced.
    fn crash(&mut self) {
        (self.manager, self.unsynced, self.disk) = (host(self.config), None, Disk::Working);
        self.give(Input::Phase(Phase::Start));
        self.sent.clear();
        self.responses.clear();
    }

    /// Has a scheduler and an execution service say hello, and returns what the scheduler was told is held.
    fn connect(&mut self, ready: Json) -> Vec<Json> {
        let hello = self.send_as(SCHEDULER, SchedHello { partial_ok: true });
        let held = self.answers(hello).into_iter().flatten().collect();
        let ready = self.send_as(SCHEDULER, from_value::<SchedReady>(ready).unwrap());
        self.answers(ready).remove(0).unwrap();
        let hello = self.send_as(EXECUTOR, ExecHello { service: "runner".into() });
        self.answers(hello).remove(0).unwrap();
        held
    }

    /// Gives the job manager an input, and then all that follows from it at once.
    fn give(&mut self, input: Input) {
        self.run(VecDeque::from([input]));
    }

    fn run(&mut self, mut inputs: VecDeque<Input>) {
        loop {
            let mut effects = Vec::new();
            inputs.drain(..).for_each(|input| self.manager.handle(input, self.now, &mut effects));
            self.manager.flush(self.now, &mut effects);
            for effect in effects {
                match effect {
                    Effect::Send(message) => inputs.extend(self.route(message).map(Input::Message)),
                    Effect::Work(work) => inputs.push_back(Input::Worked(work.run())),
                    Effect::Log(_, text) => self.log.push(text),
                    Effect::Fail(cause) | Effect::Halt(cause) => panic!("{cause}"),
                    Effect::Done(_) => {}
                }
            }
            if inputs.is_empty() && self.manager.deadline().is_none_or(|time| time > self.now) {
                return;
            }
        }
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.run(VecDeque::new());
    }

    fn route(&mut self, message: Message) -> Option<Message> {
        let reply = match &*message.topic {
            _ if matches!(message.kind, Kind::Response { .. }) => {
                self.responses.push_back(message);
                return None;
            }
            Apply::TOPIC if self.disk == Disk::Slow => {
                assert!(self.unsynced.replace(message).is_none(), "two transactions at once");
                return None;
            }
            Apply::TOPIC => self.apply(message.body().unwrap()).map(Payload::of),
            Read::TOPIC => {
                let Read { key, offset, limit, .. } = message.body().unwrap();
                let part = |all: &Bytes| all.iter().copied().skip(offset as usize).take(limit as usize).collect();
                self.value(&key.path).map(|all| Payload::of(Data { size: all.len() as u64, bytes: part(&all) }))
            }
            ReadMany::TOPIC => {
                let keys = message.body::<ReadMany>().unwrap().keys;
                Ok(Payload::of(Values { values: keys.iter().map(|key| self.value(&key.path)).collect() }))
            }
            List::TOPIC => Ok(Payload::of(self.list(&message.body::<List>().unwrap().key.path))),
            Drained::TOPIC => Ok(Payload::of(Empty)),
            _ => {
                self.sent.push_back(message);
                return None;
            }
        };
        message.answer(reply)
    }

    fn apply(&mut self, Apply { ops }: Apply) -> Result<Applied, Error> {
        if self.disk == Disk::Full {
            return Err(Errno::ENOSPC.into());
        }
        for op in ops {
            match op {
                Op::Put(key, value) => _ = self.kvs.insert(key.path, value.to_bytes().into()),
                Op::Append(key, value) => self.kvs.entry(key.path).or_default().extend(value.to_bytes()),
                Op::Unlink(key) | Op::Prune(key) => {
                    self.kvs.extract_if(key.path.clone()..format!("{}/", key.path), |_, _| true).for_each(drop);
                }
                other => panic!("unexpected {other:?}"),
            }
        }
        Ok(Applied { rootseq: 0 })
    }

    fn value(&self, key: &str) -> Result<Bytes, Error> {
        Ok(self.kvs.get(key).ok_or(Errno::ENOENT)?.clone().into())
    }

    fn list(&self, directory: &str) -> Listing {
        let below = self.kvs.range(format!("{directory}.")..format!("{directory}/"));
        let names: BTreeSet<_> = below.filter_map(|(key, _)| key[directory.len() + 1..].split('.').next()).collect();
        Listing {
            entries: names
                .into_iter()
                .map(|name| ListEntry { name: name.into(), kind: EntryKind::Directory })
                .collect(),
        }
    }

    /// Finishes the transaction that a slow disk is working on, if there is one.
    fn sync(&mut self) {
        if let Some(request) = self.unsynced.take() {
            let reply = self.apply(request.body().unwrap()).map(Payload::of);
            self.give(Input::Message(request.answer(reply).unwrap()));
        }
    }

    fn send_as<R: Rpc>(&mut self, client: u64, request: R) -> Matchtag {
        self.last_tag = self.last_tag.next();
        let mut message = Message::request_as::<R>(request.encode().into(), Target::Any, self.last_tag);
        message.cred = self.cred;
        message.route.push(Hop::Client(Rank::LEADER, client));
        self.give(Input::Message(message));
        self.last_tag
    }

    /// The responses to a request that have come and have not been taken.
    fn answers(&mut self, tag: Matchtag) -> Vec<Result<Json, Error>> {
        let (theirs, others): (VecDeque<_>, _) = self.responses.drain(..).partition(|response| response.tag() == tag);
        self.responses = others;
        theirs.into_iter().map(Message::into_result).collect()
    }

    /// Sends a request that is answered at once.
    #[track_caller]
    fn call<R: Rpc>(&mut self, request: R) -> Result<Json, Error> {
        let tag = self.send_as(CLIENT, request);
        self.answers(tag).pop().expect("an answer")
    }

    /// Submits jobs, and returns why each that was refused was.
    #[track_caller]
    fn submit(&mut self, jobs: impl IntoIterator<Item = NewJob>) -> Vec<String> {
        let submitted: Submitted =
            from_value(self.call(SubmitJobs { jobs: Vec::from_iter(jobs), ..Default::default() }).unwrap()).unwrap();
        submitted.refused.into_iter().map(|refusal| refusal.into_error().text).collect()
    }

    /// Takes what has been sent to other services, each as its topic and the job that it names.
    fn take_sent(&mut self) -> Vec<String> {
        let brief = |message: Message| format!("{} {}", message.topic, message.body::<Json>().unwrap()["id"]);
        self.sent.drain(..).map(brief).collect()
    }

    fn keyed<R: Rpc>(&mut self, reply: Result<Json, Error>) {
        let reply = reply.map(|reply| reply.encode().into());
        let flags = ferroflux_wire::Flags::NONE;
        self.give(Input::Message(Message::response(Default::default(), R::TOPIC.into(), Matchtag::NONE, flags, reply)));
    }

    fn answer_alloc(&mut self, answer: Json) {
        self.keyed::<AllocWhole>(Ok(answer));
    }

    fn grant(&mut self, id: u64, ranks: &str) {
        self.answer_alloc(json!({"id": id, "type": 0, "R": resources(ranks)}));
    }

    fn progress(&mut self, id: u64, kind: &str, data: Json) {
        self.keyed::<Start>(Ok(json!({"id": id, "type": kind, "data": data})));
    }

    /// Has a job that was handed to the execution service run to its end.
    fn finish(&mut self, id: u64, status: i32) {
        self.progress(id, "start", json!({}));
        self.progress(id, "finish", json!({"status": status}));
        self.progress(id, "release", json!({"ranks": "all", "final": true}));
    }

    fn complete(&mut self, id: u64) {
        self.grant(id, "0");
        self.finish(id, 0);
    }

    /// The names of a job's committed events.
    fn events(&self, id: u64) -> String {
        let eventlog = self.value(&JobId(id).kvs_key("eventlog")).unwrap_or_default();
        parse_eventlog(&eventlog).map(|event| event.unwrap().event.name().to_owned()).collect::<Vec<_>>().join(" ")
    }

    fn fold(&self, id: u64) -> Fold {
        Fold::replay(&self.value(&JobId(id).kvs_key("eventlog")).unwrap_or_default()).unwrap()
    }

    /// The first letters of the committed states of jobs.
    fn states(&self, ids: impl IntoIterator<Item = u64>) -> String {
        ids.into_iter().map(|id| self.fold(id).state).map(State::abbreviation).collect()
    }
}

fn cancel(id: u64) -> ferroflux_wire::proto::job_manager::Raise {
    from_value(json!({"id": id, "type": "cancel", "severity": 0})).unwrap()
}
