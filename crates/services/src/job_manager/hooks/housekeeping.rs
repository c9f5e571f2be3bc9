// SPDX-License-Identifier: MPL-2.0
//! Housekeeping: a command on each node that a job has given up, before the scheduler has the node back.
//!
//! The job does not wait for it, and nodes can go back one by one, so a slow one holds up nothing but itself. The
//! ledger lists the ranks that housekeeping holds, and a restart runs the command on them again.
//!
//! A job's next attempt does wait for it. A site's script removes the files and processes of a job by its id, and would
//! take those of the new attempt too.

use std::collections::BTreeMap;

use ferroflux_format::clock::ClockOffset;
use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_service::{Access, Timer};
use ferroflux_wire::proto::job_manager::{HousekeepingConfig, HousekeepingKill, HousekeepingRun, HousekeepingStats};
use ferroflux_wire::{Empty, Error};

use super::run::HookProcess;
use super::{HookKind, Hooks, forecast};
use crate::job_manager::{Cx, JobManager, Topics, allocation, control};

/// The ranks of one allocation that are in housekeeping.
#[derive(Default)]
pub struct HeldRanks {
    ranks: Idset,
    /// Those on which the command has ended.
    done: Idset,
    release: EarlyRelease,
}

/// Whether the ranks that are done are freed before the rest, as `release-after` allows.
#[derive(Default, PartialEq, Eq)]
enum EarlyRelease {
    #[default]
    NotYet,
    At(Timer),
    AtOnce,
}

impl Hooks {
    pub fn housekeeping_ranks(&self, attempt: AttemptId) -> Option<&Idset> {
        self.held.get(&attempt).map(|held| &held.ranks)
    }

    /// The attempts after which housekeeping holds any rank.
    pub fn in_housekeeping(&self) -> impl Iterator<Item = AttemptId> {
        self.held.keys().copied()
    }

    /// Whether housekeeping after an earlier attempt of the same job is unfinished on any node. A node that has been
    /// away does not count: its loss is the usual reason for another attempt, and it may never come back.
    pub fn is_cleaning_up_before(&self, attempt: AttemptId) -> bool {
        self.held
            .range(AttemptId::first(attempt.job)..attempt)
            .any(|(&earlier, held)| {
                let run = self.runs.get(&(earlier, HookKind::Housekeeping));
                let was_away = |rank| {
                    run.and_then(|run| run.processes.get(&rank))
                        .is_some_and(HookProcess::was_away)
                };
                !held.ranks.difference(&held.done).ranks().all(was_away)
            })
    }

    /// Takes over ranks that housekeeping held before a restart.
    pub fn restore_housekeeping(&mut self, attempt: AttemptId, ranks: &Idset) {
        self.held.entry(attempt).or_default().ranks = ranks.clone();
        self.interrupted_housekeeping.push((attempt, ranks.clone()));
    }

    /// Takes some ranks out of housekeeping. If none is left, it returns the timer of the early release for the caller
    /// to cancel.
    pub fn drop_housekeeping(&mut self, attempt: AttemptId, ranks: &Idset) -> Option<Timer> {
        let held = self.held.get_mut(&attempt)?;
        held.ranks.remove_all(ranks);
        if held.ranks.is_empty()
            && let EarlyRelease::At(timer) = self.held.remove(&attempt)?.release
        {
            return Some(timer);
        }
        None
    }

    pub fn housekeeping_stats(&self) -> HousekeepingStats {
        let describe = |(attempt, held): (&AttemptId, &HeldRanks)| {
            let t_start = self.runs.get(&(*attempt, HookKind::Housekeeping))?.t_start;
            let run = HousekeepingRun {
                t_start: ClockOffset::last_measured().to_wall(t_start),
                pending: held.ranks.difference(&held.done),
                allocated: held.ranks.clone(),
            };
            Some((attempt.job.to_string(), run))
        };
        // Housekeeping after two attempts of one job is shown as one.
        let mut running = BTreeMap::<String, HousekeepingRun>::new();
        for (job, run) in self.held.iter().filter_map(describe) {
            let merged = running.entry(job).or_insert_with(|| run.clone());
            merged.pending.insert_all(&run.pending);
            merged.allocated.insert_all(&run.allocated);
        }
        let config = HousekeepingConfig {
            release_after: self.settings.release_after.map_or(-1.0, |delay| delay.as_secs_f64()),
            command: self
                .hook(HookKind::Housekeeping)
                .map(|hook| hook.command.join(" "))
                .unwrap_or_default(),
        };
        HousekeepingStats { running, config }
    }

    fn signal_housekeeping(
        &mut self,
        HousekeepingKill { signum, id, ranks }: HousekeepingKill,
        cx: &mut Cx,
    ) -> Result<Empty, Error> {
        control::check_signal(signum)?;
        let mut found_any = false;
        for ((attempt, kind), run) in &mut self.runs {
            if *kind != HookKind::Housekeeping || id.is_some_and(|id| id != attempt.job) {
                continue;
            }
            for (rank, entry) in &mut run.processes {
                if ranks.as_ref().is_none_or(|ranks| ranks.contains(rank.0)) {
                    entry.process.signal(signum, cx);
                    found_any = true;
                }
            }
        }
        if !found_any && (id.is_some() || ranks.is_some()) {
            return Err(Error::not_found("no such housekeeping is running"));
        }
        Ok(Empty)
    }
}

pub fn methods(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, request, _, cx| {
        manager.hooks.signal_housekeeping(request, cx)
    });
}

/// Passes on the ranks that an attempt no longer needs: to housekeeping if it is configured, and otherwise to the
/// scheduler.
pub fn give_back(manager: &mut JobManager, attempt: AttemptId, ranks: &Idset, cx: &mut Cx) {
    let held = manager.hooks.housekeeping_ranks(attempt);
    if !manager.hooks.has(HookKind::Housekeeping) && held.is_none() {
        return allocation::free(manager, attempt, ranks);
    }
    let Some(allocation) = manager.allocations.get(attempt) else {
        return;
    };
    let ranks = ranks
        .intersection(&allocation.in_use())
        .difference(held.unwrap_or(&Idset::new()));
    start(manager, attempt, &ranks, cx);
}

/// Runs housekeeping on ranks of an allocation.
pub fn start(manager: &mut JobManager, attempt: AttemptId, ranks: &Idset, cx: &mut Cx) {
    let Some(allocation) = manager.allocations.get(attempt).filter(|_| !ranks.is_empty()) else {
        return;
    };
    manager.hooks.held.entry(attempt).or_default().ranks.insert_all(ranks);
    manager.commits.note_housekeeping(attempt);
    match manager.hooks.hook(HookKind::Housekeeping).cloned() {
        _ if manager.hooks.is_in_recovery => {}
        Some(hook) => {
            manager
                .hooks
                .start((attempt, HookKind::Housekeeping), hook, allocation.userid(), ranks, cx);
            forecast::forecast(manager, attempt, cx);
        }
        None => {
            for rank in ranks.ranks() {
                on_rank_done(manager, attempt, rank, cx);
            }
        }
    }
}

pub fn on_rank_done(manager: &mut JobManager, attempt: AttemptId, rank: Rank, cx: &mut Cx) {
    let Some(held) = manager.hooks.held.get_mut(&attempt) else {
        return;
    };
    held.done.insert(rank.0);
    // The job's next attempt may be waiting for this.
    manager.to_advance.push_back(attempt.job);
    if held.done == held.ranks || held.release == EarlyRelease::AtOnce {
        release_done(manager, attempt, cx);
    } else if let (EarlyRelease::NotYet, Some(delay)) = (&held.release, manager.hooks.settings.release_after) {
        held.release = EarlyRelease::At(cx.after(delay, move |manager, cx| {
            if let Some(held) = manager.hooks.held.get_mut(&attempt) {
                held.release = EarlyRelease::AtOnce;
            }
            release_done(manager, attempt, cx);
        }));
    }
}

fn release_done(manager: &mut JobManager, attempt: AttemptId, cx: &mut Cx) {
    let Some(held) = manager.hooks.held.get_mut(&attempt) else {
        return;
    };
    let done = std::mem::take(&mut held.done);
    if let Some(timer) = manager.hooks.drop_housekeeping(attempt, &done) {
        cx.cancel(timer);
    }
    manager.commits.note_housekeeping(attempt);
    allocation::free(manager, attempt, &done);
}
