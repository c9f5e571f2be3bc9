// SPDX-License-Identifier: MPL-2.0
//! The present jobs of one array, and their tallies. A job costs 16 bytes here.
//!
//! Each index has a *slot*, its place in the order of submission. A job that replaces another takes over that slot.

use ferroflux_format::JobId;
use ferroflux_job::{JobRecord, Outcome, State};
use ferroflux_wire::proto::job_manager::{MemberStatus, Tallies};
use serde::{Deserialize, Serialize};

use super::runs::RunMap;
use crate::job_manager::check_count;
use crate::job_manager::history::FurthestStage;

pub type Slot = u32;

/// How far a job has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress(pub MemberStatus, pub FurthestStage);

impl Progress {
    pub const NEW: Progress = Progress(MemberStatus::Pending, FurthestStage::Queued);

    pub fn of(job: &JobRecord) -> Progress {
        let status = match job.state() {
            State::Inactive => job.outcome().result().into(),
            _ if job.attempt().is_some() => MemberStatus::Running,
            _ => MemberStatus::Pending,
        };
        Progress(status, FurthestStage::of(job))
    }

    pub fn ended(reach: FurthestStage, outcome: &Outcome) -> Progress {
        Progress(outcome.result().into(), reach)
    }

    /// Whether it counts towards `max-fails`.
    pub fn is_failure(self) -> bool {
        matches!(self.0, MemberStatus::Failed | MemberStatus::Timeout)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: JobId,
    pub index: u32,
    pub progress: Progress,
    /// Whether it did not complete and its sweep no longer has it. It then keeps its index, but is not counted.
    pub is_left_out: bool,
}

const _: () = assert!(size_of::<Member>() <= 16);

impl Member {
    pub fn new(id: JobId, index: u32, progress: Progress) -> Member {
        Member {
            id,
            index,
            progress,
            is_left_out: false,
        }
    }

    pub fn status(self) -> MemberStatus {
        self.progress.0
    }
}

/// The counts from which listings and dependencies are answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub tallies: Tallies,
    /// The jobs that have started.
    pub started: u64,
    /// The jobs that have ended without starting.
    pub never_started: u64,
    /// The jobs that were given resources, and have ended without completing.
    pub ran_and_failed: u64,
}

impl Counts {
    fn adjust(&mut self, member: Member, by: i64) {
        if member.is_left_out {
            return;
        }
        let Progress(status, reach) = member.progress;
        let adjust = |count: &mut u64| *count = count.wrapping_add_signed(by);
        adjust(match status {
            MemberStatus::Pending => &mut self.tallies.pending,
            MemberStatus::Running => &mut self.tallies.running,
            MemberStatus::Completed => &mut self.tallies.completed,
            MemberStatus::Failed => &mut self.tallies.failed,
            MemberStatus::Timeout => &mut self.tallies.timeout,
            MemberStatus::Canceled => &mut self.tallies.canceled,
        });
        if reach == FurthestStage::Started {
            adjust(&mut self.started);
        } else if !status.is_active() {
            adjust(&mut self.never_started);
        }
        if reach != FurthestStage::Queued && MemberStatus::UNSUCCESSFUL.contains(&status) {
            adjust(&mut self.ran_and_failed);
        }
    }
}

#[derive(Default)]
pub struct Members {
    slots: Vec<Member>,
    /// The slot of each index.
    by_index: RunMap<()>,
    counts: Counts,
}

impl Members {
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// All of them, by slot.
    pub fn all(&self) -> &[Member] {
        &self.slots
    }

    pub fn slot_of(&self, index: u32) -> Option<Slot> {
        Some(self.by_index.get(index.into())?.1)
    }

    pub fn at(&self, slot: Slot) -> Member {
        self.slots[slot as usize]
    }

    pub fn with_index(&self, index: u32) -> Option<Member> {
        Some(self.at(self.slot_of(index)?))
    }

    /// Those whose index is at least `from`, by index.
    pub fn iter_from(&self, from: u32) -> impl Iterator<Item = Member> {
        self.by_index.iter_from(from.into()).map(|(_, slot)| self.at(slot))
    }

    /// The index above the highest, unless there is none.
    pub fn next_index(&self) -> Option<u32> {
        self.by_index.last_key().map_or(0, |last| last + 1).try_into().ok()
    }

    /// Gives a job its index. Returns its slot, and the job that had the index.
    pub fn put(&mut self, member: Member) -> (Slot, Option<Member>) {
        if let Some(slot) = self.slot_of(member.index) {
            return (slot, Some(self.set(slot, member)));
        }
        self.counts.adjust(member, 1);
        let slot = self.slots.len() as Slot;
        self.slots.push(member);
        self.by_index.insert(member.index.into(), (), slot);
        (slot, None)
    }

    /// Removes the last slot.
    pub fn pop(&mut self) {
        if let Some(member) = self.slots.pop() {
            self.counts.adjust(member, -1);
            self.by_index.remove(member.index.into());
        }
    }

    pub fn set_progress(&mut self, slot: Slot, progress: Progress) {
        self.set(
            slot,
            Member {
                progress,
                ..self.at(slot)
            },
        );
    }

    pub fn leave_out(&mut self, slot: Slot) {
        self.set(
            slot,
            Member {
                is_left_out: true,
                ..self.at(slot)
            },
        );
    }

    /// Returns what the slot had.
    fn set(&mut self, slot: Slot, member: Member) -> Member {
        let former = std::mem::replace(&mut self.slots[slot as usize], member);
        self.counts.adjust(former, -1);
        self.counts.adjust(member, 1);
        former
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        let mut counts = Counts::default();
        for (slot, member) in (0..).zip(&self.slots) {
            counts.adjust(*member, 1);
            check_count("the slot of an index", self.slot_of(member.index), Some(slot))?;
        }
        check_count("indices", self.iter_from(0).count(), self.slots.len())?;
        check_count("the tallies of an array", self.counts, counts)
    }
}
