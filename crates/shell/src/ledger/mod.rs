// SPDX-License-Identifier: MPL-2.0
//! What a host remembers for the sake of a restart. It has no I/O, so a simulation can use it too.
//!
//! The ledger stands between the broker and the steps. Orders pass through [`Ledger::admit`], which drops those that
//! were done before, and news through [`Ledger::tell`], which keeps what rank 0 may have to hear again. Only the tasks
//! of a jobspec are kept over a restart: those that were added to a job end with their caller's connection.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use entry::Entry;
use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_wire::proto::shell::{
    Action, FollowOrders, Incarnation, Loss, News, Notice, Order, Phase, Resume, StepId,
};
use serde::{Deserialize, Serialize};

/// Internal: the memory of one host. Without an incarnation it keeps nothing, and passes everything on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ledger {
    rank: Rank,
    incarnation: Option<Incarnation>,
    /// Every job that was launched here, until its end is stored.
    entries: BTreeMap<JobId, Entry>,
    /// The other steps that run.
    added: BTreeSet<StepId>,
    #[serde(skip)]
    notices: Vec<Notice>,
}

impl Ledger {
    /// An empty one.
    pub fn new(rank: Rank, incarnation: Option<Incarnation>) -> Ledger {
        let (entries, added, notices) = Default::default();
        Ledger { rank, incarnation, entries, added, notices }
    }

    /// How the host introduces itself to a relay. What was meant for an earlier one is dropped.
    pub fn follow(&mut self) -> FollowOrders {
        self.notices.clear();
        let jobs = self.entries.keys().copied().collect();
        FollowOrders { incarnation: self.incarnation, jobs }
    }

    /// Takes an order from the broker, and gives those that the steps are to obey.
    pub fn admit(&mut self, order: Order) -> Vec<Order> {
        let (step, rank) = (order.step, self.rank);
        if self.incarnation.is_none() {
            return vec![order];
        }
        let action = match order.action {
            Action::Welcome(_) => return self.set_adrift(),
            action if !step.is_main() => {
                self.added.extend(matches!(action, Action::Launch(_)).then_some(step));
                Some(action)
            }
            Action::Resume(resume) => return self.resume(step, resume),
            Action::Forget => self.entries.remove(&step.job).map(|_| Action::Abandon),
            Action::Abandon => {
                self.entries.entry(step.job).or_default().lose(lost(rank, "its tasks were given up"));
                Some(Action::Abandon)
            }
            Action::Launch(_) if self.entries.contains_key(&step.job) => None,
            launch @ Action::Launch(_) => {
                self.entries.insert(step.job, Entry::default());
                Some(launch)
            }
            action => match self.entries.get_mut(&step.job) {
                Some(entry) => entry.admit(action),
                None => Entry::default().admit(action),
            },
        };
        Vec::from_iter(action.map(|action| Order { action, ..order }))
    }

    fn resume(&mut self, step: StepId, Resume { round, launch }: Resume) -> Vec<Order> {
        let mut action = Action::Spool(false);
        let entry = self.entries.entry(step.job).or_insert_with(|| {
            let mut entry = Entry::default();
            match launch {
                Some(launch) => action = Action::Launch(launch),
                None => entry.lose(lost(self.rank, "the shell host has died, or the node has restarted")),
            }
            entry
        });
        let replay = [News::Replaying(self.rank, round)].into_iter().chain(entry.replay(self.rank));
        self.notices.extend(replay.chain([News::Resumed(self.rank, round)]).map(|news| Notice { step, news }));
        vec![own_order(step, action)]
    }

    /// Takes news of a step.
    pub fn tell(&mut self, step: StepId, news: News) {
        let news = match self.entries.get_mut(&step.job).filter(|_| step.is_main()) {
            Some(entry) => entry.record(self.rank, news),
            None => {
                if matches!(news, News::Reached(Phase::Finished, _)) {
                    self.added.remove(&step);
                }
                Some(news)
            }
        };
        self.notices.extend(news.map(|news| Notice { step, news }));
    }

    /// What is to be sent to the broker.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        mem::take(&mut self.notices)
    }

    /// Notes that the broker has gone, and gives the orders that follow from that.
    pub fn detach(&mut self, now: Timestamp) -> Vec<Order> {
        self.entries.values_mut().for_each(|entry| entry.take_over_limit(now));
        self.set_adrift()
    }

    fn set_adrift(&mut self) -> Vec<Order> {
        let added = mem::take(&mut self.added).into_iter().map(|step| own_order(step, Action::Abandon));
        let kept = self.entries.iter_mut().map(|(&job, entry)| {
            entry.is_adrift = true;
            own_order(StepId::main(job), Action::Spool(true))
        });
        added.chain(kept).collect()
    }

    /// When [`Ledger::expire`] has something to do next.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.entries.values().filter_map(Entry::deadline).min()
    }

    /// Keeps the time limits of the jobs that rank 0 can't reach.
    pub fn expire(&mut self, now: Timestamp) -> Vec<Order> {
        let due = self.entries.iter_mut().filter_map(|(&job, entry)| Some((job, entry.expire(now)?)));
        due.map(|(job, action)| own_order(StepId::main(job), action)).collect()
    }
}

fn own_order(step: StepId, action: Action) -> Order {
    Order { step, ranks: Idset::new(), query: None, action }
}

fn lost(rank: Rank, why: &str) -> News {
    News::Lost { ranks: Idset::single(rank.0), cause: Loss::Host(why.to_owned()) }
}
