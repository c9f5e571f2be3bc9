// SPDX-License-Identifier: MPL-2.0
//! Making job ids (RFC 19).
//!
//! A generator's ids strictly increase, whatever the clock does. When a millisecond's 1,024 ids are spent it borrows
//! the next millisecond, so it never has to wait.

use super::JobId;
use crate::Timestamp;

const SEQUENCE_BITS: u32 = 10;
const GENERATOR_BITS: u32 = 14;
const MILLISECOND_BITS: u32 = 40;

/// A source of increasing job ids.
#[derive(Clone, Debug)]
pub struct Generator {
    number: u64,
    started: Timestamp,
    /// The millisecond field at `started`.
    first_millisecond: u64,
    /// The millisecond and sequence fields of the next id, as one counter.
    next: u64,
}

impl Generator {
    /// How many generators an instance can have.
    pub const LIMIT: u32 = 1 << GENERATOR_BITS;

    /// A generator whose ids are all above `highest`, the highest id that the instance has given out (0 if none).
    /// `number` must be unique in the instance; `None` if it is not below [`Self::LIMIT`].
    pub fn new(number: u32, highest: JobId, now: Timestamp) -> Option<Generator> {
        let first_millisecond = Self::millisecond_of(highest) + 1;
        let next = first_millisecond << SEQUENCE_BITS;
        (number < Self::LIMIT).then_some(Generator {
            number: number.into(),
            started: now,
            first_millisecond,
            next,
        })
    }

    /// The millisecond field of an id.
    pub fn millisecond_of(id: JobId) -> u64 {
        id.0 >> (GENERATOR_BITS + SEQUENCE_BITS)
    }

    /// The lowest id that has this millisecond field.
    pub fn first_id_at(millisecond: u64) -> JobId {
        JobId(millisecond.saturating_mul(1 << (GENERATOR_BITS + SEQUENCE_BITS)))
    }

    /// The millisecond field that the next id would have.
    pub fn millisecond(&self, now: Timestamp) -> u64 {
        let by_clock = self.first_millisecond + now.since(self.started).as_millis() as u64;
        by_clock.max(self.next >> SEQUENCE_BITS)
    }

    /// The next id, or `None` once the 34 years that ids can count are over.
    pub fn next(&mut self, now: Timestamp) -> Option<JobId> {
        let millisecond = self.millisecond(now);
        if millisecond >= 1 << MILLISECOND_BITS {
            return None;
        }
        let counter = self.next.max(millisecond << SEQUENCE_BITS);
        self.next = counter + 1;
        let sequence = counter % (1 << SEQUENCE_BITS);
        Some(JobId(
            (millisecond << GENERATOR_BITS | self.number) << SEQUENCE_BITS | sequence,
        ))
    }
}
