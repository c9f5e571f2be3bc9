// SPDX-License-Identifier: MPL-2.0
//! The scheduler: waiting jobs, running jobs and the machine.

mod explain;
mod grow;
mod pass;
mod plan;
mod running;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_jobspec::Demand;
use ferroflux_resource::{Graph, Properties, ResourceSet};

use crate::backlog::Backlog;
use crate::bits::NodeSet;
use crate::grant::{restore, select, summarize};
use crate::matcher::Matcher;
use crate::site::Site;
use crate::vacancy::{Claim, Vacancy};
use crate::{Refusal, RestoreError, Settings};
use running::Running;

pub use explain::{Explanation, Reason, Supply};
pub use grow::GrowError;
pub use pass::Start;

/// A job that asks for resources.
#[derive(Clone, Debug)]
pub struct Job {
    /// Its id.
    pub id: JobId,
    /// The higher, the sooner. A job of priority 0 is held.
    pub priority: u32,
    /// What orders jobs of one priority, before their ids do.
    pub t_submit: Timestamp,
    /// What it asks for.
    pub demand: Arc<Demand>,
}

/// What has been given back since the last pass.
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
/// Tell it what has happened, in any order and as much at once as there is, and then call [`Scheduler::schedule`].
#[derive(Debug)]
pub struct Scheduler {
    site: Site,
    settings: Settings,
    /// What no job holds, whether it is up or not.
    vacancy: Vacancy,
    backlog: Backlog,
    /// Waiting jobs that can't run as the site is now, with the cause. They were accepted before it changed.
    unfit: BTreeMap<JobId, (Job, Refusal)>,
    running: Running,
    freed: Freed,
    /// Whether anything has happened that could let a job start.
    stirred: bool,
}

impl Scheduler {
    /// A scheduler with no jobs, whose nodes are all down. `graph` has the ranks, cores and GPUs of `inventory`.
    pub fn new(inventory: &ResourceSet, graph: Arc<Graph>, settings: Settings) -> Scheduler {
        let site = Site::new(inventory, graph);
        let (vacancy, backlog, running) = (site.fresh.clone(), Backlog::default(), Running::default());
        Scheduler {
            site,
            settings,
            vacancy,
            backlog,
            unfit: BTreeMap::new(),
            running,
            freed: Freed::Nothing,
            stirred: false,
        }
    }

    /// Changes the settings. Jobs that run keep what they have.
    pub fn configure(&mut self, settings: Settings) {
        let old = std::mem::replace(&mut self.settings, settings);
        self.freed = Freed::Anything;
        self.stirred = true;
        // These are part of each request, so all must be worked out again.
        if old.size_limit != self.settings.size_limit
            || old.queue_size_limits != self.settings.queue_size_limits
            || old.node_exclusive != self.settings.node_exclusive
        {
            let backlog = std::mem::take(&mut self.backlog);
            self.retry_unfit();
            for job in backlog.all() {
                self.add_or_set_aside(job);
            }
        }
    }

    /// Says which of the ranks that are down are expected back. Reservations count on them.
    pub fn set_away(&mut self, ranks: &Idset) {
        let site = &mut self.site;
        site.away = site.machine.nodes_at(ranks).difference(&site.machine.out_of_service).difference(&site.up);
        self.backlog.requests.note_up(site);
        self.stirred = true;
    }

    /// Says how long resources are expected to stay in use after a job's end.
    pub fn set_cleanup_time(&mut self, time: Duration) {
        self.site.cleanup_time = time;
        self.stirred = true;
    }

    /// Lets ranks take new jobs, or stops them.
    pub fn set_up(&mut self, ranks: &Idset, up: bool) {
        let site = &mut self.site;
        let nodes = site.machine.nodes_at(ranks).intersection(&site.present).difference(&site.machine.out_of_service);
        nodes.spans().for_each(|span| site.up.set(span, up));
        site.away = site.away.difference(&site.up);
        self.backlog.requests.note_up(site);
        self.stirred = true;
    }

    /// Removes ranks for good. Returns the waiting jobs that can now never run, which are dropped.
    pub fn shrink(&mut self, ranks: &Idset) -> Vec<(JobId, Refusal)> {
        self.site.present = self.site.present.difference(&self.site.machine.nodes_at(ranks));
        self.site.up = self.site.up.intersection(&self.site.present);
        self.stirred = true;
        self.backlog.review(&self.site).into_iter().map(|(job, refusal)| (job.id, refusal)).collect()
    }

    /// Changes the properties of ranks. Returns the waiting jobs that can now never run, which are dropped. Those of a
    /// queue that has nodes of its own wait on, since it may be the queue that has lost nodes.
    pub fn change_properties(&mut self, added: &Properties, removed: &Properties) -> Vec<(JobId, Refusal)> {
        let inventory = &mut self.site.inventory;
        for (name, ranks) in added {
            // The only error left is a name that is not valid, which no constraint can ask for.
            let _ = inventory.add_property(name, &ranks.intersection(inventory.ranks()));
        }
        removed.iter().for_each(|(name, ranks)| inventory.remove_property(name, ranks));
        self.stirred = true;
        let refused = self.backlog.review(&self.site);
        self.retry_unfit();
        let mut denied = Vec::new();
        for (job, refusal) in refused {
            if job.demand.queue_constraints.as_ref().is_some_and(|added| !added.is_any()) {
                self.unfit.insert(job.id, (job, refusal));
            } else {
                denied.push((job.id, refusal));
            }
        }
        denied
    }

    fn retry_unfit(&mut self) {
        for (job, _) in std::mem::take(&mut self.unfit).into_values() {
            self.add_or_set_aside(job);
        }
    }

    fn add_or_set_aside(&mut self, job: Job) {
        if let Err(refusal) = self.backlog.add(&self.site, &self.settings, &job) {
            self.unfit.insert(job.id, (job, refusal));
        }
    }

    /// Changes when the instance ends. No job is given resources beyond that.
    pub fn set_expiration(&mut self, expiration: Option<Timestamp>) {
        (self.site.inventory.expiration, self.stirred) = (expiration, true);
    }

    /// Checks that a job might run if every node were up and idle.
    pub fn check(&mut self, demand: &Demand) -> Result<(), Refusal> {
        self.backlog.requests.intern(&self.site, &self.settings, demand).map(drop)
    }

    /// Adds a job to those that wait.
    pub fn submit(&mut self, job: Job) -> Result<(), Refusal> {
        if self.knows(job.id) {
            return Err(Refusal::Duplicate);
        }
        self.stirred = true;
        self.backlog.add(&self.site, &self.settings, &job)
    }

    /// Adds a job that was accepted before the site changed. If it can't run as the site is now, it is not refused: it
    /// waits for another change, and holds up no other job.
    pub fn readmit(&mut self, job: Job) -> Result<(), Refusal> {
        if self.knows(job.id) {
            return Err(Refusal::Duplicate);
        }
        self.stirred = true;
        self.add_or_set_aside(job);
        Ok(())
    }

    /// Whether a job waits or runs.
    pub fn knows(&self, job: JobId) -> bool {
        self.backlog.find(job).is_some() || self.running.end_of(job).is_some() || self.unfit.contains_key(&job)
    }

    /// Withdraws a job, and tells whether it was waiting.
    pub fn cancel(&mut self, job: JobId) -> bool {
        self.stirred = true;
        self.backlog.remove(job) || self.unfit.remove(&job).is_some()
    }

    /// Changes the priority of a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        self.stirred = true;
        self.backlog.prioritize(job, priority);
        if let Some((job, _)) = self.unfit.get_mut(&job) {
            job.priority = priority;
        }
    }

    /// Takes note of a job that already holds `resources`, but for the ranks that it has `freed`.
    pub fn restore(&mut self, job: JobId, resources: &ResourceSet, freed: &Idset) -> Result<(), RestoreError> {
        if self.knows(job) {
            return Err(RestoreError::Duplicate);
        }
        let claims = restore(&self.site.machine, &mut self.vacancy, resources, freed)?;
        self.running.insert(job, claims, resources.expiration.unwrap_or(Timestamp::MAX));
        Ok(())
    }

    /// Takes back all that a job holds.
    pub fn free(&mut self, job: JobId) {
        if let Some(claims) = self.running.remove(job) {
            self.give_back(&claims);
        }
    }

    /// Takes back what a job holds on some ranks. What it has above the nodes stays until it is [freed](Self::free).
    pub fn free_ranks(&mut self, job: JobId, ranks: &Idset) {
        let freed = self.running.remove_nodes(job, &self.site.machine.nodes_at(ranks));
        self.give_back(&freed);
    }

    /// Takes note that a job has left `ranks` to its epilog or to housekeeping. All that it has left is expected back at
    /// `end`, whatever its time limit.
    pub fn clean_up(&mut self, job: JobId, ranks: &Idset, end: Timestamp) {
        self.running.clean_up(job, &self.site.machine.nodes_at(ranks), end);
        self.stirred = true;
    }

    /// Forgets every job, whether it waits or runs.
    pub fn forget_jobs(&mut self) {
        (self.vacancy, self.backlog, self.running) = (self.site.fresh.clone(), Backlog::default(), Running::default());
        self.unfit.clear();
        self.site.cleanup_time = Duration::ZERO;
    }

    fn give_back(&mut self, claims: &[Claim]) {
        self.vacancy.give_all(&self.site.machine, claims);
        if let Freed::Nothing = self.freed {
            self.freed = Freed::Nodes(NodeSet::none(self.site.machine.node_count()));
        }
        for claim in claims {
            match (claim.nodes(), &mut self.freed) {
                (Some(span), Freed::Nodes(nodes)) => nodes.set(span, true),
                _ => self.freed = Freed::Anything,
            }
        }
        self.stirred = true;
    }

    /// Changes when a job ends, and tells whether it is running.
    pub fn set_end(&mut self, job: JobId, end: Option<Timestamp>) -> bool {
        self.stirred = true;
        self.running.set_end(job, end.unwrap_or(Timestamp::MAX))
    }

    fn matcher<'a>(site: &'a Site, settings: &Settings, nodes: &'a NodeSet) -> Matcher<'a> {
        Matcher {
            policy: settings.match_policy,
            node_exclusive: settings.node_exclusive,
            ..Matcher::any(&site.machine, nodes)
        }
    }

    /// How many jobs wait.
    pub fn waiting_jobs(&self) -> usize {
        self.backlog.len() + self.unfit.len()
    }

    /// How many different demands the waiting jobs have.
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
        summarize(&self.site, self.site.present.spans().map(Claim::Nodes))
    }

    /// The nodes that take no new job.
    pub fn down(&self) -> ResourceSet {
        summarize(&self.site, self.site.present.difference(&self.site.up).spans().map(Claim::Nodes))
    }

    /// What jobs keep from others.
    pub fn allocated(&self) -> ResourceSet {
        summarize(&self.site, self.running.claims())
    }

    /// How much jobs hold of the pools that R does not list, by the JGF id of each.
    pub fn pools_in_use(&self) -> BTreeMap<String, u64> {
        self.site.machine.graph.pools_in(&select(&self.site.machine, self.running.claims()))
    }
}
