// SPDX-License-Identifier: MPL-2.0
//! What a job's main eventlog tells of its other keys: who may read them, whether they can still grow, and how `R` and
//! `jobspec` have changed since they were written.

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{Event, Fold, State, parse_eventlog};
use ferroflux_wire::job_updates::with_updates;
use ferroflux_wire::proto::job_info::{MAIN_LOG, no_such_job};
use ferroflux_wire::proto::kvs::{Data, Read};
use ferroflux_wire::{Cred, Errno, Error, Json};

use crate::common::check_job_access;

/// A job's main eventlog, read for a caller who may see it.
#[derive(Clone)]
pub struct Record {
    pub id: JobId,
    /// The end of the eventlog, as much as was read last.
    pub eventlog: Bytes,
    /// The size of all of it.
    pub size: u64,
    pub fold: Fold,
    updates: Vec<Event>,
}

impl Record {
    /// The request whose answer [`Record::admit`] takes.
    pub fn request(id: JobId) -> Read {
        Read::all(id.kvs_key(MAIN_LOG))
    }

    /// Fails unless the job exists and `cred` may read it.
    pub fn admit(id: JobId, cred: Cred, answer: Result<Data, Error>) -> Result<Self, Error> {
        Record::unread(id).extended(cred, answer)
    }

    /// A record of which nothing has been read.
    pub fn unread(id: JobId) -> Self {
        Record { id, eventlog: Bytes::new(), size: 0, fold: Fold::default(), updates: Vec::new() }
    }

    /// The request whose answer [`Record::extended`] takes.
    pub fn request_more(&self) -> Read {
        Read::range(self.id.kvs_key(MAIN_LOG), self.size, u64::MAX)
    }

    /// The record with the events that have been added since. It fails as [`Record::admit`] does.
    pub fn extended(self, cred: Cred, answer: Result<Data, Error>) -> Result<Self, Error> {
        let Record { id, mut fold, mut updates, .. } = self;
        let Data { bytes: eventlog, size } =
            answer.map_err(|error| if is_absence(&error) { no_such_job(id) } else { error })?;
        // A damaged line is passed over, so that the log can still be read to find it.
        for event in parse_eventlog(&eventlog).flatten() {
            fold.apply(&event);
            if matches!(event.event, Event::JobspecUpdate(_) | Event::ResourceUpdate { .. }) {
                updates.push(event.event);
            }
        }
        check_job_access(cred, id, fold.userid, no_such_job)?;
        Ok(Record { id, eventlog, size, fold, updates })
    }

    /// The record without any bytes of the eventlog.
    pub fn digest(&self) -> Self {
        Record { eventlog: Bytes::new(), ..self.clone() }
    }

    /// Whether `key` will change no more. The guest namespace is frozen before the final release (RFC 16).
    pub fn is_final(&self, key: &str) -> bool {
        self.fold.state == State::Inactive || (is_guest_key(key) && self.fold.is_released())
    }

    /// The error for a key that the job lacks.
    pub fn lacks(&self, key: &str) -> Error {
        let why = if (key == "R" || is_guest_key(key)) && !self.fold.was_allocated() { ": it has not run" } else { "" };
        Error::not_found(format_args!("job {} has no key {key}{why}", self.id))
    }

    /// `value`, which is that of `key`, with the updates of the eventlog applied.
    pub fn current(&self, key: &str, value: Bytes) -> Result<Bytes, Error> {
        with_updates(key, value, &self.updates)
            .map_err(|error| error.context(format_args!("the {key} of job {}", self.id)))
    }

    /// `value`, which is that of `key`, as JSON.
    pub fn parse(&self, key: &str, value: &[u8]) -> Result<Json, Error> {
        serde_json::from_slice(value).map_err(|error| Error::invalid(format_args!("{key} of job {}: {error}", self.id)))
    }
}

pub fn is_guest_key(key: &str) -> bool {
    key.starts_with("guest.")
}

/// Whether a read failed because the key, or the namespace that would hold it, is not there.
pub fn is_absence(error: &Error) -> bool {
    matches!(error.errno, Errno::ENOENT | Errno::ENOTDIR | Errno::ENOTSUP)
}

#[cfg(test)]
mod tests {
    use ferroflux_format::UserId;
    use ferroflux_wire::Roles;

    use super::*;

    const EVENTLOG: &str = r#"{"timestamp":1,"name":"submit","context":{"userid":5,"urgency":16,"flags":0}}
{"timestamp":2,"name":"jobspec-update","context":{"attributes.system.duration":60}}
not an event
{"timestamp":3,"name":"resource-update","context":{"expiration":7.5}}
{"timestamp":4,"name":"release","context":{"ranks":"all","final":true}}
"#;

    fn read_by(user: u32) -> Result<Record, Error> {
        let data = Data { bytes: EVENTLOG.into(), size: EVENTLOG.len() as u64 };
        Record::admit(JobId(1), Cred { userid: UserId(user), roles: Roles::USER }, Ok(data))
    }

    #[test]
    fn a_guest_reads_only_their_own_job() {
        assert!(read_by(5).is_ok());
        assert_eq!(read_by(6).err().map(|error| error.errno), Some(Errno::EPERM));
    }

    #[test]
    fn each_update_goes_to_its_own_key() {
        let current = |key| read_by(5).unwrap().current(key, "{}".into()).unwrap();
        assert_eq!(current("R"), r#"{"execution":{"expiration":7.5}}"#);
        assert_eq!(current("jobspec"), r#"{"attributes":{"system":{"duration":60}}}"#);
        assert_eq!(current("J"), "{}");
    }

    #[test]
    fn output_is_final_before_the_job_is_inactive() {
        let record = read_by(5).unwrap();
        assert!(record.is_final("guest.output") && !record.is_final(MAIN_LOG));
    }
}
