// SPDX-License-Identifier: MPL-2.0
//! What a ledger keeps of one job. It is bounded: output by its credit, and the rest by the number of tasks.

use std::collections::{BTreeMap, VecDeque};
use std::{iter, mem};

use bytes::Bytes;
use ferroflux_format::{Rank, Timestamp, duration};
use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::shell::{Action, News, Outline, Phase, Series, Tally, TimeLimit};
use serde::{Deserialize, Serialize};

/// So many writers of input are told apart. One that is forgotten may have a piece taken twice.
const MOST_WRITERS: usize = 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Entry {
    /// Whether it waits to be resumed. Until then it takes no order and says nothing.
    pub is_adrift: bool,
    is_lost: bool,
    outline: Option<Box<Outline>>,
    /// The numbered news that is not known to be stored. The last has `last_number`.
    unstored: VecDeque<News>,
    last_number: u64,
    wanted_credits: usize,
    /// What has happened. Rank 0 may hear it any number of times.
    facts: Vec<News>,
    /// What was brought to the last two barriers. Another node may still be in the one that this has left.
    barriers: VecDeque<Tally>,
    has_exit: bool,
    has_failed_exit: bool,
    has_no_tasks: bool,
    done: BTreeMap<Series, u64>,
    /// The series of input among those, the oldest first.
    writers: VecDeque<Series>,
    limit: Option<TimeLimit>,
    /// What the host is to do next for the limit, while that is up to it.
    duty: Option<Duty>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Duty {
    Warn(Timestamp, i32),
    Alarm(Timestamp),
    Kill(Timestamp),
}

impl Entry {
    /// Leaves only the news of its loss.
    pub fn lose(&mut self, news: News) {
        *self = Entry { is_adrift: self.is_adrift, is_lost: true, facts: vec![news], ..Entry::default() };
    }

    /// Takes an order, and gives what is left of it for the step.
    pub fn admit(&mut self, action: Action) -> Option<Action> {
        match action {
            _ if self.is_adrift => return None,
            Action::Once(series, number, action) => {
                if matches!(series, Series::Input(_)) && !self.done.contains_key(&series) {
                    self.writers.push_back(series);
                    let excess = self.writers.len().saturating_sub(MOST_WRITERS);
                    self.writers.drain(..excess).for_each(|oldest| _ = self.done.remove(&oldest));
                }
                let done = self.done.entry(series).or_default();
                return match *action {
                    action if number > *done => {
                        *done = number;
                        Some(action)
                    }
                    // Its writer waits for the answer.
                    Action::Input { .. } => Some(Action::Input { tasks: None, data: Bytes::new(), eof: false }),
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
            Action::Terminate(libc::SIGALRM) if self.limit.is_some() && !self.has_no_tasks => self.note(News::Expired),
            _ => {}
        }
        Some(action)
    }

    /// Keeps news, and gives it back if it is to be sent now.
    pub fn record(&mut self, rank: Rank, mut news: News) -> Option<News> {
        match &mut news {
            News::Reached(Phase::Answer(_), _) => {}
            _ if self.is_lost => return None,
            News::Opened(outline) => self.outline = Some(outline.clone()),
            News::Output(_) | News::Redirect { .. } | News::Log { .. } | News::Name { .. } => {
                self.last_number += 1;
                news = News::Numbered(rank, self.last_number, Box::new(news));
                self.unstored.push_back(news.clone());
            }
            News::WantCredit(_) => self.wanted_credits += 1,
            News::Reached(Phase::Barrier, tally) => {
                tally.barrier = self.barriers.back().map_or(0, |last| last.barrier) + 1;
                self.barriers.drain(..self.barriers.len().saturating_sub(1));
                self.barriers.push_back(tally.clone());
            }
            News::Exited { task, .. } => {
                let failed = task.status != Some(WaitStatus::SUCCESS);
                let is_first_failure = failed && !mem::replace(&mut self.has_failed_exit, true);
                if !mem::replace(&mut self.has_exit, true) || is_first_failure {
                    self.facts.push(news.clone());
                }
            }
            News::Reached(Phase::Finished, _) | News::Spooling(_) => {
                (self.has_no_tasks, self.duty) = (true, None);
                self.facts.push(news.clone());
            }
            News::Failed { .. } | News::Unfinalized(_) => self.note(news.clone()),
            _ => self.facts.push(news.clone()),
        }
        (!self.is_adrift).then_some(news)
    }

    /// Keeps the first fact of its kind.
    fn note(&mut self, fact: News) {
        if !self.facts.iter().any(|other| mem::discriminant(other) == mem::discriminant(&fact)) {
            self.facts.push(fact);
        }
    }

    /// Goes on, and gives all that rank 0 may not have.
    pub fn replay(&mut self, rank: Rank) -> impl Iterator<Item = News> {
        (self.is_adrift, self.duty) = (false, None);
        let barriers = self.barriers.iter().map(|tally| News::Reached(Phase::Barrier, tally.clone()));
        (self.outline.clone().map(News::Opened).into_iter())
            .chain(self.unstored.iter().cloned())
            .chain(iter::repeat_n(News::WantCredit(rank), self.wanted_credits))
            .chain(barriers)
            .chain(self.facts.iter().cloned())
    }

    /// From now on the host keeps the time limit. A warning that was due has been sent by rank 0.
    pub fn take_over_limit(&mut self, now: Timestamp) {
        let Some(TimeLimit { expiration, .. }) = self.limit.filter(|_| !self.has_no_tasks && self.duty.is_none())
        else {
            return;
        };
        let warning = self.outline.as_ref().and_then(|outline| outline.warning);
        self.duty = Some(Duty::Alarm(expiration));
        match warning.map(|(signum, seconds)| (expiration - duration::saturating(seconds), signum)) {
            Some((time, signum)) if time > now => self.duty = Some(Duty::Warn(time, signum)),
            Some(_) => self.note(News::Warned),
            None => {}
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.duty.map(|(Duty::Warn(time, _) | Duty::Alarm(time) | Duty::Kill(time))| time)
    }

    pub fn expire(&mut self, now: Timestamp) -> Option<Action> {
        let (duty, limit) = self.duty.zip(self.limit).filter(|_| self.deadline() <= Some(now))?;
        let (fact, next, action) = match duty {
            Duty::Warn(_, signum) => (News::Warned, Duty::Alarm(limit.expiration), Action::Signal(signum)),
            Duty::Alarm(_) => (News::Expired, Duty::Kill(now + limit.kill_timeout), Action::Terminate(libc::SIGALRM)),
            Duty::Kill(_) => (News::Expired, Duty::Kill(now + limit.kill_timeout), Action::Terminate(libc::SIGKILL)),
        };
        self.note(fact);
        self.duty = Some(next);
        Some(action)
    }
}
