// SPDX-License-Identifier: MPL-2.0
//! The end of a run: once the faults have stopped, every job must end, and then the records are read and checked.
//!
//! The auditor is a user. It begins again whenever a request fails.

use std::collections::BTreeSet;
use std::time::Duration;

use ferroflux_format::{JobId, Rank};
use ferroflux_job::Urgency;
use ferroflux_wire::proto::job_list::{JobFilter, JobInfo, List};
use ferroflux_wire::proto::job_manager::Drain;
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::{Bytes, Errno, Error};

use crate::check::{self, Promise, Records, Stored};
use crate::faults::Fault;
use crate::plan::{STORM, Script};
use crate::users::{COMMIT_LOG, commit_key};
use crate::world::World;

/// How long the jobs may take after the faults. That is far more than all of them need, one after another.
const PATIENCE: Duration = Duration::from_secs(200);
const RETRY: Duration = Duration::from_millis(500);

const JOB_KEYS: [&str; 4] = ["eventlog", "jobspec", "R", "guest.output"];

impl World {
    pub fn plan_audit(&mut self) {
        self.after(STORM, World::await_calm);
    }

    fn await_calm(&mut self) {
        if self.now <= self.faults.over_at {
            return self.at(self.faults.over_at + RETRY, World::await_calm);
        }
        self.note("the faults have stopped");
        self.defuse();
        self.history.is_closed = true;
        self.after(PATIENCE, |world| {
            let detail = format!("the jobs have not ended {} s after the last fault", PATIENCE.as_secs());
            world.violate(Promise::Progress, detail);
        });
        self.probe();
    }

    fn retry(&mut self, step: fn(&mut World), error: &Error) {
        self.note(format_args!("the auditor tries again: {error}"));
        self.after(RETRY, step);
    }

    /// Submits a job that needs everything, so that it ends only if no resource has leaked and every node works.
    fn probe(&mut self) {
        let script = self.history.add_script(Script::everywhere(&self.shape));
        self.submit_one(Rank::LEADER, script, Urgency::DEFAULT, move |world, result| match result {
            Ok(job) => {
                world.accept(script, job);
                world.drain();
            }
            Err(error) => world.retry(World::probe, &error),
        });
    }

    /// Waits for the jobs. Some runs then lose power, so that what is read comes from the disk.
    fn drain(&mut self) {
        self.call(Rank::LEADER, Drain, |world, result| match result {
            Ok(_) if world.dice.one_in(6) => {
                world.strike(Fault::Blackout);
                world.drain();
            }
            Ok(_) => world.list(),
            Err(error) => world.retry(World::drain, &error),
        });
    }

    fn list(&mut self) {
        let list = List { filter: JobFilter::default(), attrs: vec!["state".into(), "result".into()] };
        self.call(Rank::LEADER, list, |world, listed| match listed {
            Ok(listed) if listed.jobs.iter().all(|job| job.result.is_some()) => world.read(listed.jobs),
            Ok(_) => world.retry(World::drain, &Error::invalid("a job is listed as active")),
            Err(error) => world.retry(World::drain, &error),
        });
    }

    fn read(&mut self, listed: Vec<JobInfo>) {
        let (accepted, run) = (self.history.accepted.keys(), self.history.tasks.keys().map(|(job, _)| job));
        let jobs: BTreeSet<JobId> = accepted.chain(run).copied().chain(listed.iter().map(|job| job.id)).collect();
        let job_keys = jobs.iter().flat_map(|job| JOB_KEYS.map(|key| job.kvs_key(key)));
        let commit_keys = (0..self.history.commits).map(commit_key);
        let keys: ReadMany = [COMMIT_LOG.to_owned()].into_iter().chain(commit_keys).chain(job_keys).collect();
        self.call(Rank::LEADER, keys, move |world, values| {
            let values = match values {
                Ok(values) => values.values.into_iter().map(optional).collect::<Result<Vec<_>, _>>(),
                Err(error) => return world.retry(World::drain, &error),
            };
            match values {
                Ok(values) => world.judge(&jobs, &listed, values),
                Err(error) => world.violate(Promise::Durability, error.context("the store cannot be read")),
            }
        });
    }

    fn judge(&mut self, jobs: &BTreeSet<JobId>, listed: &[JobInfo], values: Vec<Option<Bytes>>) {
        let mut values = values.into_iter();
        let commit_log = values.next().flatten().unwrap_or_default();
        let commits = values.by_ref().take(self.history.commits as usize).collect();
        let stored = |&id: &JobId| {
            let [eventlog, jobspec, resources, output] = JOB_KEYS.map(|_| values.next().flatten());
            let listed = listed.iter().find(|job| job.id == id).and_then(|job| job.result);
            Stored { id, eventlog, jobspec, resources, output, listed }
        };
        let records = Records { commit_log, commits, jobs: jobs.iter().map(stored).collect() };
        for job in &records.jobs {
            let text =
                |value: &Option<Bytes>| String::from_utf8_lossy(value.as_deref().unwrap_or_default()).into_owned();
            if self.trace.is_some() {
                let [eventlog, resources, output] = [&job.eventlog, &job.resources, &job.output].map(text);
                self.note(format_args!("the record of {}:\n{eventlog}{resources}\n{output}", job.id));
            }
        }
        match check::records(&records, &mut self.history, &self.shape) {
            Ok(()) => _ = self.verdict.get_or_insert(Ok(())),
            Err(violation) => self.violate(violation.promise, violation.detail),
        }
    }
}

/// A key that does not exist is no error.
fn optional(value: Result<Bytes, Error>) -> Result<Option<Bytes>, Error> {
    match value {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        other => other.map(Some),
    }
}
