// SPDX-License-Identifier: MPL-2.0
//! The jobs that wait, kept on two levels.
//!
//! A *group* has all jobs with equal [`Needs`], whoever they belong to. If its first job can't start, none of its jobs
//! can, so the cost of a pass grows with the number of groups, and not with the number of jobs or of users.
//!
//! A *subgroup* has the jobs of one account within a group. A group knows only the first job of each of its subgroups.
//! So a new share moves one entry for each subgroup of the account, however many jobs those have.

mod order;
mod requests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_job::{AttemptId, AttemptNumber};
use ferroflux_jobspec::Demand;
use rustc_hash::FxHashMap;

use crate::site::Site;
use crate::{Account, AccountShare, Infeasible, SchedJob, SchedSettings};
use order::JobOrder;

pub(crate) use order::QueuePosition;
pub(crate) use requests::{RequestEntry, RequestId, Requests};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct SubgroupId(u64);

/// The fields of a job that decide where and when it can run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Needs {
    pub demand: Arc<Demand>,
    /// The job's estimate, rounded up. It is less than the time limit.
    pub estimate: Option<Duration>,
    avoid: Idset,
}

impl Needs {
    /// How long a job is expected to run, unless it has neither an estimate nor a time limit.
    pub fn expected_duration(&self) -> Option<Duration> {
        self.estimate.or(self.demand.duration)
    }
}

/// Rounds an estimate up by at most an eighth, so that jobs with nearly equal estimates form one group.
fn round_estimate(estimate: Duration) -> Duration {
    let seconds = estimate
        .as_secs()
        .saturating_add(u64::from(estimate.subsec_nanos() > 0))
        .max(1);
    let step = 1 << seconds.ilog2().saturating_sub(3);
    Duration::from_secs(seconds.div_ceil(step).saturating_mul(step))
}

/// Jobs with equal needs. It is never empty.
#[derive(Debug)]
pub(crate) struct JobGroup {
    pub needs: Needs,
    pub request: RequestId,
    /// The first job of each subgroup.
    heads: BTreeMap<QueuePosition, SubgroupId>,
}

/// The jobs of one account that have equal needs. It is never empty.
#[derive(Debug)]
struct Subgroup {
    account: Account,
    /// The needs of the jobs themselves. Those of the group also avoid the ranks that are closed to the user.
    needs: Needs,
    group: GroupId,
    share: AccountShare,
    jobs: BTreeSet<JobOrder>,
}

impl Subgroup {
    fn positions(&self) -> impl Iterator<Item = QueuePosition> {
        self.jobs.iter().map(|&order| QueuePosition::new(self.share, order))
    }
}

/// The record of one waiting job. There may be millions, so it holds only what differs within a subgroup.
#[derive(Clone, Copy, Debug)]
struct WaitingJob {
    attempt: AttemptNumber,
    priority: u32,
    t_submit: Timestamp,
    subgroup: SubgroupId,
}

impl WaitingJob {
    fn order(&self, job: JobId) -> JobOrder {
        JobOrder {
            priority: Reverse(self.priority),
            t_submit: self.t_submit,
            job,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    pub requests: Requests,
    /// At most one attempt of a job waits at a time.
    jobs: FxHashMap<JobId, WaitingJob>,
    /// [`SchedJob::last_resort`] of the few jobs that have one. It does not decide whether a job fits, so it splits no
    /// group.
    last_resorts: FxHashMap<JobId, Idset>,
    groups: FxHashMap<GroupId, JobGroup>,
    group_ids: FxHashMap<Needs, GroupId>,
    /// The first job of each group.
    heads: BTreeMap<QueuePosition, GroupId>,
    subgroups: FxHashMap<SubgroupId, Subgroup>,
    subgroup_ids: FxHashMap<(Account, Needs), SubgroupId>,
    subgroups_by_user: BTreeSet<(UserId, SubgroupId)>,
    /// The shares that differ from the default.
    shares: FxHashMap<Account, AccountShare>,
    /// The ranks that all jobs of a user avoid.
    closed_ranks: FxHashMap<UserId, Idset>,
    last_id: u64,
    /// The demand that was refused last. Equal jobs come in runs, and finding the cause costs several matches.
    last_refused: Option<(Arc<Demand>, Infeasible)>,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The attempt of a job that waits, if one does.
    pub fn waiting_attempt(&self, job: JobId) -> Option<AttemptId> {
        self.jobs.get(&job).map(|waiting| AttemptId {
            job,
            number: waiting.attempt,
        })
    }

    pub fn find(&self, job: JobId) -> Option<(QueuePosition, GroupId)> {
        let waiting = self.jobs.get(&job)?;
        let subgroup = &self.subgroups[&waiting.subgroup];
        Some((QueuePosition::new(subgroup.share, waiting.order(job)), subgroup.group))
    }

    /// The user of a job that waits.
    pub fn user_of(&self, job: JobId) -> UserId {
        self.subgroups[&self.jobs[&job].subgroup].account.user
    }

    pub fn group(&self, id: GroupId) -> &JobGroup {
        &self.groups[&id]
    }

    /// The request of a group.
    pub fn entry(&self, id: GroupId) -> &RequestEntry {
        self.requests.get(self.group(id).request)
    }

    /// The first job of a group, unless the group is gone.
    pub fn head_of(&self, id: GroupId) -> Option<QueuePosition> {
        self.groups.get(&id)?.heads.keys().next().copied()
    }

    /// The first job of each group that is behind `position`, in order.
    pub fn heads_after(&self, position: Option<QueuePosition>) -> impl Iterator<Item = (QueuePosition, GroupId)> {
        let start = position.map_or(Unbounded, Excluded);
        self.heads
            .range((start, Unbounded))
            .map(|(position, group)| (*position, *group))
    }

    /// The jobs that may come next in the group of the waiting job at `position`: the next job of its subgroup, and if
    /// it is the first of its subgroup, the first job of the next subgroup.
    ///
    /// To go through a group in order, start a heap with its head, and push the successors of each job that is popped.
    /// That reaches each job once, and never looks at the subgroups that lie further on.
    pub fn successors(&self, position: QueuePosition) -> impl Iterator<Item = QueuePosition> + use<> {
        let subgroup = &self.subgroups[&self.jobs[&position.job()].subgroup];
        let next_job = subgroup.jobs.range((Excluded(position.order), Unbounded)).next();
        let mut next_head = None;
        if subgroup.jobs.first() == Some(&position.order) {
            let heads = &self.groups[&subgroup.group].heads;
            next_head = heads
                .range((Excluded(position), Unbounded))
                .next()
                .map(|(head, _)| *head);
        }
        next_job
            .map(|&order| QueuePosition::new(subgroup.share, order))
            .into_iter()
            .chain(next_head)
    }

    /// The jobs of a group that are ahead of `position`, subgroup by subgroup.
    pub fn jobs_ahead(&self, group: GroupId, position: QueuePosition) -> impl Iterator<Item = QueuePosition> {
        let subgroups = self.groups[&group]
            .heads
            .range(..position)
            .map(|(_, id)| &self.subgroups[id]);
        subgroups.flat_map(move |subgroup| subgroup.positions().take_while(move |&job| job < position))
    }

    pub fn last_resort(&self, job: JobId) -> Option<&Idset> {
        self.last_resorts.get(&job)
    }

    /// Adds a job that is not waiting yet.
    pub fn add(&mut self, site: &Site, settings: &SchedSettings, job: &SchedJob) -> Result<(), Infeasible> {
        let limit = job.demand.duration.unwrap_or(Duration::MAX);
        let estimate = job.estimate.map(round_estimate).filter(|&estimate| estimate < limit);
        let key = (
            job.account.clone(),
            Needs {
                demand: job.demand.clone(),
                estimate,
                avoid: job.avoid.clone(),
            },
        );
        let subgroup = match self.subgroup_ids.get(&key) {
            Some(&subgroup) => subgroup,
            None => self.add_subgroup(site, settings, key)?,
        };
        let waiting = WaitingJob {
            attempt: job.id.number,
            priority: job.priority,
            t_submit: job.t_submit,
            subgroup,
        };
        self.jobs.insert(job.id.job, waiting);
        if !job.last_resort.is_empty() {
            self.last_resorts.insert(job.id.job, job.last_resort.clone());
        }
        self.edit(subgroup, |subgroup| {
            subgroup.jobs.insert(waiting.order(job.id.job));
        });
        Ok(())
    }

    fn add_subgroup(
        &mut self,
        site: &Site,
        settings: &SchedSettings,
        key: (Account, Needs),
    ) -> Result<SubgroupId, Infeasible> {
        let (account, needs) = key.clone();
        let group = self.group_for(site, settings, account.user, needs.clone())?;
        let share = self.shares.get(&account).copied().unwrap_or(AccountShare::DEFAULT);
        self.last_id += 1;
        let id = SubgroupId(self.last_id);
        self.subgroup_ids.insert(key, id);
        self.subgroups_by_user.insert((account.user, id));
        self.subgroups.insert(
            id,
            Subgroup {
                account,
                needs,
                group,
                share,
                jobs: BTreeSet::new(),
            },
        );
        Ok(id)
    }

    /// Finds or makes the group for a user's jobs with `needs`. The caller must give a new group a job.
    fn group_for(
        &mut self,
        site: &Site,
        settings: &SchedSettings,
        user: UserId,
        mut needs: Needs,
    ) -> Result<GroupId, Infeasible> {
        if let Some(closed) = self.closed_ranks.get(&user) {
            needs.avoid.insert_all(closed);
        }
        if let Some(&group) = self.group_ids.get(&needs) {
            return Ok(group);
        }
        if let Some((refused, refusal)) = &self.last_refused
            && *refused == needs.demand
        {
            return Err(refusal.clone());
        }
        let request = match self.requests.intern(site, settings, &needs.demand, &needs.avoid) {
            Ok(request) => request,
            Err(refusal) => {
                self.last_refused = Some((needs.demand, refusal.clone()));
                return Err(refusal);
            }
        };
        self.requests.add_group(request);
        self.last_id += 1;
        let id = GroupId(self.last_id);
        self.group_ids.insert(needs.clone(), id);
        self.groups.insert(
            id,
            JobGroup {
                needs,
                request,
                heads: BTreeMap::new(),
            },
        );
        Ok(id)
    }

    /// Removes a job, if it is waiting.
    pub fn remove(&mut self, job: JobId) {
        let Some(waiting) = self.jobs.remove(&job) else { return };
        self.last_resorts.remove(&job);
        self.edit(waiting.subgroup, |subgroup| {
            subgroup.jobs.remove(&waiting.order(job));
        });
    }

    /// Changes the priority of a job, if it is waiting.
    pub fn prioritize(&mut self, job: JobId, priority: u32) {
        let Some(waiting) = self.jobs.get_mut(&job) else { return };
        let old = *waiting;
        waiting.priority = priority;
        let new = waiting.order(job);
        self.edit(old.subgroup, |subgroup| {
            subgroup.jobs.remove(&old.order(job));
            subgroup.jobs.insert(new);
        });
    }

    pub fn set_share(&mut self, account: Account, share: AccountShare) {
        for id in self.subgroups_of(account.user) {
            if self.subgroups[&id].account == account {
                self.edit(id, |subgroup| subgroup.share = share);
            }
        }
        if share == AccountShare::DEFAULT {
            self.shares.remove(&account);
        } else {
            self.shares.insert(account, share);
        }
    }

    /// Sets the ranks that all jobs of a user avoid. That moves the user's subgroups to other groups.
    pub fn close_ranks(&mut self, site: &Site, settings: &SchedSettings, user: UserId, ranks: Idset) {
        if ranks.is_empty() {
            self.closed_ranks.remove(&user);
        } else {
            self.closed_ranks.insert(user, ranks);
        }
        for id in self.subgroups_of(user) {
            // Ranks to avoid never make a request impossible, so there is no refusal to report.
            if let Ok(group) = self.group_for(site, settings, user, self.subgroups[&id].needs.clone()) {
                self.edit(id, |subgroup| subgroup.group = group);
            }
        }
    }

    fn subgroups_of(&self, user: UserId) -> Vec<SubgroupId> {
        let all = (user, SubgroupId(0))..=(user, SubgroupId(u64::MAX));
        self.subgroups_by_user.range(all).map(|(_, id)| *id).collect()
    }

    /// Changes a subgroup, and brings the heads on both levels up to date. A subgroup that is left empty is dropped.
    fn edit(&mut self, id: SubgroupId, change: impl FnOnce(&mut Subgroup)) {
        let subgroup = self.subgroups.get_mut(&id).expect("a job's subgroup exists");
        let (old_group, old_head) = (subgroup.group, subgroup.positions().next());
        change(subgroup);
        let (new_group, new_head) = (subgroup.group, subgroup.positions().next());
        if old_group != new_group {
            self.replace_head(old_group, id, old_head, None);
            self.replace_head(new_group, id, None, new_head);
        } else if old_head != new_head {
            self.replace_head(old_group, id, old_head, new_head);
        }
        if new_head.is_none()
            && let Some(Subgroup { account, needs, .. }) = self.subgroups.remove(&id)
        {
            self.subgroups_by_user.remove(&(account.user, id));
            self.subgroup_ids.remove(&(account, needs));
        }
    }

    /// Replaces the head of a subgroup in a group. A group that is left empty is dropped.
    fn replace_head(
        &mut self,
        id: GroupId,
        subgroup: SubgroupId,
        old: Option<QueuePosition>,
        new: Option<QueuePosition>,
    ) {
        let group = self.groups.get_mut(&id).expect("a subgroup's group exists");
        let before = group.heads.keys().next().copied();
        if let Some(old) = old {
            group.heads.remove(&old);
        }
        group.heads.extend(new.map(|head| (head, subgroup)));
        let after = group.heads.keys().next().copied();
        if before != after {
            if let Some(before) = before {
                self.heads.remove(&before);
            }
            self.heads.extend(after.map(|head| (head, id)));
        }
        if after.is_none() {
            self.group_ids.remove(&group.needs);
            self.requests.remove_group(group.request);
            self.groups.remove(&id);
        }
    }

    /// The jobs of a group, as they were submitted but for the rounding of their estimates.
    fn members(&self, group: &JobGroup) -> impl Iterator<Item = SchedJob> {
        let subgroups = group.heads.values().map(|id| &self.subgroups[id]);
        subgroups.flat_map(
            move |Subgroup {
                      account, needs, jobs, ..
                  }| {
                jobs.iter().map(move |order| SchedJob {
                    id: AttemptId {
                        job: order.job,
                        number: self.jobs[&order.job].attempt,
                    },
                    account: account.clone(),
                    priority: order.priority.0,
                    t_submit: order.t_submit,
                    demand: needs.demand.clone(),
                    estimate: needs.estimate,
                    avoid: needs.avoid.clone(),
                    last_resort: self.last_resort(order.job).cloned().unwrap_or_default(),
                })
            },
        )
    }

    /// Every job, group by group.
    pub fn all(&self) -> impl Iterator<Item = SchedJob> {
        self.heads.values().flat_map(|id| self.members(&self.groups[id]))
    }

    /// A backlog with the same shares and closed ranks, and no jobs.
    pub fn without_jobs(&self) -> Backlog {
        Backlog {
            shares: self.shares.clone(),
            closed_ranks: self.closed_ranks.clone(),
            ..Backlog::default()
        }
    }

    /// Checks each request again after properties have changed or nodes have left. Removes and returns the jobs that
    /// can now never run.
    pub fn review(&mut self, site: &Site) -> Vec<(SchedJob, Infeasible)> {
        self.last_refused = None;
        let refusals = self.requests.review(site);
        let mut denied = Vec::new();
        for group in self.heads.values().map(|id| &self.groups[id]) {
            if let Some(refusal) = refusals.get(&group.request) {
                denied.extend(self.members(group).map(|job| (job, refusal.clone())));
            }
        }
        for (job, _) in &denied {
            self.remove(job.id.job);
        }
        self.requests.drop_unused();
        denied
    }
}
