// SPDX-License-Identifier: MPL-2.0
//! What the matcher found for a job, and the way from that to R and back.

mod render;
mod restore;
mod slots;

use smallvec::SmallVec;

use crate::pattern::PartId;
use crate::stock::Take;
use crate::vacancy::Claim;

pub(crate) use render::{render, select, summarize};
pub use restore::RestoreError;
pub(crate) use restore::restore;

/// Why a job has something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Each cell or node is the next unit of this part of the request. It is in R.
    Unit(PartId),
    /// It is in R for another reason.
    Listed,
    /// It is the rest of something that the job holds exclusively: not in R, and not for others.
    Withheld,
}

/// What is taken inside one node.
pub(crate) type Taken = SmallVec<[(Take, Role); 2]>;

/// One thing that a job has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Item {
    pub claim: Claim,
    pub role: Role,
}

/// All that a job has, in the order in which it was taken.
#[derive(Clone, Debug)]
pub(crate) struct Grant {
    pub items: Vec<Item>,
}

impl Grant {
    /// What the job keeps from others.
    pub fn claims(&self) -> impl DoubleEndedIterator<Item = Claim> {
        self.items.iter().map(|item| item.claim).filter(|claim| claim.withholds())
    }

    /// What the job's R has.
    pub fn listed(&self) -> impl Iterator<Item = Claim> {
        self.items.iter().filter(|item| item.role != Role::Withheld).map(|item| item.claim)
    }
}
