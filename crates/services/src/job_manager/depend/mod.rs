// SPDX-License-Identifier: MPL-2.0
//! Dependencies (RFC 26): holding jobs in DEPEND, and releasing or failing them.
//!
//! A waiting job is listed under the job, array or name that it depends on, so an event visits only the jobs that it
//! concerns. A job that is canceled stays in those lists, and [`end_wait`] skips it later.

mod arrays;
mod condition;
mod groups;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrays::ArrayDependents;
pub(super) use arrays::release_array_dependents;
use condition::{AwaitedStep, Condition, Name, NameScope, SCHEMES};
pub(super) use condition::{Plan, is_reserved};
use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Element, Event, Exception, Outcome, State, WaitStatus};
use ferroflux_jobspec::{Dependency, Summary};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{MemberStatus, NewJob};
use groups::{Channels, NamedJobs};
use rustc_hash::FxHashMap;

use super::history::FurthestStage;
use super::jobs::{self, Job, JobChange, Jobs};
use super::lifecycle::{Action, Actions};
use super::{Cx, JobManager, check_count};

#[derive(Default)]
pub(super) struct Dependencies {
    /// For each active job, those that wait for it to start or to end.
    dependents: FxHashMap<JobId, Vec<Dependent>>,
    on_arrays: ArrayDependents,
    channels: Channels,
    /// For each active job, the names that it has as `out`.
    outs: FxHashMap<JobId, Vec<Name>>,
    /// The dependencies that plug-ins decide, by description, until their job begins to wait.
    outside: FxHashMap<JobId, BTreeMap<Arc<str>, Dependency>>,
    named: NamedJobs,
}

struct Dependent {
    id: JobId,
    trigger: AwaitedStep,
    description: Arc<str>,
}

/// Whether an unmet dependency waits for other jobs, and not for a time or a plug-in.
pub(super) fn is_on_jobs(description: &str) -> bool {
    !matches!(Condition::parse(description), None | Some(Condition::BeginTime(_)))
}

/// Whether a job still waits for an array.
pub(super) fn awaits_array(job: &Job) -> bool {
    let is_on_array = |description: &Arc<str>| matches!(Condition::parse(description), Some(Condition::AfterArray(..)));
    job.state() == State::Depend && job.dependencies().into_iter().any(is_on_array)
}

/// The user and the name by which `singleton` groups jobs.
fn name_key(user: UserId, summary: &Summary) -> Option<(UserId, String)> {
    summary.named.then(|| (user, summary.name.clone()))
}

impl Dependencies {
    /// Stores the parts of a plan that the eventlog does not hold. Call it just before the job is added.
    pub fn declare(&mut self, id: JobId, plan: Plan) {
        if !plan.outs.is_empty() {
            self.outs.insert(id, plan.outs);
        }
        if !plan.outside.is_empty() {
            self.outside.insert(id, plan.outside);
        }
    }

    pub fn on_transition(&mut self, job: &Job, change: JobChange, actions: &mut Actions) {
        match change {
            JobChange::Added => {
                self.enter(job);
                if job.state() == State::Depend {
                    actions.push(Action::BeginWaits(job.id()));
                }
            }
            JobChange::Posted(_, transition)
                if transition.entered() == Some(State::Depend) && job.has_dependencies() =>
            {
                actions.push(Action::BeginWaits(job.id()));
            }
            JobChange::Posted(Event::Start, _) => self.review_dependents(job, actions),
            JobChange::Posted(Event::Clean, _) => {
                self.review_dependents(job, actions);
                self.leave(job, actions);
            }
            JobChange::Updated(former) => self.rename(job, &former.summary, actions),
            // An inactive job was removed already, at its `clean` event.
            JobChange::RolledBack if job.state() != State::Inactive => self.leave(job, actions),
            _ => {}
        }
    }

    /// Registers a job under its job name and its `out` names, so that others can wait for it.
    fn enter(&mut self, job: &Job) {
        if let Some(key) = name_key(job.userid(), job.summary()) {
            let is_singleton = |description: &&Arc<str>| Condition::parse(description) == Some(Condition::Singleton);
            self.named
                .add(key, job.arrival(), job.dependencies().iter().any(is_singleton));
        }
        for name in self.outs.get(&job.id()).into_iter().flatten() {
            self.channels.add_writer(job.userid(), name, job.arrival());
        }
    }

    /// Undoes [`Dependencies::enter`], and releases the jobs that were waiting only for this one.
    fn leave(&mut self, job: &Job, actions: &mut Actions) {
        self.dependents.remove(&job.id());
        self.outside.remove(&job.id());
        for name in self.outs.remove(&job.id()).unwrap_or_default() {
            let readers = self.channels.remove_writer(job.userid(), &name, job.arrival());
            let description: Arc<str> = Condition::Writers(name).to_string().into();
            for id in readers {
                actions.push(Action::EndWait {
                    id,
                    description: description.clone(),
                    verdict: Ok(()),
                });
            }
        }
        if let Some(key) = name_key(job.userid(), job.summary()) {
            self.named.remove(&key, job.arrival());
            self.promote_singleton(&key, actions);
        }
    }

    /// Moves a job from the group of its `former` name to that of its present one.
    fn rename(&mut self, job: &Job, former: &Summary, actions: &mut Actions) {
        let (old, new) = (name_key(job.userid(), former), name_key(job.userid(), job.summary()));
        let Some(new) = new.filter(|new| old.as_ref() != Some(new)) else {
            return;
        };
        let is_held = old.as_ref().is_some_and(|old| self.named.remove(old, job.arrival()));
        self.named.add(new.clone(), job.arrival(), is_held);
        for key in old.iter().chain([&new]) {
            self.promote_singleton(key, actions);
        }
    }

    fn promote_singleton(&mut self, key: &(UserId, String), actions: &mut Actions) {
        if let Some(id) = self.named.promote(key) {
            actions.push(Action::EndWait {
                id,
                description: Condition::Singleton.to_string().into(),
                verdict: Ok(()),
            });
        }
    }

    /// Reviews the jobs that wait for one that has started or ended.
    fn review_dependents(&mut self, target: &Job, actions: &mut Actions) {
        for dependent in self.dependents.remove(&target.id()).unwrap_or_default() {
            let verdict = evaluate_active(dependent.trigger, target);
            self.settle_or_wait(target.id(), dependent, verdict, actions);
        }
    }

    fn settle_or_wait(
        &mut self,
        target: JobId,
        dependent: Dependent,
        is_met: Result<bool, Error>,
        actions: &mut Actions,
    ) {
        match is_met {
            Ok(false) => self.dependents.entry(target).or_default().push(dependent),
            _ => actions.push(Action::EndWait {
                id: dependent.id,
                description: dependent.description,
                verdict: is_met.map(drop),
            }),
        }
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        let is_active = |job: &Job| job.state() != State::Inactive;
        let mut ids = self
            .dependents
            .keys()
            .chain(self.outs.keys())
            .chain(self.outside.keys());
        if let Some(id) = ids.find(|id| !jobs.get(**id).is_some_and(is_active)) {
            return Err(format!("job {id} has ended, and dependencies still list it"));
        }
        let named = jobs.iter().filter(|job| is_active(job) && job.summary().named).count();
        check_count("jobs with a name", self.named.job_count(), named)?;
        let outs = self
            .outs
            .values()
            .map(|names| names.iter().collect::<BTreeSet<_>>().len())
            .sum();
        check_count("writers of names", self.channels.writer_count(), outs)
    }
}

/// Works out what a new job waits for, given its place in an array. The job is refused if a dependency can never be
/// met.
pub(super) fn plan(manager: &JobManager, job: &NewJob, element: Option<Element>) -> Result<Plan, Error> {
    let mut plan = Plan::default();
    for dependency in &job.dependencies {
        let scheme = dependency.scheme.as_str();
        let known = || manager.plugins.schemes().chain(SCHEMES);
        if known().all(|known| known != scheme) {
            let choices = known().collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format_args!(
                "unknown dependency scheme {scheme:?}: use one of {choices}"
            )));
        }
        plan.add(dependency)
            .map_err(|error| error.context(format_args!("dependency {scheme}")))?;
    }
    resolve_and_check(manager, &mut plan, job, element).map_err(|error| error.context("dependency"))?;
    plan.conditions.sort_unstable();
    plan.conditions.dedup();
    Ok(plan)
}

/// Turns the arrays that a plan names into conditions, and checks the plan.
fn resolve_and_check(
    manager: &JobManager,
    plan: &mut Plan,
    job: &NewJob,
    element: Option<Element>,
) -> Result<(), Error> {
    for &(trigger, id) in &plan.on_arrays {
        visible_user_of(manager, id, job)?;
        plan.conditions
            .push(arrays::resolve_array(&manager.arrays, trigger, id, element)?);
    }
    check_plan(manager, plan, job)?;
    // These come after the check, so that a job whose counterpart has failed already is accepted and then fails. Its
    // array is then the same however late it was submitted, and a rerun finds the job.
    for &id in &plan.corresponding {
        visible_user_of(manager, id, job)?;
        let counterpart = arrays::counterpart(&manager.arrays, id, element)?;
        plan.conditions
            .push(Condition::After(AwaitedStep::Success, counterpart));
    }
    Ok(())
}

/// The user of the job `id`, which a new job names. In private mode, a job of another user is refused in the same words
/// as one that does not exist.
fn visible_user_of(manager: &JobManager, id: JobId, job: &NewJob) -> Result<UserId, Error> {
    match manager.user_of_purged_too(id)? {
        user if job.is_confined && user != job.userid => Err(jobs::unknown(id)),
        user => Ok(user),
    }
}

fn check_plan(manager: &JobManager, plan: &Plan, job: &NewJob) -> Result<(), Error> {
    if job.userid != manager.owner && plan.outs.iter().any(|Name(scope, _)| *scope == NameScope::Global) {
        return Err(Error::denied(
            "only the instance owner may use type out or inout with scope global",
        ));
    }
    for &(scope, id) in &plan.fluids {
        let user = visible_user_of(manager, id, job)?;
        if scope == NameScope::User && user != job.userid {
            return Err(Error::invalid(format_args!(
                "job {id} is another user's: add scope=global"
            )));
        }
    }
    for condition in &plan.conditions {
        match *condition {
            Condition::After(trigger, target) => {
                visible_user_of(manager, target, job)?;
                evaluate(manager, trigger, target)?;
            }
            Condition::AfterArray(trigger, array) => _ = arrays::evaluate(&manager.arrays, trigger, array)?,
            Condition::Singleton if !job.summary.named => return Err(Error::invalid("singleton needs a --job-name")),
            _ => {}
        }
    }
    Ok(())
}

/// Whether `target` has reached the step `trigger`. An error says why it never will.
fn evaluate(manager: &JobManager, trigger: AwaitedStep, target: JobId) -> Result<bool, Error> {
    match (manager.jobs.get(target), manager.history.get(target)) {
        (Some(job), _) => evaluate_active(trigger, job),
        (_, Some(end)) => evaluate_stage(trigger, target, end.reach, Some(&end.outcome)),
        _ => evaluate_purged(manager, trigger, target),
    }
}

/// Arrays and `--resume` remember whether a purged job of theirs completed, but not whether it had an exception.
fn evaluate_purged(manager: &JobManager, trigger: AwaitedStep, target: JobId) -> Result<bool, Error> {
    let resumed = manager.resumable.user_of_completed(target);
    let resumed = resumed.and(Some((MemberStatus::Completed, FurthestStage::Started)));
    let end = manager
        .arrays
        .end_of(target)
        .or(resumed)
        .filter(|_| trigger != AwaitedStep::Except);
    let (status, reach) = end.ok_or_else(|| jobs::unknown(target))?;
    let outcome = Outcome {
        status: (status == MemberStatus::Completed).then_some(WaitStatus::SUCCESS),
        exception: None,
    };
    evaluate_stage(trigger, target, reach, Some(&outcome))
}

fn evaluate_active(trigger: AwaitedStep, target: &Job) -> Result<bool, Error> {
    let outcome = (target.state() == State::Inactive).then(|| target.outcome());
    evaluate_stage(trigger, target.id(), FurthestStage::of(target), outcome.as_ref())
}

fn evaluate_stage(
    trigger: AwaitedStep,
    target: JobId,
    reach: FurthestStage,
    outcome: Option<&Outcome>,
) -> Result<bool, Error> {
    trigger
        .evaluate(reach, outcome)
        .map_err(|cause| Error::invalid(format_args!("job {target} {cause}")))
}

/// Starts the wait for each of a job's unmet dependencies, which are read from their descriptions in its eventlog.
pub(super) fn begin_waits(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    let job = &manager.jobs[id];
    let mut outside = manager.dependencies.outside.remove(&id).unwrap_or_default();
    let mut actions = Actions::new();
    for description in job.dependencies().into_iter().cloned() {
        match Condition::parse(&description) {
            Some(Condition::After(trigger, target)) => {
                let is_met = evaluate(manager, trigger, target);
                let dependent = Dependent {
                    id,
                    trigger,
                    description,
                };
                manager
                    .dependencies
                    .settle_or_wait(target, dependent, is_met, &mut actions);
            }
            Some(Condition::AfterArray(trigger, array)) => match arrays::evaluate(&manager.arrays, trigger, array) {
                Ok(false) => manager.dependencies.on_arrays.add(
                    array,
                    Dependent {
                        id,
                        trigger,
                        description,
                    },
                ),
                verdict => actions.push(Action::EndWait {
                    id,
                    description,
                    verdict: verdict.map(drop),
                }),
            },
            Some(Condition::BeginTime(time)) if time > cx.wall_time() => {
                cx.at(cx.to_steady(time), move |manager, cx| {
                    end_wait(manager, id, description, Ok(()), cx)
                });
            }
            Some(Condition::Singleton) => {
                if let Some(key) = name_key(job.userid(), job.summary()) {
                    manager.dependencies.promote_singleton(&key, &mut actions);
                }
            }
            Some(Condition::Writers(name)) => {
                if !manager
                    .dependencies
                    .channels
                    .add_reader(job.userid(), &name, job.arrival())
                {
                    actions.push(Action::EndWait {
                        id,
                        description,
                        verdict: Ok(()),
                    });
                }
            }
            Some(Condition::BeginTime(_)) => actions.push(Action::EndWait {
                id,
                description,
                verdict: Ok(()),
            }),
            None => match outside.remove(&description) {
                Some(dependency) => manager.plugins.add_wait(id, description, dependency),
                None => {
                    let verdict = Err(Error::invalid("its scheme is unknown"));
                    actions.push(Action::EndWait {
                        id,
                        description,
                        verdict,
                    });
                }
            },
        }
    }
    manager.carry_out(actions, cx);
}

/// Ends one wait of a job: the dependency is met, or it never can be.
pub(super) fn end_wait(
    manager: &mut JobManager,
    id: JobId,
    description: Arc<str>,
    verdict: Result<(), Error>,
    cx: &mut Cx,
) {
    if manager.jobs.get(id).is_none_or(|job| job.state() != State::Depend) {
        return;
    }
    let event = match verdict {
        Ok(()) => Event::DependencyRemove(description),
        Err(cause) => {
            let exception = Exception::fatal("dependency", format!("{description} can never be met: {cause}"));
            Event::Exception(Arc::new(Exception {
                userid: Some(manager.owner),
                ..exception
            }))
        }
    };
    manager.post(id, event, cx);
    manager.to_advance.push_back(id);
}
