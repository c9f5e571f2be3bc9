// SPDX-License-Identifier: MPL-2.0
//! Reading the record of one job (RFC 16, 41), and waiting for its events.

use std::time::{Duration, Instant};

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{JobEvent, JobRecord, Outcome, parse_eventlog, split_attempt_key};
use ferroflux_wire::job_updates::with_updates;
use ferroflux_wire::proto::job_info::{Chunk, Lookup, MAIN_LOG, Pull, is_guest_key};
use ferroflux_wire::{Errno, Error};

use crate::Client;

impl Client {
    /// The value of one of a job's keys, such as `eventlog`, `J` or `guest.result`. `R` and `jobspec` are given as
    /// they are now, with every update.
    pub fn job_key(&mut self, id: JobId, key: &str) -> Result<Bytes, Error> {
        if let Some(value) = self.look_up_exact(id, key, Lookup::CURRENT)? {
            return Ok(value);
        }
        if !matches!(key, "R" | "jobspec") {
            return self.pull_whole(id, key);
        }
        // A resize replaces R, and might do so between two of its parts. It also adds an event, which shows that.
        let mut job = self.job_record(id)?;
        loop {
            let value = self.pull_whole(id, key)?;
            let later = self.job_record(id)?;
            if later.event_count() == job.event_count() {
                return with_updates(key, value, &job);
            }
            job = later;
        }
    }

    /// Like [`Client::job_key`], but `R` and `jobspec` are given as they are stored, without updates.
    pub fn job_key_without_updates(&mut self, id: JobId, key: &str) -> Result<Bytes, Error> {
        match self.look_up_exact(id, key, 0)? {
            Some(value) => Ok(value),
            None => self.pull_whole(id, key),
        }
    }

    /// A value, unless one lookup cannot carry it: it is too large, or it may have had bytes that are not UTF-8, which a
    /// lookup turns into U+FFFD.
    fn look_up_exact(&mut self, id: JobId, key: &str, flags: u32) -> Result<Option<Bytes>, Error> {
        let value = match self.call(&Lookup::one(id, key, flags)) {
            Err(error) if error.errno == Errno::EFBIG => return Ok(None),
            found => found?.take(key)?,
        };
        let name = split_attempt_key(key).map_or(key, |(_, name)| name);
        if !is_guest_key(name) || !String::from_utf8_lossy(&value).contains(char::REPLACEMENT_CHARACTER) {
            return Ok(Some(value));
        }
        match self.pull_part(id, key, value.len()) {
            // flux-core has no other way to read it, and its lookups replace nothing.
            Err(error) if error.errno == Errno::ENOSYS => Ok(Some(value)),
            pulled => pulled.map(|_| None),
        }
    }

    /// Reads the bytes of a value in parts.
    fn pull_whole(&mut self, id: JobId, key: &str) -> Result<Bytes, Error> {
        let mut value = Vec::new();
        loop {
            let chunk = self.pull_part(id, key, value.len())?;
            value.extend_from_slice(&chunk.data);
            if chunk.end || chunk.data.is_empty() {
                return Ok(value.into());
            }
        }
    }

    fn pull_part(&mut self, id: JobId, key: &str, offset: usize) -> Result<Chunk, Error> {
        self.call(&Pull {
            id,
            path: key.to_owned(),
            offset: offset as u64,
            wait: false,
        })
    }

    /// The events of a job so far.
    pub fn job_events(&mut self, id: JobId) -> Result<Vec<JobEvent>, Error> {
        parse_eventlog(&self.job_key(id, MAIN_LOG)?)
            .collect::<Result<_, _>>()
            .map_err(Error::protocol)
    }

    /// The state of a job, and its attempts, as its events so far give them.
    pub fn job_record(&mut self, id: JobId) -> Result<JobRecord, Error> {
        JobRecord::replay(&self.job_key(id, MAIN_LOG)?).map_err(Error::protocol)
    }

    /// Waits for a job's first event called `name`, which may be past. `None` if the job ended without one. It fails
    /// with `ETIMEDOUT` once `timeout` has passed.
    pub fn wait_event(&mut self, id: JobId, name: &str, timeout: Option<Duration>) -> Result<Option<JobEvent>, Error> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut log = self.follow_log(id, MAIN_LOG)?;
        let mut search = || {
            while let Some(lines) = log.next_before(self, deadline)? {
                for event in parse_eventlog(&lines) {
                    let event = event.map_err(Error::protocol)?;
                    if event.event.name() == name {
                        return Ok(Some(event));
                    }
                }
            }
            Ok(None)
        };
        let found = search();
        log.close(self).and(found)
    }

    /// Waits until a job is inactive, and tells how it ended.
    pub fn job_outcome(&mut self, id: JobId) -> Result<Outcome, Error> {
        let (mut log, mut job) = (self.follow_log(id, MAIN_LOG)?, JobRecord::default());
        while let Some(lines) = log.next(self)? {
            for event in parse_eventlog(&lines) {
                job.apply(&event.map_err(Error::protocol)?);
            }
        }
        Ok(job.outcome())
    }
}
