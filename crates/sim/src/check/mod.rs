// SPDX-License-Identifier: MPL-2.0
//! The checkers, a file for each promise. They share no logic with the product but its parsers.

mod backfill;
mod durability;
mod exclusion;
mod record;
mod survival;

use std::fmt::{self, Display};

pub use backfill::Backfill;
pub use exclusion::may_start;
pub use record::{Records, Stored};

use crate::history::History;
use crate::plan::Shape;

/// What a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// A job whose id was given, and a commit that was answered, are kept.
    Durability,
    /// No job starts twice.
    OneStart,
    /// No resource is held by two jobs.
    OneHolder,
    /// Running jobs outlast their brokers, with the right output, exit code and time limit.
    Survival,
    /// Backfill delays no reservation.
    Backfill,
    /// Every job ends once the faults stop.
    Progress,
    /// No broker panics, or ends without cause.
    Life,
}

impl Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Promise::Durability => "what was acknowledged is kept",
            Promise::OneStart => "no job starts twice",
            Promise::OneHolder => "no resource is held by two jobs",
            Promise::Survival => "running jobs outlast their brokers",
            Promise::Backfill => "backfill delays no reservation",
            Promise::Progress => "every job ends",
            Promise::Life => "no broker ends without cause",
        })
    }
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Which.
    pub promise: Promise,
    /// What showed it.
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(promise: Promise, detail: impl Display) -> Violation {
        Violation { promise, detail: detail.to_string() }
    }
}

/// Holds what the instance has recorded against what happened.
pub fn records(records: &Records, history: &mut History, shape: &Shape) -> Result<(), Violation> {
    durability::commits(records, history)?;
    let jobs = records.jobs.iter().map(|stored| durability::job(stored, history)).collect::<Result<Vec<_>, _>>()?;
    exclusion::records(&jobs)?;
    jobs.iter().try_for_each(|job| survival::job(job, history, shape))
}
