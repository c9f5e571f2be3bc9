// SPDX-License-Identifier: MPL-2.0
//! The job manager: it takes each job through the states of RFC 21, with a scheduler (RFC 27) and an execution
//! service (RFC 32).
//!
//! Every change to a job is an event. [`lifecycle`] applies it to the [`jobs`] table at once, tells each part of it,
//! and takes the steps that follow. [`commit`] writes all events of a wake-up as one transaction. The answer to a
//! request, the journal and the start of a job all wait for that transaction.
//!
//! Each field of [`JobManager`] is a part with private state. A request that involves several parts is a plain
//! function in the file of its verb, such as [`submit`], [`update`] or [`resize`].
//!
//! | To add | Change |
//! |---|---|
//! | A limit on a user or a queue | [`limits`] |
//! | Another reason for a job to wait | [`hold`] |
//! | A rule for when a job runs again | [`attempts`] |
//! | A field of a job in listings | nothing here: see `wire/src/proto/job_list/fields.rs` |
//! | A count or an index over jobs | a part with an `on_transition`, which [`lifecycle`] calls |

mod access;
mod allocation;
mod array;
mod attempts;
mod change;
mod commit;
mod control;
mod corrupt_keys;
mod depend;
mod exec;
mod expiration;
mod faults;
mod grow;
mod history;
mod hold;
mod hooks;
mod inspect;
mod interner;
mod jobs;
mod journal;
mod ledger;
mod lifecycle;
mod limits;
mod node_health;
mod plugin;
mod process;
mod purge;
mod queue;
mod queue_hosts;
mod receipt;
mod resize;
mod restart;
mod restored;
mod resume;
mod scheduler;
mod settings;
mod shutdown;
mod slice;
mod stored;
mod submit;
pub(crate) mod survey;
#[cfg(test)]
mod tests;
mod time_left;
mod topics;
mod update;
mod wait;

use std::collections::VecDeque;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, UserId};
use ferroflux_job::State;
use ferroflux_service::{Config, Context, Hosted, Methods, ModuleSpec, PhaseStatus, Service, Setup};
use ferroflux_wire::proto::broker::KeepJobs;
use ferroflux_wire::proto::job_manager::Stats;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Cred, Error, Json, Sender};
use jobs::Job;
use settings::ManagerSettings;
pub use settings::policies;
use topics::Topics;

use crate::common::check_job_access;

/// The module `job-manager`.
pub const MODULE: ModuleSpec = ModuleSpec {
    tables: &["job-manager", "policy", "queues"],
    check: |config| ManagerSettings::read(config).map(drop),
    ..ModuleSpec::new("job-manager", |setup| Ok(Hosted::boxed(JobManager::new(setup)?)))
};

type Cx = Context<JobManager>;

struct JobManager {
    owner: UserId,
    /// Whether the instance is itself a job.
    is_nested: bool,
    /// Whether the instance may have an end: as a job, in a batch system, or with a time limit of its own.
    may_expire: bool,
    settings: ManagerSettings,
    jobs: jobs::Jobs,
    /// Jobs that may have been unblocked, and that the next flush advances.
    to_advance: VecDeque<JobId>,
    /// The state of the restart, until the jobs of the last job manager have been read.
    restart: Option<restart::Restart>,
    shutdown: shutdown::ShutdownState,

    // These parts follow every job through `on_transition`.
    limits: limits::UserLimits,
    arrays: array::Arrays,
    resumable: resume::ResumableJobs,
    dependencies: depend::Dependencies,
    scheduler: scheduler::SchedulerLink,
    allocations: allocation::Allocations,
    exec: exec::ExecLink,
    hooks: hooks::Hooks,
    plugins: plugin::Plugins,
    waiters: wait::Waiters,
    history: history::History,

    // These act only when they are called.
    commits: commit::Commits,
    ledger: ledger::JobLedger,
    intake: submit::Intake,
    receipts: receipt::Receipts,
    accounts: access::Accounts,
    queues: queue::Queues,
    retry_timers: hold::RetryTimers,
    instance_end: expiration::InstanceEnd,
    time_left: time_left::TimeLeft,
    node_health: node_health::NodeHealth,
    changes: change::PendingChanges,
    purger: purge::Purger,
    journal: journal::Listeners,
}

impl JobManager {
    fn new(setup: &Setup) -> Result<Self, Error> {
        let settings = ManagerSettings::read(&setup.config)?;
        let mut node_health = node_health::NodeHealth::new(setup.owner);
        node_health.set_enabled(settings.auto_drain);
        Ok(JobManager {
            owner: setup.owner,
            is_nested: setup.enclosing_job.is_some(),
            may_expire: expiration::may_expire(setup),
            jobs: Default::default(),
            to_advance: VecDeque::new(),
            restart: Some(restart::Restart::new(setup)),
            shutdown: shutdown::ShutdownState::new(setup),
            limits: limits::UserLimits::new(setup.owner, &settings),
            arrays: Default::default(),
            resumable: Default::default(),
            dependencies: Default::default(),
            scheduler: Default::default(),
            allocations: Default::default(),
            exec: Default::default(),
            hooks: hooks::Hooks::new(setup, &settings),
            plugins: plugin::Plugins::new(&settings),
            waiters: Default::default(),
            history: Default::default(),
            commits: Default::default(),
            ledger: Default::default(),
            intake: Default::default(),
            receipts: receipt::Receipts::new(setup.owner, setup.statedir.is_some()),
            accounts: Default::default(),
            queues: queue::Queues::new(&settings.policies),
            retry_timers: Default::default(),
            instance_end: Default::default(),
            time_left: time_left::TimeLeft::new(setup),
            node_health,
            changes: Default::default(),
            purger: Default::default(),
            journal: Default::default(),
            settings,
        })
    }

    /// The active job `id`, if `cred` may act on it.
    fn active_job(&self, id: JobId, cred: Cred) -> Result<&Job, Error> {
        check_job_access(cred, id, self.user_of(id)?, jobs::unknown)?;
        match self.jobs.get(id) {
            Some(job) if job.state() != State::Inactive => Ok(job),
            _ => Err(Error::not_found(format_args!("job {id} is inactive"))),
        }
    }

    /// The user of a job, whether it is active or not.
    fn user_of(&self, id: JobId) -> Result<UserId, Error> {
        match self.jobs.get(id) {
            Some(job) => Ok(job.userid()),
            None => self
                .history
                .get(id)
                .map(|end| end.userid)
                .ok_or_else(|| jobs::unknown(id)),
        }
    }

    /// Like [`JobManager::user_of`], but it also knows a purged job that an array or `--resume` remembers.
    fn user_of_purged_too(&self, id: JobId) -> Result<UserId, Error> {
        match self.arrays.locate(id) {
            Some((_, array, _)) => Ok(array.userid()),
            None => self
                .resumable
                .user_of_completed(id)
                .map_or_else(|| self.user_of(id), Ok),
        }
    }

    /// Whether no job runs, and none is about to.
    fn is_idle(&self) -> bool {
        self.jobs.running() == 0 && self.scheduler.unanswered() == 0 && self.to_advance.is_empty()
    }
}

impl Service for JobManager {
    fn methods(methods: &mut Methods<Self>) {
        let topics = &mut Topics(methods);
        submit::methods(topics);
        receipt::methods(topics);
        array::methods(topics);
        resume::methods(topics);
        control::methods(topics);
        attempts::methods(topics);
        update::methods(topics);
        resize::methods(topics);
        grow::methods(topics);
        hooks::methods(topics);
        plugin::methods(topics);
        queue::methods(topics);
        hold::methods(topics);
        scheduler::methods(topics);
        allocation::methods(topics);
        exec::methods(topics);
        wait::methods(topics);
        history::methods(topics);
        inspect::methods(topics);
        purge::methods(topics);
        journal::methods(topics);
        methods.event(|manager: &mut JobManager, KeepJobs, _| manager.shutdown.keep_all_jobs());
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        restart::begin(cx);
        PhaseStatus::Later
    }

    fn quiesce(&mut self, cx: &mut Cx) -> PhaseStatus {
        shutdown::begin_quiesce(self, cx);
        PhaseStatus::Later
    }

    fn stop(&mut self, cx: &mut Cx) -> PhaseStatus {
        shutdown::begin_stop(self, cx);
        PhaseStatus::Later
    }

    fn flush(&mut self, cx: &mut Cx) {
        if self.restart.is_some() {
            return;
        }
        self.advance_queued_jobs(cx);
        array::flush(self, cx);
        self.plugins.ask_for_priorities(cx);
        scheduler::flush(self, cx);
        self.exec.flush(cx);
        self.purger.schedule(&self.history, &self.settings, cx);
        commit::start(self, cx);
        self.queues.answer_waiters(self.jobs.len(), self.is_idle(), cx);
        time_left::watch_for_idleness(self, cx);
        shutdown::finish_phase(self, cx);
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Cx) {
        if self.scheduler.is(sender) {
            scheduler::forget(self, cx);
        }
        if self.exec.is(sender) {
            self.exec.forget();
        }
        plugin::disconnect(self, sender, cx);
        self.arrays.disconnect(sender, cx.now());
        self.resumable.turns.disconnect(sender);
        self.waiters.disconnect(sender);
        self.queues.disconnect(sender);
        self.journal.disconnect(sender);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        match ManagerSettings::read(config) {
            Ok(settings) => self.settings = settings,
            Err(error) => return cx.log(Level::Error, error),
        }
        self.accounts = access::Accounts::default();
        self.limits.configure(&self.settings);
        self.hooks.configure(config, &self.settings);
        self.plugins.configure(&self.settings);
        self.queues.configure(&self.settings.policies);
        self.node_health.set_enabled(self.settings.auto_drain);
        if self.restart.is_none() {
            queue_hosts::refresh_all(self, cx);
        }
        self.review_requests(cx);
        plugin::supervise(self, cx);
    }

    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Cx) {
        self.jobs.step_clock(step);
        expiration::follow_clock_step(self, step, cx);
    }

    fn stats(&self) -> Json {
        serde_json::json!(Stats {
            active_jobs: self.jobs.len(),
            inactive_jobs: self.history.len(),
            max_jobid: self.jobs.max_id(),
            journal: self.journal.stats(),
            housekeeping: self.hooks.housekeeping_stats(),
        })
    }

    fn check_invariants(&self) -> Result<(), String> {
        if self.restart.is_some() {
            return Ok(());
        }
        let jobs = &self.jobs;
        jobs.check_invariants()?;
        self.limits.check_invariants(jobs)?;
        self.arrays.check_invariants(jobs, &self.history)?;
        self.resumable.index.check_invariants()?;
        self.dependencies.check_invariants(jobs)?;
        self.scheduler.check_invariants(jobs)?;
        self.allocations.check_invariants(jobs, &self.hooks)?;
        self.exec.check_invariants(jobs)?;
        self.hooks.check_invariants(jobs)?;
        self.waiters.check_invariants(jobs)?;
        self.history.check_invariants(jobs)?;
        hold::check_invariants(self)
    }
}

/// Compares a count that a part keeps with the same count recomputed, for `check_invariants`.
fn check_count<T: PartialEq + std::fmt::Debug>(name: &str, kept: T, recomputed: T) -> Result<(), String> {
    if kept == recomputed {
        Ok(())
    } else {
        Err(format!("{name}: kept {kept:?}, but recomputed {recomputed:?}"))
    }
}
