// SPDX-License-Identifier: MPL-2.0
//! Feasibility checks that wait for the resources to be known.
//!
//! Discovery takes a moment, or as long as the last host of a configured instance takes to start. Submissions wait
//! only for the moment. After it they are accepted, and the scheduler denies those that turn out to be impossible.

use std::time::Duration;

use ferroflux_broker::{Caller, Level};
use ferroflux_sched::Scheduler;
use ferroflux_wire::proto::sched::Feasibility;
use ferroflux_wire::{Empty, Error};

use super::Cx;

/// How long the first check waits for the resources.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Checks {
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
    pub fn push(&mut self, request: Feasibility, caller: &Caller<Feasibility>) {
        self.waiting.push((request, caller.clone()));
    }

    /// Answers the checks that wait, unless there is no scheduler yet and one may still come in time.
    pub fn answer(&mut self, mut scheduler: Option<&mut Scheduler>, cx: &mut Cx) {
        if scheduler.is_none() && self.patience != Patience::Spent {
            return self.start_waiting(cx);
        }
        for (request, caller) in self.waiting.drain(..) {
            let verdict = scheduler.as_mut().map_or(Ok(()), |scheduler| scheduler.check(&request.jobspec));
            cx.respond(&caller, verdict.map(|()| Empty).map_err(Error::invalid));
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
