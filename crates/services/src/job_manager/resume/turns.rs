// SPDX-License-Identifier: MPL-2.0
//! Lets one command of each user at a time search for jobs and submit the missing ones.
//!
//! A command that is killed may still have batches on their way, which the next command's search would miss. So a
//! turn's name is kept after its end, and the jobs of any earlier turn are refused.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_wire::proto::job_manager::SubmissionKey;
use ferroflux_wire::{Errno, Error, Sender};

/// A command that has not used its turn for this long, perhaps because it is suspended, loses it to the next.
const PATIENCE: Duration = Duration::from_secs(60);

struct Turn {
    key: SubmissionKey,
    /// The command that has it. `None` once the turn is over.
    holder: Option<Sender>,
    /// When it was last used, on the steady clock.
    last_used: Timestamp,
}

/// The latest turn of each user.
#[derive(Default)]
pub struct Turns(BTreeMap<UserId, Turn>);

impl Turns {
    /// Gives a command the turn, unless another has it. Returns whether it did.
    pub fn take(&mut self, user: UserId, key: SubmissionKey, sender: &Sender, now: Timestamp) -> bool {
        let is_anothers = |turn: &Turn| turn.key != key && turn.holder.is_some() && now < turn.last_used + PATIENCE;
        if self.0.get(&user).is_some_and(is_anothers) {
            return false;
        }
        let turn = Turn {
            key,
            holder: Some(sender.clone()),
            last_used: now,
        };
        self.0.insert(user, turn);
        true
    }

    /// Checks that no other command has had the turn since `key`. A turn from before a restart goes on until one has.
    pub fn check(&mut self, user: UserId, key: SubmissionKey, now: Timestamp) -> Result<(), Error> {
        match self.0.get_mut(&user) {
            Some(turn) if turn.key != key => {
                let cause = "another command has resumed jobs while this one was held up: run this one again";
                return Err(Error::new(Errno::EAGAIN, cause));
            }
            Some(turn) => turn.last_used = now,
            None => {}
        }
        Ok(())
    }

    pub fn end(&mut self, user: UserId, key: SubmissionKey) {
        if let Some(turn) = self.0.get_mut(&user).filter(|turn| turn.key == key) {
            turn.holder = None;
        }
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        for turn in self.0.values_mut() {
            turn.holder.take_if(|holder| holder == sender);
        }
    }
}
