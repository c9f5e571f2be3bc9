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

use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_resource::Topology;
use ferroflux_wire::proto::shell::{Action, HostSettings, News, Order, Phase, Rule, StepId, Tally};
use mio::Token;
use serde::{Deserialize, Serialize};

use crate::host::World;
use crate::launch::Failure;
use crate::node::Node;
use shell::Shell;
pub use shell::Started;

/// Our tokens begin here. Those of steps have a serial above them.
const FIRST_TOKEN: usize = 16;

/// The first that a shell is told, as JSON.
#[derive(Serialize, Deserialize)]
struct Briefing {
    settings: HostSettings,
    uri: String,
    topology: Arc<Topology>,
    interface_hint: Option<String>,
}

/// The shells of guests on this node.
#[derive(Default)]
pub struct Guests {
    shells: BTreeMap<JobId, Shell>,
    jobs: BTreeMap<Token, JobId>,
    /// The jobs that something has happened to in this turn.
    touched: Vec<JobId>,
}

impl Guests {
    pub fn is_empty(&self) -> bool {
        self.shells.is_empty()
    }

    /// Takes an order if it is for a guest's job, and otherwise gives it back.
    pub fn obey(&mut self, order: Order, node: &Node, world: &mut World) -> Option<Order> {
        let job = order.step.job;
        if !self.shells.contains_key(&job) {
            let Action::Launch(launch) = &order.action else { return Some(order) };
            let Some(containment) = &launch.containment else { return Some(order) };
            let Rule::Guest { imp } = &containment.rule else { return Some(order) };
            let token = (FIRST_TOKEN..).map(Token).find(|token| !self.jobs.contains_key(token))?;
            match Shell::start(imp, order.step, launch, containment, token, node, world) {
                Ok(shell) => self.shells.insert(job, shell),
                Err(error) => {
                    refuse(order.step, Failure::new(format_args!("can't start the guest's shell: {error}")), world);
                    return None;
                }
            };
            self.jobs.insert(token, job);
        }
        self.touched.push(job);
        self.shells.get_mut(&job)?.obey(order);
        None
    }

    /// Tells whether an event is ours.
    pub fn event(&mut self, token: Token) -> bool {
        self.jobs.get(&token).map(|job| self.touched.push(*job)).is_some()
    }

    pub fn started(&mut self, job: JobId, started: Started, world: &World) {
        self.shells.get_mut(&job).expect("a shell stays until its IMP has ended").started(started, world);
        self.touched.push(job);
    }

    /// Does all that can be done now, and gives back the orders that came too late for a shell.
    pub fn advance(&mut self, world: &mut World) -> Vec<Order> {
        let mut late = Vec::new();
        self.touched.dedup();
        for job in mem::take(&mut self.touched) {
            if let Some(orders) = self.shells.get_mut(&job).and_then(|shell| shell.advance(world)) {
                late.extend(orders);
                self.shells.remove(&job);
                self.jobs.retain(|_, other| *other != job);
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
fn refuse(step: StepId, Failure { note, exit_code }: Failure, world: &mut World) {
    let news = [News::Failed { note, exit_code }, idle(world.rank), finished(world.rank)];
    news.into_iter().for_each(|news| world.tell(step, news));
}

fn idle(rank: Rank) -> News {
    News::Reached(Phase::Started, Tally { idle: Idset::single(rank.0), ..Tally::of(rank) })
}

fn finished(rank: Rank) -> News {
    News::Reached(Phase::Finished, Tally::of(rank))
}
