// SPDX-License-Identifier: MPL-2.0
//! Outside programs that validate jobs, give them priorities, or decide dependencies of their own schemes.
//!
//! A plug-in need keep no state: whatever it had not answered when it went is asked again after the next hello.

mod priority;
mod supervise;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::State;
use ferroflux_jobspec::Dependency;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{AwaitDependency, Candidate, PluginHello, Validate};
use ferroflux_wire::proto::module::CatchUp;
use ferroflux_wire::{Empty, Errno, Error, Matchtag, Sender, Target};
use rustc_hash::FxHashMap;

use super::{Cx, JobManager, Topics, depend};

/// For each job that a validator refused, the cause.
pub(super) type Refusals = FxHashMap<JobId, Error>;

/// A dependency of a plug-in's scheme that is not yet met.
struct Wait {
    description: Arc<str>,
    dependency: Dependency,
    /// The open request about it, if its plug-in is there.
    tag: Option<Matchtag>,
}

#[derive(Default)]
pub(super) struct Plugins {
    /// By the name of their service.
    registered: BTreeMap<String, (Sender, PluginHello)>,
    programs: supervise::Programs,
    waits: BTreeMap<JobId, Vec<Wait>>,
    questions: priority::Questions,
    /// Those who wait for the configured plug-ins to say hello or to fail, and for removed ones to end.
    catching_up: Vec<Caller<CatchUp>>,
}

impl Plugins {
    fn services(&self, wanted: impl Fn(&PluginHello) -> bool) -> impl Iterator<Item = &str> {
        self.registered.iter().filter(move |(_, (_, hello))| wanted(hello)).map(|(service, _)| service.as_str())
    }

    /// The dependency schemes of all of them.
    pub fn schemes(&self) -> impl Iterator<Item = &str> {
        self.registered.values().flat_map(|(_, hello)| &hello.schemes).map(String::as_str)
    }

    pub fn has_validator(&self) -> bool {
        self.services(|hello| hello.validate).next().is_some()
    }

    /// Stops waiting for the dependencies of a job that has ended.
    pub fn drop_waits(&mut self, id: JobId, cx: &mut Cx) {
        self.waits.remove(&id).into_iter().flatten().filter_map(|wait| wait.tag).for_each(|tag| cx.forget(tag));
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Owner, JobManager::plugin_hello);
    topics.command(Access::Owner, JobManager::reprioritize);
    topics.defer(Access::Owner, |manager, CatchUp, caller, cx| {
        manager.plugins.catching_up.push(caller.clone());
        manager.answer_catch_ups(cx);
        Ok(())
    });
}

impl JobManager {
    fn plugin_hello(&mut self, hello: PluginHello, caller: &Caller<PluginHello>, cx: &mut Cx) -> Result<Empty, Error> {
        let taken = |what: &str, by: &str| Err(Error::new(Errno::EEXIST, format_args!("{what} belongs to {by}")));
        for (other, (sender, theirs)) in &self.plugins.registered {
            if *other == hello.service && sender != caller.sender() {
                return taken(&format!("the name {other}"), "another plug-in");
            } else if *other == hello.service {
                continue;
            } else if hello.priority && theirs.priority {
                return taken("priority", other);
            } else if let Some(scheme) = hello.schemes.iter().find(|scheme| theirs.schemes.contains(scheme)) {
                return taken(&format!("the scheme {scheme}"), other);
            }
        }
        if let Some(scheme) = hello.schemes.iter().find(|scheme| depend::is_reserved(scheme)) {
            return taken(&format!("the scheme {scheme}"), "the job manager");
        }
        self.plugins.programs.greeted(&hello.service, cx);
        self.plugins.registered.insert(hello.service.clone(), (caller.sender().clone(), hello));
        // Requests follow the answer to the hello.
        cx.at(cx.now(), Self::plugins_changed);
        Ok(Empty)
    }

    pub(super) fn forget_plugins_of(&mut self, sender: &Sender, cx: &mut Cx) {
        if self.plugins.registered.extract_if(.., |_, (theirs, _)| theirs == sender).count() > 0 {
            self.plugins_changed(cx);
        }
    }

    /// Takes up all that waited for a plug-in to come or to go.
    fn plugins_changed(&mut self, cx: &mut Cx) {
        self.plugins.waits.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.send_waits(id, cx));
        self.agenda.extend(self.select(|job| job.fold.state == State::Priority));
        self.take_submissions(cx);
        self.answer_catch_ups(cx);
    }

    fn answer_catch_ups(&mut self, cx: &mut Cx) {
        if !matches!(self.plugins_ready(), Ok(false)) && !self.plugins.programs.is_stopping() {
            for caller in self.plugins.catching_up.drain(..) {
                cx.reply(&caller, Empty);
            }
        }
    }

    /// Puts jobs before each validator in turn, and goes on with `then`.
    pub(super) fn validate(
        &mut self,
        jobs: Vec<Candidate>,
        cx: &mut Cx,
        then: impl FnOnce(&mut Self, Refusals, &mut Cx) + 'static,
    ) {
        let validators = self.plugins.services(|hello| hello.validate).map(str::to_owned).collect();
        self.ask_validators(validators, jobs, Refusals::default(), cx, Box::new(then));
    }

    fn ask_validators(
        &mut self,
        mut validators: VecDeque<String>,
        mut jobs: Vec<Candidate>,
        mut refusals: Refusals,
        cx: &mut Cx,
        then: Verdict,
    ) {
        jobs.retain(|job| !refusals.contains_key(&job.id));
        let Some(service) = validators.pop_front().filter(|_| !jobs.is_empty()) else {
            return then(self, refusals, cx);
        };
        cx.to(Target::Any).service(&service).call(Validate { jobs: jobs.clone() }, move |manager, answer, cx| {
            match answer.map_err(|error| error.context(format_args!("the site's plug-in {service}"))) {
                Ok(answer) => refusals.extend(answer.refused.into_iter().map(|(id, why)| (id, Error::invalid(why)))),
                Err(error) => refusals.extend(jobs.iter().map(|job| (job.id, Error::invalid(&error)))),
            }
            manager.ask_validators(validators, jobs, refusals, cx, then);
        });
    }

    /// Has a job wait for a dependency that a plug-in decides.
    pub(super) fn await_plugin(&mut self, id: JobId, description: Arc<str>, dependency: Dependency) {
        self.plugins.waits.entry(id).or_default().push(Wait { description, dependency, tag: None });
    }

    /// Asks about those of a job's dependencies that no plug-in is working on, once the job is recorded.
    pub(super) fn send_waits(&mut self, id: JobId, cx: &mut Cx) {
        let Plugins { waits, registered, .. } = &mut self.plugins;
        let Some(waits) = waits.get_mut(&id) else { return };
        let Some(userid) = self.jobs.get(&id).filter(|job| job.recorded).map(|job| job.fold.userid) else { return };
        for wait in waits.iter_mut().filter(|wait| wait.tag.is_none()) {
            let decides = |(_, (_, hello)): &(_, &(_, PluginHello))| hello.schemes.contains(&wait.dependency.scheme);
            let Some((service, (sender, _))) = registered.iter().find(decides) else { continue };
            let request = AwaitDependency { id, userid, dependency: wait.dependency.clone() };
            let (description, asked) = (wait.description.clone(), sender.clone());
            wait.tag = Some(cx.to(Target::Any).service(service).call(request, move |manager, answer, cx| {
                manager.end_wait(id, description, &asked, answer.map(drop), cx);
            }));
        }
    }

    fn end_wait(&mut self, id: JobId, description: Arc<str>, asked: &Sender, answer: Result<(), Error>, cx: &mut Cx) {
        let Some(waits) = self.plugins.waits.get_mut(&id) else { return };
        let Some(position) = waits.iter().position(|wait| wait.description == description) else { return };
        if answer.as_ref().is_err_and(is_departure) {
            waits[position].tag = None;
            // Its successor may have said hello already.
            if self.plugins.registered.values().all(|(sender, _)| sender != asked) {
                self.send_waits(id, cx);
            }
        } else {
            waits.remove(position);
            self.settle(id, description, answer, cx);
        }
    }
}

type Verdict = Box<dyn FnOnce(&mut JobManager, Refusals, &mut Cx)>;

/// Whether an error is the broker's word that a plug-in has gone, rather than the plug-in's own.
fn is_departure(error: &Error) -> bool {
    [Errno::ENOSYS, Errno::EHOSTUNREACH, Errno::ECONNRESET].contains(&error.errno)
}
