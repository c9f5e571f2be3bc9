// SPDX-License-Identifier: MPL-2.0
//! A job's main eventlog decides who may read the job's other keys, where each is stored, and whether it is complete.
//!
//! The keys of the present attempt have their plain names, such as `guest.output`. When the job goes back to the queue,
//! they move to `attempt.N.guest.output`, in the transaction that commits the attempt's `free` event.

use std::fmt;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{
    AttemptNumber, Event, JobRecord, PastAttempt, State, attempt_key, parse_eventlog, split_attempt_key,
};
use ferroflux_wire::job_updates::with_updates;
use ferroflux_wire::proto::job_info::{MAIN_LOG, is_guest_key, no_such_job};
use ferroflux_wire::proto::kvs::{KvsData, Read};
use ferroflux_wire::{Cred, Errno, Error};

use crate::common::check_job_access;

/// A key of a job as a request names it.
pub struct JobKey {
    /// The attempt whose key is meant. Without one it is whichever is present when the key is read.
    pub attempt: Option<AttemptNumber>,
    /// The key's plain name.
    pub name: String,
}

impl JobKey {
    pub fn parse(path: &str) -> Self {
        match split_attempt_key(path) {
            Some((attempt, name)) => JobKey {
                attempt: Some(attempt),
                name: name.to_owned(),
            },
            None => JobKey {
                attempt: None,
                name: path.to_owned(),
            },
        }
    }

    pub fn is_main_log(&self) -> bool {
        self.attempt.is_none() && self.name == MAIN_LOG
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.attempt {
            Some(attempt) if !attempt.is_first() => f.write_str(&attempt_key(attempt, &self.name)),
            _ => f.write_str(&self.name),
        }
    }
}

/// A job's main eventlog, read for a caller who may see it.
#[derive(Clone)]
pub struct MainLog {
    pub id: JobId,
    /// The part of the eventlog that was read last, which is its end.
    pub tail: Bytes,
    /// The size of the whole eventlog.
    pub size: u64,
    /// The job, without its dependencies and memos.
    pub job: JobRecord,
}

impl MainLog {
    /// An eventlog of which nothing has been read.
    pub fn unread(id: JobId) -> Self {
        MainLog {
            id,
            tail: Bytes::new(),
            size: 0,
            job: JobRecord::default(),
        }
    }

    /// The request whose answer [`MainLog::extended`] takes.
    pub fn request_more(&self) -> Read {
        Read::range(self.id.kvs_key(MAIN_LOG), self.size, u64::MAX)
    }

    /// Adds the events that are new. It fails unless the job exists and `cred` may read it.
    pub fn extended(self, cred: Cred, answer: Result<KvsData, Error>) -> Result<Self, Error> {
        let MainLog { id, mut job, .. } = self;
        let KvsData { bytes: tail, size } =
            answer.map_err(|error| if is_missing(&error) { no_such_job(id) } else { error })?;
        // A damaged line is skipped, so that the log can still be read to find it.
        for event in parse_eventlog(&tail).flatten() {
            // These can be many, and would make the record costly to clone.
            if !matches!(
                event.event,
                Event::DependencyAdd(_) | Event::DependencyRemove(_) | Event::Memo(_)
            ) {
                job.apply(&event);
            }
        }
        check_job_access(cred, id, job.userid(), no_such_job)?;
        Ok(MainLog { id, tail, size, job })
    }

    /// Whether `key` is not one of an earlier attempt, or of one that is still to come.
    pub fn is_present(&self, key: &JobKey) -> bool {
        key.attempt.is_none_or(|attempt| attempt == self.job.attempt_number())
    }

    /// The KVS key under which `key` is stored now.
    pub fn locate(&self, key: &JobKey) -> String {
        match key.attempt {
            Some(attempt) if !self.is_present(key) => self.id.kvs_key(&attempt_key(attempt, &key.name)),
            _ => self.id.kvs_key(&key.name),
        }
    }

    /// Whether `key` may yet move, because the present attempt may be followed by another.
    pub fn may_move(&self, key: &JobKey) -> bool {
        let is_last_attempt = self.job.state() == State::Inactive || self.job.outcome().status.is_some();
        !is_last_attempt && self.is_present(key) && (key.name == "R" || is_guest_key(&key.name))
    }

    /// The attempt of `key`, if the job went back to the queue after it.
    pub fn past_attempt(&self, key: &JobKey) -> Option<&PastAttempt> {
        self.job.past_attempts().get(usize::from(key.attempt?.0))
    }

    /// Whether `key` can no longer change.
    pub fn is_complete(&self, key: &JobKey) -> bool {
        if self.job.state() == State::Inactive || self.past_attempt(key).is_some() {
            return true;
        }
        // The guest namespace is frozen before the final release (RFC 16). But between `requeue` and `free` a cancel can
        // still make this attempt the last, so a reader must wait to learn whether another follows.
        let is_released = self.job.attempt().is_some_and(|attempt| attempt.is_released);
        is_guest_key(&key.name) && self.is_present(key) && is_released && !self.job.will_run_again()
    }

    /// The error for a key that the job lacks.
    pub fn missing_key(&self, key: &JobKey) -> Error {
        let needs_attempt = key.name == "R" || is_guest_key(&key.name);
        let why = match (self.job.attempt(), self.job.past_attempts()) {
            _ if !needs_attempt || !self.is_present(key) => String::new(),
            (Some(_), _) => String::new(),
            (None, []) => ": it has not run".to_owned(),
            (None, [.., last]) => {
                format!(
                    ": it has not run again; its last attempt's is {}",
                    attempt_key(last.requeue.attempt, &key.name)
                )
            }
        };
        Error::not_found(format_args!("job {} has no key {key}{why}", self.id))
    }

    /// Applies the updates of the eventlog to `value`, which is that of `key`.
    pub fn current(&self, key: &JobKey, value: Bytes) -> Result<Bytes, Error> {
        if !self.is_present(key) {
            return Ok(value);
        }
        with_updates(&key.name, value, &self.job)
            .map_err(|error| error.context(format_args!("the {key} of job {}", self.id)))
    }
}

/// Whether a read failed because the key, or the namespace that would hold it, is not there.
pub fn is_missing(error: &Error) -> bool {
    matches!(error.errno, Errno::ENOENT | Errno::ENOTDIR | Errno::ENOTSUP)
}
