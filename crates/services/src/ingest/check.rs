// SPDX-License-Identifier: MPL-2.0
//! The checks of a job that need no other service: its envelope, its jobspec, and the site's defaults.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use ferroflux_format::duration::Fsd;
use ferroflux_format::taskmap::MAX_TASKS;
use ferroflux_format::{Hostlist, JobId, Timestamp, UserId};
use ferroflux_job::{Flags, Invocation, Urgency};
use ferroflux_jobspec::{Demand, Dependency, Jobspec, Summary, redact};
use ferroflux_resource::Constraint;
use ferroflux_sign::{EnvelopeHeader, parts};
use ferroflux_wire::proto::ingest::{JobKind, Submit, SubmitBatch};
use ferroflux_wire::proto::job_manager::{ArraySubmission, NewJob, Placement};
use ferroflux_wire::proto::kvs::Piece;
use ferroflux_wire::{Cred, Error};

use super::SharedVerdict;
use super::settings::IngestSettings;

/// The most jobs in a batch that a guest can send. Each costs an answer, however few bytes it has.
const MAX_WHOLE_JOBS: usize = 10_000;

/// The greatest total size of the constraints in such a batch, once expanded. A few bytes can name many hosts.
const MAX_CONSTRAINT_SIZE: usize = 1 << 20;

/// The sender of a request.
#[derive(Clone, Copy)]
pub struct SubmitterIdentity {
    pub cred: Cred,
    /// Whether their jobs run as the user of the instance. Root may have the owner's role, and is still another user.
    pub runs_as_owner: bool,
}

/// A job that has passed the checks.
pub struct CheckedJob {
    pub kind: Rc<CheckedKind>,
    /// Its J: the jobspec in its signed envelope (RFC 39).
    signed: Vec<Piece>,
    /// Whether J has a real signature, which must be verified, and not the mechanism `none`.
    has_signature: bool,
    /// Whether private mode applies to its submitter.
    is_confined: bool,
    array: Option<Arc<ArraySubmission>>,
    placement: Placement,
}

/// Everything about a job except its environment. The copies of a job share it.
pub struct CheckedKind {
    pub userid: UserId,
    urgency: Urgency,
    flags: Flags,
    /// The jobspec as it is stored: with the site's defaults and without the environment.
    jobspec: Bytes,
    pub demand: Arc<Demand>,
    summary: Arc<Summary>,
    invocation: Arc<Invocation>,
    dependencies: Vec<Dependency>,
    /// Empty until the scheduler has been asked.
    pub feasible: OnceCell<SharedVerdict>,
}

impl CheckedJob {
    /// Its J, if that has a signature to verify.
    pub fn to_verify(&self) -> Option<Bytes> {
        self.has_signature.then(|| self.signed[0].bytes.clone())
    }

    /// Refuses a job whose begin time is not before `expires`, the end of its signature. It would wait until then,
    /// and be refused by the IMP.
    pub fn check_begins_before(&self, expires: SystemTime) -> Result<(), Error> {
        let expires = Timestamp::ZERO + expires.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        for dependency in self
            .kind
            .dependencies
            .iter()
            .filter(|dependency| dependency.scheme == "begin-time")
        {
            // The job manager refuses a value that is no time.
            let Some(seconds) = dependency
                .value
                .parse()
                .ok()
                .filter(|seconds: &f64| seconds.is_finite())
            else {
                continue;
            };
            let begins = Timestamp::from_secs_f64(seconds);
            if begins >= expires {
                let excess = Fsd(Duration::from_secs(begins.since(expires).as_secs() + 1));
                return Err(Error::invalid(format_args!(
                    "the job would begin {excess} after its signature expires: choose an earlier --begin-time, or a \
                     longer FLUX_SIGN_TTL if the site's sign.max-ttl allows one"
                )));
            }
        }
        Ok(())
    }

    pub fn into_job(self, id: JobId) -> NewJob {
        let CheckedKind {
            userid,
            urgency,
            flags,
            ref jobspec,
            ref demand,
            ref summary,
            ref invocation,
            ref dependencies,
            ..
        } = *self.kind;
        let (jobspec, dependencies) = (jobspec.clone(), dependencies.clone());
        let (demand, summary) = (Arc::clone(demand), Arc::clone(summary));
        let invocation = Arc::clone(invocation);
        let CheckedJob {
            signed,
            is_confined,
            array,
            placement,
            ..
        } = self;
        NewJob {
            id,
            userid,
            urgency,
            flags,
            signed,
            jobspec,
            demand,
            summary,
            invocation,
            array,
            placement,
            dependencies,
            is_confined,
        }
    }
}

impl CheckedKind {
    /// Checks the JSON of a jobspec that has no environment. `hosts` are those to which its signature limits it.
    fn new(
        json: Vec<u8>,
        userid: UserId,
        urgency: Urgency,
        flags: Flags,
        hosts: Option<Hostlist>,
        site: &IngestSettings,
    ) -> Result<Rc<CheckedKind>, Error> {
        if !Flags::SUBMITTABLE.contains(flags) {
            return Err(Error::invalid(format_args!(
                "bad flags {}: add debug 2, waitable 4, novalidate 8",
                flags.0
            )));
        }
        let mut jobspec = Jobspec::from_json(&json).map_err(Error::invalid)?;
        if jobspec.attributes.system.environment.is_some() {
            return Err(Error::invalid(
                "invalid jobspec: attributes.system: duplicate field `environment`",
            ));
        }
        let mut changed = false;
        if let Some(hosts) = hosts {
            // The IMP would refuse the job on any other host.
            let constraints = &mut jobspec.attributes.system.constraints;
            *constraints = std::mem::take(constraints).and(Constraint::Hostlist(vec![hosts]));
            changed = true;
        }
        changed |= site.apply_defaults(&mut jobspec)?;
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
        Ok(Rc::new(CheckedKind {
            userid,
            urgency,
            flags,
            jobspec: if changed { jobspec.to_json() } else { json }.into_boxed_slice().into(),
            demand: Arc::new(Demand::of(&jobspec)),
            summary: Arc::new(summary),
            invocation: Arc::new(Invocation::of(&jobspec)),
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
        Some(tasks) if tasks > MAX_TASKS.into() => Err(Error::invalid(format_args!(
            "the job asks for {tasks} tasks, but a job may have {MAX_TASKS}"
        ))),
        _ => Ok(()),
    }
}

impl SubmitterIdentity {
    /// Checks who a J claims to be from. The `none` signature proves nothing, so it serves the owner alone.
    fn check_signer(self, signer: UserId, has_signature: bool, site: &IngestSettings) -> Result<(), Error> {
        let sender = self.cred.userid;
        if signer != sender {
            Err(Error::denied(format_args!(
                "the job is signed by user {signer}, but was sent by user {sender}"
            )))
        } else if !has_signature && !self.cred.is_owner() {
            Err(Error::denied(
                "a guest's job must be signed with MUNGE: \"none\" is only for the instance owner",
            ))
        } else if has_signature && !self.runs_as_owner && !site.runs_guests_jobs {
            Err(Error::denied(
                "this instance runs only the jobs of its owner: exec.imp is not configured",
            ))
        } else {
            Ok(())
        }
    }

    /// A guest can't wait for a waitable job, since a wait for any job takes from the results of all users.
    fn check_options(self, urgency: Urgency, flags: Flags) -> Result<(), Error> {
        let what = if self.cred.is_owner() {
            return Ok(());
        } else if urgency > Urgency::DEFAULT {
            &format!("an urgency above {}", Urgency::DEFAULT)
        } else if flags.contains(Flags::NOVALIDATE) {
            "the flag novalidate"
        } else if flags.contains(Flags::WAITABLE) {
            "the flag waitable"
        } else {
            return Ok(());
        };
        Err(Error::denied(format_args!(
            "only the instance owner may submit a job with {what}"
        )))
    }
}

/// Checks a job that came with its whole J. Its signature is verified later.
pub fn single(request: Submit, sender: SubmitterIdentity, site: &IngestSettings) -> Result<CheckedJob, Error> {
    let envelope = request.envelope.as_bytes();
    let header = EnvelopeHeader::of(envelope).map_err(Error::invalid)?;
    let has_signature = !header.is_unsigned();
    sender.check_signer(header.userid, has_signature, site)?;
    sender.check_options(request.urgency, request.flags)?;
    let payload = if has_signature {
        ferroflux_sign::payload(envelope)
    } else {
        ferroflux_sign::unwrap(envelope).map(|(_, payload)| payload)
    };
    let payload = payload.map_err(Error::invalid)?;
    let split = redact::split(&payload).map_err(Error::invalid)?;
    if let Some(environment) = split.environment {
        redact::parse_environment(environment.get().as_bytes()).map_err(Error::invalid)?;
    }
    let hosts = header.terms.and_then(|terms| terms.hosts);
    let kind = CheckedKind::new(
        split.redacted,
        header.userid,
        request.urgency,
        request.flags,
        hosts,
        site,
    )?;
    let is_confined = sender.cred.is_confined();
    Ok(CheckedJob {
        kind,
        signed: vec![Piece::plain(request.envelope)],
        has_signature,
        is_confined,
        array: None,
        placement: Placement::default(),
    })
}

/// Checks a batch in which each kind is the whole J of one job.
fn whole(
    request: SubmitBatch,
    sender: SubmitterIdentity,
    site: &IngestSettings,
) -> Result<Vec<Result<CheckedJob, Error>>, Error> {
    if request.jobs.len() > MAX_WHOLE_JOBS {
        return Err(Error::invalid(format_args!(
            "a batch of signed jobs may have {MAX_WHOLE_JOBS}"
        )));
    }
    let mut kinds: Vec<_> = request.kinds.into_iter().map(Some).collect();
    let mut room = MAX_CONSTRAINT_SIZE;
    let check_job = |(index, middle): (usize, String)| {
        if room == 0 {
            return Err(Error::invalid(
                "the constraints of the batch are too large in all: send fewer jobs at once",
            ));
        }
        let kind = kinds
            .get_mut(index)
            .filter(|_| middle.is_empty())
            .and_then(Option::take);
        let JobKind {
            closing,
            urgency,
            flags,
        } = kind.ok_or_else(|| Error::protocol("in a batch with no opening, each job must be a kind of its own"))?;
        let request = Submit {
            envelope: closing,
            urgency,
            flags,
        };
        let job = single(request, sender, site)?;
        room = room.saturating_sub(job.kind.demand.constraints.size());
        Ok(job)
    };
    Ok(request.jobs.into_iter().map(check_job).collect())
}

/// Checks each job of a batch. The outer error is a fault in the part that all the jobs share.
pub fn batch(
    mut request: SubmitBatch,
    sender: SubmitterIdentity,
    site: &IngestSettings,
) -> Result<Vec<Result<CheckedJob, Error>>, Error> {
    let array = request.array.map(Arc::new);
    let mut placements = std::mem::take(&mut request.placements).into_iter();
    let mut jobs = if request.opening.is_empty() {
        whole(request, sender, site)?
    } else {
        in_parts(request, sender, site)?
    };
    for job in &mut jobs {
        let placement = placements.next().unwrap_or_default();
        if let Ok(job) = job {
            job.array.clone_from(&array);
            job.placement = placement;
        }
    }
    Ok(jobs)
}

/// Checks a batch in which the J of each job is made of an opening, a middle and a closing.
fn in_parts(
    request: SubmitBatch,
    sender: SubmitterIdentity,
    site: &IngestSettings,
) -> Result<Vec<Result<CheckedJob, Error>>, Error> {
    let (signer, head) = parts::read_opening(request.opening.as_bytes()).map_err(Error::invalid)?;
    sender.check_signer(signer, false, site)?;
    let has_variables = redact::read_head(&head).map_err(Error::invalid)?;
    let opening = Piece {
        bytes: request.opening.into(),
        shared: true,
    };
    let shared = request.kinds.len() < request.jobs.len();
    let check_kind = |JobKind {
                          closing,
                          urgency,
                          flags,
                      }| {
        let body = parts::read_closing(closing.as_bytes()).map_err(Error::invalid)?;
        let json = redact::read_body(&body).map_err(Error::invalid)?;
        Ok::<_, Error>((
            CheckedKind::new(json, signer, urgency, flags, None, site)?,
            Piece {
                bytes: closing.into(),
                shared,
            },
        ))
    };
    let kinds: Vec<_> = request.kinds.into_iter().map(check_kind).collect();
    let check_job = |(index, middle): (usize, String)| {
        let unknown = || Error::protocol(format_args!("the batch has no kind of job {index}"));
        let (kind, closing) = kinds.get(index).ok_or_else(unknown)?.clone()?;
        let variables = parts::read_middle(middle.as_bytes()).map_err(Error::invalid)?;
        redact::read_variables(&variables, has_variables).map_err(Error::invalid)?;
        let signed = vec![opening.clone(), Piece::plain(middle), closing];
        Ok(CheckedJob {
            kind,
            signed,
            has_signature: false,
            is_confined: false,
            array: None,
            placement: Placement::default(),
        })
    };
    Ok(request.jobs.into_iter().map(check_job).collect())
}
