// SPDX-License-Identifier: MPL-2.0
//! Housekeeping: a command on each node that a job has given up, before the scheduler has the node back.
//!
//! The job does not wait for it, and nodes can go back one by one, so a slow one holds up nothing but itself. What
//! housekeeping holds is kept in the ledger, and a restart runs the command on those nodes again.

use std::sync::Arc;

use ferroflux_format::clock::ClockOffset;
use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_service::{Access, Timer};
use ferroflux_wire::proto::job_manager::{HousekeepingConfig, HousekeepingKill, HousekeepingRun, HousekeepingStats};
use ferroflux_wire::{Empty, Error};

use super::Kind;
use crate::job_manager::lease::Lease;
use crate::job_manager::{Cx, JobManager, Topics, control};

/// The ranks that housekeeping holds of one job's lease.
#[derive(Default)]
pub struct Chore {
    pub ranks: Idset,
    /// Those on which the command has ended.
    done: Idset,
    release: Release,
}

/// Whether ranks that are done go back before the others are.
#[derive(Default, PartialEq, Eq)]
enum Release {
    #[default]
    NotYet,
    At(Timer),
    AtOnce,
}

pub fn serve(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, HousekeepingKill { signum, id, ranks }, _, cx| {
        control::check_signal(signum)?;
        let chosen = |&(job, kind): &(JobId, Kind)| kind == Kind::Housekeeping && id.is_none_or(|id| id == job);
        let runs = manager.hooks.runs.iter_mut().filter(|(key, _)| chosen(key));
        let attempts = runs.flat_map(|(_, run)| &mut run.attempts);
        let signaled = attempts
            .filter(|(rank, _)| ranks.as_ref().is_none_or(|ranks| ranks.contains(rank.0)))
            .map(|(_, attempt)| attempt.process.signal(signum, cx))
            .count();
        if signaled == 0 && (id.is_some() || ranks.is_some()) {
            return Err(Error::not_found("no such housekeeping is running"));
        }
        Ok(Empty)
    });
}

impl JobManager {
    /// Takes ranks that a job is through with: to housekeeping if there is any, and otherwise to the scheduler.
    pub(in crate::job_manager) fn give_back(&mut self, id: JobId, ranks: &Idset, cx: &mut Cx) {
        let held = self.hooks.chores.get(&id).map(|chore| &chore.ranks);
        if self.settings.housekeeping.is_none() && held.is_none() {
            return self.free(id, ranks);
        }
        let Some(lease) = self.leases.0.get(&id) else { return };
        let ranks = ranks.intersection(&lease.in_use()).difference(held.unwrap_or(&Idset::new()));
        self.keep_house(id, &ranks, cx);
    }

    /// Runs housekeeping on ranks of a lease.
    pub(in crate::job_manager) fn keep_house(&mut self, id: JobId, ranks: &Idset, cx: &mut Cx) {
        let Some(user) = self.leases.0.get(&id).map(|lease| lease.userid).filter(|_| !ranks.is_empty()) else { return };
        self.hooks.chores.entry(id).or_default().ranks.insert_all(ranks);
        self.commits.next.chores.insert(id);
        match self.settings.housekeeping.clone() {
            _ if self.hooks.is_in_recovery => {}
            Some(hook) => self.run_hook((id, Kind::Housekeeping), hook, user, ranks, cx),
            None => ranks.ranks().for_each(|rank| self.housekept(id, rank, cx)),
        }
    }

    pub(super) fn housekept(&mut self, id: JobId, rank: Rank, cx: &mut Cx) {
        let Some(chore) = self.hooks.chores.get_mut(&id) else { return };
        chore.done.insert(rank.0);
        match (&chore.release, self.settings.release_after) {
            _ if chore.done == chore.ranks => self.release_done(id, cx),
            (Release::AtOnce, _) => self.release_done(id, cx),
            (Release::NotYet, Some(delay)) => {
                chore.release = Release::At(cx.after(delay, move |manager, cx| {
                    manager.hooks.chores.entry(id).and_modify(|chore| chore.release = Release::AtOnce);
                    manager.release_done(id, cx);
                }));
            }
            _ => {}
        }
    }

    fn release_done(&mut self, id: JobId, cx: &mut Cx) {
        let Some(chore) = self.hooks.chores.get_mut(&id) else { return };
        let done = std::mem::take(&mut chore.done);
        chore.ranks.remove_all(&done);
        if chore.ranks.is_empty()
            && let Some(Chore { release: Release::At(timer), .. }) = self.hooks.chores.remove(&id)
        {
            cx.cancel(timer);
        }
        self.commits.next.chores.insert(id);
        self.free(id, &done);
    }

    /// The part of a job's lease that housekeeping holds, for the ledger.
    pub(in crate::job_manager) fn lease_of_chore(&self, id: JobId) -> Option<Lease> {
        let (chore, lease) = (self.hooks.chores.get(&id)?, self.leases.0.get(&id)?);
        Some(lease.with_only(Arc::new(lease.held.restrict(&chore.ranks))))
    }

    pub(in crate::job_manager) fn housekeeping_stats(&self) -> HousekeepingStats {
        let describe = |(id, chore): (&JobId, &Chore)| {
            let t_start = self.hooks.runs.get(&(*id, Kind::Housekeeping))?.t_start;
            let run = HousekeepingRun {
                t_start: ClockOffset::last_measured().to_wall(t_start),
                pending: chore.ranks.difference(&chore.done),
                allocated: chore.ranks.clone(),
            };
            Some((id.to_string(), run))
        };
        let config = HousekeepingConfig {
            release_after: self.settings.release_after.map_or(-1.0, |delay| delay.as_secs_f64()),
            command: self.settings.housekeeping.as_ref().map(|hook| hook.command.join(" ")).unwrap_or_default(),
        };
        HousekeepingStats { running: self.hooks.chores.iter().filter_map(describe).collect(), config }
    }
}
