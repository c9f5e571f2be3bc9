// SPDX-License-Identifier: MPL-2.0
//! A whole tree of junctions, joined in memory.

use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_job::{AttemptId, WaitStatus};
use ferroflux_service::Tree;
use ferroflux_wire::proto::shell::{
    Action, Contribution, Launch, Notice, Order, StartedTask, StepEvent, StepId, StepPhase,
};

use crate::relay::Junction;

const STEP: StepId = StepId::main(AttemptId::first(JobId(1)));

struct Instance {
    tree: Tree,
    junctions: Vec<Junction>,
}

impl Instance {
    /// A binary tree of `size` brokers, in which a step has been launched on `ranks`.
    fn running(size: u32, ranks: &str) -> Instance {
        let tree = Tree::named("kary:2", size).unwrap();
        let junctions = (0..size).map(|rank| Junction::new(Rank(rank), tree.clone())).collect();
        let mut instance = Instance { tree, junctions };
        let launch = Launch::default();
        instance.order(ranks, None, Action::Launch(Arc::new(launch)));
        instance
    }

    /// Sends an order down, and returns the ranks whose hosts got it.
    fn order(&mut self, ranks: &str, query: Option<u32>, action: Action) -> String {
        self.junctions[0].order(Order {
            step: STEP,
            ranks: ranks.parse().unwrap(),
            query,
            action,
        });
        for rank in 0..self.junctions.len() {
            for (child, orders) in self.junctions[rank].take_child_orders() {
                for order in orders {
                    self.junctions[child.0 as usize].order(order);
                }
            }
        }
        let got = |(rank, junction): (u32, &mut Junction)| (junction.take_host_orders().len() == 1).then_some(rank);
        (0..)
            .zip(&mut self.junctions)
            .filter_map(got)
            .collect::<Idset>()
            .to_string()
    }

    fn tell(&mut self, rank: u32, news: StepEvent) {
        self.junctions[rank as usize].notice(Notice { step: STEP, news });
    }

    fn reach(&mut self, ranks: &str, phase: StepPhase) {
        for rank in ranks.parse::<Idset>().unwrap().iter() {
            self.tell(
                rank,
                StepEvent::Reached(
                    phase,
                    Contribution {
                        tasks: vec![task(rank, 0)],
                        ..Contribution::of(Rank(rank))
                    },
                ),
            );
        }
    }

    /// Passes every notice up, and describes those that leave rank 0.
    fn report(&mut self) -> Vec<String> {
        for rank in (1..self.junctions.len()).rev() {
            let parent = self.tree.parent(Rank(rank as u32)).unwrap().0 as usize;
            for notice in self.junctions[rank].take_notices() {
                self.junctions[parent].notice(notice);
            }
        }
        let describe = |notice: Notice| match notice.news {
            StepEvent::Reached(phase, contribution) => {
                format!("{phase:?} {} with {}", contribution.ranks, contribution.tasks.len())
            }
            StepEvent::Lost { ranks, .. } => format!("Lost {ranks}"),
            StepEvent::Exited { task, .. } => format!("Exited {}", task.rank),
            StepEvent::Gone { ranks, .. } => format!("Gone {ranks}"),
            other => panic!("unexpected {other:?}"),
        };
        self.junctions[0].take_notices().into_iter().map(describe).collect()
    }
}

fn task(rank: u32, code: u8) -> StartedTask {
    StartedTask {
        rank,
        broker: Rank(rank),
        pid: 2,
        status: Some(WaitStatus::exited(code)),
        usage: None,
    }
}

#[test]
fn an_order_reaches_its_ranks_once_and_their_answers_come_back_as_one() {
    let mut instance = Instance::running(15, "2-11");
    assert_eq!(instance.order("2-3,11", None, Action::Signal(10)), "2-3,11");
    instance.reach("2-11", StepPhase::Started);
    instance.reach("2-11", StepPhase::Barrier);
    instance.reach("2-10", StepPhase::Finished);
    assert_eq!(instance.report(), ["Started 2-11 with 10", "Barrier 2-11 with 10"]);
    instance.reach("11", StepPhase::Finished);
    assert_eq!(instance.report(), ["Finished 2-11 with 10"]);
    assert!(instance.junctions.iter().all(|junction| junction.step_count() == 0));
}

#[test]
fn a_lost_child_takes_its_subtree_and_blocks_nothing() {
    let mut instance = Instance::running(7, "0-6");
    instance.reach("0,2,5-6", StepPhase::Started);
    instance.reach("0,2,5-6", StepPhase::Finished);
    assert!(instance.report().is_empty());
    instance.junctions[0].lose_child(Rank(1));
    assert_eq!(
        instance.report(),
        ["Lost 1,3-4", "Started 0,2,5-6 with 4", "Finished 0,2,5-6 with 4"]
    );
}

#[test]
fn nothing_is_held_for_a_child_that_may_come_back() {
    let mut instance = Instance::running(3, "0-2");
    instance.reach("0", StepPhase::Started);
    instance.junctions[0].miss_child(Rank(1));
    instance.reach("2", StepPhase::Started);
    assert_eq!(instance.report(), ["Started 0 with 1", "Gone 1", "Started 2 with 1"]);
}

#[test]
fn ranks_without_a_broker_are_lost_at_once() {
    assert_eq!(Instance::running(2, "1-5").report(), ["Lost 2-5"]);
}

#[test]
fn only_the_first_exit_and_the_first_failure_pass() {
    let mut instance = Instance::running(7, "0-6");
    for (rank, code) in [(3, 0), (4, 0), (5, 1), (6, 1)] {
        let exited = StepEvent::Exited {
            task: task(rank, code),
            local_id: 0,
        };
        instance.tell(rank, exited);
        assert_eq!(instance.report().len(), usize::from(rank == 3 || rank == 5));
    }
}

#[test]
fn finished_tasks_are_listed_while_held_and_passed_up_on_termination() {
    let mut instance = Instance::running(7, "3-4");
    instance.reach("3-4", StepPhase::Started);
    instance.reach("3", StepPhase::Finished);
    instance.report();
    instance.order("3-4", Some(9), Action::ListTasks);
    instance.tell(3, StepEvent::Reached(StepPhase::Answer(9), Contribution::of(Rank(3))));
    instance.reach("4", StepPhase::Answer(9));
    assert_eq!(instance.report(), ["Answer(9) 3-4 with 2"]);
    instance.order("3-4", None, Action::Terminate(15));
    assert_eq!(instance.report(), ["Finished 3 with 1"]);
}

#[test]
fn a_barrier_does_not_wait_for_a_rank_without_tasks() {
    let mut instance = Instance::running(3, "0-2");
    instance.reach("0-1", StepPhase::Started);
    instance.reach("0-1", StepPhase::Barrier);
    instance.tell(
        2,
        StepEvent::Reached(
            StepPhase::Started,
            Contribution {
                idle: Idset::single(2),
                ..Contribution::of(Rank(2))
            },
        ),
    );
    assert_eq!(instance.report(), ["Started 0-2 with 2", "Barrier 0-1 with 2"]);
}
