// SPDX-License-Identifier: MPL-2.0
//! Submitting jobs, one at a time or in batches.

use std::hash::{BuildHasher, RandomState};

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Flags, Urgency};
use ferroflux_jobspec::{Environment, JobRequest, Jobspec, redact};
use ferroflux_sign::parts;
use ferroflux_wire::proto::ingest::{JobKind, Submit, SubmitBatch, Ticket};
use ferroflux_wire::proto::job_manager::{ArraySubmission, GetReceipt, Placement};
use ferroflux_wire::{Errno, Error, Message};

use crate::sign::this_user;
use crate::{Client, Pending, Signer};

/// A batch of this size amortizes a commit, and is still too small to delay the broker's other clients.
const FULL_JOBS: usize = 512;
const FULL_BYTES: usize = 1 << 20;
/// A guest's jobs each carry the whole environment, and must still fit in one message.
const FULL_SIGNED_BYTES: usize = 8 << 20;

/// How a job is submitted, apart from what its jobspec says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SubmitOptions {
    /// The job's urgency.
    pub urgency: Urgency,
    /// The job's flags.
    pub flags: Flags,
}

/// Jobs to submit together. The environment that they share is sent, checked and stored once.
///
/// ```
/// use ferroflux_client::jobspec::{Environment, Jobspec, Slots};
/// use ferroflux_client::{Batch, Client, SubmitOptions};
///
/// let mut flux = Client::connect()?;
/// let mut batch = Batch::new(&Environment::default());
/// for seconds in ["0.01", "0.02", "0.03"] {
///     batch.add(Jobspec::from_command(["/bin/sleep", seconds], Slots::default()), SubmitOptions::default());
/// }
/// let sent = flux.send_batch(&mut batch)?;
/// for id in flux.wait_batch(sent)? {
///     println!("{}", id?);
/// }
/// # Ok::<(), ferroflux_client::Error>(())
/// ```
#[derive(Debug)]
pub struct Batch {
    request: SubmitBatch,
    has_variables: bool,
    /// The last job that was added, if it went out with an earlier request.
    last_sent: Option<JobKind>,
    bytes: usize,
}

/// A [`Batch`] that has been sent. Give it to [`Client::wait_batch`].
#[derive(Debug)]
pub struct SentBatch {
    pending: Pending<SubmitBatch>,
    request: SubmitBatch,
    /// The value of [`Client::outages`] when it was sent.
    outages: u32,
}

/// The jobs of a batch, each with a whole J that is signed.
fn signed(batch: SubmitBatch, signer: &Signer) -> Result<SubmitBatch, Error> {
    let sign = |(kind, middle): &(usize, String)| {
        let JobKind {
            ref closing,
            urgency,
            flags,
        } = batch.kinds[*kind];
        let jobspec = ferroflux_sign::payload(format!("{}{middle}{closing}", batch.opening).as_bytes());
        Ok(JobKind {
            closing: signer.sign(&jobspec.map_err(Error::invalid)?)?,
            urgency,
            flags,
        })
    };
    let kinds = batch.jobs.iter().map(sign).collect::<Result<Vec<_>, Error>>()?;
    let jobs = (0..kinds.len()).map(|kind| (kind, String::new())).collect();
    Ok(SubmitBatch {
        opening: String::new(),
        kinds,
        jobs,
        ..batch
    })
}

/// The items of the jobs that got no id.
fn those_missing<T>(items: Vec<T>, ids: &[Option<JobId>]) -> Vec<T> {
    let missing = items.into_iter().zip(ids).filter(|(_, id)| id.is_none());
    missing.map(|(item, _)| item).collect()
}

impl Batch {
    /// An empty batch, whose jobs all get the variables of `common`.
    pub fn new(common: &Environment) -> Batch {
        let request = SubmitBatch {
            opening: parts::opening(&redact::head(common), this_user()),
            ..Default::default()
        };
        Batch {
            request,
            has_variables: !common.is_empty(),
            last_sent: None,
            bytes: 0,
        }
    }

    /// An empty batch of jobs that share nothing, for [`Batch::add_signed`].
    pub(crate) fn of_signed_jobs() -> Batch {
        Batch {
            request: SubmitBatch::default(),
            has_variables: false,
            last_sent: None,
            bytes: 0,
        }
    }

    /// Adds a job by its whole J.
    pub(crate) fn add_signed(&mut self, envelope: String, SubmitOptions { urgency, flags }: SubmitOptions) {
        self.bytes += envelope.len();
        self.request.jobs.push((self.request.kinds.len(), String::new()));
        self.request.kinds.push(JobKind {
            closing: envelope,
            urgency,
            flags,
        });
    }

    /// Adds a job. The variables in its jobspec are set on top of the common ones.
    pub fn add(&mut self, mut jobspec: Jobspec, options: SubmitOptions) {
        let system = &mut jobspec.attributes.system;
        let variables = system.environment.take().unwrap_or_default();
        system.duration.get_or_insert(0.0);
        let body = redact::body(&jobspec.to_json()).expect("a jobspec with a duration has a body");
        self.add_body(&body, &variables, options);
    }

    /// Adds a job by the parts that [`redact`] describes.
    pub(crate) fn add_body(&mut self, body: &[u8], variables: &Environment, options: SubmitOptions) {
        let kind = JobKind {
            closing: parts::closing(body),
            urgency: options.urgency,
            flags: options.flags,
        };
        if self.request.kinds.last() != Some(&kind) {
            self.bytes += kind.closing.len();
            self.request.kinds.push(kind);
        }
        self.repeat(variables);
    }

    /// Adds the last job again, with other variables of its own. This costs far less than [`Batch::add`].
    ///
    /// # Panics
    /// If no job has been added.
    pub fn repeat(&mut self, variables: &Environment) {
        if self.request.kinds.is_empty() {
            self.request
                .kinds
                .push(self.last_sent.take().expect("a job is added before it is repeated"));
        }
        let middle = parts::middle(&redact::variables(variables, self.has_variables));
        self.bytes += middle.len();
        self.request.jobs.push((self.request.kinds.len() - 1, middle));
    }

    /// Gives a placement to the job that was added last.
    pub(crate) fn place_last(&mut self, placement: Placement) {
        let SubmitBatch { jobs, placements, .. } = &mut self.request;
        placements.resize(jobs.len() - 1, Placement::default());
        placements.push(placement);
    }

    /// Names the array of the jobs that wait to be sent.
    pub(crate) fn set_array(&mut self, array: Option<ArraySubmission>) {
        self.request.array = array;
    }

    /// The options of the job that was added last.
    pub(crate) fn last_options(&self) -> Option<SubmitOptions> {
        let &JobKind { urgency, flags, .. } = self.request.kinds.last().or(self.last_sent.as_ref())?;
        Some(SubmitOptions { urgency, flags })
    }

    /// How many jobs wait to be sent.
    pub fn len(&self) -> usize {
        self.request.jobs.len()
    }

    /// Whether no job waits to be sent.
    pub fn is_empty(&self) -> bool {
        self.request.jobs.is_empty()
    }

    /// Whether it is time to send the batch.
    pub fn is_full(&self) -> bool {
        let SubmitBatch {
            opening, kinds, jobs, ..
        } = &self.request;
        let each = opening.len() + kinds.last().map_or(0, |kind| kind.closing.len());
        jobs.len() >= FULL_JOBS || self.bytes >= FULL_BYTES || jobs.len() * each >= FULL_SIGNED_BYTES
    }
}

impl SentBatch {
    /// Whether `message` is the response to it, which must be left for [`Client::wait_batch`].
    pub fn matches(&self, message: &Message) -> bool {
        self.pending.matches(message)
    }
}

impl Client {
    /// Submits a job, and returns its id once it is recorded.
    ///
    /// ```
    /// use ferroflux_client::jobspec::{Jobspec, Slots};
    ///
    /// let mut jobspec = Jobspec::from_command(["/bin/hostname"], Slots { nodes: 1, ..Slots::default() });
    /// jobspec.attributes.system.duration = Some(60.0);
    /// let id = ferroflux_client::Client::connect()?.submit(jobspec, Default::default())?;
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn submit(&mut self, mut jobspec: Jobspec, options: SubmitOptions) -> Result<JobId, Error> {
        let Some(environment) = jobspec.attributes.system.environment.take() else {
            return self.submit_json(&jobspec.to_json(), options);
        };
        let mut batch = Batch::new(&environment);
        batch.add(jobspec, options);
        let sent = self.send_batch(&mut batch)?;
        self.wait_batch(sent)?.swap_remove(0)
    }

    /// Builds the jobspec of a request and submits it.
    ///
    /// ```
    /// use ferroflux_client::jobspec::JobRequest;
    ///
    /// let request = JobRequest { retry: Some(2), duration: 60.0, ..JobRequest::new(["/bin/hostname"]) };
    /// let id = ferroflux_client::Client::connect()?.submit_request(request, Default::default())?;
    /// # Ok::<(), ferroflux_client::Error>(())
    /// ```
    pub fn submit_request(&mut self, request: JobRequest, options: SubmitOptions) -> Result<JobId, Error> {
        self.submit(request.build().map_err(Error::invalid)?, options)
    }

    /// Submits a jobspec that is already JSON, byte for byte.
    pub fn submit_json(&mut self, jobspec: &[u8], options: SubmitOptions) -> Result<JobId, Error> {
        let envelope = self.signer()?.sign(jobspec)?;
        Ok(self
            .call(&Submit {
                envelope,
                urgency: options.urgency,
                flags: options.flags,
            })?
            .id)
    }

    /// Sends the jobs of a batch without waiting. The batch is left empty, and can be filled again.
    pub fn send_batch(&mut self, batch: &mut Batch) -> Result<SentBatch, Error> {
        let empty = SubmitBatch {
            opening: batch.request.opening.clone(),
            ..Default::default()
        };
        let request = std::mem::replace(&mut batch.request, empty);
        batch.last_sent = request.kinds.last().cloned().or(batch.last_sent.take());
        batch.bytes = 0;
        let signer = self.signer()?;
        // The jobs of a batch with no opening are signed already.
        let needs_signing = !signer.is_owner() && !request.opening.is_empty();
        self.send_request(if needs_signing {
            signed(request, &signer)?
        } else {
            request
        })
    }

    fn send_request(&mut self, mut request: SubmitBatch) -> Result<SentBatch, Error> {
        let outages = self.outages();
        request.ticket = outages.map(|_| Ticket(Timestamp::now(), RandomState::new().hash_one(std::process::id())));
        Ok(SentBatch {
            pending: self.send(&request)?,
            request,
            outages: outages.unwrap_or(0),
        })
    }

    /// Waits for the id or the refusal of each job of a batch, in order. Wait for batches in the order in which they were sent.
    pub fn wait_batch(&mut self, sent: SentBatch) -> Result<Vec<Result<JobId, Error>>, Error> {
        let verdicts = self.wait_verdicts(&sent);
        // A broker that is shutting down refuses jobs that it may have recorded, so after an outage only the receipt counts.
        let all_accepted = verdicts
            .as_ref()
            .is_ok_and(|verdicts| verdicts.iter().all(Result::is_ok));
        match sent.request.ticket {
            Some(ticket) if !all_accepted && self.was_interrupted(sent.outages)? => {
                self.resubmit_missing(sent.request, ticket)
            }
            _ => verdicts,
        }
    }

    /// Learns which jobs of a batch were accepted before the instance went away, and submits the others.
    fn resubmit_missing(
        &mut self,
        mut request: SubmitBatch,
        ticket: Ticket,
    ) -> Result<Vec<Result<JobId, Error>>, Error> {
        let in_doubt = |error: Error| error.context("cannot tell whether the last jobs were submitted");
        let mut known = self.call(&GetReceipt { ticket }).map_err(in_doubt)?.ids;
        known.resize(request.jobs.len(), None);
        request.jobs = those_missing(request.jobs, &known);
        request.placements = those_missing(request.placements, &known);
        let mut rest = Vec::new().into_iter();
        if !request.jobs.is_empty() {
            let sent = self.send_request(request)?;
            rest = self.wait_batch(sent)?.into_iter();
        }
        Ok(known
            .into_iter()
            .filter_map(|id| id.map(Ok).or_else(|| rest.next()))
            .collect())
    }

    fn wait_verdicts(
        &mut self,
        SentBatch { pending, request, .. }: &SentBatch,
    ) -> Result<Vec<Result<JobId, Error>>, Error> {
        match self.wait(pending) {
            Ok(verdicts) if verdicts.jobs.len() == request.jobs.len() => {
                Ok(verdicts.jobs.into_iter().map(Into::into).collect())
            }
            Ok(_) => Err(Error::protocol("the instance did not answer for every job of a batch")),
            // Jobs that go one by one have no ticket, so they must not go to an instance that may restart.
            Err(error) if error.errno == Errno::ENOSYS && !self.is_durable() => self.submit_singly(request),
            Err(error) => Err(error),
        }
    }

    /// Submits a batch to an instance that has only flux-core's topic.
    fn submit_singly(&mut self, batch: &SubmitBatch) -> Result<Vec<Result<JobId, Error>>, Error> {
        let mut requests = Vec::with_capacity(batch.jobs.len());
        for (kind, middle) in &batch.jobs {
            let JobKind {
                ref closing,
                urgency,
                flags,
            } = batch.kinds[*kind];
            let envelope = format!("{}{middle}{closing}", batch.opening);
            requests.push(self.send(&Submit {
                envelope,
                urgency,
                flags,
            })?);
        }
        Ok(requests
            .iter()
            .map(|request| self.wait(request).map(|accepted| accepted.id))
            .collect())
    }
}
