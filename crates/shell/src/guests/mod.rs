// SPDX-License-Identifier: MPL-2.0
//! The jobs of guests. Each has a shell of its own on each node, which runs as the guest, through the IMP (RFC 15).
//!
//! The owner's host stands between that shell and the broker, so the shell needs no right in the instance, and outlives
//! a broker as the host does. Neither side trusts the other: [`vetting`] holds the shell to its job, and [`inside`]
//! holds the owner to what the guest signed.

mod channel;
pub mod inside;
mod shell;
mod vetting;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_resource::Topology;
use ferroflux_wire::proto::shell::{
    Action, Containment, HostSettings, Launch, News, Order, Phase, Rule, StepId, Tally, VersionRange,
};
use mio::Token;
use serde::{Deserialize, Serialize};

use crate::descriptors::{Lease, Need};
use crate::failure::{Failure, FaultOf};
use crate::host::World;
use crate::node::Node;
use shell::Shell;
pub use shell::Started;

/// Our tokens begin here. Those of steps have a serial above them.
const FIRST_TOKEN: usize = 16;

/// The host's descriptors for a shell: its socket, its errors and its pidfd, and three more while it starts.
pub const SHELL_NEED: Need = Need { count: 6, is_multi_node: false };

/// The path of the IMP and the job's containment, if a launch is a guest's.
pub fn imp_of(launch: &Launch) -> Option<(&str, &Containment)> {
    let containment = launch.containment.as_deref()?;
    let Rule::Guest { imp } = &containment.rule else { return None };
    Some((imp, containment))
}

/// The first that a shell is told, as JSON.
#[derive(Serialize, Deserialize)]
struct Briefing {
    versions: VersionRange,
    settings: HostSettings,
    uri: String,
    topology: Arc<Topology>,
    interface_hint: Option<String>,
}

/// The shells of guests on this node.
#[derive(Default)]
pub struct Guests {
    shells: BTreeMap<AttemptId, Shell>,
    attempts: BTreeMap<Token, AttemptId>,
    leases: BTreeMap<AttemptId, Lease>,
    /// The jobs that something has happened to in this turn.
    touched: Vec<AttemptId>,
}

impl Guests {
    pub fn is_empty(&self) -> bool {
        self.shells.is_empty()
    }

    /// Starts the shell of a guest's job, unless it has one, and gives it a launch.
    pub fn launch(&mut self, step: StepId, launch: Arc<Launch>, lease: Option<Lease>, node: &Node, world: &mut World) {
        if let Some((imp, containment)) = imp_of(&launch).filter(|_| !self.shells.contains_key(&step.attempt)) {
            let token = (FIRST_TOKEN..)
                .map(Token)
                .find(|token| !self.attempts.contains_key(token))
                .expect("tokens are endless");
            match Shell::start(imp, step, &launch, containment, token, node, world) {
                Ok(shell) => self.shells.insert(step.attempt, shell),
                Err(error) => {
                    // The node may be out of descriptors or memory.
                    let fault = if error.is::<std::io::Error>() { FaultOf::Either } else { FaultOf::Job };
                    let note = format!("can't start the guest's shell: {error}");
                    return refuse(step, Failure { note, exit_code: 1, fault }, world);
                }
            };
            self.attempts.insert(token, step.attempt);
            self.leases.extend(lease.map(|lease| (step.attempt, lease)));
        }
        self.obey(Order { step, ranks: Idset::single(world.rank.0), query: None, action: Action::Launch(launch) });
    }

    /// Takes an order if its job has a guest's shell, and otherwise gives it back.
    pub fn obey(&mut self, order: Order) -> Option<Order> {
        let Some(shell) = self.shells.get_mut(&order.step.attempt) else { return Some(order) };
        self.touched.push(order.step.attempt);
        shell.obey(order);
        None
    }

    /// Tells whether an event is ours.
    pub fn event(&mut self, token: Token) -> bool {
        self.attempts.get(&token).map(|attempt| self.touched.push(*attempt)).is_some()
    }

    pub fn started(&mut self, attempt: AttemptId, started: Started, world: &World) {
        self.shells.get_mut(&attempt).expect("a shell stays until its IMP has ended").started(started, world);
        self.touched.push(attempt);
    }

    /// Does all that can be done now, and gives back the orders that came too late for a shell.
    pub fn advance(&mut self, world: &mut World) -> Vec<Order> {
        let mut late = Vec::new();
        self.touched.dedup();
        for attempt in mem::take(&mut self.touched) {
            if let Some(orders) = self.shells.get_mut(&attempt).and_then(|shell| shell.advance(world)) {
                late.extend(orders);
                self.shells.remove(&attempt);
                self.leases.remove(&attempt);
                self.attempts.retain(|_, other| *other != attempt);
            }
        }
        late
    }

    /// Has every shell end its tasks and exit.
    pub fn end_all(&mut self) {
        self.shells.values_mut().for_each(Shell::dismiss);
        self.touched.extend(self.shells.keys());
    }
}

/// What is told of a step that starts no task.
fn refuse(step: StepId, failure: Failure, world: &mut World) {
    let news = [failure.into_news(world.rank), idle(world.rank), finished(world.rank)];
    news.into_iter().for_each(|news| world.tell(step, news));
}

fn idle(rank: Rank) -> News {
    News::Reached(Phase::Started, Tally { idle: Idset::single(rank.0), ..Tally::of(rank) })
}

fn finished(rank: Rank) -> News {
    News::Reached(Phase::Finished, Tally::of(rank))
}
