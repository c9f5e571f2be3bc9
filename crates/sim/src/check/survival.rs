// SPDX-License-Identifier: MPL-2.0
//! A job's record says what its tasks did, and it fails only for a cause: its user, its time limit, or a fault that
//! no promise covers.

use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::{Event, Exception, WaitStatus};

use super::record::Job;
use super::{Promise, Violation};
use crate::history::{Harm, History, Task, Upset};
use crate::plan::Shape;

/// How long news and orders may take while no fault delays them.
const SLACK: Duration = Duration::from_millis(250);
/// How long brokers may take to be back together after a fault is over.
const RECOVERY: Duration = Duration::from_secs(5);

pub fn job(job: &Job, history: &mut History, shape: &Shape) -> Result<(), Violation> {
    let case = Case { job, history, shape, tasks: history.tasks_of(job.id).collect() };
    let broken = |cause| Violation::new(Promise::Survival, format_args!("job {}: {cause}", job.id));
    let marks = case.judge().map_err(broken)?;
    marks.into_iter().for_each(|mark| history.mark(mark));
    Ok(())
}

struct Case<'a> {
    job: &'a Job,
    history: &'a History,
    shape: &'a Shape,
    tasks: Vec<&'a Task>,
}

impl Case<'_> {
    /// Gives the rare situations that the job was in.
    fn judge(&self) -> Result<Vec<&'static str>, String> {
        let fatal = self.job.exceptions().find(|(_, exception)| exception.is_fatal());
        let has_failed =
            self.job.exceptions().any(|(_, it)| ![Exception::CANCEL, Exception::TIMEOUT].contains(&&*it.kind));
        self.job.exceptions().try_for_each(|(time, exception)| self.check_exception(time, exception))?;
        let is_damaged = has_failed || fatal.is_some() && (self.is_ruined() || self.was_away_too_long(Timestamp::MAX));
        self.check_output(is_damaged)?;
        if !is_damaged {
            self.check_status(fatal.is_some())?;
            self.check_limit()?;
        }
        let outlasts = |upset: &Upset| self.tasks.iter().any(|task| (task.started..end_of(task)).contains(&upset.from));
        let marks = [
            ("job outlasted a broker", fatal.is_none() && self.upsets(Harm::Absence).any(outlasts)),
            ("job timed out", fatal.is_some_and(|(_, exception)| exception.kind == Exception::TIMEOUT)),
            ("job canceled", fatal.is_some_and(|(_, exception)| exception.kind == Exception::CANCEL)),
            ("job failed by a fault", has_failed),
        ];
        Ok(marks.into_iter().filter_map(|(mark, is_reached)| is_reached.then_some(mark)).collect())
    }

    /// The faults of a kind on the job's nodes.
    fn upsets(&self, harm: Harm) -> impl Iterator<Item = &Upset> {
        let ranks = self.job.resources.ranks();
        self.history.upsets.iter().filter(move |upset| upset.harm == harm && !upset.ranks.is_disjoint(ranks))
    }

    /// Whether such a fault, or the time that it takes to get over it, fell between two times.
    fn suffered(&self, harm: Harm, from: Timestamp, until: Timestamp, recovery: Duration) -> bool {
        self.upsets(harm).any(|upset| upset.from <= until && from.since(upset.until) <= recovery)
    }

    fn is_ruined(&self) -> bool {
        let (alloc, clean) = (self.job.time_of("alloc"), self.job.time_of("clean"));
        alloc.zip(clean).is_some_and(|(alloc, clean)| self.suffered(Harm::Ruin, alloc, clean, RECOVERY))
    }

    /// Whether one of its nodes may have been away for longer than the instance waits, by some time.
    fn was_away_too_long(&self, by: Timestamp) -> bool {
        let (Some(patience), Some(alloc)) = (self.shape.patience(), self.job.time_of("alloc")) else { return false };
        let by = by.min(self.job.time_of("clean").unwrap_or(by));
        self.upsets(Harm::Absence).any(|upset| {
            // Nothing counts the time for which a launched instance is away as a whole.
            let counts = !self.shape.is_launched || !upset.ranks.contains(0);
            counts && upset.from + patience <= by && alloc.since(upset.until) <= RECOVERY
        })
    }

    fn check_exception(&self, time: Timestamp, exception: &Exception) -> Result<(), String> {
        let has_cause = match &*exception.kind {
            Exception::TIMEOUT => self.may_time_out(time),
            Exception::CANCEL if self.history.cancels.contains_key(&self.job.id) => true,
            "node-failure" if self.was_away_too_long(time) => true,
            _ => self.is_ruined(),
        };
        has_cause.then_some(()).ok_or_else(|| format!("{} without cause: {}", exception.kind, exception.note))
    }

    /// A job whose tasks had all ended in time must not, even if its brokers were away when the limit passed.
    fn may_time_out(&self, time: Timestamp) -> bool {
        let Some(limit) = self.job.resources.expiration.filter(|limit| *limit <= time) else { return false };
        let end = self.tasks.iter().map(|task| end_of(task)).max().filter(|_| self.ran_everywhere());
        end.is_none_or(|end| end + SLACK >= limit || self.suffered(Harm::Delay, end, time, SLACK)) || self.is_ruined()
    }

    fn ran_everywhere(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.len() == self.job.resources.node_count()
    }

    /// A task is told to end at its job's limit. A job that waited for its start may be given that time back.
    fn check_limit(&self) -> Result<(), String> {
        let (Some(limit), Some(alloc)) = (self.job.resources.expiration, self.job.resources.starttime) else {
            return Ok(());
        };
        let started = self.tasks.iter().map(|task| task.started).max().unwrap_or(alloc);
        let limit = limit + started.since(alloc);
        let told = self.tasks.iter().map(|task| task.signalled.unwrap_or(end_of(task))).max().unwrap_or(limit);
        if told.since(limit) > SLACK && !self.suffered(Harm::Delay, limit, told, SLACK) {
            return Err(format!("a task ran on for {:?} past the time limit", told.since(limit)));
        }
        Ok(())
    }

    fn check_status(&self, has_exception: bool) -> Result<(), String> {
        let recorded = self.job.events.iter().find_map(|event| match event.event {
            Event::Finish(status) => Some(status),
            _ => None,
        });
        if let Some(task) = self.tasks.iter().find(|task| self.job.time_of("clean") < Some(end_of(task))) {
            return Err(format!("it ended while its task {} ran", task.number));
        }
        if !has_exception && (!self.ran_everywhere() || self.tasks.iter().any(|task| task.signalled.is_some())) {
            return Err("it has no exception, but not all of its tasks ran to their end".into());
        }
        let code = self.tasks.iter().filter_map(|task| task.ended).map(|(_, status)| status.exit_code()).max();
        match code.filter(|_| self.ran_everywhere()).map(WaitStatus::exited) {
            Some(status) if recorded != Some(status) => Err(format!("its status is {recorded:?}, and not {status:?}")),
            _ => Ok(()),
        }
    }

    /// The output of a damaged job may lack its end, but has nothing twice or out of order.
    fn check_output(&self, is_damaged: bool) -> Result<(), String> {
        if let Some(number) = self.job.output.keys().find(|&&it| self.tasks.iter().all(|task| task.number != it)) {
            return Err(format!("it has output of task {number}, which never ran"));
        }
        for Task { number, output, .. } in &self.tasks {
            let recorded = self.job.output.get(number).map_or(&[][..], Vec::as_slice);
            if recorded != output && !(is_damaged && output.starts_with(recorded)) {
                let [written, recorded] = [output, recorded].map(String::from_utf8_lossy);
                return Err(format!("task {number} wrote {written:?}, and its output is {recorded:?}"));
            }
        }
        Ok(())
    }
}

fn end_of(task: &Task) -> Timestamp {
    task.ended.map_or(Timestamp::MAX, |(time, _)| time)
}
