// SPDX-License-Identifier: MPL-2.0
//! Dependencies on groups of jobs: on the earlier jobs with an `out` name, and on jobs with the same job name
//! (`singleton`).
//!
//! No edge is kept between two jobs, so `n` jobs that wait for `m` others cost `n + m`, and not `n * m`.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use rustc_hash::FxHashMap;

use super::condition::{Name, NameScope};
use crate::job_manager::jobs::Arrival;

/// The jobs that use one name. A *writer* is an active job that has it as `out`. A *reader* has it as `in`, and waits
/// for the writers that were submitted before it.
#[derive(Default)]
struct Channel {
    writers: BTreeSet<Arrival>,
    readers: BTreeSet<Arrival>,
}

/// The names of the `string` and `fluid` schemes that have an active writer.
#[derive(Default)]
pub struct Channels(FxHashMap<(Option<UserId>, Arc<str>), Channel>);

fn key(user: UserId, Name(scope, name): &Name) -> (Option<UserId>, Arc<str>) {
    ((*scope == NameScope::User).then_some(user), name.clone())
}

impl Channels {
    pub fn add_writer(&mut self, user: UserId, name: &Name, job: Arrival) {
        self.0.entry(key(user, name)).or_default().writers.insert(job);
    }

    /// Makes a job wait for the writers that were submitted before it, and returns whether there are any.
    pub fn add_reader(&mut self, user: UserId, name: &Name, job: Arrival) -> bool {
        let Some(channel) = self.0.get_mut(&key(user, name)) else {
            return false;
        };
        let must_wait = channel.writers.first().is_some_and(|first| *first < job);
        if must_wait {
            channel.readers.insert(job);
        }
        must_wait
    }

    pub fn writer_count(&self) -> usize {
        self.0.values().map(|channel| channel.writers.len()).sum()
    }

    /// Removes a writer, and returns the readers that now have no writer left to wait for.
    pub fn remove_writer(&mut self, user: UserId, name: &Name, job: Arrival) -> Vec<JobId> {
        let (key, mut free) = (key(user, name), Vec::new());
        let Some(Channel { writers, readers }) = self.0.get_mut(&key) else {
            return free;
        };
        writers.remove(&job);
        while readers
            .first()
            .is_some_and(|reader| writers.first().is_none_or(|writer| reader <= writer))
        {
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
struct SameName {
    /// Those that wait for `singleton`.
    held: BTreeSet<Arrival>,
    others: usize,
}

/// The active jobs that were given a name.
#[derive(Default)]
pub struct NamedJobs(FxHashMap<(UserId, String), SameName>);

impl NamedJobs {
    pub fn add(&mut self, key: (UserId, String), job: Arrival, held: bool) {
        let group = self.0.entry(key).or_default();
        if held {
            group.held.insert(job);
        } else {
            group.others += 1;
        }
    }

    /// Removes a job, and says whether it was held.
    pub fn remove(&mut self, key: &(UserId, String), job: Arrival) -> bool {
        let Some(group) = self.0.get_mut(key) else { return false };
        let held = group.held.remove(&job);
        group.others -= usize::from(!held);
        if group.others == 0 && group.held.is_empty() {
            self.0.remove(key);
        }
        held
    }

    pub fn job_count(&self) -> usize {
        self.0.values().map(|group| group.held.len() + group.others).sum()
    }

    /// Releases the first job of a group that waits for `singleton`, if every job of the group waits for it.
    pub fn promote(&mut self, key: &(UserId, String)) -> Option<JobId> {
        let group = self.0.get_mut(key).filter(|group| group.others == 0)?;
        let (_, id) = group.held.pop_first()?;
        group.others = 1;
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
        let (user, name, mut channels) = (UserId(1), Name(NameScope::User, "string=a".into()), Channels::default());
        for number in [1, 2, 4] {
            channels.add_writer(user, &name, job(number));
        }
        assert_eq!(
            [1, 3, 4, 5].map(|number| channels.add_reader(user, &name, job(number))),
            [false, true, true, true]
        );
        assert!(!channels.add_reader(UserId(2), &name, job(6)));
        assert_eq!(channels.remove_writer(user, &name, job(2)), []);
        assert_eq!(channels.remove_writer(user, &name, job(1)), [JobId(3), JobId(4)]);
        assert_eq!(channels.remove_writer(user, &name, job(4)), [JobId(5)]);
        assert!(channels.0.is_empty());
    }

    #[test]
    fn singletons_go_one_at_a_time_once_the_others_have_ended() {
        let (key, mut named) = ((UserId(1), "a".to_owned()), NamedJobs::default());
        for (number, held) in [(1, true), (2, false), (3, true)] {
            named.add(key.clone(), job(number), held);
        }
        assert_eq!(named.promote(&key), None);
        for (ended, next) in [(2, Some(JobId(1))), (1, Some(JobId(3))), (3, None)] {
            assert!(!named.remove(&key, job(ended)));
            assert_eq!([named.promote(&key), named.promote(&key)], [next, None]);
        }
        assert!(named.0.is_empty());
    }
}
