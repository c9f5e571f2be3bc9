// SPDX-License-Identifier: MPL-2.0
//! Replaying a workload log through the scheduler, to compare queue policies.
//!
//! Each core is a node of its own, so any free cores will do for a job. At each moment, the jobs that end are freed
//! and those that arrive are submitted, and then there is one pass.

mod trace;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, JobId, Timestamp, UserId, duration};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::{Children, Graph, ResourceSet};
use serde::Serialize;

use crate::{Account, AccountShare, Decision, QueuePolicy, SchedJob, SchedSettings, Scheduler};

pub use trace::{Trace, TraceError, TraceJob};

/// A job shorter than so many seconds counts as that long, so that a few tiny jobs don't decide the mean slowdown.
const SLOWDOWN_BOUND: f64 = 10.0;

/// The conditions under which a trace is replayed.
#[derive(Clone, Debug, Default)]
pub struct ReplayOptions {
    /// The queue policy.
    pub policy: QueuePolicy,
    /// Users whose jobs go before those of all others.
    pub favored_users: Vec<UserId>,
    /// Whether the scheduler is given each job's true run time as its estimate.
    pub exact_estimates: bool,
}

impl From<QueuePolicy> for ReplayOptions {
    fn from(policy: QueuePolicy) -> Self {
        ReplayOptions {
            policy,
            ..ReplayOptions::default()
        }
    }
}

/// How a policy did on a trace. Times are in seconds.
#[derive(Clone, Debug, Serialize)]
pub struct ReplayReport {
    /// The policy.
    pub policy: QueuePolicy,
    /// How many cores the machine has.
    pub cores: u32,
    /// How many jobs ran.
    pub jobs: usize,
    /// How many were left out.
    pub skipped: usize,
    /// The mean of max(1, (wait + run) / max(run, 10 s)).
    pub mean_bounded_slowdown: f64,
    /// How long jobs waited.
    pub wait: Waits,
    /// The part of the machine that was in use during the makespan, from 0 to 1.
    pub utilisation: f64,
    /// The time from the first submission to the last end.
    pub makespan: f64,
    /// The wait of each job, the shortest first.
    #[serde(skip)]
    pub waits: Vec<f64>,
}

/// The distribution of waiting times. A percentile is the wait of a real job: the nearest rank.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Waits {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Trace {
    /// Runs the jobs, and calls `started` for each.
    pub fn replay(&self, options: &ReplayOptions, started: impl FnMut()) -> ReplayReport {
        let starts = self.starts(options, started);
        let jobs = || self.jobs.iter().zip(&starts);
        let mut waits: Vec<f64> = jobs().map(|(job, start)| (start - job.submit).max(0.0)).collect();
        let slowdown = |(job, wait): (&TraceJob, _)| f64::max(1.0, (wait + job.run) / job.run.max(SLOWDOWN_BOUND));
        let count = self.jobs.len() as f64;
        let mean_bounded_slowdown = self.jobs.iter().zip(&waits).map(slowdown).sum::<f64>() / count;
        waits.sort_by(f64::total_cmp);
        let percentile = |percent: usize| waits[(waits.len() * percent).div_ceil(100) - 1];
        let [p50, p90, p99, max] = [50, 90, 99, 100].map(percentile);
        let makespan = jobs()
            .map(|(job, start)| start - self.jobs[0].submit + job.run)
            .fold(0.0, f64::max);
        let work: f64 = self.jobs.iter().map(|job| job.run * f64::from(job.cores)).sum();
        ReplayReport {
            policy: options.policy,
            cores: self.cores,
            jobs: self.jobs.len(),
            skipped: self.skipped(),
            mean_bounded_slowdown,
            wait: Waits {
                mean: waits.iter().sum::<f64>() / count,
                p50,
                p90,
                p99,
                max,
            },
            utilisation: work / (makespan * f64::from(self.cores)),
            makespan,
            waits,
        }
    }

    /// Runs the jobs, calls `started` for each, and returns when each one started.
    pub fn starts(&self, options: &ReplayOptions, mut started: impl FnMut()) -> Vec<f64> {
        let mut scheduler = self.scheduler(options);
        let mut arrivals = (0..)
            .map(JobId)
            .zip(&self.jobs)
            .map(|(id, job)| submission(id, job, options))
            .peekable();
        let mut ends: BinaryHeap<Reverse<(Timestamp, AttemptId)>> = BinaryHeap::new();
        let mut starts = vec![f64::INFINITY; self.jobs.len()];
        loop {
            let next = [
                arrivals.peek().map(|job| job.t_submit),
                ends.peek().map(|Reverse((end, _))| *end),
            ];
            let Some(now) = next.into_iter().flatten().min() else {
                return starts;
            };
            while let Some(&Reverse((_, id))) = ends.peek().filter(|Reverse((end, _))| *end == now) {
                scheduler.free(id);
                ends.pop();
            }
            while let Some(job) = arrivals.next_if(|job| job.t_submit == now) {
                scheduler.submit(job).expect("each job of a trace fits its machine");
            }
            scheduler.schedule(now, |decision| {
                // The machine never changes, so no job is denied.
                let Decision::Start(start) = decision else { return };
                started();
                let index = start.id.job.0 as usize;
                starts[index] = now.as_secs_f64();
                ends.push(Reverse((now + duration::saturating(self.jobs[index].run), start.id)));
            });
        }
    }

    fn scheduler(&self, options: &ReplayOptions) -> Scheduler {
        let one_core = Children {
            cores: Idset::single(0),
            gpus: Idset::new(),
        };
        let machine = ResourceSet::uniform(Idset::below(self.cores), Hostlist::new(), one_core)
            .expect("a trace has no more cores than a set may have ranks");
        let settings = SchedSettings {
            queue_policy: options.policy,
            ..SchedSettings::default()
        };
        let mut scheduler = Scheduler::new(&machine, Arc::new(Graph::flat(&machine)), settings);
        scheduler.set_up(machine.ranks(), true);
        for &user in &options.favored_users {
            scheduler.set_share(Account::of(user), AccountShare::MAX);
        }
        scheduler
    }
}

fn submission(id: JobId, job: &TraceJob, options: &ReplayOptions) -> SchedJob {
    let nodes = Resource {
        exclusive: Some(true),
        ..Resource::new(Resource::NODE, job.cores.into(), Vec::new())
    };
    let limit = duration::saturating(job.limit).max(std::time::Duration::from_micros(1));
    let demand = Arc::new(Demand {
        duration: Some(limit),
        ..Demand::new(vec![nodes])
    });
    SchedJob {
        id: AttemptId::first(id),
        account: Account::of(job.user),
        priority: 1,
        t_submit: Timestamp::from_secs_f64(job.submit),
        demand,
        estimate: options.exact_estimates.then(|| duration::saturating(job.run)),
        avoid: Idset::new(),
        last_resort: Idset::new(),
    }
}
