// SPDX-License-Identifier: MPL-2.0
//! Lets the main thread stop or delay a launch that a worker is carrying out.

use std::sync::{Condvar, Mutex, MutexGuard};

/// The worker passes the gate before it starts each task.
#[derive(Default)]
pub struct LaunchGate {
    state: Mutex<GateState>,
    changed: Condvar,
}

#[derive(Default)]
struct GateState {
    is_closed: bool,
    is_paused: bool,
    was_passed: bool,
}

impl LaunchGate {
    /// Lets no more tasks start, and returns whether none has.
    pub fn close(&self) -> bool {
        let mut state = self.lock();
        state.is_closed = true;
        self.changed.notify_all();
        !state.was_passed
    }

    /// Makes the first task wait, or lets it go. A launch that has started a task goes on, because its tasks can be
    /// paused only when it is complete.
    pub fn set_paused(&self, is_paused: bool) {
        self.lock().is_paused = is_paused;
        self.changed.notify_all();
    }

    /// Returns whether a task may start.
    pub fn pass(&self) -> bool {
        let must_wait = |state: &mut GateState| state.is_paused && !state.is_closed && !state.was_passed;
        let mut state = self
            .changed
            .wait_while(self.lock(), must_wait)
            .expect("no holder of this lock panics");
        state.was_passed |= !state.is_closed;
        !state.is_closed
    }

    fn lock(&self) -> MutexGuard<'_, GateState> {
        self.state.lock().expect("no holder of this lock panics")
    }
}
