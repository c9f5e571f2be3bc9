// SPDX-License-Identifier: MPL-2.0
//! The saved state of a running attempt: whatever can't be recovered from its eventlogs or its hosts.
//!
//! That state is kept only in [`Durable`], so there is no second copy to keep consistent. A reload hands it to the next
//! service with the job. For a restart it is stored under the key `exec` of the job's directory, from before the launch
//! until the end is stored. The key is written in the same transactions as the job's output, so it says exactly which
//! output is stored.
//!
//! The first line of the key is a `Durable`, and each further line a [`Delta`], so a write costs no more for a job on
//! many nodes. Every release must read what earlier ones wrote: give a new field a default, and rename none.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::{AttemptNumber, Usage, WaitStatus};
use ferroflux_pmi::{Code, NameRequest, Names};
use ferroflux_wire::proto::exec::{CAUSE_KEY, NoRerun, Raised, SAVED_KEY};
use ferroflux_wire::proto::kvs::{Key, Op};
use ferroflux_wire::proto::shell::Incarnation;
use serde::{Deserialize, Serialize};

/// The key is rewritten as one line once it has this many lines more than the job has nodes and PMI names.
const SPARE_LINES: usize = 64;

pub(super) fn key(job: JobId) -> Key {
    job.kvs_key(SAVED_KEY).into()
}

pub(super) fn cause_key(job: JobId) -> Key {
    job.kvs_key(CAUSE_KEY).into()
}

/// The value of the key `exec-cause`: why the attempt was ended. The job manager records that too, but in another
/// write, which may fail when this one does not.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cause {
    #[serde(flatten)]
    pub raised: Raised,
    /// Why the job can't run again. It is added when the attempt ends, so that a restarted service reports the same
    /// finish.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_rerun: Option<NoRerun>,
    /// Likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Durable {
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: AttemptNumber,
    /// How long the tasks may run on a node that has no contact with rank 0, if that is limited. See `lease`.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Duration>,
    /// The host of each rank at the launch. It is empty, and nothing is stored, if the instance is not resumable.
    #[serde(with = "pairs", skip_serializing_if = "is_default")]
    hosts: BTreeMap<Rank, Incarnation>,
    /// The number of the last numbered event that was received from each rank.
    #[serde(with = "pairs", skip_serializing_if = "is_default")]
    heard: BTreeMap<Rank, u64>,
    /// The PMI names with their ports.
    #[serde(with = "pairs", skip_serializing_if = "is_default")]
    names: BTreeMap<String, String>,
    /// Call [`Durable::mark_changed`] after a change that the hosts would not report again.
    #[serde(skip_serializing_if = "is_default")]
    pub state: DurableState,
    #[serde(skip)]
    changes: Changes,
}

/// The small part of [`Durable`], which every line has in full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct DurableState {
    pub counts: StdioCounts,
    /// Whether the output log and the input log have their headers.
    pub headers: (bool, bool),
    /// The ranks whose loss ends the job. `None` means all.
    pub critical: Option<Idset>,
    /// The ranks whose loss has been reported.
    pub lost: Idset,
    /// The ranks that the job no longer waits for. If one comes back, its tasks are killed.
    pub abandoned: Idset,
    /// The greatest wait status so far. It is `None` until the attempt has started.
    pub status: Option<WaitStatus>,
    /// The number of the last step that was added.
    pub last_step: u32,
    /// If the time limit was extended for a delay: the expiration in the job's R, and the later one that replaces it.
    #[serde(rename = "expirations")]
    pub extension: (Option<Timestamp>, Option<Timestamp>),
    /// The usage of the added steps that have ended. The hosts keep that of the main step.
    #[serde(skip_serializing_if = "is_default")]
    pub added_usage: Option<Usage>,
    /// Whether some tasks were given up without proof that they have stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub tasks_may_run: bool,
    /// When the tasks that were given up have surely been paused, if the finish does not wait for that.
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Option<Timestamp>,
}

/// How much standard I/O has passed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct StdioCounts {
    /// The bytes that the tasks have written to each stream, for the KVS.
    pub written: [u64; 2],
    /// The bytes of input.
    pub read: u64,
    /// For each client that numbers its input, the number of its last piece.
    pub writers: BTreeMap<u64, u64>,
}

/// The changes to a [`Durable`] since the line before.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Delta {
    #[serde(skip_serializing_if = "is_default")]
    heard: Vec<(Rank, u64)>,
    /// A name without a port has been unpublished.
    #[serde(skip_serializing_if = "is_default")]
    names: Vec<(String, Option<String>)>,
    state: DurableState,
}

/// The changes that are not stored yet.
#[derive(Clone, Debug, Default)]
struct Changes {
    is_changed: bool,
    heard: BTreeSet<Rank>,
    names: BTreeSet<String>,
    /// How many lines have been appended to the key.
    appended: usize,
}

impl Durable {
    /// Reads the key.
    pub fn parse(text: &[u8]) -> serde_json::Result<Durable> {
        let mut lines = serde_json::Deserializer::from_slice(text);
        let mut whole = Durable::deserialize(&mut lines)?;
        for delta in lines.into_iter() {
            let Delta { heard, names, state } = delta?;
            whole.heard.extend(heard);
            for (service, port) in names {
                match port {
                    Some(port) => whole.names.insert(service, port),
                    None => whole.names.remove(&service),
                };
            }
            whole.state = state;
            whole.changes.appended += 1;
        }
        Ok(whole)
    }

    /// Records the hosts that the attempt is about to be launched on, and returns the operation that creates the key.
    pub fn create(&mut self, job: JobId, hosts: BTreeMap<Rank, Incarnation>) -> Option<Op> {
        self.hosts = hosts;
        self.is_stored().then(|| Op::put(key(job), json_line(self)))
    }

    /// Returns the operation that stores the changes, if there are any. It must be in the same transaction as the job's
    /// output so far.
    pub fn take_changes(&mut self, job: JobId) -> Option<Op> {
        if !self.changes.is_changed {
            return None;
        }
        let changes = mem::take(&mut self.changes);
        if changes.appended >= SPARE_LINES + self.hosts.len() + self.names.len() {
            return Some(Op::put(key(job), json_line(self)));
        }
        self.changes.appended = changes.appended + 1;
        let heard = changes.heard.into_iter().map(|rank| (rank, self.heard(rank))).collect();
        let names = changes
            .names
            .iter()
            .map(|service| (service.clone(), self.names.get(service).cloned()))
            .collect();
        Some(Op::append(
            key(job),
            json_line(&Delta {
                heard,
                names,
                state: self.state.clone(),
            }),
        ))
    }

    /// Returns the operation that removes the key, if it exists. Nothing is stored after that.
    pub fn remove(&mut self, job: JobId) -> Option<Op> {
        self.changes = Changes::default();
        let hosts = mem::take(&mut self.hosts);
        (!hosts.is_empty()).then(|| Op::Unlink(key(job)))
    }

    fn is_stored(&self) -> bool {
        !self.hosts.is_empty()
    }

    pub fn mark_changed(&mut self) {
        self.changes.is_changed = self.is_stored();
    }

    pub fn is_changed(&self) -> bool {
        self.changes.is_changed
    }

    pub fn hosts(&self) -> &BTreeMap<Rank, Incarnation> {
        &self.hosts
    }

    pub fn heard(&self, rank: Rank) -> u64 {
        self.heard.get(&rank).copied().unwrap_or(0)
    }

    /// Records that the event `number` has come from a rank. Returns false if it is a duplicate.
    pub fn mark_received(&mut self, rank: Rank, number: u64) -> bool {
        let is_new = number > self.heard(rank);
        if is_new {
            self.heard.insert(rank, number);
            self.changes.heard.insert(rank);
            self.mark_changed();
        }
        is_new
    }

    /// The port of a PMI name.
    pub fn name(&self, service: &str) -> Option<&str> {
        self.names.get(service).map(String::as_str)
    }

    /// Publishes, unpublishes or looks up a PMI name.
    pub fn apply_name_request(&mut self, request: NameRequest) -> Result<String, Code> {
        if let NameRequest::Publish { service, .. } | NameRequest::Unpublish { service } = &request
            && self.is_stored()
        {
            self.changes.names.insert(service.clone());
            self.mark_changed();
        }
        let mut names = Names(mem::take(&mut self.names));
        let result = names.apply(request);
        self.names = names.0;
        result
    }

    /// Raises the status to `status`, if the attempt has started.
    pub fn worsen_status(&mut self, status: WaitStatus) {
        if let Some(so_far) = &mut self.state.status {
            so_far.0 = so_far.0.max(status.0);
        }
    }
}

pub(super) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("its keys are strings or numbers");
    line.push(b'\n');
    line
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Stores a map as a list of pairs.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &BTreeMap<K, V>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, K, V, D>(from: D) -> Result<BTreeMap<K, V>, D::Error>
    where
        K: Deserialize<'de> + Ord,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        Vec::<(K, V)>::deserialize(from).map(BTreeMap::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_of_store_format_1_is_read() {
        let text = r#"{"hosts":[[1,77],[2,78]]}
{"heard":[[1,4]],"names":[["a","x"],["b","y"]],"state":{"counts":{"written":[3,0],"read":0,"writers":{}},"headers":[true,false],"critical":null,"lost":"","abandoned":"","status":0,"last_step":0,"expirations":[null,null]}}
{"heard":[[2,1]],"names":[["a",null]],"state":{"counts":{"written":[9,1],"read":5,"writers":{"12":2}},"headers":[true,true],"critical":"1","lost":"2","abandoned":"2","status":9,"last_step":3,"expirations":[100.0,130.0]}}
"#;
        let durable = Durable::parse(text.as_bytes()).unwrap();
        assert_eq!((durable.attempt, durable.lease), (AttemptNumber::FIRST, None));
        assert_eq!(
            durable.hosts,
            [(Rank(1), Incarnation(77)), (Rank(2), Incarnation(78))].into()
        );
        assert_eq!([durable.heard(Rank(1)), durable.heard(Rank(2))], [4, 1]);
        assert_eq!([durable.name("a"), durable.name("b")], [None, Some("y")]);
        let expected = DurableState {
            counts: StdioCounts {
                written: [9, 1],
                read: 5,
                writers: [(12, 2)].into(),
            },
            headers: (true, true),
            critical: Some(Idset::single(1)),
            lost: Idset::single(2),
            abandoned: Idset::single(2),
            status: Some(WaitStatus(9)),
            last_step: 3,
            extension: (Some(Timestamp::from_secs(100)), Some(Timestamp::from_secs(130))),
            ..DurableState::default()
        };
        assert_eq!(durable.state, expected);
    }

    #[test]
    fn the_key_always_reads_as_the_whole_and_stays_short() {
        let (job, mut stored) = (JobId(1), Vec::new());
        let mut durable = Durable {
            attempt: AttemptNumber(2),
            lease: Some(Duration::from_secs(5)),
            ..Durable::default()
        };
        let mut op = durable.create(job, [(Rank(0), Incarnation(7))].into());
        for number in 1..200 {
            match op {
                Some(Op::Put(_, value)) => stored = value.to_bytes().to_vec(),
                Some(Op::Append(_, value)) => stored.extend_from_slice(&value.to_bytes()),
                _ => panic!("a change was not stored"),
            }
            assert_eq!(json_line(&Durable::parse(&stored).unwrap()), json_line(&durable));
            assert!(stored.split(|byte| *byte == b'\n').count() < SPARE_LINES + 10);
            assert!(durable.mark_received(Rank(0), number) && !durable.mark_received(Rank(0), number));
            let (service, port) = (format!("name{}", number % 3), number.to_string());
            let request = if number % 2 == 0 {
                NameRequest::Publish { service, port }
            } else {
                NameRequest::Unpublish { service }
            };
            let _ = durable.apply_name_request(request);
            durable.state.counts.read = number;
            op = durable.take_changes(job);
        }
        assert!(durable.remove(job).is_some());
        durable.mark_changed();
        assert!(durable.take_changes(job).is_none());
    }
}
