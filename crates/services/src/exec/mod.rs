// SPDX-License-Identifier: MPL-2.0
//! The execution service, `job-exec` (RFC 32), on rank 0.
//!
//! It has the shell hosts of a job's nodes start its tasks, by way of the relays, and follows them to their end. It
//! keeps the job's time limit, and writes its guest namespace. A mock job ends here, on a timer.

mod added;
mod ending;
mod handover;
mod job;
mod queries;
mod record;
mod requests;
mod run;
mod settings;
mod start;
mod stdio;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use ferroflux_broker::{Access, Config, Context, Hosted, Methods, ModuleSpec, Service, Setup, Step};
use ferroflux_format::{JobId, UserId};
use ferroflux_wire::job::{Exception, Severity};
use ferroflux_wire::proto::exec::SERVICE;
use ferroflux_wire::proto::job_manager::{JobException, Started};
use ferroflux_wire::proto::shell::{Notice, Order, Orders};
use ferroflux_wire::{Error, Json, Sender};
use handover::Life;
use job::{Job, Stage, Turn};
use serde_json::value::RawValue;
use settings::Settings;
use start::Method;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    tables: &["exec"],
    check: |config| Settings::read(config).map(drop),
    ..ModuleSpec::new(SERVICE, |setup| Ok(Hosted::boxed(Exec::new(setup)?)))
};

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
    last_method: Option<(Arc<RawValue>, Method)>,
    watches_brokers: bool,
    life: Life,
    /// Why the service is stopping, if it was not told to.
    refusal: Option<Error>,
    /// Whether the instance is ending, and so can't wait for a disk to recover.
    is_ending: bool,
    started: u64,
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
            last_method: None,
            watches_brokers: false,
            life: Life::Serving,
            refusal: None,
            is_ending: false,
            started: 0,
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
        let mut turn = Turn { cx, settings: &self.settings, orders: &mut self.orders };
        let result = action(job, &mut turn);
        job.settle(&mut turn);
        if job.is_over() {
            self.jobs.remove(&id);
        } else if job.record.is_dirty() && self.dirty.last() != Some(&id) {
            self.dirty.push(id);
        }
        Some(result)
    }

    fn hear(&mut self, Notice { step, news }: Notice, cx: &mut Context<Self>) {
        self.with_job(step.job, cx, |job, turn| match job.stage {
            Stage::Running if step.is_main() => job.hear(news, turn),
            Stage::Running => job.hear_added(step, news, turn),
            _ => {}
        });
    }

    /// From now on responses wait for the next start request.
    fn forget_manager(&mut self) {
        self.manager = None;
        self.jobs.values_mut().for_each(|job| job.manager = None);
    }

    fn send_batch(&mut self, cx: &mut Context<Self>) {
        self.write_records(cx);
        if !self.orders.is_empty() {
            cx.send(Orders(mem::take(&mut self.orders)));
        }
    }
}

impl Service for Exec {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, Exec::start_job);
        methods.event(|exec: &mut Exec, JobException { id, kind, severity }, cx| {
            if severity == Severity::FATAL {
                exec.with_job(id, cx, |job, turn| job.terminate(&Exception::fatal(kind, ""), turn));
            }
        });
        methods.event(|exec: &mut Exec, Started, cx| {
            if exec.life == Life::Serving {
                exec.forget_manager();
                exec.say_hello(cx);
            }
        });
        requests::declare(methods);
    }

    fn start(&mut self, cx: &mut Context<Self>) -> Step {
        self.take_over(cx);
        Step::Later
    }

    fn quiesce(&mut self, _: &mut Context<Self>) -> Step {
        self.is_ending = true;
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
        for id in mem::take(&mut self.with_added_steps) {
            let has_steps = self.with_job(id, cx, |job, turn| {
                job.orphan_added(Some(sender), turn);
                !job.run.added.is_empty()
            });
            self.with_added_steps.extend(has_steps.filter(|has_steps| *has_steps).map(|_| id));
        }
    }

    fn reconfigure(&mut self, config: &Config, _: &mut Context<Self>) {
        if let Ok(settings) = Settings::read(config) {
            self.settings = settings;
        }
    }

    fn stats(&self) -> Json {
        let describe =
            |job: &Job| serde_json::json!({"active_ranks": job.run.busy_ranks(), "ending": job.ended_by.is_some()});
        let jobs: serde_json::Map<_, _> = self.jobs.values().map(|job| (job.id.to_string(), describe(job))).collect();
        serde_json::json!({
            "started": self.started,
            "kill-timeout": self.settings.kill_timeout.0.as_secs_f64(),
            "max-kill-count": self.settings.max_kill_count,
            "jobs": jobs,
        })
    }

    fn clear_stats(&mut self) {
        self.started = 0;
    }
}
