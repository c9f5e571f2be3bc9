// SPDX-License-Identifier: MPL-2.0
//! How the job manager gets resources for jobs and gives them back (RFC 27).

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_jobspec::Demand;
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Empty, json_body, rpc};
use ferroflux_job::{Object, Priority};

/// Asks for resources for a job. It is answered until a [`Verdict`] ends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alloc<J = Arc<Demand>> {
    /// The job.
    pub id: JobId,
    /// Its priority. Jobs of one priority are served in the order of `t_submit`, and then of their ids.
    pub priority: Priority,
    /// Its user.
    pub userid: UserId,
    /// When it was submitted.
    #[serde(default)]
    pub t_submit: Timestamp,
    /// What it asks for.
    pub jobspec: J,
    /// Ours: the job was accepted before a restart or a change of the configuration. If it can't run as things are now,
    /// it is to wait and not to be denied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub readmit: bool,
}

/// An [`Alloc`] that carries the job's whole jobspec, for an outside scheduler.
pub type AllocWhole = Alloc<Box<RawValue>>;

/// One response to an [`Alloc`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "WireAnswer", try_from = "WireAnswer")]
pub struct Answer {
    /// The job.
    pub id: JobId,
    /// What the scheduler says of it.
    pub verdict: Verdict,
}

/// What a scheduler says of a request. All but [`Verdict::Annotate`] end it.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// The job has resources.
    Success {
        /// Its R. In [`Answers`] it is always there, and is for the job manager to commit. Otherwise it has been
        /// committed, and an outside scheduler may leave it out.
        resources: Option<Arc<ResourceSet>>,
        /// Changes to the job's annotations.
        annotations: Option<Object>,
    },
    /// The job still waits, and these are changes to its annotations.
    Annotate(Object),
    /// The job can never have what it asks for, for this reason.
    Deny(Option<String>),
    /// The request was withdrawn by a [`Cancel`].
    Cancel,
}

#[derive(Serialize, Deserialize)]
struct WireAnswer {
    id: JobId,
    #[serde(rename = "type")]
    kind: i64,
    #[serde(rename = "R", skip_serializing_if = "Option::is_none")]
    resources: Option<Arc<ResourceSet>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Option<Object>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

impl From<Answer> for WireAnswer {
    fn from(Answer { id, verdict }: Answer) -> Self {
        let bare = |kind| WireAnswer { id, kind, resources: None, annotations: None, note: None };
        match verdict {
            Verdict::Success { resources, annotations } => WireAnswer { resources, annotations, ..bare(0) },
            Verdict::Annotate(annotations) => WireAnswer { annotations: Some(annotations), ..bare(1) },
            Verdict::Deny(note) => WireAnswer { note, ..bare(2) },
            Verdict::Cancel => bare(3),
        }
    }
}

impl TryFrom<WireAnswer> for Answer {
    type Error = String;

    fn try_from(WireAnswer { id, kind, resources, annotations, note }: WireAnswer) -> Result<Self, String> {
        let verdict = match kind {
            0 => Verdict::Success { resources, annotations },
            1 => Verdict::Annotate(annotations.ok_or("missing field `annotations`")?),
            2 => Verdict::Deny(note),
            3 => Verdict::Cancel,
            _ => return Err(format!("type: expected 0, 1, 2 or 3, found {kind}")),
        };
        Ok(Answer { id, verdict })
    }
}

/// Withdraws a job's open [`Alloc`], which then gets [`Verdict::Cancel`] unless another verdict has crossed it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cancel {
    /// The job.
    pub id: JobId,
}

/// Changes the priorities of jobs that have an open [`Alloc`]. Others are passed over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prioritize {
    /// Each job and its new priority.
    pub jobs: Vec<(JobId, Priority)>,
}

/// Gives back whole ranks of a job's resources, or all that is left of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Free {
    /// The job.
    pub id: JobId,
    /// What is given back, without its `scheduling` key. The built-in scheduler reads only its ranks, and needs none
    /// if this is the last part.
    #[serde(rename = "R", skip_serializing_if = "Option::is_none")]
    pub resources: Option<Arc<ResourceSet>>,
    /// Whether the job holds nothing after this.
    #[serde(rename = "final", default = "whole")]
    pub last: bool,
}

/// A request of the baseline RFC has only the id, and frees everything.
fn whole() -> bool {
    true
}

/// Changes the time until which a job holds its resources.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Expiration {
    /// The job.
    pub id: JobId,
    /// The new time, or zero for no end.
    pub expiration: Timestamp,
}

/// Ours: many requests in one message, taken in order. Only a scheduler that is ready with `demand-only` takes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// The requests.
    pub changes: Vec<Change>,
}

/// One request of a [`Batch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    /// As `sched.alloc`.
    Alloc(Alloc),
    /// As `sched.cancel`.
    Cancel(JobId),
    /// As `sched.prioritize`.
    Prioritize(JobId, Priority),
    /// As `sched.free`.
    Free(Free),
    /// Ranks are in a job's epilog or in housekeeping.
    Cleanup(Cleanup),
    /// How long a job's resources are expected to stay in use after its end. It is zero until it is given.
    CleanupTime(Duration),
}

/// Ours: says when the ranks that a job has left are expected back, whatever its time limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cleanup {
    /// The job.
    pub id: JobId,
    /// The ranks.
    pub ranks: Idset,
    /// When they are expected back.
    pub end: Timestamp,
}

/// Ours: answers to the requests of any number of [`Batch`]es.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answers {
    /// The answers, in the order in which they were decided.
    pub answers: Vec<Answer>,
}

/// Ours: adds nodes to a job that holds resources, at once or not at all.
///
/// Each new node gives the job what one of its own does, and meets its constraints. It fails with `EAGAIN` if the
/// nodes are busy or reserved for a waiting job, and with `EINVAL` if they don't exist. A [`Free`] of the new ranks
/// undoes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grow {
    /// The job.
    pub id: JobId,
    /// How many more nodes.
    pub nnodes: u32,
    /// What the job asked for when it was submitted.
    pub jobspec: Arc<Demand>,
}

/// The answer to [`Grow`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grown {
    /// What was added, on ranks where the job had nothing.
    #[serde(rename = "R")]
    pub added: Arc<ResourceSet>,
}

json_body!(Alloc, AllocWhole, Answer, Cancel, Prioritize, Free, Expiration, Batch, Answers, Grow, Grown);
rpc!(Alloc => keyed Answer, "sched.alloc");
rpc!(AllocWhole => keyed Answer, "sched.alloc");
rpc!(Cancel => none, "sched.cancel");
rpc!(Prioritize => none, "sched.prioritize");
rpc!(Free => none, "sched.free");
rpc!(Expiration => Empty, "sched.expiration");
rpc!(Batch => keyed Answers, "sched.batch");
rpc!(Grow => Grown, "sched.grow");

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json, to_value};

    use super::*;

    #[test]
    fn answers_have_the_form_of_rfc_27() {
        let forms = [
            json!({"id": 7, "type": 0, "annotations": {"sched": {"t_estimate": null}}}),
            json!({"id": 7, "type": 1, "annotations": {"sched": {"reason_pending": "busy"}}}),
            json!({"id": 7, "type": 2, "note": "too big"}),
            json!({"id": 7, "type": 3}),
        ];
        for form in forms {
            assert_eq!(to_value(from_value::<Answer>(form.clone()).unwrap()).unwrap(), form);
        }
        let refusal = |form: Value| from_value::<Answer>(form).unwrap_err().to_string();
        assert!(refusal(json!({"id": 7, "type": 4})).contains("found 4"));
        assert!(refusal(json!({"id": 7, "type": 1})).contains("annotations"));
    }

    #[test]
    fn a_free_with_only_an_id_is_the_last() {
        assert!(from_value::<Free>(json!({"id": 7})).unwrap().last);
        assert!(!from_value::<Free>(json!({"id": 7, "final": false})).unwrap().last);
    }
}
