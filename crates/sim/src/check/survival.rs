// SPDX-License-Identifier: MPL-2.0
//! The record of an attempt says what its tasks did, and it fails only for a cause: its user, its time limit, or a fault that
//! no promise covers.

use std::ops::Range;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::{Exception, WaitStatus};

use super::record::{self, Attempt, Job};
use super::{Promise, Violation};
use crate::history::{FaultEffect, Harm, History, Task};
use crate::plan::Shape;

/// How long news and orders may take while no fault delays them.
const SLACK: Duration = Duration::from_millis(250);
/// How long brokers may take to be back together after a fault is over.
const RECOVERY: Duration = Duration::from_secs(5);

pub fn job(job: &Job, history: &mut History, shape: &Shape) -> Result<(), Violation> {
    for (time, exception) in record::exceptions(&job.events) {
        let is_waiting = job
            .attempts
            .iter()
            .all(|attempt| !(attempt.began()..=attempt.ended()).contains(&time));
        if is_waiting && !(exception.kind == Exception::CANCEL && history.cancels.contains_key(&job.id)) {
            let detail = format!("job {}: {} while it waits: {}", job.id, exception.kind, exception.note);
            return Err(Violation::new(Promise::Survival, detail));
        }
    }
    for attempt in &job.attempts {
        let case = Case {
            attempt,
            history,
            shape,
            tasks: history.tasks_of(attempt.id).collect(),
        };
        let broken = |cause| Violation::new(Promise::Survival, format_args!("job {}: {cause}", attempt.id));
        for mark in case.judge().map_err(broken)? {
            history.mark(mark);
        }
    }
    Ok(())
}

/// The record of one attempt, and the facts that it is compared with.
struct Case<'a> {
    attempt: &'a Attempt,
    history: &'a History,
    shape: &'a Shape,
    tasks: Vec<&'a Task>,
}

impl Case<'_> {
    /// Checks the attempt, and gives the rare situations that it was in.
    fn judge(&self) -> Result<Vec<&'static str>, String> {
        let mut has_failed = false;
        for (time, exception) in self.attempt.exceptions() {
            self.check_exception(time, exception)?;
            has_failed |=
                ![Exception::CANCEL, Exception::TIMEOUT].contains(&&*exception.kind) && !self.is_by_request(exception);
        }
        let ending = self.attempt.ending_exception();
        let is_damaged = has_failed || ending.is_some() && (self.may_fail() || self.was_away_too_long(Timestamp::MAX));
        // A cancel does not wait for room on a full disk, and drops the output that can't be stored.
        let is_canceled = self
            .attempt
            .exceptions()
            .any(|(_, exception)| exception.kind == Exception::CANCEL);
        let was_full = |time: &Range<Timestamp>| time.start <= self.attempt.ended() && self.attempt.began() <= time.end;
        self.check_output(is_damaged || (is_canceled && self.history.full_disk_times.iter().any(was_full)))?;
        if !is_damaged {
            self.check_status(ending.is_some())?;
            self.check_limit()?;
            self.check_usage()?;
        }
        let outlasts = |fault: &FaultEffect| {
            self.tasks
                .iter()
                .any(|task| (task.started..end_of(task)).contains(&fault.from))
        };
        let marks = [
            (
                "job outlasted a broker",
                ending.is_none() && self.faults(Harm::Absence).any(outlasts),
            ),
            (
                "job timed out",
                ending.is_some_and(|exception| exception.kind == Exception::TIMEOUT),
            ),
            (
                "job canceled",
                ending.is_some_and(|exception| exception.kind == Exception::CANCEL),
            ),
            ("job failed by a fault", has_failed),
        ];
        Ok(marks
            .into_iter()
            .filter_map(|(mark, is_reached)| is_reached.then_some(mark))
            .collect())
    }

    /// Whether an exception is the one with which a user requeues the job.
    fn is_by_request(&self, exception: &Exception) -> bool {
        exception.kind == "requeue" && self.history.requeues.contains_key(&self.attempt.id.job)
    }

    /// The use in a `requeue` event is that of the attempt's own tasks.
    fn check_usage(&self) -> Result<(), String> {
        let Some((_, requeue)) = self.attempt.requeue().filter(|_| self.ran_everywhere()) else {
            return Ok(());
        };
        let used = self.history.usage_of(self.attempt.id);
        if requeue.usage != Some(used) {
            return Err(format!("its tasks used {used:?}, and {:?} is recorded", requeue.usage));
        }
        Ok(())
    }

    /// The faults of a kind on the job's nodes.
    fn faults(&self, harm: Harm) -> impl Iterator<Item = &FaultEffect> {
        let ranks = self.attempt.resources.ranks();
        self.history
            .effects
            .iter()
            .filter(move |fault| fault.harm == harm && !fault.ranks.is_disjoint(ranks))
    }

    /// Whether such a fault, or the time that it takes to get over it, fell between two times.
    fn suffered(&self, harm: Harm, from: Timestamp, until: Timestamp, recovery: Duration) -> bool {
        self.faults(harm)
            .any(|fault| fault.from <= until && from.since(fault.until) <= recovery)
    }

    fn may_fail(&self) -> bool {
        self.suffered(Harm::Failure, self.attempt.began(), self.attempt.ended(), RECOVERY)
            || self.history.failed_launches.contains_key(&self.attempt.id)
    }

    /// Whether one of its nodes may have been away for longer than the instance waits, by some time.
    fn was_away_too_long(&self, by: Timestamp) -> bool {
        let Some(timeout) = self.shape.longest_absence() else {
            return false;
        };
        let (alloc, by) = (self.attempt.began(), by.min(self.attempt.ended()));
        self.faults(Harm::Absence).any(|fault| {
            // Nothing counts the time for which a launched instance is away as a whole.
            let counts = !self.shape.is_launched || !fault.ranks.contains(0);
            counts && fault.from + timeout <= by && alloc.since(fault.until) <= RECOVERY
        })
    }

    /// Whether a broker was stalled for longer than the instance waits, before the attempt could be launched there.
    fn was_stalled_too_long(&self, by: Timestamp) -> bool {
        let Some(timeout) = self.shape.longest_absence() else {
            return false;
        };
        self.tasks.is_empty()
            && self
                .faults(Harm::Delay)
                .any(|fault| fault.from + timeout <= by && by <= fault.until)
    }

    fn check_exception(&self, time: Timestamp, exception: &Exception) -> Result<(), String> {
        let has_cause = match &*exception.kind {
            Exception::TIMEOUT => self.may_time_out(time),
            Exception::CANCEL if self.history.cancels.contains_key(&self.attempt.id.job) => true,
            _ if self.is_by_request(exception) => true,
            "node-failure" if self.was_away_too_long(time) || self.was_stalled_too_long(time) => true,
            _ => self.may_fail(),
        };
        if has_cause {
            Ok(())
        } else {
            Err(format!("{} without cause: {}", exception.kind, exception.note))
        }
    }

    /// A job whose tasks had all ended in time must not, even if its brokers were away when the limit passed.
    fn may_time_out(&self, time: Timestamp) -> bool {
        let Some(limit) = self.attempt.resources.expiration.filter(|limit| *limit <= time) else {
            return false;
        };
        let end = self
            .tasks
            .iter()
            .map(|task| end_of(task))
            .max()
            .filter(|_| self.ran_everywhere());
        end.is_none_or(|end| end + SLACK >= limit || self.suffered(Harm::Delay, end, time, SLACK)) || self.may_fail()
    }

    fn ran_everywhere(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.len() == self.attempt.resources.node_count()
    }

    /// A task is told to end at its job's limit. A job that waited for its start may be given that time back.
    fn check_limit(&self) -> Result<(), String> {
        let (Some(limit), Some(alloc)) = (self.attempt.resources.expiration, self.attempt.resources.starttime) else {
            return Ok(());
        };
        let started = self.tasks.iter().map(|task| task.started).max().unwrap_or(alloc);
        let limit = limit + started.since(alloc);
        let told = self
            .tasks
            .iter()
            .map(|task| task.signalled.unwrap_or(end_of(task)))
            .max()
            .unwrap_or(limit);
        if told.since(limit) > SLACK && !self.suffered(Harm::Delay, limit, told, SLACK) {
            return Err(format!("a task ran on for {:?} past the time limit", told.since(limit)));
        }
        Ok(())
    }

    fn check_status(&self, has_exception: bool) -> Result<(), String> {
        let recorded = self.attempt.status();
        if let Some(task) = self.tasks.iter().find(|task| self.attempt.ended() < end_of(task)) {
            return Err(format!("it ended while its task {} ran", task.number));
        }
        if !has_exception && (!self.ran_everywhere() || self.tasks.iter().any(|task| task.signalled.is_some())) {
            return Err("it has no exception, but not all of its tasks ran to their end".into());
        }
        let code = self
            .tasks
            .iter()
            .filter_map(|task| task.ended)
            .map(|(_, status)| status.exit_code())
            .max();
        match code.filter(|_| self.ran_everywhere()).map(WaitStatus::exited) {
            Some(status) if recorded != Some(status) => Err(format!("its status is {recorded:?}, and not {status:?}")),
            _ => Ok(()),
        }
    }

    /// The output of a damaged job may lack its end, but has nothing twice or out of order.
    fn check_output(&self, is_damaged: bool) -> Result<(), String> {
        if let Some(number) = self
            .attempt
            .output
            .keys()
            .find(|&&it| self.tasks.iter().all(|task| task.number != it))
        {
            return Err(format!("it has output of task {number}, which never ran"));
        }
        for Task { number, output, .. } in &self.tasks {
            let recorded = self.attempt.output.get(number).map_or(&[][..], Vec::as_slice);
            if recorded != output && !(is_damaged && output.starts_with(recorded)) {
                let [written, recorded] = [output, recorded].map(String::from_utf8_lossy);
                return Err(format!(
                    "task {number} wrote {written:?}, and its output is {recorded:?}"
                ));
            }
        }
        Ok(())
    }
}

fn end_of(task: &Task) -> Timestamp {
    task.ended.map_or(Timestamp::MAX, |(time, _)| time)
}
