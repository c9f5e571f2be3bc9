// SPDX-License-Identifier: MPL-2.0
//! Ending tasks for an exception or a shrink, and losing nodes.
//!
//! Tasks first get a signal that they can catch, and are then killed again and again. Meanwhile the ranks that are
//! through are released. A node whose tasks outlast it all is drained.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::{Exception, Severity, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Caller;
use ferroflux_wire::proto::exec::{Progress, Reshape};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use ferroflux_wire::proto::shell::{Action, Loss};
use ferroflux_wire::{Empty, Error};
use serde::{Deserialize, Serialize};

use super::job::{EXEC, Job, Turn};
use super::run::Run;

/// The ranks of a job whose tasks are being ended.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ending {
    doomed: Idset,
    signum: i32,
    since: Timestamp,
    kills: u32,
    next_kill: Option<Timestamp>,
    /// The requests that are answered when these ranks have no task.
    #[serde(skip)]
    pub shrinks: Vec<(Idset, Caller<Reshape>)>,
}

impl Run {
    pub fn next_kill(&self) -> Option<Timestamp> {
        self.ending.next_kill
    }
}

impl Job {
    /// Sends `signum` to the tasks on some ranks, and sees to it that they end.
    pub(super) fn doom(&mut self, ranks: Idset, signum: i32, turn: &mut Turn) {
        self.order_termination(&ranks, signum, turn);
        let ending = &mut self.run.ending;
        ending.doomed.insert_all(&ranks);
        (ending.signum, ending.since, ending.kills) = (signum, turn.now(), 0);
        ending.next_kill = turn.settings.next_kill(0, Duration::ZERO).map(|delay| turn.now() + delay);
    }

    /// Does so again for ranks that may have missed the signal.
    pub(super) fn repeat_termination(&self, ranks: &Idset, turn: &mut Turn) {
        self.order_termination(&self.run.ending.doomed.intersection(ranks), self.run.ending.signum, turn);
    }

    fn order_termination(&self, ranks: &Idset, signum: i32, turn: &mut Turn) {
        self.steps().for_each(|(step, active)| turn.order(step, active.intersection(ranks), Action::Terminate(signum)));
    }

    /// Refuses resources without which the job would end, and pass for completed since no ended task counts.
    pub(super) fn check_survives(&self, resources: &ResourceSet) -> Result<(), Error> {
        let (id, taken) = (self.id, self.resources.ranks().difference(resources.ranks()));
        let vital = self.run.critical.as_ref().map(|critical| critical.intersection(&taken)).unwrap_or_default();
        if !vital.is_empty() {
            let hosts = self.resources.hosts_of(&vital);
            Err(Error::invalid(format_args!("the tree of brokers of job {id} depends on {hosts}: choose other nodes")))
        } else if !self.run.active.is_disjoint(&taken) && self.run.active.is_disjoint(resources.ranks()) {
            Err(Error::invalid(format_args!("that would leave job {id} none of its tasks: cancel it instead")))
        } else {
            Ok(())
        }
    }

    /// Gives the job other resources. Its tasks on the ranks that it loses are ended, and their status does not count.
    pub(super) fn reshape(&mut self, resources: Arc<ResourceSet>, caller: &Caller<Reshape>, turn: &mut Turn) {
        let taken = self.run.busy_ranks().difference(resources.ranks());
        let gained = resources.ranks().difference(self.resources.ranks());
        self.run.lost.remove_all(&gained);
        self.run.grown = self.run.grown.union(&gained).intersection(resources.ranks());
        self.resources = resources;
        self.unsaved.note();
        let spared = taken.difference(&self.run.ending.doomed);
        if !spared.is_empty() {
            self.doom(spared, turn.settings.term_signal, turn);
        }
        self.run.ending.shrinks.push((taken, caller.clone()));
    }

    pub(super) fn settle_ending(&mut self, turn: &mut Turn) {
        if self.run.active.is_empty() && !self.run.busy_ranks().is_subset(&self.run.ending.doomed) {
            // The tasks that were added to a job end with its own.
            self.doom(self.run.busy_ranks(), turn.settings.term_signal, turn);
        }
        if self.run.next_kill().is_some_and(|time| time <= turn.now()) {
            self.kill(turn);
        }
        if self.run.ending.next_kill.is_none() && self.run.ending.shrinks.is_empty() {
            return;
        }
        let (busy, ending) = (self.run.busy_ranks(), &mut self.run.ending);
        ending.doomed = ending.doomed.intersection(&busy);
        // An ended job may still wait for its files.
        ending.next_kill.take_if(|_| ending.doomed.is_empty() && self.ended_by.is_none());
        for (_, caller) in ending.shrinks.extract_if(.., |(ranks, _)| ranks.is_disjoint(&busy)) {
            turn.cx.reply(&caller, Empty);
        }
    }

    fn kill(&mut self, turn: &mut Turn) {
        let left = self.run.ending.doomed.intersection(&self.run.busy_ranks());
        self.order_termination(&left, turn.settings.kill_signal, turn);
        if self.ended_by.is_some() {
            self.abandon_shared_files(turn);
            self.release_idle_ranks(turn);
        }
        let ending = &mut self.run.ending;
        if !self.run.tether.is_whole() {
            // A node that is away has had no signal, and has a time limit of its own.
            (ending.since, ending.kills) = (turn.now(), 0);
        }
        ending.kills += 1;
        let delay = turn.settings.next_kill(ending.kills, turn.now().since(ending.since));
        ending.next_kill = delay.map(|delay| turn.now() + delay);
        if delay.is_none() && !left.is_empty() {
            let reason = format!("unkillable user processes for job {}", self.id);
            turn.cx.log(Level::Error, format_args!("draining rank {left}: {reason}"));
            turn.cx.send(Drain { targets: left.to_string(), reason: Some(reason), mode: Some(DrainMode::Update) });
            self.worsen_status(WaitStatus(libc::SIGKILL));
            self.write_off(&left, turn);
        }
    }

    /// Lets the ranks that are through serve other jobs, while some are not (RFC 32).
    fn release_idle_ranks(&mut self, turn: &mut Turn) {
        let busy = self.run.busy_ranks().intersection(self.resources.ranks());
        let idle = self.resources.ranks().difference(&busy).difference(&self.released);
        if !idle.is_empty() && !busy.is_empty() {
            self.released.insert_all(&idle);
            self.respond(Progress::Release { ranks: idle.to_string(), last: false }, turn);
        }
    }

    /// Waits for nothing more from some ranks.
    fn write_off(&mut self, ranks: &Idset, turn: &mut Turn) {
        self.run.active.remove_all(ranks);
        self.write_off_added(ranks, turn);
        self.abandon(ranks, turn);
        self.excuse_from_queries(ranks, turn);
    }

    /// Takes the loss of some ranks. It ends the job, unless none of them is critical.
    pub(super) fn lose(&mut self, ranks: &Idset, cause: &Loss, turn: &mut Turn) {
        let news = ranks.intersection(self.resources.ranks()).difference(&self.run.lost);
        self.run.lost.insert_all(&news);
        self.run.grown.remove_all(&news);
        self.unsaved.note();
        self.write_off(ranks, turn);
        if news.is_empty() {
            return;
        }
        let place = format!("{} (rank {news})", self.resources.hosts_of(&news));
        let exception = match cause {
            Loss::Node => Exception::fatal("node-failure", format!("node failure on {place}")),
            Loss::Host(why) => Exception::fatal(EXEC, format!("on {place}: {why}")),
        };
        if self.run.critical.as_ref().is_some_and(|critical| critical.is_disjoint(&news)) {
            self.remark(&exception, turn);
            return self.raise(Exception { severity: Severity::CRITICAL, ..exception }, turn);
        }
        self.worsen_status(WaitStatus(libc::SIGKILL));
        self.raise(exception, turn);
    }
}
