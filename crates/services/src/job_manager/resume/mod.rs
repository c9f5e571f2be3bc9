// SPDX-License-Identifier: MPL-2.0
//! Finds a user's jobs by their fingerprints, for `--resume`. The client decides what to submit.
//!
//! Nothing is kept here for a user who has never resumed a job.
//!
//! | File | Job |
//! |---|---|
//! | [`index`] | The known fingerprints, and their stored form |
//! | [`backlog`] | The fingerprints of jobs that came without one |
//! | [`turns`] | Keeping two commands from submitting the same job |

mod backlog;
mod index;
mod turns;

use std::collections::BTreeMap;

use backlog::Backlog;
use ferroflux_format::{JobId, UserId};
use ferroflux_job::State;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{
    EarlierJob, EndTurn, FindJobs, FoundJobs, MemberStatus, Placement, ResumedJobs, SelectResumed, TakeTurn, TurnStatus,
};
use ferroflux_wire::{Empty, Errno, Error};
pub(super) use index::KEY;
use index::{Entry, FingerprintIndex, Retention};
use turns::Turns;

use super::jobs::{Job, JobChange};
use super::{Cx, JobManager, Topics, depend};

/// How many fingerprints and jobs one page looks at.
const PAGE_STEPS: usize = if cfg!(test) { 4 } else { 8192 };
/// How many of a guest's jobs are remembered after a purge.
const MOST_GUEST_JOBS: usize = 1_000_000;

#[derive(Default)]
pub(super) struct ResumableJobs {
    pub index: FingerprintIndex,
    pub turns: Turns,
    /// There is one for each user who has asked for a turn since the job manager started.
    backlogs: BTreeMap<UserId, Backlog>,
}

impl ResumableJobs {
    /// Notes a new job. One that replaces another stands for the same work.
    pub fn enter(&mut self, id: JobId, user: UserId, placement: Placement) {
        let tagged = placement
            .resume
            .map(|tag| Entry::new(user, tag.fingerprint, Retention::Kept));
        if let Some(entry) = tagged.or_else(|| self.index.get(placement.replaces?)) {
            self.index.put(id, Entry::new(user, entry.fingerprint, entry.retention));
        } else if let Some(backlog) = self.backlogs.get_mut(&user) {
            backlog.ids.insert(id);
        }
    }

    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        if let JobChange::RolledBack = change {
            self.forget(job.id(), job.userid());
        }
    }

    fn forget(&mut self, id: JobId, user: UserId) {
        self.index.remove(id);
        if let Some(backlog) = self.backlogs.get_mut(&user) {
            backlog.ids.remove(&id);
        }
    }

    /// The user of a purged job that is remembered to have completed.
    pub fn user_of_completed(&self, id: JobId) -> Option<UserId> {
        let entry = self.index.get(id)?;
        (entry.retention == Retention::Completed).then_some(entry.user)
    }
}

/// Adds the changes of the index to the next transaction.
pub(super) fn save(manager: &mut JobManager) {
    if let Some(write) = manager.resumable.index.take_write() {
        manager.commits.add_op(write);
    }
}

/// Notes that a job has stopped waiting for the end of an array. The jobs that the array gains from now on make its result
/// out of date, and those that it has gained since the job's submission do not.
pub(super) fn note_release(manager: &mut JobManager, id: JobId) {
    let index = &mut manager.resumable.index;
    if let Some(entry) = index.get(id).filter(|entry| entry.released_at.is_none()) {
        let released_at = Some(manager.jobs.max_id());
        index.put(id, Entry { released_at, ..entry });
    }
}

/// Keeps what `--resume` needs of jobs that are about to leave the history, and forgets the rest.
pub(super) fn before_purge(manager: &mut JobManager, ids: &[JobId]) {
    let JobManager {
        resumable,
        history,
        arrays,
        jobs,
        owner,
        ..
    } = manager;
    let has_record = |id| jobs.get(id).is_some() || history.get(id).is_some();
    resumable.index.limit_guests(*owner, MOST_GUEST_JOBS, has_record);
    for &id in ids {
        let Some(end) = history.get(id) else { continue };
        let kept = resumable
            .index
            .get(id)
            .filter(|entry| entry.retention == Retention::Kept);
        match kept {
            Some(entry) if end.outcome.is_success() => {
                let retention = Retention::Completed;
                resumable.index.put(id, Entry { retention, ..entry });
            }
            // It still has its place in an array, which the job that does its work must take.
            Some(_) if arrays.end_of(id).is_some() => {}
            _ => resumable.forget(id, end.userid),
        }
    }
    save(manager);
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Anyone, take_turn);
    topics.command(Access::Anyone, find);
    topics.query(Access::Anyone, |manager, SelectResumed { mut ids }, caller, _| {
        let is_resumed = |entry: Entry| entry.user == caller.cred().userid && entry.retention != Retention::UntilPurged;
        ids.retain(|&id| manager.resumable.index.get(id).is_some_and(is_resumed));
        Ok(ResumedJobs { ids })
    });
    topics.query(Access::Anyone, |manager, EndTurn { turn }, caller, _| {
        manager.resumable.turns.end(caller.cred().userid, turn);
        Ok(Empty)
    });
}

fn take_turn(
    manager: &mut JobManager,
    TakeTurn { turn }: TakeTurn,
    caller: &Caller<TakeTurn>,
    cx: &mut Cx,
) -> Result<TurnStatus, Error> {
    let user = caller.cred().userid;
    let is_granted = manager.resumable.turns.take(user, turn, caller.sender(), cx.now())
        && backlog::catch_up(manager, user, turn.0, cx)?;
    Ok(TurnStatus { is_granted })
}

/// A job that is found is remembered from then on, just as if `--resume` had submitted it.
fn find(
    manager: &mut JobManager,
    request: FindJobs,
    caller: &Caller<FindJobs>,
    cx: &mut Cx,
) -> Result<FoundJobs, Error> {
    let user = caller.cred().userid;
    manager.resumable.turns.check(user, request.turn, cx.now())?;
    if !manager.resumable.backlogs.contains_key(&user) {
        let cause = "the instance has restarted during the search for earlier jobs: run the command again";
        return Err(Error::new(Errno::EAGAIN, cause));
    }
    let found = search(manager, user, &request);
    let index = &mut manager.resumable.index;
    for (_, job) in &found.jobs {
        if let Some(entry) = index
            .get(job.id)
            .filter(|entry| entry.retention == Retention::UntilPurged)
        {
            let retention = Retention::Kept;
            index.put(job.id, Entry { retention, ..entry });
        }
    }
    save(manager);
    Ok(found)
}

fn search(manager: &JobManager, user: UserId, request: &FindJobs) -> FoundJobs {
    let (mut jobs, mut steps) = (Vec::new(), 0);
    for (position, &fingerprint) in request.fingerprints.iter().enumerate() {
        let from = if position == 0 { request.from } else { JobId(0) };
        if steps >= PAGE_STEPS {
            return FoundJobs {
                jobs,
                next: Some((position, from)),
            };
        }
        for id in manager.resumable.index.find(user, fingerprint, from) {
            if steps >= PAGE_STEPS {
                return FoundJobs {
                    jobs,
                    next: Some((position, id)),
                };
            }
            steps += 1;
            jobs.extend(describe(manager, id).map(|job| (position, job)));
        }
        steps += 1;
    }
    FoundJobs { jobs, next: None }
}

/// A job of the index, unless it has been replaced or nothing is known of it any more.
fn describe(manager: &JobManager, id: JobId) -> Option<EarlierJob> {
    if manager.arrays.latest(id) != id {
        return None;
    }
    let element = manager.arrays.locate(id);
    let status = match (element, manager.jobs.get(id), manager.history.get(id)) {
        (Some((.., member)), ..) => member.status(),
        (_, Some(job), _) if job.state() == State::Inactive => job.outcome().result().into(),
        (_, Some(job), _) if job.attempt().is_some() => MemberStatus::Running,
        (_, Some(_), _) => MemberStatus::Pending,
        (_, _, Some(end)) => end.outcome.result().into(),
        _ => manager
            .resumable
            .user_of_completed(id)
            .and(Some(MemberStatus::Completed))?,
    };
    let place = element.map(|(array, _, member)| (array, member.index));
    let awaited_up_to = match manager.resumable.index.get(id)?.released_at {
        Some(highest) => highest,
        None if manager.jobs.get(id).is_some_and(depend::awaits_array) => JobId(u64::MAX),
        None => id,
    };
    Some(EarlierJob {
        id,
        status,
        place,
        awaited_up_to,
    })
}
