// SPDX-License-Identifier: MPL-2.0
//! Feasibility checks that wait for the resources to be known.
//!
//! Discovery takes a moment, or as long as the last host of a configured instance takes to start. Submissions wait
//! only for the moment. After it they are accepted, and the scheduler denies those that turn out to be impossible.

use std::time::Duration;

use ferroflux_sched::Scheduler;
use ferroflux_service::{Caller, Level, Setup};
use ferroflux_wire::proto::sched::Feasibility;
use ferroflux_wire::{Empty, Error};

use super::Cx;
use super::exclusions::ExclusionCheck;

/// How long the first check waits for the resources.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Checks {
    exclusions: ExclusionCheck,
    waiting: Vec<(Feasibility, Caller<Feasibility>)>,
    patience: Patience,
}

#[derive(Default, PartialEq, Eq)]
enum Patience {
    #[default]
    Untried,
    Running,
    Spent,
}

impl Checks {
    pub fn new(setup: &Setup) -> Checks {
        Checks { exclusions: ExclusionCheck::new(setup), waiting: Vec::new(), patience: Patience::default() }
    }

    pub fn push(&mut self, request: Feasibility, caller: &Caller<Feasibility>) {
        self.waiting.push((request, caller.clone()));
    }

    /// Answers the checks that wait, unless there is no scheduler yet and one may still come in time.
    pub fn answer(&mut self, mut scheduler: Option<&mut Scheduler>, cx: &mut Cx) {
        if scheduler.is_none() && self.patience != Patience::Spent {
            return self.start_waiting(cx);
        }
        for (request, caller) in self.waiting.drain(..) {
            let verdict = scheduler.as_mut().map_or(Ok(()), |scheduler| {
                self.exclusions.check(&request.jobspec.constraints, scheduler.inventory())?;
                scheduler.check(&request.jobspec).map_err(Error::invalid)
            });
            cx.respond(&caller, verdict.map(|()| Empty));
        }
    }

    fn start_waiting(&mut self, cx: &mut Cx) {
        if std::mem::replace(&mut self.patience, Patience::Running) != Patience::Untried {
            return;
        }
        cx.after(PATIENCE, |sched, cx| {
            if sched.scheduler.is_none() {
                cx.log(Level::Warning, "no job runs until the resources are known; `flux resource list` says why");
            }
            sched.checks.patience = Patience::Spent;
            sched.checks.answer(sched.scheduler.as_mut(), cx);
        });
    }
}
