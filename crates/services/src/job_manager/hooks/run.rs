// SPDX-License-Identifier: MPL-2.0
//! Runs one hook's command on many ranks.
//!
//! A command that fails or passes its time limit on a job's node drains the node. The rank counts as done only once the
//! drain is in effect, so no other job can get it in between. A command whose broker is away is run again when that is
//! back, for as long as the node's jobs would wait.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp, UserId, text};
use ferroflux_job::{AttemptId, WaitStatus};
use ferroflux_service::Timer;
use ferroflux_wire::proto::log::Level;

use super::{Hook, HookKind, Hooks, housekeeping, perilog};
use crate::job_manager::process::{Process, ProcessExit, ProcessOwner};
use crate::job_manager::{Cx, JobManager, faults};

/// How often a broker that is away is tried.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Identifies the process of one hook on one rank.
#[derive(Clone, Copy)]
pub struct HookId {
    pub attempt: AttemptId,
    pub kind: HookKind,
    pub rank: Rank,
}

impl fmt::Display for HookId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of job {} on rank {}", self.kind, self.attempt.job, self.rank)
    }
}

impl ProcessOwner for HookId {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process> {
        Some(&mut manager.hooks.on_rank(*self)?.process)
    }

    fn ended(&self, manager: &mut JobManager, exit: ProcessExit, cx: &mut Cx) {
        let will_retry = exit.is_broker_away && manager.shutdown.is_open() && manager.hooks.retry_later(*self, cx);
        if !will_retry {
            end_process(manager, *self, Some(exit), cx);
        } else if self.kind == HookKind::Housekeeping {
            // The job's next attempt no longer waits for this node.
            manager.to_advance.push_back(self.attempt.job);
        }
    }
}

/// Why a process was told to end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    TimedOut,
    Canceled,
}

/// A hook's command on one rank.
pub struct HookProcess {
    pub process: Process,
    /// The command line, which begins with `env` and the job's variables.
    cmdline: Arc<[String]>,
    /// Since when its broker has been away.
    away_since: Option<Timestamp>,
    /// Whether `process` has ended with its broker, and the command waits to be run again.
    awaits_retry: bool,
    stop: Option<StopReason>,
    /// Its time limit, or once it was told to end, the time at which it is given up.
    timer: Option<Timer>,
}

impl HookProcess {
    /// Whether its broker is away, or has been.
    pub fn was_away(&self) -> bool {
        self.away_since.is_some()
    }
}

/// One hook of one attempt.
pub struct HookRun {
    pub hook: Hook,
    pub t_start: Timestamp,
    pub processes: BTreeMap<Rank, HookProcess>,
    /// The ranks that are not done: those of `processes`, and those that are being drained.
    pub pending: Idset,
    /// Whether a failure on a rank drains it.
    pub drains: bool,
    /// The greatest status so far.
    pub status: WaitStatus,
    /// The first failure, and the ranks that have had any.
    pub failure: Option<(String, Idset)>,
    /// Fires when the run has taken longer than the scheduler was told.
    pub overdue: Option<Timer>,
}

impl HookRun {
    pub fn new(hook: Hook, t_start: Timestamp) -> HookRun {
        HookRun {
            drains: hook.per_rank,
            hook,
            t_start,
            processes: BTreeMap::new(),
            pending: Idset::new(),
            status: WaitStatus::SUCCESS,
            failure: None,
            overdue: None,
        }
    }
}

impl Hooks {
    /// Starts a hook for the ranks of an attempt, or adds ranks to one that runs.
    pub(super) fn start(
        &mut self,
        (attempt, kind): (AttemptId, HookKind),
        hook: Hook,
        user: UserId,
        ranks: &Idset,
        cx: &mut Cx,
    ) -> &mut HookRun {
        // A subprocess request can replace the broker's environment but not add to it, so `env` adds the variables.
        let prefix = [
            "env".to_owned(),
            format!("FLUX_JOB_ID={}", attempt.job),
            format!("FLUX_JOB_ATTEMPT={}", attempt.number),
            format!("FLUX_JOB_USERID={user}"),
            format!("FLUX_JOB_RANKS={ranks}"),
        ];
        let cmdline: Arc<[_]> = prefix.into_iter().chain(hook.command.clone()).collect();
        let targets = if hook.per_rank {
            ranks
        } else {
            &Idset::single(Rank::LEADER.0)
        };
        let timeout = hook.timeout;
        let run = self
            .runs
            .entry((attempt, kind))
            .or_insert_with(|| HookRun::new(hook, cx.now()));
        for rank in targets.difference(&run.pending).ranks() {
            let id = HookId { attempt, kind, rank };
            let time_out = move |manager: &mut JobManager, cx: &mut Cx| stop(manager, id, StopReason::TimedOut, cx);
            let process = HookProcess {
                process: Process::start(rank, cmdline.to_vec(), id, cx),
                cmdline: cmdline.clone(),
                away_since: None,
                awaits_retry: false,
                stop: None,
                timer: timeout.map(|timeout| cx.after(timeout, time_out)),
            };
            run.processes.insert(rank, process);
            run.pending.insert(rank.0);
        }
        run
    }

    fn on_rank(&mut self, id: HookId) -> Option<&mut HookProcess> {
        self.runs.get_mut(&(id.attempt, id.kind))?.processes.get_mut(&id.rank)
    }

    /// Schedules another try of a command whose broker is away. Returns false if it was told to stop, or the node's
    /// timeout has passed.
    fn retry_later(&mut self, id: HookId, cx: &mut Cx) -> bool {
        let timeout = self.node_timeout;
        let Some(entry) = self.on_rank(id).filter(|entry| entry.stop.is_none()) else {
            return false;
        };
        // If it had started, its broker was there after the last absence, so this is a new one.
        let has_started = entry.process.forget_pid();
        let since = entry.away_since.filter(|_| !has_started).unwrap_or(cx.now());
        if cx.now().since(since) >= timeout {
            return false;
        }
        entry.away_since = Some(since);
        entry.awaits_retry = true;
        cx.after(RETRY_DELAY, move |manager, cx| {
            if let Some(entry) = manager.hooks.on_rank(id).filter(|entry| entry.awaits_retry) {
                entry.process = Process::start(id.rank, entry.cmdline.to_vec(), id, cx);
                entry.awaits_retry = false;
            }
        });
        true
    }
}

/// Tells a process to end, and gives up on it after the hook's `kill-timeout`.
pub fn stop(manager: &mut JobManager, id: HookId, reason: StopReason, cx: &mut Cx) {
    let Some(run) = manager.hooks.runs.get_mut(&(id.attempt, id.kind)) else {
        return;
    };
    let Some(entry) = run.processes.get_mut(&id.rank).filter(|entry| entry.stop.is_none()) else {
        return;
    };
    entry.stop = Some(reason);
    if entry.awaits_retry {
        let exit = ProcessExit {
            status: WaitStatus(libc::SIGTERM),
            failure: None,
            is_broker_away: false,
        };
        return end_process(manager, id, Some(exit), cx);
    }
    entry.process.signal(libc::SIGTERM, cx);
    let give_up = cx.after(run.hook.kill_timeout, move |manager, cx| {
        end_process(manager, id, None, cx)
    });
    if let Some(time_limit) = entry.timer.replace(give_up) {
        cx.cancel(time_limit);
    }
}

/// Handles the end of a process. With no `exit` the process has not ended in time, and is abandoned.
fn end_process(manager: &mut JobManager, id: HookId, exit: Option<ProcessExit>, cx: &mut Cx) {
    // A hook that ends because its broker does is no failure. The next start runs it again. A shutdown that cancels
    // the jobs waits for their prologs and epilogs, but not for housekeeping.
    let shutdown = &manager.shutdown;
    let is_left_behind = id.kind == HookKind::Housekeeping && !shutdown.is_open() && shutdown.has_statedir();
    if (shutdown.keeps_all_jobs() || is_left_behind) && exit.as_ref().is_none_or(|exit| exit.failure.is_some()) {
        return;
    }
    let Some(run) = manager.hooks.runs.get_mut(&(id.attempt, id.kind)) else {
        return;
    };
    let Some(HookProcess {
        process, stop, timer, ..
    }) = run.processes.remove(&id.rank)
    else {
        return;
    };
    if let Some(timer) = timer {
        cx.cancel(timer);
    }
    if exit.is_none() {
        process.abandon(cx);
    }
    run.status = run
        .status
        .max(exit.as_ref().map_or(WaitStatus(libc::SIGKILL), |exit| exit.status));
    let failure = match (stop, exit) {
        (Some(StopReason::TimedOut), _) => Some("timed out".to_owned()),
        (Some(StopReason::Canceled), None) => Some("was canceled, and then timed out".to_owned()),
        (Some(StopReason::Canceled), Some(_)) => None,
        (None, exit) => exit.and_then(|exit| exit.failure),
    };
    let Some(failure) = failure else {
        return finish_rank(manager, id, cx);
    };
    cx.log(Level::Warning, format_args!("{id} {}", text::escape(&failure)));
    let reason = format!("{} of job {} {failure}", id.kind, id.attempt.job);
    run.failure.get_or_insert((failure, Idset::new())).1.insert(id.rank.0);
    if run.drains {
        let nodes = manager
            .node_health
            .drain(cx.wall_time(), Idset::single(id.rank.0), reason);
        faults::drain(nodes, cx, move |manager, cx| finish_rank(manager, id, cx));
    } else {
        finish_rank(manager, id, cx);
    }
}

fn finish_rank(manager: &mut JobManager, HookId { attempt, kind, rank }: HookId, cx: &mut Cx) {
    let hooks = &mut manager.hooks;
    let Some(run) = hooks.runs.get_mut(&(attempt, kind)) else {
        return;
    };
    run.pending.remove(rank.0);
    let ended = if run.pending.is_empty() {
        hooks.runs.remove(&(attempt, kind))
    } else {
        None
    };
    if let Some(run) = &ended {
        hooks.learn_from(kind, run, cx);
    }
    match ended {
        _ if kind == HookKind::Housekeeping => housekeeping::on_rank_done(manager, attempt, rank, cx),
        Some(run) => perilog::on_end(manager, attempt.job, kind, run, cx),
        None => {}
    }
}
