// SPDX-License-Identifier: MPL-2.0
//! Orders that a job's hosts answer, and what waits for each answer.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;

use ferroflux_format::Idset;
use ferroflux_service::Caller;
use ferroflux_wire::Empty;
use ferroflux_wire::proto::exec::{ListTasks, TaskList};
use ferroflux_wire::proto::shell::{Action, Order, Tally, Task};
use serde::{Deserialize, Serialize};

use super::job::{Job, Turn};
use super::record::Creditor;
use super::stdio::Writer;

/// A job's open queries, by number.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Queries {
    last: u32,
    #[serde(skip)]
    open: BTreeMap<u32, Open>,
}

struct Open {
    query: Query,
    action: Action,
    /// The ranks that have not answered, and what the others have.
    waiting: Idset,
    tasks: Vec<Task>,
}

pub(super) enum Query {
    Input(Writer),
    Tasks(Caller<ListTasks>),
    /// The shared files have room for more from this host.
    Room(Creditor),
    FilesClosed,
}

impl Job {
    pub(super) fn ask(&mut self, ranks: Idset, action: Action, query: Query, turn: &mut Turn) {
        let ranks = ranks.difference(&self.run.tether.abandoned);
        if ranks.is_empty() {
            return self.resolve(query, Vec::new(), turn);
        }
        let queries = &mut self.run.queries;
        queries.last = queries.last.wrapping_add(1);
        let open = Open { query, action: action.clone(), waiting: ranks.clone(), tasks: Vec::new() };
        queries.open.insert(queries.last, open);
        turn.orders.push(Order { step: self.step(), ranks, query: Some(self.run.queries.last), action });
    }

    pub(super) fn answered(&mut self, number: u32, tally: Tally, turn: &mut Turn) {
        let Entry::Occupied(mut open) = self.run.queries.open.entry(number) else { return };
        open.get_mut().waiting.remove_all(&tally.ranks);
        open.get_mut().tasks.extend(tally.tasks);
        if open.get().waiting.is_empty() {
            let Open { query, tasks, .. } = open.remove();
            self.resolve(query, tasks, turn);
        }
    }

    /// Waits for no answer from some ranks.
    pub(super) fn excuse_from_queries(&mut self, ranks: &Idset, turn: &mut Turn) {
        for number in self.run.queries.open.keys().copied().collect::<Vec<_>>() {
            self.answered(number, Tally { ranks: ranks.clone(), ..Tally::default() }, turn);
        }
    }

    /// Asks again the ranks that have been away.
    pub(super) fn repeat_queries(&self, ranks: &Idset, turn: &mut Turn) {
        for (&number, open) in self.run.queries.open.iter().filter(|(_, open)| !open.waiting.is_disjoint(ranks)) {
            let (ranks, action) = (open.waiting.intersection(ranks), open.action.clone());
            turn.orders.push(Order { step: self.step(), ranks, query: Some(number), action });
        }
    }

    /// Forgets the queries whose answers would say that all earlier writes to the shared files are done.
    pub(super) fn retract_file_queries(&mut self) {
        self.run.queries.open.retain(|_, open| !matches!(open.query, Query::Room(_) | Query::FilesClosed));
    }

    /// Goes on as if every query had been answered. The hosts still do what they were told.
    pub(super) fn drop_queries(&mut self, turn: &mut Turn) {
        for Open { query, .. } in mem::take(&mut self.run.queries.open).into_values() {
            match query {
                // The service is stopping, and its caller is told so.
                Query::Tasks(_) if !self.run.active.is_empty() => {}
                Query::Input(_) if !self.run.active.is_empty() && !self.run.tether.is_whole() => {}
                Query::Room(host) => self.record.owe(Creditor { heard: 0, ..host }),
                Query::FilesClosed if !self.run.tether.is_whole() => self.reopen_shared_files(),
                other => self.resolve(other, Vec::new(), turn),
            }
        }
    }

    fn resolve(&mut self, query: Query, tasks: Vec<Task>, turn: &mut Turn) {
        match query {
            Query::Input(writer) => writer.respond(Ok(Empty), turn),
            Query::Room(host) => self.record.owe(host),
            Query::FilesClosed => self.shared_files_closed(),
            Query::Tasks(caller) => {
                // A task may be listed twice, and then the finish is the later word.
                let by_rank: BTreeMap<u32, Task> =
                    tasks.iter().chain(&self.run.tasks).map(|task| (task.rank, *task)).collect();
                turn.cx.reply(&caller, TaskList { usage: None, tasks: by_rank.into_values().collect() });
            }
        }
    }
}
