// SPDX-License-Identifier: MPL-2.0
//! Submitting any number of jobs at full speed.
//!
//! One batch is filled while the instance works on the one before it. No more than that are under way at once, which
//! bounds the memory of both sides.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::ArrayBounds;
use ferroflux_jobspec::{Environment, Jobspec, redact};
use ferroflux_wire::proto::job_manager::{
    ArraySubmission, ArrayTarget, CloseArray, OpenArray, Placement, SubmissionKey,
};
use ferroflux_wire::{Errno, Error};

use crate::{Batch, Client, SentBatch, Signer, SubmitOptions};

const BATCHES_UNDER_WAY: usize = 2;

/// Packs jobs into batches, signs them if the user is a guest, and sends them in order. After
/// [`Client::outlast_restarts`], each job is submitted exactly once even if the instance restarts meanwhile.
///
/// Adding a job may wait for the instance. Every job gets one [`SubmitAnswer`], so adding one never fails.
///
/// ```
/// use ferroflux_client::jobspec::JobRequest;
/// use ferroflux_client::{Client, JobInterest, JobSet, JobUpdate, SubmitAnswer, Submitter};
///
/// let (mut flux, mut submitter, environment) = (Client::connect()?, Submitter::default(), Default::default());
/// for code in ["0", "3"] {
///     let jobspec = JobRequest::new(["/bin/sh", "-c", "exit $0", code]).build()?;
///     submitter.add(&mut flux, jobspec, &environment, Default::default());
/// }
/// submitter.flush(&mut flux);
/// let ids = submitter.take_answers().into_iter().map(SubmitAnswer::into_result).collect::<Result<Vec<_>, _>>()?;
///
/// let (mut jobs, mut codes) = (JobSet::default(), [None; 2]);
/// jobs.add(&mut flux, &JobInterest::Outcome, ids.into_iter().zip(0..))?;
/// while !jobs.is_empty() {
///     jobs.wait(&mut flux, None, |_, index: &mut usize, update| {
///         match update {
///             JobUpdate::Done(outcome) => codes[*index] = Some(outcome.exit_code()),
///             JobUpdate::Failed(error) => return Err(error),
///             _ => {}
///         }
///         Ok(())
///     })?;
/// }
/// assert_eq!(codes, [Some(0), Some(3)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Submitter {
    batch: Batch,
    /// The environments of the batch's jobs. `None` if it is a batch of signed jobs, which share nothing.
    environments: Option<Environments>,
    /// The environment of the last job that was given as JSON, as text and parsed.
    json_environment: Option<(String, Arc<Environment>)>,
    signer: Option<Signer>,
    /// Each batch that awaits its answer, or the reason why it could not be sent, with its number of jobs.
    under_way: VecDeque<(Result<SentBatch, Error>, usize)>,
    /// The value of [`Client::outages`] when every batch had last been answered.
    outages: u32,
    answers: Vec<SubmitAnswer>,
    /// The array that is open.
    array: Option<ArraySubmission>,
    /// Whether a job has got no id since that array was opened.
    has_lost_jobs: bool,
    /// The placement of the next job that is added.
    next_placement: Option<Placement>,
}

/// The result of submitting one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubmitAnswer {
    /// The job is recorded.
    Accepted(JobId),
    /// The instance refused this job.
    Refused(Error),
    /// Its whole batch failed, as later ones probably will: it could not be signed, say, or the connection was lost.
    Failed(Error),
}

impl SubmitAnswer {
    /// The job's id, or the reason why it has none.
    pub fn into_result(self) -> Result<JobId, Error> {
        match self {
            SubmitAnswer::Accepted(id) => Ok(id),
            SubmitAnswer::Refused(error) | SubmitAnswer::Failed(error) => Err(error),
        }
    }
}

/// Splits the environment of each job into a part that a batch sends once and a part of the job's own.
#[derive(Debug)]
struct Environments {
    /// The environment of the last job.
    last: Arc<Environment>,
    /// The variables that every job so far has had. This only shrinks, so that jobs whose environments differ in a few
    /// variables soon fit in one batch.
    common: Environment,
    /// The other variables of the last job.
    extra: Environment,
}

impl Environments {
    /// Takes the next job's environment, and the variables that override it. Returns true if `common` has shrunk.
    fn advance(&mut self, next: &Arc<Environment>, own: &Environment) -> bool {
        if Arc::ptr_eq(&self.last, next) && !own.keys().any(|name| self.common.contains_key(name)) {
            return false;
        }
        let before = self.common.len();
        self.common
            .retain(|name, value| next.get(name) == Some(value) && !own.contains_key(name));
        self.extra = Environment::clone(next);
        self.extra.retain(|name, _| !self.common.contains_key(name));
        self.last = Arc::clone(next);
        self.common.len() < before
    }
}

impl Default for Submitter {
    fn default() -> Submitter {
        Submitter {
            batch: Batch::of_signed_jobs(),
            environments: None,
            json_environment: None,
            signer: None,
            under_way: VecDeque::new(),
            outages: 0,
            answers: Vec::new(),
            array: None,
            has_lost_jobs: false,
            next_placement: None,
        }
    }
}

impl Submitter {
    /// Makes the jobs that are added from now on part of an array, until [`Submitter::close_array`]. An array that is
    /// open already is closed first.
    ///
    /// flux-core has no arrays. There the jobs are submitted as separate ones, and bounds are an error.
    pub fn open_array(&mut self, flux: &mut Client, target: ArrayTarget, bounds: ArrayBounds) -> Result<(), Error> {
        self.close_array(flux)?;
        let key = SubmissionKey(RandomState::new().hash_one(std::process::id()));
        let submission = ArraySubmission { key, target, bounds };
        match flux.call(&OpenArray(submission)) {
            Ok(_) => self.array = Some(submission),
            Err(error) if error.errno == Errno::ENOSYS && bounds != ArrayBounds::default() => {
                let cause = "this instance has no arrays, so it cannot bound their running jobs or their failures";
                return Err(Error::new(Errno::ENOSYS, cause));
            }
            Err(error) if error.errno == Errno::ENOSYS && target == ArrayTarget::New => {}
            Err(error) => return Err(error),
        }
        self.has_lost_jobs = false;
        Ok(())
    }

    /// Gives the next job that is added its index, its copy number, or a job to replace. A job can replace another
    /// whether or not an array is open.
    pub fn place_next(&mut self, placement: Placement) {
        self.next_placement = Some(placement);
    }

    /// Does what [`Submitter::flush`] does, and tells the instance that the open array has all its jobs. Returns the
    /// array, if there is one.
    ///
    /// The array is *incomplete* if one of its jobs was refused, or if the connection ends before this call. A job that
    /// needs the success of an incomplete array never runs.
    pub fn close_array(&mut self, flux: &mut Client) -> Result<Option<ArrayId>, Error> {
        self.flush(flux);
        let Some(submission) = self.array.take() else {
            return Ok(None);
        };
        let is_complete = !self.has_lost_jobs;
        Ok(flux
            .call(&CloseArray {
                submission,
                is_complete,
            })?
            .id)
    }

    /// Like [`Submitter::close_array`], for a submitter that could not add every job. The array is left incomplete.
    pub fn abandon_array(&mut self, flux: &mut Client) -> Result<Option<ArrayId>, Error> {
        self.has_lost_jobs = true;
        self.close_array(flux)
    }

    /// Adds a job with this environment. The variables in its jobspec are set on top of that. Jobs that are given the
    /// same `Arc` cost the least.
    pub fn add(
        &mut self,
        flux: &mut Client,
        mut jobspec: Jobspec,
        environment: &Arc<Environment>,
        options: SubmitOptions,
    ) {
        let own = jobspec.attributes.system.environment.take().unwrap_or_default();
        self.share_environment(flux, environment, &own);
        jobspec.attributes.system.environment = Some(self.with_extra_variables(own));
        self.batch.add(jobspec, options);
        self.finish_adding(flux);
    }

    /// Adds the last job again, with `variables` in place of those in its jobspec. This costs far less than adding it.
    ///
    /// # Panics
    /// If the last job was not given to [`Submitter::add`].
    pub fn repeat(&mut self, flux: &mut Client, variables: Environment) {
        assert!(self.environments.is_some(), "a job is added before it is repeated");
        self.batch.repeat(&self.with_extra_variables(variables));
        self.finish_adding(flux);
    }

    /// Like [`Submitter::repeat`], with another jobspec. That is JSON as [`Jobspec::to_json`] writes it, with a
    /// duration and no environment. The environment and the options are those of the last job.
    ///
    /// # Panics
    /// If the last job was not given to [`Submitter::add`], or the JSON does not begin with a system attribute.
    pub fn repeat_with(&mut self, flux: &mut Client, jobspec: &[u8], variables: Environment) {
        let options = self.batch.last_options().filter(|_| self.environments.is_some());
        let options = options.expect("a job is added before it is repeated");
        let body = redact::body(jobspec).expect("a jobspec with a duration has a body");
        self.batch
            .add_body(&body, &self.with_extra_variables(variables), options);
        self.finish_adding(flux);
    }

    /// Adds a jobspec that is already JSON. It is not checked here: the instance refuses one that is wrong.
    pub fn add_json(&mut self, flux: &mut Client, jobspec: &[u8], options: SubmitOptions) {
        if let Some((body, environment)) = self.split_json(jobspec) {
            self.share_environment(flux, &environment, &Environment::default());
            self.batch
                .add_body(&body, &self.with_extra_variables(Environment::default()), options);
            return self.finish_adding(flux);
        }
        match self.sign(flux, jobspec) {
            Ok(envelope) => self.add_signed(flux, envelope, options),
            Err(error) => {
                self.next_placement = None;
                self.send(flux);
                self.under_way.push_back((Err(error), 1));
            }
        }
    }

    /// Adds a job by its J.
    pub fn add_signed(&mut self, flux: &mut Client, envelope: String, options: SubmitOptions) {
        if self.environments.take().is_some() {
            self.send(flux);
            self.batch = Batch::of_signed_jobs();
        }
        self.batch.add_signed(envelope, options);
        self.finish_adding(flux);
    }

    /// Sends the jobs that are left, and waits until each has its answer.
    pub fn flush(&mut self, flux: &mut Client) {
        self.send(flux);
        self.collect(flux, 0);
    }

    /// The answers that have come since the last call, in the order in which the jobs were added.
    pub fn take_answers(&mut self) -> Vec<SubmitAnswer> {
        std::mem::take(&mut self.answers)
    }

    /// Makes the batch fit for a job with this environment, by starting a new one if the common variables change.
    fn share_environment(&mut self, flux: &mut Client, environment: &Arc<Environment>, own: &Environment) {
        let is_new = self.environments.is_none();
        let environments = self.environments.get_or_insert_with(|| Environments {
            last: Arc::clone(environment),
            common: Environment::clone(environment),
            extra: Environment::default(),
        });
        if environments.advance(environment, own) || is_new {
            let next = Batch::new(&environments.common);
            self.send(flux);
            self.batch = next;
        }
    }

    /// A job's own variables, and those of its environment that the batch does not share.
    fn with_extra_variables(&self, mut own: Environment) -> Environment {
        for (name, value) in self
            .environments
            .iter()
            .flat_map(|environments| environments.extra.iter())
        {
            own.entry(name.clone()).or_insert_with(|| value.clone());
        }
        own
    }

    /// The body and the environment of a jobspec, unless its JSON is not laid out as [`redact`] needs.
    fn split_json(&mut self, jobspec: &[u8]) -> Option<(Vec<u8>, Arc<Environment>)> {
        let split = redact::split(jobspec).ok()?;
        let body = redact::body(&split.redacted)?;
        let text = split.environment?.get();
        if self.json_environment.as_ref().is_none_or(|(last, _)| last != text) {
            let parsed = redact::parse_environment(text.as_bytes()).ok()?;
            self.json_environment = Some((text.to_owned(), Arc::new(parsed)));
        }
        Some((body, Arc::clone(&self.json_environment.as_ref()?.1)))
    }

    fn sign(&mut self, flux: &mut Client, jobspec: &[u8]) -> Result<String, Error> {
        let signer = match &mut self.signer {
            Some(signer) => signer,
            none => none.insert(flux.signer()?),
        };
        signer.sign(jobspec)
    }

    /// Gives the job that was just added its placement, and sends the batch if that is full.
    fn finish_adding(&mut self, flux: &mut Client) {
        if let Some(placement) = self.next_placement.take() {
            self.batch.place_last(placement);
        }
        if self.batch.is_full() {
            self.send(flux);
        }
    }

    fn send(&mut self, flux: &mut Client) {
        let jobs = self.batch.len();
        if jobs == 0 {
            return;
        }
        self.batch.set_array(self.array);
        self.under_way.push_back((flux.send_batch(&mut self.batch), jobs));
        self.collect(flux, BATCHES_UNDER_WAY - 1);
        // Waiting for a batch that a restart has cut off submits its missing jobs again. That must be done for all such
        // batches before a later one is sent, or the jobs would get their ids out of order.
        if flux.outages().is_some_and(|outages| outages > self.outages) {
            self.collect(flux, 0);
            self.outages = flux.outages().unwrap_or(0);
        }
    }

    /// Waits for the oldest batches until only `left` are under way.
    fn collect(&mut self, flux: &mut Client, left: usize) {
        while self.under_way.len() > left
            && let Some((sent, jobs)) = self.under_way.pop_front()
        {
            let results = sent.and_then(|sent| flux.wait_batch(sent));
            self.has_lost_jobs |= !results.as_ref().is_ok_and(|results| results.iter().all(Result::is_ok));
            match results {
                Ok(results) => {
                    let answer =
                        |result: Result<_, _>| result.map_or_else(SubmitAnswer::Refused, SubmitAnswer::Accepted);
                    self.answers.extend(results.into_iter().map(answer));
                }
                Err(error) => self
                    .answers
                    .extend(std::iter::repeat_n(SubmitAnswer::Failed(error), jobs)),
            }
        }
    }
}
