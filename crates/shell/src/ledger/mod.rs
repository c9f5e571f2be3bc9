// SPDX-License-Identifier: MPL-2.0
//! The state that lets a host carry its jobs over a restart of its broker. It has no I/O, so the simulation uses it
//! too.
//!
//! The ledger stands between the broker and the steps. Orders pass through [`Ledger::admit`], which drops those that
//! were done before. Notices pass through [`Ledger::tell`], which keeps those that rank 0 may need again. Only the
//! tasks of a jobspec survive a restart: those that were added to a job end with their caller's connection.

mod entry;
mod leases;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use entry::LedgerEntry;
use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::shell::{
    Action, FollowOrders, Incarnation, Loss, Notice, Order, PROTOCOL, Resume, StepEvent, StepId, StepPhase,
};
use leases::RunLeases;
use serde::{Deserialize, Serialize};

/// Internal: one host's record of its attempts. Without an incarnation it keeps only leases, and passes the rest on.
///
/// An idle host saves it in a file that other releases read too, so the first three fields must stay first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ledger {
    rank: Rank,
    incarnation: Option<Incarnation>,
    /// Every attempt that was launched here, until its end is stored.
    entries: BTreeMap<AttemptId, LedgerEntry>,
    /// The running steps that were added to an attempt.
    added: BTreeSet<StepId>,
    #[serde(skip)]
    leases: RunLeases,
    #[serde(skip)]
    notices: Vec<Notice>,
}

impl Ledger {
    /// An empty one.
    pub fn new(rank: Rank, incarnation: Option<Incarnation>) -> Ledger {
        Ledger {
            rank,
            incarnation,
            entries: BTreeMap::new(),
            added: BTreeSet::new(),
            leases: RunLeases::default(),
            notices: Vec::new(),
        }
    }

    /// The request with which the host introduces itself to a relay. Notices for an earlier relay are dropped.
    pub fn follow(&mut self) -> FollowOrders {
        self.notices.clear();
        let attempts = self.entries.keys().copied().collect();
        FollowOrders {
            versions: PROTOCOL,
            incarnation: self.incarnation,
            attempts,
        }
    }

    /// Takes an order from the broker, and returns the orders for the steps. It may move [`Ledger::deadline`].
    pub fn admit(&mut self, order: Order) -> Vec<Order> {
        let step = order.step;
        let action = match order.action {
            Action::RunUntil(time) => {
                // Rank 0 may have given up an attempt that it has not resumed, and may be running the next one.
                if !self.entries.get(&step.attempt).is_some_and(|entry| entry.awaits_resume) {
                    self.leases.renew(step.attempt, time);
                }
                None
            }
            action if self.incarnation.is_none() => Some(action),
            Action::Welcome(_) => return self.await_resume(),
            action if !step.is_main() => {
                if matches!(action, Action::Launch(_)) {
                    self.added.insert(step);
                }
                Some(action)
            }
            Action::Resume(resume) => return self.resume(step, resume),
            Action::Forget => self.entries.remove(&step.attempt).map(|_| Action::Abandon),
            Action::Abandon => {
                self.entries
                    .entry(step.attempt)
                    .or_default()
                    .lose(lost(self.rank, "its tasks were given up"));
                Some(Action::Abandon)
            }
            // An entry means that the attempt was launched or given up here before.
            Action::Launch(_) if self.entries.contains_key(&step.attempt) => None,
            launch @ Action::Launch(_) => {
                self.entries.insert(step.attempt, LedgerEntry::default());
                Some(launch)
            }
            action => match self.entries.get_mut(&step.attempt) {
                Some(entry) => entry.admit(action),
                None => LedgerEntry::default().admit(action),
            },
        };
        Vec::from_iter(action.map(|action| Order { action, ..order }))
    }

    /// Replays an attempt's notices. If the ledger lacks the attempt, its launch was lost in transit or an earlier host
    /// has died. Rank 0 sends the launch along only in the first case, which it recognizes by the incarnation.
    fn resume(&mut self, step: StepId, Resume { round, launch }: Resume) -> Vec<Order> {
        let is_known = self.entries.contains_key(&step.attempt);
        let entry = self.entries.entry(step.attempt).or_default();
        let mut action = Action::Spool(false);
        match launch {
            _ if is_known => {}
            Some(launch) => action = Action::Launch(launch),
            None => entry.lose(lost(self.rank, "the shell host has died, or the node has restarted")),
        }
        let replay = [StepEvent::Replaying(self.rank, round)]
            .into_iter()
            .chain(entry.replay(self.rank));
        self.notices.extend(
            replay
                .chain([StepEvent::Resumed(self.rank, round)])
                .map(|news| Notice { step, news }),
        );
        vec![own_order(step, action)]
    }

    /// Takes an event of a step.
    pub fn tell(&mut self, step: StepId, news: StepEvent) {
        let news = match self.entries.get_mut(&step.attempt).filter(|_| step.is_main()) {
            Some(entry) => entry.record(self.rank, news),
            None => {
                if matches!(news, StepEvent::Reached(StepPhase::Finished, _)) {
                    self.added.remove(&step);
                }
                Some(news)
            }
        };
        self.notices.extend(news.map(|news| Notice { step, news }));
    }

    /// Takes the notices that are to be sent to the broker.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        mem::take(&mut self.notices)
    }

    /// Notes that the broker has gone, and returns the orders that follow from that.
    pub fn detach(&mut self, now: Timestamp) -> Vec<Order> {
        for entry in self.entries.values_mut() {
            entry.take_over_limit(now);
        }
        self.await_resume()
    }

    /// Ends the added steps, and makes the others spool their output until they are resumed.
    fn await_resume(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        for step in mem::take(&mut self.added) {
            orders.push(own_order(step, Action::Abandon));
        }
        for (&attempt, entry) in &mut self.entries {
            entry.awaits_resume = true;
            orders.push(own_order(StepId::main(attempt), Action::Spool(true)));
        }
        orders
    }

    /// When [`Ledger::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.entries
            .values()
            .filter_map(LedgerEntry::deadline)
            .chain(self.leases.deadline())
            .min()
    }

    /// Returns the orders that enforce leases, and the time limits of the jobs that rank 0 can't reach.
    pub fn expire(&mut self, now: Timestamp) -> Vec<Order> {
        let limits = self
            .entries
            .iter_mut()
            .filter_map(|(&attempt, entry)| Some((attempt, entry.expire(now)?)));
        let due = limits.chain(self.leases.expire(now));
        due.map(|(attempt, action)| own_order(StepId::main(attempt), action))
            .collect()
    }
}

fn own_order(step: StepId, action: Action) -> Order {
    Order {
        step,
        ranks: Idset::new(),
        query: None,
        action,
    }
}

fn lost(rank: Rank, why: &str) -> StepEvent {
    StepEvent::Lost {
        ranks: Idset::single(rank.0),
        cause: Loss::Host(why.to_owned()),
    }
}
