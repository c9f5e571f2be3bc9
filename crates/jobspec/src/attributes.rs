// SPDX-License-Identifier: MPL-2.0
//! A jobspec's `attributes`: everything about a job but its resources and tasks (RFC 14).

use ferroflux_resource::Constraint;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::{ByteString, Dependency, Environment, Files, RetryCauses, RetryGrowth};

/// A JSON object whose keys are not ours to define.
pub type Object = serde_json::Map<String, Value>;

/// The two sections of attributes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with system and user attributes")]
pub struct Attributes {
    /// The attributes that the instance acts on. It is written first: see [`crate::redact`].
    #[serde(default)]
    pub system: System,
    /// The user's own attributes, which are only recorded.
    #[serde(default, skip_serializing_if = "Object::is_empty")]
    pub user: Object,
}

/// `attributes.system`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, expecting = "an object of system attributes")]
pub struct System {
    /// The time limit in seconds; 0 for none.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "whole_if_possible")]
    pub duration: Option<f64>,
    /// The tasks' environment. Only J has it: it is removed from the jobspec that is stored and passed on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Environment>,
    /// The tasks' working directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<ByteString>,
    /// The queue (RFC 33).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// The account that is charged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bank: Option<String>,
    /// The project that the job belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    /// Which nodes may be used (RFC 31).
    #[serde(skip_serializing_if = "Constraint::is_any", deserialize_with = "null_as_default")]
    pub constraints: Constraint,
    /// Ours: the part of `constraints` that the job's queue added. Only the instance sets it, and only if the job is
    /// in a named queue and has constraints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_constraints: Option<Constraint>,
    /// The conditions that must be met before the job is scheduled (RFC 26).
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "null_as_default")]
    pub dependencies: Vec<Dependency>,
    /// Ours: how many more attempts may follow a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<u16>,
    /// Ours: how many seconds the job waits before such an attempt.
    #[serde(
        rename = "retry-delay",
        skip_serializing_if = "Option::is_none",
        serialize_with = "whole_if_possible"
    )]
    pub retry_delay: Option<f64>,
    /// Ours: the failures that are retried, unless all are.
    #[serde(rename = "retry-on", skip_serializing_if = "Option::is_none")]
    pub retry_on: Option<RetryCauses>,
    /// Ours: how the job's limits grow after they have ended an attempt.
    #[serde(rename = "retry-grow", skip_serializing_if = "Option::is_none")]
    pub retry_grow: Option<RetryGrowth>,
    /// Ours: whether the job runs again when the instance has cut an attempt short.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeue: Option<bool>,
    /// Ours: true if `requeue` is the default of the job's queue, and not its user's choice. The instance sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_requeue: Option<bool>,
    /// The job's name and other labels.
    #[serde(skip_serializing_if = "is_default")]
    pub job: JobAttributes,
    /// Settings for the job shell.
    #[serde(skip_serializing_if = "is_default")]
    pub shell: ShellAttributes,
    /// Settings for the execution service: `test` and `job_shell`.
    #[serde(skip_serializing_if = "Object::is_empty")]
    pub exec: Object,
    /// Files to create in the job's temporary directory (RFC 37).
    #[serde(skip_serializing_if = "Files::is_empty")]
    pub files: Files,
    /// Attributes that this instance does not act on. They are kept, with a warning at submission.
    #[serde(flatten)]
    pub unknown: Object,
}

/// `attributes.system.job`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(expecting = "an object such as {\"name\": ...}")]
pub struct JobAttributes {
    /// The name, if the user gave one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Other labels.
    #[serde(flatten)]
    pub other: Object,
}

/// `attributes.system.shell`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(expecting = "an object such as {\"options\": ...}")]
pub struct ShellAttributes {
    /// The options of `-o`, which stay untyped here because a site may run a shell of its own.
    #[serde(default, skip_serializing_if = "Object::is_empty")]
    pub options: Object,
    /// Other settings.
    #[serde(flatten)]
    pub other: Object,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Writes 90 seconds as `90`, which scripts can compare, and not as `90.0`.
fn whole_if_possible<S: Serializer>(seconds: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
    match *seconds {
        Some(seconds) if f64::from(seconds as u32) == seconds => serializer.serialize_u32(seconds as u32),
        other => other.serialize(serializer),
    }
}

/// Reads `null` as if the field were absent.
pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
