// SPDX-License-Identifier: MPL-2.0
//! The job manager: it takes each job through the states of RFC 21, with a scheduler (RFC 27) and an execution
//! service (RFC 32).
//!
//! Every change to a job is an event. [`lifecycle`] applies it in memory at once and takes the steps that follow, and
//! [`commit`] writes all events of a wake-up as one transaction. Whatever tells the world of an event waits for that
//! transaction: the answer to a request, the journal, and the start of a job.

mod access;
mod alloc;
mod commit;
mod control;
mod depend;
mod exec;
mod expiration;
mod grow;
mod history;
mod hooks;
mod inspect;
mod interner;
mod job;
mod journal;
mod lease;
mod ledger;
mod lifecycle;
#[allow(dead_code, unused_imports)]
mod node_health;
mod obstacles;
mod plugin;
mod process;
mod purge;
mod queue;
mod queue_hosts;
mod quota;
mod receipt;
mod record;
mod resize;
mod restart;
mod restored;
mod settings;
mod shutdown;
mod slice;
mod submit;
pub(crate) mod survey;
#[cfg(test)]
mod tests;
mod topics;
mod update;
mod wait;

use std::collections::{BTreeMap, VecDeque};

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, UserId};
use ferroflux_service::{Config, Context, Hosted, Methods, ModuleSpec, Service, Setup, Step};
use ferroflux_wire::proto::broker::KeepJobs;
use ferroflux_wire::proto::job_manager::Stats;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Error, Json, Sender};
use job::Job;
use settings::Settings;
pub use settings::policies;
use topics::Topics;

/// The module `job-manager`.
pub const MODULE: ModuleSpec = ModuleSpec {
    tables: &["job-manager", "policy", "queues"],
    check: |config| Settings::read(config).map(drop),
    ..ModuleSpec::new("job-manager", |setup| Ok(Hosted::boxed(JobManager::new(setup)?)))
};

type Cx = Context<JobManager>;

/// Something that is to be done later.
type Task = Box<dyn FnOnce(&mut JobManager, &mut Cx)>;

/// The state of the job manager. Each field belongs to the file of its type.
struct JobManager {
    owner: UserId,
    /// Whether the instance is itself a job.
    is_nested: bool,
    settings: Settings,
    /// The jobs whose `clean` event is not yet committed.
    jobs: BTreeMap<JobId, Box<Job>>,
    /// How many of them have left the pending states.
    running: usize,
    /// Jobs that another job's event may have set free, and that are yet to be advanced.
    agenda: VecDeque<JobId>,
    /// What an earlier job manager left, until it has been read.
    restart: Option<restart::Restart>,
    ending: shutdown::Ending,
    commits: commit::Commits,
    intake: submit::Intake,
    receipts: receipt::Receipts,
    accounts: access::Accounts,
    quotas: quota::Quotas,
    dependencies: depend::Dependencies,
    queues: queue::Queues,
    scheduler: alloc::Scheduler,
    leases: lease::Leases,
    executor: exec::Executor,
    hooks: hooks::Hooks,
    plugins: plugin::Plugins,
    waiters: wait::Waiters,
    history: history::History,
    purger: purge::Purger,
    journal: journal::Listeners,
}

impl JobManager {
    fn new(setup: &Setup) -> Result<Self, Error> {
        let settings = Settings::read(&setup.config)?;
        Ok(JobManager {
            owner: setup.owner,
            is_nested: setup.enclosing_job.is_some(),
            jobs: BTreeMap::new(),
            running: 0,
            agenda: VecDeque::new(),
            restart: Some(restart::Restart::new(setup)),
            ending: shutdown::Ending::new(setup),
            commits: commit::Commits::default(),
            intake: submit::Intake::default(),
            receipts: receipt::Receipts::new(setup.statedir.is_some()),
            accounts: access::Accounts::default(),
            quotas: quota::Quotas::default(),
            dependencies: depend::Dependencies::default(),
            queues: queue::Queues::new(&settings.policies),
            scheduler: alloc::Scheduler::default(),
            leases: lease::Leases::default(),
            executor: exec::Executor::default(),
            hooks: hooks::Hooks::new(setup),
            plugins: plugin::Plugins::default(),
            waiters: wait::Waiters::default(),
            history: history::History::default(),
            purger: purge::Purger::default(),
            journal: journal::Listeners::default(),
            settings,
        })
    }
}

impl Service for JobManager {
    fn methods(methods: &mut Methods<Self>) {
        let topics = &mut Topics(methods);
        submit::serve(topics);
        receipt::serve(topics);
        control::serve(topics);
        update::serve(topics);
        resize::serve(topics);
        grow::serve(topics);
        hooks::serve(topics);
        plugin::serve(topics);
        queue::serve(topics);
        alloc::serve(topics);
        lease::serve(topics);
        exec::serve(topics);
        wait::serve(topics);
        history::serve(topics);
        inspect::serve(topics);
        purge::serve(topics);
        journal::serve(topics);
        methods.event(|manager: &mut JobManager, KeepJobs, _| manager.ending.keeps_all_jobs = true);
    }

    fn start(&mut self, cx: &mut Cx) -> Step {
        self.begin_restart(cx);
        Step::Later
    }

    fn quiesce(&mut self, cx: &mut Cx) -> Step {
        self.begin_quiesce(cx);
        Step::Later
    }

    fn stop(&mut self, cx: &mut Cx) -> Step {
        self.begin_stop(cx);
        Step::Later
    }

    fn flush(&mut self, cx: &mut Cx) {
        if self.restart.is_none() {
            self.work_through_agenda(cx);
            self.ask_for_priorities(cx);
            self.flush_scheduler(cx);
            self.flush_executor(cx);
            self.schedule_purge(cx);
            self.commit(cx);
            self.answer_queue_waiters(cx);
            self.finish_phase(cx);
        }
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Cx) {
        if self.scheduler.is(sender) {
            self.forget_scheduler(cx);
        }
        if self.executor.is(sender) {
            self.forget_executor();
        }
        self.forget_plugins_of(sender, cx);
        self.waiters.disconnect(sender);
        self.queues.disconnect(sender);
        self.journal.disconnect(sender);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        match Settings::read(config) {
            Ok(settings) => self.settings = settings,
            Err(error) => return cx.log(Level::Error, error),
        }
        self.accounts = access::Accounts::default();
        self.hooks.configure(config);
        self.queues.configure(&self.settings.policies);
        if self.restart.is_none() {
            self.follow_queues(cx);
        }
        self.review_requests();
        self.supervise_plugins(cx);
    }

    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Cx) {
        self.intake.last_arrival = step.apply(self.intake.last_arrival);
        self.move_expirations(step, cx);
    }

    fn stats(&self) -> Json {
        serde_json::json!(Stats {
            active_jobs: self.jobs.len(),
            inactive_jobs: self.history.len(),
            max_jobid: self.intake.max_id,
            journal: self.journal.stats(),
            housekeeping: self.housekeeping_stats(),
        })
    }
}
