// SPDX-License-Identifier: MPL-2.0
//! Outside programs that validate jobs, give them priorities, or decide dependencies of their own schemes.
//!
//! A plug-in need keep no state: the requests that it had not answered when it ended are sent again after the next
//! hello.

mod priority;
mod supervise;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{Event, State};
use ferroflux_jobspec::Dependency;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{AwaitDependency, Candidate, PluginHello, Validate};
use ferroflux_wire::proto::module::CatchUp;
use ferroflux_wire::{Empty, Errno, Error, Matchtag, Sender, Target};
use rustc_hash::FxHashMap;
pub(super) use supervise::supervise;

use super::jobs::{Job, JobChange, Jobs};
use super::{Cx, JobManager, ManagerSettings, Topics, depend, submit};

/// For each job that a validator refused, the cause.
pub(super) type Refusals = FxHashMap<JobId, Error>;

type AfterValidation = Box<dyn FnOnce(&mut JobManager, Refusals, &mut Cx)>;

/// A dependency of a plug-in's scheme that is not yet met.
struct PluginWait {
    description: Arc<str>,
    dependency: Dependency,
    /// The open request about it, if its plug-in is there.
    tag: Option<Matchtag>,
}

#[derive(Default)]
pub(super) struct Plugins {
    /// The command of each plug-in of the configuration, by name.
    commands: BTreeMap<String, Vec<String>>,
    /// The plug-ins that have said hello, by the name of their service.
    registered: BTreeMap<String, (Sender, PluginHello)>,
    programs: supervise::PluginPrograms,
    waits: BTreeMap<JobId, Vec<PluginWait>>,
    priority_requests: priority::PriorityRequests,
    /// The requests that wait for the configured plug-ins to say hello or to fail, and for removed ones to end.
    catching_up: Vec<Caller<CatchUp>>,
}

impl Plugins {
    pub fn new(settings: &ManagerSettings) -> Plugins {
        Plugins {
            commands: settings.plugins.clone(),
            ..Plugins::default()
        }
    }

    /// Takes a new configuration. [`supervise`] then starts and stops the programs.
    pub fn configure(&mut self, settings: &ManagerSettings) {
        self.commands = settings.plugins.clone();
    }

    pub fn on_transition(&mut self, job: &Job, change: JobChange, cx: &mut Cx) {
        if let JobChange::Posted(Event::Clean, _) | JobChange::RolledBack = change {
            for tag in self
                .waits
                .remove(&job.id())
                .into_iter()
                .flatten()
                .filter_map(|wait| wait.tag)
            {
                cx.forget(tag);
            }
        }
    }

    fn services(&self, wanted: impl Fn(&PluginHello) -> bool) -> impl Iterator<Item = &str> {
        self.registered
            .iter()
            .filter(move |(_, (_, hello))| wanted(hello))
            .map(|(service, _)| service.as_str())
    }

    /// The dependency schemes of all of them.
    pub fn schemes(&self) -> impl Iterator<Item = &str> {
        self.registered
            .values()
            .flat_map(|(_, hello)| &hello.schemes)
            .map(String::as_str)
    }

    pub fn has_validator(&self) -> bool {
        self.services(|hello| hello.validate).next().is_some()
    }

    fn register(&mut self, hello: PluginHello, sender: &Sender, cx: &mut Cx) -> Result<(), Error> {
        let taken = |what: &str, by: &str| Err(Error::new(Errno::EEXIST, format_args!("{what} belongs to {by}")));
        for (other, (their_sender, theirs)) in &self.registered {
            if *other == hello.service && their_sender != sender {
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
        self.programs.on_hello(&hello.service, cx);
        self.registered.insert(hello.service.clone(), (sender.clone(), hello));
        Ok(())
    }

    fn answer_catch_ups(&mut self, cx: &mut Cx) {
        if self.are_ready() != Ok(false) && !self.programs.is_stopping() {
            for caller in self.catching_up.drain(..) {
                cx.reply(&caller, Empty);
            }
        }
    }

    /// Makes a job wait for a dependency that a plug-in decides.
    pub fn add_wait(&mut self, id: JobId, description: Arc<str>, dependency: Dependency) {
        self.waits.entry(id).or_default().push(PluginWait {
            description,
            dependency,
            tag: None,
        });
    }

    /// Asks about those of a job's dependencies that no plug-in is working on, once the job is recorded.
    pub fn send_waits(&mut self, id: JobId, jobs: &Jobs, cx: &mut Cx) {
        let Some(waits) = self.waits.get_mut(&id) else { return };
        let Some(job) = jobs.get(id).filter(|job| job.is_recorded()) else {
            return;
        };
        for wait in waits.iter_mut().filter(|wait| wait.tag.is_none()) {
            let decides = |(_, (_, hello)): &(_, &(_, PluginHello))| hello.schemes.contains(&wait.dependency.scheme);
            let Some((service, (sender, _))) = self.registered.iter().find(decides) else {
                continue;
            };
            let request = AwaitDependency {
                id,
                userid: job.userid(),
                dependency: wait.dependency.clone(),
            };
            let (description, asked) = (wait.description.clone(), sender.clone());
            wait.tag = Some(
                cx.to(Target::Any)
                    .service(service)
                    .call(request, move |manager, answer, cx| {
                        on_dependency_answer(manager, id, description, &asked, answer.map(drop), cx);
                    }),
            );
        }
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, hello: PluginHello, caller, cx| {
        manager.plugins.register(hello, caller.sender(), cx)?;
        // Requests must follow the answer to the hello.
        cx.soon(on_plugins_changed);
        Ok(Empty)
    });
    topics.command(Access::Owner, priority::reprioritize);
    topics.defer(Access::Owner, |manager, CatchUp, caller, cx| {
        manager.plugins.catching_up.push(caller.clone());
        manager.plugins.answer_catch_ups(cx);
        Ok(())
    });
}

pub(super) fn disconnect(manager: &mut JobManager, sender: &Sender, cx: &mut Cx) {
    if manager
        .plugins
        .registered
        .extract_if(.., |_, (theirs, _)| theirs == sender)
        .count()
        > 0
    {
        on_plugins_changed(manager, cx);
    }
}

/// Retries all work that was waiting for a plug-in to start or to end.
fn on_plugins_changed(manager: &mut JobManager, cx: &mut Cx) {
    for id in manager.plugins.waits.keys().copied().collect::<Vec<_>>() {
        manager.plugins.send_waits(id, &manager.jobs, cx);
    }
    manager
        .to_advance
        .extend(manager.jobs.select(|job| job.state() == State::Priority));
    submit::admit_waiting(manager, cx);
    manager.plugins.answer_catch_ups(cx);
}

/// Sends jobs to each validator in turn, and passes the refusals to `then`.
pub(super) fn validate(
    manager: &mut JobManager,
    jobs: Vec<Candidate>,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Refusals, &mut Cx) + 'static,
) {
    let validators = manager
        .plugins
        .services(|hello| hello.validate)
        .map(str::to_owned)
        .collect();
    ask_validators(manager, validators, jobs, Refusals::default(), cx, Box::new(then));
}

fn ask_validators(
    manager: &mut JobManager,
    mut validators: VecDeque<String>,
    mut jobs: Vec<Candidate>,
    mut refusals: Refusals,
    cx: &mut Cx,
    then: AfterValidation,
) {
    jobs.retain(|job| !refusals.contains_key(&job.id));
    let Some(service) = validators.pop_front().filter(|_| !jobs.is_empty()) else {
        return then(manager, refusals, cx);
    };
    cx.to(Target::Any)
        .service(&service)
        .call(Validate { jobs: jobs.clone() }, move |manager, answer, cx| {
            match answer.map_err(|error| error.context(format_args!("the site's plug-in {service}"))) {
                Ok(answer) => refusals.extend(answer.refused.into_iter().map(|(id, why)| (id, Error::invalid(why)))),
                Err(error) => refusals.extend(jobs.iter().map(|job| (job.id, Error::invalid(&error)))),
            }
            ask_validators(manager, validators, jobs, refusals, cx, then);
        });
}

fn on_dependency_answer(
    manager: &mut JobManager,
    id: JobId,
    description: Arc<str>,
    asked: &Sender,
    answer: Result<(), Error>,
    cx: &mut Cx,
) {
    let plugins = &mut manager.plugins;
    let Some(waits) = plugins.waits.get_mut(&id) else {
        return;
    };
    let Some(position) = waits.iter().position(|wait| wait.description == description) else {
        return;
    };
    if answer.as_ref().is_err_and(is_plugin_gone) {
        waits[position].tag = None;
        // Its successor may have said hello already.
        if plugins.registered.values().all(|(sender, _)| sender != asked) {
            plugins.send_waits(id, &manager.jobs, cx);
        }
    } else {
        waits.remove(position);
        depend::end_wait(manager, id, description, answer, cx);
    }
}

/// Whether an error comes from the broker because a plug-in has gone, and not from the plug-in.
fn is_plugin_gone(error: &Error) -> bool {
    [Errno::ENOSYS, Errno::EHOSTUNREACH, Errno::ECONNRESET].contains(&error.errno)
}
