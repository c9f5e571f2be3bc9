// SPDX-License-Identifier: MPL-2.0
//! The job manager alone. The test plays an outside scheduler and an execution service, so that it can choose the order
//! of their messages, fail the disk, and crash at any point. Every payload passes through JSON.

mod array_upkeep;
mod arrays;
mod attempts;
mod crossings;
mod durability;
mod faults;
mod protocols;
mod requests;
mod time_left;

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::{Flags, JobRecord, Urgency, parse_eventlog};
use ferroflux_jobspec::{Demand, Jobspec, Summary};
use ferroflux_service::testkit::{self, OWNER};
use ferroflux_wire::proto::exec::Start;
use ferroflux_wire::proto::job_manager::{
    ExecHello, GetHolds, NewJob, Raise, SchedHello, SchedReady, Started, SubmitJobs, Submitted,
};
use ferroflux_wire::proto::kvs::Apply;
use ferroflux_wire::proto::sched::AllocWhole;
use ferroflux_wire::{Errno, Event as _, Kind, Matchtag, Message, Rpc};
use serde_json::{from_value, json};

use super::*;

const CLIENT: u64 = 1;
const SCHEDULER: u64 = 2;
const EXECUTOR: u64 = 3;

struct Rig {
    kit: testkit::Rig<JobManager>,
    setup: Setup,
}

impl Deref for Rig {
    type Target = testkit::Rig<JobManager>;

    fn deref(&self) -> &Self::Target {
        &self.kit
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.kit
    }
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
        invocation: Default::default(),
        array: None,
        placement: Default::default(),
        is_confined: false,
    }
}

fn plain(id: u64) -> NewJob {
    job(id, json!({"duration": 0}))
}

fn dependent(id: u64, dependencies: &[&str]) -> NewJob {
    let parsed: Vec<ferroflux_jobspec::Dependency> = dependencies.iter().map(|text| text.parse().unwrap()).collect();
    job(
        id,
        json!({"duration": 0, "job": {"name": "step"}, "dependencies": parsed}),
    )
}

fn resources(ranks: &str) -> Json {
    json!({"version": 1, "execution": {"R_lite": [{"rank": ranks, "children": {"core": "0"}}]}})
}

fn setup(config: &str) -> Setup {
    Setup {
        statedir: Some("/nonexistent".into()),
        ..testkit::setup("node[0-3]", config)
    }
}

impl Rig {
    /// A job manager with no scheduler and no execution service.
    fn with_setup(setup: Setup) -> Rig {
        let mut kit = testkit::Rig::started(JobManager::new(&setup).unwrap());
        kit.encodes_payloads = true;
        kit.ignore(Started::TOPIC);
        Rig { kit, setup }
    }

    fn bare(config: &str) -> Rig {
        Rig::with_setup(setup(config))
    }

    fn new(config: &str) -> Rig {
        let mut rig = Rig::bare(config);
        rig.connect(json!({"mode": "unlimited"}));
        rig
    }

    /// For a test that is not about the messages to the scheduler and to the execution service.
    fn ignoring_protocols(mut self) -> Rig {
        for topic in [
            "sched.alloc",
            "sched.cancel",
            "sched.free",
            "runner.start",
            "job-exception",
        ] {
            self.ignore(topic);
        }
        self
    }

    /// Starts a new job manager on the transactions that were committed.
    fn crash(&mut self) {
        self.kvs.is_full = false;
        self.stop_intercepting(Apply::TOPIC);
        self.kit.restart(JobManager::new(&self.setup).unwrap());
    }

    /// Has a scheduler and an execution service say hello, and returns the allocations that the scheduler was told of.
    fn connect(&mut self, ready: Json) -> Vec<Json> {
        let hello = self.send_as(SCHEDULER, SchedHello { partial_ok: true });
        let held = self.answers(hello).into_iter().flatten().collect();
        let ready = self.send_as(SCHEDULER, from_value::<SchedReady>(ready).unwrap());
        self.answers(ready).remove(0).unwrap();
        let request = ExecHello {
            service: "runner".into(),
        };
        let hello = self.send_as(EXECUTOR, request);
        self.answers(hello).remove(0).unwrap();
        held
    }

    fn crash_and_connect(&mut self) -> Vec<Json> {
        self.crash();
        self.connect(json!({"mode": "unlimited"}))
    }

    fn pass(&mut self, seconds: u64) {
        self.advance(Duration::from_secs(seconds));
    }

    /// Has each transaction wait for [`Rig::sync`].
    fn slow_disk(&mut self) {
        self.intercept(Apply::TOPIC);
    }

    /// Finishes the transaction that a slow disk is working on, if there is one.
    fn sync(&mut self) {
        if self.has_request::<Apply>() {
            self.serve_from_kvs::<Apply>();
        }
    }

    /// Undoes [`Rig::slow_disk`].
    fn fast_disk(&mut self) {
        self.stop_intercepting(Apply::TOPIC);
        self.sync();
    }

    fn send_as<R: Rpc>(&mut self, client: u64, request: R) -> Matchtag {
        self.client = client;
        self.send(request)
    }

    /// The responses to a request that have come and have not been taken.
    fn answers(&mut self, tag: Matchtag) -> Vec<Result<Json, Error>> {
        self.responses(tag)
    }

    /// Sends a request that is answered at once.
    #[track_caller]
    fn call<R: Rpc>(&mut self, request: R) -> Result<Json, Error> {
        let tag = self.send_as(CLIENT, request);
        self.response(tag)
    }

    /// Submits jobs, and returns why each that was refused was.
    #[track_caller]
    fn submit(&mut self, jobs: impl IntoIterator<Item = NewJob>) -> Vec<String> {
        let submitted: Submitted = from_value(
            self.call(SubmitJobs {
                jobs: Vec::from_iter(jobs),
                ..Default::default()
            })
            .unwrap(),
        )
        .unwrap();
        submitted
            .refused
            .into_iter()
            .map(|refusal| refusal.into_error().text)
            .collect()
    }

    /// Takes the oldest message to another service than the KVS.
    fn next_sent(&mut self) -> Option<Message> {
        self.take(|message| !matches!(message.kind, Kind::Response { .. }) && message.topic != Apply::TOPIC)
    }

    /// Takes the messages to other services, each as its topic and the job that it names.
    fn take_sent(&mut self) -> Vec<String> {
        let brief = |message: Message| format!("{} {}", message.topic, message.body::<Json>().unwrap()["id"]);
        std::iter::from_fn(|| self.next_sent()).map(brief).collect()
    }

    fn answer_alloc(&mut self, answer: Json) {
        self.respond_keyed::<AllocWhole>(Ok(answer));
    }

    fn grant(&mut self, id: u64, ranks: &str) {
        self.answer_alloc(json!({"id": id, "type": 0, "R": resources(ranks)}));
    }

    fn progress(&mut self, id: u64, kind: &str, data: Json) {
        self.respond_keyed::<Start>(Ok(json!({"id": id, "type": kind, "data": data})));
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
        let eventlog = self.kvs.get(JobId(id).kvs_key("eventlog")).unwrap_or_default();
        parse_eventlog(&eventlog)
            .map(|event| event.unwrap().event.name().to_owned())
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// A job as its committed events describe it.
    fn record(&self, id: u64) -> JobRecord {
        JobRecord::replay(&self.kvs.get(JobId(id).kvs_key("eventlog")).unwrap_or_default()).unwrap()
    }

    /// The first letters of the committed states of jobs.
    fn states(&self, ids: impl IntoIterator<Item = u64>) -> String {
        ids.into_iter()
            .map(|id| self.record(id).state().abbreviation())
            .collect()
    }

    /// Why a job waits in the job manager, or an empty string.
    fn hold(&mut self, id: u64) -> String {
        let holds = self.kit.call(GetHolds { ids: vec![JobId(id)] }).unwrap();
        holds.jobs.first().map(|(_, hold)| hold.to_string()).unwrap_or_default()
    }
}

fn cancel(id: u64) -> Raise {
    from_value(json!({"id": id, "type": "cancel", "severity": 0})).unwrap()
}
