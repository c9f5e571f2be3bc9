// SPDX-License-Identifier: MPL-2.0
//! Submits the jobs of a sweep, prints their ids, and hands them to a [`Watcher`].

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use ferroflux_client::proto::job_manager::{ArrayTarget, Placement};
use ferroflux_client::{Client, SubmitAnswer, Submitter};
use ferroflux_format::JobId;
use ferroflux_job::{ArrayBounds, Urgency};
use ferroflux_jobspec::Environment;

use crate::submit::console::{Console, Sinks};
use crate::submit::describe::PreparedJob;
use crate::submit::watcher::{Goal, Watcher};

/// The variable that tells a copy its number, if it has one.
pub fn copy_variable(copy: Option<u32>) -> Environment {
    copy.into_iter()
        .map(|copy| ("FLUX_JOB_CC".into(), copy.to_string().as_str().into()))
        .collect()
}

/// How the jobs are sent and reported.
pub struct SweepSettings {
    /// The name that begins a message.
    pub program: &'static str,
    /// Do not print ids.
    pub quiet: bool,
    /// Give each id on standard error too, if the jobs are not waited for.
    pub verbose: bool,
    /// Tell each copy its number.
    pub numbered: bool,
}

/// The next job of a sweep.
#[expect(clippy::large_enum_variant, reason = "it is only passed as an argument")]
pub enum NextJob<'a> {
    Built(PreparedJob),
    /// Another copy of the last job.
    Same,
    /// A job with the environment and the options of the last, and this jobspec.
    Json(&'a str),
}

/// The jobs of a sweep on their way to the instance.
pub struct SweepSender {
    flux: Client,
    console: Console,
    settings: SweepSettings,
    submitter: Submitter,
    /// Where to report each job that has no answer yet.
    sinks: VecDeque<Sinks>,
    waits: bool,
    last_accepted: Option<JobId>,
    watcher: Watcher,
}

impl SweepSender {
    /// With no `goal`, a job is done once it has an id.
    pub fn new(flux: Client, console: Console, settings: SweepSettings, goal: Option<Goal>) -> SweepSender {
        SweepSender {
            flux,
            console,
            settings,
            submitter: Submitter::default(),
            sinks: VecDeque::new(),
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
        if self.watcher.goal.event != event {
            self.flush()?;
            self.watcher.goal.event = event;
        }
        Ok(())
    }

    /// Makes the jobs that follow an array.
    pub fn open_array(&mut self, bounds: ArrayBounds) -> Result<()> {
        Ok(self.submitter.open_array(&mut self.flux, ArrayTarget::New, bounds)?)
    }

    /// Adds a job. One that is in no array has no placement.
    pub fn push(&mut self, job: NextJob, placement: Option<Placement>, sinks: Sinks) -> Result<()> {
        let copy = placement.and_then(|placement| placement.cc);
        let variables = copy_variable(copy.filter(|_| self.settings.numbered));
        if let Some(placement) = placement {
            self.submitter.place_next(placement);
        }
        match job {
            NextJob::Built(PreparedJob {
                mut jobspec,
                environment,
                options,
            }) => {
                jobspec.attributes.system.environment = Some(variables);
                self.submitter.add(&mut self.flux, jobspec, &environment, options);
            }
            NextJob::Same => self.submitter.repeat(&mut self.flux, variables),
            NextJob::Json(json) => self.submitter.repeat_with(&mut self.flux, json.as_bytes(), variables),
        }
        self.sinks.push_back(sinks);
        self.report_answers()
    }

    /// Submits a job by itself, and tells whether the instance has accepted it. Only then is `prepare` called, and the
    /// job is held until that has returned.
    pub fn submit_held(
        &mut self,
        mut job: PreparedJob,
        placement: Option<Placement>,
        sinks: Sinks,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        self.flush()?;
        self.last_accepted = None;
        let urgency = std::mem::replace(&mut job.options.urgency, Urgency::HOLD);
        self.push(NextJob::Built(job), placement, sinks)?;
        self.flush()?;
        let Some(id) = self.last_accepted else { return Ok(false) };
        if let Err(error) = prepare().and_then(|()| Ok(self.flux.set_urgency(id, urgency)?)) {
            // The first error is the one to report.
            let _ = self.flux.cancel_job(id, "its submission failed");
            return Err(error);
        }
        Ok(true)
    }

    /// Submits the jobs that are left, and closes the array. Jobs that depend on the success of an array that is not
    /// complete never run.
    pub fn close(&mut self, is_complete: bool) -> Result<()> {
        let flushed = self.flush();
        let array = if is_complete && flushed.is_ok() {
            self.submitter.close_array(&mut self.flux)
        } else {
            self.submitter.abandon_array(&mut self.flux)
        };
        flushed?;
        self.watcher.counts.array = array?;
        Ok(())
    }

    /// Submits every job that was added, and reports its id.
    fn flush(&mut self) -> Result<()> {
        self.submitter.flush(&mut self.flux);
        self.report_answers()
    }

    /// Waits for the jobs if that was asked, and gives the command's exit code.
    pub fn finish(mut self) -> Result<u8> {
        self.watcher.finish(&mut self.flux, &mut self.console)
    }

    /// Prints the ids and refusals that have come. The failure of a whole batch is an error, but only after the ids of
    /// the other batches have been printed.
    fn report_answers(&mut self) -> Result<()> {
        let answers = self.submitter.take_answers();
        if answers.is_empty() {
            return Ok(());
        }
        let (mut accepted, mut failure) = (BTreeMap::new(), None);
        let answered_sinks = self.sinks.drain(..answers.len());
        for (answer, sinks) in answers.into_iter().zip(answered_sinks) {
            match answer {
                SubmitAnswer::Accepted(id) => {
                    self.last_accepted = Some(id);
                    if !self.settings.quiet {
                        self.console.say(&sinks.out, id)?;
                    }
                    if self.waits {
                        accepted.insert(id, sinks);
                    } else {
                        if self.settings.verbose {
                            self.console.say(&sinks.err, format_args!("jobid: {id}"))?;
                        }
                        self.watcher.counts.succeed(&self.console);
                    }
                }
                SubmitAnswer::Refused(error) => {
                    let why = format_args!("{}: {error}", self.settings.program);
                    self.watcher.counts.fail_with(1, why, &sinks.err, &mut self.console)?;
                }
                SubmitAnswer::Failed(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure {
            return Err(error.into());
        }
        self.watcher.add(&mut self.flux, accepted)?;
        self.watcher.show_arrived(&mut self.flux, &mut self.console)?;
        self.console.flush()
    }
}
