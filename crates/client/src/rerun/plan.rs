// SPDX-License-Identifier: MPL-2.0
//! Chooses the jobs of a rerun, and their order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::JobResult;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, Wanted};
use ferroflux_wire::proto::job_manager::ListArrays;

use super::old_job::{OldJob, WINDOW, read_key};
use super::order::{Awaited, WaitingJob, stages};
use super::{Rerun, RerunAnswer};
use crate::Client;
use crate::sign::this_user;

/// The type of the exception that ends a job whose dependency can never be met.
const UNMET_DEPENDENCY: &str = "dependency";
/// How many arrays one request asks about.
const ARRAYS_PER_REQUEST: usize = 4096;

/// This user's jobs that have ended without completing.
#[derive(Default)]
struct Unsuccessful {
    all: HashSet<JobId>,
    /// Those that failed for want of another.
    dependents: BTreeSet<JobId>,
}

impl Unsuccessful {
    fn list(flux: &mut Client) -> Result<Unsuccessful, Error> {
        let results = [JobResult::Failed, JobResult::Timeout, JobResult::Canceled];
        let filter = JobFilter {
            constraint: JobConstraint::And(vec![
                JobConstraint::Users([this_user()].into()),
                JobConstraint::Results(results.into_iter().collect()),
            ]),
            ..JobFilter::default()
        };
        let mut jobs = Unsuccessful::default();
        flux.fetch_job_pages(Wanted::Filter(filter), false, |page| {
            for job in page {
                jobs.all.insert(job.id);
                if job.exception_type.as_deref() == Some(UNMET_DEPENDENCY) {
                    jobs.dependents.insert(job.id);
                }
            }
            Ok::<_, Error>(())
        })?;
        Ok(jobs)
    }
}

impl Rerun {
    /// Finds those of `ids` that have ended without completing, and the jobs that failed only for want of them. A job
    /// that has been replaced stands for the latest in its place.
    pub fn plan(flux: &mut Client, ids: &[JobId]) -> Result<Rerun, Error> {
        // flux-core would take the new jobs as unrelated ones, and so could run a job again twice.
        flux.arrays(&ListArrays {
            ids: Some(Vec::new()),
            ..ListArrays::default()
        })?;
        let mut rerun = Rerun {
            jobs: Vec::new(),
            named: 0,
            stages: Vec::new(),
            replacements: flux.replacements(ids)?,
            answers: Vec::new(),
        };
        let named: BTreeSet<_> = ids.iter().map(|&id| rerun.latest(id)).collect();
        rerun.jobs = read_jobs(flux, &Vec::from_iter(named.iter().copied()), &mut rerun.answers)?;
        rerun.named = rerun.jobs.len();
        if rerun.named > 0 {
            let unsuccessful = Unsuccessful::list(flux)?;
            let mut others: Vec<_> = unsuccessful.dependents.difference(&named).copied().collect();
            let superseded = flux.superseded(&others)?;
            others.retain(|id| !superseded.contains(id));
            // One of these may be purged meanwhile, which is no failure of the rerun.
            rerun.jobs.extend(read_jobs(flux, &others, &mut Vec::new())?);
            rerun.look_up_replaced_targets(flux)?;
            rerun.keep_mended_dependents(flux, &unsuccessful.all)?;
            rerun.sort_into_stages();
        }
        Ok(rerun)
    }

    /// Learns which of the jobs that the dependencies name have been replaced.
    fn look_up_replaced_targets(&mut self, flux: &mut Client) -> Result<(), Error> {
        let mut targets = BTreeSet::new();
        for (awaited, _) in self.jobs.iter().flat_map(|job| &job.dependencies) {
            if let Awaited::Job(id) = *awaited {
                targets.insert(id);
            }
        }
        self.replacements.extend(flux.replacements(&Vec::from_iter(targets))?);
        Ok(())
    }

    /// A job with those of its dependencies that `counts` accepts, given what each names now and whether it was met.
    fn waiting(&self, job: &OldJob, counts: impl Fn(Awaited, bool) -> bool) -> WaitingJob {
        let mut awaits = Vec::new();
        for &(awaited, was_met) in &job.dependencies {
            let awaited = match awaited {
                Awaited::Job(id) => Awaited::Job(self.latest(id)),
                array => array,
            };
            if counts(awaited, was_met) {
                awaits.push(awaited);
            }
        }
        WaitingJob {
            id: job.id,
            array: job.array(),
            awaits,
        }
    }

    /// Drops the dependents that wait for no job of this rerun, or also for a failed job that is not part of it.
    fn keep_mended_dependents(&mut self, flux: &mut Client, unsuccessful: &HashSet<JobId>) -> Result<(), Error> {
        let failures = failures_in_awaited_arrays(flux, &self.jobs[self.named..])?;
        let is_obstacle = |awaited, was_met: bool| match awaited {
            Awaited::Job(id) => !was_met && unsuccessful.contains(&id),
            Awaited::Array(array) => !was_met && failures.get(&array).is_some_and(|&count| count > 0),
        };
        let mut waiting = Vec::with_capacity(self.jobs.len());
        for (position, job) in self.jobs.iter().enumerate() {
            let is_named = position < self.named;
            let job = self.waiting(job, |awaited, was_met| !is_named && is_obstacle(awaited, was_met));
            if is_named || !job.awaits.is_empty() {
                waiting.push(job);
            }
        }
        let chosen = stages(&waiting, failures).into_iter().flatten();
        let chosen: HashSet<_> = chosen.map(|position| waiting[position].id).collect();
        self.jobs.retain(|job| chosen.contains(&job.id));
        Ok(())
    }

    /// Puts each job after those that it depends on, since it needs their new ids.
    fn sort_into_stages(&mut self) {
        let ids: HashSet<_> = self.jobs.iter().map(|job| job.id).collect();
        let mut sizes = HashMap::new();
        for array in self.jobs.iter().filter_map(OldJob::array) {
            *sizes.entry(array).or_insert(0_u64) += 1;
        }
        let is_rerun = |awaited, _| match awaited {
            Awaited::Job(id) => ids.contains(&id),
            Awaited::Array(array) => sizes.contains_key(&array),
        };
        let waiting: Vec<_> = self.jobs.iter().map(|job| self.waiting(job, is_rerun)).collect();
        self.stages = stages(&waiting, sizes);
        // Two arrays that were resumed may wait for each other. Their jobs go last, and the instance judges them.
        let sorted: HashSet<_> = self.stages.iter().flatten().copied().collect();
        let rest = (0..self.jobs.len()).filter(|position| !sorted.contains(position));
        self.stages.push(rest.collect());
    }
}

/// Those of `ids` that can be run again. A job that cannot be read gets its answer.
fn read_jobs(flux: &mut Client, ids: &[JobId], answers: &mut Vec<RerunAnswer>) -> Result<Vec<OldJob>, Error> {
    let mut jobs = Vec::new();
    for ids in ids.chunks(WINDOW) {
        for (&old, eventlog) in ids.iter().zip(read_key(flux, ids, MAIN_LOG)?) {
            match eventlog.and_then(|eventlog| OldJob::from_eventlog(old, &eventlog)) {
                Ok(job) => jobs.extend(job),
                Err(error) => answers.push(RerunAnswer { old, new: Err(error) }),
            }
        }
    }
    Ok(jobs)
}

/// For each array that one of `jobs` depends on, how many of its jobs have ended without completing.
fn failures_in_awaited_arrays(flux: &mut Client, jobs: &[OldJob]) -> Result<HashMap<ArrayId, u64>, Error> {
    let mut failures = BTreeMap::new();
    for (awaited, _) in jobs.iter().flat_map(|job| &job.dependencies) {
        if let Awaited::Array(array) = *awaited {
            failures.insert(array, 0);
        }
    }
    let ids: Vec<_> = failures.keys().map(|array| array.0).collect();
    for ids in ids.chunks(ARRAYS_PER_REQUEST) {
        let request = ListArrays {
            ids: Some(ids.to_vec()),
            ..ListArrays::default()
        };
        for array in flux.arrays(&request)? {
            failures.insert(array.id, array.tallies.ended() - array.tallies.completed);
        }
    }
    Ok(failures.into_iter().collect())
}
