// SPDX-License-Identifier: MPL-2.0
//! The jobs that wait, in groups that have the same demand.
//!
//! If the first job of a group can't start, none of it can, so a pass costs by the group and not by the job.

mod requests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_jobspec::Demand;
use rustc_hash::FxHashMap;

use crate::site::Site;
use crate::{Job, Refusal, Settings};

pub(crate) use requests::{Entry, RequestId, Requests};

/// A job's place in line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    priority: Reverse<u32>,
    t_submit: Timestamp,
    pub job: JobId,
}

impl Position {
    /// Whether the job is to get no resources for now.
    pub fn is_held(&self) -> bool {
        self.priority.0 == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(u64);

/// Jobs that have the same demand. It is never empty.
#[derive(Debug)]
pub(crate) struct Group {
    pub demand: Arc<Demand>,
    pub request: RequestId,
    pub jobs: BTreeSet<Position>,
}

impl Group {
    fn members(&self) -> impl Iterator<Item = Job> {
        self.jobs.iter().map(|&Position { priority: Reverse(priority), t_submit, job }| Job {
            id: job,
            priority,
            t_submit,
            demand: self.demand.clone(),
        })
    }

    /// The first job behind `position`.
    pub fn after(&self, position: Position) -> Option<Position> {
        self.jobs.range((Bound::Excluded(position), Bound::Unbounded)).next().copied()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    pub requests: Requests,
    jobs: FxHashMap<JobId, (Position, GroupId)>,
    groups: FxHashMap<GroupId, Group>,
    by_demand: FxHashMap<Arc<Demand>, GroupId>,
    /// The first job of each group.
    heads: BTreeMap<Position, GroupId>,
    groups_made: u64,
    /// The demand that was refused last. Equal jobs come in runs, and finding the cause costs several matches.
    last_refused: Option<(Arc<Demand>, Refusal)>,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub fn find(&self, job: JobId) -> Option<(Position, GroupId)> {
        self.jobs.get(&job).copied()
    }

    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[&id]
    }

    /// The request of a group.
    pub fn entry(&self, id: GroupId) -> &Entry {
        self.requests.get(self.group(id).request)
    }

    /// The first job of each group that is behind `position`, in order.
    pub fn heads_after(&self, position: Option<Position>) -> impl Iterator<Item = (Position, GroupId)> {
        let start = position.map_or(Bound::Unbounded, Bound::Excluded);
        self.heads.range((start, Bound::Unbounded)).map(|(position, group)| (*position, *group))
    }

    /// Every job, group by group.
    pub fn all(&self) -> impl Iterator<Item = Job> {
        self.heads.values().flat_map(|id| self.groups[id].members())
    }

    /// Adds a job that is not waiting yet.
    pub fn add(&mut self, site: &Site, settings: &Settings, job: &Job) -> Result<(), Refusal> {
        let group = match self.by_demand.get(&job.demand) {
            Some(&group) => group,
            None => self.add_group(site, settings, job.demand.clone())?,
        };
        let position = Position { priority: Reverse(job.priority), t_submit: job.t_submit, job: job.id };
        self.jobs.insert(job.id, (position, group));
        self.edit(group, |jobs| jobs.insert(position));
        Ok(())
    }

    fn add_group(&mut self, site: &Site, settings: &Settings, demand: Arc<Demand>) -> Result<GroupId, Refusal> {
        if let Some((_, refusal)) = self.last_refused.as_ref().filter(|(refused, _)| *refused == demand) {
            return Err(refusal.clone());
        }
        let request = match self.requests.intern(site, settings, &demand) {
            Ok(request) => request,
            Err(refusal) => {
                self.last_refused = Some((demand, refusal.clone()));
                return Err(refusal);
            }
        };
        self.requests.add_user(request);
        self.groups_made += 1;
        let id = GroupId(self.groups_made);
        self.by_demand.insert(demand.clone(), id);
        self.groups.insert(id, Group { demand, request, jobs: BTreeSet::new() });
        Ok(id)
    }

    /// Removes a job, and tells whether it was waiting.
    pub fn remove(&mut self, job: JobId) -> bool {
        let Some((position, group)) = self.jobs.remove(&job) else { return false };
        self.edit(group, |jobs| jobs.remove(&position));
        true
    }

    /// Moves a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        let Some((position, group)) = self.jobs.get_mut(&job) else { return };
        let (old, group) = (*position, *group);
        position.priority = Reverse(priority);
        let new = *position;
        self.edit(group, |jobs| jobs.remove(&old) && jobs.insert(new));
    }

    /// Changes the jobs of a group, and keeps `heads` in step. A group that is left empty is dropped.
    fn edit(&mut self, id: GroupId, change: impl FnOnce(&mut BTreeSet<Position>) -> bool) {
        let group = self.groups.get_mut(&id).expect("a job's group exists");
        let before = group.jobs.first().copied();
        change(&mut group.jobs);
        let after = group.jobs.first().copied();
        if before != after {
            before.and_then(|head| self.heads.remove(&head));
            self.heads.extend(after.map(|head| (head, id)));
        }
        if after.is_none() {
            self.by_demand.remove(&group.demand);
            self.requests.remove_user(group.request);
            self.groups.remove(&id);
        }
    }

    /// Takes note that properties have changed or nodes have left, and removes the jobs that can now never run.
    pub fn review(&mut self, site: &Site) -> Vec<(Job, Refusal)> {
        self.last_refused = None;
        let refusals = self.requests.review(site);
        let mut denied = Vec::new();
        for group in self.heads.values().map(|id| &self.groups[id]) {
            if let Some(refusal) = refusals.get(&group.request) {
                denied.extend(group.members().map(|job| (job, refusal.clone())));
            }
        }
        for (job, _) in &denied {
            self.remove(job.id);
        }
        self.requests.drop_unused();
        denied
    }
}
