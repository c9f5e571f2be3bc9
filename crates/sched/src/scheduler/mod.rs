// SPDX-License-Identifier: MPL-2.0
//! The scheduler: waiting jobs, running jobs and the machine.

mod explain;
mod grow;
mod pass;
mod plan;
mod restrictions;
mod running;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::Demand;
use ferroflux_resource::{Graph, Properties, ResourceSet};

use crate::backlog::Backlog;
use crate::bits::NodeSet;
use crate::free_resources::{FreeResources, ResourceClaim};
use crate::grant::{restore, select, summarize};
use crate::matcher::Matcher;
use crate::site::Site;
use crate::{Account, AccountShare, Infeasible, RestoreError, SchedJob, SchedSettings};
use running::{HoldingTimes, Running};

pub use explain::{TypeSupply, WaitCause, WaitDetail};
pub use grow::GrowError;
pub use pass::{Decision, Start};

/// The resources that have been given back since the last pass.
#[derive(Debug)]
enum Freed {
    Nothing,
    /// Some or all of these nodes.
    Nodes(NodeSet),
    /// Something above the nodes too.
    Anything,
}

/// Decides which jobs run, and where.
///
/// Tell it of any number of changes, in any order, and then call [`Scheduler::schedule`].
#[derive(Debug)]
pub struct Scheduler {
    site: Site,
    settings: SchedSettings,
    /// The resources that no job holds, whether their nodes are up or not.
    available: FreeResources,
    backlog: Backlog,
    /// Waiting jobs that can't run as the site is now, with the cause. They were accepted before it changed.
    set_aside: BTreeMap<JobId, (SchedJob, Infeasible)>,
    /// Jobs that have been dropped as impossible, which the next pass reports.
    denials: Vec<(AttemptId, Infeasible)>,
    /// How many more jobs of a user a rank may take, where that is limited.
    restrictions: BTreeMap<(UserId, Rank), u32>,
    running: Running,
    freed: Freed,
    /// Whether anything has happened that could let a job start.
    needs_pass: bool,
}

impl Scheduler {
    /// A scheduler with no jobs, whose nodes are all down. `graph` has the ranks, cores and GPUs of `inventory`.
    pub fn new(inventory: &ResourceSet, graph: Arc<Graph>, settings: SchedSettings) -> Scheduler {
        let site = Site::new(inventory, graph);
        Scheduler {
            available: site.fresh.clone(),
            site,
            settings,
            backlog: Backlog::default(),
            set_aside: BTreeMap::new(),
            denials: Vec::new(),
            restrictions: BTreeMap::new(),
            running: Running::default(),
            freed: Freed::Nothing,
            needs_pass: false,
        }
    }

    /// Changes the settings. Jobs that run keep what they have.
    pub fn configure(&mut self, settings: SchedSettings) {
        let old = std::mem::replace(&mut self.settings, settings);
        self.freed = Freed::Anything;
        self.needs_pass = true;
        // These are part of each request, so all must be worked out again.
        if old.size_limit != self.settings.size_limit
            || old.queue_size_limits != self.settings.queue_size_limits
            || old.node_exclusive != self.settings.node_exclusive
        {
            let empty = self.backlog.without_jobs();
            let backlog = std::mem::replace(&mut self.backlog, empty);
            self.retry_set_aside();
            for job in backlog.all() {
                self.add_or_set_aside(job);
            }
        }
    }

    /// Says which of the ranks that are down are expected back. Reservations count on them.
    pub fn set_away(&mut self, ranks: &Idset) {
        let site = &mut self.site;
        site.away = site
            .machine
            .nodes_at(ranks)
            .difference(&site.machine.out_of_service)
            .difference(&site.up);
        self.backlog.requests.note_up(site);
        self.needs_pass = true;
    }

    /// Says how long resources are expected to stay in use after a job's end.
    pub fn set_cleanup_time(&mut self, time: Duration) {
        self.site.cleanup_time = time;
        self.needs_pass = true;
    }

    /// Lets ranks take new jobs, or stops them.
    pub fn set_up(&mut self, ranks: &Idset, up: bool) {
        let site = &mut self.site;
        let nodes = site
            .machine
            .nodes_at(ranks)
            .intersection(&site.present)
            .difference(&site.machine.out_of_service);
        for span in nodes.spans() {
            site.up.set(span, up);
        }
        site.away = site.away.difference(&site.up);
        self.backlog.requests.note_up(site);
        self.needs_pass = true;
    }

    /// Removes ranks for good. Waiting jobs that can now never run are denied.
    pub fn shrink(&mut self, ranks: &Idset) {
        self.site.present = self.site.present.difference(&self.site.machine.nodes_at(ranks));
        self.site.up = self.site.up.intersection(&self.site.present);
        self.needs_pass = true;
        self.denials.extend(
            self.backlog
                .review(&self.site)
                .into_iter()
                .map(|(job, refusal)| (job.id, refusal)),
        );
    }

    /// Changes the properties of ranks. Waiting jobs that can now never run are denied. But those of a queue
    /// that has nodes of its own wait on, since it may be the queue that has lost nodes.
    pub fn change_properties(&mut self, added: &Properties, removed: &Properties) {
        let inventory = &mut self.site.inventory;
        for (name, ranks) in added {
            // The only error left is a name that is not valid, which no constraint can ask for.
            let _ = inventory.add_property(name, &ranks.intersection(inventory.ranks()));
        }
        for (name, ranks) in removed {
            inventory.remove_property(name, ranks);
        }
        self.needs_pass = true;
        let refused = self.backlog.review(&self.site);
        self.retry_set_aside();
        for (job, refusal) in refused {
            if job
                .demand
                .queue_constraints
                .as_ref()
                .is_some_and(|added| !added.is_any())
            {
                self.set_aside.insert(job.id.job, (job, refusal));
            } else {
                self.denials.push((job.id, refusal));
            }
        }
    }

    fn retry_set_aside(&mut self) {
        for (job, _) in std::mem::take(&mut self.set_aside).into_values() {
            self.add_or_set_aside(job);
        }
    }

    fn add_or_set_aside(&mut self, job: SchedJob) {
        if let Err(refusal) = self.backlog.add(&self.site, &self.settings, &job) {
            self.set_aside.insert(job.id.job, (job, refusal));
        }
    }

    /// Changes when the instance ends. No job is given resources beyond that.
    pub fn set_expiration(&mut self, expiration: Option<Timestamp>) {
        self.site.inventory.expiration = expiration;
        self.needs_pass = true;
    }

    /// Checks that a job might run if every node were up and idle.
    pub fn check(&mut self, demand: &Demand) -> Result<(), Infeasible> {
        self.backlog
            .requests
            .intern(&self.site, &self.settings, demand, &Idset::new())
            .map(drop)
    }

    /// Whether the nodes that are up, other than `ranks`, could run a job once they are idle.
    pub fn can_run_elsewhere(&mut self, demand: &Demand, ranks: &Idset) -> bool {
        let requests = &mut self.backlog.requests;
        let request = requests.intern(&self.site, &self.settings, demand, &Idset::new());
        request.is_ok_and(|id| requests.get(id).request.fits_elsewhere(&self.site, ranks))
    }

    /// Changes the share of an account. The cost does not depend on how many jobs it has.
    pub fn set_share(&mut self, account: Account, share: AccountShare) {
        self.backlog.set_share(account, share);
        self.needs_pass = true;
    }

    /// Adds a job to those that wait.
    pub fn submit(&mut self, job: SchedJob) -> Result<(), Infeasible> {
        if self.knows(job.id) {
            return Err(Infeasible::Duplicate);
        }
        self.needs_pass = true;
        self.backlog.add(&self.site, &self.settings, &job)
    }

    /// Adds a job that was accepted before the site changed. If it can't run as the site is now, it is not refused: it
    /// waits for another change, and holds up no other job.
    pub fn readmit(&mut self, job: SchedJob) -> Result<(), Infeasible> {
        if self.knows(job.id) {
            return Err(Infeasible::Duplicate);
        }
        self.needs_pass = true;
        self.add_or_set_aside(job);
        Ok(())
    }

    /// Whether this attempt holds resources, or any attempt of its job waits. Such an attempt is refused as a
    /// duplicate.
    ///
    /// An earlier attempt that still holds resources, such as nodes in housekeeping, is no obstacle to the next.
    pub fn knows(&self, id: AttemptId) -> bool {
        self.waiting_attempt(id.job).is_some() || self.running.end_of(id).is_some()
    }

    /// The attempt of a job that waits, if one does.
    fn waiting_attempt(&self, job: JobId) -> Option<AttemptId> {
        self.backlog
            .waiting_attempt(job)
            .or_else(|| self.set_aside.get(&job).map(|(job, _)| job.id))
    }

    /// Withdraws an attempt, and tells whether it was waiting.
    pub fn cancel(&mut self, id: AttemptId) -> bool {
        if self.waiting_attempt(id.job) != Some(id) {
            return false;
        }
        self.backlog.remove(id.job);
        self.set_aside.remove(&id.job);
        self.needs_pass = true;
        true
    }

    /// Changes the priority of a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        self.needs_pass = true;
        self.backlog.prioritize(job, priority);
        if let Some((job, _)) = self.set_aside.get_mut(&job) {
            job.priority = priority;
        }
    }

    /// Adds a running job that already holds `resources`, except on the ranks that it has `freed`.
    pub fn restore(&mut self, job: AttemptId, resources: &ResourceSet, freed: &Idset) -> Result<(), RestoreError> {
        if self.running.end_of(job).is_some() {
            return Err(RestoreError::Duplicate);
        }
        let claims = restore(&self.site.machine, &mut self.available, resources, freed)?;
        let start = resources.starttime.unwrap_or_default();
        let limit = resources.expiration.unwrap_or(Timestamp::MAX);
        let times = HoldingTimes {
            start,
            limit,
            expected_end: None,
        };
        self.running.insert(job, claims, times);
        Ok(())
    }

    /// Takes back all resources of a job.
    pub fn free(&mut self, job: AttemptId) {
        if let Some(claims) = self.running.remove(job) {
            self.give_back(&claims);
        }
    }

    /// Takes back a job's resources on some ranks. It keeps those above the nodes until it is [freed](Self::free).
    pub fn free_ranks(&mut self, job: AttemptId, ranks: &Idset) {
        let freed = self.running.remove_nodes(job, &self.site.machine.nodes_at(ranks));
        self.give_back(&freed);
    }

    /// Records that a job has left `ranks` to its epilog or to housekeeping. All ranks that it has left are expected
    /// back at `end`, whatever its time limit.
    pub fn clean_up(&mut self, job: AttemptId, ranks: &Idset, end: Timestamp) {
        self.running.clean_up(job, &self.site.machine.nodes_at(ranks), end);
        self.needs_pass = true;
    }

    /// Forgets every job, whether it waits or runs, and all shares and restrictions.
    pub fn forget_jobs(&mut self) {
        self.available = self.site.fresh.clone();
        self.backlog = Backlog::default();
        self.running = Running::default();
        self.denials.clear();
        self.restrictions.clear();
        self.set_aside.clear();
        self.site.cleanup_time = Duration::ZERO;
    }

    fn give_back(&mut self, claims: &[ResourceClaim]) {
        self.available.give_all(&self.site.machine, claims);
        if let Freed::Nothing = self.freed {
            self.freed = Freed::Nodes(NodeSet::none(self.site.machine.node_count()));
        }
        for claim in claims {
            match (claim.nodes(), &mut self.freed) {
                (Some(span), Freed::Nodes(nodes)) => nodes.set(span, true),
                _ => self.freed = Freed::Anything,
            }
        }
        self.needs_pass = true;
    }

    /// Changes the end of a job's time limit, and tells whether it is running.
    pub fn set_end(&mut self, job: AttemptId, end: Option<Timestamp>) -> bool {
        self.needs_pass = true;
        self.running.set_end(job, end.unwrap_or(Timestamp::MAX))
    }

    fn matcher<'a>(site: &'a Site, settings: &SchedSettings, nodes: &'a NodeSet) -> Matcher<'a> {
        Matcher {
            policy: settings.match_policy,
            node_exclusive: settings.node_exclusive,
            ..Matcher::any(&site.machine, nodes)
        }
    }

    /// How many jobs wait.
    pub fn waiting_jobs(&self) -> usize {
        self.backlog.len() + self.set_aside.len()
    }

    /// How many groups of jobs with equal needs wait.
    pub fn waiting_groups(&self) -> usize {
        self.backlog.group_count()
    }

    /// How many jobs hold resources.
    pub fn running_jobs(&self) -> usize {
        self.running.len()
    }

    /// The nodes that the scheduler was made with.
    pub fn inventory(&self) -> &ResourceSet {
        &self.site.inventory
    }

    /// All nodes that have not left.
    pub fn all(&self) -> ResourceSet {
        summarize(&self.site, self.site.present.spans().map(ResourceClaim::Nodes))
    }

    /// The nodes that take no new job.
    pub fn down(&self) -> ResourceSet {
        summarize(
            &self.site,
            self.site
                .present
                .difference(&self.site.up)
                .spans()
                .map(ResourceClaim::Nodes),
        )
    }

    /// The resources that jobs hold and other jobs therefore can't have.
    pub fn allocated(&self) -> ResourceSet {
        summarize(&self.site, self.running.claims())
    }

    /// How much jobs hold of the pools that R does not list, by the JGF id of each.
    pub fn pools_in_use(&self) -> BTreeMap<String, u64> {
        self.site
            .machine
            .graph
            .pools_in(&select(&self.site.machine, self.running.claims()))
    }
}
