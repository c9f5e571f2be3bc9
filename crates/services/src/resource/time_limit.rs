// SPDX-License-Identifier: MPL-2.0
//! When the instance ends: with the job that encloses it, after `flux start -t`, or with a job of Slurm or PBS.
//!
//! The earliest of these is the inventory's expiration, and no job gets resources beyond it. But the end of a batch
//! job may be out of date, and the batch system enforces it anyway. So it is withdrawn just before it would kill a job.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_format::clock::ClockStep;
use ferroflux_format::duration::Fsd;
use ferroflux_service::{Level, Setup};
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::{BATCH_JOB, BATCH_JOB_END, Shutdown, TIME_LIMIT};

use super::batch_job::BatchJob;
use super::{Cx, ResourceService};

/// How long before the end of a batch job it is withdrawn. The running jobs must have heard of that by the end.
const WITHDRAWAL: Duration = Duration::from_secs(3);
/// The time between two questions to the batch system is a tenth of the time left, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The shutdown follows the instance's own limit by this much, so that running jobs end with a timeout.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct TimeLimit {
    /// The expiration that came with the resources, or from the owner.
    given: Option<Timestamp>,
    /// The limit of `flux start -t`, and its end on the steady clock.
    own: Option<(Duration, Timestamp)>,
    batch_job: Option<BatchJob>,
    /// The last known end of that job, also once it has been withdrawn.
    batch_end: Option<Timestamp>,
}

impl TimeLimit {
    pub fn new(setup: &Setup) -> Result<TimeLimit, Error> {
        let attribute = |name| setup.attributes.get(name).map(String::as_str);
        let time = |name| Some(Timestamp::from_secs_f64(attribute(name)?.parse().ok()?));
        let limit = attribute(TIME_LIMIT).map(str::parse::<Fsd>).transpose();
        let limit = limit.map_err(|error| Error::invalid(error).context(TIME_LIMIT))?;
        let batch_job = attribute(BATCH_JOB).filter(|job| *job != "none").map(str::parse);
        let batch_job = batch_job
            .transpose()
            .map_err(|error| Error::invalid(error).context(BATCH_JOB))?
            // A nested instance has its end from the enclosing one, which follows the batch job.
            .filter(|_| setup.enclosing_job.is_none() && !setup.is_in_recovery());
        let own = limit.and_then(Fsd::limit).zip(time("broker.starttime"));
        Ok(TimeLimit {
            given: None,
            own: own.map(|(limit, start)| (limit, start + limit)),
            batch_end: time(BATCH_JOB_END).filter(|_| batch_job.is_some()),
            batch_job,
        })
    }

    /// The end of the batch job, unless that is withdrawn at the wall time `now`.
    fn upcoming_batch_end(&self, now: Timestamp) -> Option<Timestamp> {
        self.batch_end.filter(|end| now + WITHDRAWAL < *end)
    }

    fn earliest(&self, cx: &Cx) -> Option<Timestamp> {
        let own = self.own.map(|(_, end)| cx.to_wall(end));
        let ends = [self.given, own, self.upcoming_batch_end(cx.wall_time())];
        ends.into_iter().flatten().min()
    }
}

/// Learns the end of the batch job, if there is one, before it runs `then`. No job may start earlier.
pub fn begin(service: &mut ResourceService, cx: &mut Cx, then: impl FnOnce(&mut ResourceService, &mut Cx) + 'static) {
    if let Some((limit, end)) = service.time_limit.own {
        cx.at(end + SHUTDOWN_DELAY, move |_, cx| {
            let cause = format_args!("the instance has reached its time limit of {}", Fsd(limit));
            cx.log(Level::Error, cause);
            cx.stream(Shutdown { loglevel: Some(0) }, |_, _, _| {});
        });
    }
    let Some(job) = service.time_limit.batch_job.clone() else {
        return then(service, cx);
    };
    cx.offload(
        move || job.ask_for_end(),
        |service, answer, cx| {
            if let Err(error) = &answer {
                cx.log(
                    Level::Warning,
                    format_args!("can't ask when the allocation ends: {error}"),
                );
            }
            on_answer(service, answer, cx);
            then(service, cx);
        },
    );
}

/// Takes the batch system's answer, and plans the next question. After an error the last known end stands.
fn on_answer(service: &mut ResourceService, answer: Result<Option<Timestamp>, String>, cx: &mut Cx) {
    if let Ok(end) = answer {
        service.time_limit.batch_end = end;
    }
    service.update_expiration(cx);
    let now = cx.wall_time();
    let pause = match service.time_limit.batch_end {
        // After the end it also grows, with the time that has passed.
        Some(end) => (end.since(now).max(now.since(end)) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        None => LONGEST_PAUSE,
    };
    cx.after(pause, |service, cx| {
        if let Some(job) = service.time_limit.batch_job.clone() {
            cx.offload(move || job.ask_for_end(), on_answer);
        }
    });
}

impl ResourceService {
    /// Adds the instance's own limits to the expiration that the inventory came with. The start calls it once.
    pub(super) fn limit_inventory(&mut self, cx: &mut Cx) {
        self.time_limit.given = self.inventory.resources.expiration;
        Arc::make_mut(&mut self.inventory.resources).expiration = self.time_limit.earliest(cx);
        self.plan_withdrawal(cx);
    }

    /// Takes a new expiration from the enclosing instance or from the owner.
    pub(super) fn set_given_expiration(&mut self, expiration: Option<Timestamp>, cx: &mut Cx) {
        self.time_limit.given = expiration;
        if !self.restored {
            Arc::make_mut(&mut self.inventory.resources).expiration = expiration;
        }
        self.update_expiration(cx);
    }

    /// Moves the ends with a jump of the wall clock, as the job manager moves those of the running jobs.
    pub(super) fn follow_clock_step(&mut self, step: ClockStep, cx: &mut Cx) {
        let limit = &mut self.time_limit;
        if limit.own.is_some() || limit.batch_end.is_some() {
            limit.batch_end = limit.batch_end.map(|end| step.apply(end));
            self.update_expiration(cx);
        }
    }

    fn update_expiration(&mut self, cx: &mut Cx) {
        let expiration = self.time_limit.earliest(cx);
        if self.restored && expiration != self.inventory.resources.expiration {
            self.set_expiration(expiration, cx);
            self.plan_withdrawal(cx);
        }
    }

    fn plan_withdrawal(&self, cx: &mut Cx) {
        if let Some(end) = self.time_limit.upcoming_batch_end(cx.wall_time()) {
            cx.at(cx.to_steady(end - WITHDRAWAL), Self::update_expiration);
        }
    }
}
