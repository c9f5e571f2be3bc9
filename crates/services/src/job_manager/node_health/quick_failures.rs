// SPDX-License-Identifier: MPL-2.0
//! Finds a node on which every job starts and then fails at once.
//!
//! Such a node is free again sooner than any other, so it gets most of the queue. But a run of bad inputs in a sweep
//! looks the same: the first node to reach them fails them all, while the others are busy with good inputs. The
//! failures alone can't tell the two apart, so this part tests the node, for each user separately:
//!
//! 1. A node becomes a *suspect* when several of the user's jobs in a row fail at once there, while a similar job runs
//!    on a node without failures. The scheduler then keeps the user's jobs off it, so the next ones go to other nodes.
//! 2. If a job fails at once on one of those, the inputs are to blame, and the test is over.
//! 3. After some similar jobs have succeeded on them, the suspect gets a *trial* of two jobs. If one succeeds, or runs
//!    for a while, the node is cleared. If both fail, that is one *round*, and step 3 is repeated.
//! 4. After [`ROUNDS`] rounds the node is reported as faulty, unless some other job has succeeded on it meanwhile.
//!
//! For a healthy node to fail the test, bad inputs would have to fall on every trial and nowhere between. Each round
//! needs one more success than the last, so inputs that fail periodically can't do that. For inputs that fail at
//! random, the chance is below one in a million.
//!
//! A job on several nodes makes suspects of them all. Their trials are then staggered, so that each runs together with
//! nodes that are not suspects: the healthy ones are cleared, and only the faulty one fails its rounds.
//!
//! If the other nodes stay busy, a suspect also gets *timed* trials, at growing intervals. Those can only clear it.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_job::WaitStatus;
use ferroflux_jobspec::Demand;
use ferroflux_wire::proto::sched::Restriction;

use super::HealthAction;

/// An attempt that fails within this time of its start has failed "at once".
pub const QUICK_FAILURE_TIME: Duration = Duration::from_secs(10);
/// How many failures in a row make a node a suspect. Each false alarm doubles the number while the sweep goes on
/// failing, up to the maximum.
const MIN_THRESHOLD: u32 = 8;
const MAX_THRESHOLD: u32 = 1024;
/// How long a user's failures are remembered.
const FAILURE_LIFETIME: Duration = Duration::from_secs(600);
const MAX_USERS: usize = 1024;
const TRIAL_JOBS: u32 = 2;
const ROUNDS: usize = 4;
/// The most ticks between two timed trials.
const MAX_TICKS_BETWEEN_TRIALS: u32 = 32;

/// An attempt that runs or has just ended.
#[derive(Clone, Copy)]
pub struct RunningAttempt<'a> {
    pub job: JobId,
    pub user: UserId,
    pub name: &'a str,
    pub demand: &'a Arc<Demand>,
    pub ranks: &'a Idset,
    /// When it got its resources.
    pub t_run: Timestamp,
    /// When its tasks were launched. It is `None` while its prolog runs.
    pub t_start: Option<Timestamp>,
}

impl RunningAttempt<'_> {
    /// Whether its tasks have run too long to fail at once.
    fn has_run_long(&self, now: Timestamp) -> bool {
        self.t_start
            .is_some_and(|t_start| now.since(t_start) >= QUICK_FAILURE_TIME)
    }
}

/// How the tasks of an attempt ended by themselves. An attempt that was canceled or cut short is no evidence.
#[derive(Clone, Copy)]
pub enum AttemptEnd {
    Succeeded,
    Failed(WaitStatus),
}

/// The traits that similar jobs share: their request, and their name without its digits, which often number the jobs of
/// a sweep.
struct JobKind {
    name: String,
    demand: Arc<Demand>,
}

fn without_digits(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| !letter.is_ascii_digit())
}

impl JobKind {
    fn of(attempt: RunningAttempt) -> JobKind {
        JobKind {
            name: without_digits(attempt.name).collect(),
            demand: attempt.demand.clone(),
        }
    }

    fn includes(&self, attempt: RunningAttempt) -> bool {
        without_digits(attempt.name).eq(self.name.chars())
            && attempt.demand.resources == self.demand.resources
            && attempt.demand.constraints == self.demand.constraints
    }
}

/// One user's quick failures in a row on one node.
struct Streak {
    /// When the first of them got its resources. Jobs from before that say nothing about the node as it is now.
    since: Timestamp,
    failures: u32,
}

struct Suspect {
    /// How many rounds it has failed.
    rounds: usize,
    /// When this round began.
    round_began: Timestamp,
    /// How many more similar jobs must start and succeed on other nodes before its trial.
    successes_due: usize,
    trial: Option<Trial>,
}

impl Suspect {
    /// The trial comes `delay` successes later than usual. That keeps apart the trials of suspects that failed in one
    /// job.
    fn begin_round(now: Timestamp, rounds: usize, delay: usize) -> Suspect {
        Suspect {
            rounds,
            round_began: now,
            successes_due: 2 + rounds + delay,
            trial: None,
        }
    }
}

struct Trial {
    began: Timestamp,
    jobs_left: u32,
    /// Whether it follows enough successes on other nodes, and so ends a round. A timed trial does not.
    ends_round: bool,
    /// Whether one of its jobs also ran on another suspect, which may have made it fail.
    is_inconclusive: bool,
}

impl Trial {
    fn new(began: Timestamp, ends_round: bool) -> Trial {
        Trial {
            began,
            jobs_left: TRIAL_JOBS,
            ends_round,
            is_inconclusive: false,
        }
    }
}

struct NodeTest {
    kind: JobKind,
    suspects: BTreeMap<Rank, Suspect>,
    /// How many similar jobs have succeeded since it began.
    successes: usize,
    ticks: u32,
    has_success_since_tick: bool,
}

impl NodeTest {
    /// Counts a job that has failed on these suspects against their trials. Returns one that has failed its last round.
    fn count_failure(&mut self, now: Timestamp, ranks: &[Rank], t_run: Timestamp) -> Option<Rank> {
        let mut faulty = None;
        for (turn, rank) in ranks.iter().enumerate() {
            let suspect = self.suspects.get_mut(rank)?;
            let Some(trial) = suspect.trial.as_mut().filter(|trial| t_run >= trial.began) else {
                continue;
            };
            trial.jobs_left -= 1;
            trial.is_inconclusive |= ranks.len() > 1;
            let Some(trial) = suspect.trial.take_if(|trial| trial.jobs_left == 0) else {
                continue;
            };
            if trial.ends_round {
                // Suspects that keep failing in the same job get ever longer delays, so that their trials separate and
                // fewer jobs fail.
                let delay = turn * self.successes;
                *suspect = Suspect::begin_round(now, suspect.rounds + usize::from(!trial.is_inconclusive), delay);
                if suspect.rounds == ROUNDS {
                    faulty = Some(*rank);
                }
            }
        }
        faulty
    }
}

/// The failures of one user.
struct UserFailures {
    user: UserId,
    streaks: BTreeMap<Rank, Streak>,
    threshold: u32,
    threshold_raised_for: Option<JobKind>,
    last_failure: Timestamp,
    test: Option<NodeTest>,
}

#[derive(Default)]
pub struct QuickFailures {
    users: BTreeMap<UserId, UserFailures>,
    /// For each suspect of any test, when the last job that succeeded on it got its resources. It is empty between
    /// tests.
    last_success: BTreeMap<Rank, Timestamp>,
}

impl QuickFailures {
    pub fn is_testing(&self) -> bool {
        !self.last_success.is_empty()
    }

    /// Handles the end of an attempt. Returns a node that has failed its last round, with the reason for draining it.
    pub fn on_end<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        attempt: RunningAttempt,
        end: AttemptEnd,
        running: impl Fn() -> I,
        actions: &mut Vec<HealthAction>,
    ) -> Option<(Rank, String)> {
        let AttemptEnd::Failed(status) = end else {
            self.on_success(now, attempt, actions);
            return None;
        };
        if attempt.has_run_long(now) {
            self.users.get_mut(&attempt.user)?.clear_nodes_of(attempt, actions);
            return None;
        }
        if self.users.len() >= MAX_USERS && !self.users.contains_key(&attempt.user) {
            self.users
                .retain(|_, failures| failures.test.is_some() || now.since(failures.last_failure) < FAILURE_LIFETIME);
            if self.users.len() >= MAX_USERS {
                return None;
            }
        }
        let failures = self
            .users
            .entry(attempt.user)
            .or_insert_with(|| UserFailures::new(attempt.user));
        let was_testing = failures.test.is_some();
        let faulty = failures.on_quick_failure(now, attempt, running, actions);
        if !was_testing && let Some(test) = &failures.test {
            for &suspect in test.suspects.keys() {
                self.last_success.entry(suspect).or_default();
            }
        }
        let rank = faulty?;
        let streak = failures.streaks.get(&rank)?;
        if self.last_success.get(&rank).is_some_and(|&t_run| t_run >= streak.since) {
            return None;
        }
        let reason = format!(
            "jobs fail at once: {} in a row, while similar jobs succeeded on other nodes; the last, {}, {status}",
            streak.failures, attempt.job
        );
        Some((rank, reason))
    }

    /// Handles a success. This is the path of every ordinary job, and it only looks at two maps that are usually empty.
    fn on_success(&mut self, now: Timestamp, attempt: RunningAttempt, actions: &mut Vec<HealthAction>) {
        for (rank, t_run) in &mut self.last_success {
            if attempt.ranks.contains(rank.0) {
                *t_run = attempt.t_run.max(*t_run);
            }
        }
        if let Some(failures) = self.users.get_mut(&attempt.user) {
            failures.clear_nodes_of(attempt, actions);
            failures.count_success(now, attempt, actions);
        }
    }

    /// Advances each test. `is_settled` says whether a suspect, whose failures began at the given time, needs no
    /// further test.
    pub fn on_tick<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        running: impl Fn() -> I,
        is_settled: impl Fn(Rank, Timestamp) -> bool,
        actions: &mut Vec<HealthAction>,
    ) {
        for failures in self.users.values_mut().filter(|failures| failures.test.is_some()) {
            let settled = failures
                .streaks
                .iter()
                .filter(|(rank, streak)| is_settled(**rank, streak.since));
            for rank in settled.map(|(rank, _)| *rank).collect::<Vec<_>>() {
                failures.clear(rank, actions);
            }
            failures.on_tick(now, &running, actions);
        }
        let tests: Vec<_> = self
            .users
            .values()
            .filter_map(|failures| failures.test.as_ref())
            .collect();
        self.last_success
            .retain(|rank, _| tests.iter().any(|test| test.suspects.contains_key(rank)));
    }
}

fn restrict(userid: UserId, rank: Rank, jobs: Option<u32>) -> HealthAction {
    HealthAction::Restrict(Restriction { userid, rank, jobs })
}

impl UserFailures {
    fn new(user: UserId) -> UserFailures {
        UserFailures {
            user,
            streaks: BTreeMap::new(),
            threshold: MIN_THRESHOLD,
            threshold_raised_for: None,
            last_failure: Timestamp::ZERO,
            test: None,
        }
    }

    /// Returns a node that has just failed its last round.
    fn on_quick_failure<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        attempt: RunningAttempt,
        running: impl Fn() -> I,
        actions: &mut Vec<HealthAction>,
    ) -> Option<Rank> {
        let pause = now.since(mem::replace(&mut self.last_failure, now));
        // The failures of an earlier sweep must not delay the test of a node in this one.
        let is_new_sweep = self
            .threshold_raised_for
            .take_if(|kind| pause > QUICK_FAILURE_TIME || !kind.includes(attempt))
            .is_some();
        if is_new_sweep {
            self.threshold = MIN_THRESHOLD;
        }
        if self.test.is_none() && (is_new_sweep || pause > FAILURE_LIFETIME) {
            self.streaks.clear();
        }
        let Some(test) = &mut self.test else {
            if self.extend_streaks(attempt.ranks.ranks(), attempt.t_run) {
                self.begin_test(now, attempt, running, actions);
            }
            return None;
        };
        let suspects: Vec<Rank> = attempt
            .ranks
            .ranks()
            .filter(|rank| test.suspects.contains_key(rank))
            .collect();
        if suspects.is_empty() {
            // Jobs fail on other nodes too, so the test ends. If the cause is a second faulty node, the next test has
            // both as suspects.
            self.extend_streaks(attempt.ranks.ranks(), attempt.t_run);
            self.end_test(actions);
            self.raise_threshold(attempt);
            return None;
        }
        let faulty = test.count_failure(now, &suspects, attempt.t_run);
        self.extend_streaks(suspects.into_iter(), attempt.t_run);
        faulty
    }

    /// Adds a failure to the streak of each rank, and tells whether any has reached the threshold again.
    fn extend_streaks(&mut self, ranks: impl Iterator<Item = Rank>, t_run: Timestamp) -> bool {
        let mut is_reached = false;
        for rank in ranks {
            let streak = self.streaks.entry(rank).or_insert(Streak {
                since: t_run,
                failures: 0,
            });
            streak.failures = streak.failures.saturating_add(1);
            is_reached |= streak.failures.is_multiple_of(self.threshold);
        }
        is_reached
    }

    /// Makes a suspect of every node on which the user's last job failed, if a similar job runs on some other node.
    fn begin_test<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        attempt: RunningAttempt,
        running: impl Fn() -> I,
        actions: &mut Vec<HealthAction>,
    ) {
        let kind = JobKind::of(attempt);
        self.clear_nodes_with_long_runs(now, running(), actions);
        if self.streaks.is_empty() || !self.runs_elsewhere(&kind, running()) {
            // With a higher threshold, a sweep that fails everywhere causes ever fewer scans of the running jobs.
            return self.raise_threshold(attempt);
        }
        let mut suspects = BTreeMap::new();
        for (index, &rank) in self.streaks.keys().enumerate() {
            suspects.insert(
                rank,
                Suspect::begin_round(now, 0, 2 * (index % attempt.ranks.len().max(1))),
            );
            actions.push(restrict(self.user, rank, Some(0)));
        }
        self.test = Some(NodeTest {
            kind,
            suspects,
            successes: 0,
            ticks: 0,
            has_success_since_tick: false,
        });
    }

    /// Counts a success towards the next trial of each suspect.
    fn count_success(&mut self, now: Timestamp, attempt: RunningAttempt, actions: &mut Vec<HealthAction>) {
        let Some(test) = self.test.as_mut().filter(|test| test.kind.includes(attempt)) else {
            return;
        };
        test.has_success_since_tick = true;
        test.successes += 1;
        for (&rank, suspect) in &mut test.suspects {
            if suspect.rounds >= ROUNDS || suspect.successes_due == 0 || attempt.t_run < suspect.round_began {
                continue;
            }
            suspect.successes_due -= 1;
            if suspect.successes_due == 0 {
                suspect.trial = Some(Trial::new(now, true));
                actions.push(restrict(self.user, rank, Some(TRIAL_JOBS)));
            }
        }
    }

    fn on_tick<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        running: impl Fn() -> I,
        actions: &mut Vec<HealthAction>,
    ) {
        self.clear_nodes_with_long_runs(now, running(), actions);
        let Some(test) = &self.test else { return };
        if !test.has_success_since_tick && !self.runs_elsewhere(&test.kind, running()) {
            // There is nothing left to compare the suspects with.
            return self.end_test(actions);
        }
        let Some(test) = &mut self.test else { return };
        test.has_success_since_tick = false;
        test.ticks += 1;
        let is_trial_due = test.ticks.is_power_of_two() || test.ticks.is_multiple_of(MAX_TICKS_BETWEEN_TRIALS);
        for (&rank, suspect) in &mut test.suspects {
            if is_trial_due && suspect.trial.is_none() {
                suspect.trial = Some(Trial::new(now, false));
            }
            let mut jobs = 0;
            if let Some(trial) = &suspect.trial {
                // Jobs of the trial that are still in their prolog have used their part of the limit.
                let under_way = running().filter(|attempt| {
                    attempt.user == self.user && attempt.t_run >= trial.began && attempt.ranks.contains(rank.0)
                });
                jobs = trial.jobs_left.saturating_sub(under_way.count() as u32);
            }
            // The limit is sent each time, since the scheduler may have been reloaded, or a trial's job canceled.
            actions.push(restrict(self.user, rank, Some(jobs)));
        }
    }

    /// Whether a job of `kind` runs on nodes where the user has no streak of failures.
    fn runs_elsewhere<'a>(&self, kind: &JobKind, mut running: impl Iterator<Item = RunningAttempt<'a>>) -> bool {
        running.any(|attempt| {
            attempt.user == self.user
                && attempt.ranks.ranks().all(|rank| !self.streaks.contains_key(&rank))
                && kind.includes(attempt)
        })
    }

    fn clear_nodes_with_long_runs<'a>(
        &mut self,
        now: Timestamp,
        running: impl Iterator<Item = RunningAttempt<'a>>,
        actions: &mut Vec<HealthAction>,
    ) {
        for attempt in running {
            if attempt.user == self.user && attempt.has_run_long(now) {
                self.clear_nodes_of(attempt, actions);
            }
        }
    }

    /// Clears the nodes of an attempt that has not failed at once, where it began after the failures did.
    fn clear_nodes_of(&mut self, attempt: RunningAttempt, actions: &mut Vec<HealthAction>) {
        if self.streaks.is_empty() {
            return;
        }
        for rank in attempt.ranks.ranks() {
            if self
                .streaks
                .get(&rank)
                .is_some_and(|streak| attempt.t_run >= streak.since)
            {
                self.clear(rank, actions);
            }
        }
    }

    fn clear(&mut self, rank: Rank, actions: &mut Vec<HealthAction>) {
        self.streaks.remove(&rank);
        if let Some(test) = &mut self.test
            && test.suspects.remove(&rank).is_some()
        {
            actions.push(restrict(self.user, rank, None));
            if test.suspects.is_empty() {
                self.test = None;
            }
        }
    }

    fn end_test(&mut self, actions: &mut Vec<HealthAction>) {
        if let Some(test) = self.test.take() {
            actions.extend(test.suspects.into_keys().map(|rank| restrict(self.user, rank, None)));
        }
    }

    fn raise_threshold(&mut self, attempt: RunningAttempt) {
        self.threshold = MAX_THRESHOLD.min(self.threshold * 2);
        self.threshold_raised_for = Some(JobKind::of(attempt));
    }
}
