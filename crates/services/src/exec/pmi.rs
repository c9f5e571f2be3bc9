// SPDX-License-Identifier: MPL-2.0
//! The part of PMI that is common to all nodes of a step: barriers and published names.

use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::Idset;
use ferroflux_pmi::{Code, NameRequest, Names, Request};
use ferroflux_wire::proto::shell::{Action, Blame, News, Series, StepId, Tally};
use serde::{Deserialize, Serialize};

use super::job::Turn;

type Entries = bytes::Bytes;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Pmi {
    pub names: BTreeMap<String, String>,
    /// The ranks that run no task, and so enter no barrier.
    idle: Idset,
    /// What has been brought to each barrier. After a restart the hosts tell of their last two.
    barriers: BTreeMap<u64, Tally>,
    /// The last barrier that has ended, for a node that was away then.
    last: Option<(u64, Entries)>,
    /// The size of what the barriers that have ended gave to every node.
    spread_bytes: u64,
}

impl Pmi {
    /// Takes the entry of some ranks into a barrier of a step that runs on `ranks`. If they bring too much, this
    /// gives the step's failure.
    pub fn enter(&mut self, step: StepId, ranks: &Idset, tally: Tally, turn: &mut Turn) -> Option<News> {
        match &self.last {
            Some((last, pairs)) if tally.barrier == *last => turn.order(step, tally.ranks, leave(*last, pairs.clone())),
            Some((last, _)) if tally.barrier < *last => {}
            _ => {
                let (number, room) = (tally.barrier, Tally::MAX_DATA_SIZE.saturating_sub(self.spread_bytes));
                let gathered = self.barriers.entry(number).or_default();
                // A host that is resumed says it again.
                if !tally.ranks.is_subset(&gathered.ranks) {
                    gathered.merge(tally);
                }
                if gathered.data_size > room {
                    self.barriers.remove(&number);
                    let note = format!("the tasks have put over {} MiB through PMI", Tally::MAX_DATA_SIZE >> 20);
                    return Some(News::Failed { note, exit_code: 1, blame: Blame::Job });
                }
                self.settle(step, ranks, turn);
            }
        }
        None
    }

    /// Whether some ranks are in a barrier that others have not entered.
    pub fn is_in_barrier(&self) -> bool {
        !self.barriers.is_empty()
    }

    pub fn excuse(&mut self, step: StepId, ranks: &Idset, idle: &Idset, turn: &mut Turn) {
        self.idle.insert_all(idle);
        self.settle(step, ranks, turn);
    }

    fn settle(&mut self, step: StepId, ranks: &Idset, turn: &mut Turn) {
        let is_full = |tally: &Tally| ranks.difference(&self.idle).is_subset(&tally.ranks);
        while let Some(number) = self.barriers.iter().find(|(_, tally)| is_full(tally)).map(|(number, _)| *number) {
            let Tally { ranks, data, data_size, .. } = self.barriers.remove(&number).unwrap_or_default();
            self.spread_bytes += data_size;
            let pairs = data.freeze();
            self.barriers.retain(|other, _| *other > number);
            self.last = (number > 0).then(|| (number, pairs.clone()));
            turn.order(step, ranks, leave(number, pairs));
        }
    }

    /// Serves a line of the wire protocol. One that is not new has had its effect, and only lacks its answer.
    pub fn serve_name(&mut self, request: &str, is_new: bool) -> Result<String, i32> {
        let request = match Request::parse(request) {
            Ok(Request::Name(request)) if is_new => request,
            Ok(Request::Name(NameRequest::Publish { service, port })) if self.names.get(&service) == Some(&port) => {
                return Ok(port);
            }
            Ok(Request::Name(NameRequest::Unpublish { .. })) => return Ok(String::new()),
            Ok(Request::Name(lookup @ NameRequest::Lookup { .. })) => lookup,
            _ => return Err(Code::FAIL.0),
        };
        let mut names = Names(mem::take(&mut self.names));
        let result = names.apply(request);
        self.names = names.0;
        result.map_err(|code| code.0)
    }
}

/// Barriers have numbers only where the order may have to be repeated.
fn leave(number: u64, pairs: Entries) -> Action {
    let action = Action::LeaveBarrier(pairs);
    if number > 0 { Action::Once(Series::Barrier, number, Box::new(action)) } else { action }
}
