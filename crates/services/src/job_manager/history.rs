// SPDX-License-Identifier: MPL-2.0
//! The few bytes that stay in memory of an inactive job: what dependencies, waiting, purging and `flux job last` need.

use std::collections::{BTreeMap, VecDeque};

use ferroflux_broker::Access;
use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_wire::Error;
use ferroflux_wire::job::{Fold, Outcome};
use ferroflux_wire::proto::job_manager::{self, Ids};
use serde::{Deserialize, Serialize};

use super::Topics;

/// How far a job came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Reach {
    Queued,
    Allocated,
    Started,
}

impl Reach {
    pub fn of(fold: &Fold) -> Reach {
        match (fold.has_started(), fold.was_allocated()) {
            (true, _) => Reach::Started,
            (false, true) => Reach::Allocated,
            (false, false) => Reach::Queued,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Finished {
    pub userid: UserId,
    pub time: Timestamp,
    pub reach: Reach,
    pub outcome: Outcome,
}

impl Finished {
    pub fn of(fold: &Fold, time: Timestamp) -> Finished {
        Finished { userid: fold.userid, time, reach: Reach::of(fold), outcome: fold.outcome.clone() }
    }
}

#[derive(Default)]
pub(super) struct History {
    by_id: BTreeMap<JobId, Finished>,
    /// In the order in which they became inactive.
    order: VecDeque<JobId>,
}

impl History {
    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn get(&self, id: JobId) -> Option<&Finished> {
        self.by_id.get(&id)
    }

    pub fn add(&mut self, id: JobId, finished: Finished) {
        if self.by_id.insert(id, finished).is_none() {
            self.order.push_back(id);
        }
    }

    /// The older the job, the less this costs.
    pub fn remove(&mut self, id: JobId) {
        if self.by_id.remove(&id).is_some() {
            self.order.iter().position(|other| *other == id).map(|position| self.order.remove(position));
        }
    }

    pub fn ids(&self) -> Vec<JobId> {
        self.order.iter().copied().collect()
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = (JobId, &Finished)> {
        self.order.iter().map(|id| (*id, &self.by_id[id]))
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Anyone, |manager, job_manager::History { slice }, caller, _| {
        let user = caller.cred().userid;
        let mut ids = manager.select(|job| job.fold.userid == user && job.recorded);
        ids.extend(manager.history.by_id.iter().filter(|(_, finished)| finished.userid == user).map(|(id, _)| *id));
        ids.sort_by(|a, b| b.cmp(a));
        let invalid =
            || Error::invalid(format_args!("invalid slice {slice:?}: expected [START:STOP] or [START:STOP:STEP]"));
        Ok(Ids { jobs: take_slice(&ids, &slice).ok_or_else(invalid)? })
    });
}

/// The items that Python would select with `slice`.
fn take_slice<T: Copy>(items: &[T], slice: &str) -> Option<Vec<T>> {
    let number = |part: &str| if part.is_empty() { Some(None) } else { part.parse::<i64>().ok().map(Some) };
    let parts: Vec<_> = slice.strip_prefix('[')?.strip_suffix(']')?.split(':').map(number).collect::<Option<_>>()?;
    let (start, stop, step) = match parts[..] {
        [start, stop] | [start, stop, None] => (start, stop, 1),
        [start, stop, Some(step)] if step != 0 => (start, stop, step),
        _ => return None,
    };
    let (length, stride) = (items.len() as i64, usize::try_from(step.unsigned_abs()).ok()?);
    // Going backwards, an index names the gap after its item rather than the one before.
    let gap = |index: i64| {
        (if index < 0 { index + length } else { index }).saturating_add((step < 0).into()).clamp(0, length) as usize
    };
    let (low, high) = if step > 0 { (start, stop) } else { (stop, start) };
    let range = items.get(low.map_or(0, gap)..high.map_or(items.len(), gap)).unwrap_or_default().iter().copied();
    Some(if step > 0 { range.step_by(stride).collect() } else { range.rev().step_by(stride).collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_those_of_python() {
        let cases: [(&str, &[u8]); 10] = [
            ("[:1]", &[0]),
            ("[:]", &[0, 1, 2, 3, 4]),
            ("[-1:]", &[4]),
            ("[1:99:2]", &[1, 3]),
            ("[3:1]", &[]),
            ("[::-1]", &[4, 3, 2, 1, 0]),
            ("[3:0:-2]", &[3, 1]),
            ("[-2:-99:-1]", &[3, 2, 1, 0]),
            ("[9223372036854775807::-9223372036854775808]", &[4]),
            ("[-99::-1]", &[]),
        ];
        for (slice, expected) in cases {
            assert_eq!(take_slice(&[0, 1, 2, 3, 4], slice).as_deref(), Some(expected), "{slice}");
        }
        for bad in ["", "[1]", "[::0]", "[a:]", ":1", "[1:2:3:4]"] {
            assert_eq!(take_slice(&[0], bad), None, "{bad}");
        }
    }
}
