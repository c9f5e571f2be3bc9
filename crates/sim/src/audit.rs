// SPDX-License-Identifier: MPL-2.0
//! The end of a run: once the faults have stopped, every job must end, and then the records are read and checked.
//!
//! The auditor is a user. It begins again whenever a request fails.

use std::collections::BTreeSet;
use std::time::Duration;

use ferroflux_format::{JobId, Rank};
use ferroflux_job::Urgency;
use ferroflux_wire::proto::job_list::{JobFilter, JobInfo, ListJobs};
use ferroflux_wire::proto::job_manager::{Drain, ListArrays};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::resource;
use ferroflux_wire::{Bytes, Errno, Error};

use crate::check::{self, Promise, Records, StoredJob};
use crate::faults::Fault;
use crate::plan::{FAULT_PERIOD, Script};
use crate::users::{COMMIT_LOG, commit_key};
use crate::world::World;

/// How long the jobs may take after the faults. That is more than a lease, and all of them one after another.
const DEADLINE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_millis(500);

impl World {
    pub fn plan_audit(&mut self) {
        self.after(FAULT_PERIOD, World::await_end_of_faults);
    }

    fn await_end_of_faults(&mut self) {
        if self.now <= self.faults.over_at {
            return self.at(self.faults.over_at + RETRY, World::await_end_of_faults);
        }
        self.note("the faults have stopped");
        self.stop_faults();
        self.history.is_closed = true;
        self.after(DEADLINE, |world| {
            let detail = format!("the jobs have not ended {} s after the last fault", DEADLINE.as_secs());
            world.violate(Promise::Progress, detail);
        });
        self.undrain_nodes();
        self.probe();
    }

    /// Puts the drained nodes back, as an administrator would. A drain may come late, so this repeats until the end.
    fn undrain_nodes(&mut self) {
        self.after(10 * RETRY, World::undrain_nodes);
        self.call(Rank::LEADER, resource::StatusGet, |world, status| {
            for (ranks, drained) in status.map(|status| status.drain).unwrap_or_default() {
                if let Some(rank) = ranks.ranks().find(|&rank| !world.may_be_drained(rank)) {
                    world.violate(
                        Promise::Drains,
                        format_args!("rank {rank} is drained: {}", drained.reason),
                    );
                }
                world.history.mark("node drained");
                let request = resource::Drain {
                    targets: ranks.to_string(),
                    reason: None,
                    mode: None,
                };
                world.call(Rank::LEADER, resource::Undrain(request), |_, _| {});
            }
        });
    }

    fn retry(&mut self, step: fn(&mut World), error: &Error) {
        self.note(format_args!("the auditor tries again: {error}"));
        self.after(RETRY, step);
    }

    /// Submits a job that needs everything, so that it ends only if no resource has leaked and every node works.
    fn probe(&mut self) {
        let script = self.history.add_script(Script::everywhere(&self.shape));
        self.submit_one(
            Rank::LEADER,
            script,
            Urgency::DEFAULT,
            move |world, result| match result {
                Ok(job) => {
                    world.accept(script, job);
                    world.drain();
                }
                Err(error) => world.retry(World::probe, &error),
            },
        );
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
        let list = ListJobs {
            filter: JobFilter::default(),
            attrs: ["state", "result", "attempts"].map(String::from).into(),
        };
        self.call(Rank::LEADER, list, |world, listed| match listed {
            Ok(listed) if listed.jobs.iter().all(|job| job.result.is_some()) => world.list_arrays(listed.jobs),
            Ok(_) => world.retry(World::drain, &Error::invalid("a job is listed as active")),
            Err(error) => world.retry(World::drain, &error),
        });
    }

    fn list_arrays(&mut self, jobs: Vec<JobInfo>) {
        self.call(Rank::LEADER, ListArrays::default(), |world, listed| match listed {
            Ok(listed) => {
                world.history.campaign.listed = listed.arrays;
                world.read(jobs);
            }
            Err(error) => world.retry(World::drain, &error),
        });
    }

    fn read(&mut self, listed: Vec<JobInfo>) {
        let (accepted, run) = (
            self.history.accepted.keys(),
            self.history.tasks.keys().map(|(id, _)| &id.job),
        );
        let jobs: BTreeSet<JobId> = accepted
            .chain(run)
            .copied()
            .chain(listed.iter().map(|job| job.id))
            .collect();
        let names = StoredJob::keys();
        let job_keys = jobs.iter().flat_map(|job| names.iter().map(|name| job.kvs_key(name)));
        let commit_keys = (0..self.history.commits).map(commit_key);
        let keys: ReadMany = [COMMIT_LOG.to_owned()]
            .into_iter()
            .chain(commit_keys)
            .chain(job_keys)
            .collect();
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

    fn judge(&mut self, ids: &BTreeSet<JobId>, listed: &[JobInfo], values: Vec<Option<Bytes>>) {
        let mut values = values.into_iter();
        let commit_log = values.next().flatten().unwrap_or_default();
        let commits = values.by_ref().take(self.history.commits as usize).collect();
        let mut jobs = Vec::new();
        for &id in ids {
            let found = StoredJob::keys()
                .into_iter()
                .zip(&mut values)
                .filter_map(|(key, value)| Some((key, value?)));
            let job = StoredJob {
                id,
                values: found.collect(),
                listed: listed.iter().find(|it| it.id == id).cloned(),
            };
            if self.trace.is_some() {
                for (key, value) in &job.values {
                    self.note(format_args!("{key} of {id}:\n{}", String::from_utf8_lossy(value)));
                }
            }
            jobs.push(job);
        }
        match check::records(
            &Records {
                commit_log,
                commits,
                jobs,
            },
            &mut self.history,
            &self.shape,
        ) {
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
