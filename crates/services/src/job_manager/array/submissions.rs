// SPDX-License-Identifier: MPL-2.0
//! The submissions that keep arrays open.
//!
//! A submission ends when its submitter closes it or disconnects. After a restart the submitter's connection is not
//! known, so there it also ends once no batch has come for [`GRACE`].

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{ArrayId, Timestamp, UserId};
use ferroflux_wire::Sender;
use ferroflux_wire::proto::job_manager::SubmissionKey;

pub const GRACE: Duration = Duration::from_secs(60);

/// A submission's user and key.
pub type SubmissionId = (UserId, SubmissionKey);

/// Whether the submitter is still there. The times are on the steady clock.
enum Presence {
    Connected(Sender),
    /// It is taken to be there until this time.
    Assumed(Timestamp),
    /// It has disconnected. That is remembered until this time, so that a batch which was still on its way does not
    /// open the array again.
    Gone(Timestamp),
}

struct Submission {
    presence: Presence,
    /// The array that it keeps open. A new array is not there before its first job.
    array: Option<ArrayId>,
}

#[derive(Default)]
pub struct Submissions {
    by_id: BTreeMap<SubmissionId, Submission>,
    /// The arrays that submissions have left since the last flush. A submitter may use its key for another array, or
    /// name another when it closes, and the first must not then stay open for ever.
    left: Vec<(SubmissionId, ArrayId)>,
}

impl Submissions {
    pub fn count_of(&self, user: UserId) -> usize {
        self.by_id
            .range((user, SubmissionKey(0))..=(user, SubmissionKey(u64::MAX)))
            .count()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn contains(&self, id: SubmissionId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn open(&mut self, id: SubmissionId, sender: Sender, array: Option<ArrayId>) {
        let presence = Presence::Connected(sender);
        self.close(id);
        self.by_id.insert(id, Submission { presence, array });
    }

    /// Notes that a submission has added to `array`, and returns whether it keeps that open.
    pub fn note_activity(&mut self, id: SubmissionId, array: ArrayId, now: Timestamp) -> bool {
        let submission = self.by_id.entry(id).or_insert(Submission {
            presence: Presence::Assumed(now),
            array: None,
        });
        match &mut submission.presence {
            Presence::Connected(_) => {}
            Presence::Assumed(until) => *until = now + GRACE,
            Presence::Gone(_) => return false,
        }
        if let Some(former) = submission.array.replace(array).filter(|&former| former != array) {
            self.left.push((id, former));
        }
        true
    }

    pub fn close(&mut self, id: SubmissionId) {
        if let Some(array) = self.by_id.remove(&id).and_then(|submission| submission.array) {
            self.left.push((id, array));
        }
    }

    /// Takes the arrays that submissions have left, and have not come back to.
    pub fn take_left(&mut self) -> Vec<(SubmissionKey, ArrayId)> {
        let mut left = Vec::new();
        for (id @ (_, key), array) in self.left.drain(..) {
            if self
                .by_id
                .get(&id)
                .is_none_or(|submission| submission.array != Some(array))
            {
                left.push((key, array));
            }
        }
        left
    }

    /// Ends the submissions of a client that has gone. Returns those that kept an array open.
    pub fn disconnect(&mut self, sender: &Sender, now: Timestamp) -> Vec<(SubmissionKey, ArrayId)> {
        let mut ended = Vec::new();
        for (&(_, key), submission) in &mut self.by_id {
            if matches!(&submission.presence, Presence::Connected(own) if own == sender) {
                submission.presence = Presence::Gone(now + GRACE);
                ended.extend(submission.array.take().map(|array| (key, array)));
            }
        }
        ended
    }

    /// Forgets the submissions whose time is up. Returns those that kept an array open.
    pub fn expire(&mut self, now: Timestamp) -> Vec<(SubmissionKey, ArrayId)> {
        let expired = self.by_id.extract_if(.., |_, submission| match submission.presence {
            Presence::Connected(_) => false,
            Presence::Assumed(until) | Presence::Gone(until) => until <= now,
        });
        expired
            .filter_map(|((_, key), submission)| Some((key, submission.array?)))
            .collect()
    }
}
