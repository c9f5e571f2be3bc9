// SPDX-License-Identifier: MPL-2.0
//! The steady clock, which delays and time limits follow.
//!
//! An administrator or an NTP daemon can step the wall clock by any amount, and a machine can be suspended. The steady
//! clock shows the wall time at which the process first read it, and from then on only counts the time that passes.
//! The difference between the two is the [`ClockOffset`]. It is zero until the wall clock is stepped.

use std::fmt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use crate::Timestamp;

/// A difference of fewer microseconds than this is measurement error, not a step of the clock.
const SMALLEST_STEP: u64 = 100_000;

static START: LazyLock<(Instant, Timestamp)> = LazyLock::new(|| (Instant::now(), Timestamp::now()));
static OFFSET: AtomicI64 = AtomicI64::new(0);

/// How far the wall clock is ahead of the steady clock, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockOffset(i64);

impl ClockOffset {
    /// The offset as [`steady_now`] last measured it. This reads no clock.
    pub fn last_measured() -> ClockOffset {
        ClockOffset(OFFSET.load(Ordering::Relaxed))
    }

    /// The offset now.
    pub fn measure() -> ClockOffset {
        steady_now();
        ClockOffset::last_measured()
    }

    /// Converts a time of the steady clock to wall-clock time.
    pub fn to_wall(self, steady: Timestamp) -> Timestamp {
        shift(steady, self.0)
    }

    /// Converts a wall-clock time to a time of the steady clock.
    pub fn to_steady(self, wall: Timestamp) -> Timestamp {
        shift(wall, -self.0)
    }

    /// The step that led from an earlier offset to this one, if they differ.
    pub fn step_since(self, earlier: ClockOffset) -> Option<ClockStep> {
        (self != earlier).then(|| ClockStep(self.0 - earlier.0))
    }
}

/// A jump of the wall clock, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct ClockStep(i64);

impl ClockStep {
    /// Adjusts a wall-clock time from before the step, so that it still refers to the same moment.
    pub fn apply(self, time: Timestamp) -> Timestamp {
        shift(time, self.0)
    }
}

impl fmt::Display for ClockStep {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:+.1}s", self.0 as f64 / 1e6)
    }
}

/// Leaves [`Timestamp::ZERO`] and [`Timestamp::MAX`] unchanged, since they mean "unset" and "never".
fn shift(time: Timestamp, micros: i64) -> Timestamp {
    match time {
        Timestamp::ZERO | Timestamp::MAX => time,
        _ => Timestamp::from_micros(time.as_micros().saturating_add_signed(micros)),
    }
}

/// Reads the steady clock, and notes any step of the wall clock since the last reading.
pub fn steady_now() -> Timestamp {
    let (started, start_time) = *START;
    let before = start_time + started.elapsed();
    let offset = Timestamp::now()
        .as_micros()
        .wrapping_sub(before.as_micros())
        .cast_signed();
    if offset.abs_diff(ClockOffset::last_measured().0) >= SMALLEST_STEP {
        // A thread that was preempted between the two readings sees a step where there is none.
        let after = start_time + started.elapsed();
        if after.as_micros() - before.as_micros() < SMALLEST_STEP / 100 {
            OFFSET.store(offset, Ordering::Relaxed);
        }
    }
    before
}
