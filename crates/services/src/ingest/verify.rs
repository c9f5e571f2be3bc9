// SPDX-License-Identifier: MPL-2.0
//! Checks signatures, which means asking MUNGE, on another thread.
//!
//! Each user has a queue of their own, and the users take turns, so nobody waits for many signatures of another's and
//! the owner's unsigned jobs wait for none. One turn runs at a time: a MUNGE that hangs then holds only one thread.

use std::collections::VecDeque;
use std::time::SystemTime;

use bytes::Bytes;
use ferroflux_format::UserId;
use ferroflux_service::Context;
use ferroflux_sign::{Purpose, SignError};
use ferroflux_wire::Error;

use super::submission::Submission;
use super::{Ingest, log_denial};

/// The most signatures in one turn.
const TURN: usize = 64;

/// The submissions of one user that have signatures to check.
struct UserQueue {
    user: UserId,
    /// Each with the jobs that are still to be checked: their indexes in it, and their J.
    submissions: VecDeque<(Submission, VecDeque<(usize, Bytes)>)>,
}

/// The users' queues. A guest's share of the service bounds each.
#[derive(Default)]
pub struct Verifier {
    /// While `is_busy`, it is the turn of the first.
    queues: VecDeque<UserQueue>,
    is_busy: bool,
}

impl Verifier {
    pub fn is_idle(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn push(&mut self, user: UserId, submission: Submission, envelopes: VecDeque<(usize, Bytes)>) {
        match self.queues.iter_mut().find(|queue| queue.user == user) {
            Some(queue) => queue.submissions.push_back((submission, envelopes)),
            None => self.queues.push_back(UserQueue {
                user,
                submissions: [(submission, envelopes)].into(),
            }),
        }
    }
}

/// Gives the time at which each good signature expires. The site's settings are read each time, so a change to them
/// needs no reload.
fn verify(envelopes: &[Bytes], owner: UserId) -> Vec<Result<SystemTime, SignError>> {
    let settings = ferroflux_sign::SignSettings::load();
    let one = |envelope: &Bytes| {
        let settings = settings.as_ref().map_err(Clone::clone)?;
        settings
            .verify(envelope, Purpose::Job, owner, SystemTime::now())
            .map(|verified| verified.expires)
    };
    envelopes.iter().map(one).collect()
}

impl Ingest {
    /// Begins the next turn, unless one is under way.
    pub(super) fn verify_next(&mut self, cx: &mut Context<Self>) {
        let Some(queue) = self.verifier.queues.front().filter(|_| !self.verifier.is_busy) else {
            return;
        };
        let unchecked = queue.submissions.iter().flat_map(|(_, envelopes)| envelopes);
        let (envelopes, owner): (Vec<_>, _) = (unchecked.take(TURN).map(|(_, j)| j.clone()).collect(), self.owner);
        self.verifier.is_busy = true;
        cx.offload(move || verify(&envelopes, owner), Ingest::end_turn);
    }

    fn end_turn(&mut self, verdicts: Vec<Result<SystemTime, SignError>>, cx: &mut Context<Self>) {
        self.verifier.is_busy = false;
        let Some(mut queue) = self.verifier.queues.pop_front() else {
            return;
        };
        for verdict in verdicts {
            let Some((submission, envelopes)) = queue.submissions.front_mut() else {
                break;
            };
            let Some((index, _)) = envelopes.pop_front() else { break };
            match verdict {
                // The owner's jobs start without the IMP, so nothing looks at their signatures again.
                Ok(_) if queue.user == self.owner => {}
                Ok(expires) => submission.limit_job(index, expires),
                Err(cause) => {
                    let error = Error::denied(cause);
                    log_denial(queue.user, [&error], cx);
                    submission.refuse_job(index, error);
                }
            }
            if let Some((submission, _)) = queue.submissions.pop_front_if(|(_, envelopes)| envelopes.is_empty()) {
                self.check_feasibility(submission, cx);
            }
        }
        if !queue.submissions.is_empty() {
            self.verifier.queues.push_back(queue);
        }
    }
}
