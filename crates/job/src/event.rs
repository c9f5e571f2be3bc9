// SPDX-License-Identifier: MPL-2.0
//! The events of a job's main eventlog (RFC 21). Each is cheap to clone, because its large parts are shared.

use std::fmt;
use std::sync::Arc;

use ferroflux_format::{Idset, Timestamp, UserId};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Exception, Flags, Membership, Object, Priority, Requeue, Urgency, WaitStatus};

/// One line of a job's eventlog.
#[derive(Clone, Debug, PartialEq)]
pub struct JobEvent {
    /// When it happened.
    pub timestamp: Timestamp,
    /// The event.
    pub event: Event,
}

/// Something that happened to a job.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The job was accepted. This is always the first event.
    Submit {
        /// Who submitted it.
        userid: UserId,
        /// Its first urgency.
        urgency: Urgency,
        /// Its first flags.
        flags: Flags,
        /// An extension: its array, and the job that it replaces.
        membership: Option<Arc<Membership>>,
    },
    /// The jobspec was updated. The keys are dotted paths. The stored jobspec stays as it was submitted.
    JobspecUpdate(Arc<Object>),
    /// The time at which the job's resources expire changed.
    ResourceUpdate {
        /// The new time. Zero is never.
        expiration: Timestamp,
    },
    /// The job is valid.
    Validate,
    /// The job is invalid, and its record is to be removed.
    Invalidate,
    /// The flags of these names were set.
    SetFlags(Arc<[String]>),
    /// A dependency with this description was added.
    DependencyAdd(Arc<str>),
    /// The dependency with this description is met.
    DependencyRemove(Arc<str>),
    /// Every dependency is met.
    Depend,
    /// The job was given a priority.
    Priority(Priority),
    /// The job manager started again.
    FluxRestart,
    /// The job's urgency changed.
    Urgency {
        /// The new urgency.
        urgency: Urgency,
        /// Who changed it.
        userid: UserId,
    },
    /// The job was given resources.
    Alloc {
        /// The job's annotations at that moment.
        annotations: Option<Arc<Object>>,
    },
    /// A prolog action with this description has started. It must finish before the job starts.
    PrologStart(Arc<str>),
    /// The prolog action with this description finished, with this status.
    PrologFinish(Arc<str>, WaitStatus),
    /// The job's shells have started.
    Start,
    /// The job's shells have ended. This is the largest of their statuses.
    Finish(WaitStatus),
    /// An extension: the attempt has ended, and another is to follow. It takes the place of `finish`.
    Requeue(Arc<Requeue>),
    /// An extension: the running job has gained or lost nodes.
    Resize(Arc<Resize>),
    /// An epilog action with this description has started. It must finish before the job's resources are freed.
    EpilogStart(Arc<str>),
    /// The epilog action with this description finished, with this status.
    EpilogFinish(Arc<str>, WaitStatus),
    /// The execution service has finished with some of the job's ranks.
    Release {
        /// The ranks.
        ranks: Released,
        /// Whether this is the attempt's last release.
        is_final: bool,
    },
    /// The job has given back its resources.
    Free,
    /// The job is over.
    Clean,
    /// An exception was raised on the job.
    Exception(Arc<Exception>),
    /// Keys were set on the job. A `null` removes one.
    Memo(Arc<Object>),
    /// An event that changes no state: `debug.*`, or one that RFC 21 does not name.
    Other(Arc<Other>),
}

/// An event that RFC 21 gives no meaning.
#[derive(Clone, Debug, PartialEq)]
pub struct Other {
    /// Its name.
    pub name: String,
    /// Its context, if it has one.
    pub context: Option<Object>,
}

impl Event {
    /// An event that RFC 21 gives no meaning.
    pub fn other(name: impl Into<String>, context: Option<Object>) -> Self {
        Self::Other(Arc::new(Other {
            name: name.into(),
            context,
        }))
    }

    /// The event's name in the eventlog.
    pub fn name(&self) -> &str {
        match self {
            Self::Submit { .. } => "submit",
            Self::JobspecUpdate(_) => "jobspec-update",
            Self::ResourceUpdate { .. } => "resource-update",
            Self::Validate => "validate",
            Self::Invalidate => "invalidate",
            Self::SetFlags(_) => "set-flags",
            Self::DependencyAdd(_) => "dependency-add",
            Self::DependencyRemove(_) => "dependency-remove",
            Self::Depend => "depend",
            Self::Priority(_) => "priority",
            Self::FluxRestart => "flux-restart",
            Self::Urgency { .. } => "urgency",
            Self::Alloc { .. } => "alloc",
            Self::PrologStart(_) => "prolog-start",
            Self::PrologFinish(..) => "prolog-finish",
            Self::Start => "start",
            Self::Finish(_) => "finish",
            Self::Requeue(_) => "requeue",
            Self::Resize(_) => "resize",
            Self::EpilogStart(_) => "epilog-start",
            Self::EpilogFinish(..) => "epilog-finish",
            Self::Release { .. } => "release",
            Self::Free => "free",
            Self::Clean => "clean",
            Self::Exception(_) => "exception",
            Self::Memo(_) => "memo",
            Self::Other(other) => &other.name,
        }
    }
}

/// The context of a `resize` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    /// Whether the job gained or lost nodes.
    pub change: ResizeKind,
    /// How many nodes it has now.
    pub nnodes: usize,
    /// The ranks that it gained or lost.
    pub ranks: Idset,
}

/// The direction of a [`Resize`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ResizeKind {
    /// The job gained nodes.
    Grow,
    /// The job lost nodes.
    Shrink,
}

/// The ranks of a `release` event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Released {
    /// Every rank of the job.
    All,
    /// These ranks.
    Ranks(Arc<Idset>),
}

impl fmt::Display for Released {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Ranks(ranks) => ranks.fmt(f),
        }
    }
}

impl Serialize for Released {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Released {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "all" => Ok(Self::All),
            ranks => ranks
                .parse()
                .map(|ranks| Self::Ranks(Arc::new(ranks)))
                .map_err(de::Error::custom),
        }
    }
}
