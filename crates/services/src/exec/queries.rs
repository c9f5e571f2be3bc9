// SPDX-License-Identifier: MPL-2.0
//! Queries: orders that each host answers. A query's purpose `P` is handed back once all hosts have answered.

use std::collections::BTreeMap;

use ferroflux_format::Idset;
use ferroflux_wire::proto::shell::{Action, Contribution, StartedTask, StepId};
use serde::{Deserialize, Serialize};

use super::context::OrderOutbox;

/// The open queries of one job, by number. A reload keeps only the last number, so that late answers match nothing.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Queries<P> {
    last: u32,
    #[serde(skip)]
    open: BTreeMap<u32, OpenQuery<P>>,
}

/// The tasks that hosts have listed in their answers, by step and task rank.
pub(super) type ListedTasks = BTreeMap<(StepId, u32), StartedTask>;

struct OpenQuery<P> {
    purpose: P,
    action: Action,
    /// Each step that was asked, with the ranks that have not answered.
    waiting: Vec<(StepId, Idset)>,
    listed: ListedTasks,
}

impl<P> Default for Queries<P> {
    fn default() -> Self {
        Queries {
            last: 0,
            open: BTreeMap::new(),
        }
    }
}

impl<P> Queries<P> {
    /// Sends `action` to some ranks of some steps. With no ranks the query is complete at once.
    pub fn ask(&mut self, mut targets: Vec<(StepId, Idset)>, action: Action, purpose: P, outbox: &mut OrderOutbox) {
        self.last = self.last.checked_add(1).unwrap_or(1);
        targets.retain(|(_, ranks)| !ranks.is_empty());
        for (step, ranks) in &targets {
            outbox.ask(*step, ranks.clone(), self.last, action.clone());
        }
        let query = OpenQuery {
            purpose,
            action,
            waiting: targets,
            listed: ListedTasks::new(),
        };
        self.open.insert(self.last, query);
    }

    pub fn on_answer(&mut self, step: StepId, number: u32, contribution: Contribution) {
        let Some(query) = self.open.get_mut(&number) else {
            return;
        };
        if let Some((_, waiting)) = query.waiting.iter_mut().find(|(asked, _)| *asked == step) {
            waiting.remove_all(&contribution.ranks);
            query
                .listed
                .extend(contribution.tasks.into_iter().map(|task| ((step, task.rank), task)));
        }
    }

    /// Stops waiting for some ranks, in the queries that `applies` to.
    pub fn stop_waiting_for(&mut self, ranks: &Idset, applies: impl Fn(&P) -> bool) {
        for query in self.open.values_mut().filter(|query| applies(&query.purpose)) {
            for (_, waiting) in &mut query.waiting {
                waiting.remove_all(ranks);
            }
        }
    }

    /// Asks again some ranks that have been away.
    pub fn repeat(&self, ranks: &Idset, outbox: &mut OrderOutbox) {
        for (&number, query) in &self.open {
            for (step, waiting) in query.waiting.iter().filter(|(_, waiting)| !waiting.is_disjoint(ranks)) {
                outbox.ask(*step, waiting.intersection(ranks), number, query.action.clone());
            }
        }
    }

    /// Removes a query that all ranks have answered, and returns its purpose with the tasks that they listed.
    pub fn pop_complete(&mut self) -> Option<(P, ListedTasks)> {
        let is_complete = |query: &OpenQuery<P>| query.waiting.iter().all(|(_, ranks)| ranks.is_empty());
        let (_, query) = self.open.extract_if(.., |_, query| is_complete(query)).next()?;
        Some((query.purpose, query.listed))
    }

    /// Removes the queries that `applies` to, whether they are complete or not.
    pub fn remove(&mut self, applies: impl Fn(&P) -> bool) -> Vec<P> {
        self.open
            .extract_if(.., |_, query| applies(&query.purpose))
            .map(|(_, query)| query.purpose)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::{JobId, Rank};
    use ferroflux_job::AttemptId;

    use super::*;

    #[test]
    fn a_query_is_complete_when_each_rank_has_answered_or_been_excused() {
        let step = StepId::main(AttemptId::first(JobId(1)));
        let (mut queries, mut outbox) = (Queries::default(), OrderOutbox::default());
        queries.ask(vec![(step, Idset::below(3))], Action::Flush, "flush", &mut outbox);
        queries.on_answer(step, 1, Contribution::of(Rank(0)));
        queries.on_answer(StepId { number: 1, ..step }, 1, Contribution::of(Rank(1)));
        queries.stop_waiting_for(&Idset::single(2), |_| true);
        assert!(queries.pop_complete().is_none());

        queries.repeat(&Idset::below(3), &mut outbox);
        let sent: Vec<_> = outbox
            .0
            .iter()
            .map(|order| (order.ranks.to_string(), order.query))
            .collect();
        assert_eq!(sent, [("0-2".to_owned(), Some(1)), ("1".to_owned(), Some(1))]);
        queries.on_answer(step, 1, Contribution::of(Rank(1)));
        assert_eq!(queries.pop_complete().unwrap().0, "flush");
        assert!(queries.pop_complete().is_none());
    }
}
