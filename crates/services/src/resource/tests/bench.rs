// SPDX-License-Identifier: MPL-2.0
//! The service in the test kit, with the test playing the brokers and the enclosing instance.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_resource::Topology;
use ferroflux_resource::topology::Core;
use ferroflux_service::testkit::{self, FakeKvs, Request, Rig};
use ferroflux_service::{Phase, Setup};
use ferroflux_wire::proto::broker::{GroupGet, GroupMembers, StateWait};
use ferroflux_wire::proto::resource::{Acquired, Hardware, HardwareSurvey, Surveyed};
use ferroflux_wire::{Empty, Json, Matchtag};
use serde_json::json;

use crate::resource::ResourceService;

/// The state that outlasts a restart of the service.
#[derive(Clone, Default)]
pub struct Surroundings {
    pub kvs: FakeKvs,
    pub now: Timestamp,
    pub nested: bool,
}

pub(super) struct Bench {
    rig: Rig<ResourceService>,
    /// The streams by which the service follows the groups of brokers.
    groups: Vec<Request<GroupGet>>,
    state_wait: Option<Request<StateWait>>,
}

impl Deref for Bench {
    type Target = Rig<ResourceService>;

    fn deref(&self) -> &Self::Target {
        &self.rig
    }
}

impl DerefMut for Bench {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.rig
    }
}

impl Bench {
    /// A service with one broker on each of `hosts`. None is online yet.
    pub fn start(hosts: &str, config: &str, Surroundings { kvs, now, nested }: Surroundings) -> Self {
        let setup = Setup {
            enclosing_job: nested.then(JobId::default),
            ..testkit::setup(hosts, config)
        };
        let mut rig = Rig::new(ResourceService::new(&setup).unwrap());
        rig.kvs = kvs;
        rig.now = now;
        rig.enter(Phase::Start);
        let mut bench = Self {
            rig,
            groups: Vec::new(),
            state_wait: None,
        };
        if !nested {
            bench.group(GroupGet::ONLINE, "");
        }
        bench
    }

    pub fn surroundings(&self) -> Surroundings {
        Surroundings {
            kvs: self.kvs.clone(),
            now: self.now,
            nested: false,
        }
    }

    /// Tells the service the members of a group of brokers.
    pub fn group(&mut self, name: &str, members: &str) {
        while self.rig.has_request::<GroupGet>() {
            self.groups.push(self.rig.take_request());
        }
        if self.rig.has_request::<StateWait>() {
            self.state_wait = Some(self.rig.take_request());
        }
        let stream = self.groups.iter().find(|stream| stream.body.name == name).unwrap();
        self.rig.respond(
            stream,
            Ok(GroupMembers {
                members: members.parse().unwrap(),
            }),
        );
    }

    /// Tells the service that the instance runs, and waits for no more brokers.
    pub fn reach_quorum(&mut self) {
        self.rig.respond(&self.state_wait.take().unwrap(), Ok(Empty));
    }

    /// Answers the oldest survey: each of `ranks` has this many cores, and a GiB for each.
    pub fn report(&mut self, ranks: &str, cores: u32) {
        let core = |cpu| Core {
            cpus: Idset::single(cpu),
            package: 0,
            domain: 0,
        };
        let topology = Topology::new(
            (0..cores).map(core).collect(),
            Vec::new(),
            [(0, u64::from(cores) << 30)].into(),
        );
        let kinds = vec![Hardware {
            ranks: ranks.parse().unwrap(),
            topology: Arc::new(topology),
        }];
        self.serve(|_: HardwareSurvey| Ok(Surveyed { kinds }));
    }

    /// The first response to an `Acquire`, which must be the only one that has come.
    pub fn acquired(&mut self, tag: Matchtag) -> Acquired {
        let [first] = self.responses::<Acquired>(tag).try_into().unwrap();
        first.unwrap()
    }

    /// The later responses to an `Acquire`, as they would go on the wire.
    pub fn updates(&mut self, tag: Matchtag) -> Json {
        self.responses::<Acquired>(tag)
            .into_iter()
            .map(|update| json!(update.unwrap()))
            .collect()
    }
}
