// SPDX-License-Identifier: MPL-2.0
//! A job whose launch waits for file descriptors on some of its nodes. That time does not count toward its limit.

use ferroflux_format::{Idset, Rank, Timestamp};
use serde::{Deserialize, Serialize};

use crate::exec::job::{Job, Turn};

/// The ranks on which the launch waits, and since when any has.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::exec) struct LaunchWait {
    ranks: Idset,
    since: Option<Timestamp>,
}

impl LaunchWait {
    pub fn is_waiting(&self) -> bool {
        self.since.is_some()
    }

    pub fn set(&mut self, rank: Rank, is_waiting: bool, now: Timestamp) {
        if is_waiting {
            self.ranks.insert(rank.0);
            self.since.get_or_insert(now);
        } else {
            self.ranks.remove_all(&Idset::single(rank.0));
        }
    }
}

impl Job {
    /// Gives the job its time back, once no rank that it still has is waiting.
    pub(in crate::exec) fn settle_launch_wait(&mut self, turn: &Turn) {
        let wait = &mut self.run.launch_wait;
        if let Some(since) = wait.since.take_if(|_| wait.ranks.is_disjoint(&self.run.active)) {
            self.expiration = self.expiration.map(|expiration| expiration + turn.now().since(since));
            self.unsaved.note();
        }
    }
}
