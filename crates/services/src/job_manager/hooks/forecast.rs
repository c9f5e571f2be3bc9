// SPDX-License-Identifier: MPL-2.0
//! Telling the scheduler when the nodes in an epilog or in housekeeping will be back.
//!
//! A job's time limit says nothing of that. A hook is expected to take as long as it usually has. One that is overdue
//! is expected to take as long again as it has so far, so that short jobs can use the nodes that wait for a slow one.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_wire::proto::sched::Cleanup;

use super::{Hook, Kind, Run};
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
        self.median.unwrap_or(FIRST_GUESS).min(hook.timeout.unwrap_or(Duration::MAX))
    }
}

impl Run {
    fn expected_end(&self, usual: Duration, now: Timestamp) -> Timestamp {
        let elapsed = now.since(self.t_start);
        if elapsed < usual {
            return self.t_start + usual;
        }
        let given_up = self.hook.timeout.map_or(Timestamp::MAX, |limit| self.t_start + limit + self.hook.kill_timeout);
        (now + elapsed).min(given_up).max(now + LEAST_EXTENSION)
    }
}

impl JobManager {
    fn usual_time(&self, kind: Kind) -> Duration {
        match kind {
            Kind::Prolog => Duration::ZERO,
            Kind::Epilog => self.hooks.epilog_times.usual(self.settings.epilog.as_ref()),
            Kind::Housekeeping => self.hooks.housekeeping_times.usual(self.settings.housekeeping.as_ref()),
        }
    }

    /// How long a job's resources are expected to stay in use after its end.
    pub(in crate::job_manager) fn cleanup_time(&self) -> Duration {
        self.usual_time(Kind::Epilog).saturating_add(self.usual_time(Kind::Housekeeping))
    }

    /// Takes note of how long a run took that has just ended. One that failed says nothing of the next.
    pub(super) fn learn_from(&mut self, kind: Kind, run: &Run, cx: &mut Cx) {
        if let Some(timer) = run.overdue {
            cx.cancel(timer);
        }
        let time = cx.now().since(run.t_start);
        match kind {
            Kind::Epilog if run.failure.is_none() => self.hooks.epilog_times.record(time),
            Kind::Housekeeping if run.failure.is_none() => self.hooks.housekeeping_times.record(time),
            _ => {}
        }
    }

    /// Tells a new scheduler of all nodes that are being cleaned up.
    pub(in crate::job_manager) fn forecast_cleanups(&mut self, cx: &mut Cx) {
        let mut jobs: BTreeSet<JobId> = self.select(|job| job.fold.epilogs > 0).into_iter().collect();
        jobs.extend(self.hooks.chores.keys());
        for id in jobs {
            self.forecast_cleanup(id, cx);
        }
    }

    /// Tells the scheduler which ranks a job has left, and when they are expected back.
    pub(super) fn forecast_cleanup(&mut self, id: JobId, cx: &mut Cx) {
        let (mut ranks, mut end) = (Idset::new(), cx.now());
        if let Some(chore) = self.hooks.chores.get(&id) {
            ranks.insert_all(&chore.ranks);
            end = self.expect_end(id, Kind::Housekeeping, cx);
        }
        let in_epilog = self.jobs.get(&id).filter(|job| job.fold.epilogs > 0);
        if let Some(resources) = in_epilog.and_then(|job| job.resources.as_ref()) {
            ranks.insert_all(resources.ranks());
            end = end.max(self.expect_end(id, Kind::Epilog, cx) + self.usual_time(Kind::Housekeeping));
        }
        if !ranks.is_empty() {
            self.scheduler.expect(Cleanup { id: ferroflux_job::AttemptId::first(id), ranks, end: cx.to_wall(end) });
        }
    }

    /// When a hook of a job is expected to end. If it runs longer, the forecast is made again.
    fn expect_end(&mut self, id: JobId, kind: Kind, cx: &mut Cx) -> Timestamp {
        let usual = self.usual_time(kind);
        // After a restart a hook waits for the brokers before it is run again.
        let Some(run) = self.hooks.runs.get_mut(&(id, kind)) else { return cx.now() + usual };
        let end = run.expected_end(usual, cx.now());
        let timer = cx.at(end, move |manager: &mut JobManager, cx| manager.forecast_cleanup(id, cx));
        if let Some(earlier) = run.overdue.replace(timer) {
            cx.cancel(earlier);
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_job::WaitStatus;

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
        let run = Run {
            hook: hook(Some(100)),
            t_start: Timestamp::ZERO,
            attempts: Default::default(),
            pending: Idset::new(),
            status: WaitStatus::SUCCESS,
            failure: None,
            overdue: None,
        };
        let ends =
            [0, 9, 10, 40, 80, 200].map(|now| run.expected_end(Duration::from_secs(10), Timestamp::from_secs(now)));
        assert_eq!(ends, [10, 10, 20, 80, 105, 201].map(Timestamp::from_secs));
    }
}
