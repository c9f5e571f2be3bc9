// SPDX-License-Identifier: MPL-2.0
//! Job exceptions and their severity (RFC 21).

use std::fmt;
use std::str::FromStr;

use ferroflux_format::UserId;
use serde::{Deserialize, Serialize};

use crate::{NodeFault, RequeueCause, WaitStatus};

/// The error for a value that is not a severity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("severity must be a number from 0 (fatal) to 7, not {0:?}")]
pub struct BadSeverity(String);

/// How severe an exception is, from 0, which ends the job, to 7.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "i64", try_from = "i64")]
pub struct Severity(u8);

impl Severity {
    /// The job ends.
    pub const FATAL: Self = Self(0);
    /// The attempt ends, and the job runs again.
    pub const REQUEUE: Self = Self(1);
    /// Something failed, but the job goes on.
    pub const CRITICAL: Self = Self(2);
    /// The least severe.
    pub const LEAST: Self = Self(7);

    /// The number.
    pub const fn get(self) -> u8 {
        self.0
    }
}

impl From<Severity> for i64 {
    fn from(severity: Severity) -> Self {
        severity.0.into()
    }
}

impl TryFrom<i64> for Severity {
    type Error = BadSeverity;

    fn try_from(number: i64) -> Result<Self, BadSeverity> {
        match u8::try_from(number) {
            Ok(number) if number <= Self::LEAST.0 => Ok(Self(number)),
            _ => Err(BadSeverity(number.to_string())),
        }
    }
}

impl FromStr for Severity {
    type Err = BadSeverity;

    fn from_str(text: &str) -> Result<Self, BadSeverity> {
        text.parse::<i64>()
            .map_err(|_| BadSeverity(text.to_owned()))?
            .try_into()
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The context of an `exception` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception {
    /// Its type, such as `cancel`, `timeout`, `exec` or `node-failure`.
    #[serde(rename = "type")]
    pub kind: String,
    /// How severe it is.
    pub severity: Severity,
    /// An explanation for people. It may be empty.
    #[serde(default)]
    pub note: String,
    /// Who raised it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub userid: Option<UserId>,
    /// The status that the job should finish with, if this is its first fatal exception.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_status: Option<WaitStatus>,
    /// An extension: set if the exception ends only the present attempt, and the job is to run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requeue: Option<RequeueCause>,
    /// An extension: with `requeue`, the nodes on which the launch failed. Later attempts of the job avoid them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_fault: Option<NodeFault>,
}

impl Exception {
    /// The type of the exception that cancels a job.
    pub const CANCEL: &str = "cancel";
    /// The type of the exception that ends a job at its time limit.
    pub const TIMEOUT: &str = "timeout";

    /// An exception that ends the job.
    pub fn fatal(kind: impl Into<String>, note: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            severity: Severity::FATAL,
            note: note.into(),
            userid: None,
            wait_status: None,
            node_fault: None,
            requeue: None,
        }
    }

    /// Turns a fatal exception into one that ends only the present attempt.
    pub fn into_requeue(self, cause: RequeueCause) -> Self {
        Self {
            severity: Severity::REQUEUE,
            requeue: Some(cause),
            ..self
        }
    }

    /// The reverse of [`Exception::into_requeue`].
    pub fn into_fatal(self) -> Self {
        Self {
            severity: Severity::FATAL,
            requeue: None,
            ..self
        }
    }

    /// Whether it reports that the kernel has killed one of the job's processes for lack of memory. The job shell and
    /// `flux-imp` both say that in their note.
    pub fn is_out_of_memory(&self) -> bool {
        self.note.contains("killed for lack of memory")
    }

    /// Whether it ends the job.
    pub fn is_fatal(&self) -> bool {
        self.severity == Severity::FATAL
    }
}
