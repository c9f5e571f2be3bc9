// SPDX-License-Identifier: MPL-2.0
//! The jobs that did not complete, grouped by cause.
//!
//! Each cause has a count and a few sample jobs, and only those are looked up. So a report takes the same memory and
//! time however many jobs have failed.

mod instance;
mod last_line;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ferroflux_format::JobId;
use ferroflux_job::{Exception, JobResult, Outcome, WaitStatus};
use ferroflux_wire::proto::job_list::{JobInfo, Wanted};

pub use self::instance::InstanceFailures;
pub use self::last_line::LastLine;
use self::last_line::LastLineReader;
use crate::Client;

/// How many jobs of each cause are looked up.
const SAMPLES: usize = 20;
/// How many of those are given as examples.
const EXAMPLES: usize = 5;
/// How many causes are explained.
const CAUSES: usize = 8;
/// A longer input or line is cut.
const MAX_CHARACTERS: usize = 200;

/// Collects how jobs have ended, for a report on those that did not complete.
#[derive(Debug, Default)]
pub struct Failures {
    failed: u64,
    canceled: u64,
    by_cause: BTreeMap<Cause, Tally>,
}

/// The notes of exceptions are no part of this, since many name the job's own program, node or dependency.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Status(Option<WaitStatus>),
    Exception(String),
}

#[derive(Debug, Default)]
struct Tally {
    count: u64,
    /// The jobs with the lowest ids.
    samples: BTreeMap<JobId, Outcome>,
}

/// The jobs that ended with one exit status, or with one type of exception.
#[derive(Clone, Debug)]
pub struct FailureGroup {
    /// How many there are.
    pub count: u64,
    /// A few of them, by id. There is at least one, and those that differ in their messages are preferred.
    pub examples: Vec<FailedJob>,
}

/// A job that did not complete.
#[derive(Clone, Debug)]
pub struct FailedJob {
    /// The job.
    pub id: JobId,
    /// How it ended.
    pub outcome: Outcome,
    /// Its input and the number of its copy, if it has either.
    pub label: Option<String>,
    /// The last line of its standard error, if that can be read.
    pub last_line: Option<LastLine>,
}

impl Failures {
    /// Counts a job that has ended. Returns true if it is the first to fail for its cause.
    pub fn add(&mut self, id: JobId, outcome: Outcome) -> bool {
        match outcome.result() {
            JobResult::Completed => return false,
            JobResult::Canceled => self.canceled += 1,
            JobResult::Failed | JobResult::Timeout => self.failed += 1,
        }
        let cause = match &outcome.exception {
            Some(exception) => Cause::Exception(exception.kind.clone()),
            None => Cause::Status(outcome.status),
        };
        let tally = self.by_cause.entry(cause).or_default();
        tally.count += 1;
        tally.samples.insert(id, outcome);
        if tally.samples.len() > SAMPLES {
            tally.samples.pop_last();
        }
        tally.count == 1
    }

    /// How many jobs have failed or reached their time limit.
    pub fn failed(&self) -> u64 {
        self.failed
    }

    /// How many jobs were canceled.
    pub fn canceled(&self) -> u64 {
        self.canceled
    }

    /// The most common causes, with cancellations last. Details that cannot be read, as of a purged job, are left out.
    pub fn explain(&self, flux: &mut Client) -> Vec<FailureGroup> {
        let canceled = Cause::Exception(Exception::CANCEL.to_owned());
        let mut causes: Vec<_> = self.by_cause.iter().collect();
        causes.sort_by_key(|&(cause, tally)| (*cause == canceled, Reverse(tally.count)));
        let (reader, mut groups) = (LastLineReader::new(), Vec::new());
        for (_, tally) in causes.into_iter().take(CAUSES) {
            let ids = Wanted::Ids(tally.samples.keys().copied().collect());
            let listed = flux.fetch_jobs(ids, false).unwrap_or_default();
            let mut samples = Vec::new();
            for (&id, outcome) in &tally.samples {
                let job = listed.iter().find(|job| job.id == id);
                let has_run = outcome.status.is_some() && outcome.result() != JobResult::Canceled;
                samples.push(FailedJob {
                    id,
                    outcome: outcome.clone(),
                    label: job.and_then(label_of),
                    last_line: job.filter(|_| has_run).and_then(|job| reader.read(flux, job)),
                });
            }
            groups.push(FailureGroup {
                count: tally.count,
                examples: most_varied(samples),
            });
        }
        groups
    }
}

fn label_of(job: &JobInfo) -> Option<String> {
    let input = job.input.as_deref().map(shortened);
    let words: Vec<_> = input.into_iter().chain(job.cc.map(|cc| format!("cc={cc}"))).collect();
    (!words.is_empty()).then(|| words.join(" "))
}

/// Cuts a long text short.
fn shortened(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

impl FailedJob {
    /// The note of the exception that ended it, or else nothing.
    pub fn note(&self) -> &str {
        self.outcome.exception.as_ref().map_or("", |exception| &exception.note)
    }

    fn has_same_messages(&self, other: &FailedJob) -> bool {
        let [own, others] = [self, other].map(|job| job.last_line.as_ref().map(|line| &line.text));
        self.note() == other.note() && own == others
    }
}

/// Chooses the examples: first a job for each distinct message, then those that repeat one.
fn most_varied(samples: Vec<FailedJob>) -> Vec<FailedJob> {
    let (mut examples, mut repeats) = (Vec::<FailedJob>::new(), Vec::new());
    for job in samples {
        if examples.iter().any(|example| example.has_same_messages(&job)) {
            repeats.push(job);
        } else {
            examples.push(job);
        }
    }
    examples.append(&mut repeats);
    examples.truncate(EXAMPLES);
    examples.sort_by_key(|job| job.id);
    examples
}
