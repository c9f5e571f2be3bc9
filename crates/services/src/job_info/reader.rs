// SPDX-License-Identifier: MPL-2.0
//! Following one key of one job as it grows, which pulls and both kinds of watch have in common.
//!
//! A reader goes round a loop: read the main eventlog, read the key, show both to its [`Follower`], and wait until
//! either has grown. The eventlog is read first, so if it says that the key is final, the key is read whole.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_service::{CallKey, Caller};
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::kvs::{Data, Read, ReadCancel};
use ferroflux_wire::{Cred, Errno, Error, Matchtag, Rpc, Sender};
use rustc_hash::FxHashMap;

use super::record::{Record, is_absence};
use super::{Cx, JobInfoService};

/// How much of an eventlog is read at a time.
pub const PORTION_BYTES: u64 = 1 << 20;
/// Of so many eventlogs that are longer than this, it is remembered what they said, and only what is new is read.
const REMEMBERED_RECORDS: usize = 256;
const LONG_EVENTLOG: u64 = 4 << 10;

/// Names a reader. Unlike a matchtag it is never used again, so a late answer can't reach the wrong reader.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

/// What a reader saw of its key.
pub struct Sight<'a> {
    pub record: &'a Record,
    pub key: &'a str,
    /// The bytes from the offset on.
    pub bytes: Bytes,
    /// The size of the whole value, unless the key is missing.
    pub size: Option<u64>,
    /// Whether nothing will ever follow `bytes`.
    pub is_last: bool,
}

/// What a reader does next.
pub enum Next {
    /// Its request has had its last response.
    Done,
    /// Looks again once the key is longer than this, or the job has a new event.
    AwaitBytes(u64),
    /// Looks again once the job has a new event.
    AwaitEvent,
    /// Its follower will call [`Readers::look`].
    Paused,
}

/// Answers one request from what a reader sees.
pub trait Follower {
    /// The offset and the most bytes that it wants to see next.
    fn wanted(&self) -> (u64, u64);

    /// Sends what it can. An error is the last response.
    fn see(&mut self, sight: Sight<'_>, ticket: Ticket, cx: &mut Cx) -> Result<Next, Error>;

    /// Sends `error` as the last response.
    fn end(&self, error: Error, cx: &mut Cx);
}

struct Reader {
    call: CallKey,
    cred: Cred,
    id: JobId,
    key: String,
    follower: Box<dyn Follower>,
    /// The reads that wait in the KVS, for the eventlog and for the key.
    waits: [Option<Matchtag>; 2],
}

impl Reader {
    fn stop_waiting(&mut self, cx: &mut Cx) {
        for matchtag in self.waits.iter_mut().filter_map(Option::take) {
            cx.forget(matchtag);
            cx.on_behalf_of(self.cred).send(ReadCancel { matchtag });
        }
    }

    fn wait(&mut self, slot: usize, key: String, past: u64, ticket: Ticket, cx: &mut Cx) {
        let then =
            move |service: &mut JobInfoService, answer, cx: &mut Cx| service.readers.wake(ticket, slot, answer, cx);
        self.waits[slot] = Some(cx.on_behalf_of(self.cred).call(Read::range(key, past, 1).waiting(), then));
    }
}

/// Every open reader.
#[derive(Default)]
pub struct Readers {
    by_ticket: FxHashMap<Ticket, Reader>,
    by_call: BTreeMap<CallKey, Ticket>,
    issued: u64,
    long_records: FxHashMap<JobId, Record>,
}

impl Readers {
    pub fn count(&self) -> usize {
        self.by_ticket.len()
    }

    /// Starts to follow `key` of job `id` for `caller`.
    pub fn open<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
        id: JobId,
        key: String,
        follower: impl Follower + 'static,
        cx: &mut Cx,
    ) {
        self.issued += 1;
        let (ticket, call) = (Ticket(self.issued), caller.key().clone());
        if let Some(&superseded) = self.by_call.get(&call) {
            self.remove(superseded, cx);
        }
        self.by_call.insert(call.clone(), ticket);
        let reader = Reader { call, cred: caller.cred(), id, key, follower: Box::new(follower), waits: [None; 2] };
        self.by_ticket.insert(ticket, reader);
        self.look(ticket, cx);
    }

    /// Ends a request with `ENODATA`, if it is still open.
    pub fn cancel(&mut self, call: &CallKey, cx: &mut Cx) {
        if let Some(&ticket) = self.by_call.get(call) {
            self.end(ticket, Errno::ENODATA.into(), cx);
        }
    }

    /// Forgets the requests of a sender that has gone.
    pub fn drop_all_of(&mut self, sender: &Sender, cx: &mut Cx) {
        let tickets: Vec<_> = self.by_call.range(CallKey::all_of(sender.clone())).map(|(_, &ticket)| ticket).collect();
        for ticket in tickets {
            self.remove(ticket, cx);
        }
    }

    /// Begins a round of the loop.
    pub fn look(&mut self, ticket: Ticket, cx: &mut Cx) {
        if let Some(reader) = self.by_ticket.get(&ticket) {
            let known = self.long_records.get(&reader.id).cloned().unwrap_or_else(|| Record::unread(reader.id));
            cx.on_behalf_of(reader.cred).call(known.request_more(), move |service, answer, cx| {
                service.readers.read_key(ticket, known, answer, cx)
            });
        }
    }

    fn read_key(&mut self, ticket: Ticket, known: Record, eventlog: Result<Data, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_ticket.get(&ticket) else { return };
        if eventlog.as_ref().is_ok_and(|eventlog| eventlog.size < known.size) {
            self.long_records.remove(&reader.id);
            return self.look(ticket, cx);
        }
        let record = match known.extended(reader.cred, eventlog) {
            Ok(record) => record,
            Err(error) => return self.end(ticket, error, cx),
        };
        if record.size > LONG_EVENTLOG && record.eventlog.ends_with(b"\n") {
            if self.long_records.len() == REMEMBERED_RECORDS {
                self.long_records.clear();
            }
            self.long_records.insert(record.id, record.digest());
        }
        let (offset, limit) = reader.follower.wanted();
        let (size, held) = (record.size, record.eventlog.len() as u64);
        if let Some(from) = offset.checked_sub(size - held).filter(|_| reader.key == MAIN_LOG) {
            let bytes = record.eventlog.slice(from.min(held) as usize..from.saturating_add(limit).min(held) as usize);
            return self.show(ticket, &record, Ok(Data { bytes, size }), cx);
        }
        let read = Read::range(reader.id.kvs_key(&reader.key), offset, limit);
        cx.on_behalf_of(reader.cred)
            .call(read, move |service, answer, cx| service.readers.show(ticket, &record, answer, cx));
    }

    fn show(&mut self, ticket: Ticket, record: &Record, answer: Result<Data, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_ticket.get_mut(&ticket) else { return };
        // A read that waits behind a link to no namespace would fail at once, again and again.
        let can_wait_for_key = !matches!(&answer, Err(error) if error.errno != Errno::ENOENT);
        let (bytes, size) = match answer {
            Ok(data) => (data.bytes, Some(data.size)),
            Err(error) if is_absence(&error) => (Bytes::new(), None),
            Err(error) => return self.end(ticket, error, cx),
        };
        let seen = reader.follower.wanted().0.saturating_add(bytes.len() as u64);
        let is_last = record.is_final(&reader.key) && seen >= size.unwrap_or(0);
        let past = match reader.follower.see(Sight { record, key: &reader.key, bytes, size, is_last }, ticket, cx) {
            Ok(Next::AwaitBytes(past)) if size.is_some_and(|size| size > past) => return self.look(ticket, cx),
            // So would one that waits past the start of a missing key.
            Ok(Next::AwaitBytes(1..)) if size.is_none() && can_wait_for_key => {
                let error = Error::not_found(format_args!("the key {} of job {} was removed", reader.key, reader.id));
                return self.end(ticket, error, cx);
            }
            Ok(Next::AwaitBytes(past)) => Some(past).filter(|_| can_wait_for_key && reader.key != MAIN_LOG),
            Ok(Next::AwaitEvent) => None,
            Ok(Next::Paused) => return,
            Ok(Next::Done) => return drop(self.remove(ticket, cx)),
            Err(error) => return self.end(ticket, error, cx),
        };
        reader.wait(0, reader.id.kvs_key(MAIN_LOG), record.size, ticket, cx);
        if let Some(past) = past {
            reader.wait(1, reader.id.kvs_key(&reader.key), past, ticket, cx);
        }
    }

    fn wake(&mut self, ticket: Ticket, slot: usize, answer: Result<Data, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_ticket.get_mut(&ticket) else { return };
        reader.waits[slot] = None;
        reader.stop_waiting(cx);
        match answer {
            Err(error) if !is_absence(&error) => self.end(ticket, error, cx),
            _ => self.look(ticket, cx),
        }
    }

    fn end(&mut self, ticket: Ticket, error: Error, cx: &mut Cx) {
        if let Some(reader) = self.remove(ticket, cx) {
            reader.follower.end(error, cx);
        }
    }

    fn remove(&mut self, ticket: Ticket, cx: &mut Cx) -> Option<Reader> {
        let mut reader = self.by_ticket.remove(&ticket)?;
        self.by_call.remove(&reader.call);
        reader.stop_waiting(cx);
        Some(reader)
    }
}
