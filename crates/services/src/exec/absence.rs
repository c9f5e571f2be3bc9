// SPDX-License-Identifier: MPL-2.0
//! How a job deals with nodes that go away, come back, or are lost for good.

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::{Exception, NodeFault, RequeueCause, Severity, WaitStatus};
use ferroflux_wire::proto::exec::Raised;
use ferroflux_wire::proto::shell::{Action, Loss, TimeLimit};

use super::context::JobContext;
use super::job::{EXEC, ExecJob, ExecStage};
use super::lease;
use super::news::Query;

impl ExecJob {
    pub(super) fn has_been_on(&self, ranks: &Idset) -> bool {
        !(self.resources.ranks().is_disjoint(ranks) && self.tasks.ranks.is_disjoint(ranks))
    }

    /// Starts waiting for those of `ranks` that the job needs, which can't be reached for now.
    pub(super) fn on_ranks_gone(&mut self, ranks: &Idset, is_starting: bool, ctx: &mut JobContext) {
        let needed = match self.stage {
            ExecStage::Opening(_) => self.resources.ranks().clone(),
            ExecStage::Running => {
                self.added.give_up_ranks(ranks, ctx);
                self.queries
                    .stop_waiting_for(ranks, |query| matches!(query, Query::Usage(..)));
                let running = self.tasks.active.union(&self.tasks.grown);
                running
                    .union(&self.resume.replaying())
                    .union(&self.output.file_writer())
            }
            _ => return,
        };
        let missed = needed.intersection(ranks).difference(&self.durable.state.abandoned);
        self.resume.wait_for(missed, ctx.now(), is_starting);
    }

    /// Resumes the job on ranks that can be reached again. Their hosts may have missed any earlier order.
    pub(super) fn on_ranks_back(&mut self, ranks: &Idset, ctx: &mut JobContext) {
        let awaited = self.resume.away().union(&self.resume.replaying());
        self.resume.stop_waiting(ranks);
        if !matches!(self.stage, ExecStage::Running) {
            return;
        }
        self.added.give_up_ranks(ranks, ctx);
        ctx.outbox.send(
            self.step(),
            self.durable.state.abandoned.intersection(ranks),
            Action::Abandon,
        );
        if self.output.file_writer().is_disjoint(ranks) {
            self.resume_hosts(&self.tasks.active.union(&awaited).intersection(ranks), ctx);
        } else {
            // The host that writes the shared files is back. It may have missed output of any node, so all nodes resend
            // theirs. Queries that are still open are dropped, since their answers would wrongly say that all output is
            // written.
            self.output.reopen_shared_files();
            self.queries
                .remove(|query| matches!(query, Query::Room(_) | Query::FilesClosed));
            self.resume_hosts(&self.tasks.ranks.clone(), ctx);
        }
    }

    /// Resumes the hosts of some ranks, now or when they come back.
    pub(super) fn resume_hosts(&mut self, ranks: &Idset, ctx: &mut JobContext) {
        let step = self.step();
        let ranks = ranks
            .intersection(&self.tasks.ranks)
            .difference(&self.durable.state.abandoned);
        self.resume
            .wait_for(ranks.difference(ctx.nodes.present()), ctx.now(), true);
        let ranks = ranks.intersection(ctx.nodes.present());
        // A host may launch an attempt that it does not know only if it has the incarnation that was saved before the
        // launch. Its ledger is then complete, and proves that the attempt never started there. Any other host may have
        // forgotten a launch, and reports the attempt as lost.
        let mut may_launch = Idset::new();
        for rank in ranks.ranks() {
            if self.ended_by.is_none() && self.durable.hosts().get(&rank).copied() == ctx.nodes.host(rank) {
                may_launch.insert(rank.0);
            }
        }
        self.resume.send_resume(step, &ranks, may_launch, ctx.outbox);
        self.send_lease(step, &ranks, ctx);
        self.send_limit(ranks.clone(), ctx);
        self.resume.send_missed_signals(step, &ranks, ctx.outbox);
        self.repeat_termination(&ranks, ctx);
        self.queries.repeat(&ranks, ctx.outbox);
    }

    fn send_limit(&self, ranks: Idset, ctx: &mut JobContext) {
        let kill_timeout = ctx.settings.kill_timeout.0;
        let limit = self.expiration().map(|expiration| TimeLimit {
            expiration,
            kill_timeout,
        });
        ctx.outbox.send(self.step(), ranks, Action::Limit(limit));
    }

    /// Gives up the nodes that have been away for too long, and tells the hosts if the time limit has changed.
    pub(super) fn advance_absences(&mut self, ctx: &mut JobContext) {
        let deadline = |absence: &_| ctx.nodes.deadline(absence, self.durable.lease, ctx.settings);
        if let Some(overdue) = self.resume.overdue(ctx.now(), deadline) {
            // The absence's deadline already includes the lease, so there is nothing more to wait for. If the instance
            // is ending the deadline may be earlier, and the next attempt of the job then waits for the lease.
            self.lose_nodes(&overdue.ranks, overdue.since, ctx.now(), ctx);
        }
        if matches!(self.stage, ExecStage::Running) && self.resume.told_expiration != self.expiration() {
            self.resume.told_expiration = self.expiration();
            self.send_limit(self.tasks.active.clone(), ctx);
        }
    }

    /// Handles the permanent loss of some ranks, or of their shell hosts.
    pub(super) fn on_loss(&mut self, ranks: &Idset, cause: &Loss, ctx: &mut JobContext) {
        let Loss::Host(why) = cause else {
            return self.lose_nodes(ranks, ctx.now(), Timestamp::MAX, ctx);
        };
        self.await_short_lease();
        self.report_loss(ranks, |place| Exception::fatal(EXEC, format!("on {place}: {why}")), ctx);
    }

    /// After the loss of a shell host, makes a job that was reattached after a restart wait for its lease to run out.
    ///
    /// Tasks die with their host, so usually no wait is needed. But an instance that a launcher started may have been
    /// restarted on other nodes. Its new hosts report the same loss, while the tasks on the old nodes still run. Such
    /// an instance is recognized by having the shortest lease.
    pub(super) fn await_short_lease(&mut self) {
        if let Some(since) = self
            .resume
            .reattached_at
            .filter(|_| self.durable.lease == Some(lease::SHORTEST))
        {
            self.lost_tasks.add(since, &mut self.durable);
        }
    }

    /// Gives up nodes that have not been reached since `lost_at`, and that may still run their tasks. The finish waits
    /// for their lease if that ends by `wait_until`, and otherwise the next attempt does.
    fn lose_nodes(&mut self, ranks: &Idset, lost_at: Timestamp, wait_until: Timestamp, ctx: &mut JobContext) {
        if !self.busy_ranks().union(&self.tasks.grown).is_disjoint(ranks) {
            match self.durable.lease.map(|lease| lease::surely_paused(lease, lost_at)) {
                Some(time) if time > wait_until => {
                    let state = &mut self.durable.state;
                    state.not_before = state.not_before.max(Some(ctx.cx.to_wall(time)));
                    self.durable.mark_changed();
                }
                _ => self.lost_tasks.add(lost_at, &mut self.durable),
            }
        }
        self.report_loss(
            ranks,
            |place| Exception::fatal("node-failure", format!("node failure on {place}")),
            ctx,
        );
    }

    /// Raises an exception for the loss of some ranks. It is fatal unless the job has named its critical ranks, and
    /// none of them is lost.
    fn report_loss(&mut self, ranks: &Idset, describe: impl FnOnce(String) -> Exception, ctx: &mut JobContext) {
        let newly_lost = ranks
            .intersection(self.resources.ranks())
            .difference(&self.durable.state.lost);
        self.durable.state.lost.insert_all(&newly_lost);
        self.durable.mark_changed();
        self.tasks.grown.remove_all(&newly_lost);
        self.give_up_ranks(ranks, ctx);
        if newly_lost.is_empty() {
            return;
        }
        let exception = describe(format!("{} (rank {newly_lost})", self.resources.hosts_of(&newly_lost)));
        if self
            .durable
            .state
            .critical
            .as_ref()
            .is_some_and(|critical| critical.is_disjoint(&newly_lost))
        {
            self.output.note_exception(&exception, ctx.outbox);
            let exception = Exception {
                severity: Severity::CRITICAL,
                ..exception
            };
            return self.raise(exception, ctx);
        }
        self.durable.worsen_status(WaitStatus(libc::SIGKILL));
        let is_before_launch = matches!(self.stage, ExecStage::Waiting(_));
        let fault = is_before_launch.then_some(NodeFault {
            ranks: newly_lost,
            is_certain: false,
            no_task_started: true,
        });
        let raised = Raised {
            exception,
            fault,
            cut: Some(RequeueCause::NodeLost),
        };
        self.raise(raised, ctx);
    }

    /// Stops waiting for some ranks for good. If they come back, their tasks of this job are killed.
    pub(super) fn give_up_ranks(&mut self, ranks: &Idset, ctx: &mut JobContext) {
        self.tasks.active.remove_all(ranks);
        self.added.give_up_ranks(ranks, ctx);
        self.resume.stop_waiting(ranks);
        self.queries.stop_waiting_for(ranks, |_| true);
        let newly_abandoned = ranks
            .intersection(&self.tasks.ranks)
            .difference(&self.durable.state.abandoned);
        if ctx.nodes.is_resumable && !newly_abandoned.is_empty() {
            self.durable.state.abandoned.insert_all(&newly_abandoned);
            self.durable.mark_changed();
            ctx.outbox.send(self.step(), newly_abandoned, Action::Abandon);
        }
    }
}
