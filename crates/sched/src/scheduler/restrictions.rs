// SPDX-License-Identifier: MPL-2.0
//! Limiting how many more jobs of one user a node gets.
//!
//! The job manager uses this to test a node on which a user's jobs keep failing, without draining it. Once the limit is
//! used up, the user's jobs avoid the node as they do the ranks of [`Job::avoid`](crate::Job::avoid).

use ferroflux_format::{Idset, Rank, UserId};

use super::Scheduler;
use crate::free_resources::ResourceClaim;

impl Scheduler {
    /// Lets `rank` take only `jobs` more jobs of `user`. `None` lifts the limit.
    pub fn restrict(&mut self, user: UserId, rank: Rank, jobs: Option<u32>) {
        let before = match jobs {
            Some(jobs) => self.restrictions.insert((user, rank), jobs),
            None => self.restrictions.remove(&(user, rank)),
        };
        if (before == Some(0)) != (jobs == Some(0)) {
            let closed = self
                .restrictions_of(user)
                .filter(|&(_, jobs)| jobs == 0)
                .map(|(rank, _)| rank.0)
                .collect();
            self.backlog.close_ranks(&self.site, &self.settings, user, closed);
            self.needs_pass = true;
        }
    }

    /// Counts a job of `user` that has started against the limits of the nodes that it got.
    pub(super) fn count_restricted_start(&mut self, user: UserId, claims: &[ResourceClaim]) {
        let open: Vec<_> = self.restrictions_of(user).filter(|&(_, jobs)| jobs > 0).collect();
        for (rank, jobs) in open {
            let node = self.site.machine.nodes_at(&Idset::single(rank.0));
            if claims
                .iter()
                .filter_map(|claim| claim.nodes())
                .any(|span| node.within(span).len() > 0)
            {
                self.restrict(user, rank, Some(jobs - 1));
            }
        }
    }

    fn restrictions_of(&self, user: UserId) -> impl Iterator<Item = (Rank, u32)> {
        let all = (user, Rank(0))..=(user, Rank(u32::MAX));
        self.restrictions.range(all).map(|(&(_, rank), &jobs)| (rank, jobs))
    }
}
