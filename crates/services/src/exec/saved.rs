// SPDX-License-Identifier: MPL-2.0
//! What the next execution service needs of a running job, and neither its eventlogs nor its hosts can tell.
//!
//! It is the key `exec` of the job's directory, which exists from before the launch until the end is stored. It is
//! written in the same transactions as the job's output, so it says exactly which output is stored. Each line is a
//! [`Saved`] with what has changed, so a write costs no more for a job on many nodes.
//!
//! The key `exec-cause` has the exception for which the job was ended. The job manager records that too, but in another
//! write, which may fail when this one does not.

use std::collections::BTreeSet;
use std::mem;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::{Exception, WaitStatus};
use ferroflux_wire::proto::kvs::{Key, Op};
use ferroflux_wire::proto::shell::Incarnation;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::stdio::Counts;

/// The key is written afresh once it has so many lines more than the job has nodes and PMI names.
const SPARE_LINES: usize = 64;

pub(crate) fn key(job: JobId) -> Key {
    job.kvs_key("exec").into()
}

pub(crate) fn cause_key(job: JobId) -> Key {
    job.kvs_key("exec-cause").into()
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Saved {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hosts: Vec<(Rank, Incarnation)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    heard: Vec<(Rank, u64)>,
    /// The PMI names, each with its port unless it was unpublished.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<(String, Option<String>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<State>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct State {
    counts: Counts,
    /// Whether the output and the input have their headers.
    headers: [bool; 2],
    critical: Option<Idset>,
    lost: Idset,
    abandoned: Idset,
    status: Option<WaitStatus>,
    last_step: u32,
    /// The expiration in R, and the one that is kept in its place.
    expirations: [Option<Timestamp>; 2],
}

/// What has changed since the last write.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Unsaved {
    /// The lines that the key has. It has none if the instance is not resumable.
    lines: usize,
    is_changed: bool,
    heard: BTreeSet<Rank>,
    names: BTreeSet<String>,
}

impl Unsaved {
    pub fn note(&mut self) {
        self.is_changed = self.lines > 0;
    }

    pub fn note_heard(&mut self, rank: Rank) {
        self.heard.insert(rank);
        self.note();
    }

    pub fn note_name(&mut self, service: String) {
        self.names.extend((self.lines > 0).then_some(service));
        self.note();
    }

    pub fn is_changed(&self) -> bool {
        self.is_changed
    }
}

fn line(saved: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(saved).expect("its keys are all strings");
    line.push(b'\n');
    line
}

impl Job {
    fn hosts(&self) -> Vec<(Rank, Incarnation)> {
        self.run.tether.hosts.iter().map(|(rank, host)| (*rank, *host)).collect()
    }

    /// Makes the key.
    pub(super) fn save_hosts(&mut self) {
        self.record.add(Op::put(key(self.id), line(&Saved { hosts: self.hosts(), ..Saved::default() })));
        self.unsaved.lines = 1;
        if self.run.critical.is_some() {
            self.unsaved.note();
        }
    }

    pub(super) fn save_cause(&mut self, exception: &Exception) {
        self.record.add(Op::put(cause_key(self.id), line(exception)));
        self.cause = Some(exception.clone());
    }

    /// Adds the changes to the next transaction. That must be taken before anything else happens to the job.
    pub(super) fn save(&mut self) {
        if !self.unsaved.is_changed {
            return;
        }
        let (Unsaved { lines, heard, names, .. }, run) = (mem::take(&mut self.unsaved), &self.run);
        let is_whole = lines > SPARE_LINES + run.tether.hosts.len() + run.pmi.names.len();
        let numbered = |rank: &Rank| Some((*rank, *run.tether.heard.get(rank)?));
        let named = |service: &String| (service.clone(), run.pmi.names.get(service).cloned());
        let text = line(&Saved {
            hosts: if is_whole { self.hosts() } else { Vec::new() },
            heard: match is_whole {
                true => run.tether.heard.keys().filter_map(numbered).collect(),
                false => heard.iter().filter_map(numbered).collect(),
            },
            names: match is_whole {
                true => run.pmi.names.keys().map(named).collect(),
                false => names.iter().map(named).collect(),
            },
            state: Some(State {
                counts: run.stdio.counts.clone(),
                headers: self.record.headers(),
                critical: run.critical.clone(),
                lost: run.lost.clone(),
                abandoned: run.tether.abandoned.clone(),
                status: self.status,
                last_step: run.last_step,
                expirations: [self.resources.expiration, self.expiration],
            }),
        });
        self.unsaved.lines = if is_whole { 1 } else { lines + 1 };
        self.record.add(if is_whole { Op::put(key(self.id), text) } else { Op::append(key(self.id), text) });
    }

    /// Removes the key with the next transaction.
    pub(super) fn discard_saved(&mut self) {
        if mem::take(&mut self.unsaved).lines > 0 {
            self.record.add(Op::Unlink(key(self.id)));
        }
    }

    /// Takes what an earlier service has saved. `has_outline` tells whether that had begun the job's output.
    pub(super) fn restore(&mut self, text: &[u8], has_outline: bool) -> serde_json::Result<()> {
        let (run, mut last) = (&mut self.run, State::default());
        self.unsaved.lines = text.iter().filter(|byte| **byte == b'\n').count().max(1);
        for saved in serde_json::Deserializer::from_slice(text).into_iter() {
            let Saved { hosts, heard, names, state } = saved?;
            run.tether.hosts.extend(hosts);
            run.tether.heard.extend(heard);
            for (service, port) in names {
                match port {
                    Some(port) => run.pmi.names.insert(service, port),
                    None => run.pmi.names.remove(&service),
                };
            }
            last = state.unwrap_or(last);
        }
        run.begin(&run.tether.hosts.keys().copied().collect());
        run.active.remove_all(&last.abandoned);
        run.grown = self.resources.ranks().difference(&run.ranks).difference(&last.lost);
        (run.stdio.counts, run.critical, run.lost) = (last.counts, last.critical, last.lost);
        (run.tether.abandoned, run.last_step) = (last.abandoned, last.last_step);
        self.status = last.status.or(Some(WaitStatus::SUCCESS));
        self.record.set_headers([last.headers[0] || has_outline, last.headers[1]]);
        if last.expirations[0].is_some() && last.expirations[0] == self.resources.expiration {
            self.expiration = last.expirations[1];
        }
        Ok(())
    }
}
