// SPDX-License-Identifier: MPL-2.0
//! The execution service, `job-exec` (RFC 32), on rank 0.
//!
//! It sends *orders* through the relays to the shell *hosts* of a job's nodes, which start the tasks. The hosts send
//! back *notices*, each with one event of a step, its `news`. A *step* is a set of tasks: those of the jobspec, or some
//! that were added later. The service enforces the job's time limit, and writes its guest namespace. A mock job reaches
//! no host, and ends on a timer.
//!
//! In a *resumable* instance, jobs survive a restart of this service and of any broker: see `durable` and `resume`.
//! Each attempt of a job is a new [`ExecJob`]. `start` keeps an attempt from starting twice, and `lease` keeps two from
//! overlapping.

mod absence;
mod added;
mod barrier;
mod containment;
mod context;
mod durable;
mod earlier;
mod ending;
mod handover;
mod job;
mod lease;
mod news;
mod nodes;
mod pmi;
mod port;
mod queries;
mod record;
mod requests;
mod resume;
mod settings;
mod start;
mod stdio;
mod tasks;
mod terminal;
#[cfg(test)]
mod tests;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use context::{JobContext, OrderOutbox};
use ferroflux_format::clock::ClockStep;
use ferroflux_format::duration::Fsd;
use ferroflux_format::{JobId, UserId};
use ferroflux_job::{AttemptId, Exception, Severity};
use ferroflux_service::{Access, Config, Context, Gate, Hosted, Methods, ModuleSpec, PhaseStatus, Service, Setup};
use ferroflux_wire::proto::broker::KeepJobs;
use ferroflux_wire::proto::exec::SERVICE;
use ferroflux_wire::proto::job_manager::{JobException, Started};
use ferroflux_wire::proto::shell::{Notice, Order, Orders, StepEvent};
use ferroflux_wire::{Error, Json, Sender};
use handover::ServiceState;
use job::{ExecJob, ExecStage};
use nodes::NodeStates;
pub(crate) use nodes::NodeTimeout;
use serde_json::value::RawValue;
use settings::ExecSettings;
use start::RunMethod;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    in_recovery: false,
    tables: &["exec"],
    check: |config| ExecSettings::read(config).map(drop),
    ..ModuleSpec::new(SERVICE, |setup| Ok(Hosted::boxed(Exec::new(setup)?)))
};

/// How long an order that is not urgent waits for others to share its message.
const LINGER: Duration = Duration::from_millis(100);

struct Exec {
    owner: UserId,
    settings: ExecSettings,
    /// The present attempt of each job.
    jobs: BTreeMap<JobId, Box<ExecJob>>,
    /// The jobs that have something to write.
    dirty: Vec<JobId>,
    /// The jobs that may have added steps, which end when their client disconnects.
    with_added_steps: BTreeSet<JobId>,
    /// Who last sent a start request.
    manager: Option<Sender>,
    outbox: OrderOutbox,
    /// Orders that are not urgent. They go with the next message, or after [`LINGER`].
    deferred_orders: Vec<Order>,
    is_lingering: bool,
    nodes: NodeStates,
    /// The requests that wait for their job to be reattached.
    held: BTreeMap<JobId, Gate<Exec>>,
    last_method: Option<(Arc<RawValue>, RunMethod)>,
    watches_brokers: bool,
    state: ServiceState,
    /// The error with which the job manager refused the hello, and for which the service is stopping.
    refusal: Option<Error>,
    started: u64,
    viewers: terminal::Viewers,
}

fn not_running(id: JobId) -> Error {
    Error::not_found(format_args!("job {id} is not running"))
}

impl Exec {
    fn new(setup: &Setup) -> Result<Exec, Error> {
        Ok(Exec {
            owner: setup.owner,
            settings: ExecSettings::read(&setup.config)?,
            jobs: BTreeMap::new(),
            dirty: Vec::new(),
            with_added_steps: BTreeSet::new(),
            manager: None,
            outbox: OrderOutbox::default(),
            deferred_orders: Vec::new(),
            is_lingering: false,
            nodes: NodeStates::new(setup),
            held: BTreeMap::new(),
            last_method: None,
            watches_brokers: false,
            state: ServiceState::Serving,
            refusal: None,
            started: 0,
            viewers: Default::default(),
        })
    }

    /// Acts on a job, if it is known, and then lets it advance.
    fn with_job<T>(
        &mut self,
        id: JobId,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut ExecJob, &mut JobContext) -> T,
    ) -> Option<T> {
        let job = self.jobs.get_mut(&id)?;
        let mut ctx = JobContext {
            cx,
            settings: &self.settings,
            nodes: &self.nodes,
            outbox: &mut self.outbox,
        };
        let result = action(job, &mut ctx);
        job.advance(&mut ctx);
        if job.is_over() {
            self.jobs.remove(&id);
        } else if job.is_dirty() && self.dirty.last() != Some(&id) {
            self.dirty.push(id);
        }
        Some(result)
    }

    /// Like [`Exec::with_job`], but does nothing if another attempt of the job is the present one.
    fn with_attempt<T>(
        &mut self,
        id: AttemptId,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut ExecJob, &mut JobContext) -> T,
    ) -> Option<T> {
        if self.jobs.get(&id.job)?.id != id {
            return None;
        }
        self.with_job(id.job, cx, action)
    }

    fn job_ids(&self, wanted: impl Fn(&ExecJob) -> bool) -> Vec<JobId> {
        self.jobs
            .values()
            .filter(|job| wanted(job))
            .map(|job| job.id.job)
            .collect()
    }

    fn on_notices(&mut self, notices: Vec<Notice>, cx: &mut Context<Self>) {
        for Notice { step, news } in notices {
            if let StepEvent::Here {
                rank,
                incarnation,
                attempts,
            } = news
            {
                self.nodes.arrive(rank, incarnation, attempts);
                continue;
            }
            self.resume_arrived_hosts(cx);
            if let StepEvent::Gone { ranks, is_starting } = &news {
                self.on_ranks_gone(ranks, *is_starting, cx);
                continue;
            }
            self.with_attempt(step.attempt, cx, |job, ctx| {
                if matches!(job.stage, ExecStage::Running) {
                    job.on_notice(step, news, ctx);
                }
            });
        }
        self.resume_arrived_hosts(cx);
    }

    /// Forgets the job manager. Each job keeps its responses until the next one repeats the start request.
    fn forget_manager(&mut self) {
        self.manager = None;
        for job in self.jobs.values_mut() {
            job.manager.disconnect();
        }
    }

    fn send_batch(&mut self, cx: &mut Context<Self>) {
        self.write_records(cx);
        if !self.outbox.0.is_empty() {
            self.outbox.0.append(&mut self.deferred_orders);
            cx.send(Orders(mem::take(&mut self.outbox.0)));
        } else if !self.deferred_orders.is_empty() && !mem::replace(&mut self.is_lingering, true) {
            cx.after(LINGER, |exec, _| {
                exec.is_lingering = false;
                exec.outbox.0.append(&mut exec.deferred_orders);
            });
        }
    }
}

impl Service for Exec {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, Exec::start_job);
        methods.event(
            |exec: &mut Exec,
             JobException {
                 id,
                 attempt,
                 kind,
                 severity,
             },
             cx| {
                if severity == Severity::FATAL {
                    exec.with_attempt(
                        AttemptId {
                            job: id,
                            number: attempt,
                        },
                        cx,
                        |job, ctx| {
                            job.record.is_canceled |= kind == Exception::CANCEL;
                            job.terminate(Exception::fatal(kind, "").into(), ctx);
                        },
                    );
                }
            },
        );
        methods.event(|exec: &mut Exec, Started, cx| {
            if exec.state == ServiceState::Serving {
                exec.forget_manager();
                exec.say_hello(cx);
            }
        });
        methods.event(|exec: &mut Exec, KeepJobs, cx| {
            exec.nodes.keeps_jobs = true;
            exec.review_deadlines(cx);
        });
        requests::methods(methods);
        barrier::methods(methods);
        terminal::methods(methods);
    }

    fn start(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        self.take_over(cx);
        self.await_quorum(cx);
        PhaseStatus::Later
    }

    fn quiesce(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        self.nodes.ending_since = Some(cx.now());
        self.review_deadlines(cx);
        PhaseStatus::Done
    }

    fn stop(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        self.hand_over(cx);
        PhaseStatus::Later
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        if self.state == ServiceState::Flushing {
            self.save_jobs_when_idle(cx)
        } else {
            self.send_batch(cx)
        }
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Context<Self>) {
        if self.manager.as_ref() == Some(sender) {
            self.forget_manager();
        }
        self.viewers.forget(sender);
        for id in mem::take(&mut self.with_added_steps) {
            let has_steps = self.with_job(id, cx, |job, ctx| {
                job.added.kill_steps_of(Some(sender), ctx.outbox);
                !job.added.is_empty()
            });
            if has_steps == Some(true) {
                self.with_added_steps.insert(id);
            }
        }
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Context<Self>) {
        if let Ok(settings) = ExecSettings::read(config) {
            self.settings = settings;
            self.review_deadlines(cx);
        }
    }

    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Context<Self>) {
        for id in self.job_ids(|_| true) {
            self.with_job(id, cx, |job, _| job.follow_clock_step(step));
        }
    }

    fn stats(&self) -> Json {
        let describe = |job: &ExecJob| {
            let (active, away) = (job.busy_ranks(), job.resume.away());
            serde_json::json!({"active_ranks": active, "absent_ranks": away, "ending": job.ended_by.is_some()})
        };
        let jobs: serde_json::Map<_, _> = self
            .jobs
            .values()
            .map(|job| (job.id.job.to_string(), describe(job)))
            .collect();
        serde_json::json!({
            "started": self.started,
            "kill-timeout": self.settings.kill_timeout.0.as_secs_f64(),
            "max-kill-count": self.settings.max_kill_count,
            "node-timeout": Fsd(self.nodes.timeout(&self.settings)).to_string(),
            "jobs": jobs,
        })
    }

    fn clear_stats(&mut self) {
        self.started = 0;
    }
}
