// SPDX-License-Identifier: MPL-2.0
//! The failures among all the jobs of an instance.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_format::ArrayId;
use ferroflux_job::{Exception, JobResult, Outcome, Severity, State};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, JobInfo, Wanted};

use super::Failures;
use crate::Client;

/// The result of [`Client::failures`].
#[derive(Debug)]
pub struct InstanceFailures {
    /// The jobs that did not complete.
    pub failures: Failures,
    /// How many jobs there are, in any state.
    pub total: u64,
    /// The array that has all those failures, if there is one.
    pub array: Option<ArrayId>,
}

impl Client {
    /// The jobs of the instance that have ended so far without completing. Jobs that are purged, replaced, or left out
    /// of their array do not count.
    pub fn failures(&mut self) -> Result<InstanceFailures, Error> {
        // `flux run` returns while its job is still in CLEANUP, so that state counts as ended too.
        let results = [JobResult::Failed, JobResult::Timeout, JobResult::Canceled];
        let filter = JobFilter {
            constraint: JobConstraint::Or(vec![
                JobConstraint::States(State::Cleanup.into()),
                JobConstraint::Results(results.into_iter().collect()),
            ]),
            ..JobFilter::default()
        };
        let mut candidates = Vec::new();
        self.fetch_job_pages(Wanted::Filter(filter), false, |page| {
            candidates.extend(page.iter().map(|job| (job.id, job.array, outcome_of(job))));
            Ok::<_, Error>(())
        })?;
        let ids: Vec<_> = candidates.iter().map(|&(id, ..)| id).collect();
        let superseded = self.superseded(&ids)?;
        let (mut failures, mut arrays) = (Failures::default(), BTreeSet::new());
        for (id, array, outcome) in candidates {
            let outcome = match outcome {
                _ if superseded.contains(&id) => continue,
                Some(outcome) => outcome,
                None => {
                    let job = self.job_record(id)?;
                    if !matches!(job.state(), State::Cleanup | State::Inactive) || job.will_run_again() {
                        continue;
                    }
                    job.outcome()
                }
            };
            if !outcome.is_success() {
                arrays.insert(array);
                failures.add(id, outcome);
            }
        }
        Ok(InstanceFailures {
            failures,
            total: self
                .job_stats()?
                .all
                .job_states
                .total
                .saturating_sub(superseded.len() as u64),
            array: arrays.pop_first().flatten().filter(|_| arrays.is_empty()),
        })
    }
}

/// The outcome of a job that did not complete, if it is inactive. Of another user's job, a listing may have only the
/// result.
fn outcome_of(job: &JobInfo) -> Option<Outcome> {
    let is_fatal = job.exception_severity == Some(Severity::FATAL);
    let kind = match job.result? {
        JobResult::Canceled => Some(Exception::CANCEL),
        JobResult::Timeout => Some(Exception::TIMEOUT),
        JobResult::Failed | JobResult::Completed => job.exception_type.as_deref().filter(|_| is_fatal),
    };
    let note = job.exception_note.as_deref().unwrap_or_default();
    Some(Outcome {
        status: job.waitstatus,
        exception: kind.map(|kind| Arc::new(Exception::fatal(kind, note))),
    })
}
