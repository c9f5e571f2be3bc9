// SPDX-License-Identifier: MPL-2.0
//! Tells the scheduler when the nodes in an epilog or in housekeeping will be free.
//!
//! A job's time limit does not cover these hooks. A hook is expected to take the median time of its latest runs. One
//! that is overdue is expected to take twice as long as it has so far, so that short jobs can backfill the nodes that
//! are reserved together with a slow one.

use std::collections::VecDeque;
use std::time::Duration;

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::sched::Cleanup;

use super::run::HookRun;
use super::{Hook, HookKind, Hooks};
use crate::job_manager::{Cx, JobManager};

/// How long a hook is expected to take before it has ever run.
const FIRST_GUESS: Duration = Duration::from_secs(60);
/// How many of a hook's latest runs count.
const RUNS_KEPT: usize = 15;
/// The least time for which an overdue hook is expected to go on.
const LEAST_EXTENSION: Duration = Duration::from_secs(1);

/// How long the latest runs of one hook took.
#[derive(Default)]
pub(super) struct RunTimes {
    /// In whole seconds, so that the scheduler does not hear of every small change.
    seconds: VecDeque<u64>,
    median: Option<Duration>,
}

impl RunTimes {
    fn record(&mut self, time: Duration) {
        if self.seconds.len() == RUNS_KEPT {
            self.seconds.pop_front();
        }
        self.seconds.push_back(time.as_secs().saturating_add(1));
        let mut sorted = Vec::from(self.seconds.clone());
        sorted.sort_unstable();
        self.median = Some(Duration::from_secs(sorted[sorted.len() / 2]));
    }

    /// How long the hook is expected to take: no time if it is not configured.
    fn usual(&self, hook: Option<&Hook>) -> Duration {
        let Some(hook) = hook else { return Duration::ZERO };
        self.median
            .unwrap_or(FIRST_GUESS)
            .min(hook.timeout.unwrap_or(Duration::MAX))
    }
}

impl HookRun {
    fn expected_end(&self, usual: Duration, now: Timestamp) -> Timestamp {
        let elapsed = now.since(self.t_start);
        if elapsed < usual {
            return self.t_start + usual;
        }
        let given_up = self
            .hook
            .timeout
            .map_or(Timestamp::MAX, |limit| self.t_start + limit + self.hook.kill_timeout);
        (now + elapsed).min(given_up).max(now + LEAST_EXTENSION)
    }
}

impl Hooks {
    fn usual_time(&self, kind: HookKind) -> Duration {
        match kind {
            HookKind::Prolog => Duration::ZERO,
            HookKind::Epilog => self.epilog_times.usual(self.hook(kind)),
            HookKind::Housekeeping => self.housekeeping_times.usual(self.hook(kind)),
        }
    }

    /// How long a job's resources are expected to stay in use after its end.
    pub fn cleanup_time(&self) -> Duration {
        self.usual_time(HookKind::Epilog)
            .saturating_add(self.usual_time(HookKind::Housekeeping))
    }

    /// Records the duration of a run that has just ended. A failed run is not counted, since it does not predict the
    /// next.
    pub(super) fn learn_from(&mut self, kind: HookKind, run: &HookRun, cx: &mut Cx) {
        if let Some(timer) = run.overdue {
            cx.cancel(timer);
        }
        let time = cx.now().since(run.t_start);
        match kind {
            HookKind::Epilog if run.failure.is_none() => self.epilog_times.record(time),
            HookKind::Housekeeping if run.failure.is_none() => self.housekeeping_times.record(time),
            _ => {}
        }
    }

    /// When a hook of an attempt is expected to end. If it runs longer, the forecast is made again.
    fn expect_end(&mut self, attempt: AttemptId, kind: HookKind, cx: &mut Cx) -> Timestamp {
        let usual = self.usual_time(kind);
        // After a restart a hook waits for the brokers before it is run again.
        let Some(run) = self.runs.get_mut(&(attempt, kind)) else {
            return cx.now() + usual;
        };
        let end = run.expected_end(usual, cx.now());
        if let Some(earlier) = run
            .overdue
            .replace(cx.at(end, move |manager, cx| forecast(manager, attempt, cx)))
        {
            cx.cancel(earlier);
        }
        end
    }
}

/// Tells a new scheduler of all nodes that are being cleaned up.
pub fn forecast_all(manager: &mut JobManager, cx: &mut Cx) {
    for attempt in manager.allocations.attempts() {
        forecast(manager, attempt, cx);
    }
}

/// Tells the scheduler which ranks an attempt has left, if any, and when they are expected back.
pub fn forecast(manager: &mut JobManager, id: AttemptId, cx: &mut Cx) {
    let hooks = &mut manager.hooks;
    let (mut ranks, mut end) = (Idset::new(), cx.now());
    if let Some(held) = hooks.housekeeping_ranks(id) {
        ranks.insert_all(held);
        end = hooks.expect_end(id, HookKind::Housekeeping, cx);
    }
    let in_epilog = manager
        .jobs
        .with_attempt(id)
        .and_then(|job| job.attempt())
        .filter(|attempt| attempt.epilogs > 0);
    if let Some(resources) = in_epilog.and_then(|attempt| attempt.resources.as_ref()) {
        ranks.insert_all(resources.ranks());
        end = end.max(hooks.expect_end(id, HookKind::Epilog, cx) + hooks.usual_time(HookKind::Housekeeping));
    }
    if !ranks.is_empty() {
        manager.scheduler.expect(Cleanup {
            id,
            ranks,
            end: cx.to_wall(end),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hook(timeout: Option<u64>) -> Hook {
        Hook {
            command: Vec::new(),
            per_rank: true,
            timeout: timeout.map(Duration::from_secs),
            kill_timeout: Duration::from_secs(5),
            cancel_on_exception: false,
        }
    }

    #[test]
    fn one_slow_run_does_not_change_the_usual_time() {
        let mut times = RunTimes::default();
        let usual = |times: &RunTimes, timeout| times.usual(Some(&hook(timeout))).as_secs();
        assert_eq!([usual(&times, None), usual(&times, Some(20))], [60, 20]);
        for millis in [2500, 36_000_000, 2900] {
            times.record(Duration::from_millis(millis));
        }
        assert_eq!((usual(&times, None), times.usual(None)), (3, Duration::ZERO));
    }

    #[test]
    fn an_overdue_run_is_given_as_long_again_up_to_its_timeout() {
        let run = HookRun::new(hook(Some(100)), Timestamp::ZERO);
        let ends =
            [0, 9, 10, 40, 80, 200].map(|now| run.expected_end(Duration::from_secs(10), Timestamp::from_secs(now)));
        assert_eq!(ends, [10, 10, 20, 80, 105, 201].map(Timestamp::from_secs));
    }
}
