// SPDX-License-Identifier: MPL-2.0
//! The resource events (RFC 44): a bounded journal in memory, and the eventlog of those that must outlast a restart.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_format::eventlog::Entry;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{CallKey, Caller, Level};
use ferroflux_wire::proto::kvs::{Apply, Op};
use ferroflux_wire::proto::resource::{self, JournalEvents};
use ferroflux_wire::{Empty, Error, Json, Rpc, Sender};
use serde::Serialize;
use serde_json::json;

use super::admin_state::AdminState;
use super::{Cx, privacy};

/// Where the KVS holds the eventlog.
pub const EVENTLOG_KEY: &str = "resource.eventlog";

/// The most past events in one response.
const EVENTS_PER_RESPONSE: usize = 1000;

pub struct ResourceJournal {
    entries: VecDeque<Entry>,
    capacity: usize,
    /// The time of the last event that was dropped.
    truncated: Option<Timestamp>,
    /// No event gets an earlier time, even if the clock was set back, because replay goes by time.
    earliest: Timestamp,
    followers: Vec<Caller<resource::Journal>>,
    /// How many events are on their way to the KVS.
    uncommitted: usize,
    /// Whether a checkpoint is to be written, since a change to the admin state could not be.
    pub is_checkpoint_due: bool,
}

impl ResourceJournal {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            capacity,
            truncated: None,
            earliest: Timestamp::ZERO,
            followers: Vec::new(),
            uncommitted: 0,
            is_checkpoint_due: false,
        }
    }

    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        let excess = self.entries.len().saturating_sub(capacity);
        self.truncated = self
            .entries
            .drain(..excess)
            .next_back()
            .map(|entry| entry.timestamp)
            .or(self.truncated);
    }

    /// Takes the events of earlier runs. Returns a time that is after all of them and not before `at_least`, from
    /// which new events count.
    pub fn resume(&mut self, past: Vec<Entry>, at_least: Timestamp) -> Timestamp {
        let after = |entry: &Entry| entry.timestamp + Duration::from_micros(1);
        self.earliest = past.iter().map(after).fold(at_least, Timestamp::max);
        self.entries.extend(past);
        self.set_capacity(self.capacity);
        self.earliest
    }

    /// Returns a time that is after all events so far, and not after any later one.
    pub fn boundary(&mut self) -> Timestamp {
        self.earliest += Duration::from_micros(1);
        self.earliest
    }

    /// Adds an event, and sends it to those who follow. [`ResourceJournal::commit`] makes it last.
    pub fn post(&mut self, name: &str, context: &impl Serialize, resources: &ResourceSet, cx: &mut Cx) -> Entry {
        self.earliest = self.earliest.max(cx.wall_time());
        let mut entry = Entry::new(self.earliest, name);
        if let Json::Object(context) = json!(context) {
            entry.context = context;
        }
        for follower in &self.followers {
            send(follower, vec![entry.clone()], resources, cx);
        }
        self.entries.push_back(entry.clone());
        self.set_capacity(self.capacity);
        entry
    }

    /// Appends an event to the eventlog, in one transaction with `also`.
    pub fn commit(&mut self, entry: &Entry, also: impl IntoIterator<Item = Op>, cx: &mut Cx, then: impl OnCommit) {
        let mut line = Vec::new();
        entry.append_to(&mut line);
        let ops = also.into_iter().chain([Op::append(EVENTLOG_KEY, line)]).collect();
        let changes_admin_state = AdminState::is_changed_by(entry);
        let failed = if changes_admin_state {
            format!(
                "the {} holds, but is recorded only once the disk can be written",
                entry.name
            )
        } else {
            format!("the {} holds for now, but a restart will lose it", entry.name)
        };
        self.uncommitted += 1;
        cx.call(Apply { ops }, move |service, result, cx| {
            service.journal.uncommitted -= 1;
            if result.is_err() && changes_admin_state {
                service.checkpoint_soon(cx);
            }
            then(result.map(|_| Empty).map_err(|error| error.context(failed)), cx);
        });
    }

    pub fn is_committed(&self) -> bool {
        self.uncommitted == 0
    }

    pub fn follow(&mut self, caller: &Caller<resource::Journal>, resources: &ResourceSet, cx: &mut Cx) {
        let truncate = self.truncated.map(|time| Entry::new(time, "truncate"));
        let mut past = truncate.into_iter().chain(self.entries.iter().cloned()).peekable();
        while past.peek().is_some() {
            send(caller, past.by_ref().take(EVENTS_PER_RESPONSE).collect(), resources, cx);
        }
        cx.reply(caller, JournalEvents::default());
        self.followers.push(caller.clone());
    }

    pub fn cancel(&mut self, key: &CallKey, cx: &mut Cx) {
        for follower in self.followers.extract_if(.., |follower| follower.key() == key) {
            cx.end(&follower);
        }
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.followers.retain(|follower| follower.sender() != sender);
    }

    pub fn stats(&self) -> Json {
        json!({"events": self.entries.len(), "followers": self.followers.len()})
    }
}

fn send(follower: &Caller<resource::Journal>, mut events: Vec<Entry>, resources: &ResourceSet, cx: &mut Cx) {
    if !follower.cred().sees_all() {
        for event in &mut events {
            privacy::redact_event(event);
        }
    }
    let defines = events.iter().any(|entry| entry.name == "resource-define");
    let reply = JournalEvents {
        events,
        resources: defines.then(|| Arc::new(resources.without_scheduling())),
    };
    cx.reply(follower, reply);
}

/// A continuation that runs once an event is in the KVS, or has failed to get there.
pub trait OnCommit: FnOnce(Result<Empty, Error>, &mut Cx) + 'static {}

impl<F: FnOnce(Result<Empty, Error>, &mut Cx) + 'static> OnCommit for F {}

/// Answers the request that led to an event.
pub fn answer<R: Rpc<Reply = Empty>>(caller: &Caller<R>) -> impl OnCommit + use<R> {
    let caller = caller.clone();
    move |result, cx: &mut Cx| cx.respond(&caller, result)
}

/// For an event that no request waits for.
pub fn log_failure(result: Result<Empty, Error>, cx: &mut Cx) {
    if let Err(error) = result {
        cx.log(Level::Error, error);
    }
}
