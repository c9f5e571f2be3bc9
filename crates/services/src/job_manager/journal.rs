// SPDX-License-Identifier: MPL-2.0
//! Streams of the committed events of all jobs. *Followers* get our form, with a message for each commit, and
//! *consumers* get flux-core's.
//!
//! flux-core's stream begins with a backlog of earlier events, which is read from the KVS as fast as the consumer takes
//! it. Events that are committed meanwhile are buffered, and then sent unless the backlog included them.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Detail, Event, JobEvent, Object, parse_eventlog};
use ferroflux_service::{Access, CallKey, Caller};
use ferroflux_wire::proto::job_manager::{
    CancelJournal, EventsJournal, Follow, JobEvents, Journal, JournalBacklog, JournalChange, JournalStats,
};
use ferroflux_wire::{Error, Matchtag, Sender};
use rustc_hash::FxHashMap;

use super::commit::CommitBatch;
use super::{Cx, JobManager, Topics, stored};

/// How many jobs of the backlog are read at a time.
const BACKLOG_SLICE: usize = 256;

/// One live event in flux-core's form, and its place in the eventlog if it has one.
type Live = (Option<u32>, JobEvents);

struct Consumer {
    caller: Caller<EventsJournal>,
    filter: EventsJournal,
    /// While the backlog is being sent: the jobs that are left, in reverse order, and the buffered live events.
    backlog: Option<(Vec<JobId>, Vec<Live>)>,
    /// How many events of each job the backlog had.
    sent: FxHashMap<JobId, u32>,
}

impl Consumer {
    fn send(&self, mut message: JobEvents, cx: &mut Cx) {
        let EventsJournal { allow, deny, .. } = &self.filter;
        message.events.retain(|JobEvent { event, .. }| {
            allow.as_ref().is_none_or(|names| names.contains_key(event.name()))
                && !deny.as_ref().is_some_and(|names| names.contains_key(event.name()))
        });
        if !message.events.is_empty() {
            cx.reply(&self.caller, message);
        }
    }

    fn send_live(&mut self, (index, message): Live, cx: &mut Cx) {
        match &mut self.backlog {
            Some((_, meanwhile)) => meanwhile.push((index, message)),
            None if index.is_some_and(|index| self.sent.get(&message.id).is_some_and(|sent| index < *sent)) => {}
            None => {
                if index.is_some() {
                    self.sent.remove(&message.id);
                }
                self.send(message, cx);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Listeners {
    followers: BTreeMap<CallKey, Caller<Follow>>,
    consumers: BTreeMap<CallKey, Consumer>,
    events: u64,
}

impl Listeners {
    pub fn stats(&self) -> JournalStats {
        JournalStats {
            listeners: self.followers.len() + self.consumers.len(),
            events: self.events,
        }
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.followers.retain(|key, _| key.sender != *sender);
        self.consumers.retain(|key, _| key.sender != *sender);
    }

    /// Sends the changes that have just been committed.
    pub fn publish(&mut self, batch: &CommitBatch, cx: &mut Cx) {
        if batch.changes.is_empty() {
            return;
        }
        self.events += batch
            .changes
            .iter()
            .filter(|change| matches!(change, JournalChange::Event { .. }))
            .count() as u64;
        for caller in self.followers.values() {
            cx.reply(caller, Journal::Changes(batch.changes.clone()));
        }
        if !self.consumers.is_empty() {
            let jobspecs = batch
                .records
                .iter()
                .map(|record| (record.id, &record.jobspec))
                .collect();
            let now = cx.wall_time();
            for live in batch.changes.iter().filter_map(|change| live(change, &jobspecs, now)) {
                for consumer in self.consumers.values_mut() {
                    consumer.send_live(live.clone(), cx);
                }
            }
        }
    }
}

fn live(change: &JournalChange, jobspecs: &FxHashMap<JobId, &Bytes>, now: Timestamp) -> Option<Live> {
    let message = |id, event| JobEvents {
        id,
        events: vec![event],
        jobspec: None,
        resources: None,
    };
    match change {
        JournalChange::Event {
            id,
            index,
            event,
            detail,
        } => {
            let mut message = message(*id, event.clone());
            if matches!(event.event, Event::Submit { .. }) {
                message.jobspec = jobspecs.get(id).and_then(|jobspec| stored::from_json(jobspec).ok());
            }
            if let Detail::Resources(resources) = detail {
                message.resources = serde_json::value::to_raw_value(&resources.without_scheduling()).ok();
            }
            Some((Some(*index), message))
        }
        JournalChange::Annotations { id, annotations } => {
            let context = Object::from_iter([("annotations".to_owned(), Object::clone(annotations).into())]);
            Some((
                None,
                message(
                    *id,
                    JobEvent {
                        timestamp: now,
                        event: Event::other("annotations", Some(context)),
                    },
                ),
            ))
        }
        JournalChange::Purged(_) => None,
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Owner, follow);
    topics.defer(Access::Owner, consume);
    topics.defer(Access::Owner, |manager, CancelJournal { matchtag }, caller, cx| {
        let key = caller.key_of(Matchtag(matchtag));
        if let Some(follower) = manager.journal.followers.remove(&key) {
            cx.end(&follower);
        }
        if let Some(consumer) = manager.journal.consumers.remove(&key) {
            cx.end(&consumer.caller);
        }
        Ok(())
    });
}

fn follow(manager: &mut JobManager, _: Follow, caller: &Caller<Follow>, cx: &mut Cx) -> Result<(), Error> {
    let recorded = manager.jobs.iter().filter(|job| job.is_recorded());
    let backlog = JournalBacklog {
        active: manager.jobs.select(|job| job.is_recorded()),
        finished: manager.history.ids(),
        annotations: recorded
            .filter_map(|job| Some((job.id(), job.annotations()?.clone())))
            .collect(),
    };
    cx.reply(caller, Journal::Backlog(backlog));
    manager.journal.followers.insert(caller.key().clone(), caller.clone());
    Ok(())
}

fn consume(
    manager: &mut JobManager,
    filter: EventsJournal,
    caller: &Caller<EventsJournal>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let mut ids = if filter.full { manager.history.ids() } else { Vec::new() };
    ids.extend(manager.jobs.select(|job| job.is_recorded()));
    ids.reverse();
    let backlog = Some((ids, Vec::new()));
    let consumer = Consumer {
        caller: caller.clone(),
        filter,
        backlog,
        sent: FxHashMap::default(),
    };
    manager.journal.consumers.insert(caller.key().clone(), consumer);
    send_backlog(manager, caller.key().clone(), cx);
    Ok(())
}

/// Sends the next jobs of the backlog. After the last, it sends the end marker and the buffered events.
fn send_backlog(manager: &mut JobManager, key: CallKey, cx: &mut Cx) {
    let Some(consumer) = manager.journal.consumers.get_mut(&key) else {
        return;
    };
    let Some((left, _)) = &mut consumer.backlog else { return };
    let ids: Vec<_> = left.drain(left.len().saturating_sub(BACKLOG_SLICE)..).rev().collect();
    if ids.is_empty() {
        let reply = JobEvents {
            id: JobId::ANY,
            events: Vec::new(),
            jobspec: None,
            resources: None,
        };
        cx.reply(&consumer.caller, reply);
        let (_, meanwhile) = consumer.backlog.take().unwrap_or_default();
        for live in meanwhile {
            consumer.send_live(live, cx);
        }
        return consumer.sent.retain(|&id, _| manager.jobs.get(id).is_some());
    }
    let keys: Vec<_> = ids
        .iter()
        .flat_map(|id| stored::KEYS.map(|key| id.kvs_key(key)))
        .collect();
    stored::read_keys(keys, cx, move |manager, values, cx| {
        let Some(consumer) = manager.journal.consumers.get_mut(&key) else {
            return;
        };
        for (id, [eventlog, jobspec, resources]) in ids.into_iter().zip(values.as_chunks().0) {
            let raw = |value: &Result<Bytes, Error>| stored::from_json(value.as_ref().ok()?).ok();
            let events: Vec<_> = parse_eventlog(eventlog.as_deref().unwrap_or_default())
                .flatten()
                .collect();
            consumer.sent.insert(id, events.len() as u32);
            let reply = JobEvents {
                id,
                events,
                jobspec: raw(jobspec),
                resources: raw(resources),
            };
            consumer.send(reply, cx);
        }
        cx.when_drained(&consumer.caller, |manager, cx| send_backlog(manager, key, cx));
    });
}
