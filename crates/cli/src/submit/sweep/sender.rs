// SPDX-License-Identifier: MPL-2.0
//! Submits the jobs of a sweep, prints their ids, and hands them to a [`Watcher`].

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use ferroflux_client::proto::job_manager::{ArrayTarget, EarlierJob, MemberStatus, Placement};
use ferroflux_client::{Client, ResumeStep, Resumption, SubmitAnswer, Submitter, WantedJob};
use ferroflux_format::JobId;
use ferroflux_job::{ArrayBounds, Urgency};
use ferroflux_jobspec::Environment;

use crate::output::warning;
use crate::submit::console::{Console, ConsoleSink, Sinks};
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
    /// Where to report each job that is not reported yet, with the earlier job if it is skipped.
    unreported: VecDeque<(Option<EarlierJob>, Sinks)>,
    resumption: Option<Resumption>,
    /// How many of its steps have been taken.
    steps_taken: usize,
    /// The ids that are printed once the resumption has ended. Whoever reads them may resume jobs too, and would wait
    /// for this command while it waits for them to read.
    unprinted: Vec<(JobId, ConsoleSink)>,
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
            unreported: VecDeque::new(),
            resumption: None,
            steps_taken: 0,
            unprinted: Vec::new(),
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

    /// Looks for earlier jobs that do the work of the sweep's, and gives the step for each.
    pub fn resume(&mut self, jobs: &[WantedJob]) -> Result<&[ResumeStep]> {
        let resumption = Resumption::begin(&mut self.flux, jobs)?;
        for text in &resumption.warnings {
            warning!("{}: warning: {text}", self.settings.program);
        }
        Ok(&self.resumption.insert(resumption).steps)
    }

    /// The step for the next job, if the sweep is resumed.
    pub fn next_step(&mut self) -> Option<ResumeStep> {
        let step = self.resumption.as_ref()?.steps.get(self.steps_taken).copied();
        self.steps_taken += 1;
        step
    }

    /// Makes the jobs that follow an array, or adds them to the one that is resumed.
    pub fn open_array(&mut self, bounds: ArrayBounds) -> Result<()> {
        let target = self
            .resumption
            .as_ref()
            .map_or(ArrayTarget::New, |resumption| resumption.target);
        Ok(self.submitter.open_array(&mut self.flux, target, bounds)?)
    }

    /// Reports an earlier job in the place of the next one. Its turn comes with the next answers.
    pub fn skip(&mut self, earlier: EarlierJob, sinks: Sinks) {
        self.unreported.push_back((Some(earlier), sinks));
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
        self.unreported.push_back((None, sinks));
        let answers = self.submitter.take_answers();
        if answers.is_empty() {
            Ok(())
        } else {
            self.report(answers)
        }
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
        let ended = self
            .resumption
            .take()
            .map_or(Ok(()), |resumption| resumption.end(&mut self.flux));
        for (id, sink) in std::mem::take(&mut self.unprinted) {
            self.console.say(&sink, id)?;
        }
        self.console.flush()?;
        flushed?;
        self.watcher.counts.array = array?;
        Ok(ended?)
    }

    /// Submits every job that was added, and reports its id.
    fn flush(&mut self) -> Result<()> {
        self.submitter.flush(&mut self.flux);
        let answers = self.submitter.take_answers();
        self.report(answers)
    }

    /// Waits for the jobs if that was asked, and gives the command's exit code.
    pub fn finish(mut self) -> Result<u8> {
        self.watcher.finish(&mut self.flux, &mut self.console)
    }

    /// Prints the ids and refusals that have come. The failure of a whole batch is an error, but only after the ids of
    /// the other batches have been printed.
    fn report(&mut self, answers: Vec<SubmitAnswer>) -> Result<()> {
        let (mut accepted, mut failure) = (BTreeMap::new(), None);
        let mut answers = answers.into_iter();
        while let Some(&(skipped, _)) = self.unreported.front()
            && let Some(answer) = skipped
                .map(|job| SubmitAnswer::Accepted(job.id))
                .or_else(|| answers.next())
            && let Some((_, sinks)) = self.unreported.pop_front()
        {
            match answer {
                SubmitAnswer::Accepted(id) => {
                    if skipped.is_none() {
                        self.last_accepted = Some(id);
                    }
                    match self.resumption {
                        _ if self.settings.quiet => {}
                        Some(_) => self.unprinted.push((id, sinks.out.clone())),
                        None => self.console.say(&sinks.out, id)?,
                    }
                    // A job that has completed may be purged, and its output has been seen.
                    if self.waits && skipped.is_none_or(|job| job.status != MemberStatus::Completed) {
                        accepted.insert(id, sinks);
                    } else {
                        if self.settings.verbose {
                            self.console.say(&sinks.err, format_args!("jobid: {id}"))?;
                        }
                        self.watcher.counts.succeed(&self.console);
                    }
                }
                SubmitAnswer::Refused(error) => {
                    self.watcher.counts.has_unrecorded = true;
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
