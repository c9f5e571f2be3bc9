// SPDX-License-Identifier: MPL-2.0
//! Machines to test on, and a scheduler with a clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::{Demand, shape};
use ferroflux_resource::graph::{GraphBuilder, PartId, Pool, Relation, ShapePart, VertexId};
use ferroflux_resource::{Graph, ResourceSet, Shape};
use ferroflux_sched::{Account, Decision, QueuePolicy, SchedJob, SchedSettings, Scheduler};
use proptest::test_runner::{Config, RngSeed};

/// The time at which each test starts.
pub const EPOCH: Timestamp = Timestamp::from_secs(1_000_000);

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(27),
        failure_persistence: None,
        ..Config::default()
    }
}

/// A cluster of racks of nodes of sockets. What is zero is left out. Nodes are named `n0`, `n1` and so on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blueprint {
    pub clusters: u32,
    pub racks: u32,
    pub nodes: u32,
    pub sockets: u32,
    /// In each socket.
    pub cores: u32,
    pub gpus: u32,
    pub gigabytes: u64,
    /// Whether the odd nodes have an `ib10g`.
    pub cards: bool,
    /// Whether the nodes of each rack hang from a switch, in the subsystem `network`.
    pub switches: bool,
    /// The watts of each rack's `pdu`, and of the `panel` that feeds them all, in the subsystem `power`.
    pub watts: (u64, u64),
    /// The gigabytes of `ssd` in each rack.
    pub storage: u64,
    pub licences: u32,
}

fn pool(kind: &str, id: u32) -> Pool {
    Pool::new(kind, Some(id.into()))
}

fn sized(kind: &str, id: u32, size: u64, unit: &str) -> Pool {
    Pool {
        size,
        unit: Some(unit.into()),
        ..pool(kind, id)
    }
}

impl Blueprint {
    /// One rack of nodes that have one socket each.
    pub fn flat(nodes: u32, cores: u32) -> Blueprint {
        Blueprint {
            clusters: 1,
            racks: 1,
            nodes,
            sockets: 1,
            cores,
            ..Blueprint::default()
        }
    }

    fn shape(&self, has_card: bool) -> Shape {
        let mut parts = Vec::new();
        for socket in 0..self.sockets {
            let parent = Some(PartId(parts.len() as u32));
            parts.push(ShapePart::new(pool("socket", socket), None));
            for (kind, count) in [("core", self.cores), ("gpu", self.gpus)] {
                parts.extend((0..count).map(|index| ShapePart::new(pool(kind, socket * count + index), parent)));
            }
            parts.extend(
                (self.gigabytes > 0).then(|| ShapePart::new(sized("memory", socket, self.gigabytes, "GB"), parent)),
            );
        }
        parts.extend(has_card.then(|| ShapePart::new(pool("ib10g", 0), None)));
        Shape::new(parts)
    }

    pub fn graph(&self) -> Graph {
        let mut graph = GraphBuilder::default();
        let shapes = [graph.shape(self.shape(false)), graph.shape(self.shape(self.cards))];
        let (network, power) = (
            Arc::new(Relation::new("network", "links")),
            Arc::new(Relation::new("power", "feeds")),
        );
        let feeder = |graph: &mut GraphBuilder, kind, id, watts| {
            let (feeder, pool) = (
                graph.vertex(pool(kind, id), None),
                graph.vertex(sized("power", id, watts, "W"), None),
            );
            graph.connect(feeder, pool, &power);
            feeder
        };
        let panel = (self.watts.1 > 0).then(|| feeder(&mut graph, "panel", 1000, self.watts.1));
        let clusters: Vec<VertexId> = (0..self.clusters)
            .map(|id| graph.vertex(pool("cluster", id), None))
            .collect();
        for id in 0..self.licences {
            graph.vertex(pool("licence", id), Some(clusters[0]));
        }
        for id in 0..self.clusters * self.racks {
            let rack = graph.vertex(pool("rack", id), Some(clusters[(id / self.racks) as usize]));
            if self.storage > 0 {
                graph.vertex(sized("ssd", id, self.storage, "GB"), Some(rack));
            }
            let switch = self.switches.then(|| graph.vertex(pool("switch", id), None));
            let pdu = (self.watts.0 > 0).then(|| feeder(&mut graph, "pdu", id, self.watts.0));
            if let (Some(panel), Some(pdu)) = (panel, pdu) {
                graph.connect(panel, pdu, &power);
            }
            for rank in id * self.nodes..(id + 1) * self.nodes {
                let host = Pool {
                    basename: Some("n".into()),
                    ..pool("node", rank)
                };
                let node = graph.node(host, Some(rack), Rank(rank), shapes[rank as usize % 2]);
                if let Some(switch) = switch {
                    graph.connect(switch, node, &network);
                }
                if let Some(pdu) = pdu {
                    graph.connect(pdu, node, &power);
                }
            }
        }
        graph.finish().unwrap()
    }

    /// Nodes that differ, each given as its cores, GPUs and gigabytes of memory.
    pub fn mixed(nodes: &[(u32, u32, u64)], settings: SchedSettings) -> Site {
        let mut graph = GraphBuilder::default();
        let cluster = graph.vertex(pool("cluster", 0), None);
        for (rank, &(cores, gpus, gigabytes)) in (0..).zip(nodes) {
            let shape = graph.shape(
                Blueprint {
                    gpus,
                    gigabytes,
                    ..Blueprint::flat(1, cores)
                }
                .shape(false),
            );
            graph.node(
                Pool {
                    basename: Some("n".into()),
                    ..pool("node", rank)
                },
                Some(cluster),
                Rank(rank),
                shape,
            );
        }
        Site::new(Arc::new(graph.finish().unwrap()), settings)
    }

    pub fn site(&self) -> Site {
        self.site_with(SchedSettings::default())
    }

    pub fn site_under(&self, queue_policy: QueuePolicy) -> Site {
        self.site_with(SchedSettings {
            queue_policy,
            ..SchedSettings::default()
        })
    }

    pub fn site_with(&self, settings: SchedSettings) -> Site {
        Site::new(Arc::new(self.graph()), settings)
    }
}

/// A demand in the form of RFC 46, with a time limit in seconds unless that is 0.
pub fn demand(resources: &str, seconds: u64) -> Demand {
    let duration = (seconds > 0).then(|| Duration::from_secs(seconds));
    Demand {
        duration,
        ..Demand::new(shape::parse(resources).unwrap())
    }
}

/// The first attempt of the job with this number.
pub fn attempt(job: u64) -> AttemptId {
    AttemptId::first(JobId(job))
}

/// A job of user 0 with the default priority.
pub fn job(id: AttemptId, demand: Demand) -> SchedJob {
    let (account, demand) = (Account::of(UserId(0)), Arc::new(demand));
    SchedJob {
        id,
        account,
        priority: 16,
        t_submit: EPOCH,
        demand,
        estimate: None,
        avoid: Idset::new(),
        last_resort: Idset::new(),
    }
}

pub fn ids(text: &str) -> Idset {
    text.parse().unwrap()
}

/// How much of a type the subgraph of an R holds, in the units of its vertices.
pub fn held(resources: &ResourceSet, kind: &str) -> u64 {
    let graph = resources.graph().expect("R has a graph");
    graph
        .places()
        .map(|place| graph.pool(place))
        .filter(|pool| pool.is(kind) && pool.exclusive)
        .map(|pool| pool.size)
        .sum()
}

/// A scheduler whose nodes are all up. It makes a pass after each change.
pub struct Site {
    pub scheduler: Scheduler,
    pub graph: Arc<Graph>,
    pub now: Timestamp,
    /// The R of each job that runs.
    pub running: BTreeMap<AttemptId, ResourceSet>,
    /// The jobs that were denied while they waited, with the causes.
    pub denied: Vec<(AttemptId, String)>,
    settings: SchedSettings,
    submitted: u64,
}

impl Site {
    pub fn new(graph: Arc<Graph>, settings: SchedSettings) -> Site {
        let inventory = graph.execution();
        let mut scheduler = Scheduler::new(&inventory, graph.clone(), settings.clone());
        scheduler.set_up(inventory.ranks(), true);
        Site {
            scheduler,
            graph,
            now: EPOCH,
            running: BTreeMap::new(),
            denied: Vec::new(),
            settings,
            submitted: 0,
        }
    }

    pub fn pass(&mut self) {
        self.scheduler.schedule(self.now, |decision| match decision {
            Decision::Start(start) => assert!(self.running.insert(start.id, start.resources()).is_none()),
            Decision::Deny(id, refusal) => self.denied.push((id, refusal.to_string())),
        });
    }

    pub fn try_submit(&mut self, demand: Demand) -> Result<AttemptId, String> {
        self.try_submit_with(demand, |_| {})
    }

    /// Submits a job after `change` has been applied to it.
    pub fn try_submit_with(&mut self, demand: Demand, change: impl FnOnce(&mut SchedJob)) -> Result<AttemptId, String> {
        self.submitted += 1;
        let mut job = SchedJob {
            t_submit: self.now,
            ..job(attempt(self.submitted), demand)
        };
        change(&mut job);
        let id = job.id;
        self.scheduler.submit(job).map_err(|refusal| refusal.to_string())?;
        self.pass();
        Ok(id)
    }

    #[track_caller]
    pub fn submit(&mut self, resources: &str, seconds: u64) -> AttemptId {
        self.try_submit(demand(resources, seconds)).unwrap()
    }

    /// Submits a job that must start at once, and gives its R.
    #[track_caller]
    pub fn place(&mut self, resources: &str) -> ResourceSet {
        let id = self.submit(resources, 0);
        self.running
            .get(&id)
            .unwrap_or_else(|| panic!("{resources} waits: {}", self.reason(id)))
            .clone()
    }

    /// Whether a job would start at once. Nothing is left of it.
    #[track_caller]
    pub fn fits(&mut self, resources: &str) -> bool {
        let id = self.submit(resources, 0);
        let started = self.runs(id);
        self.end(id);
        started
    }

    #[track_caller]
    pub fn refusal(&mut self, resources: &str) -> String {
        self.try_submit(demand(resources, 0)).unwrap_err()
    }

    pub fn runs(&self, id: AttemptId) -> bool {
        self.running.contains_key(&id)
    }

    /// Ends a job, whether it waits or runs.
    pub fn end(&mut self, id: AttemptId) {
        self.scheduler.cancel(id);
        self.scheduler.free(id);
        self.running.remove(&id);
        self.pass();
    }

    pub fn reason(&self, id: AttemptId) -> String {
        self.scheduler.reasons(&[id.job], self.now)[0].text.to_string()
    }

    /// The start of a job's reservation, in seconds since [`EPOCH`].
    pub fn estimate(&self, id: AttemptId) -> Option<u64> {
        self.scheduler.reasons(&[id.job], self.now)[0]
            .estimate
            .map(|time| time.since(EPOCH).as_secs())
    }

    /// Replaces the scheduler with one that learns the running jobs from their R, as it is stored.
    pub fn reload(&mut self) {
        self.scheduler = Site::new(self.graph.clone(), self.settings.clone()).scheduler;
        for (&id, resources) in &self.running {
            let stored = serde_json::from_str(&serde_json::to_string(resources).unwrap()).unwrap();
            self.scheduler.restore(id, &stored, &Idset::new()).unwrap();
        }
    }
}
