// SPDX-License-Identifier: MPL-2.0
//! Sends the jobs of a sweep in batches, prints their ids, and hands them to a [`Watcher`].
//!
//! One batch is filled while the instance works on those before it. Only a few are under way at once, which bounds the
//! memory of both sides.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use ferroflux_client::{Batch, Client, SentBatch};
use ferroflux_format::JobId;
use ferroflux_job::Urgency;
use ferroflux_jobspec::Environment;

use crate::submit::console::{Console, Sinks};
use crate::submit::describe::Job;
use crate::submit::watcher::{Goal, Watcher};

const BATCHES_UNDER_WAY: usize = 2;
const COPY_VARIABLE: &str = "FLUX_JOB_CC";

/// The variable that tells a copy its number, if it has one.
pub fn copy_variable(copy: Option<u32>) -> Environment {
    copy.into_iter().map(|copy| (COPY_VARIABLE.into(), copy.to_string().as_str().into())).collect()
}

/// How the jobs are sent and reported.
pub struct Settings {
    /// The name that begins a message.
    pub program: &'static str,
    /// Do not print ids.
    pub quiet: bool,
    /// Tell each copy its number.
    pub numbered: bool,
}

/// The environments of the jobs so far.
#[derive(Default)]
struct Environments {
    /// That of the last job.
    last: Option<Rc<Environment>>,
    /// What they all have.
    common: Environment,
    /// What else the last job has.
    extra: Environment,
}

impl Environments {
    /// Takes the next job's environment, and tells whether that changed what is common.
    fn advance(&mut self, next: Rc<Environment>, numbered: bool) -> bool {
        if self.last.as_ref().is_some_and(|last| Rc::ptr_eq(last, &next)) {
            return false;
        }
        self.extra = Environment::clone(&next);
        if numbered {
            self.extra.remove(COPY_VARIABLE);
        }
        if self.last.replace(next).is_none() {
            self.common = std::mem::take(&mut self.extra);
            return true;
        }
        let before = self.common.len();
        self.common.retain(|name, value| self.extra.get(name) == Some(value));
        self.extra.retain(|name, _| !self.common.contains_key(name));
        self.common.len() < before
    }
}

/// The jobs of a sweep on their way to the instance.
pub struct Sender {
    flux: Client,
    console: Console,
    settings: Settings,
    environments: Environments,
    batch: Batch,
    /// Where to report each job of the batch.
    sinks: Vec<Sinks>,
    under_way: VecDeque<(SentBatch, Vec<Sinks>)>,
    /// How often the instance had gone away when no batch was left from before that.
    outages: u32,
    waits: bool,
    last_accepted: Option<JobId>,
    watcher: Watcher,
}

impl Sender {
    /// With no `goal`, a job is done once it has an id.
    pub fn new(flux: Client, console: Console, settings: Settings, goal: Option<Goal>) -> Sender {
        let environments = Environments::default();
        Sender {
            flux,
            console,
            settings,
            batch: Batch::new(&environments.common),
            environments,
            sinks: Vec::new(),
            under_way: VecDeque::new(),
            outages: 0,
            waits: goal.is_some(),
            last_accepted: None,
            watcher: Watcher::new(goal.unwrap_or_default()),
        }
    }

    pub fn console(&mut self) -> &mut Console {
        &mut self.console
    }

    /// Names the event that the jobs from now on are waited for.
    pub fn wait_for(&mut self, event: Option<String>) -> Result<()> {
        if *self.watcher.event_mut() != event {
            self.drain()?;
            *self.watcher.event_mut() = event;
        }
        Ok(())
    }

    /// Adds a job, or with `None` another copy of the last.
    pub fn push(&mut self, job: Option<Job>, copy: Option<u32>, sinks: Sinks) -> Result<()> {
        if job
            .as_ref()
            .is_some_and(|job| self.environments.advance(Rc::clone(&job.environment), self.settings.numbered))
        {
            self.send()?;
            self.batch = Batch::new(&self.environments.common);
        }
        let mut variables = copy_variable(copy.filter(|_| self.settings.numbered));
        variables.append(&mut self.environments.extra.clone());
        match job {
            Some(Job { mut jobspec, options, .. }) => {
                jobspec.attributes.system.environment = Some(variables);
                self.batch.add(jobspec, options);
            }
            None => self.batch.repeat(&variables),
        }
        self.sinks.push(sinks);
        if self.batch.is_full() { self.send() } else { Ok(()) }
    }

    /// Submits a job by itself, and tells whether the instance has accepted it. Only then is `prepare` called, and the
    /// job is held until that has returned.
    pub fn submit_prepared(
        &mut self,
        mut job: Job,
        copy: Option<u32>,
        sinks: Sinks,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        self.drain()?;
        self.last_accepted = None;
        let urgency = std::mem::replace(&mut job.options.urgency, Urgency::HOLD);
        self.push(Some(job), copy, sinks)?;
        self.drain()?;
        let Some(id) = self.last_accepted else { return Ok(false) };
        if let Err(error) = prepare().and_then(|()| Ok(self.flux.set_urgency(id, urgency)?)) {
            // The first error is the one to report.
            let _ = self.flux.cancel_job(id, "its submission failed");
            return Err(error);
        }
        Ok(true)
    }

    /// Submits every job that was added, and reports its id.
    pub fn drain(&mut self) -> Result<()> {
        self.send()?;
        self.collect(0)
    }

    /// Waits for the jobs if that was asked, and gives the command's exit code.
    pub fn finish(mut self) -> Result<u8> {
        self.watcher.finish(&mut self.flux, &mut self.console)
    }

    fn send(&mut self) -> Result<()> {
        if !self.batch.is_empty() {
            self.under_way.push_back((self.flux.send_batch(&mut self.batch)?, std::mem::take(&mut self.sinks)));
        }
        self.collect(BATCHES_UNDER_WAY - 1)?;
        // The batches that a restart has cut off must be sent again before a later one is.
        if self.flux.outages().is_some_and(|outages| outages > self.outages) {
            self.collect(0)?;
            self.outages = self.flux.outages().unwrap_or(0);
        }
        Ok(())
    }

    /// Reports the oldest batches until only `left` are under way.
    fn collect(&mut self, left: usize) -> Result<()> {
        while self.under_way.len() > left
            && let Some((batch, sinks)) = self.under_way.pop_front()
        {
            let mut accepted = BTreeMap::new();
            for (result, sinks) in self.flux.wait_batch(batch)?.into_iter().zip(sinks) {
                let id = match result {
                    Ok(id) => id,
                    Err(error) => {
                        let why = format_args!("{}: {error}", self.settings.program);
                        self.watcher.tally.fail(1, why, &sinks.err, &mut self.console)?;
                        continue;
                    }
                };
                self.last_accepted = Some(id);
                if !self.settings.quiet {
                    self.console.say(&sinks.out, id)?;
                }
                if self.waits {
                    accepted.insert(id, sinks);
                } else {
                    self.watcher.tally.succeed(&self.console);
                }
            }
            self.watcher.add(&mut self.flux, accepted)?;
            self.watch_meanwhile()?;
            self.console.flush()?;
        }
        Ok(())
    }

    /// Shows what has come of earlier jobs, without waiting for more.
    fn watch_meanwhile(&mut self) -> Result<()> {
        let is_news = |message: &_| !self.under_way.iter().any(|(batch, _)| batch.matches(message));
        while self.flux.has_buffered()
            && let Some(message) = self.flux.recv_within(Some(Duration::ZERO), is_news)?
        {
            self.watcher.accept(&mut self.flux, message, &mut self.console)?;
        }
        Ok(())
    }
}
