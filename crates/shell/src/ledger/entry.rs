// SPDX-License-Identifier: MPL-2.0
//! The ledger's entry for one attempt. Its size is bounded: output by its credit, and the rest by the number of tasks.

use std::collections::{BTreeMap, VecDeque};
use std::{iter, mem};

use bytes::Bytes;
use ferroflux_format::{Rank, Timestamp, duration};
use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::shell::{Action, Contribution, Series, StepEvent, StepInfo, StepPhase, TimeLimit};
use serde::{Deserialize, Serialize};

/// How many writers of input are tracked. If one that has been forgotten repeats a piece, the tasks get it twice.
const MAX_WRITERS: usize = 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LedgerEntry {
    /// Whether it waits to be resumed. Until then it takes no order and sends no notice.
    pub awaits_resume: bool,
    is_lost: bool,
    outline: Option<Box<StepInfo>>,
    /// The numbered events that rank 0 has not confirmed as stored. The last has `last_number`.
    unstored: VecDeque<StepEvent>,
    last_number: u64,
    wanted_credits: usize,
    /// The events that can safely be sent to rank 0 any number of times.
    facts: Vec<StepEvent>,
    /// The contributions to the last two barriers. Another node may still be in the one that this has left.
    barriers: VecDeque<Contribution>,
    has_exit: bool,
    has_failed_exit: bool,
    has_no_tasks: bool,
    /// The number of the last order that was done in each series.
    done: BTreeMap<Series, u64>,
    /// The series of input among those, the oldest first.
    writers: VecDeque<Series>,
    limit: Option<TimeLimit>,
    /// The next action for the time limit, while the host enforces it.
    limit_action: Option<LimitAction>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum LimitAction {
    Warn(Timestamp, i32),
    Alarm(Timestamp),
    Kill(Timestamp),
}

impl LedgerEntry {
    /// Replaces the entry's content with the event that reports its loss.
    pub fn lose(&mut self, news: StepEvent) {
        *self = LedgerEntry {
            awaits_resume: self.awaits_resume,
            is_lost: true,
            facts: vec![news],
            ..LedgerEntry::default()
        };
    }

    /// Takes an order, and returns the action that the step should take, if any.
    pub fn admit(&mut self, action: Action) -> Option<Action> {
        match action {
            _ if self.awaits_resume => return None,
            Action::Once(series, number, action) => {
                if matches!(series, Series::Input(_)) && !self.done.contains_key(&series) {
                    self.writers.push_back(series);
                    let excess = self.writers.len().saturating_sub(MAX_WRITERS);
                    for oldest in self.writers.drain(..excess) {
                        self.done.remove(&oldest);
                    }
                }
                let done = self.done.entry(series).or_default();
                return match *action {
                    action if number > *done => {
                        *done = number;
                        Some(action)
                    }
                    // The writer of a repeated piece still waits for an answer, so the step gets an empty one.
                    Action::Input { .. } => Some(Action::Input {
                        tasks: None,
                        data: Bytes::new(),
                        eof: false,
                    }),
                    _ => None,
                };
            }
            Action::Stored(number) => {
                let left = usize::try_from(self.last_number.saturating_sub(number)).unwrap_or(usize::MAX);
                self.unstored.drain(..self.unstored.len().saturating_sub(left));
                return None;
            }
            Action::Limit(limit) => {
                self.limit = limit;
                return None;
            }
            Action::Credit => self.wanted_credits = self.wanted_credits.saturating_sub(1),
            // Rank 0 may be killed before it has stored why it ends the job.
            Action::Terminate(libc::SIGALRM) if self.limit.is_some() && !self.has_no_tasks => {
                self.note(StepEvent::Expired)
            }
            _ => {}
        }
        Some(action)
    }

    /// Records an event, and returns it if it is to be sent now.
    pub fn record(&mut self, rank: Rank, mut news: StepEvent) -> Option<StepEvent> {
        match &mut news {
            StepEvent::Reached(StepPhase::Answer(_), _) => {}
            _ if self.is_lost => return None,
            StepEvent::Opened(outline) => self.outline = Some(outline.clone()),
            StepEvent::Output(_) | StepEvent::Redirect { .. } | StepEvent::Log { .. } | StepEvent::Name { .. } => {
                self.last_number += 1;
                news = StepEvent::Numbered(rank, self.last_number, Box::new(news));
                self.unstored.push_back(news.clone());
            }
            StepEvent::WantCredit(_) => self.wanted_credits += 1,
            StepEvent::Reached(StepPhase::Barrier, contribution) => {
                contribution.barrier = self.barriers.back().map_or(0, |last| last.barrier) + 1;
                self.barriers.drain(..self.barriers.len().saturating_sub(1));
                self.barriers.push_back(contribution.clone());
            }
            StepEvent::Exited { task, .. } => {
                let failed = task.status != Some(WaitStatus::SUCCESS);
                let is_first_failure = failed && !mem::replace(&mut self.has_failed_exit, true);
                if !mem::replace(&mut self.has_exit, true) || is_first_failure {
                    self.facts.push(news.clone());
                }
            }
            StepEvent::Reached(StepPhase::Finished, _) | StepEvent::Spooling(_) => {
                self.has_no_tasks = true;
                self.limit_action = None;
                self.facts.push(news.clone());
            }
            StepEvent::Failed { .. } | StepEvent::Unfinalized(_) => self.note(news.clone()),
            _ => self.facts.push(news.clone()),
        }
        (!self.awaits_resume).then_some(news)
    }

    /// Keeps the first fact of its kind.
    fn note(&mut self, fact: StepEvent) {
        if !self
            .facts
            .iter()
            .any(|other| mem::discriminant(other) == mem::discriminant(&fact))
        {
            self.facts.push(fact);
        }
    }

    /// Resumes the attempt, and returns every event that rank 0 may have missed.
    pub fn replay(&mut self, rank: Rank) -> impl Iterator<Item = StepEvent> {
        self.awaits_resume = false;
        self.limit_action = None;
        let barriers = self
            .barriers
            .iter()
            .map(|contribution| StepEvent::Reached(StepPhase::Barrier, contribution.clone()));
        (self.outline.clone().map(StepEvent::Opened).into_iter())
            .chain(self.unstored.iter().cloned())
            .chain(iter::repeat_n(StepEvent::WantCredit(rank), self.wanted_credits))
            .chain(barriers)
            .chain(self.facts.iter().cloned())
    }

    /// From now on the host enforces the time limit. A warning that was due has been sent by rank 0.
    pub fn take_over_limit(&mut self, now: Timestamp) {
        let Some(TimeLimit { expiration, .. }) =
            self.limit.filter(|_| !self.has_no_tasks && self.limit_action.is_none())
        else {
            return;
        };
        let warning = self.outline.as_ref().and_then(|outline| outline.warning);
        self.limit_action = Some(LimitAction::Alarm(expiration));
        match warning.map(|(signum, seconds)| (expiration - duration::saturating(seconds), signum)) {
            Some((time, signum)) if time > now => self.limit_action = Some(LimitAction::Warn(time, signum)),
            Some(_) => self.note(StepEvent::Warned),
            None => {}
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.limit_action
            .map(|(LimitAction::Warn(time, _) | LimitAction::Alarm(time) | LimitAction::Kill(time))| time)
    }

    pub fn expire(&mut self, now: Timestamp) -> Option<Action> {
        let (limit_action, limit) = self
            .limit_action
            .zip(self.limit)
            .filter(|_| self.deadline() <= Some(now))?;
        let (fact, next, action) = match limit_action {
            LimitAction::Warn(_, signum) => (
                StepEvent::Warned,
                LimitAction::Alarm(limit.expiration),
                Action::Signal(signum),
            ),
            LimitAction::Alarm(_) => (
                StepEvent::Expired,
                LimitAction::Kill(now + limit.kill_timeout),
                Action::Terminate(libc::SIGALRM),
            ),
            LimitAction::Kill(_) => (
                StepEvent::Expired,
                LimitAction::Kill(now + limit.kill_timeout),
                Action::Terminate(libc::SIGKILL),
            ),
        };
        self.note(fact);
        self.limit_action = Some(next);
        Some(action)
    }
}
