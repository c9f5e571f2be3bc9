// SPDX-License-Identifier: MPL-2.0
//! How much output a step may send before the store has taken its earlier output.

/// Roughly how many bytes all nodes of a step together may have in transit.
const STEP_WINDOW: usize = 16 << 20;
const SMALLEST_QUANTUM: usize = 16 << 10;
const LARGEST_QUANTUM: usize = 512 << 10;
/// One quantum is read while the other is stored.
const QUANTA: usize = 2;
/// The cost of a piece of output besides its bytes.
const OVERHEAD: usize = 128;

/// One node's credit for one step.
pub struct OutputCredit {
    quantum: usize,
    spent: usize,
    open_requests: usize,
}

impl OutputCredit {
    pub fn new(node_count: usize) -> OutputCredit {
        let quantum = (STEP_WINDOW / QUANTA / node_count.max(1)).clamp(SMALLEST_QUANTUM, LARGEST_QUANTUM);
        OutputCredit {
            quantum,
            spent: 0,
            open_requests: 0,
        }
    }

    /// The most that one read should take.
    pub fn quantum(&self) -> usize {
        self.quantum
    }

    /// Counts output that is sent, and returns whether to ask for credit after it.
    pub fn spend(&mut self, bytes: usize) -> bool {
        self.spent += bytes + OVERHEAD;
        let asks = self.spent >= self.quantum;
        if asks {
            self.spent = 0;
            self.open_requests += 1;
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
