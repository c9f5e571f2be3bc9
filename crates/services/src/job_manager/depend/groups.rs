// SPDX-License-Identifier: MPL-2.0
//! Jobs that wait for whole groups of others: the writers of a name, and namesakes.
//!
//! No edge is kept between two jobs, so `n` jobs that wait for `m` others cost `n + m`, and not `n * m`.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use rustc_hash::FxHashMap;

use super::condition::{Name, Scope};
use crate::job_manager::job::Arrival;

/// The active jobs that have a name as `out`, and those that wait for the ones before them.
#[derive(Default)]
struct Channel {
    writers: BTreeSet<Arrival>,
    readers: BTreeSet<Arrival>,
}

/// The names of the `string` and `fluid` schemes that have an active writer.
#[derive(Default)]
pub struct Channels(FxHashMap<(Option<UserId>, Arc<str>), Channel>);

fn key(user: UserId, Name(scope, name): &Name) -> (Option<UserId>, Arc<str>) {
    ((*scope == Scope::User).then_some(user), name.clone())
}

impl Channels {
    pub fn add_writer(&mut self, user: UserId, name: &Name, job: Arrival) {
        self.0.entry(key(user, name)).or_default().writers.insert(job);
    }

    /// Has a job wait for the writers that came before it, and says whether there are any.
    pub fn add_reader(&mut self, user: UserId, name: &Name, job: Arrival) -> bool {
        let channel = self.0.get_mut(&key(user, name));
        let blocking = channel.filter(|channel| channel.writers.first().is_some_and(|first| *first < job));
        blocking.map(|channel| channel.readers.insert(job)).is_some()
    }

    /// Removes a writer, and returns the readers that waited for it last.
    pub fn remove_writer(&mut self, user: UserId, name: &Name, job: Arrival) -> Vec<JobId> {
        let (key, mut free) = (key(user, name), Vec::new());
        let Some(Channel { writers, readers }) = self.0.get_mut(&key) else { return free };
        writers.remove(&job);
        while readers.first().is_some_and(|reader| writers.first().is_none_or(|writer| reader <= writer)) {
            free.extend(readers.pop_first().map(|(_, id)| id));
        }
        if writers.is_empty() {
            self.0.remove(&key);
        }
        free
    }
}

/// The active jobs of one user and name.
#[derive(Default)]
struct Family {
    /// Those that wait for `singleton`.
    held: BTreeSet<Arrival>,
    others: usize,
}

/// The active jobs that were given a name.
#[derive(Default)]
pub struct Namesakes(FxHashMap<(UserId, String), Family>);

impl Namesakes {
    pub fn add(&mut self, key: (UserId, String), job: Arrival, held: bool) {
        let family = self.0.entry(key).or_default();
        if held {
            family.held.insert(job);
        } else {
            family.others += 1;
        }
    }

    /// Removes a job, and says whether it was held.
    pub fn remove(&mut self, key: &(UserId, String), job: Arrival) -> bool {
        let Some(family) = self.0.get_mut(key) else { return false };
        let held = family.held.remove(&job);
        family.others -= usize::from(!held);
        if family.others == 0 && family.held.is_empty() {
            self.0.remove(key);
        }
        held
    }

    /// Lets the first held job of a family go, if all the others are held too.
    pub fn promote(&mut self, key: &(UserId, String)) -> Option<JobId> {
        let family = self.0.get_mut(key).filter(|family| family.others == 0)?;
        let (_, id) = family.held.pop_first()?;
        family.others = 1;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::Timestamp;

    use super::*;

    fn job(number: u64) -> Arrival {
        (Timestamp::ZERO, JobId(number))
    }

    #[test]
    fn a_reader_waits_for_all_earlier_writers_and_no_later_one() {
        let (user, name, mut channels) = (UserId(1), Name(Scope::User, "string=a".into()), Channels::default());
        [1, 2, 4].into_iter().for_each(|number| channels.add_writer(user, &name, job(number)));
        assert_eq!([1, 3, 4, 5].map(|number| channels.add_reader(user, &name, job(number))), [false, true, true, true]);
        assert!(!channels.add_reader(UserId(2), &name, job(6)));
        assert_eq!(channels.remove_writer(user, &name, job(2)), []);
        assert_eq!(channels.remove_writer(user, &name, job(1)), [JobId(3), JobId(4)]);
        assert_eq!(channels.remove_writer(user, &name, job(4)), [JobId(5)]);
        assert!(channels.0.is_empty());
    }

    #[test]
    fn singletons_go_one_at_a_time_once_the_others_have_ended() {
        let (key, mut namesakes) = ((UserId(1), "a".to_owned()), Namesakes::default());
        [(1, true), (2, false), (3, true)].into_iter().for_each(|(n, held)| namesakes.add(key.clone(), job(n), held));
        assert_eq!(namesakes.promote(&key), None);
        for (ended, next) in [(2, Some(JobId(1))), (1, Some(JobId(3))), (3, None)] {
            assert!(!namesakes.remove(&key, job(ended)));
            assert_eq!([namesakes.promote(&key), namesakes.promote(&key)], [next, None]);
        }
        assert!(namesakes.0.is_empty());
    }
}
