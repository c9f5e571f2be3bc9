// SPDX-License-Identifier: MPL-2.0
//! Feasibility checks that wait for the resources to be known.
//!
//! Discovery takes a moment, or as long as the last host of a configured instance takes to start. Submissions wait
//! only for the moment. After it they are accepted, and the scheduler denies those that turn out to be impossible.

use std::mem;
use std::time::Duration;

use ferroflux_service::{Access, Gate, Level, Methods, Setup};
use ferroflux_wire::proto::sched::Feasibility;
use ferroflux_wire::{Empty, Error};

use super::exclusions::ExclusionCheck;
use super::{Cx, Sched};

/// How long the first check waits for the resources.
const RESOURCES_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Checks {
    exclusions: ExclusionCheck,
    until_resources: Gate<Sched>,
    has_timed_out: bool,
}

impl Checks {
    pub fn new(setup: &Setup) -> Checks {
        Checks {
            exclusions: ExclusionCheck::new(setup),
            until_resources: Gate::default(),
            has_timed_out: false,
        }
    }
}

pub(super) fn methods(methods: &mut Methods<Sched>) {
    methods.gated(closed_until_resources).answer(
        Access::Anyone,
        |sched, Feasibility { jobspec }: Feasibility, _, _| {
            if let Some(scheduler) = &mut sched.scheduler {
                sched
                    .checks
                    .exclusions
                    .check(&jobspec.constraints, scheduler.inventory())?;
                scheduler.check(&jobspec).map_err(Error::invalid)?;
            }
            Ok(Empty)
        },
    );
}

fn closed_until_resources<'a>(sched: &'a mut Sched, cx: &mut Cx) -> Option<&'a mut Gate<Sched>> {
    if sched.scheduler.is_some() || sched.checks.has_timed_out {
        return None;
    }
    if sched.checks.until_resources.is_empty() {
        cx.after(RESOURCES_TIMEOUT, |sched, cx| {
            if sched.scheduler.is_none() {
                cx.log(
                    Level::Warning,
                    "no job runs until the resources are known; `flux resource list` says why",
                );
            }
            sched.checks.has_timed_out = true;
            release(sched, cx);
        });
    }
    Some(&mut sched.checks.until_resources)
}

/// Answers the checks that wait.
pub(super) fn release(sched: &mut Sched, cx: &mut Cx) {
    mem::take(&mut sched.checks.until_resources).release(sched, cx);
}
