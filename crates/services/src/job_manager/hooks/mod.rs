// SPDX-License-Identifier: MPL-2.0
//! A site's commands around each job: the prolog before it, the epilog after it, and housekeeping after that.
//!
//! [`run`] runs one command on many ranks, [`perilog`] and [`housekeeping`] say when, and [`forecast`] tells the
//! scheduler how long they will take.

mod forecast;
mod housekeeping;
mod perilog;
mod run;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId};
use ferroflux_job::AttemptId;
use ferroflux_service::{Config, Setup};
use forecast::RunTimes;
pub(super) use forecast::forecast_all;
use housekeeping::HeldRanks;
pub(super) use housekeeping::{give_back, methods};
pub(super) use perilog::{cancel, run_perilog};
use run::HookRun;

use super::jobs::{Job, JobChange, Jobs};
use super::{Cx, JobManager, ManagerSettings};
use crate::exec::NodeTimeout;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum HookKind {
    Prolog,
    Epilog,
    Housekeeping,
}

impl HookKind {
    /// The description in its events.
    pub fn description(self) -> Arc<str> {
        format!("job-manager.{self}").into()
    }
}

impl fmt::Display for HookKind {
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

#[derive(Clone)]
pub(super) struct HookSettings {
    pub prolog: Option<Hook>,
    pub epilog: Option<Hook>,
    pub housekeeping: Option<Hook>,
    /// The delay from the end of housekeeping on a job's first node until the finished nodes are freed. With `None`
    /// they wait for the last.
    pub release_after: Option<Duration>,
}

pub(super) struct Hooks {
    settings: HookSettings,
    runs: BTreeMap<(AttemptId, HookKind), HookRun>,
    /// The ranks that housekeeping holds after each attempt.
    held: BTreeMap<AttemptId, HeldRanks>,
    /// The prologs and epilogs that a restart has cut short, until they are run again.
    interrupted_perilogs: Vec<(JobId, HookKind)>,
    /// The same for housekeeping.
    interrupted_housekeeping: Vec<(AttemptId, Idset)>,
    epilog_times: RunTimes,
    housekeeping_times: RunTimes,
    timeout_setting: NodeTimeout,
    /// How long a broker that is away is waited for.
    node_timeout: Duration,
    /// In recovery mode no hook runs. Those that a crash interrupted wait for the next ordinary start.
    is_in_recovery: bool,
}

impl Hooks {
    pub fn new(setup: &Setup, settings: &ManagerSettings) -> Hooks {
        let timeout_setting = NodeTimeout::new(setup);
        Hooks {
            settings: settings.hooks.clone(),
            runs: BTreeMap::new(),
            held: BTreeMap::new(),
            interrupted_perilogs: Vec::new(),
            interrupted_housekeeping: Vec::new(),
            epilog_times: RunTimes::default(),
            housekeeping_times: RunTimes::default(),
            timeout_setting,
            node_timeout: timeout_setting.configured(&setup.config),
            is_in_recovery: setup.is_in_recovery(),
        }
    }

    pub fn configure(&mut self, config: &Config, settings: &ManagerSettings) {
        self.settings = settings.hooks.clone();
        self.node_timeout = self.timeout_setting.configured(config);
    }

    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        if let (JobChange::Added, Some(attempt)) = (change, job.attempt()) {
            for (kind, unfinished) in [(HookKind::Prolog, attempt.prologs), (HookKind::Epilog, attempt.epilogs)] {
                if unfinished > 0 {
                    self.interrupted_perilogs.push((job.id(), kind));
                }
            }
        }
    }

    fn hook(&self, kind: HookKind) -> Option<&Hook> {
        match kind {
            HookKind::Prolog => self.settings.prolog.as_ref(),
            HookKind::Epilog => self.settings.epilog.as_ref(),
            HookKind::Housekeeping => self.settings.housekeeping.as_ref(),
        }
    }

    /// Whether a hook of this kind is configured.
    pub fn has(&self, kind: HookKind) -> bool {
        self.hook(kind).is_some()
    }

    /// Whether a prolog or an epilog is configured to run on each node.
    pub fn has_perilog_per_rank(&self) -> bool {
        [HookKind::Prolog, HookKind::Epilog]
            .into_iter()
            .any(|kind| self.hook(kind).is_some_and(|hook| hook.per_rank))
    }

    pub fn has_interrupted(&self) -> bool {
        !self.interrupted_perilogs.is_empty() || !self.interrupted_housekeeping.is_empty()
    }

    /// Checks that each prolog and epilog that runs is one that its job waits for.
    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        for &(id, kind) in self.runs.keys() {
            let attempt = jobs.with_attempt(id).and_then(|job| job.attempt());
            let is_awaited = match kind {
                HookKind::Prolog => attempt.is_some_and(|attempt| attempt.prologs > 0),
                HookKind::Epilog => attempt.is_some_and(|attempt| attempt.epilogs > 0),
                HookKind::Housekeeping => self.held.contains_key(&id),
            };
            if !is_awaited {
                return Err(format!("nothing waits for the {kind} of job {id}"));
            }
        }
        Ok(())
    }
}

/// Runs again the hooks that a restart has cut short.
pub(super) fn rerun_interrupted(manager: &mut JobManager, cx: &mut Cx) {
    for (id, kind) in std::mem::take(&mut manager.hooks.interrupted_perilogs) {
        run_perilog(manager, id, kind, cx);
    }
    for (attempt, ranks) in std::mem::take(&mut manager.hooks.interrupted_housekeeping) {
        let still_held = manager
            .hooks
            .housekeeping_ranks(attempt)
            .map(|held| held.intersection(&ranks));
        housekeeping::start(manager, attempt, &still_held.unwrap_or_default(), cx);
    }
}
