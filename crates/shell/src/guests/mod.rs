// SPDX-License-Identifier: MPL-2.0
//! The jobs of guests. Each has a shell of its own on each node, which runs as the guest, through the IMP (RFC 15).
//!
//! The owner's host stands between that shell and the broker, so the shell needs no right in the instance, and outlives
//! a broker as the host does. Neither side trusts the other: [`filter`] checks the shell's notices, and [`inside`]
//! checks that the owner launches only what the guest signed.

mod filter;
pub mod inside;
mod shell;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_resource::Topology;
use ferroflux_wire::proto::shell::{
    Action, Containment, Contribution, HostSettings, Launch, Order, Rule, StepEvent, StepId, StepPhase, VersionRange,
};
use mio::Token;
use serde::{Deserialize, Serialize};

use crate::descriptors::{DescriptorLease, DescriptorNeed};
use crate::failure::{FaultOf, StepFailure};
use crate::host::HostContext;
use crate::node::LocalNode;
use shell::GuestShell;
pub use shell::StartedImp;

/// Our tokens begin here. Those of steps have a serial above them.
const FIRST_TOKEN: usize = 16;

/// The host's descriptors for a shell: its socket and its errors, and three more while it starts.
pub const SHELL_NEED: DescriptorNeed = DescriptorNeed {
    count: 5,
    is_multi_node: false,
};

/// The path of the IMP and the job's containment, if a launch is a guest's.
pub fn imp_of(launch: &Launch) -> Option<(&str, &Containment)> {
    let containment = launch.containment.as_deref()?;
    let Rule::Guest { imp } = &containment.rule else {
        return None;
    };
    Some((imp, containment))
}

/// The first message to a shell, as JSON.
#[derive(Serialize, Deserialize)]
struct ShellSettings {
    versions: VersionRange,
    settings: HostSettings,
    uri: String,
    topology: Arc<Topology>,
    interface_hint: Option<String>,
}

/// The shells of guests on this node.
#[derive(Default)]
pub struct Guests {
    shells: BTreeMap<AttemptId, GuestShell>,
    attempts: BTreeMap<Token, AttemptId>,
    leases: BTreeMap<AttemptId, DescriptorLease>,
    /// The attempts whose shells have had an event in this turn.
    changed: Vec<AttemptId>,
}

impl Guests {
    pub fn is_empty(&self) -> bool {
        self.shells.is_empty()
    }

    /// Starts the shell of a guest's job, unless it has one, and returns it a launch.
    pub fn launch(
        &mut self,
        step: StepId,
        launch: Arc<Launch>,
        lease: Option<DescriptorLease>,
        node: &LocalNode,
        cx: &mut HostContext,
    ) {
        if let Some((imp, containment)) = imp_of(&launch).filter(|_| !self.shells.contains_key(&step.attempt)) {
            let token = (FIRST_TOKEN..)
                .map(Token)
                .find(|token| !self.attempts.contains_key(token))
                .expect("tokens are endless");
            match GuestShell::start(imp, step, &launch, containment, token, node, cx) {
                Ok(shell) => self.shells.insert(step.attempt, shell),
                Err(error) => {
                    // The node may be out of descriptors or memory.
                    let fault = if error.is::<std::io::Error>() {
                        FaultOf::Either
                    } else {
                        FaultOf::Job
                    };
                    let note = format!("can't start the guest's shell: {error}");
                    let failure = StepFailure {
                        note,
                        exit_code: 1,
                        fault,
                    };
                    return refuse(step, failure, cx);
                }
            };
            self.attempts.insert(token, step.attempt);
            if let Some(lease) = lease {
                self.leases.insert(step.attempt, lease);
            }
        }
        self.obey(Order {
            step,
            ranks: Idset::single(cx.rank.0),
            query: None,
            action: Action::Launch(launch),
        });
    }

    /// Takes an order if its job has a guest's shell, and otherwise returns it.
    pub fn obey(&mut self, order: Order) -> Option<Order> {
        let Some(shell) = self.shells.get_mut(&order.step.attempt) else {
            return Some(order);
        };
        self.changed.push(order.step.attempt);
        shell.obey(order);
        None
    }

    /// Returns whether an event is ours.
    pub fn event(&mut self, token: Token) -> bool {
        let Some(&attempt) = self.attempts.get(&token) else {
            return false;
        };
        self.changed.push(attempt);
        true
    }

    pub fn started(&mut self, attempt: AttemptId, started: StartedImp) {
        self.shells
            .get_mut(&attempt)
            .expect("a shell stays until its IMP has ended")
            .started(started);
        self.changed.push(attempt);
    }

    /// Finds the shells whose IMP has exited, after a `SIGCHLD`. Those signals merge, so every shell is checked.
    pub fn check_exits(&mut self) {
        for (attempt, shell) in &self.shells {
            if shell.has_exited() {
                self.changed.push(*attempt);
            }
        }
    }

    /// Advances those shells, and returns the orders that came too late for a shell.
    pub fn advance(&mut self, cx: &mut HostContext) -> Vec<Order> {
        let mut late = Vec::new();
        self.changed.dedup();
        for attempt in mem::take(&mut self.changed) {
            if let Some(orders) = self.shells.get_mut(&attempt).and_then(|shell| shell.advance(cx)) {
                late.extend(orders);
                self.shells.remove(&attempt);
                self.leases.remove(&attempt);
                self.attempts.retain(|_, other| *other != attempt);
            }
        }
        late
    }

    /// Tells every shell to end its tasks and exit.
    pub fn end_all(&mut self) {
        for shell in self.shells.values_mut() {
            shell.dismiss();
        }
        self.changed.extend(self.shells.keys());
    }
}

/// Reports the failure, start and finish of a step that starts no task.
fn refuse(step: StepId, failure: StepFailure, cx: &mut HostContext) {
    let news = [failure.into_news(cx.rank), idle(cx.rank), finished(cx.rank)];
    for news in news {
        cx.tell(step, news);
    }
}

fn idle(rank: Rank) -> StepEvent {
    let contribution = Contribution {
        idle: Idset::single(rank.0),
        ..Contribution::of(rank)
    };
    StepEvent::Reached(StepPhase::Started, contribution)
}

fn finished(rank: Rank) -> StepEvent {
    StepEvent::Reached(StepPhase::Finished, Contribution::of(rank))
}
