// SPDX-License-Identifier: MPL-2.0
//! The resources that the matcher found for a job, and their conversion to R and back.

mod render;
mod restore;
mod slots;

use smallvec::SmallVec;

use crate::free_cells::Take;
use crate::free_resources::ResourceClaim;
use crate::pattern::PartId;

pub(crate) use render::{render, select, summarize};
pub use restore::RestoreError;
pub(crate) use restore::restore;

/// Why a job has something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClaimRole {
    /// Each cell or node is the next unit of this part of the request. It is in R.
    Unit(PartId),
    /// It is in R for another reason.
    Listed,
    /// It is the rest of something that the job holds exclusively: not in R, and not for others.
    Withheld,
}

/// The resources that are taken inside one node.
pub(crate) type Taken = SmallVec<[(Take, ClaimRole); 2]>;

/// One thing that a job has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GrantItem {
    pub claim: ResourceClaim,
    pub role: ClaimRole,
}

/// The resources of a job, in the order in which they were taken.
#[derive(Clone, Debug)]
pub(crate) struct Grant {
    pub items: Vec<GrantItem>,
}

impl Grant {
    /// The claims that keep resources from other jobs.
    pub fn claims(&self) -> impl DoubleEndedIterator<Item = ResourceClaim> {
        self.items
            .iter()
            .map(|item| item.claim)
            .filter(|claim| claim.withholds())
    }

    /// The claims that the job's R lists.
    pub fn listed(&self) -> impl Iterator<Item = ResourceClaim> {
        self.items
            .iter()
            .filter(|item| item.role != ClaimRole::Withheld)
            .map(|item| item.claim)
    }
}
