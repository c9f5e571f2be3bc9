// SPDX-License-Identifier: MPL-2.0
//! Adds new jobs to arrays, lets them replace others, and opens and closes submissions.
//!
//! [`place`] decides where a job goes and changes nothing, since a later check may still refuse the job.
//! [`Arrays::enter`] then records that, just before the job enters the table.

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{Element, Membership, State};
use ferroflux_wire::proto::job_manager::{
    ArraySubmission, ArrayTarget, MemberStatus, NewJob, Placement, SubmissionKey,
};
use ferroflux_wire::{Errno, Error, Sender};

use super::members::{Member, Progress};
use super::single::Header;
use super::{Arrays, Displaced};
use crate::job_manager::JobManager;
use crate::job_manager::jobs::{self, Job};

/// Works out a new job's array and index, and checks that it may replace the job that it names. An ordinary job has no
/// membership.
pub fn place(manager: &JobManager, job: &NewJob) -> Result<Option<Membership>, Error> {
    let Placement {
        index, cc, replaces, ..
    } = job.placement;
    let arrays = &manager.arrays;
    if let Some(old) = replaces {
        check_replaceable(manager, old, job)?;
    }
    let element = match (replaces.and_then(|old| arrays.locate(old)), &job.array) {
        (Some((array, _, Member { index, .. })), _) => Some(Element { array, index, cc }),
        (None, Some(submission)) => {
            let existing = arrays.target_of(job.userid, submission)?;
            Some(Element {
                array: existing.unwrap_or(ArrayId(job.id)),
                index: match existing {
                    Some(array) => arrays.free_index(array, index)?,
                    None => index.unwrap_or(0),
                },
                cc,
            })
        }
        (None, None) => None,
    };
    if element.is_some() && job.userid != manager.owner {
        arrays.check_guest_memory(job.userid)?;
    }
    Ok((element.is_some() || replaces.is_some()).then_some(Membership { element, replaces }))
}

/// Only a job that has ended without completing can be replaced, and only once. So no work runs again twice, even if
/// two commands try at the same time. The exception is a completed job of an array that `--resume` has found to be out
/// of date.
fn check_replaceable(manager: &JobManager, old: JobId, new: &NewJob) -> Result<(), Error> {
    match manager.user_of_purged_too(old)? {
        user if user == new.userid => {}
        _ if new.is_confined => return Err(jobs::unknown(old)),
        _ => return Err(Error::denied(format_args!("job {old} belongs to another user"))),
    }
    let refuse = |why: &str| Err(Error::new(Errno::EALREADY, format_args!("job {old} {why}")));
    let latest = manager.arrays.latest(old);
    if latest != old {
        return refuse(&format!("has been replaced by job {latest}"));
    }
    let has_completed = match (manager.jobs.get(old), manager.history.get(old)) {
        (Some(job), _) if job.state() != State::Inactive => return refuse("is still active"),
        (Some(job), _) => job.outcome().is_success(),
        (_, Some(end)) => end.outcome.is_success(),
        _ if manager.resumable.user_of_completed(old).is_some() => true,
        _ => matches!(manager.arrays.end_of(old), Some((MemberStatus::Completed, _))),
    };
    let is_outdated = new.placement.resume.is_some() && manager.arrays.locate(old).is_some();
    if has_completed && !is_outdated {
        refuse("has completed")
    } else {
        Ok(())
    }
}

impl Arrays {
    /// The array that a submission of `user` adds to, unless it is a new one that has no job yet.
    fn target_of(&self, user: UserId, submission: &ArraySubmission) -> Result<Option<ArrayId>, Error> {
        match submission.target.existing() {
            None => Ok(self.by_creator.get(&(user, submission.key)).copied()),
            Some(id) if self.get(id).is_some_and(|array| array.userid() == user) => Ok(Some(id)),
            // The words are the same for another user's array, which private mode may hide.
            Some(id) => Err(Error::not_found(format_args!("user {user} has no array {id}"))),
        }
    }

    /// The index that a job asks for, or else the next one.
    fn free_index(&self, id: ArrayId, wanted: Option<u32>) -> Result<u32, Error> {
        let members = &self.by_id[&id].members;
        let Some(index) = wanted.or_else(|| members.next_index()) else {
            return Err(Error::new(
                Errno::EOVERFLOW,
                format_args!("array {id} has run out of indices"),
            ));
        };
        match members.with_index(index) {
            None => Ok(index),
            Some(member) => {
                let cause = format_args!("job {} has the index {index} of array {id} already", member.id);
                Err(Error::new(Errno::EEXIST, cause))
            }
        }
    }

    /// Records the membership that [`place`] has given a job. `now` is on the steady clock.
    pub fn enter(&mut self, job: &NewJob, membership: Membership, t_submit: Timestamp, now: Timestamp) {
        if let Some(Element { array: id, .. }) = membership.element {
            if let Some(submission) = &job.array {
                if !self.by_id.contains_key(&id) {
                    let mut header = Header::new(job.userid, submission.key, job.summary.name.clone(), t_submit);
                    header.bounds = header.bounds.changed_by(submission.bounds);
                    self.put(id, header);
                    self.unsaved.insert(id);
                }
                self.keep_open(job.userid, submission, now);
            } else if self.by_id[&id].has_given_up() {
                // Otherwise a job that is rerun by itself would be canceled at once.
                self.restart_failure_count(id);
            }
        }
        if let Some(displaced) = self.record(job.id, membership) {
            self.displaced.insert(job.id, displaced);
        }
    }

    /// Makes a submission keep its array open. It does so already, unless the array is new or the job manager has
    /// restarted.
    fn keep_open(&mut self, user: UserId, submission: &ArraySubmission, now: Timestamp) {
        if let Ok(Some(id)) = self.target_of(user, submission)
            && self.submissions.note_activity((user, submission.key), id, now)
            && let Some(array) = self.by_id.get_mut(&id)
            && array.header.open.insert(submission.key)
        {
            self.unsaved.insert(id);
        }
    }

    /// Gives a job its place, and returns the job that has lost that.
    fn record(&mut self, id: JobId, Membership { element, replaces }: Membership) -> Option<Displaced> {
        let former = element
            .and_then(|Element { array, index, .. }| self.add_member(array, Member::new(id, index, Progress::NEW)));
        if let Some(former) = former {
            return Some(Displaced::Member(former));
        }
        self.successors.insert(replaces?, id);
        replaces.map(Displaced::Alone)
    }

    /// Returns the job that had the new one's index.
    pub(super) fn add_member(&mut self, array: ArrayId, member: Member) -> Option<Member> {
        let (slot, former) = self.by_id.get_mut(&array)?.add(member);
        self.places.insert(member.id.0, array, slot);
        former
    }

    /// Undoes [`Arrays::enter`], for a job whose submission could not be committed.
    pub(super) fn take_back(&mut self, job: &Job) {
        let former = match self.displaced.remove(&job.id()) {
            Some(Displaced::Member(former)) => Some(former),
            Some(Displaced::Alone(old)) => {
                self.successors.remove(&old);
                None
            }
            None => None,
        };
        let Some(Element { array: id, .. }) = job.element() else {
            return;
        };
        self.places.remove(job.id().0);
        if let Some(array) = self.change(id) {
            array.take_back(job, former);
            if array.members.all().is_empty() {
                self.remove(id);
            }
        }
    }

    /// Stops counting a job of `user`, if it has a place in an array and ended without completing. Returns whether it did.
    pub(super) fn leave_out(&mut self, id: JobId, user: UserId) -> bool {
        let Some((array, slot)) = self.slot_mut(id) else {
            return false;
        };
        let member = array.members.at(slot);
        let applies = member.id == id
            && !member.is_left_out
            && MemberStatus::UNSUCCESSFUL.contains(&member.status())
            && user == array.userid();
        if applies {
            array.members.leave_out(slot);
        }
        applies
    }

    fn restart_failure_count(&mut self, id: ArrayId) {
        if let Some(array) = self.change(id) {
            array.header.failures = 0;
        }
    }

    pub(super) fn open(&mut self, user: UserId, submission: &ArraySubmission, sender: Sender) -> Result<(), Error> {
        let existing = self.target_of(user, submission)?;
        self.submissions.open((user, submission.key), sender, existing);
        if let Some(array) = existing.and_then(|id| self.change(id)) {
            array.set_bounds(array.header.bounds.changed_by(submission.bounds));
            array.header.open.insert(submission.key);
            array.header.failures = 0;
            array.header.is_complete &= matches!(submission.target, ArrayTarget::Rerun(_));
        }
        Ok(())
    }

    /// Ends a submission at its submitter's request, and returns its array.
    pub(super) fn close(
        &mut self,
        user: UserId,
        submission: &ArraySubmission,
        is_complete: bool,
    ) -> Result<Option<ArrayId>, Error> {
        self.submissions.close((user, submission.key));
        let existing = self.target_of(user, submission)?;
        if let Some(array) = existing.and_then(|id| self.change(id)) {
            array.header.open.remove(&submission.key);
            if !matches!(submission.target, ArrayTarget::Rerun(_)) {
                array.header.is_complete = is_complete;
            }
        }
        Ok(existing)
    }

    /// Ends the submissions of a client that has gone. `now` is on the steady clock.
    pub fn disconnect(&mut self, sender: &Sender, now: Timestamp) {
        let ended = self.submissions.disconnect(sender, now);
        self.abandon(ended);
    }

    /// Closes the arrays of submissions that have ended without a word. A sweep among them stays incomplete.
    pub(super) fn abandon(&mut self, submissions: Vec<(SubmissionKey, ArrayId)>) {
        for (key, id) in submissions {
            if let Some(array) = self.change(id) {
                array.header.open.remove(&key);
            }
        }
    }
}
