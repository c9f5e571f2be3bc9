// SPDX-License-Identifier: MPL-2.0
//! Dependencies (RFC 26): holding jobs in DEPEND, and letting them go or failing them.
//!
//! A job waits at whatever it depends on, so an event visits only the jobs that it concerns. A job that is canceled
//! while it waits is not looked for: it is passed over when its turn comes.

mod condition;
mod groups;

use std::sync::Arc;

pub(super) use condition::is_reserved;
use condition::{Condition, Name, Plan, SCHEMES, Scope, Trigger};
use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Event, Exception, State};
use ferroflux_jobspec::Summary;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::NewJob;
use groups::{Channels, Namesakes};
use rustc_hash::FxHashMap;

use super::history::Reach;
use super::restart::Survivor;
use super::{Cx, JobManager, job};

#[derive(Default)]
pub(super) struct Dependencies {
    /// For each active job, those that wait for it to do something.
    dependents: FxHashMap<JobId, Vec<Dependent>>,
    channels: Channels,
    /// For each active job, the names that it has as `out`.
    outs: FxHashMap<JobId, Vec<Name>>,
    namesakes: Namesakes,
}

struct Dependent {
    id: JobId,
    trigger: Trigger,
    description: Arc<str>,
}

fn family(user: UserId, summary: &Summary) -> Option<(UserId, String)> {
    summary.named.then(|| (user, summary.name.clone()))
}

impl JobManager {
    /// Works out what a new job waits for. It is refused if that can never happen.
    pub(super) fn plan_dependencies(&self, job: &NewJob) -> Result<Plan, Error> {
        let mut plan = Plan::default();
        for dependency in &job.dependencies {
            let scheme = dependency.scheme.as_str();
            let known = || self.plugins.schemes().chain(SCHEMES);
            if known().all(|known| known != scheme) {
                let choices = known().collect::<Vec<_>>().join(", ");
                return Err(Error::invalid(format_args!("unknown dependency scheme {scheme:?}: use one of {choices}")));
            }
            plan.add(dependency).map_err(|error| error.context(format_args!("dependency {scheme}")))?;
        }
        plan.conditions.sort_unstable();
        plan.conditions.dedup();
        self.check_plan(&plan, job).map_err(|error| error.context("dependency"))?;
        Ok(plan)
    }

    fn check_plan(&self, plan: &Plan, job: &NewJob) -> Result<(), Error> {
        if job.userid != self.owner && plan.outs.iter().any(|Name(scope, _)| *scope == Scope::Global) {
            return Err(Error::denied("only the instance owner may use type out or inout with scope global"));
        }
        // In private mode, a job of another user is refused in the same words as one that does not exist.
        let user_of = |id| match self.user_of(id)? {
            user if job.is_confined && user != job.userid => Err(job::unknown(id)),
            user => Ok(user),
        };
        for &(scope, id) in &plan.fluids {
            let user = user_of(id)?;
            if scope == Scope::User && user != job.userid {
                return Err(Error::invalid(format_args!("job {id} is another user's: add scope=global")));
            }
        }
        plan.conditions.iter().try_for_each(|condition| match *condition {
            Condition::After(trigger, target) => user_of(target).and_then(|_| self.judge(trigger, target)).map(drop),
            Condition::Singleton if !job.summary.named => Err(Error::invalid("singleton needs a --job-name")),
            _ => Ok(()),
        })
    }

    /// Whether `target` has done what `trigger` says. The error is that it never will.
    fn judge(&self, trigger: Trigger, target: JobId) -> Result<bool, Error> {
        let (reach, outcome) = match (self.jobs.get(&target), self.history.get(target)) {
            (Some(job), _) => (Reach::of(&job.fold), (job.fold.state == State::Inactive).then_some(&job.fold.outcome)),
            (_, Some(finished)) => (finished.reach, Some(&finished.outcome)),
            _ => return Err(job::unknown(target)),
        };
        trigger.judge(reach, outcome).map_err(|cause| Error::invalid(format_args!("job {target} {cause}")))
    }

    /// Has a new job wait as planned.
    pub(super) fn add_dependencies(&mut self, id: JobId, plan: Plan, cx: &mut Cx) {
        self.enroll(id, plan.outs, plan.conditions.contains(&Condition::Singleton));
        let described: Vec<(Arc<str>, _)> = plan.conditions.into_iter().map(|it| (it.to_string().into(), it)).collect();
        for description in described.iter().map(|(description, _)| description).chain(plan.outside.keys()) {
            self.post(id, Event::DependencyAdd(description.clone()), cx);
        }
        self.post(id, Event::Validate, cx);
        plan.outside.into_iter().for_each(|(description, dependency)| self.await_plugin(id, description, dependency));
        described.into_iter().for_each(|(description, condition)| self.await_condition(id, description, condition, cx));
    }

    /// Has the jobs of a restart wait for what they waited for before.
    pub(super) fn restore_dependencies(&mut self, survivors: &[Survivor], cx: &mut Cx) {
        let mut outside = Vec::with_capacity(survivors.len());
        for Survivor { id, declared, unmet, .. } in survivors {
            let mut plan = Plan::default();
            // Each was sound when the job was submitted.
            declared.iter().for_each(|dependency| _ = plan.add(dependency));
            let is_singleton = |description: &Arc<str>| Condition::parse(description) == Some(Condition::Singleton);
            self.enroll(*id, plan.outs, unmet.iter().any(is_singleton));
            outside.push(plan.outside);
        }
        for (Survivor { id, unmet, .. }, mut outside) in survivors.iter().zip(outside) {
            if self.jobs[id].fold.state == State::New {
                self.post(*id, Event::Validate, cx);
            }
            for description in unmet {
                match (Condition::parse(description), outside.remove(description)) {
                    (Some(condition), _) => self.await_condition(*id, description.clone(), condition, cx),
                    (_, Some(dependency)) => self.await_plugin(*id, description.clone(), dependency),
                    _ => self.settle(*id, description.clone(), Err(Error::invalid("its scheme is unknown")), cx),
                }
            }
        }
    }

    /// Makes a job one of those that others may wait for by a name.
    fn enroll(&mut self, id: JobId, outs: Vec<Name>, is_singleton: bool) {
        let job = &self.jobs[&id];
        if let Some(family) = family(job.fold.userid, &job.summary) {
            self.dependencies.namesakes.add(family, job.arrival(id), is_singleton);
        }
        if !outs.is_empty() {
            outs.iter().for_each(|name| self.dependencies.channels.add_writer(job.fold.userid, name, job.arrival(id)));
            self.dependencies.outs.insert(id, outs);
        }
    }

    fn await_condition(&mut self, id: JobId, description: Arc<str>, condition: Condition, cx: &mut Cx) {
        let job = &self.jobs[&id];
        match condition {
            Condition::After(trigger, target) => {
                self.review_dependent(target, Dependent { id, trigger, description }, cx)
            }
            Condition::BeginTime(time) if time > cx.wall_time() => {
                cx.at(cx.to_steady(time), move |manager, cx| manager.settle(id, description, Ok(()), cx));
            }
            Condition::Singleton => self.promote_singleton(family(job.fold.userid, &job.summary), cx),
            Condition::Writers(name)
                if self.dependencies.channels.add_reader(job.fold.userid, &name, job.arrival(id)) => {}
            Condition::BeginTime(_) | Condition::Writers(_) => self.settle(id, description, Ok(()), cx),
        }
    }

    fn review_dependent(&mut self, target: JobId, dependent: Dependent, cx: &mut Cx) {
        match self.judge(dependent.trigger, target) {
            Ok(false) => self.dependencies.dependents.entry(target).or_default().push(dependent),
            verdict => self.settle(dependent.id, dependent.description, verdict.map(drop), cx),
        }
    }

    /// Reviews the jobs that wait for one that has started or ended.
    pub(super) fn review_dependents(&mut self, target: JobId, cx: &mut Cx) {
        for dependent in self.dependencies.dependents.remove(&target).unwrap_or_default() {
            self.review_dependent(target, dependent, cx);
        }
    }

    /// Reviews all the jobs that wait for one that has ended.
    pub(super) fn release_dependents(&mut self, id: JobId, cx: &mut Cx) {
        self.plugins.drop_waits(id, cx);
        self.review_dependents(id, cx);
        let job = &self.jobs[&id];
        let (user, arrival, family) = (job.fold.userid, job.arrival(id), family(job.fold.userid, &job.summary));
        for name in self.dependencies.outs.remove(&id).unwrap_or_default() {
            let readers = self.dependencies.channels.remove_writer(user, &name, arrival);
            let description: Arc<str> = Condition::Writers(name).to_string().into();
            readers.into_iter().for_each(|reader| self.settle(reader, description.clone(), Ok(()), cx));
        }
        if let Some(family) = &family {
            self.dependencies.namesakes.remove(family, arrival);
        }
        self.promote_singleton(family, cx);
    }

    /// Moves a job from the namesakes of its `former` summary to those of its present one.
    pub(super) fn rename(&mut self, id: JobId, former: &Summary, cx: &mut Cx) {
        let job = &self.jobs[&id];
        let (old, new) = (family(job.fold.userid, former), family(job.fold.userid, &job.summary));
        if let Some(joined) = new.clone().filter(|_| old != new) {
            let namesakes = &mut self.dependencies.namesakes;
            let held = old.as_ref().is_some_and(|left| namesakes.remove(left, job.arrival(id)));
            namesakes.add(joined, job.arrival(id), held);
            [old, new].into_iter().for_each(|family| self.promote_singleton(family, cx));
        }
    }

    fn promote_singleton(&mut self, family: Option<(UserId, String)>, cx: &mut Cx) {
        if let Some(id) = family.and_then(|family| self.dependencies.namesakes.promote(&family)) {
            self.settle(id, Condition::Singleton.to_string().into(), Ok(()), cx);
        }
    }

    /// Ends one wait of a job: it is met, or it never can be.
    pub(super) fn settle(&mut self, id: JobId, description: Arc<str>, verdict: Result<(), Error>, cx: &mut Cx) {
        if self.jobs.get(&id).is_some_and(|job| job.fold.state == State::Depend) {
            let event = match verdict {
                Ok(()) => Event::DependencyRemove(description),
                Err(cause) => {
                    let exception = Exception::fatal("dependency", format!("{description} can never be met: {cause}"));
                    Event::Exception(Arc::new(Exception { userid: Some(self.owner), ..exception }))
                }
            };
            self.post(id, event, cx);
            self.agenda.push_back(id);
        }
    }
}
