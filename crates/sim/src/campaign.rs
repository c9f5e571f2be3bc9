// SPDX-License-Identifier: MPL-2.0
//! A user with an array: they submit it in two batches, change its limit, wait for it, and run its jobs again.
//!
//! Each rerun is sent twice at once, from any ranks and whatever the state of the job, since the instance must decide
//! which are allowed.

use std::time::Duration;

use ferroflux_format::{JobId, Rank, Timestamp};
use ferroflux_job::{ArrayBounds, MaxFails, Urgency};
use ferroflux_jobspec::Slots;
use ferroflux_wire::proto::ingest::SubmitBatch;
use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArraySubmission, ArrayTarget, CloseArray, OpenArray, Placement, SetArrayBounds, SubmissionKey,
};

use crate::plan::{FAULT_PERIOD, Script};
use crate::world::World;

/// What the user of the run's one array has asked for, and was told.
#[derive(Default)]
pub struct Campaign {
    /// The bounds that it was submitted with.
    pub bounds: ArrayBounds,
    /// The other `max-running` that the user asked for, and when that was answered.
    pub change: Option<(u32, Option<Timestamp>)>,
    /// The jobs whose ids the user was given.
    jobs: Vec<JobId>,
    /// The arrays that the auditor found.
    pub listed: Vec<ArrayInfo>,
}

impl World {
    pub fn plan_campaign(&mut self) {
        if self.dice.one_in(2) {
            return;
        }
        let bounds = ArrayBounds {
            max_running: self.dice.pick(&[None, Some(1), Some(1), Some(2)]),
            max_fails: self.dice.pick(&[None, None, Some(0), Some(1)]).map(MaxFails::Count),
        };
        self.history.campaign.bounds = bounds;
        let submission = ArraySubmission {
            key: SubmissionKey(1),
            target: ArrayTarget::New,
            bounds,
        };
        self.act_within(FAULT_PERIOD / 3, move |world, rank| {
            // The connection of this request closes with its answer, so the submitter seems to have died.
            if world.dice.one_in(6) {
                world.call(rank, OpenArray(submission), |_, _| {});
            }
            world.add_elements(rank, submission, move |world| {
                world.act_within(FAULT_PERIOD / 10, move |world, rank| {
                    world.add_elements(rank, submission, move |world| {
                        let is_complete = true;
                        world.call(
                            rank,
                            CloseArray {
                                submission,
                                is_complete,
                            },
                            |_, _| {},
                        );
                    });
                });
            });
        });
        self.act_within(FAULT_PERIOD, World::change_limit);
        self.act_within(FAULT_PERIOD, World::submit_dependent);
        for _ in 0..6 {
            self.act_within(FAULT_PERIOD, World::rerun);
        }
    }

    fn act_within(&mut self, time: Duration, action: impl FnOnce(&mut World, Rank) + 'static) {
        let delay = self.dice.up_to(time);
        self.after(delay, |world| world.connect(action));
    }

    /// Small and short jobs, so that several could run at once, and some have ended when a rerun comes.
    fn draw_element(&mut self) -> Script {
        Script {
            slots: Slots::default(),
            work: self.dice.millis(20..=600),
            extra_first_work: Duration::ZERO,
            limit: None,
            exit_code: self.dice.pick(&[0, 1]),
            ..Script::draw(&self.shape, &mut self.dice)
        }
    }

    fn add_elements(&mut self, rank: Rank, submission: ArraySubmission, then: impl FnOnce(&mut World) + 'static) {
        let scripts = (0..self.dice.number(1..=3)).map(|_| self.draw_element()).collect();
        let batch = SubmitBatch {
            array: Some(submission),
            ..Default::default()
        };
        self.submit_batch(rank, batch, scripts, Urgency::DEFAULT, |world, accepted| {
            world.history.campaign.jobs.extend(accepted);
            then(world);
        });
    }

    fn any_element(&mut self) -> Option<JobId> {
        let jobs = &self.history.campaign.jobs;
        (!jobs.is_empty()).then(|| self.dice.pick(jobs))
    }

    fn change_limit(&mut self, rank: Rank) {
        let Some(id) = self.any_element() else { return };
        let limit = self.dice.number(1..=3);
        self.history.campaign.change = Some((limit, None));
        let bounds = ArrayBounds {
            max_running: Some(limit),
            max_fails: None,
        };
        self.call(rank, SetArrayBounds { id, bounds }, move |world, result| {
            world.note(format_args!("max-running={limit} gives {result:?}"));
            world.history.campaign.change = Some((limit, result.is_ok().then_some(world.now)));
        });
    }

    fn submit_dependent(&mut self, rank: Rank) {
        let Some(id) = self.any_element() else { return };
        let script = Script {
            after_array: Some(id),
            ..self.draw_element()
        };
        self.submit_batch(rank, SubmitBatch::default(), vec![script], Urgency::DEFAULT, |_, _| {});
    }

    /// Tries to replace a job of the array, or now and then any job.
    fn rerun(&mut self, rank: Rank) {
        let old = if self.dice.one_in(5) {
            self.history.accepted.keys().next().copied()
        } else {
            self.any_element()
        };
        let Some(old) = old else { return };
        for rank in [rank, self.any_rank()] {
            let placements = vec![Placement {
                replaces: Some(old),
                ..Placement::default()
            }];
            let (batch, script) = (
                SubmitBatch {
                    placements,
                    ..Default::default()
                },
                self.draw_element(),
            );
            let is_element = self.history.campaign.jobs.contains(&old);
            self.submit_batch(rank, batch, vec![script], Urgency::DEFAULT, move |world, accepted| {
                if is_element {
                    world.history.campaign.jobs.extend(accepted);
                }
            });
        }
    }
}
