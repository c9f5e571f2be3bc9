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

use ferroflux_sched::Scheduler;
use ferroflux_service::{
    Access, Caller, Config, Context, Hosted, Methods, ModuleSpec, Placement, Service, Setup, Step, Timer,
};
use ferroflux_wire::proto::job_manager::Started;
use ferroflux_wire::proto::module::CatchUp;
use ferroflux_wire::{Error, Json, Matchtag};
use serde_json::json;

use alloc::Outbox;
use feasibility::Checks;
use settings::Configured;
pub(crate) use settings::is_node_exclusive;

pub const MODULE: ModuleSpec = ModuleSpec {
    aliases: &["sched-simple"],
    placement: Placement::Thread,
    tables: settings::TABLES,
    check: |config| Configured::read(config).map(drop),
    ..ModuleSpec::new("sched", |setup| Ok(Hosted::boxed(Sched::new(setup)?)))
};

type Cx = Context<Sched>;
/// Work that needs the scheduler, and so may have to wait for it.
type Task = Box<dyn FnOnce(&mut Scheduler, &mut Cx)>;

struct Sched {
    configured: Configured,
    /// `None` until the resources have been acquired.
    scheduler: Option<Scheduler>,
    /// Whether the scheduler knows all that jobs hold. Until it does, the job manager's requests are meant for its
    /// predecessor, and will be made again.
    ready: bool,
    /// The hello that is under way.
    hello: Option<Matchtag>,
    /// The next try for a resource service that is not loaded.
    retry: Option<Timer>,
    /// Those who wait for the end of the hello.
    catching_up: Vec<Caller<CatchUp>>,
    checks: Checks,
    awaiting_jobs: Vec<Task>,
    outbox: Outbox,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    allocated: u64,
    denied: u64,
}

impl Sched {
    fn new(setup: &Setup) -> Result<Sched, Error> {
        Ok(Sched {
            configured: Configured::read(&setup.config)?,
            scheduler: None,
            ready: false,
            hello: None,
            retry: None,
            catching_up: Vec::new(),
            checks: Checks::new(setup),
            awaiting_jobs: Vec::new(),
            outbox: Outbox::default(),
            counters: Counters::default(),
        })
    }
}

impl Service for Sched {
    fn methods(methods: &mut Methods<Self>) {
        alloc::serve(methods);
        query::serve(methods);
        methods.defer(Access::Owner, Sched::catch_up);
        methods.event(|sched, Started, cx| sched.greet(cx));
    }

    fn start(&mut self, cx: &mut Cx) -> Step {
        // The resources may be known only once other brokers have started, and those wait for this one.
        self.acquire(cx);
        Step::Done
    }

    fn flush(&mut self, cx: &mut Cx) {
        self.schedule(cx);
        self.answer_catch_ups(cx);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        let Ok(configured) = Configured::read(config) else { return };
        let before = std::mem::replace(&mut self.configured, configured);
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.configure(self.configured.settings.clone());
        }
        if before.queue_depth != self.configured.queue_depth {
            self.greet(cx);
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
        self.counters = Counters::default();
    }
}
