// SPDX-License-Identifier: MPL-2.0
//! The programs that a job runs (RFC 14).

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{ByteString, Environment, Object};

/// One command, and how many copies of it run on which slots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a task: an object with a command, a slot and a count"
)]
pub struct Task {
    /// The program and its arguments.
    pub command: Vec<ByteString>,
    /// The label of the slots that it runs on.
    pub slot: String,
    /// How many copies run.
    pub count: TaskCount,
    /// How the copies are laid out over the slots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distribution: Option<String>,
    /// Settings for these tasks alone.
    #[serde(default, skip_serializing_if = "TaskAttributes::is_empty")]
    pub attributes: TaskAttributes,
}

/// How many copies of a command run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskCount {
    /// This many on each slot.
    PerSlot(u64),
    /// This many over all the slots.
    Total(u64),
    /// So many for each resource of a type inside the slots.
    PerResource {
        /// The type.
        #[serde(rename = "type")]
        kind: String,
        /// How many for each.
        count: u64,
    },
}

/// Settings for the copies of one command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskAttributes {
    /// Changes to the job's environment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Environment>,
    /// Everything else, which RFC 14 leaves free.
    #[serde(flatten)]
    pub other: Object,
}

impl Task {
    /// A task with no distribution or attributes.
    pub fn new(command: Vec<ByteString>, slot: &str, count: TaskCount) -> Task {
        Task {
            command,
            slot: slot.to_owned(),
            count,
            distribution: None,
            attributes: TaskAttributes::default(),
        }
    }
}

impl TaskAttributes {
    fn is_empty(&self) -> bool {
        self.environment.is_none() && self.other.is_empty()
    }
}

impl<'de> Deserialize<'de> for TaskCount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "an object with a type and a count")]
        struct PerResource {
            #[serde(rename = "type")]
            kind: String,
            count: u64,
        }

        #[derive(Deserialize)]
        #[serde(
            deny_unknown_fields,
            expecting = "an object with one of per_slot, total and per_resource"
        )]
        struct Fields {
            per_slot: Option<u64>,
            total: Option<u64>,
            per_resource: Option<PerResource>,
        }

        let Fields {
            per_slot,
            total,
            per_resource,
        } = Fields::deserialize(deserializer)?;
        match (per_slot, total, per_resource) {
            (Some(0), ..) | (_, Some(0), _) | (.., Some(PerResource { count: 0, .. })) => {
                Err(D::Error::custom("a count must be at least 1"))
            }
            (Some(count), None, None) => Ok(TaskCount::PerSlot(count)),
            (None, Some(count), None) => Ok(TaskCount::Total(count)),
            (None, None, Some(PerResource { kind, count })) => Ok(TaskCount::PerResource { kind, count }),
            _ => Err(D::Error::custom(
                "expected exactly one of per_slot, total and per_resource",
            )),
        }
    }
}
