// SPDX-License-Identifier: MPL-2.0
//! All that can be said of a job without asking another service: its envelope, its jobspec, and the site's defaults.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::taskmap::MAX_TASKS;
use ferroflux_format::{JobId, UserId};
use ferroflux_jobspec::{Demand, Dependency, Jobspec, Summary, redact};
use ferroflux_sign::parts;
use ferroflux_wire::Error;
use ferroflux_wire::job::{Flags, Urgency};
use ferroflux_wire::proto::ingest::{JobKind, Submit, SubmitBatch};
use ferroflux_wire::proto::job_manager::NewJob;
use ferroflux_wire::proto::kvs::Piece;

use super::Feasible;
use super::settings::Settings;

/// A job that has passed the checks.
pub struct Candidate {
    pub kind: Rc<Kind>,
    /// Its J.
    signed: Vec<Piece>,
}

/// What is known of a job but its environment. The copies of a job share it.
pub struct Kind {
    userid: UserId,
    urgency: Urgency,
    flags: Flags,
    /// The jobspec as it is stored: with the site's defaults and without the environment.
    jobspec: Bytes,
    pub demand: Arc<Demand>,
    summary: Arc<Summary>,
    dependencies: Vec<Dependency>,
    /// Empty until the scheduler has been asked.
    pub feasible: OnceCell<Feasible>,
}

impl Candidate {
    pub fn into_job(self, id: JobId) -> NewJob {
        let Kind { userid, urgency, flags, ref jobspec, ref demand, ref summary, ref dependencies, .. } = *self.kind;
        let (jobspec, dependencies) = (jobspec.clone(), dependencies.clone());
        let (demand, summary) = (Arc::clone(demand), Arc::clone(summary));
        NewJob { id, userid, urgency, flags, signed: self.signed, jobspec, demand, summary, dependencies }
    }
}

impl Kind {
    /// Checks the JSON of a jobspec that has no environment.
    fn new(json: Vec<u8>, userid: UserId, urgency: Urgency, flags: Flags, site: &Settings) -> Result<Rc<Kind>, Error> {
        if !Flags::SUBMITTABLE.contains(flags) {
            return Err(Error::invalid(format_args!("bad flags {}: add debug 2, waitable 4, novalidate 8", flags.0)));
        }
        let mut jobspec = Jobspec::from_json(&json).map_err(Error::invalid)?;
        if jobspec.attributes.system.environment.is_some() {
            return Err(Error::invalid("invalid jobspec: attributes.system: duplicate field `environment`"));
        }
        let changed = site.apply_defaults(&mut jobspec)?;
        let validated = !flags.contains(Flags::NOVALIDATE);
        let summary = Summary::of(&jobspec);
        if validated {
            site.validate(&jobspec)?;
            check_task_count(&summary)?;
        }
        let feasible = OnceCell::new();
        if !(validated && site.checks_feasibility()) {
            feasible.get_or_init(|| Rc::new(Ok(()).into()));
        }
        Ok(Rc::new(Kind {
            userid,
            urgency,
            flags,
            jobspec: if changed { jobspec.to_json() } else { json }.into_boxed_slice().into(),
            demand: Arc::new(Demand::of(&jobspec)),
            summary: Arc::new(summary),
            dependencies: jobspec.attributes.system.dependencies,
            feasible,
        }))
    }

    /// Whether the job could ever run, if that is known.
    pub fn verdict(&self) -> Option<&Result<(), Error>> {
        self.feasible.get()?.get()
    }
}

fn check_task_count(summary: &Summary) -> Result<(), Error> {
    match summary.ntasks {
        Some(tasks) if tasks > MAX_TASKS.into() => {
            Err(Error::invalid(format_args!("the job asks for {tasks} tasks, but a job may have {MAX_TASKS}")))
        }
        _ => Ok(()),
    }
}

fn check_signer(signer: UserId, sender: UserId) -> Result<(), Error> {
    if signer == sender {
        return Ok(());
    }
    Err(Error::denied(format_args!("the job is signed by user {signer}, but was sent by user {sender}")))
}

/// Checks a job that came by flux-core's topic.
pub fn single(request: Submit, sender: UserId, site: &Settings) -> Result<Candidate, Error> {
    let (signer, payload) = ferroflux_sign::unwrap(request.envelope.as_bytes()).map_err(Error::invalid)?;
    check_signer(signer, sender)?;
    let split = redact::split(&payload).map_err(Error::invalid)?;
    if let Some(environment) = split.environment {
        redact::parse_environment(environment.get().as_bytes()).map_err(Error::invalid)?;
    }
    let kind = Kind::new(split.redacted, sender, request.urgency, request.flags, site)?;
    Ok(Candidate { kind, signed: vec![Piece::plain(request.envelope)] })
}

/// Checks each job of a batch. An error is one in what they all share.
pub fn batch(request: SubmitBatch, sender: UserId, site: &Settings) -> Result<Vec<Result<Candidate, Error>>, Error> {
    let (signer, head) = parts::read_opening(request.opening.as_bytes()).map_err(Error::invalid)?;
    check_signer(signer, sender)?;
    let has_variables = redact::read_head(&head).map_err(Error::invalid)?;
    let opening = Piece { bytes: request.opening.into(), shared: true };
    let shared = request.kinds.len() < request.jobs.len();
    let check_kind = |JobKind { closing, urgency, flags }| {
        let body = parts::read_closing(closing.as_bytes()).map_err(Error::invalid)?;
        let json = redact::read_body(&body).map_err(Error::invalid)?;
        Ok::<_, Error>((Kind::new(json, sender, urgency, flags, site)?, Piece { bytes: closing.into(), shared }))
    };
    let kinds: Vec<_> = request.kinds.into_iter().map(check_kind).collect();
    let check_job = |(index, middle): (usize, String)| {
        let unknown = || Error::protocol(format_args!("the batch has no kind of job {index}"));
        let (kind, closing) = kinds.get(index).ok_or_else(unknown)?.clone()?;
        let variables = parts::read_middle(middle.as_bytes()).map_err(Error::invalid)?;
        redact::read_variables(&variables, has_variables).map_err(Error::invalid)?;
        Ok(Candidate { kind, signed: vec![opening.clone(), Piece::plain(middle), closing] })
    };
    Ok(request.jobs.into_iter().map(check_job).collect())
}
