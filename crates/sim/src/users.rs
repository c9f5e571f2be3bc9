// SPDX-License-Identifier: MPL-2.0
//! The users: they submit, cancel and requeue jobs and commit keys, on any rank, and note what they were told.
//!
//! One who finds no broker tries again. One whose request gets no answer does not, and may not count on it.

use std::time::Duration;

use ferroflux_format::{JobId, Rank};
use ferroflux_job::{Exception, Flags, Urgency};
use ferroflux_jobspec::{Environment, redact};
use ferroflux_sign::parts;
use ferroflux_wire::Error;
use ferroflux_wire::proto::ingest::{JobKind, Submit, SubmitBatch};
use ferroflux_wire::proto::job_manager::{Raise, RequeueJob};
use ferroflux_wire::proto::kvs::{Apply, Op};

use crate::check::Promise;
use crate::plan::{FAULT_PERIOD, OWNER, Script, ScriptId};
use crate::world::World;

/// Each commit adds its number to this key, as a line.
pub const COMMIT_LOG: &str = "commits.log";

/// Each commit also makes this key.
pub fn commit_key(number: u32) -> String {
    format!("commits.{number}")
}

const RECONNECT_DELAY: Duration = Duration::from_millis(300);

impl World {
    /// Plans what users do while faults strike.
    pub fn plan_users(&mut self) {
        for _ in 0..self.dice.number(2..=4) {
            let scripts: Vec<_> = (0..self.dice.number(1..=3))
                .map(|_| Script::draw(&self.shape, &mut self.dice))
                .collect();
            let delay = self.dice.up_to(FAULT_PERIOD * 2 / 3);
            self.after(delay, move |world| {
                world.connect(move |world, rank| world.submit(rank, scripts))
            });
        }
        for _ in 0..self.dice.number(1..=3) {
            let delay = self.dice.up_to(FAULT_PERIOD);
            self.after(delay, |world| world.connect(World::commit));
        }
        self.plan_campaign();
    }

    /// Acts on any rank, once it has found one that has a broker, or the audit has begun.
    pub fn connect(&mut self, action: impl FnOnce(&mut World, Rank) + 'static) {
        let rank = self.any_rank();
        if self.history.is_closed {
            return;
        }
        if self.is_open(rank) {
            action(self, rank);
        } else {
            self.after(RECONNECT_DELAY, |world| world.connect(action));
        }
    }

    /// Submits one job as flux-core's commands do, and several as ours do.
    fn submit(&mut self, rank: Rank, mut scripts: Vec<Script>) {
        scripts[0].after = self
            .history
            .accepted
            .keys()
            .next_back()
            .copied()
            .filter(|_| self.dice.one_in(4));
        let urgency = self
            .dice
            .pick(&[Urgency::DEFAULT, Urgency::DEFAULT, Urgency::DEFAULT, Urgency::EXPEDITE]);
        if let [script] = scripts[..] {
            let id = self.history.add_script(script);
            return self.submit_one(rank, id, urgency, move |world, result| world.take_verdict(id, result));
        }
        self.submit_batch(rank, SubmitBatch::default(), scripts, urgency, |_, _| {});
    }

    /// Fills `batch` with a job for each script, and sends it. `then` gets the jobs that are accepted.
    pub fn submit_batch(
        &mut self,
        rank: Rank,
        mut batch: SubmitBatch,
        scripts: Vec<Script>,
        urgency: Urgency,
        then: impl FnOnce(&mut World, Vec<JobId>) + 'static,
    ) {
        let ids: Vec<_> = scripts.iter().map(|&script| self.history.add_script(script)).collect();
        let environment = Environment::default();
        batch.opening = parts::opening(&redact::head(&environment), OWNER);
        for (index, (script, id)) in scripts.iter().zip(&ids).enumerate() {
            let body = redact::body(&script.jobspec(*id).to_json()).expect("a jobspec with a duration has a body");
            batch.kinds.push(JobKind {
                closing: parts::closing(&body),
                urgency,
                flags: Flags::NONE,
            });
            batch
                .jobs
                .push((index, parts::middle(&redact::variables(&environment, false))));
        }
        self.call(rank, batch, move |world, verdicts| {
            let mut accepted = Vec::new();
            match verdicts {
                Ok(verdicts) => {
                    for (id, verdict) in ids.into_iter().zip(verdicts.jobs) {
                        let verdict: Result<JobId, Error> = verdict.into();
                        accepted.extend(verdict.as_ref().ok());
                        world.take_verdict(id, verdict);
                    }
                }
                Err(error) => world.note(format_args!("{ids:?} were not accepted: {error}")),
            }
            then(world, accepted);
        });
    }

    pub fn submit_one(
        &mut self,
        rank: Rank,
        script: ScriptId,
        urgency: Urgency,
        then: impl FnOnce(&mut World, Result<JobId, Error>) + 'static,
    ) {
        let envelope = ferroflux_sign::wrap(&self.history.scripts[script.0].jobspec(script).to_json(), OWNER);
        self.call(
            rank,
            Submit {
                envelope,
                urgency,
                flags: Flags::NONE,
            },
            |world, accepted| {
                then(world, accepted.map(|accepted| accepted.id));
            },
        );
    }

    /// Notes that a user was given a job's id.
    pub fn accept(&mut self, script: ScriptId, job: JobId) {
        let details = self.history.scripts[script.0];
        self.note(format_args!("{job} ({}) is accepted: {script:?}, {details:?}", job.0));
        self.history.mark("job accepted");
        if self.history.accepted.insert(job, script).is_some() {
            self.violate(Promise::Durability, format_args!("two jobs were given the id {job}"));
        }
    }

    fn take_verdict(&mut self, script: ScriptId, verdict: Result<JobId, Error>) {
        match verdict {
            Ok(job) => {
                self.accept(script, job);
                if self.dice.one_in(8) {
                    let delay = self.dice.millis(1..=2000);
                    self.after(delay, move |world| {
                        world.connect(move |world, rank| world.cancel(rank, job))
                    });
                }
                if self.dice.one_in(5) {
                    let delay = self.dice.millis(1..=2000);
                    self.after(delay, move |world| {
                        world.connect(move |world, rank| world.requeue(rank, job))
                    });
                }
            }
            Err(error) => self.note(format_args!("{script:?} was not accepted: {error}")),
        }
    }

    fn cancel(&mut self, rank: Rank, id: JobId) {
        self.history.cancels.insert(id, false);
        self.call(
            rank,
            Raise {
                id,
                exception: Exception::fatal(Exception::CANCEL, ""),
            },
            move |world, result| {
                world.note(format_args!("the cancel of {id} gives {result:?}"));
                world.history.cancels.insert(id, result.is_ok());
            },
        );
    }

    fn requeue(&mut self, rank: Rank, id: JobId) {
        self.history.requeues.insert(id, false);
        self.call(rank, RequeueJob { id, hold: false }, move |world, result| {
            world.note(format_args!("the requeue of {id} gives {result:?}"));
            world.history.requeues.insert(id, result.is_ok());
        });
    }

    fn commit(&mut self, rank: Rank) {
        let number = self.history.commits;
        self.history.commits += 1;
        let ops = vec![
            Op::put(commit_key(number), number.to_string()),
            Op::append(COMMIT_LOG, format!("{number}\n")),
        ];
        self.call(rank, Apply { ops }, move |world, result| {
            world.note(format_args!("commit {number} gives {result:?}"));
            if result.is_ok() {
                world.history.mark("commit answered");
                world.history.answered_commits.insert(number);
            }
        });
    }
}
