// SPDX-License-Identifier: MPL-2.0
//! The execution service, `job-exec` (RFC 32), on rank 0.
//!
//! It has the shell hosts of a job's nodes start its tasks, by way of the relays, and follows them to their end. It
//! keeps the job's time limit, and writes its guest namespace. A mock job ends here, on a timer.
//!
//! In a resumable instance jobs outlive it, and any other broker: see `resume` and `saved`.

mod added;
mod barrier;
mod containment;
mod ending;
mod handover;
mod job;
mod nodes;
mod pmi;
mod queries;
mod quoting;
mod record;
mod requests;
mod resume;
mod run;
pub(crate) mod saved;
mod settings;
mod start;
mod stdio;
mod terminal;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::duration::Fsd;
use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Exception, Severity};
use ferroflux_service::{Access, Config, Context, Hosted, Methods, ModuleSpec, Service, Setup, Step};
use ferroflux_wire::proto::broker::KeepJobs;
use ferroflux_wire::proto::exec::SERVICE;
use ferroflux_wire::proto::job_manager::{JobException, Started};
use ferroflux_wire::proto::shell::{News, Notice, Order, Orders};
use ferroflux_wire::{Error, Json, Sender};
use handover::Life;
use job::{Job, Stage, Turn};
use nodes::Nodes;
pub(crate) use nodes::Patience;
use serde_json::value::RawValue;
use settings::Settings;
use start::Method;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    in_recovery: false,
    tables: &["exec"],
    check: |config| Settings::read(config).map(drop),
    ..ModuleSpec::new(SERVICE, |setup| Ok(Hosted::boxed(Exec::new(setup)?)))
};

/// How long an order that can wait does so, for others to share its message.
const LINGER: Duration = Duration::from_millis(100);

/// A request that waits for its job to be reattached.
type Held = Box<dyn FnOnce(&mut Exec, &mut Context<Exec>)>;

struct Exec {
    owner: UserId,
    settings: Settings,
    jobs: BTreeMap<JobId, Box<Job>>,
    /// The jobs that have something to write.
    dirty: Vec<JobId>,
    /// The jobs that a client's leaving may matter to.
    with_added_steps: BTreeSet<JobId>,
    /// Who last sent a start request.
    manager: Option<Sender>,
    orders: Vec<Order>,
    /// Those that are not worth a message of their own.
    idle_orders: Vec<Order>,
    is_lingering: bool,
    nodes: Nodes,
    held: BTreeMap<JobId, Vec<Held>>,
    last_method: Option<(Arc<RawValue>, Method)>,
    watches_brokers: bool,
    life: Life,
    /// Why the service is stopping, if it was not told to.
    refusal: Option<Error>,
    started: u64,
    barriers: barrier::Barriers,
    viewers: terminal::Viewers,
}

fn not_running(id: JobId) -> Error {
    Error::not_found(format_args!("job {id} is not running"))
}

impl Exec {
    fn new(setup: &Setup) -> Result<Exec, Error> {
        Ok(Exec {
            owner: setup.owner,
            settings: Settings::read(&setup.config)?,
            jobs: BTreeMap::new(),
            dirty: Vec::new(),
            with_added_steps: BTreeSet::new(),
            manager: None,
            orders: Vec::new(),
            idle_orders: Vec::new(),
            is_lingering: false,
            nodes: Nodes::new(setup),
            held: BTreeMap::new(),
            last_method: None,
            watches_brokers: false,
            life: Life::Serving,
            refusal: None,
            started: 0,
            barriers: Default::default(),
            viewers: Default::default(),
        })
    }

    /// Acts on a job, if it is known, and sees to what follows from that.
    fn with_job<T>(
        &mut self,
        id: JobId,
        cx: &mut Context<Self>,
        action: impl FnOnce(&mut Job, &mut Turn) -> T,
    ) -> Option<T> {
        let job = self.jobs.get_mut(&id)?;
        let mut turn = Turn { cx, settings: &self.settings, nodes: &self.nodes, orders: &mut self.orders };
        let result = action(job, &mut turn);
        job.settle(&mut turn);
        if job.is_over() {
            self.jobs.remove(&id);
        } else if job.is_dirty() && self.dirty.last() != Some(&id) {
            self.dirty.push(id);
        }
        Some(result)
    }

    fn job_ids(&self, wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.jobs.values().filter(|job| wanted(job)).map(|job| job.id).collect()
    }

    fn hear(&mut self, notices: Vec<Notice>, cx: &mut Context<Self>) {
        for Notice { step, news } in notices {
            if let News::Here { rank, incarnation, attempts } = news {
                self.nodes.arrive(rank, incarnation, attempts.iter().map(|attempt| attempt.job).collect());
                continue;
            }
            self.welcome(cx);
            if let News::Gone { ranks, is_starting } = &news {
                self.miss(ranks, *is_starting, cx);
                continue;
            }
            self.with_job(step.job(), cx, |job, turn| match job.stage {
                Stage::Running if step.is_main() => job.hear(news, turn),
                Stage::Running => job.hear_added(step, news, turn),
                _ => {}
            });
        }
        self.welcome(cx);
    }

    /// From now on responses wait for the next start request.
    fn forget_manager(&mut self) {
        self.manager = None;
        self.jobs.values_mut().for_each(|job| job.manager = None);
    }

    fn send_batch(&mut self, cx: &mut Context<Self>) {
        self.write_records(cx);
        if !self.orders.is_empty() {
            self.orders.append(&mut self.idle_orders);
            cx.send(Orders(mem::take(&mut self.orders)));
        } else if !self.idle_orders.is_empty() && !mem::replace(&mut self.is_lingering, true) {
            cx.after(LINGER, |exec, _| {
                exec.is_lingering = false;
                exec.orders.append(&mut exec.idle_orders);
            });
        }
    }
}

impl Service for Exec {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, Exec::start_job);
        methods.event(|exec: &mut Exec, JobException { id, kind, severity, .. }, cx| {
            if severity == Severity::FATAL {
                exec.with_job(id, cx, |job, turn| {
                    job.record.is_canceled |= kind == Exception::CANCEL;
                    job.terminate(&Exception::fatal(kind, ""), turn);
                });
            }
        });
        methods.event(|exec: &mut Exec, Started, cx| {
            if exec.life == Life::Serving {
                exec.forget_manager();
                exec.say_hello(cx);
            }
        });
        methods.event(|exec: &mut Exec, KeepJobs, cx| {
            exec.nodes.keeps_jobs = true;
            exec.review_deadlines(cx);
        });
        requests::declare(methods);
        barrier::declare(methods);
        terminal::declare(methods);
    }

    fn start(&mut self, cx: &mut Context<Self>) -> Step {
        self.take_over(cx);
        self.await_quorum(cx);
        Step::Later
    }

    fn quiesce(&mut self, cx: &mut Context<Self>) -> Step {
        self.nodes.ending_since = Some(cx.now());
        self.review_deadlines(cx);
        Step::Done
    }

    fn stop(&mut self, cx: &mut Context<Self>) -> Step {
        self.hand_over(cx);
        Step::Later
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        if self.life == Life::Settling { self.deposit_when_at_rest(cx) } else { self.send_batch(cx) }
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Context<Self>) {
        if self.manager.as_ref() == Some(sender) {
            self.forget_manager();
        }
        self.viewers.forget(sender);
        for id in mem::take(&mut self.with_added_steps) {
            let has_steps = self.with_job(id, cx, |job, turn| {
                job.orphan_added(Some(sender), turn);
                !job.run.added.is_empty()
            });
            self.with_added_steps.extend(has_steps.filter(|has_steps| *has_steps).map(|_| id));
        }
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Context<Self>) {
        if let Ok(settings) = Settings::read(config) {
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
        let describe = |job: &Job| {
            let (active, away) = (job.run.busy_ranks(), job.run.tether.away());
            serde_json::json!({"active_ranks": active, "absent_ranks": away, "ending": job.ended_by.is_some()})
        };
        let jobs: serde_json::Map<_, _> = self.jobs.values().map(|job| (job.id.to_string(), describe(job))).collect();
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
