// SPDX-License-Identifier: MPL-2.0
//! Values that are computed from the fields of a job. Python's `JobInfo` has the same ones, and a test compares the two.

use ferroflux_format::Timestamp;
use ferroflux_job::{JobResult, Object, Priority, Severity, State, Urgency};

use super::{Annotations, AttemptSpan, JobInfo};

/// The return code of a job that was canceled before it ran.
const NEVER_RAN: i32 = -128;

impl JobInfo {
    /// Whether the job completed, once it is inactive.
    pub fn success(&self) -> Option<bool> {
        self.result.map(|result| result == JobResult::Completed)
    }

    /// Whether the job has had an exception. That it has had none is known only once it is inactive.
    pub fn exception_occurred(&self) -> Option<bool> {
        let has_one = self.exception_type.is_some();
        (has_one || self.state == State::Inactive).then_some(has_one)
    }

    /// The type and the note of the exception that ended it.
    pub fn fatal_exception(&self) -> Option<(&str, &str)> {
        if self.exception_severity != Some(Severity::FATAL) {
            return None;
        }
        Some((
            self.exception_type.as_deref()?,
            self.exception_note.as_deref().unwrap_or_default(),
        ))
    }

    /// The annotations as an object, which is empty if there are none.
    pub fn parse_annotations(&self) -> Object {
        self.annotations.as_ref().map(Annotations::parse).unwrap_or_default()
    }

    /// Its result if it has one, or else its state.
    pub fn status(&self) -> &'static str {
        self.result.map_or(self.state.name(), JobResult::name)
    }

    /// The short form of [`JobInfo::status`], such as `R` or `CD`.
    pub fn status_abbreviation(&self) -> &'static str {
        self.result.map_or(self.state.abbreviation(), JobResult::abbreviation)
    }

    /// For how many seconds its present or last attempt has run, as of `now`.
    pub fn runtime(&self, now: Timestamp) -> Option<f64> {
        Some(self.t_cleanup.unwrap_or(now).since(self.t_run?).as_secs_f64())
    }

    /// The seconds from `now` until its time limit, while it runs.
    pub fn time_remaining(&self, now: Timestamp) -> Option<f64> {
        let expiration = self.expiration?;
        (self.state == State::Run && expiration != Timestamp::ZERO).then(|| expiration.since(now).as_secs_f64())
    }

    /// The exit code of its shells, or the negated signal that killed them.
    pub fn returncode(&self) -> Option<i32> {
        match (self.waitstatus, self.result) {
            (Some(status), _) => Some(
                status
                    .signal()
                    .map_or(status.exit_code().into(), |signal| -i32::from(signal)),
            ),
            (None, Some(JobResult::Completed)) => Some(0),
            // Only another user's job fails with neither a status nor an exception to show.
            (None, _) if self.exception_severity.is_none() => None,
            (None, Some(JobResult::Canceled)) => Some(NEVER_RAN),
            (None, result) => result.map(|_| 1),
        }
    }

    /// Why it waits, in a few words, if that is known.
    ///
    /// The first four forms are flux-core's names for attributes of RFC 43, and scripts match on them. Any other reason
    /// is the scheduler's or the job manager's own, which job-list passes on as the annotation `sched.reason_pending`.
    pub fn wait_reason(&self) -> Option<String> {
        match self.state {
            State::Depend if !self.dependencies.is_empty() => Some(format!("depends:{}", self.dependencies.join(","))),
            State::Priority => Some("priority-wait".into()),
            State::Sched if self.urgency == Urgency::HOLD => Some("held".into()),
            State::Sched if self.priority == Some(Priority::HELD) => Some("priority-hold".into()),
            State::Sched => Some(
                self.parse_annotations()
                    .get("sched")?
                    .get("reason_pending")?
                    .as_str()?
                    .to_owned(),
            ),
            _ => None,
        }
    }

    /// When and where each of its attempts ran, from the first to the present one.
    pub fn attempt_spans(&self) -> impl Iterator<Item = AttemptSpan> {
        let present = self.t_run.map(|t_run| AttemptSpan {
            t_run,
            t_cleanup: self.t_cleanup,
            ranks: self.ranks.clone().unwrap_or_default(),
            nodelist: self.nodelist.clone().unwrap_or_default(),
            nnodes: self.nnodes.unwrap_or(0),
            ncores: self.ncores.unwrap_or(0),
        });
        self.past_attempts.iter().cloned().chain(present)
    }
}
