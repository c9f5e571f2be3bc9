// SPDX-License-Identifier: MPL-2.0
//! The `job-info` service (RFC 41): a job's keys and eventlogs, for its user and the instance owner.
//!
//! Keys and paths are relative to the job's directory, such as `R`, `eventlog` or `guest.output`.
//!
//! `R` and the keys below `guest` belong to the job's present or last attempt. `attempt.N.KEY` names the key of attempt
//! N, whether that is an earlier attempt or the present one.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{Requeue, split_attempt_key};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::{Body, Error, Json, Matchtag, decode_json, encode_json, json_body, rpc};

/// The key of a job's main eventlog (RFC 21).
pub const MAIN_LOG: &str = "eventlog";
/// The key of a job's execution eventlog (RFC 50).
pub const EXEC_LOG: &str = "guest.exec.eventlog";
/// The key of a job's standard input (RFC 24).
pub const INPUT_LOG: &str = "guest.input";
/// The key of a job's standard output and error (RFC 24).
pub const OUTPUT_LOG: &str = "guest.output";

/// The key of an eventlog with every R that a resized attempt has held.
pub const R_HISTORY: &str = "R-history";

/// Whether `key` is in the namespace that the job's tasks can write.
pub fn is_guest_key(key: &str) -> bool {
    key.starts_with("guest.")
}

/// The error for an id that no job has.
pub fn no_such_job(id: JobId) -> Error {
    Error::not_found(format_args!("job {id} not found"))
}

/// Fetches keys of a job. It fails as a whole, with `ENOENT`, if the job or any key is missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lookup {
    /// The job.
    pub id: JobId,
    /// The keys.
    pub keys: Vec<String>,
    /// A sum of [`Lookup::JSON_DECODE`] and [`Lookup::CURRENT`].
    pub flags: u32,
}

impl Lookup {
    /// `R` and `jobspec` travel as JSON objects, not as strings.
    pub const JSON_DECODE: u32 = 1;
    /// `R` and `jobspec` have the updates of the job's eventlog applied.
    pub const CURRENT: u32 = 2;

    /// A lookup of one key.
    pub fn one(id: JobId, key: &str, flags: u32) -> Self {
        Lookup {
            id,
            keys: vec![key.to_owned()],
            flags,
        }
    }
}

/// The values that a [`Lookup`] asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Values {
    /// The job.
    pub id: JobId,
    /// The value of each key.
    pub values: BTreeMap<String, Bytes>,
    /// Whether `R` and `jobspec` travel as JSON objects.
    pub json_decode: bool,
}

impl Values {
    /// Takes out the value of `key`.
    pub fn take(&mut self, key: &str) -> Result<Bytes, Error> {
        self.values
            .remove(key)
            .ok_or_else(|| Error::protocol(format_args!("the lookup response lacks {key}")))
    }
}

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &self.id)?;
        for (key, value) in &self.values {
            let name = split_attempt_key(key).map_or(key.as_str(), |(_, name)| name);
            let as_object = self.json_decode && matches!(name, "R" | "jobspec");
            match as_object.then(|| serde_json::from_slice::<&RawValue>(value)) {
                Some(Ok(object)) => map.serialize_entry(key, object)?,
                _ => map.serialize_entry(key, &String::from_utf8_lossy(value))?,
            }
        }
        map.end()
    }
}

impl Body for Values {
    fn encode(&self) -> Option<Bytes> {
        Some(encode_json(self))
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let mut members: BTreeMap<String, Box<RawValue>> = decode_json(payload.as_deref())?;
        let id = members
            .remove("id")
            .ok_or_else(|| Error::protocol("the lookup response lacks the job id"))?;
        let mut found = Values {
            id: decode_json(Some(id.get().as_bytes()))?,
            values: BTreeMap::new(),
            json_decode: false,
        };
        for (key, value) in members {
            let text = serde_json::from_str::<String>(value.get());
            found.json_decode |= text.is_err();
            found
                .values
                .insert(key, text.unwrap_or_else(|_| value.get().to_owned()).into());
        }
        Ok(found)
    }
}

/// Streams an eventlog of a job from its start, until it is complete or the watch is canceled.
///
/// A log below `guest` begins with that of the present attempt, and goes on with that of each later one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventlogWatch {
    /// The job.
    pub id: JobId,
    /// The eventlog's key.
    pub path: String,
    /// A sum of [`EventlogWatch::WAIT_CREATE`] and [`EventlogWatch::SENTINEL`].
    pub flags: u32,
}

impl EventlogWatch {
    /// Wait for the key if it does not exist yet.
    pub const WAIT_CREATE: u32 = 1;
    /// Send a response without an event after the events that the log had when the watch began.
    pub const SENTINEL: u32 = 2;
}

/// One response to an [`EventlogWatch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventlogLine {
    /// One RFC 18 entry with its newline, or `None` for the sentinel.
    pub event: Option<String>,
}

impl Body for EventlogLine {
    fn encode(&self) -> Option<Bytes> {
        self.event.is_some().then(|| encode_json(self))
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        decode_json(payload.as_deref())
    }
}

/// Ends an [`EventlogWatch`], or a [`Pull`] that waits, with `ENODATA`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EventlogWatchCancel {
    /// The matchtag of the watch.
    pub matchtag: Matchtag,
}

/// Streams `{"R": R}` or `{"jobspec": JOBSPEC}`: the current one, and then again after each update.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateWatch {
    /// The job.
    pub id: JobId,
    /// `R` or `jobspec`.
    pub key: String,
    /// Always 0.
    pub flags: u32,
}

/// Ends an [`UpdateWatch`] with `ENODATA`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UpdateWatchCancel {
    /// The matchtag of the watch.
    pub matchtag: Matchtag,
}

/// Pulls the next bytes of an eventlog. A reader sets its own pace, and can resume at its offset after a restart.
///
/// This topic is internal to Ferroflux. A log that does not exist reads as empty; `ENOENT` means no such job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pull {
    /// The job.
    pub id: JobId,
    /// The eventlog's key.
    pub path: String,
    /// How many bytes the reader has had.
    pub offset: u64,
    /// Hold the answer until it has bytes, or is the end.
    pub wait: bool,
}

/// The answer to a [`Pull`]. On the wire it is one byte of flags, and then the data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    /// The bytes from the offset on. A pull that waits gets whole lines, except that a line of more than a megabyte comes
    /// in parts. One that does not wait gets nothing only at the end of the value.
    pub data: Bytes,
    /// Nothing will follow `data`.
    pub end: bool,
    /// The log of the attempt that the path names is complete, and the job runs again. `data` is then not a part of the
    /// log, but one `requeue` entry with a [`RequeueNotice`]. Only a pull that waits gets this.
    pub is_requeue: bool,
}

/// The context of the `requeue` entry that a reader of a guest eventlog gets between two attempts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequeueNotice {
    /// The job.
    pub id: JobId,
    /// Whether the job has ended while it waited for the next attempt, so that none follows after all.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_last: bool,
    /// The context of the job's `requeue` event.
    #[serde(flatten)]
    pub requeue: Requeue,
}

impl Body for Chunk {
    fn encode(&self) -> Option<Bytes> {
        let mut bytes = Vec::with_capacity(1 + self.data.len());
        self.append_to(&mut bytes).then(|| bytes.into())
    }

    fn append_to(&self, out: &mut Vec<u8>) -> bool {
        out.push(u8::from(self.end) | u8::from(self.is_requeue) << 1);
        out.extend_from_slice(&self.data);
        true
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        match payload {
            Some(bytes) if !bytes.is_empty() => Ok(Chunk {
                end: bytes[0] & 1 != 0,
                is_requeue: bytes[0] & 2 != 0,
                data: bytes.slice(1..),
            }),
            _ => Err(Error::protocol("a chunk of an eventlog has no payload")),
        }
    }
}

json_body!(
    Lookup,
    EventlogWatch,
    EventlogWatchCancel,
    UpdateWatch,
    UpdateWatchCancel,
    Pull
);
rpc!(Lookup => Values, "job-info.lookup");
rpc!(EventlogWatch => stream EventlogLine, "job-info.eventlog-watch");
rpc!(EventlogWatchCancel => none, "job-info.eventlog-watch-cancel");
rpc!(UpdateWatch => stream Json, "job-info.update-watch");
rpc!(UpdateWatchCancel => none, "job-info.update-watch-cancel");
rpc!(Pull => Chunk, "job-info.pull");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_r_and_jobspec_travel_as_objects() {
        let values = [("R", r#"{"version":1}"#), ("eventlog", "{}\n")].map(|(key, value)| (key.into(), value.into()));
        let found = Values {
            id: JobId(7),
            values: values.into(),
            json_decode: true,
        };
        assert_eq!(
            found.encode().unwrap(),
            "{\"id\":7,\"R\":{\"version\":1},\"eventlog\":\"{}\\n\"}\0"
        );
        assert_eq!(Values::decode(found.encode()), Ok(found));
    }
}
