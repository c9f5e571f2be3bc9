// SPDX-License-Identifier: MPL-2.0
//! How much output a step may send before the store has taken what it sent earlier.

/// What all nodes of a step together may have under way, roughly.
const STEP_WINDOW: usize = 16 << 20;
const SMALLEST_QUANTUM: usize = 16 << 10;
const LARGEST_QUANTUM: usize = 512 << 10;
/// One quantum is read while the other is stored.
const QUANTA: usize = 2;
/// What a piece of output costs besides its bytes.
const OVERHEAD: usize = 128;

/// One node's account for one step.
pub struct Credit {
    quantum: usize,
    spent: usize,
    open_requests: usize,
}

impl Credit {
    pub fn new(node_count: usize) -> Credit {
        let quantum = (STEP_WINDOW / QUANTA / node_count.max(1)).clamp(SMALLEST_QUANTUM, LARGEST_QUANTUM);
        Credit { quantum, spent: 0, open_requests: 0 }
    }

    /// The most that one read should take.
    pub fn quantum(&self) -> usize {
        self.quantum
    }

    /// Counts output that is sent, and tells whether to ask for credit after it.
    pub fn spend(&mut self, bytes: usize) -> bool {
        self.spent += bytes + OVERHEAD;
        let asks = self.spent >= self.quantum;
        if asks {
            (self.spent, self.open_requests) = (0, self.open_requests + 1);
        }
        asks
    }

    pub fn grant(&mut self) {
        self.open_requests = self.open_requests.saturating_sub(1);
    }

    pub fn is_exhausted(&self) -> bool {
        self.open_requests >= QUANTA
    }
}
