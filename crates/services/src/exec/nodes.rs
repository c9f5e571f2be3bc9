// SPDX-License-Identifier: MPL-2.0
//! Which nodes of a resumable instance can be reached, and how long their jobs wait for those that can't.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_service::{Config, Context, Setup};
use ferroflux_wire::Errno;
use ferroflux_wire::proto::broker::{RESUMABLE, StateWait};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::shell::{Action, Incarnation, Order, StepId};

use super::job::Stage;
use super::{Exec, Settings, saved};

/// The default of `exec.node-timeout` where a broker can come back.
const NODE_TIMEOUT: Duration = Duration::from_secs(300);
/// The default elsewhere. The brokers of an instance that is being killed don't all go at the same moment.
const MOMENT: Duration = Duration::from_secs(1);
/// The least time that a shell host gets to start.
const HOST_START: Duration = Duration::from_secs(20);
/// The most that an instance which is ending waits for a node.
const LAST_CALL: Duration = Duration::from_secs(5);

/// How long a node may be away before what ran there has failed.
#[derive(Clone, Copy)]
pub struct Patience {
    /// `None` if nothing outlives a broker.
    default: Option<Duration>,
}

impl Patience {
    pub fn new(setup: &Setup) -> Patience {
        let may_return = setup.attributes.get("broker.boot-method").is_some_and(|method| method == "config");
        let default = if may_return { NODE_TIMEOUT } else { MOMENT };
        Patience { default: setup.attributes.contains_key(RESUMABLE).then_some(default) }
    }

    pub fn configured(self, config: &Config) -> Duration {
        self.under(&Settings::read(config).unwrap_or_default())
    }

    fn under(self, settings: &Settings) -> Duration {
        self.default.map_or(Duration::ZERO, |default| settings.node_timeout.map_or(default, |timeout| timeout.0))
    }
}

pub(super) struct Nodes {
    /// Whether jobs outlive brokers. If not, the rest is not used.
    pub is_resumable: bool,
    patience: Patience,
    size: u32,
    present: Idset,
    hosts: BTreeMap<Rank, Incarnation>,
    /// The ranks that have come in this batch of notices, and the jobs that they know of.
    arrivals: Idset,
    claims: BTreeMap<JobId, Idset>,
    /// When the instance reached its quorum.
    running_since: Option<Timestamp>,
    pub ending_since: Option<Timestamp>,
    /// Whether the instance ends with its jobs left running.
    pub keeps_jobs: bool,
}

impl Nodes {
    pub fn new(setup: &Setup) -> Nodes {
        Nodes {
            is_resumable: setup.attributes.contains_key(RESUMABLE),
            patience: Patience::new(setup),
            size: setup.tree.size(),
            present: Idset::new(),
            hosts: BTreeMap::new(),
            arrivals: Idset::new(),
            claims: BTreeMap::new(),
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
        let mut absent = if self.is_resumable { ranks.difference(&self.present) } else { Idset::new() };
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

    /// Notes a host that has said it is here. [`Exec::welcome`] must follow before any other notice is taken.
    pub fn arrive(&mut self, rank: Rank, incarnation: Incarnation, jobs: Vec<JobId>) {
        self.add(rank, incarnation);
        self.arrivals.insert(rank.0);
        jobs.into_iter().for_each(|job| _ = self.claims.entry(job).or_default().insert(rank.0));
    }

    /// How long a node may be away.
    pub fn timeout(&self, settings: &Settings) -> Duration {
        self.patience.under(settings)
    }

    /// When ranks that have been missed `since` then are given up. Those that are `starting` have not been seen to fail.
    pub fn deadline(&self, since: Timestamp, is_starting: bool, settings: &Settings) -> Option<Timestamp> {
        let timeout = self.timeout(settings);
        let usual = match is_starting {
            true => self.running_since.map(|running| since.max(running) + timeout.max(HOST_START)),
            false => Some(since + timeout),
        };
        let last = self.ending_since.map(|ending| since.max(ending) + LAST_CALL);
        usual.into_iter().chain(last).min().filter(|time| !self.keeps_jobs && *time != Timestamp::MAX)
    }
}

impl Exec {
    /// Starts the clock for the nodes that are still to join, once the instance runs.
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
            self.job_ids(|_| true).into_iter().for_each(|id| _ = self.with_job(id, cx, |_, _| {}));
        }
    }

    pub(super) fn miss(&mut self, ranks: &Idset, is_starting: bool, cx: &mut Context<Self>) {
        let gone = ranks.intersection(&self.nodes.present);
        self.nodes.present.remove_all(&gone);
        gone.ranks().for_each(|rank| _ = self.nodes.hosts.remove(&rank));
        if !gone.is_empty() {
            for id in self.job_ids(|job| job.has_been_on(&gone)) {
                self.with_job(id, cx, |job, turn| job.miss(&gone, is_starting, turn));
            }
        }
    }

    /// Goes on with the jobs of the hosts that have arrived.
    pub(super) fn welcome(&mut self, cx: &mut Context<Self>) {
        let arrivals = mem::take(&mut self.nodes.arrivals);
        if arrivals.is_empty() {
            return;
        }
        for (rank, host) in arrivals.ranks().filter_map(|rank| Some((rank, self.nodes.host(rank)?))) {
            let (ranks, action) = (Idset::single(rank.0), Action::Welcome(host));
            self.orders.push(Order { step: StepId::NODE, ranks, query: None, action });
        }
        for id in self.job_ids(|job| job.has_been_on(&arrivals)) {
            self.with_job(id, cx, |job, turn| job.welcome(&arrivals, turn));
        }
        let mut claims = mem::take(&mut self.nodes.claims);
        claims.retain(|id, _| !self.is_following(*id));
        if claims.is_empty() {
            return;
        }
        // Such a job has ended, unless it is one that the job manager is about to reattach.
        let keys = claims.keys().map(|id| saved::key(*id)).collect();
        cx.call(ReadMany { keys }, move |exec, found, _| {
            for ((id, ranks), saved) in claims.into_iter().zip(found.into_iter().flat_map(|found| found.values)) {
                if saved.is_err_and(|error| error.errno == Errno::ENOENT) && !exec.is_following(id) {
                    exec.orders.push(Order {
                        step: StepId::main(ferroflux_job::AttemptId::first(id)),
                        ranks,
                        query: None,
                        action: Action::Forget,
                    });
                }
            }
        });
    }

    /// Whether a job will itself tell its hosts when to forget it.
    fn is_following(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| !matches!(job.stage, Stage::Released))
    }
}
