// SPDX-License-Identifier: MPL-2.0
//! A site's commands around each job: the prolog before it, the epilog after it, and housekeeping after that.
//!
//! This file runs one command on many ranks. A command that fails or passes its time limit on a job's node drains the
//! node, and the rank counts as done only once the drain is in effect, so no other job can get it in between.
//! One whose broker is away is run again when that is back, for as long as the node's jobs would wait.

mod forecast;
mod housekeeping;
mod perilog;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId, text};
use ferroflux_job::WaitStatus;
use ferroflux_service::{Config, Setup, Timer};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use forecast::RunTimes;
pub(super) use housekeeping::{Chore, serve};

use super::process::{Exit, Owner, Process};
use super::{Cx, JobManager};
use crate::exec::Patience;

/// How often a broker that is away is tried.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Prolog,
    Epilog,
    Housekeeping,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["prolog", "epilog", "housekeeping"][*self as usize])
    }
}

/// How one kind of hook is configured.
#[derive(Clone, Debug)]
pub(super) struct Hook {
    pub command: Vec<String>,
    /// Whether it runs on each of the job's nodes, or once on rank 0.
    pub per_rank: bool,
    pub timeout: Option<Duration>,
    /// How long it has between `SIGTERM` and `SIGKILL`.
    pub kill_timeout: Duration,
    pub cancel_on_exception: bool,
}

/// One process of a hook.
#[derive(Clone, Copy)]
struct Place(JobId, Kind, Rank);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of job {} on rank {}", self.1, self.0, self.2)
    }
}

impl Owner for Place {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process> {
        Some(&mut manager.hooks.runs.get_mut(&(self.0, self.1))?.attempts.get_mut(&self.2)?.process)
    }

    fn ended(&self, manager: &mut JobManager, exit: Exit, cx: &mut Cx) {
        if !(exit.is_cut_off && manager.pause_attempt(*self, cx)) {
            manager.end_attempt(*self, Some(exit), cx);
        }
    }
}

/// Why a process was told to end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    TimedOut,
    Canceled,
}

struct Attempt {
    process: Process,
    /// With its environment.
    cmdline: Arc<[String]>,
    /// Since when its broker has been away.
    missed_since: Option<Timestamp>,
    /// Whether it waits to be run again, and so has no process.
    is_paused: bool,
    stop: Option<Stop>,
    /// Its time limit, or once it was told to end, the time at which it is given up.
    timer: Option<Timer>,
}

/// One hook of one job.
struct Run {
    hook: Hook,
    t_start: Timestamp,
    attempts: BTreeMap<Rank, Attempt>,
    /// The ranks that are not done: those of `attempts`, and those that are being drained.
    pending: Idset,
    /// The greatest status so far.
    status: WaitStatus,
    /// The first failure, and the ranks that have had any.
    failure: Option<(String, Idset)>,
    /// Fires when the run has taken longer than the scheduler was told.
    overdue: Option<Timer>,
}

pub(super) struct Hooks {
    runs: BTreeMap<(JobId, Kind), Run>,
    pub chores: BTreeMap<JobId, Chore>,
    epilog_times: RunTimes,
    housekeeping_times: RunTimes,
    patience: Patience,
    node_timeout: Duration,
    /// Those that a crash has cut short are left to the next ordinary start.
    is_in_recovery: bool,
}

impl Hooks {
    pub fn new(setup: &Setup) -> Hooks {
        let (runs, chores, patience) = (BTreeMap::new(), BTreeMap::new(), Patience::new(setup));
        Hooks {
            runs,
            chores,
            epilog_times: RunTimes::default(),
            housekeeping_times: RunTimes::default(),
            patience,
            node_timeout: patience.configured(&setup.config),
            is_in_recovery: setup.is_in_recovery(),
        }
    }

    pub fn configure(&mut self, config: &Config) {
        self.node_timeout = self.patience.configured(config);
    }
}

impl JobManager {
    /// Starts a hook for the ranks of a job, or adds ranks to one that runs.
    fn run_hook(&mut self, (id, kind): (JobId, Kind), hook: Hook, user: UserId, ranks: &Idset, cx: &mut Cx) {
        let variables = [("FLUX_JOB_ID", id.to_string()), ("FLUX_JOB_USERID", user.to_string())];
        let variables = variables.into_iter().chain([("FLUX_JOB_RANKS", ranks.to_string())]);
        // A request can only replace a broker's environment, so `env` adds to it.
        let assignments = variables.map(|(name, value)| format!("{name}={value}"));
        let cmdline: Arc<[_]> = ["env".to_owned()].into_iter().chain(assignments).chain(hook.command.clone()).collect();
        let (timeout, targets) = (hook.timeout, if hook.per_rank { ranks } else { &Idset::single(Rank::LEADER.0) });
        let (attempts, pending, status) = (BTreeMap::new(), Idset::new(), WaitStatus::SUCCESS);
        let fresh = Run { hook, t_start: cx.now(), attempts, pending, status, failure: None, overdue: None };
        let run = self.hooks.runs.entry((id, kind)).or_insert(fresh);
        for rank in targets.difference(&run.pending).ranks() {
            let place = Place(id, kind, rank);
            let process = Process::start(rank, cmdline.to_vec(), place, cx);
            let time_out = move |manager: &mut Self, cx: &mut Cx| manager.stop_attempt(place, Stop::TimedOut, cx);
            let (cmdline, timer) = (cmdline.clone(), timeout.map(|it| cx.after(it, time_out)));
            run.attempts
                .insert(rank, Attempt { process, cmdline, missed_since: None, is_paused: false, stop: None, timer });
            run.pending.insert(rank.0);
        }
        if kind != Kind::Prolog {
            self.forecast_cleanup(id, cx);
        }
    }

    fn stop_attempt(&mut self, place @ Place(id, kind, rank): Place, stop: Stop, cx: &mut Cx) {
        let Some(run) = self.hooks.runs.get_mut(&(id, kind)) else { return };
        let Some(attempt) = run.attempts.get_mut(&rank).filter(|attempt| attempt.stop.is_none()) else { return };
        attempt.stop = Some(stop);
        if attempt.is_paused {
            let exit = Exit { status: WaitStatus(libc::SIGTERM), failure: None, is_cut_off: false };
            return self.end_attempt(place, Some(exit), cx);
        }
        attempt.process.signal(libc::SIGTERM, cx);
        let give_up = cx.after(run.hook.kill_timeout, move |manager, cx| manager.end_attempt(place, None, cx));
        attempt.timer.replace(give_up).inspect(|&timer| cx.cancel(timer));
    }

    fn attempt(&mut self, Place(id, kind, rank): Place) -> Option<&mut Attempt> {
        self.hooks.runs.get_mut(&(id, kind))?.attempts.get_mut(&rank)
    }

    /// Has a process whose broker is away run again, and tells whether there is time for that.
    fn pause_attempt(&mut self, place: Place, cx: &mut Cx) -> bool {
        let timeout = if self.ending.check_open().is_ok() { self.hooks.node_timeout } else { Duration::ZERO };
        let Some(attempt) = self.attempt(place).filter(|attempt| attempt.stop.is_none()) else { return false };
        let has_started = attempt.process.forget_pid();
        let since = attempt.missed_since.filter(|_| !has_started).unwrap_or(cx.now());
        if cx.now().since(since) >= timeout {
            return false;
        }
        (attempt.missed_since, attempt.is_paused) = (Some(since), true);
        cx.after(RETRY_DELAY, move |manager, cx| {
            if let Some(attempt) = manager.attempt(place).filter(|attempt| attempt.is_paused) {
                (attempt.process, attempt.is_paused) =
                    (Process::start(place.2, attempt.cmdline.to_vec(), place, cx), false);
            }
        });
        true
    }

    /// Takes the end of a process, or with no `exit` gives up on it.
    fn end_attempt(&mut self, place @ Place(id, kind, rank): Place, exit: Option<Exit>, cx: &mut Cx) {
        // A hook that ends because its broker does is no failure. The next start runs it again. A shutdown that cancels
        // the jobs waits for their prologs and epilogs, but not for housekeeping.
        let runs_again = self.ending.keeps_all_jobs || (kind == Kind::Housekeeping && self.ending.has_next_start());
        if runs_again && exit.as_ref().is_none_or(|exit| exit.failure.is_some()) {
            return;
        }
        let Some(run) = self.hooks.runs.get_mut(&(id, kind)) else { return };
        let Some(Attempt { process, stop, timer, .. }) = run.attempts.remove(&rank) else { return };
        timer.inspect(|&timer| cx.cancel(timer));
        if exit.is_none() {
            process.abandon(cx);
        }
        run.status = run.status.max(exit.as_ref().map_or(WaitStatus(libc::SIGKILL), |exit| exit.status));
        let failure = match (stop, exit) {
            (Some(Stop::TimedOut), _) => Some("timed out".to_owned()),
            (Some(Stop::Canceled), None) => Some("was canceled, and then timed out".to_owned()),
            (Some(Stop::Canceled), Some(_)) => None,
            (None, exit) => exit.and_then(|exit| exit.failure),
        };
        let Some(failure) = failure else { return self.finish_rank(place, cx) };
        cx.log(Level::Warning, format_args!("{place} {}", text::escape(&failure)));
        let reason = Some(format!("{kind} of job {id} {failure}"));
        run.failure.get_or_insert((failure, Idset::new())).1.insert(rank.0);
        if !run.hook.per_rank {
            return self.finish_rank(place, cx);
        }
        cx.call(
            Drain { targets: rank.to_string(), reason, mode: Some(DrainMode::Update) },
            move |manager, done, cx| {
                if let Err(error) = done {
                    cx.log(Level::Error, format_args!("cannot drain rank {rank} after the {place} failed: {error}"));
                }
                manager.finish_rank(place, cx);
            },
        );
    }

    fn finish_rank(&mut self, Place(id, kind, rank): Place, cx: &mut Cx) {
        let Some(run) = self.hooks.runs.get_mut(&(id, kind)) else { return };
        run.pending.remove(rank.0);
        let ended = if run.pending.is_empty() { self.hooks.runs.remove(&(id, kind)) } else { None };
        if let Some(run) = &ended {
            self.learn_from(kind, run, cx);
        }
        match ended {
            _ if kind == Kind::Housekeeping => self.housekept(id, rank, cx),
            Some(run) => self.end_perilog(id, kind, run, cx),
            None => {}
        }
    }
}
