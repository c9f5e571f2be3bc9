// SPDX-License-Identifier: MPL-2.0
//! How a job ended: the status of its tasks and its first fatal exception (RFC 21).

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Exception, JobResult};

/// A status as POSIX `wait` reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WaitStatus(pub i32);

impl WaitStatus {
    /// The status of a process that exited with 0.
    pub const SUCCESS: Self = Self(0);

    /// The status of a process that exited with `code`.
    pub const fn exited(code: u8) -> Self {
        Self((code as i32) << 8)
    }

    /// The signal that killed the process, if one did.
    pub const fn signal(self) -> Option<u8> {
        match (self.0 & 0x7f) as u8 {
            0 => None,
            signal => Some(signal),
        }
    }

    /// The code that a shell would report: the exit code, or 128 plus the signal.
    pub const fn exit_code(self) -> u8 {
        match self.signal() {
            Some(signal) => 128 + signal,
            None => (self.0 >> 8) as u8,
        }
    }
}

impl fmt::Display for WaitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signal() {
            Some(signal) => write!(f, "was killed by signal {signal}"),
            None => write!(f, "exited with exit code {}", self.exit_code()),
        }
    }
}

/// How a job ended, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The status of the `finish` event. A job that never ran has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<WaitStatus>,
    /// The first fatal exception.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception: Option<Arc<Exception>>,
}

impl Outcome {
    /// The result of a job that is inactive.
    pub fn result(&self) -> JobResult {
        match self.exception.as_deref().map(|exception| exception.kind.as_str()) {
            Some(Exception::CANCEL) => JobResult::Canceled,
            Some(Exception::TIMEOUT | "timelimit") => JobResult::Timeout,
            None if self.status == Some(WaitStatus::SUCCESS) => JobResult::Completed,
            _ => JobResult::Failed,
        }
    }

    /// Whether the job completed.
    pub fn is_success(&self) -> bool {
        self.result() == JobResult::Completed
    }

    /// The code that a command which waited for the job exits with. It is 0 only for a job that completed.
    pub fn exit_code(&self) -> u8 {
        match self.status.map_or(0, WaitStatus::exit_code) {
            0 => u8::from(!self.is_success()),
            code => code,
        }
    }
}

impl fmt::Display for Outcome {
    /// Says why the job ended. The text may hold control characters from a user's note.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.exception, self.status) {
            (Some(exception), _) if exception.note.is_empty() => write!(f, "Fatal exception type={}", exception.kind),
            (Some(exception), _) => write!(f, "Fatal exception type={} {}", exception.kind, exception.note),
            (None, Some(status)) => match status.signal() {
                Some(signal) => write!(f, "task(s) killed by signal {signal}"),
                None => write!(f, "task(s) {status}"),
            },
            (None, None) => f.write_str("the job ended without running"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(status: Option<i32>, exception: Option<&str>) -> (JobResult, u8) {
        let exception = exception.map(|kind| Arc::new(Exception::fatal(kind, "")));
        let outcome = Outcome {
            status: status.map(WaitStatus),
            exception,
        };
        (outcome.result(), outcome.exit_code())
    }

    #[test]
    fn only_a_completed_job_exits_with_zero() {
        assert_eq!(outcome(Some(0), None), (JobResult::Completed, 0));
        assert_eq!(outcome(Some(3 << 8), None), (JobResult::Failed, 3));
        assert_eq!(outcome(Some(15), Some("cancel")), (JobResult::Canceled, 143));
        assert_eq!(outcome(Some(0), Some("timelimit")), (JobResult::Timeout, 1));
        assert_eq!(outcome(None, Some("alloc")), (JobResult::Failed, 1));
        assert_eq!(outcome(None, None), (JobResult::Failed, 1));
    }
}
