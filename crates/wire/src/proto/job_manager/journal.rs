// SPDX-License-Identifier: MPL-2.0
//! Streams of the events of all jobs. They carry only committed events, in the order of their commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::JobId;
pub use ferroflux_job::Detail;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{empty_body, json_body, rpc};
use ferroflux_job::{JobEvent, Object};

empty_body! {
    /// Ours: follows every job. The first response is a [`JournalBacklog`]. The stream fails with `ENOSYS` when the job
    /// manager stops or is reloaded: follow again.
    Follow
}

/// A response to [`Follow`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Journal {
    /// The jobs that there were when the stream began.
    Backlog(JournalBacklog),
    /// The changes of one commit.
    Changes(Vec<JournalChange>),
}

/// Every job that has a record in the KVS.
///
/// An eventlog that is read after this may already hold events that later changes repeat. [`JournalChange::Event`] has the
/// index by which to tell.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JournalBacklog {
    /// The active jobs, by id.
    pub active: Vec<JobId>,
    /// The inactive jobs, in the order in which they became so. A restart keeps the order.
    pub finished: Vec<JobId>,
    /// The annotations of the active jobs that have any.
    pub annotations: Vec<(JobId, Arc<Object>)>,
}

/// One change to the jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JournalChange {
    /// An event was added to a job's eventlog.
    Event {
        /// The job.
        id: JobId,
        /// How many events the eventlog held before it.
        index: u32,
        /// The event.
        event: JobEvent,
        /// The facts that go with it.
        detail: Detail,
    },
    /// A job's annotations (RFC 27) changed. Its memos are among them, under `user`. The annotations of an `alloc`
    /// event replace them too, with no change of this kind.
    Annotations {
        /// The job.
        id: JobId,
        /// All of them.
        annotations: Arc<Object>,
    },
    /// These inactive jobs were removed.
    Purged(Vec<JobId>),
}

/// Follows every job, as flux-core's `JournalConsumer` does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventsJournal {
    /// Begin with the past of inactive jobs too, and not only that of active ones.
    #[serde(default)]
    pub full: bool,
    /// Send only the events of these names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<BTreeMap<String, serde_json::Value>>,
    /// Leave out the events of these names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deny: Option<BTreeMap<String, serde_json::Value>>,
}

/// Some events of one job. One whose `id` is [`JobId::ANY`] ends the past: the messages after it are live.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobEvents {
    /// The job.
    #[serde(with = "super::wait::id_or_any")]
    pub id: JobId,
    /// The events, in order.
    pub events: Vec<JobEvent>,
    /// The jobspec, with the `submit` event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jobspec: Option<Box<RawValue>>,
    /// R, with the `alloc` event.
    #[serde(default, rename = "R", skip_serializing_if = "Option::is_none")]
    pub resources: Option<Box<RawValue>>,
}

/// Ends a stream of [`EventsJournal`] with `ENODATA`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CancelJournal {
    /// The stream's tag.
    pub matchtag: u32,
}

json_body!(Journal, EventsJournal, JobEvents, CancelJournal);
rpc!(Follow => stream Journal, "job-manager.follow");
rpc!(EventsJournal => stream JobEvents, "job-manager.events-journal");
rpc!(CancelJournal => none, "job-manager.events-journal-cancel");
