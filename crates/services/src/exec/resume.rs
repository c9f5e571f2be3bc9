// SPDX-License-Identifier: MPL-2.0
//! Which hosts of a job are away, and which are resending their events after they came back.
//!
//! Messages to or from a node may be lost when it goes away. When it is back its host is resumed: it resends all events
//! that are not known to be stored, and gets the orders that still matter again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::proto::shell::{Action, Launch, Resume, StepId};
use serde::{Deserialize, Serialize};

use super::context::OrderOutbox;

/// How many signals are kept for nodes that are away.
const MAX_MISSED_SIGNALS: usize = 64;
/// If a timer fires later than this after its deadline, the broker itself was stalled.
const STALL: Duration = Duration::from_millis(500);

/// The state of one job's hosts in a resumable instance.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ResumeState {
    /// The launch, for a host that has missed it. It is kept until every rank has started.
    pub launch: Option<Arc<Launch>>,
    /// The ranks whose tasks have exited, but whose output is still to come.
    pub spooling: Idset,
    /// The time limit that the hosts know of.
    pub told_expiration: Option<Timestamp>,
    /// When this service reattached the job after a restart, if it did.
    pub reattached_at: Option<Timestamp>,
    absences: Vec<Absence>,
    replays: BTreeMap<Rank, Replay>,
    last_round: u32,
    missed_signals: Vec<(Idset, i32)>,
}

/// Ranks that went away together, and that the job waits for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Absence {
    pub ranks: Idset,
    pub since: Timestamp,
    /// Whether they have not been seen to fail, and may only be slow to start.
    pub is_starting: bool,
}

/// A host's resending of its events, which a [`Resume`] asks for. `round` tells it from the answer to an earlier one.
#[derive(Serialize, Deserialize)]
struct Replay {
    round: u32,
    has_begun: bool,
}

impl ResumeState {
    pub fn away(&self) -> Idset {
        self.absences
            .iter()
            .fold(Idset::new(), |ranks, absence| ranks.union(&absence.ranks))
    }

    pub fn replaying(&self) -> Idset {
        self.replays.keys().copied().collect()
    }

    /// Whether no host is away or still resending its events.
    pub fn is_in_sync(&self) -> bool {
        self.absences.is_empty() && self.replays.is_empty()
    }

    /// Whether all tasks on `active` may have ended without rank 0 having heard of it.
    pub fn may_have_ended(&self, active: &Idset) -> bool {
        !(self.is_in_sync() && self.spooling.is_disjoint(active))
            && active.is_subset(&self.away().union(&self.replaying()).union(&self.spooling))
    }

    /// Whether a rank has been told to resend its events and has not begun. Its events are ignored until then, since
    /// some before them may be missing.
    pub fn will_repeat(&self, rank: Rank) -> bool {
        self.replays.get(&rank).is_some_and(|replay| !replay.has_begun)
    }

    /// The ranks for which [`ResumeState::will_repeat`] holds.
    pub fn repeating(&self) -> Idset {
        self.replays
            .keys()
            .copied()
            .filter(|&rank| self.will_repeat(rank))
            .collect()
    }

    pub fn begin_replay(&mut self, rank: Rank, round: u32) {
        if let Some(replay) = self.replays.get_mut(&rank) {
            replay.has_begun |= replay.round == round;
        }
    }

    pub fn end_replay(&mut self, rank: Rank, round: u32) {
        if self.replays.get(&rank).is_some_and(|replay| replay.round == round) {
            self.replays.remove(&rank);
        }
    }

    pub fn wait_for(&mut self, ranks: Idset, since: Timestamp, is_starting: bool) {
        let ranks = ranks.difference(&self.away());
        if !ranks.is_empty() {
            self.replays.retain(|rank, _| !ranks.contains(rank.0));
            self.absences.push(Absence {
                ranks,
                since,
                is_starting,
            });
        }
    }

    pub fn stop_waiting(&mut self, ranks: &Idset) {
        for absence in &mut self.absences {
            absence.ranks.remove_all(ranks);
        }
        self.absences.retain(|absence| !absence.ranks.is_empty());
        self.replays.retain(|rank, _| !ranks.contains(rank.0));
    }

    /// Tells the hosts of `ranks` to resend their events. Those in `may_launch` launch the job if they don't know it.
    pub fn send_resume(&mut self, step: StepId, ranks: &Idset, may_launch: Idset, outbox: &mut OrderOutbox) {
        self.last_round = self.last_round.wrapping_add(1);
        let round = self.last_round;
        self.replays.extend(ranks.ranks().map(|rank| {
            (
                rank,
                Replay {
                    round,
                    has_begun: false,
                },
            )
        }));
        outbox.send(
            step,
            ranks.difference(&may_launch),
            Action::Resume(Resume { round, launch: None }),
        );
        outbox.send(
            step,
            may_launch,
            Action::Resume(Resume {
                round,
                launch: self.launch.clone(),
            }),
        );
    }

    /// Keeps a signal for the ranks that are away.
    pub fn hold_signal(&mut self, signum: i32) {
        if !self.absences.is_empty() {
            self.missed_signals
                .drain(..self.missed_signals.len().saturating_sub(MAX_MISSED_SIGNALS));
            self.missed_signals.push((self.away(), signum));
        }
    }

    pub fn send_missed_signals(&mut self, step: StepId, ranks: &Idset, outbox: &mut OrderOutbox) {
        for (missed, signum) in &mut self.missed_signals {
            outbox.send(step, missed.intersection(ranks), Action::Signal(*signum));
            missed.remove_all(ranks);
        }
        self.missed_signals.retain(|(missed, _)| !missed.is_empty());
    }

    /// When the next node that is away is given up, where `deadline` gives that time for one absence.
    pub fn next_deadline(&self, deadline: impl Fn(&Absence) -> Option<Timestamp>) -> Option<Timestamp> {
        self.absences.iter().filter_map(deadline).min()
    }

    /// The ranks that have been away for too long, as one absence that began when the last of them went.
    pub fn overdue(&mut self, now: Timestamp, deadline: impl Fn(&Absence) -> Option<Timestamp>) -> Option<Absence> {
        let mut overdue = Absence {
            ranks: Idset::new(),
            since: Timestamp::ZERO,
            is_starting: false,
        };
        for absence in &mut self.absences {
            // A broker that was stalled could not have heard of a host that has started meanwhile, so it waits again.
            if absence.is_starting && deadline(absence).is_some_and(|time| now.since(time) > STALL) {
                absence.since = now;
            }
            if deadline(absence).is_some_and(|time| time <= now) {
                overdue.ranks.insert_all(&absence.ranks);
                overdue.since = overdue.since.max(absence.since);
            }
        }
        (!overdue.ranks.is_empty()).then_some(overdue)
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::JobId;
    use ferroflux_job::AttemptId;

    use super::*;

    fn step() -> StepId {
        StepId::main(AttemptId::first(JobId(1)))
    }

    #[test]
    fn only_the_answer_to_the_last_resume_counts() {
        let (mut state, mut outbox, rank) = (ResumeState::default(), OrderOutbox::default(), Rank(1));
        for _ in 0..2 {
            state.send_resume(step(), &Idset::single(1), Idset::new(), &mut outbox);
        }
        state.begin_replay(rank, 1);
        state.end_replay(rank, 1);
        assert!(state.will_repeat(rank) && state.may_have_ended(&Idset::single(1)));
        assert!(!state.may_have_ended(&Idset::below(2)));
        state.begin_replay(rank, 2);
        assert!(!state.will_repeat(rank) && !state.is_in_sync());
        state.end_replay(rank, 2);
        assert!(state.is_in_sync());
    }

    #[test]
    fn a_signal_reaches_each_rank_that_was_away_once() {
        let (mut state, mut outbox) = (ResumeState::default(), OrderOutbox::default());
        state.wait_for(Idset::below(2), Timestamp::ZERO, false);
        state.hold_signal(libc::SIGUSR1);
        for ranks in ["1-2", "0-2", "0-2"] {
            state.send_missed_signals(step(), &ranks.parse().unwrap(), &mut outbox);
        }
        assert_eq!(
            outbox.0.iter().map(|order| order.ranks.to_string()).collect::<Vec<_>>(),
            ["1", "0"]
        );
    }

    #[test]
    fn a_stalled_broker_gives_up_no_host_that_may_be_starting() {
        let (mut state, at) = (ResumeState::default(), Timestamp::from_secs);
        let deadline = |absence: &Absence| Some(absence.since + Duration::from_secs(10));
        state.wait_for(Idset::single(1), at(0), false);
        state.wait_for(Idset::single(2), at(0), true);
        assert!(state.overdue(at(9), deadline).is_none());
        assert_eq!(state.overdue(at(15), deadline).unwrap().ranks, Idset::single(1));
        state.stop_waiting(&Idset::single(1));
        assert_eq!(state.next_deadline(deadline), Some(at(25)));
    }
}
