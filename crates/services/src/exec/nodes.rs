// SPDX-License-Identifier: MPL-2.0
//! Which nodes of a resumable instance can be reached, and how long their jobs wait for those that can't.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_service::{Config, Context, Setup};
use ferroflux_wire::Errno;
use ferroflux_wire::proto::broker::{RESUMABLE, StateWait};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::shell::{Action, Incarnation, StepId};

use super::durable::{self, Durable};
use super::job::ExecStage;
use super::resume::Absence;
use super::{Exec, ExecSettings, lease};

/// The default of `exec.node-timeout` where a broker can come back.
const NODE_TIMEOUT: Duration = Duration::from_secs(300);
/// The default where no broker can come back. It is not zero, since the brokers of an instance that is being killed
/// don't all go at the same moment.
const SHORT_NODE_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time that a shell host gets to start.
const HOST_START_TIMEOUT: Duration = Duration::from_secs(20);
/// The most that an instance which is ending waits for a node.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that an ending instance waits for a lease to run out, so that the job can run again at the next start.
const SHUTDOWN_LEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a node may be away before its jobs fail.
#[derive(Clone, Copy)]
pub struct NodeTimeout {
    /// The timeout if none is configured, or `None` if the instance is not resumable.
    default: Option<Duration>,
}

impl NodeTimeout {
    pub fn new(setup: &Setup) -> NodeTimeout {
        let may_return = setup
            .attributes
            .get("broker.boot-method")
            .is_some_and(|method| method == "config");
        let default = if may_return { NODE_TIMEOUT } else { SHORT_NODE_TIMEOUT };
        NodeTimeout {
            default: setup.attributes.contains_key(RESUMABLE).then_some(default),
        }
    }

    pub fn configured(self, config: &Config) -> Duration {
        self.under(&ExecSettings::read(config).unwrap_or_default())
    }

    fn under(self, settings: &ExecSettings) -> Duration {
        self.default.map_or(Duration::ZERO, |default| {
            settings.node_timeout.map_or(default, |timeout| timeout.0)
        })
    }
}

pub(super) struct NodeStates {
    /// Whether jobs outlive brokers. If not, the rest is not used.
    pub is_resumable: bool,
    node_timeout: NodeTimeout,
    size: u32,
    present: Idset,
    hosts: BTreeMap<Rank, Incarnation>,
    /// The ranks that have arrived in this batch of notices, and the attempts that their hosts know of.
    arrivals: Idset,
    known_attempts: BTreeMap<AttemptId, Idset>,
    /// When the instance reached its quorum.
    running_since: Option<Timestamp>,
    pub ending_since: Option<Timestamp>,
    /// Whether the instance ends with its jobs left running.
    pub keeps_jobs: bool,
}

impl NodeStates {
    pub fn new(setup: &Setup) -> NodeStates {
        NodeStates {
            is_resumable: setup.attributes.contains_key(RESUMABLE),
            node_timeout: NodeTimeout::new(setup),
            size: setup.tree.size(),
            present: Idset::new(),
            hosts: BTreeMap::new(),
            arrivals: Idset::new(),
            known_attempts: BTreeMap::new(),
            running_since: None,
            ending_since: None,
            keeps_jobs: false,
        }
    }

    pub fn present(&self) -> &Idset {
        &self.present
    }

    /// Those of `ranks` that have a broker, but can't be reached.
    pub fn absent(&self, ranks: &Idset) -> Idset {
        let mut absent = if self.is_resumable {
            ranks.difference(&self.present)
        } else {
            Idset::new()
        };
        absent.remove_range(self.size..=u32::MAX);
        absent
    }

    pub fn host(&self, rank: Rank) -> Option<Incarnation> {
        self.hosts.get(&rank).copied()
    }

    /// The hosts that can be reached.
    pub fn hosts(&self) -> Vec<(Rank, Incarnation)> {
        self.hosts.iter().map(|(rank, host)| (*rank, *host)).collect()
    }

    pub fn add(&mut self, rank: Rank, incarnation: Incarnation) {
        self.present.insert(rank.0);
        self.hosts.insert(rank, incarnation);
    }

    /// Records a host that has announced itself. [`Exec::resume_arrived_hosts`] must follow before any other notice is
    /// handled.
    pub fn arrive(&mut self, rank: Rank, incarnation: Incarnation, attempts: Vec<AttemptId>) {
        self.add(rank, incarnation);
        self.arrivals.insert(rank.0);
        for attempt in attempts {
            self.known_attempts.entry(attempt).or_default().insert(rank.0);
        }
    }

    /// How long a node may be away.
    pub fn timeout(&self, settings: &ExecSettings) -> Duration {
        self.node_timeout.under(settings)
    }

    /// When a job whose tasks have `lease` gives up the ranks of an absence. It is `None` while there is no limit.
    pub fn deadline(&self, absence: &Absence, lease: Option<Duration>, settings: &ExecSettings) -> Option<Timestamp> {
        let (since, timeout) = (absence.since, self.timeout(settings));
        let mut deadline = match self.running_since {
            _ if !absence.is_starting => since + timeout,
            Some(running) => since.max(running) + timeout.max(HOST_START_TIMEOUT),
            None => Timestamp::MAX,
        };
        // The job can't run again before its lease ends, so giving up the node earlier would gain nothing.
        let lease_end = lease.map_or(Timestamp::ZERO, |lease| lease::surely_paused(lease, since));
        deadline = deadline.max(lease_end);
        if let Some(ending) = self.ending_since {
            let mut last = since.max(ending) + SHUTDOWN_TIMEOUT;
            if lease_end <= since.max(ending) + SHUTDOWN_LEASE_TIMEOUT {
                last = last.max(lease_end);
            }
            deadline = deadline.min(last);
        }
        (!self.keeps_jobs && deadline != Timestamp::MAX).then_some(deadline)
    }
}

impl Exec {
    /// Waits for the instance's quorum. The timeout of nodes that have not joined yet runs from then.
    pub(super) fn await_quorum(&mut self, cx: &mut Context<Self>) {
        if self.nodes.is_resumable {
            cx.call(StateWait, |exec, _, cx| {
                exec.nodes.running_since = Some(cx.now());
                exec.review_deadlines(cx);
            });
        }
    }

    pub(super) fn review_deadlines(&mut self, cx: &mut Context<Self>) {
        if self.nodes.is_resumable {
            for id in self.job_ids(|_| true) {
                self.with_job(id, cx, |_, _| {});
            }
        }
    }

    pub(super) fn on_ranks_gone(&mut self, ranks: &Idset, is_starting: bool, cx: &mut Context<Self>) {
        let gone = ranks.intersection(&self.nodes.present);
        if gone.is_empty() {
            return;
        }
        self.nodes.present.remove_all(&gone);
        for rank in gone.ranks() {
            self.nodes.hosts.remove(&rank);
        }
        for id in self.job_ids(|job| job.has_been_on(&gone)) {
            self.with_job(id, cx, |job, ctx| job.on_ranks_gone(&gone, is_starting, ctx));
        }
    }

    /// Resumes the jobs on the hosts that have announced themselves.
    pub(super) fn resume_arrived_hosts(&mut self, cx: &mut Context<Self>) {
        let arrivals = mem::take(&mut self.nodes.arrivals);
        if arrivals.is_empty() {
            return;
        }
        for rank in arrivals.ranks() {
            if let Some(host) = self.nodes.host(rank) {
                self.outbox
                    .send(StepId::NODE, Idset::single(rank.0), Action::Welcome(host));
            }
        }
        for id in self.job_ids(|job| job.has_been_on(&arrivals)) {
            self.with_job(id, cx, |job, ctx| job.on_ranks_back(&arrivals, ctx));
        }
        self.forget_ended_attempts(cx);
    }

    /// Tells the hosts that have arrived to kill and forget the attempts that ended while they were away.
    fn forget_ended_attempts(&mut self, cx: &mut Context<Self>) {
        let mut unknown = mem::take(&mut self.nodes.known_attempts);
        unknown.retain(|id, _| !self.is_following(*id));
        if unknown.is_empty() {
            return;
        }
        // The job manager may be about to reattach such an attempt. It has ended only if it has no key `exec`, or if
        // that key belongs to a later attempt of the job.
        let keys = unknown.keys().map(|id| durable::key(id.job)).collect();
        cx.call(ReadMany { keys }, move |exec, found, _| {
            for ((id, ranks), saved) in unknown
                .into_iter()
                .zip(found.into_iter().flat_map(|found| found.values))
            {
                let has_ended = match saved {
                    Ok(text) => Durable::parse(&text).is_ok_and(|durable| durable.attempt > id.number),
                    Err(error) => error.errno == Errno::ENOENT,
                };
                if has_ended && !exec.is_following(id) {
                    exec.outbox.send(StepId::main(id), ranks, Action::Forget);
                }
            }
        });
    }

    /// Whether this service still has the attempt, and so will tell its hosts to forget it when it ends.
    fn is_following(&self, id: AttemptId) -> bool {
        let is_open = |stage: &ExecStage| !matches!(stage, ExecStage::Released);
        self.jobs
            .get(&id.job)
            .is_some_and(|job| job.id == id && is_open(&job.stage))
    }
}
