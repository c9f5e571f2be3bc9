// SPDX-License-Identifier: MPL-2.0
//! A job from its start request to its final release.
//!
//! All that is due at some time is kept as that time. One timer serves the earliest, so a job can be handed to
//! another execution service as plain data.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_job::{Exception, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Context, Timer};
use ferroflux_wire::proto::exec::{Progress, Start, StartResponse};
use ferroflux_wire::proto::shell::{Action, Launch, Order, StepId};
use serde::{Deserialize, Serialize};

use super::containment::Claim;
use super::nodes::Nodes;
use super::record::Record;
use super::run::Run;
use super::saved::Unsaved;
use super::{Exec, Settings};

/// The type of the exceptions that the execution service raises for faults in starting or running tasks.
pub(super) const EXEC: &str = "exec";

/// The context of the `complete` event (RFC 50).
#[derive(Serialize, Deserialize)]
pub(super) struct Complete {
    pub status: WaitStatus,
}

/// What a job acts on.
pub(super) struct Turn<'a> {
    pub cx: &'a mut Context<Exec>,
    pub settings: &'a Settings,
    pub nodes: &'a Nodes,
    pub orders: &'a mut Vec<Order>,
}

impl Turn<'_> {
    pub fn now(&self) -> Timestamp {
        self.cx.now()
    }

    pub fn wall_time(&self) -> Timestamp {
        self.cx.wall_time()
    }

    pub fn order(&mut self, step: StepId, ranks: Idset, action: Action) {
        if !ranks.is_empty() {
            self.orders.push(Order { step, ranks, query: None, action });
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub id: JobId,
    pub userid: UserId,
    pub claim: Claim,
    /// What it holds now.
    pub resources: Arc<ResourceSet>,
    pub expiration: Option<Timestamp>,
    pub stage: Stage,
    /// The signal that it was told to end with, once it has had a fatal exception.
    pub ended_by: Option<i32>,
    /// That exception. A job manager that could not record it may have lost it, so each new one is told again.
    pub cause: Option<Exception>,
    /// The greatest wait status so far, from its start on.
    pub status: Option<WaitStatus>,
    /// The ranks that were released ahead of the others.
    pub released: Idset,
    /// The signals that came before its launch.
    pub early_signals: Vec<i32>,
    pub run: Run,
    pub record: Record,
    pub unsaved: Unsaved,
    /// The responses that wait for a job manager.
    unsent: Vec<Progress>,
    #[serde(skip)]
    pub manager: Option<Caller<Start>>,
    #[serde(skip)]
    timer: Option<(Timestamp, Timer)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Stage {
    /// Its J is being read.
    Reading,
    /// Some of its nodes can't be reached yet.
    Waiting(Arc<Launch>),
    /// Its namespace is being made. Once that is durable the job counts as started.
    Opening(Arc<Launch>),
    Running,
    /// It is a mock job that will finish at this time, with this status.
    Pretending(Timestamp, WaitStatus),
    /// The end of its record is being written.
    Closing,
    Released,
}

impl Job {
    pub fn new(request: &Start, manager: &Caller<Start>) -> Job {
        Job {
            id: request.id,
            userid: request.userid,
            claim: Claim::default(),
            resources: request.resources.clone(),
            expiration: request.resources.expiration,
            stage: Stage::Reading,
            ended_by: None,
            cause: None,
            status: None,
            released: Idset::new(),
            early_signals: Vec::new(),
            run: Run::new(&request.jobspec),
            record: Record::default(),
            unsaved: Unsaved::default(),
            unsent: Vec::new(),
            manager: Some(manager.clone()),
            timer: None,
        }
    }

    pub fn respond(&mut self, progress: Progress, turn: &mut Turn) {
        match &self.manager {
            Some(manager) => {
                turn.cx.reply(manager, StartResponse { id: self.id, attempt: Default::default(), progress })
            }
            None => self.unsent.push(progress),
        }
    }

    /// Takes a start request for a job that is known, after a reload of this service or of the job manager.
    pub fn adopt(&mut self, request: &Start, manager: &Caller<Start>, turn: &mut Turn) {
        self.manager = Some(manager.clone());
        self.set_expiration(request.resources.expiration);
        let unsent = std::mem::take(&mut self.unsent);
        if self.status.is_some() && !unsent.contains(&Progress::Start {}) {
            self.respond(Progress::Reattached {}, turn);
        }
        let cause =
            self.cause.clone().map(|cause| Progress::Exception(cause.into())).filter(|cause| !unsent.contains(cause));
        cause.into_iter().chain(unsent).for_each(|progress| self.respond(progress, turn));
    }

    pub fn set_expiration(&mut self, expiration: Option<Timestamp>) {
        if expiration == self.resources.expiration {
            return;
        }
        Arc::make_mut(&mut self.resources).expiration = expiration;
        self.expiration = expiration;
        self.run.was_warned = false;
        self.unsaved.note();
    }

    /// Leaves the job the time that it had before the wall clock jumped. The job manager does the same to the job's R.
    pub fn follow_clock_step(&mut self, step: ClockStep) {
        if let Some(recorded) = self.resources.expiration {
            Arc::make_mut(&mut self.resources).expiration = Some(step.apply(recorded));
            self.expiration = self.expiration.map(|time| step.apply(time));
            self.unsaved.note();
        }
    }

    /// Tells the job manager of the start. A short job that waited long for it, as for a prolog, gets that time back.
    pub fn announce_start(&mut self, turn: &mut Turn) {
        if let (Some(allocated), Some(expiration)) = (self.resources.starttime, self.expiration) {
            let (delay, limit) = (turn.wall_time().since(allocated), expiration.since(allocated));
            if delay.as_secs_f64() > limit.as_secs_f64() * turn.settings.max_start_delay_percent / 100.0 {
                self.expiration = Some(expiration + delay);
                self.unsaved.note();
            }
        }
        self.status = Some(WaitStatus::SUCCESS);
        self.respond(Progress::Start {}, turn);
    }

    /// Raises an exception, unless the job is ending already. A fatal one ends it.
    pub fn raise(&mut self, exception: Exception, turn: &mut Turn) {
        if self.ended_by.is_some() {
            return;
        }
        self.respond(Progress::Exception(exception.clone().into()), turn);
        if exception.is_fatal() {
            self.terminate(&exception, turn);
        }
    }

    /// Ends the job for a fatal exception.
    pub fn terminate(&mut self, exception: &Exception, turn: &mut Turn) {
        if self.ended_by.is_some() {
            return;
        }
        let signum = if exception.kind == Exception::TIMEOUT { libc::SIGALRM } else { turn.settings.term_signal };
        self.ended_by = Some(signum);
        if !matches!(self.stage, Stage::Closing | Stage::Released) {
            self.save_cause(exception);
        }
        match self.stage {
            Stage::Pretending(..) => self.stage = Stage::Pretending(turn.now(), WaitStatus(signum)),
            Stage::Running => {
                self.remark(exception, turn);
                self.doom(self.run.busy_ranks(), signum, turn);
            }
            Stage::Reading | Stage::Waiting(_) | Stage::Opening(_) | Stage::Closing | Stage::Released => {}
        }
    }

    pub fn worsen_status(&mut self, status: WaitStatus) {
        self.status = self.status.map(|so_far| WaitStatus(so_far.0.max(status.0)));
    }

    /// Writes the end of the record. The finish is reported when that is stored.
    pub fn close(&mut self, turn: &mut Turn) {
        self.status
            .into_iter()
            .for_each(|status| self.record.event(turn.wall_time(), "complete", &Complete { status }));
        self.discard_saved();
        self.record.close(self.id, turn.wall_time());
        self.stage = Stage::Closing;
    }

    /// Sends the last responses.
    pub fn release(&mut self, turn: &mut Turn) {
        self.status.into_iter().for_each(|status| self.respond(Progress::Finish(status.into()), turn));
        let rest = || self.resources.ranks().difference(&self.released).to_string();
        let ranks = if self.released.is_empty() { "all".to_owned() } else { rest() };
        self.respond(Progress::Release { ranks, last: true }, turn);
        self.stage = Stage::Released;
    }

    /// Whether the job manager has heard the last of it.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Released) && self.unsent.is_empty()
    }

    /// Whether it waits for no answer from the KVS, and so can be handed over.
    pub fn is_at_rest(&self) -> bool {
        !(matches!(self.stage, Stage::Reading) || self.record.is_writing || self.is_dirty())
    }

    /// Whether it has something to write.
    pub fn is_dirty(&self) -> bool {
        self.record.is_dirty() || self.unsaved.is_changed()
    }

    /// Does what is due, and sets the timer for what is next. It is called after whatever has happened to the job.
    pub fn settle(&mut self, turn: &mut Turn) {
        let is_due = |time: Option<Timestamp>, turn: &Turn| time.is_some_and(|time| time <= turn.now());
        let is_done_pretending =
            |job: &Job, turn: &Turn| matches!(job.stage, Stage::Pretending(end, _) if end <= turn.now());
        self.settle_launch_wait(turn);
        if turn.nodes.is_resumable && matches!(self.stage, Stage::Waiting(_) | Stage::Running) {
            self.settle_tether(turn);
        }
        if is_due(self.time_limit(turn), turn) && !is_done_pretending(self, turn) {
            self.time_out(turn);
        }
        match self.stage {
            Stage::Waiting(_) => self.open(turn),
            Stage::Pretending(_, status) if is_done_pretending(self, turn) => {
                self.status = Some(status);
                self.close(turn);
            }
            Stage::Running => self.settle_run(turn),
            _ => {}
        }
        self.set_timer(turn);
    }

    pub fn time_out(&mut self, turn: &mut Turn) {
        self.raise(Exception::fatal(Exception::TIMEOUT, "the time limit was reached"), turn);
    }

    /// When the job is to be ended, on the steady clock. Hosts that can't be reached keep the limit themselves, and their
    /// tasks may have ended in time.
    fn time_limit(&self, turn: &Turn) -> Option<Timestamp> {
        let is_limited = self.ended_by.is_none() && matches!(self.stage, Stage::Running | Stage::Pretending(..));
        let is_limited = is_limited && !self.run.launch_wait.is_waiting();
        let expiration = self.expiration.filter(|_| is_limited && !self.run.tether.doubts(&self.run.active))?;
        Some(turn.cx.to_steady(expiration))
    }

    /// When the signal of `--signal` is to be sent, and which it is.
    pub fn warning(&self, turn: &Turn) -> Option<(Timestamp, i32)> {
        let (signum, seconds) = self.run.outline.as_ref()?.warning.filter(|_| !self.run.was_warned)?;
        Some((self.time_limit(turn)? - Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX), signum))
    }

    fn set_timer(&mut self, turn: &mut Turn) {
        let others = match self.stage {
            Stage::Pretending(end, _) => [Some(end), None, None],
            Stage::Running => [self.warning(turn).map(|(time, _)| time), self.exit_deadline(), self.run.next_kill()],
            _ => [None; 3],
        };
        let absence = self.absence_deadline(turn).filter(|_| matches!(self.stage, Stage::Waiting(_) | Stage::Running));
        let next = others.into_iter().chain([self.time_limit(turn), absence]).flatten().min();
        if next == self.timer.map(|(time, _)| time) {
            return;
        }
        self.timer.into_iter().for_each(|(_, timer)| turn.cx.cancel(timer));
        let id = self.id;
        let ring = move |exec: &mut Exec, cx: &mut _| {
            exec.with_job(id, cx, |job, _| job.timer = None);
        };
        self.timer = next.map(|time| (time, turn.cx.at(time, ring)));
    }
}
