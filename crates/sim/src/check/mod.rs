// SPDX-License-Identifier: MPL-2.0
//! The checkers, a file for each promise. They share no logic with the product but its parsers.

mod arrays;
mod backfill;
mod durability;
mod exclusion;
mod record;
mod retries;
mod survival;

use std::fmt::{self, Display};

pub use backfill::Backfill;
pub use exclusion::{may_run, may_start};
pub use record::{Records, StoredJob};

use crate::history::History;
use crate::plan::Shape;

/// A promise that a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// A job whose id was given, and a commit that was answered, are kept.
    Durability,
    /// No attempt starts twice.
    OneStart,
    /// No two attempts of a job run at once.
    NoOverlap,
    /// A job runs again when it should, and only then.
    Retries,
    /// An array keeps within its bounds, and its dependents wait for all of it.
    Bounds,
    /// Only a job that did not complete is replaced, and only once.
    Reruns,
    /// Only a faulty node is drained.
    Drains,
    /// No resource is held by two jobs.
    OneHolder,
    /// Running jobs outlast their brokers, with the right output, exit code and time limit.
    Survival,
    /// Backfill delays no reservation.
    Backfill,
    /// Every job ends once the faults stop.
    Progress,
    /// The counts and indexes of each service agree with the state that they are derived from.
    Invariants,
    /// No broker panics, or ends without cause.
    Life,
}

impl Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Promise::Durability => "what was acknowledged is kept",
            Promise::OneStart => "no attempt starts twice",
            Promise::NoOverlap => "no two attempts of a job overlap",
            Promise::Retries => "a job runs again when it should, and only then",
            Promise::Bounds => "an array keeps its bounds",
            Promise::Reruns => "nothing is run again twice",
            Promise::Drains => "only a faulty node is drained",
            Promise::Invariants => "the state of each service is consistent",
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
    /// Which promise.
    pub promise: Promise,
    /// The evidence.
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(promise: Promise, detail: impl Display) -> Violation {
        Violation {
            promise,
            detail: detail.to_string(),
        }
    }
}

/// Compares the instance's records with what really happened.
pub fn records(records: &Records, history: &mut History, shape: &Shape) -> Result<(), Violation> {
    durability::commits(records, history)?;
    let jobs = records
        .jobs
        .iter()
        .map(|stored| durability::job(stored, history))
        .collect::<Result<Vec<_>, _>>()?;
    exclusion::records(&jobs)?;
    arrays::records(&jobs, history)?;
    for job in &jobs {
        survival::job(job, history, shape)?;
        retries::job(job, history)?;
    }
    Ok(())
}
