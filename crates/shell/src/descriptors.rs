// SPDX-License-Identifier: MPL-2.0
//! Sharing the host's limit on open files among its steps.
//!
//! A launch leases all the descriptors that its step will need before it opens any. If too few are free, it waits for
//! other steps to end. A launch that fits may pass one that does not, so a large step holds up no small one. But steps
//! on several nodes keep their order, which is the same on every node: if each of two started on a different node
//! first, each would wait for the other in its PMI barrier.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::step::StepSerial;

/// The descriptors that the host keeps for itself: its broker, its poll, its files in the run directory, and reading
/// /proc.
const RESERVED: usize = 32;

/// The descriptors that steps may have. Worker threads lease from it too.
pub struct DescriptorBudget {
    total: usize,
    free: AtomicUsize,
    /// Whether a step on several nodes is in the [`WaitQueue`].
    has_multi_node_waiter: AtomicBool,
}

/// The descriptors that a launch asks for.
#[derive(Clone, Copy, Debug)]
pub struct DescriptorNeed {
    pub count: usize,
    pub is_multi_node: bool,
}

/// Descriptors of the [`DescriptorBudget`], which are free again when this is dropped.
pub struct DescriptorLease {
    budget: Arc<DescriptorBudget>,
    count: usize,
}

impl DescriptorBudget {
    /// For a process that may open `limit` files, or any number.
    pub fn new(limit: Option<u64>) -> Arc<DescriptorBudget> {
        let total = limit
            .and_then(|limit| usize::try_from(limit).ok())
            .unwrap_or(usize::MAX)
            .saturating_sub(RESERVED);
        Arc::new(DescriptorBudget {
            total,
            free: AtomicUsize::new(total),
            has_multi_node_waiter: AtomicBool::new(false),
        })
    }

    /// Refuses a need that no amount of waiting would meet.
    pub fn check(&self, need: DescriptorNeed) -> Result<(), String> {
        if need.count <= self.total {
            return Ok(());
        }
        Err(format!(
            "the job needs a limit of {} open files on this node, but the broker's hard limit (ulimit -Hn) is {}",
            need.count + RESERVED,
            self.total + RESERVED
        ))
    }

    /// Leases descriptors to a new launch, unless it has to wait.
    pub fn lease(self: &Arc<Self>, need: DescriptorNeed) -> Option<DescriptorLease> {
        if need.is_multi_node && self.has_multi_node_waiter.load(SeqCst) {
            None
        } else {
            self.take(need.count)
        }
    }

    /// Leases descriptors if so many are free.
    pub fn take(self: &Arc<Self>, count: usize) -> Option<DescriptorLease> {
        let mut free = self.free.load(SeqCst);
        while let Err(changed) = self
            .free
            .compare_exchange(free, free.checked_sub(count)?, SeqCst, SeqCst)
        {
            free = changed;
        }
        Some(DescriptorLease {
            budget: self.clone(),
            count,
        })
    }
}

impl DescriptorLease {
    /// Frees some of the descriptors.
    pub fn release(&mut self, count: usize) {
        let count = count.min(self.count);
        self.count -= count;
        self.budget.free.fetch_add(count, SeqCst);
    }
}

impl Drop for DescriptorLease {
    fn drop(&mut self) {
        self.release(self.count);
    }
}

/// The launches that wait for descriptors, in the order in which they were ordered.
pub struct WaitQueue {
    budget: Arc<DescriptorBudget>,
    waiting: BTreeMap<StepSerial, DescriptorNeed>,
}

impl WaitQueue {
    pub fn new(budget: Arc<DescriptorBudget>) -> WaitQueue {
        WaitQueue {
            budget,
            waiting: BTreeMap::new(),
        }
    }

    pub fn push(&mut self, serial: StepSerial, need: DescriptorNeed) {
        self.waiting.insert(serial, need);
        self.budget.has_multi_node_waiter.fetch_or(need.is_multi_node, SeqCst);
    }

    /// Returns whether the launch was waiting.
    pub fn remove(&mut self, serial: StepSerial) -> bool {
        self.waiting.remove(&serial).is_some()
    }

    /// Takes out the launches that may start now, each with its descriptors.
    pub fn admit(&mut self) -> Vec<(StepSerial, DescriptorLease)> {
        let mut admitted = Vec::new();
        let mut has_multi_node_waiter = false;
        self.waiting.retain(|&serial, need| {
            let is_its_turn = !(need.is_multi_node && has_multi_node_waiter);
            if is_its_turn && let Some(lease) = self.budget.take(need.count) {
                admitted.push((serial, lease));
                return false;
            }
            has_multi_node_waiter |= need.is_multi_node;
            true
        });
        self.budget.has_multi_node_waiter.store(has_multi_node_waiter, SeqCst);
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_on_one_node_passes_a_waiting_step_on_several() {
        let budget = DescriptorBudget::new(Some(RESERVED as u64 + 10));
        let need = |count, is_multi_node| DescriptorNeed { count, is_multi_node };
        let mut queue = WaitQueue::new(budget.clone());
        let running = budget.lease(need(6, false)).unwrap();
        queue.push(StepSerial(1), need(8, true));
        assert!(budget.lease(need(1, true)).is_none() && budget.lease(need(1, false)).is_some());
        queue.push(StepSerial(2), need(1, true));
        queue.push(StepSerial(3), need(4, false));
        let mut admit = || {
            queue
                .admit()
                .into_iter()
                .map(|(serial, _)| serial.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(admit(), [3]);
        drop(running);
        assert_eq!(admit(), [1, 2]);
        assert!(budget.lease(need(10, true)).is_some() && budget.check(need(11, false)).is_err());
    }
}
