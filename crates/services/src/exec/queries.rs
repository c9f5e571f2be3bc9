// SPDX-License-Identifier: MPL-2.0
//! Orders that a job's hosts answer, and what waits for each answer.

use std::collections::BTreeMap;
use std::mem;

use ferroflux_broker::Caller;
use ferroflux_format::{Idset, Rank};
use ferroflux_wire::Empty;
use ferroflux_wire::proto::exec::{ListTasks, TaskList};
use ferroflux_wire::proto::shell::{Action, Order, Task};
use serde::{Deserialize, Serialize};

use super::job::{Job, Turn};
use super::stdio::Writer;

/// A job's open queries, by number.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Queries {
    last: u32,
    #[serde(skip)]
    open: BTreeMap<u32, Query>,
}

pub(super) enum Query {
    Input(Writer),
    Tasks(Caller<ListTasks>),
    /// The shared files have room for more from this host.
    Room(Rank),
    FilesClosed,
}

impl Job {
    pub(super) fn ask(&mut self, ranks: Idset, action: Action, query: Query, turn: &mut Turn) {
        if ranks.is_empty() {
            return self.resolve(query, Vec::new(), turn);
        }
        let queries = &mut self.run.queries;
        queries.last = queries.last.wrapping_add(1);
        queries.open.insert(queries.last, query);
        turn.orders.push(Order { step: self.step(), ranks, query: Some(self.run.queries.last), action });
    }

    pub(super) fn answered(&mut self, number: u32, tasks: Vec<Task>, turn: &mut Turn) {
        if let Some(query) = self.run.queries.open.remove(&number) {
            self.resolve(query, tasks, turn);
        }
    }

    /// Goes on as if every query had been answered. The hosts still do what they were told.
    pub(super) fn drop_queries(&mut self, turn: &mut Turn) {
        for query in mem::take(&mut self.run.queries.open).into_values() {
            match query {
                // The service is stopping, and its caller is told so.
                Query::Tasks(_) if !self.run.active.is_empty() => {}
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
                turn.cx.reply(&caller, TaskList { tasks: by_rank.into_values().collect() });
            }
        }
    }
}
