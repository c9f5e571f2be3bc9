// SPDX-License-Identifier: MPL-2.0
//! The scheduler service (RFC 27), which also checks feasibility. It has a thread of its own, so no match delays a
//! query.
//!
//! It keeps nothing that it can't get back: it learns the resources from the resource service, and who holds them
//! from the job manager. So it can be reloaded, and starts over when either of those is.

mod alloc;
mod exclusions;
mod feasibility;
mod handshake;
mod query;
mod settings;
#[cfg(test)]
mod tests;

use ferroflux_sched::Scheduler;
use ferroflux_service::{
    Access, Config, Context, Gate, Hosted, Methods, ModuleSpec, PhaseStatus, Placement, Service, Setup, Timer,
};
use ferroflux_wire::proto::job_manager::Started;
use ferroflux_wire::{Errno, Error, Json, Matchtag};
use serde_json::json;

use alloc::AnswerOutbox;
use feasibility::Checks;
use settings::SchedConfig;
pub(crate) use settings::is_node_exclusive;

pub const MODULE: ModuleSpec = ModuleSpec {
    aliases: &["sched-simple"],
    placement: Placement::Thread,
    tables: settings::TABLES,
    check: |config| SchedConfig::read(config).map(drop),
    ..ModuleSpec::new("sched", |setup| Ok(Hosted::boxed(Sched::new(setup)?)))
};

type Cx = Context<Sched>;

struct Sched {
    configured: SchedConfig,
    /// `None` until the resources have been acquired.
    scheduler: Option<Scheduler>,
    /// Whether the scheduler knows the running jobs. Until it does, the job manager's requests are meant for its
    /// predecessor, and will be made again.
    ready: bool,
    /// The hello that is under way.
    hello: Option<Matchtag>,
    /// The next try for a resource service that is not loaded.
    retry: Option<Timer>,
    /// The requests that wait until no hello is under way.
    until_hello_ends: Gate<Sched>,
    /// The requests that wait for `ready`.
    until_ready: Gate<Sched>,
    checks: Checks,
    outbox: AnswerOutbox,
    counters: SchedCounters,
}

#[derive(Default)]
struct SchedCounters {
    allocated: u64,
    denied: u64,
}

impl Sched {
    fn new(setup: &Setup) -> Result<Sched, Error> {
        Ok(Sched {
            configured: SchedConfig::read(&setup.config)?,
            scheduler: None,
            ready: false,
            hello: None,
            retry: None,
            until_hello_ends: Gate::default(),
            checks: Checks::new(setup),
            until_ready: Gate::default(),
            outbox: AnswerOutbox::default(),
            counters: SchedCounters::default(),
        })
    }

    /// Holds a request until the running jobs are known. A pass comes first, so that the answer is up to date.
    fn closed_until_ready(&mut self, cx: &mut Cx) -> Option<&mut Gate<Sched>> {
        self.schedule(cx);
        (!self.ready).then_some(&mut self.until_ready)
    }

    /// The scheduler, once it knows the running jobs.
    fn ready_scheduler(&mut self) -> Result<&mut Scheduler, Error> {
        let scheduler = self.scheduler.as_mut().filter(|_| self.ready);
        scheduler.ok_or_else(|| Error::new(Errno::EAGAIN, "the scheduler is not ready"))
    }
}

impl Service for Sched {
    fn methods(methods: &mut Methods<Self>) {
        alloc::methods(methods);
        feasibility::methods(methods);
        query::methods(methods);
        methods.defer(Access::Owner, Sched::catch_up);
        methods.event(|sched, Started, cx| sched.say_hello(cx));
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        // The resources may be known only once other brokers have started, and those wait for this one.
        self.acquire(cx);
        PhaseStatus::Done
    }

    fn flush(&mut self, cx: &mut Cx) {
        self.schedule(cx);
        if self.hello.is_none() {
            std::mem::take(&mut self.until_hello_ends).release(self, cx);
        }
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        let Ok(configured) = SchedConfig::read(config) else {
            return;
        };
        let before = std::mem::replace(&mut self.configured, configured);
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.configure(self.configured.settings.clone());
        }
        if before.queue_depth != self.configured.queue_depth {
            self.say_hello(cx);
        }
    }

    fn stats(&self) -> Json {
        let count = |count: fn(&Scheduler) -> usize| self.scheduler.as_ref().map_or(0, count);
        json!({
            "ready": self.ready,
            "waiting": count(Scheduler::waiting_jobs),
            "groups": count(Scheduler::waiting_groups),
            "running": count(Scheduler::running_jobs),
            "allocated": self.counters.allocated,
            "denied": self.counters.denied,
        })
    }

    fn clear_stats(&mut self) {
        self.counters = SchedCounters::default();
    }
}
