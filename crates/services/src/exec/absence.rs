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

    /// Takes the news that some ranks can't be reached for now.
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

    /// Takes the news that some ranks can be reached. Their hosts have dropped all orders so far.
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
            // The writer of the shared files may have missed output of any node, so all of them repeat theirs. Answers
            // that are on their way would wrongly say that the writes so far are done.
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

    /// Gives up the nodes that have been away for too long, and tells the hosts of a new time limit.
    pub(super) fn advance_absences(&mut self, ctx: &mut JobContext) {
        let deadline = |absence: &_| ctx.nodes.deadline(absence, self.durable.lease, ctx.settings);
        if let Some(overdue) = self.resume.overdue(ctx.now(), deadline) {
            // The deadline has allowed for the lease, unless the instance is ending and can't wait for it.
            self.lose_nodes(&overdue.ranks, overdue.since, ctx.now(), ctx);
        }
        if matches!(self.stage, ExecStage::Running) && self.resume.told_expiration != self.expiration() {
            self.resume.told_expiration = self.expiration();
            self.send_limit(self.tasks.active.clone(), ctx);
        }
    }

    /// Takes the news that some ranks are lost for good.
    pub(super) fn on_loss(&mut self, ranks: &Idset, cause: &Loss, ctx: &mut JobContext) {
        let Loss::Host(why) = cause else {
            return self.lose_nodes(ranks, ctx.now(), Timestamp::MAX, ctx);
        };
        self.await_short_lease();
        self.report_loss(ranks, |place| Exception::fatal(EXEC, format!("on {place}: {why}")), ctx);
    }

    /// Makes a job that was taken up after a restart wait for its lease, because a host is lost.
    ///
    /// Tasks die with their host, so there is usually no need. But a launched instance may have been restarted on other
    /// nodes, whose new hosts report the same loss while the old ones still run. Such an instance has the shortest lease.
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

    /// Ends the job for the loss of some ranks, unless none of them is critical.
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

    /// Waits for nothing more from some ranks. If they come back, their tasks of this job are killed.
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
