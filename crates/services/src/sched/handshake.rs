// SPDX-License-Identifier: MPL-2.0
//! How the scheduler gets started: it acquires the resources (RFC 28), says hello to the job manager to learn who
//! holds them, and says that it is ready (RFC 27).

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_job::Exception;
use ferroflux_resource::{Graph, GraphError, ResourceSet};
use ferroflux_sched::Scheduler;
use ferroflux_service::{Caller, Level};
use ferroflux_wire::proto::job_manager::{HeldResources, Raise, ReadyMode, SchedHello, SchedReady};
use ferroflux_wire::proto::module::CatchUp;
use ferroflux_wire::proto::resource::{Acquire, Acquired};
use ferroflux_wire::{Empty, Errno, Error, Target};

use super::{Cx, Sched, feasibility};
use crate::common::unless_zero;

/// How long to wait before asking again for a resource service that is not loaded.
const RETRY: Duration = Duration::from_millis(250);

impl Sched {
    pub(super) fn acquire(&mut self, cx: &mut Cx) {
        self.retry = None;
        let mut answered = false;
        cx.stream(Acquire, move |sched, update, cx| match update {
            Ok(update) => {
                answered = true;
                sched.take_update(update, cx);
            }
            Err(error) if error.errno != Errno::ENOSYS => cx.fail(error.context("acquiring the resources")),
            // The resource service is being reloaded. Jobs go on being scheduled on what it last said.
            Err(_) if answered => sched.acquire(cx),
            Err(_) => sched.retry = Some(cx.after(RETRY, Sched::acquire)),
        });
    }

    /// Answers once the scheduler has the present state of the resource service and the job manager, if those are
    /// loaded.
    pub(super) fn catch_up(&mut self, _: CatchUp, caller: &Caller<CatchUp>, cx: &mut Cx) -> Result<(), Error> {
        if let Some(timer) = self.retry {
            cx.cancel(timer);
            self.acquire(cx);
        }
        // The service's updates come before this answer, and one with a new inventory starts a hello.
        let caller = caller.clone();
        cx.to(Target::Any)
            .service("resource")
            .call(CatchUp, move |sched, _, _| {
                sched.until_hello_ends.wait(move |_, _, cx| cx.reply(&caller, Empty));
            });
        Ok(())
    }

    fn take_update(&mut self, update: Acquired, cx: &mut Cx) {
        if let Some(inventory) = &update.resources {
            match update.graph.clone().map_or_else(|| graph_of(inventory), Ok) {
                Ok(graph) => self.scheduler = Some(Scheduler::new(inventory, graph, self.configured.settings.clone())),
                Err(error) => return cx.fail(format_args!("the resource graph: {error}")),
            }
            self.say_hello(cx);
        }
        let Some(scheduler) = &mut self.scheduler else { return };
        for (ranks, up) in [(&update.up, true), (&update.down, false)] {
            if let Some(ranks) = ranks {
                scheduler.set_up(ranks, up);
            }
        }
        if let Some(ranks) = &update.away {
            scheduler.set_away(ranks);
        }
        if let Some(expiration) = update.expiration {
            scheduler.set_expiration(unless_zero(expiration));
        }
        if let Some(ranks) = &update.shrink {
            scheduler.shrink(ranks);
        }
        if !update.property_add.is_empty() || !update.property_remove.is_empty() {
            scheduler.change_properties(&update.property_add, &update.property_remove);
        }
        feasibility::release(self, cx);
    }

    /// Forgets all jobs, and learns them again from the job manager.
    pub(super) fn say_hello(&mut self, cx: &mut Cx) {
        let Some(scheduler) = &mut self.scheduler else { return };
        scheduler.forget_jobs();
        self.ready = false;
        self.outbox = Default::default();
        if let Some(earlier) = self.hello.take() {
            cx.forget(earlier);
        }
        let mut held = Vec::new();
        self.hello = Some(cx.stream(SchedHello { partial_ok: true }, move |sched, job, cx| {
            let error = match job {
                Ok(job) => return held.push(job),
                Err(error) => error,
            };
            sched.hello = None;
            if error.is_end() {
                sched.get_ready(mem::take(&mut held), cx)
            } else {
                give_up("saying hello", error, cx)
            }
        }));
    }

    fn get_ready(&mut self, mut held: Vec<HeldResources>, cx: &mut Cx) {
        let Some(scheduler) = &mut self.scheduler else { return };
        held.sort_by_cached_key(|job| job.resources.as_deref().map(Certainty::of));
        for job in held {
            restore(scheduler, job, cx);
        }
        let limit = self.configured.queue_depth.map(|depth| depth.get());
        let mode = if limit.is_some() {
            ReadyMode::Limited
        } else {
            ReadyMode::Unlimited
        };
        cx.call(
            SchedReady {
                mode,
                limit,
                demand_only: true,
            },
            |_, answer, cx| {
                if let Err(error) = answer {
                    give_up("getting ready", error, cx);
                }
            },
        );
        self.ready = true;
        mem::take(&mut self.until_ready).release(self, cx);
    }
}

/// How exactly an R says what its job holds. Jobs are restored in this order, so that no guess takes what another job
/// is known to have.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    /// Its graph lists everything.
    Exact,
    /// It has no graph, and is taken to hold a whole node where it has all of the cores and GPUs.
    NoGraph,
    /// It may hold a rack, and is then given all that is free in it. That includes nodes which it has given back.
    AboveNodes,
}

impl Certainty {
    fn of(resources: &ResourceSet) -> Certainty {
        let Some(graph) = resources.graph() else {
            return Certainty::NoGraph;
        };
        let is_held_above = graph
            .vertices()
            .iter()
            .any(|vertex| vertex.node.is_none() && vertex.pool.exclusive);
        if is_held_above {
            Certainty::AboveNodes
        } else {
            Certainty::Exact
        }
    }
}

fn graph_of(inventory: &ResourceSet) -> Result<Arc<Graph>, GraphError> {
    inventory
        .graph()
        .map_or_else(|| Ok(Arc::new(Graph::flat(inventory))), |graph| graph.fit(inventory))
}

/// A job whose resources can't be set aside again is ended, since they may be given to another.
fn restore(
    scheduler: &mut Scheduler,
    HeldResources {
        id, free, resources, ..
    }: HeldResources,
    cx: &mut Cx,
) {
    let result = match resources {
        Some(resources) => scheduler
            .restore(id, &resources, &free.unwrap_or_default())
            .map_err(|it| it.to_string()),
        None => Err("the job manager did not pass its R".to_owned()),
    };
    if let Err(cause) = result {
        let note = format!("the scheduler cannot restore the job's resources: {cause}");
        cx.log(Level::Error, format_args!("job {id}: {note}"));
        // The request fails if the job is over already, and then there is nothing to do.
        let request = Raise {
            id: id.job,
            exception: Exception::fatal("scheduler-restart", note),
        };
        cx.call(request, |_, _, _| {});
    }
}

/// Fails the module, unless the error is that the job manager is not loaded. Its `Started` event then begins a new
/// hello.
fn give_up(doing: &str, error: Error, cx: &mut Cx) {
    if error.errno != Errno::ENOSYS {
        cx.fail(error.context(doing));
    }
}
