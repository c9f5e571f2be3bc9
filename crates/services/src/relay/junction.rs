// SPDX-License-Identifier: MPL-2.0
//! Splitting orders among a broker's children and its host, and merging their notices.
//!
//! Each rank that is sent a launch or a query is waited for until it contributes or is lost, so every gathering ends.
//!
//! Gathering only saves work: the execution service takes contributions in any parts, and more than once. So when a
//! link breaks under a step whose tasks run on, the junction passes up its partial contributions, and gathers no more for that step.

use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::WaitStatus;
use ferroflux_service::Tree;
use ferroflux_wire::proto::shell::{Action, Contribution, Loss, Notice, Order, StepEvent, StepId, StepPhase};

/// The routing state of one broker.
pub(super) struct Junction {
    rank: Rank,
    tree: Tree,
    /// Each child with the ranks that are reached through it, and this rank with itself.
    branches: BTreeMap<Rank, Idset>,
    steps: BTreeMap<StepId, StepState>,
    child_orders: BTreeMap<Rank, Vec<Order>>,
    host_orders: Vec<Order>,
    notices: Vec<Notice>,
}

/// The state of a step, while some rank below has yet to report on it.
#[derive(Default)]
struct StepState {
    gatherings: Vec<Gathering>,
    /// The ranks that a barrier waits for: those that run tasks.
    members: Idset,
    /// The ranks whose tasks have been told to end.
    terminated: Idset,
    passed_outline: bool,
    passed_exit: bool,
    passed_failure: bool,
    /// Whether an exit that was ordered has been passed up.
    passed_ordered_exit: bool,
}

struct Gathering {
    phase: StepPhase,
    waiting: Idset,
    contribution: Contribution,
    lists_tasks: bool,
}

impl Junction {
    pub(super) fn new(rank: Rank, tree: Tree) -> Junction {
        let mut branches = BTreeMap::from([(rank, Idset::single(rank.0))]);
        for below in 0..tree.size() {
            if let Some(child) = tree.child_toward(rank, Rank(below)) {
                branches.entry(child).or_default().insert(below);
            }
        }
        let (steps, child_orders) = (BTreeMap::new(), BTreeMap::new());
        Junction {
            rank,
            tree,
            branches,
            steps,
            child_orders,
            host_orders: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Takes an order from above.
    pub(super) fn order(&mut self, order: Order) {
        self.prepare_for(&order);
        let mut left = order.ranks.clone();
        while let Some(first) = left.first().map(Rank) {
            let branch = if first == self.rank {
                Some(first)
            } else {
                self.tree.child_toward(self.rank, first)
            };
            let Some((&branch, reached)) = branch.and_then(|branch| self.branches.get_key_value(&branch)) else {
                // Ranks past the instance's size come last. Made-up resources have them.
                let cause = Loss::Host("no broker has this rank, so only mock jobs can run there".into());
                return self.notice(Notice {
                    step: order.step,
                    news: StepEvent::Lost { ranks: left, cause },
                });
            };
            let share = Order {
                ranks: left.intersection(reached),
                action: order.action.clone(),
                ..order
            };
            left.remove_all(&share.ranks);
            let outbox = if branch == self.rank {
                &mut self.host_orders
            } else {
                self.child_orders.entry(branch).or_default()
            };
            outbox.push(share);
        }
    }

    fn prepare_for(&mut self, order: &Order) {
        match order.action {
            Action::Launch(_) => {
                let state = self.steps.entry(order.step).or_default();
                state.members = order.ranks.clone();
                state.gather(StepPhase::Started, &order.ranks, false);
                state.gather(StepPhase::Finished, &order.ranks, false);
            }
            Action::Terminate(_) => {
                if let Some(state) = self.steps.get_mut(&order.step) {
                    state.terminated.insert_all(&order.ranks);
                }
            }
            Action::Resume(_) | Action::Abandon | Action::Forget => self.stop_gathering(order.step),
            _ => {}
        }
        if let Some(query) = order.query {
            let state = self.steps.entry(order.step).or_default();
            state.gather(
                StepPhase::Answer(query),
                &order.ranks,
                matches!(order.action, Action::ListTasks),
            );
        }
        self.pass_complete(order.step);
    }

    /// Takes a notice from the host or a child.
    pub(super) fn notice(&mut self, Notice { step, news }: Notice) {
        if let StepEvent::Gone { ranks, .. } = &news {
            for (step, awaited) in self.awaited() {
                if !awaited.is_disjoint(ranks) {
                    self.stop_gathering(step);
                }
            }
        }
        let Some(state) = self.steps.get_mut(&step) else {
            return self.notices.push(Notice { step, news });
        };
        let passes = match news {
            StepEvent::Reached(phase, contribution) => {
                let ungathered = state.contribute(phase, contribution);
                self.notices.extend(ungathered.map(|contribution| Notice {
                    step,
                    news: StepEvent::Reached(phase, contribution),
                }));
                return self.pass_complete(step);
            }
            StepEvent::Lost { ref ranks, .. } => {
                for gathering in state
                    .gatherings
                    .iter_mut()
                    .filter(|gathering| gathering.phase != StepPhase::Barrier)
                {
                    gathering.waiting.remove_all(ranks);
                }
                self.notices.push(Notice { step, news });
                return self.pass_complete(step);
            }
            StepEvent::Opened(_) => !mem::replace(&mut state.passed_outline, true),
            StepEvent::Exited { task, .. } if state.terminated.contains(task.broker.0) => {
                !mem::replace(&mut state.passed_ordered_exit, true)
            }
            StepEvent::Exited { task, .. } => {
                // A barrier may now never fill, and rank 0 must see it to start the `exit-timeout`.
                let barrier = state
                    .gatherings
                    .extract_if(.., |gathering| gathering.phase == StepPhase::Barrier);
                let entered = barrier.map(|gathering| StepEvent::Reached(StepPhase::Barrier, gathering.contribution));
                self.notices.extend(entered.map(|news| Notice { step, news }));
                let failed = task.status != Some(WaitStatus::SUCCESS);
                let first_failure = failed && !mem::replace(&mut state.passed_failure, true);
                !mem::replace(&mut state.passed_exit, true) || first_failure
            }
            _ => true,
        };
        if passes {
            self.notices.push(Notice { step, news });
        }
    }

    /// Gives up on a child and all below it.
    pub(super) fn lose_child(&mut self, child: Rank) {
        let ranks = self.cut_off(child);
        self.lose(&ranks, &Loss::Node);
    }

    /// Notes that a child and all below it can't be reached, until they come back.
    pub(super) fn miss_child(&mut self, child: Rank) {
        let ranks = self.cut_off(child);
        self.notice(Notice {
            step: StepId::NODE,
            news: StepEvent::Gone {
                ranks,
                is_starting: false,
            },
        });
    }

    fn cut_off(&mut self, child: Rank) -> Idset {
        self.child_orders.remove(&child);
        self.branches.get(&child).cloned().unwrap_or_default()
    }

    /// Gives up on this rank's host.
    pub(super) fn lose_host(&mut self, reason: String) {
        self.host_orders.clear();
        self.lose(&Idset::single(self.rank.0), &Loss::Host(reason));
    }

    fn lose(&mut self, lost: &Idset, cause: &Loss) {
        for (step, awaited) in self.awaited() {
            let ranks = awaited.intersection(lost);
            if !ranks.is_empty() {
                self.notice(Notice {
                    step,
                    news: StepEvent::Lost {
                        ranks,
                        cause: cause.clone(),
                    },
                });
            }
        }
    }

    /// Passes up the partial contributions of a step, and forgets the step.
    fn stop_gathering(&mut self, step: StepId) {
        let gatherings = self.steps.remove(&step).into_iter().flat_map(|state| state.gatherings);
        for Gathering {
            phase, contribution, ..
        } in gatherings.filter(|gathering| !gathering.contribution.ranks.is_empty())
        {
            self.notices.push(Notice {
                step,
                news: StepEvent::Reached(phase, contribution),
            });
        }
    }

    /// The child that a rank is reached through.
    pub(super) fn child_toward(&self, rank: Rank) -> Option<Rank> {
        self.tree.child_toward(self.rank, rank)
    }

    fn awaited(&self) -> Vec<(StepId, Idset)> {
        let awaited = |state: &StepState| {
            let gatherings = state
                .gatherings
                .iter()
                .filter(|gathering| gathering.phase != StepPhase::Barrier);
            gatherings.fold(Idset::new(), |ranks, gathering| ranks.union(&gathering.waiting))
        };
        self.steps.iter().map(|(step, state)| (*step, awaited(state))).collect()
    }

    /// Passes up the complete contributions, and forgets the step when nothing more is awaited.
    fn pass_complete(&mut self, step: StepId) {
        let Some(state) = self.steps.get_mut(&step) else { return };
        let mut pass = |phase, contribution| {
            self.notices.push(Notice {
                step,
                news: StepEvent::Reached(phase, contribution),
            })
        };
        while let Some(index) = state
            .gatherings
            .iter()
            .position(|gathering| gathering.waiting.is_empty())
        {
            let Gathering {
                phase,
                mut contribution,
                lists_tasks,
                ..
            } = state.gatherings.remove(index);
            // Hosts forget tasks that have finished, and the ranks above have not heard of these yet.
            if lists_tasks && let Some(finished) = state.find(StepPhase::Finished) {
                contribution.tasks.extend(&finished.contribution.tasks);
            }
            pass(phase, contribution);
        }
        if !state.terminated.is_empty()
            && let Some(finished) = state
                .find(StepPhase::Finished)
                .filter(|finished| !finished.contribution.ranks.is_empty())
        {
            pass(StepPhase::Finished, mem::take(&mut finished.contribution));
        }
        if state
            .gatherings
            .iter()
            .all(|gathering| gathering.phase == StepPhase::Barrier)
        {
            self.steps.remove(&step);
        }
    }

    pub(super) fn take_child_orders(&mut self) -> BTreeMap<Rank, Vec<Order>> {
        mem::take(&mut self.child_orders)
    }

    pub(super) fn take_host_orders(&mut self) -> Vec<Order> {
        mem::take(&mut self.host_orders)
    }

    pub(super) fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        mem::take(&mut self.notices)
    }

    pub(super) fn step_count(&self) -> usize {
        self.steps.len()
    }
}

impl StepState {
    fn gather(&mut self, phase: StepPhase, ranks: &Idset, lists_tasks: bool) {
        match self.find(phase) {
            Some(gathering) => gathering.waiting.insert_all(ranks),
            None => self.gatherings.push(Gathering {
                phase,
                waiting: ranks.clone(),
                contribution: Contribution::default(),
                lists_tasks,
            }),
        }
    }

    fn find(&mut self, phase: StepPhase) -> Option<&mut Gathering> {
        self.gatherings.iter_mut().find(|gathering| gathering.phase == phase)
    }

    /// Gives the contribution back if nothing gathers it.
    fn contribute(&mut self, phase: StepPhase, contribution: Contribution) -> Option<Contribution> {
        if phase == StepPhase::Barrier && !self.members.is_empty() && !self.passed_exit && self.find(phase).is_none() {
            self.gather(phase, &self.members.clone(), false);
        }
        if phase == StepPhase::Started && !contribution.idle.is_empty() {
            self.members.remove_all(&contribution.idle);
            if let Some(barrier) = self.find(StepPhase::Barrier) {
                barrier.waiting.remove_all(&contribution.idle);
            }
        }
        let Some(gathering) = self.find(phase) else {
            return Some(contribution);
        };
        gathering.waiting.remove_all(&contribution.ranks);
        gathering.contribution.merge(contribution);
        None
    }
}
