// SPDX-License-Identifier: MPL-2.0
//! Attempts. A job keeps its id however often it runs, and each run, from `alloc` to `free`, is one attempt.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};

use crate::record::EndTimes;
use crate::{Event, Exception, Released, Requeue, Usage, WaitStatus};

/// The number of an attempt among those of its job, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AttemptNumber(pub u16);

impl AttemptNumber {
    /// The first attempt.
    pub const FIRST: Self = Self(0);
    /// The highest number. No attempt can follow this one.
    pub const MAX: Self = Self(u16::MAX);

    /// Whether this is the first attempt, whose number JSON leaves out.
    pub fn is_first(&self) -> bool {
        *self == Self::FIRST
    }
}

impl fmt::Display for AttemptNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for AttemptNumber {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

/// One attempt of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    /// The job.
    pub job: JobId,
    /// Which of its attempts.
    pub number: AttemptNumber,
}

impl AttemptId {
    /// The first attempt of a job.
    pub const fn first(job: JobId) -> Self {
        Self {
            job,
            number: AttemptNumber::FIRST,
        }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.number.is_first() {
            self.job.fmt(f)
        } else {
            write!(f, "{} (attempt {})", self.job, self.number)
        }
    }
}

/// The name, in a job's KVS directory, to which `key` moves when another attempt follows attempt `number`.
pub fn attempt_key(number: AttemptNumber, key: &str) -> String {
    format!("attempt.{number}.{key}")
}

/// The reverse of [`attempt_key`]. It is `None` for a key that names no attempt.
pub fn split_attempt_key(key: &str) -> Option<(AttemptNumber, &str)> {
    let (number, key) = key.strip_prefix("attempt.")?.split_once('.')?;
    Some((number.parse().ok()?, key))
}

/// The present attempt of a job, or the last one of an inactive job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempt {
    /// The time of its `alloc` event.
    pub t_run: Timestamp,
    /// Its R, with the present expiration. R is not in the eventlog, so this is `None` until
    /// [`crate::JobRecord::learn`] supplies it.
    pub resources: Option<Arc<ResourceSet>>,
    /// The expiration of the last `resource-update` event. Zero is never.
    pub updated_expiration: Option<Timestamp>,
    /// How many prolog actions have started and not finished.
    pub prologs: u8,
    /// How many epilog actions have started and not finished.
    pub epilogs: u8,
    /// Whether an epilog action has started.
    pub had_epilog: bool,
    /// Whether there has been a `start` event.
    pub has_started: bool,
    /// The time of that event, which follows any prolog.
    pub t_start: Timestamp,
    /// Whether it has grown or shrunk.
    pub was_resized: bool,
    /// The ranks of the `release` events that were not final.
    pub released_ranks: Idset,
    /// Whether there has been a final `release` event.
    pub is_released: bool,
    /// Whether there has been a `free` event.
    pub is_freed: bool,
    /// The exception that is stopping its tasks so that the job can run again.
    pub interruption: Option<Arc<Exception>>,
    /// The status of its `finish` event.
    pub status: Option<WaitStatus>,
    /// Its `requeue` event, which it has in place of `finish` if another attempt is to follow.
    pub requeue: Option<Arc<Requeue>>,
    /// The measured processor time and memory, once its tasks have ended.
    pub usage: Option<Usage>,
    pub(crate) end: EndTimes,
}

impl Attempt {
    /// Whether it has had its `finish` or `requeue` event, so that its tasks are over.
    pub fn has_ended(&self) -> bool {
        self.status.is_some() || self.requeue.is_some()
    }

    pub(crate) fn apply(&mut self, time: Timestamp, event: &Event) {
        match event {
            Event::PrologStart(_) => self.prologs = self.prologs.saturating_add(1),
            Event::PrologFinish(..) => self.prologs = self.prologs.saturating_sub(1),
            Event::Start => {
                self.has_started = true;
                self.t_start = time;
            }
            Event::ResourceUpdate { expiration } => {
                self.updated_expiration = Some(*expiration);
                self.update_expiration();
            }
            Event::Resize(_) => self.was_resized = true,
            Event::Exception(exception) if exception.requeue.is_some() => {
                self.interruption.get_or_insert_with(|| exception.clone());
            }
            Event::Finish(status) => self.status = Some(*status),
            Event::Requeue(requeue) => {
                self.usage = requeue.usage;
                self.requeue = Some(requeue.clone());
            }
            Event::EpilogStart(_) => {
                self.epilogs = self.epilogs.saturating_add(1);
                self.had_epilog = true;
            }
            Event::EpilogFinish(..) => self.epilogs = self.epilogs.saturating_sub(1),
            Event::Release { is_final: true, .. } => self.is_released = true,
            Event::Release {
                ranks: Released::Ranks(ranks),
                ..
            } => self.released_ranks.insert_all(ranks),
            Event::Free => self.is_freed = true,
            _ => {}
        }
    }

    pub(crate) fn set_resources(&mut self, resources: Arc<ResourceSet>) {
        self.resources = Some(resources);
        self.update_expiration();
    }

    /// Applies the last `resource-update` event to R. The R in the KVS keeps the expiration that it was allocated with.
    fn update_expiration(&mut self) {
        if let (Some(resources), Some(time)) = (&mut self.resources, self.updated_expiration) {
            let expiration = (time != Timestamp::ZERO).then_some(time);
            if resources.expiration != expiration {
                Arc::make_mut(resources).expiration = expiration;
            }
        }
    }
}

/// An attempt after which the job went back to the queue.
#[derive(Clone, Debug, PartialEq)]
pub struct PastAttempt {
    /// The time of its `alloc` event.
    pub t_run: Timestamp,
    /// The time of its `requeue` event.
    pub t_end: Timestamp,
    /// Whether it had a `start` event.
    pub has_started: bool,
    /// Where it ran and how it ended.
    pub requeue: Arc<Requeue>,
}
