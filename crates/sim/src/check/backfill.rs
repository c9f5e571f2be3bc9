// SPDX-License-Identifier: MPL-2.0
//! A job that starts out of turn does not delay the first job that waits.
//!
//! The checker reads what the scheduler is told and what it answers. It counts free cores to find when the first job
//! could start by the time limits of those that run, with and without the one that passes it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_manager::{HeldResources, SchedHello, SchedReady};
use ferroflux_wire::proto::resource::Acquired;
use ferroflux_wire::proto::sched::{Alloc, AllocResult, Answer, Answers, Free, SchedBatch, SchedChange};
use ferroflux_wire::{Matchtag, Message};

use crate::machine::modules::peek;

/// The checker's copy of the state of one scheduler.
#[derive(Default)]
pub struct Backfill {
    /// The cores of each node.
    cores: BTreeMap<u32, u64>,
    up: Idset,
    /// The nodes that are down but expected back, and so count for reservations.
    away: Idset,
    /// The tag of its last hello, and whether it has said since that it is ready.
    hello: Option<Matchtag>,
    is_ready: bool,
    waiting: BTreeMap<AttemptId, Waiting>,
    running: BTreeMap<AttemptId, Holding>,
    findings: Vec<Result<(), String>>,
}

#[derive(Clone, Copy)]
struct Waiting {
    place: (Reverse<u32>, Timestamp, AttemptId),
    need: Need,
    /// Whether it stays off nodes on which it failed. The checker can't tell when such a job could start.
    avoids_nodes: bool,
}

#[derive(Clone, Copy)]
enum Need {
    /// So many cores, anywhere.
    Cores(u64),
    /// So many nodes, with so many cores on each.
    Nodes(u64, u64),
}

struct Holding {
    end: Timestamp,
    /// By rank.
    cores: BTreeMap<u32, u64>,
}

fn cores_of(resources: &ResourceSet) -> BTreeMap<u32, u64> {
    resources
        .children_by_rank()
        .map(|(rank, children)| (rank.0, children.cores.len() as u64))
        .collect()
}

impl Holding {
    fn of(resources: &ResourceSet) -> Holding {
        Holding {
            end: resources.expiration.unwrap_or(Timestamp::MAX),
            cores: cores_of(resources),
        }
    }

    fn give_back(&mut self, ranks: &Idset) {
        self.cores.retain(|rank, _| !ranks.contains(*rank));
    }
}

impl Need {
    /// The need of a script's job.
    fn of(demand: &Demand) -> Need {
        fn cores(resource: &Resource) -> u64 {
            resource.count.min() * resource.with.first().map_or(1, cores)
        }
        match &demand.resources[0] {
            node if node.kind == Resource::NODE => Need::Nodes(node.count.min(), cores(&node.with[0])),
            slot => Need::Cores(cores(slot)),
        }
    }
}

impl Backfill {
    /// One for each job that has passed another: whether that did no harm.
    pub fn take_findings(&mut self) -> Vec<Result<(), String>> {
        mem::take(&mut self.findings)
    }

    pub fn see_input(&mut self, message: &Message) {
        if let Some(Acquired {
            resources,
            up,
            down,
            away,
            shrink,
            ..
        }) = peek(message)
        {
            if let Some(resources) = resources {
                self.cores = cores_of(resources);
                self.up = Idset::new();
            }
            if let Some(up) = up {
                self.up.insert_all(up);
            }
            if let Some(away) = away {
                self.away = away.clone();
            }
            for ranks in down.iter().chain(shrink) {
                self.up.remove_all(ranks);
            }
        } else if let Some(HeldResources {
            id,
            free,
            resources: Some(resources),
            ..
        }) = peek(message)
        {
            let mut holding = Holding::of(resources);
            if let Some(free) = free {
                holding.give_back(free);
            }
            if self.hello == Some(message.tag()) {
                self.running.insert(*id, holding);
            }
        } else if let Some(SchedBatch { changes }) = peek(message).filter(|_| self.is_ready) {
            for change in changes {
                self.change(change);
            }
        }
    }

    fn change(&mut self, change: &SchedChange) {
        match change {
            SchedChange::Alloc(Alloc {
                id,
                priority,
                t_submit,
                jobspec,
                avoid,
                ..
            }) => {
                let place = (Reverse(priority.0), *t_submit, *id);
                let waiting = Waiting {
                    place,
                    need: Need::of(jobspec),
                    avoids_nodes: !avoid.is_empty(),
                };
                self.waiting.insert(*id, waiting);
            }
            SchedChange::Cancel(id) => _ = self.waiting.remove(id),
            SchedChange::Prioritize(id, priority) => {
                self.waiting
                    .entry(*id)
                    .and_modify(|job| job.place.0 = Reverse(priority.0));
            }
            SchedChange::Free(Free {
                id,
                last: false,
                resources: Some(resources),
            }) => {
                self.running
                    .entry(*id)
                    .and_modify(|holding| holding.give_back(resources.ranks()));
            }
            SchedChange::Free(Free { id, .. }) => _ = self.running.remove(id),
            // The simulated sites have no epilog or housekeeping.
            SchedChange::Cleanup(_) | SchedChange::CleanupTime(_) | SchedChange::Restrict(_) => {}
        }
    }

    pub fn see_output(&mut self, message: &Message, now: Timestamp) {
        if peek::<SchedHello>(message).is_some() {
            self.hello = Some(message.tag());
            self.is_ready = false;
            self.waiting.clear();
            self.running.clear();
        } else if peek::<SchedReady>(message).is_some() {
            self.is_ready = true;
        } else if let Some(Answers { answers }) = peek(message) {
            for Answer { id, verdict } in answers {
                match verdict {
                    AllocResult::Success {
                        resources: Some(resources),
                        ..
                    } => self.start(*id, resources, now),
                    AllocResult::Annotate(_) => {}
                    _ => _ = self.waiting.remove(id),
                }
            }
        }
    }

    fn start(&mut self, id: AttemptId, resources: &ResourceSet, now: Timestamp) {
        let place = self.waiting.remove(&id).map(|job| job.place);
        // A job that needs nodes that are down has no reservation.
        let ahead = self
            .waiting
            .values()
            .filter(|job| Some(job.place) < place && self.fits(job.need, Timestamp::MAX));
        let first = ahead.min_by_key(|job| job.place).filter(|job| !job.avoids_nodes);
        let first = first.map(|job| (job.place.2, job.need, self.earliest(job.need, now)));
        self.running.insert(id, Holding::of(resources));
        if let Some((first, need, reserved)) = first {
            let delay = self.earliest(need, now).since(reserved);
            self.findings.push(if delay.is_zero() {
                Ok(())
            } else {
                Err(format!("job {id} has passed job {first}, and delays it by {delay:?}"))
            });
        }
    }

    fn earliest(&self, need: Need, now: Timestamp) -> Timestamp {
        let ends = self.running.values().map(|holding| holding.end.max(now));
        ends.chain([now])
            .filter(|&time| self.fits(need, time))
            .min()
            .unwrap_or(Timestamp::MAX)
    }

    /// Whether a job fits once those that are to end by some time have.
    fn fits(&self, need: Need, time: Timestamp) -> bool {
        let running = || self.running.values().filter(|holding| holding.end > time);
        let held = |rank| running().filter_map(|holding| holding.cores.get(rank)).sum();
        let nodes = self
            .cores
            .iter()
            .filter(|(rank, _)| self.up.contains(**rank) || self.away.contains(**rank));
        let free = nodes.map(|(rank, cores)| cores.saturating_sub(held(rank)));
        match need {
            Need::Cores(count) => free.sum::<u64>() >= count,
            Need::Nodes(count, each) => free.filter(|&free| free >= each).count() as u64 >= count,
        }
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_resource::Children;

    use super::*;

    /// The checker's results when a job overtakes one that needs both cores of a node. One core is busy for 10 seconds.
    fn pass(until: u64) -> Vec<Result<(), String>> {
        let core = |number, until| {
            let children = Children {
                cores: Idset::single(number),
                gpus: Idset::new(),
            };
            let mut resources = ResourceSet::uniform(Idset::single(0), "node".parse().unwrap(), children).unwrap();
            resources.expiration = Some(Timestamp::from_secs(until));
            resources
        };
        let mut checker = Backfill {
            cores: [(0, 2)].into(),
            up: Idset::single(0),
            ..Backfill::default()
        };
        for (id, cores) in [
            (AttemptId::first(ferroflux_format::JobId(1)), 1),
            (AttemptId::first(ferroflux_format::JobId(2)), 2),
            (AttemptId::first(ferroflux_format::JobId(3)), 1),
        ] {
            let waiting = Waiting {
                place: (Reverse(16), Timestamp::ZERO, id),
                need: Need::Cores(cores),
                avoids_nodes: false,
            };
            checker.waiting.insert(id, waiting);
        }
        checker.start(
            AttemptId::first(ferroflux_format::JobId(1)),
            &core(0, 10),
            Timestamp::ZERO,
        );
        checker.start(
            AttemptId::first(ferroflux_format::JobId(3)),
            &core(1, until),
            Timestamp::ZERO,
        );
        checker.take_findings()
    }

    #[test]
    fn a_job_may_pass_only_if_it_ends_by_the_reservation() {
        assert_eq!(pass(10), [Ok(())]);
        assert!(matches!(&pass(11)[..], [Err(detail)] if detail.ends_with("delays it by 1s")));
    }
}
