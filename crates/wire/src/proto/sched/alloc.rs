// SPDX-License-Identifier: MPL-2.0
//! How the job manager gets resources for jobs and gives them back (RFC 27).
//!
//! Resources belong to one attempt of a job. The key `attempt` is ours, and is left out for the first attempt. An
//! outside scheduler knows only job ids, so every request to it names attempt 0.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_jobspec::Demand;
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::proto::id_and_attempt;
use crate::{Empty, json_body, rpc};
use ferroflux_job::{AttemptId, AttemptNumber, Object, Priority};

/// Asks for resources for a job. It is answered until a [`AllocResult`] ends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alloc<J = Arc<Demand>> {
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
    /// Its priority. Jobs of one priority are served in the order of `t_submit`, and then of their ids.
    pub priority: Priority,
    /// Its user.
    pub userid: UserId,
    /// When it was submitted.
    #[serde(default)]
    pub t_submit: Timestamp,
    /// The resources that it asks for.
    pub jobspec: J,
    /// Ours: the job was accepted before a restart or a change of the configuration. If it can't run as things are now,
    /// it is to wait and not to be denied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub readmit: bool,
    /// Ours: the bank that the job names. The user and the bank make up the job's account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bank: Option<String>,
    /// Ours: how long the job is expected to run, if more is known than its time limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Duration>,
    /// Ours: ranks that the job is kept off, for as long as other nodes that are up could run it.
    #[serde(default, skip_serializing_if = "Idset::is_empty")]
    pub avoid: Idset,
    /// Ours: ranks that the job gets only if it can't start on others at that moment.
    #[serde(default, skip_serializing_if = "Idset::is_empty")]
    pub last_resort: Idset,
}

impl Alloc {
    /// The request as RFC 27 defines it: with the job's whole jobspec, and with none of our keys.
    pub fn for_outside_scheduler(&self, jobspec: Box<RawValue>) -> AllocWhole {
        AllocWhole {
            id: AttemptId::first(self.id.job),
            priority: self.priority,
            userid: self.userid,
            t_submit: self.t_submit,
            jobspec,
            readmit: false,
            bank: None,
            estimate: None,
            avoid: Idset::new(),
            last_resort: Idset::new(),
        }
    }
}

/// An [`Alloc`] that carries the job's whole jobspec, for an outside scheduler.
pub type AllocWhole = Alloc<Box<RawValue>>;

/// One response to an [`Alloc`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "WireAnswer", try_from = "WireAnswer")]
pub struct Answer {
    /// The job and the attempt.
    pub id: AttemptId,
    /// The scheduler's answer.
    pub verdict: AllocResult,
}

/// A scheduler's answer to a request. All but [`AllocResult::Annotate`] end it.
#[derive(Clone, Debug)]
pub enum AllocResult {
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
    /// The request was withdrawn by a [`CancelAlloc`].
    Cancel,
}

#[derive(Serialize, Deserialize)]
struct WireAnswer {
    id: JobId,
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    attempt: AttemptNumber,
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
        let bare = |kind| WireAnswer {
            id: id.job,
            attempt: id.number,
            kind,
            resources: None,
            annotations: None,
            note: None,
        };
        match verdict {
            AllocResult::Success { resources, annotations } => WireAnswer {
                resources,
                annotations,
                ..bare(0)
            },
            AllocResult::Annotate(annotations) => WireAnswer {
                annotations: Some(annotations),
                ..bare(1)
            },
            AllocResult::Deny(note) => WireAnswer { note, ..bare(2) },
            AllocResult::Cancel => bare(3),
        }
    }
}

impl TryFrom<WireAnswer> for Answer {
    type Error = String;

    fn try_from(
        WireAnswer {
            id,
            attempt,
            kind,
            resources,
            annotations,
            note,
        }: WireAnswer,
    ) -> Result<Self, String> {
        let verdict = match kind {
            0 => AllocResult::Success { resources, annotations },
            1 => AllocResult::Annotate(annotations.ok_or("missing field `annotations`")?),
            2 => AllocResult::Deny(note),
            3 => AllocResult::Cancel,
            _ => return Err(format!("type: expected 0, 1, 2 or 3, found {kind}")),
        };
        Ok(Answer {
            id: AttemptId {
                job: id,
                number: attempt,
            },
            verdict,
        })
    }
}

/// Withdraws a job's open [`Alloc`], which then gets [`AllocResult::Cancel`] unless another verdict has crossed it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CancelAlloc {
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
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
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
    /// The resources that are given back, without its `scheduling` key. The built-in scheduler reads only its ranks,
    /// and needs none if this is the last part.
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
pub struct SchedExpiration {
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
    /// The new time, or zero for no end.
    pub expiration: Timestamp,
}

/// Ours: many requests in one message, taken in order. Only a scheduler that is ready with `demand-only` takes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SchedBatch {
    /// The requests.
    pub changes: Vec<SchedChange>,
}

/// One request of a [`SchedBatch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SchedChange {
    /// As `sched.alloc`.
    Alloc(Alloc),
    /// As `sched.cancel`.
    Cancel(AttemptId),
    /// As `sched.prioritize`.
    Prioritize(AttemptId, Priority),
    /// As `sched.free`.
    Free(Free),
    /// Ranks are in a job's epilog or in housekeeping.
    Cleanup(Cleanup),
    /// How long a job's resources are expected to stay in use after its end. It is zero until it is given.
    CleanupTime(Duration),
    /// Limits how many more of a user's jobs a node gets.
    Restrict(Restriction),
}

/// Ours: limits how many more of a user's jobs a node gets, while the job manager tests whether the node makes them
/// fail. Once the limit is used up, the user's jobs treat the node as if it were in [`Alloc::avoid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restriction {
    /// The user.
    pub userid: UserId,
    /// The node.
    pub rank: Rank,
    /// How many more jobs it may get. `None` lifts the limit.
    pub jobs: Option<u32>,
}

/// Ours: says when the ranks that a job has left are expected back, whatever its time limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cleanup {
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
    /// The ranks.
    pub ranks: Idset,
    /// When they are expected back.
    pub end: Timestamp,
}

/// Ours: answers to the requests of any number of [`SchedBatch`]es.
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
pub struct SchedGrow {
    /// The job and the attempt.
    #[serde(flatten, with = "id_and_attempt")]
    pub id: AttemptId,
    /// How many more nodes.
    pub nnodes: u32,
    /// The job's request, as it was submitted.
    pub jobspec: Arc<Demand>,
}

/// The answer to [`SchedGrow`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grown {
    /// The resources that were added, on ranks where the job had nothing.
    #[serde(rename = "R")]
    pub added: Arc<ResourceSet>,
}

json_body!(
    Alloc,
    AllocWhole,
    Answer,
    CancelAlloc,
    Prioritize,
    Free,
    SchedExpiration,
    SchedBatch,
    Answers,
    SchedGrow,
    Grown
);
rpc!(Alloc => keyed Answer, "sched.alloc");
rpc!(AllocWhole => keyed Answer, "sched.alloc");
rpc!(CancelAlloc => none, "sched.cancel");
rpc!(Prioritize => none, "sched.prioritize");
rpc!(Free => none, "sched.free");
rpc!(SchedExpiration => Empty, "sched.expiration");
rpc!(SchedBatch => keyed Answers, "sched.batch");
rpc!(SchedGrow => Grown, "sched.grow");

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
            json!({"id": 7, "attempt": 2, "type": 3}),
        ];
        for form in forms {
            assert_eq!(to_value(from_value::<Answer>(form.clone()).unwrap()).unwrap(), form);
        }
        let refusal = |form: Value| from_value::<Answer>(form).unwrap_err().to_string();
        assert!(refusal(json!({"id": 7, "type": 4})).contains("found 4"));
        assert!(refusal(json!({"id": 7, "type": 1})).contains("annotations"));
    }

    #[test]
    fn an_outside_scheduler_gets_only_the_keys_of_rfc_27() {
        let jobspec =
            json!({"resources": [{"type": "slot", "count": 1, "label": "a", "with": [{"type": "core", "count": 1}]}]});
        let plain = json!({"id": 7, "priority": 16, "userid": 5, "t_submit": 1.5, "jobspec": jobspec});
        let mut ours = plain.clone();
        for (key, value) in [
            ("attempt", json!(2)),
            ("bank", json!("physics")),
            ("avoid", json!("1-2")),
        ] {
            ours[key] = value;
        }
        let alloc: Alloc = from_value(ours).unwrap();
        assert_eq!((alloc.id.number, alloc.avoid.len()), (AttemptNumber(2), 2));
        let sent = alloc.for_outside_scheduler(serde_json::value::to_raw_value(&jobspec).unwrap());
        let text = serde_json::to_string(&sent).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), plain);
        assert_eq!(
            serde_json::from_str::<AllocWhole>(&text).unwrap().id,
            AttemptId::first(JobId(7))
        );
    }

    #[test]
    fn a_free_with_only_an_id_is_the_last() {
        assert!(from_value::<Free>(json!({"id": 7})).unwrap().last);
        assert!(!from_value::<Free>(json!({"id": 7, "final": false})).unwrap().last);
    }
}
