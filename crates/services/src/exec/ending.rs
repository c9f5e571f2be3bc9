// SPDX-License-Identifier: MPL-2.0
//! Ending tasks, for an exception or a shrink.
//!
//! Tasks first get a signal that they can catch, and then the kill signal at intervals. Meanwhile the ranks that have
//! no task left are released. A node whose tasks survive every kill is drained.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::{Exception, RequeueCause, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Caller;
use ferroflux_wire::proto::broker::{AttrGet, SIGNAL_SPREAD, TERMINATED};
use ferroflux_wire::proto::exec::{ExecProgress, Raised, Reshape};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use ferroflux_wire::proto::shell::Action;
use ferroflux_wire::{Empty, Error};
use serde::{Deserialize, Serialize};

use super::ExecSettings;
use super::context::JobContext;
use super::job::{EXEC, ExecJob, ExecStage};

/// The ranks of a job whose tasks are being ended, and the schedule of their kills.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Termination {
    ranks: Idset,
    signum: i32,
    since: Timestamp,
    kills: u32,
    next_kill: Option<Timestamp>,
    /// The shrink requests that wait, each with the ranks whose tasks must end before it is answered.
    #[serde(skip)]
    shrinks: Vec<(Idset, Caller<Reshape>)>,
}

impl Termination {
    pub fn next_kill(&self) -> Option<Timestamp> {
        self.next_kill
    }

    fn begin(&mut self, ranks: &Idset, signum: i32, now: Timestamp, settings: &ExecSettings) {
        self.ranks.insert_all(ranks);
        self.signum = signum;
        self.reset_count(now);
        self.next_kill = settings.next_kill(0, Duration::ZERO).map(|delay| now + delay);
    }

    fn reset_count(&mut self, now: Timestamp) {
        self.since = now;
        self.kills = 0;
    }

    /// Counts a kill, and schedules the next one unless the tasks are to be given up.
    fn count_kill(&mut self, now: Timestamp, settings: &ExecSettings) {
        self.kills += 1;
        self.next_kill = settings
            .next_kill(self.kills, now.since(self.since))
            .map(|delay| now + delay);
    }
}

/// The progress of the check whether a job failed only because the instance got `SIGTERM`; see
/// [`ExecJob::awaits_shutdown_check`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ShutdownCheck {
    #[default]
    NotBegun,
    Pending,
    Done,
}

impl ExecJob {
    /// Begins to end all tasks for a fatal exception.
    pub(super) fn stop_tasks(&mut self, exception: &Exception, ctx: &mut JobContext) {
        let signum = if exception.kind == Exception::TIMEOUT {
            libc::SIGALRM
        } else {
            ctx.settings.term_signal
        };
        self.ended_by = Some(signum);
        match self.stage {
            ExecStage::Mock(..) => self.stage = ExecStage::Mock(ctx.now(), WaitStatus(signum)),
            ExecStage::Running => {
                self.output.note_exception(exception, ctx.outbox);
                self.terminate_ranks(self.busy_ranks(), signum, ctx);
            }
            _ => {}
        }
    }

    /// Sends `signum` to the tasks on some ranks, and kills them if they don't end.
    pub(super) fn terminate_ranks(&mut self, ranks: Idset, signum: i32, ctx: &mut JobContext) {
        self.send_terminate(&ranks, signum, ctx);
        self.termination.begin(&ranks, signum, ctx.now(), ctx.settings);
    }

    /// Repeats the signal for ranks that may have missed it.
    pub(super) fn repeat_termination(&self, ranks: &Idset, ctx: &mut JobContext) {
        self.send_terminate(
            &self.termination.ranks.intersection(ranks),
            self.termination.signum,
            ctx,
        );
    }

    fn send_terminate(&self, ranks: &Idset, signum: i32, ctx: &mut JobContext) {
        for (step, active) in self.steps() {
            ctx.outbox
                .send(step, active.intersection(ranks), Action::Terminate(signum));
        }
    }

    /// Gives the job other resources. Its tasks on the ranks that it loses are ended, and their status does not count.
    pub(super) fn reshape(
        &mut self,
        resources: Arc<ResourceSet>,
        caller: &Caller<Reshape>,
        ctx: &mut JobContext,
    ) -> Result<(), Error> {
        // A shrink that would end the job is refused. The job would seem to have completed, since the status of removed
        // tasks is ignored.
        let (id, removed) = (self.id.job, self.resources.ranks().difference(resources.ranks()));
        let critical = self
            .durable
            .state
            .critical
            .as_ref()
            .map(|all| all.intersection(&removed))
            .unwrap_or_default();
        if !critical.is_empty() {
            let hosts = self.resources.hosts_of(&critical);
            let note = format!("the tree of brokers of job {id} depends on {hosts}: choose other nodes");
            return Err(Error::invalid(note));
        }
        if !self.tasks.active.is_disjoint(&removed) && self.tasks.active.is_disjoint(resources.ranks()) {
            return Err(Error::invalid(format_args!(
                "that would leave job {id} none of its tasks: cancel it instead"
            )));
        }
        let to_vacate = self.busy_ranks().difference(resources.ranks());
        let gained = resources.ranks().difference(self.resources.ranks());
        self.tasks.grown = self.tasks.grown.union(&gained).intersection(resources.ranks());
        self.resources = resources;
        self.durable.state.lost.remove_all(&gained);
        self.durable.mark_changed();
        let not_signaled = to_vacate.difference(&self.termination.ranks);
        if !not_signaled.is_empty() {
            self.terminate_ranks(not_signaled, ctx.settings.term_signal, ctx);
        }
        self.termination.shrinks.push((to_vacate, caller.clone()));
        Ok(())
    }

    pub(super) fn advance_termination(&mut self, ctx: &mut JobContext) {
        if self.tasks.active.is_empty() && !self.busy_ranks().is_subset(&self.termination.ranks) {
            // Once the jobspec's tasks have ended, the added steps are ended too.
            self.terminate_ranks(self.busy_ranks(), ctx.settings.term_signal, ctx);
        }
        if self.termination.next_kill.is_some_and(|time| time <= ctx.now()) {
            self.kill(ctx);
        }
        if self.termination.next_kill.is_none() && self.termination.shrinks.is_empty() {
            return;
        }
        let (busy, termination) = (self.busy_ranks(), &mut self.termination);
        termination.ranks = termination.ranks.intersection(&busy);
        // After a fatal exception the kills go on with no task left, since the job may still wait for its files.
        if termination.ranks.is_empty() && self.ended_by.is_none() {
            termination.next_kill = None;
        }
        for (_, caller) in termination
            .shrinks
            .extract_if(.., |(ranks, _)| ranks.is_disjoint(&busy))
        {
            ctx.cx.reply(&caller, Empty);
        }
    }

    fn kill(&mut self, ctx: &mut JobContext) {
        let left = self.termination.ranks.intersection(&self.busy_ranks());
        self.send_terminate(&left, ctx.settings.kill_signal, ctx);
        if self.ended_by.is_some() {
            self.output
                .abandon_shared_files(&self.tasks.active, self.resume.is_in_sync(), ctx.outbox);
            self.release_idle_ranks(ctx);
        }
        if !self.resume.is_in_sync() {
            // A node that is away has not received these signals, so they must not count toward draining it.
            self.termination.reset_count(ctx.now());
        }
        self.termination.count_kill(ctx.now(), ctx.settings);
        if self.termination.next_kill.is_none() && !left.is_empty() {
            let reason = format!("unkillable user processes for job {}", self.id.job);
            ctx.cx.log(Level::Error, format_args!("draining rank {left}: {reason}"));
            ctx.cx.send(Drain {
                targets: left.to_string(),
                reason: Some(reason),
                mode: Some(DrainMode::Update),
            });
            self.durable.worsen_status(WaitStatus(libc::SIGKILL));
            self.durable.state.tasks_may_run = true;
            self.give_up_ranks(&left, ctx);
        }
    }

    /// Lets the ranks that have no task left serve other jobs, while others still have some (RFC 32).
    fn release_idle_ranks(&mut self, ctx: &mut JobContext) {
        let busy = self.busy_ranks().intersection(self.resources.ranks());
        let idle = self.resources.ranks().difference(&busy).difference(&self.released);
        if !idle.is_empty() && !busy.is_empty() {
            self.released.insert_all(&idle);
            let release = ExecProgress::Release {
                ranks: idle.to_string(),
                last: false,
            };
            self.manager.send(release, ctx.cx);
        }
    }

    /// Returns whether the finish must wait for the shutdown check, and begins that check for a failed job that may run
    /// again.
    ///
    /// At the end of an allocation a launcher such as Slurm sends `SIGTERM` to every process, so tasks die before the
    /// instance begins its shutdown. Such a job must be requeued for the shutdown, and must not count as failed.
    pub(super) fn awaits_shutdown_check(&mut self, ctx: &mut JobContext) -> bool {
        let status = self.durable.state.status.unwrap_or_default();
        if !self.may_rerun || self.ended_by.is_some() || status == WaitStatus::SUCCESS {
            return false;
        }
        if self.shutdown_check == ShutdownCheck::NotBegun {
            self.shutdown_check = ShutdownCheck::Pending;
            let was_terminated = status.exit_code() == WaitStatus(libc::SIGTERM).exit_code();
            let id = self.id;
            ctx.cx.after(
                if was_terminated { SIGNAL_SPREAD } else { Duration::ZERO },
                move |_, cx| {
                    cx.call(
                        AttrGet {
                            name: TERMINATED.into(),
                        },
                        move |exec, attribute, cx| {
                            exec.with_attempt(id, cx, |job, ctx| {
                                job.shutdown_check = ShutdownCheck::Done;
                                if attribute.is_ok() {
                                    let exception =
                                        Exception::fatal(EXEC, "the tasks ended when the instance was told to stop");
                                    job.raise(
                                        Raised {
                                            exception,
                                            fault: None,
                                            cut: Some(RequeueCause::Shutdown),
                                        },
                                        ctx,
                                    );
                                }
                            });
                        },
                    );
                },
            );
        }
        self.shutdown_check == ShutdownCheck::Pending
    }
}
