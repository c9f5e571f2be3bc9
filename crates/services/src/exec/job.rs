// SPDX-License-Identifier: MPL-2.0
//! One attempt of a job, from its start request to its final release.
//!
//! An [`ExecJob`] is made of parts that own their state, and it only passes events among them: `start` launches it,
//! `news` follows its tasks, `ending` stops them, and `absence` deals with nodes that are away.
//!
//! Every deadline is stored as a time, and one timer is set for the earliest. So a job is plain data, which the service
//! can hand to its successor when it is reloaded.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{Idset, Timestamp, UserId};
use ferroflux_job::{AttemptId, Exception, Usage, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Timer};
use ferroflux_wire::proto::exec::{ExecProgress, Finished, NoRerun, Raised, Start};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::proto::shell::{Launch, StepId};
use serde::{Deserialize, Serialize};

use super::added::AddedSteps;
use super::barrier::ShellBarrier;
use super::containment::CgroupNeeds;
use super::context::{JobContext, ManagerLink};
use super::durable::{self, Cause, Durable};
use super::ending::{ShutdownCheck, Termination};
use super::lease::LostTasks;
use super::news::Query;
use super::pmi::PmiState;
use super::port::SharedPort;
use super::queries::Queries;
use super::record::PendingRecord;
use super::resume::ResumeState;
use super::stdio::{JobInput, Logs, OutputState};
use super::tasks::Tasks;
use super::{Exec, ExecSettings};

/// The type of the exceptions that the execution service raises for faults in starting or running tasks.
pub(super) const EXEC: &str = "exec";

/// The context of the `complete` event (RFC 50).
#[derive(Serialize, Deserialize)]
pub(super) struct Complete {
    pub status: WaitStatus,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ExecJob {
    pub id: AttemptId,
    pub userid: UserId,
    pub may_rerun: bool,
    pub cgroup_needs: CgroupNeeds,
    /// The resources that it holds now.
    pub resources: Arc<ResourceSet>,
    pub stage: ExecStage,
    /// The signal that its tasks are ended with, once it has had a fatal exception.
    pub ended_by: Option<i32>,
    /// That fatal exception.
    pub cause: Option<Cause>,
    /// The ranks that were released ahead of the others.
    pub released: Idset,
    /// The signals that came before its launch.
    pub early_signals: Vec<i32>,
    /// The usage of all its steps, once they have ended.
    pub usage: Option<Usage>,
    pub durable: Durable,
    pub record: PendingRecord,
    pub manager: ManagerLink,
    pub tasks: Tasks,
    pub input: JobInput,
    pub output: OutputState,
    pub pmi: PmiState,
    pub port: SharedPort,
    pub queries: Queries<Query>,
    pub resume: ResumeState,
    pub termination: Termination,
    pub lost_tasks: LostTasks,
    #[serde(skip)]
    pub added: AddedSteps,
    #[serde(skip)]
    pub shell_barrier: ShellBarrier,
    #[serde(skip)]
    pub shutdown_check: ShutdownCheck,
    #[serde(skip)]
    timer: Option<(Timestamp, Timer)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ExecStage {
    /// Its J and its record so far are being read.
    Reading,
    /// Some of its nodes can't be reached yet.
    Waiting(Arc<Launch>),
    /// Its namespace is being made. Once that is durable the attempt counts as started.
    Opening(Arc<Launch>),
    Running,
    /// It is a mock job that will finish at this time, with this status.
    Mock(Timestamp, WaitStatus),
    /// It has ended, except that tasks on a lost node may run until their lease runs out.
    AwaitingLease {
        /// Whether this service received its tasks' events, and so has their results.
        was_followed: bool,
    },
    /// The end of its record is being written.
    Closing,
    Released,
}

impl ExecJob {
    pub fn new(request: &Start, manager: &Caller<Start>, owner: UserId, settings: &ExecSettings) -> ExecJob {
        let id = request.attempt_id();
        let mut durable = Durable::default();
        durable.attempt = id.number;
        ExecJob {
            id,
            userid: request.userid,
            may_rerun: request.may_rerun,
            cgroup_needs: CgroupNeeds::new(request.userid != owner, &request.jobspec, settings),
            resources: request.resources.clone(),
            stage: ExecStage::Reading,
            ended_by: None,
            cause: None,
            released: Idset::new(),
            early_signals: Vec::new(),
            usage: None,
            durable,
            record: PendingRecord::default(),
            manager: ManagerLink::new(id, manager),
            tasks: Tasks::new(&request.jobspec),
            input: JobInput::default(),
            output: OutputState::new(StepId::main(id)),
            pmi: PmiState::default(),
            port: SharedPort::default(),
            queries: Queries::default(),
            resume: ResumeState::default(),
            termination: Termination::default(),
            lost_tasks: LostTasks::default(),
            added: AddedSteps::default(),
            shell_barrier: ShellBarrier::default(),
            shutdown_check: ShutdownCheck::default(),
            timer: None,
        }
    }

    /// The step of the jobspec's tasks.
    pub fn step(&self) -> StepId {
        StepId::main(self.id)
    }

    /// Each step with the ranks on which it has not finished.
    pub fn steps(&self) -> impl Iterator<Item = (StepId, &Idset)> {
        [(self.step(), &self.tasks.active)]
            .into_iter()
            .chain(self.added.active())
    }

    /// The ranks on which tasks of any step may run.
    pub fn busy_ranks(&self) -> Idset {
        self.added
            .active()
            .fold(self.tasks.active.clone(), |ranks, (_, active)| ranks.union(active))
    }

    /// Borrows the parts for standard I/O together with the logs that they write.
    pub fn stdio(&mut self, ctx: &JobContext) -> (&mut JobInput, &mut OutputState, Logs<'_>) {
        let logs = Logs {
            record: &mut self.record,
            durable: &mut self.durable,
            now: ctx.wall_time(),
        };
        (&mut self.input, &mut self.output, logs)
    }

    /// Handles a repeated start request for this attempt, after a reload of this service or of the job manager.
    pub fn adopt(&mut self, request: &Start, manager: &Caller<Start>, ctx: &mut JobContext) {
        self.set_expiration(request.resources.expiration);
        let cause = self
            .cause
            .as_ref()
            .map(|cause| ExecProgress::Exception(cause.raised.clone()));
        self.manager
            .reconnect(manager, self.durable.state.status.is_some(), cause, ctx.cx);
    }

    /// When the time limit ends, on the wall clock. It is the expiration in R, unless the limit was extended.
    pub fn expiration(&self) -> Option<Timestamp> {
        match self.durable.state.extension {
            (recorded @ Some(_), extended) if recorded == self.resources.expiration => extended,
            _ => self.resources.expiration,
        }
    }

    pub fn set_expiration(&mut self, expiration: Option<Timestamp>) {
        if expiration != self.resources.expiration {
            Arc::make_mut(&mut self.resources).expiration = expiration;
            self.tasks.was_warned = false;
            self.durable.state.extension = (None, None);
            self.durable.mark_changed();
        }
    }

    /// Extends the time limit by a delay during which the job could not run.
    fn extend_limit(&mut self, delay: Duration) {
        self.durable.state.extension = (self.resources.expiration, self.expiration().map(|time| time + delay));
        self.durable.mark_changed();
    }

    /// Moves the expiration with a jump of the wall clock, so the job keeps its remaining time. The job manager does
    /// the same to R.
    pub fn follow_clock_step(&mut self, step: ClockStep) {
        if let (Some(recorded), Some(effective)) = (self.resources.expiration, self.expiration()) {
            Arc::make_mut(&mut self.resources).expiration = Some(step.apply(recorded));
            self.durable.state.extension = (self.resources.expiration, Some(step.apply(effective)));
            self.durable.mark_changed();
        }
    }

    /// Tells the job manager of the start. If the delay since the allocation, as for a prolog, is over
    /// `max-start-delay-percent` of the time limit, the limit is extended by that delay.
    pub fn announce_start(&mut self, ctx: &mut JobContext) {
        if let (Some(allocated), Some(expiration)) = (self.resources.starttime, self.expiration()) {
            let (delay, limit) = (ctx.wall_time().since(allocated), expiration.since(allocated));
            if delay.as_secs_f64() > limit.as_secs_f64() * ctx.settings.max_start_delay_percent / 100.0 {
                self.extend_limit(delay);
            }
        }
        self.durable.state.status = Some(WaitStatus::SUCCESS);
        self.manager.send(ExecProgress::Start {}, ctx.cx);
    }

    /// Raises an exception, unless the job is ending already. A fatal one ends it.
    pub fn raise(&mut self, raised: impl Into<Raised>, ctx: &mut JobContext) {
        let raised = raised.into();
        if self.ended_by.is_none() {
            self.manager.send(ExecProgress::Exception(raised.clone()), ctx.cx);
            if raised.exception.is_fatal() {
                self.terminate(raised, ctx);
            }
        }
    }

    /// Ends the job for a fatal exception, unless it is ending already.
    pub fn terminate(&mut self, raised: Raised, ctx: &mut JobContext) {
        if self.ended_by.is_none() {
            self.stop_tasks(&raised.exception, ctx);
            if !matches!(self.stage, ExecStage::Closing | ExecStage::Released) {
                self.save_cause(Cause {
                    raised,
                    no_rerun: None,
                    not_before: None,
                });
            }
        }
    }

    pub fn save_cause(&mut self, cause: Cause) {
        self.record
            .add(Op::put(durable::cause_key(self.id.job), durable::json_line(&cause)));
        self.cause = Some(cause);
    }

    pub fn time_out(&mut self, ctx: &mut JobContext) {
        self.raise(Exception::fatal(Exception::TIMEOUT, "the time limit was reached"), ctx);
    }

    /// Ends an attempt that has no task left. If it gave up tasks on a lost node, it first waits for their lease to run
    /// out.
    pub fn close_after_lease(&mut self, was_followed: bool, ctx: &mut JobContext) {
        if self.lost_tasks.deadline(ctx.now()).is_some() {
            let has_succeeded = self.ended_by.is_none() && self.durable.state.status == Some(WaitStatus::SUCCESS);
            if !self.record.is_canceled && !has_succeeded {
                self.stage = ExecStage::AwaitingLease { was_followed };
                return;
            }
            // A job that succeeded or was canceled does not run again, so it need not wait.
            self.durable.state.tasks_may_run = true;
        }
        if was_followed {
            self.record_results(ctx);
        }
        self.close(ctx);
    }

    /// Writes the end of the record. The finish is reported when that is stored.
    pub fn close(&mut self, ctx: &mut JobContext) {
        let (no_rerun, not_before) = (self.no_rerun(), self.not_before());
        if let Some(cause) = &self.cause
            && (no_rerun.is_some() || not_before.is_some())
        {
            self.save_cause(Cause {
                raised: cause.raised.clone(),
                no_rerun,
                not_before,
            });
        }
        if let Some(status) = self.durable.state.status {
            self.record.event(ctx.wall_time(), "complete", &Complete { status });
        }
        let writers = &self.durable.state.counts.writers;
        if self.may_rerun && !writers.is_empty() {
            self.record
                .put(self.id.job, super::earlier::WRITERS_KEY, durable::json_line(writers));
        }
        if let Some(op) = self.durable.remove(self.id.job) {
            self.record.add(op);
        }
        self.record.close(self.id.job, ctx.wall_time());
        self.stage = ExecStage::Closing;
    }

    fn no_rerun(&self) -> Option<NoRerun> {
        if self.durable.state.tasks_may_run {
            Some(NoRerun::TasksMayRun)
        } else if !self.input.is_all_recorded(&self.durable, &self.record) {
            Some(NoRerun::InputNotKept)
        } else {
            self.cause.as_ref()?.no_rerun
        }
    }

    fn not_before(&self) -> Option<Timestamp> {
        self.durable
            .state
            .not_before
            .or_else(|| self.cause.as_ref()?.not_before)
    }

    /// Sends the last responses.
    pub fn release(&mut self, ctx: &mut JobContext) {
        if let Some(status) = self.durable.state.status {
            let finished = Finished {
                status,
                usage: self.usage,
                no_rerun: self.no_rerun(),
                not_before: self.not_before(),
            };
            self.manager.send(ExecProgress::Finish(finished), ctx.cx);
        }
        let ranks = if self.released.is_empty() {
            "all".to_owned()
        } else {
            self.resources.ranks().difference(&self.released).to_string()
        };
        self.manager.send(ExecProgress::Release { ranks, last: true }, ctx.cx);
        self.stage = ExecStage::Released;
    }

    /// Whether the job manager has been sent the last response.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, ExecStage::Released) && !self.manager.has_unsent()
    }

    /// Whether it waits for no answer from the KVS, and so can be handed over.
    pub fn can_be_handed_over(&self) -> bool {
        !(matches!(self.stage, ExecStage::Reading) || self.record.is_writing || self.is_dirty())
    }

    /// Whether it has something to write.
    pub fn is_dirty(&self) -> bool {
        self.record.is_dirty() || self.durable.is_changed()
    }

    /// Takes every step that is due, and sets the timer for the next deadline. It is called after every event of the
    /// job.
    pub fn advance(&mut self, ctx: &mut JobContext) {
        let now = ctx.now();
        if let Some(delay) = self.tasks.take_launch_delay(now) {
            self.extend_limit(delay);
        }
        if ctx.nodes.is_resumable && matches!(self.stage, ExecStage::Waiting(_) | ExecStage::Running) {
            self.advance_absences(ctx);
        }
        let has_mock_ended = matches!(self.stage, ExecStage::Mock(end, _) if end <= now);
        if self.time_limit(ctx).is_some_and(|time| time <= now) && !has_mock_ended {
            self.time_out(ctx);
        }
        match self.stage {
            ExecStage::Waiting(_) => self.open(ctx),
            ExecStage::Mock(end, status) if end <= now => {
                self.durable.state.status = Some(status);
                self.close(ctx);
            }
            ExecStage::Running => self.advance_tasks(ctx),
            ExecStage::AwaitingLease { was_followed } => self.close_after_lease(was_followed, ctx),
            _ => {}
        }
        self.set_timer(ctx);
    }

    /// When the job is to be ended, on the steady clock. It is `None` while the remaining tasks can't be reached: they
    /// may have ended in time, and their hosts enforce the limit themselves.
    fn time_limit(&self, ctx: &JobContext) -> Option<Timestamp> {
        let is_running = self.ended_by.is_none() && matches!(self.stage, ExecStage::Running | ExecStage::Mock(..));
        // The check for a shutdown begins only when all tasks have ended.
        let has_ended = self.shutdown_check != ShutdownCheck::NotBegun;
        if !is_running || has_ended || self.tasks.is_launch_waiting() || self.resume.may_have_ended(&self.tasks.active)
        {
            return None;
        }
        Some(ctx.cx.to_steady(self.expiration()?))
    }

    /// When the signal of `--signal` is to be sent, and which it is.
    pub fn warning(&self, ctx: &JobContext) -> Option<(Timestamp, i32)> {
        let (signum, seconds) = self
            .tasks
            .step_info
            .as_ref()?
            .warning
            .filter(|_| !self.tasks.was_warned)?;
        Some((
            self.time_limit(ctx)? - Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
            signum,
        ))
    }

    fn next_deadline(&self, ctx: &JobContext) -> Option<Timestamp> {
        let absence = || {
            self.resume
                .next_deadline(|absence| ctx.nodes.deadline(absence, self.durable.lease, ctx.settings))
        };
        match self.stage {
            ExecStage::Waiting(_) => absence(),
            ExecStage::Running => {
                let warning = self.warning(ctx).map(|(time, _)| time);
                let times = [
                    self.time_limit(ctx),
                    warning,
                    self.exit_deadline(),
                    self.termination.next_kill(),
                    absence(),
                ];
                times.into_iter().flatten().min()
            }
            ExecStage::Mock(end, _) => Some(self.time_limit(ctx).map_or(end, |limit| limit.min(end))),
            ExecStage::AwaitingLease { .. } => self.lost_tasks.deadline(ctx.now()),
            ExecStage::Reading | ExecStage::Opening(_) | ExecStage::Closing | ExecStage::Released => None,
        }
    }

    fn set_timer(&mut self, ctx: &mut JobContext) {
        let next = self.next_deadline(ctx);
        if next == self.timer.map(|(time, _)| time) {
            return;
        }
        if let Some((_, timer)) = self.timer {
            ctx.cx.cancel(timer);
        }
        let id = self.id;
        let on_timer = move |exec: &mut Exec, cx: &mut _| {
            exec.with_attempt(id, cx, |job, _| job.timer = None);
        };
        self.timer = next.map(|time| (time, ctx.cx.at(time, on_timer)));
    }
}
