// SPDX-License-Identifier: MPL-2.0
//! The scheduler: waiting jobs, running jobs and the machine.

mod explain;
mod grow;
mod pass;
mod plan;
mod running;

use std::collections::BTreeMap;
use std::sync::Arc;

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
        Scheduler { site, settings, vacancy, backlog, running, freed: Freed::Nothing, stirred: false }
    }

    /// Changes the settings. Jobs that run keep what they have.
    pub fn configure(&mut self, settings: Settings) {
        (self.settings, self.freed, self.stirred) = (settings, Freed::Anything, true);
    }

    /// Lets ranks take new jobs, or stops them.
    pub fn set_up(&mut self, ranks: &Idset, up: bool) {
        let site = &mut self.site;
        let nodes = site.machine.nodes_at(ranks).intersection(&site.present).difference(&site.machine.out_of_service);
        nodes.spans().for_each(|span| site.up.set(span, up));
        self.backlog.requests.note_up(site);
        self.stirred = true;
    }

    /// Removes ranks for good. Returns the waiting jobs that can now never run, which are dropped.
    pub fn shrink(&mut self, ranks: &Idset) -> Vec<(JobId, Refusal)> {
        self.site.present = self.site.present.difference(&self.site.machine.nodes_at(ranks));
        self.site.up = self.site.up.intersection(&self.site.present);
        self.review()
    }

    /// Changes the properties of ranks. Returns the waiting jobs that can now never run, which are dropped.
    pub fn change_properties(&mut self, added: &Properties, removed: &Properties) -> Vec<(JobId, Refusal)> {
        let inventory = &mut self.site.inventory;
        for (name, ranks) in added {
            // The only error left is a name that is not valid, which no constraint can ask for.
            let _ = inventory.add_property(name, &ranks.intersection(inventory.ranks()));
        }
        removed.iter().for_each(|(name, ranks)| inventory.remove_property(name, ranks));
        self.review()
    }

    fn review(&mut self) -> Vec<(JobId, Refusal)> {
        self.stirred = true;
        self.backlog.review(&self.site)
    }

    /// Changes when the instance ends. No job is given resources beyond that.
    pub fn set_expiration(&mut self, expiration: Option<Timestamp>) {
        (self.site.inventory.expiration, self.stirred) = (expiration, true);
    }

    /// Checks that a job might run if every node were up and idle.
    pub fn check(&mut self, demand: &Demand) -> Result<(), Refusal> {
        self.backlog.requests.intern(&self.site, demand).map(drop)
    }

    /// Adds a job to those that wait.
    pub fn submit(&mut self, job: Job) -> Result<(), Refusal> {
        if self.knows(job.id) {
            return Err(Refusal::Duplicate);
        }
        self.stirred = true;
        self.backlog.add(&self.site, job)
    }

    /// Whether a job waits or runs.
    pub fn knows(&self, job: JobId) -> bool {
        self.backlog.find(job).is_some() || self.running.get(job).is_some()
    }

    /// Withdraws a job, and tells whether it was waiting.
    pub fn cancel(&mut self, job: JobId) -> bool {
        self.stirred = true;
        self.backlog.remove(job)
    }

    /// Changes the priority of a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        self.stirred = true;
        self.backlog.prioritize(job, priority);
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
        let Some(holding) = self.running.get_mut(job) else { return };
        let nodes = self.site.machine.nodes_at(ranks);
        let (freed, kept): (Vec<_>, Vec<_>) = holding.claims.iter().map(|claim| claim.split(&nodes)).unzip();
        holding.claims = kept.into_iter().flatten().collect();
        self.give_back(&freed.into_iter().flatten().collect::<Vec<_>>());
    }

    /// Forgets every job, whether it waits or runs.
    pub fn forget_jobs(&mut self) {
        (self.vacancy, self.backlog, self.running) = (self.site.fresh.clone(), Backlog::default(), Running::default());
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
        let claims = self.running.remove(job);
        claims.map(|claims| self.running.insert(job, claims, end.unwrap_or(Timestamp::MAX))).is_some()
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
        self.backlog.len()
    }

    /// How many different demands the waiting jobs have.
    pub fn waiting_groups(&self) -> usize {
        self.backlog.group_count()
    }

    /// How many jobs hold resources.
    pub fn running_jobs(&self) -> usize {
        self.running.len()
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
