// SPDX-License-Identifier: MPL-2.0
//! The outputs of a job and its parts: orders for the hosts, and responses for the job manager.

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::exec::{ExecProgress, Start, StartResponse};
use ferroflux_wire::proto::shell::{Action, Order, StepId};
use serde::{Deserialize, Serialize};

use super::nodes::NodeStates;
use super::{Exec, ExecSettings};

/// The parts of the service that a job may use while it handles an event.
pub(super) struct JobContext<'a> {
    pub cx: &'a mut Context<Exec>,
    pub settings: &'a ExecSettings,
    pub nodes: &'a NodeStates,
    pub outbox: &'a mut OrderOutbox,
}

impl JobContext<'_> {
    pub fn now(&self) -> Timestamp {
        self.cx.now()
    }

    pub fn wall_time(&self) -> Timestamp {
        self.cx.wall_time()
    }
}

/// The orders that go to the relay in the next message.
#[derive(Default)]
pub(super) struct OrderOutbox(pub Vec<Order>);

impl OrderOutbox {
    pub fn send(&mut self, step: StepId, ranks: Idset, action: Action) {
        if !ranks.is_empty() {
            self.0.push(Order {
                step,
                ranks,
                query: None,
                action,
            });
        }
    }

    /// Sends an order that each host answers with the number `query`.
    pub fn ask(&mut self, step: StepId, ranks: Idset, query: u32, action: Action) {
        self.0.push(Order {
            step,
            ranks,
            query: Some(query),
            action,
        });
    }
}

/// The open start request of an attempt. While the job manager is being reloaded, responses wait for its next request.
#[derive(Serialize, Deserialize)]
pub(super) struct ManagerLink {
    id: AttemptId,
    unsent: Vec<ExecProgress>,
    #[serde(skip)]
    caller: Option<Caller<Start>>,
}

impl ManagerLink {
    pub fn new(id: AttemptId, caller: &Caller<Start>) -> ManagerLink {
        ManagerLink {
            id,
            unsent: Vec::new(),
            caller: Some(caller.clone()),
        }
    }

    pub fn send(&mut self, progress: ExecProgress, cx: &mut Context<Exec>) {
        match &self.caller {
            Some(caller) => cx.reply(
                caller,
                StartResponse {
                    id: self.id.job,
                    attempt: self.id.number,
                    progress,
                },
            ),
            None => self.unsent.push(progress),
        }
    }

    pub fn disconnect(&mut self) {
        self.caller = None;
    }

    /// Attaches the start request of a new job manager. The start and the `cause` of the job's end are sent again
    /// first, since the old job manager may not have recorded them.
    pub fn reconnect(
        &mut self,
        caller: &Caller<Start>,
        has_started: bool,
        cause: Option<ExecProgress>,
        cx: &mut Context<Exec>,
    ) {
        self.caller = Some(caller.clone());
        let unsent = std::mem::take(&mut self.unsent);
        if has_started && !unsent.contains(&ExecProgress::Start {}) {
            self.send(ExecProgress::Reattached {}, cx);
        }
        if let Some(cause) = cause.filter(|cause| !unsent.contains(cause)) {
            self.send(cause, cx);
        }
        for progress in unsent {
            self.send(progress, cx);
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }
}
