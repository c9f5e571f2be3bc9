// SPDX-License-Identifier: MPL-2.0
//! Following one key of one job as it grows, which pulls and both kinds of watch have in common.
//!
//! A reader goes round a loop: read the main eventlog, read the key, give both to its [`Responder`], and wait until
//! either has grown. The eventlog is read first, so if it says that the key is complete, the key is read whole.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::AttemptNumber;
use ferroflux_service::{CallKey, Caller};
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::kvs::{KvsData, Read, ReadCancel};
use ferroflux_wire::{Cred, Errno, Error, Matchtag, Rpc, Sender};
use rustc_hash::FxHashMap;

use super::main_log::{JobKey, MainLog, is_missing};
use super::{Cx, JobInfoService};

/// How much of an eventlog is read at a time.
pub const CHUNK_BYTES: u64 = 1 << 20;
/// Up to this many eventlogs that are longer than [`LONG_EVENTLOG`] are cached, so that only their new events are read.
const CACHED_LOGS: usize = 256;
const LONG_EVENTLOG: u64 = 4 << 10;

/// Names a reader. Unlike a matchtag it is never used again, so a late answer can't reach the wrong reader.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ReaderId(u64);

/// The result of one round of a reader.
pub struct Reading<'a> {
    pub log: &'a MainLog,
    pub key: &'a JobKey,
    /// The bytes from the offset on.
    pub bytes: Bytes,
    /// The size of the whole value, unless the key is missing.
    pub size: Option<u64>,
    /// Whether nothing will ever follow `bytes` under this attempt's key.
    pub is_last: bool,
}

/// The next step of a reader.
pub enum Next {
    /// Its request has had its last response.
    Done,
    /// Begins a round once the key is longer than this, or the job has a new event.
    AwaitBytes(u64),
    /// Begins a round once the job has a new event.
    AwaitEvent,
    /// Goes on with the same key of the next attempt.
    FollowAttempt,
    /// Its responder will call [`Readers::begin_round`].
    Paused,
}

/// Turns the rounds of a reader into the responses to one request.
pub trait Responder {
    /// Whether it reads the key of one attempt after another, beginning with the present one.
    fn spans_attempts(&self) -> bool {
        false
    }

    /// The offset and the most bytes to read next.
    fn wanted(&self) -> (u64, u64);

    /// Sends the responses that are due. An error is the last response.
    fn respond(&mut self, reading: Reading<'_>, reader_id: ReaderId, cx: &mut Cx) -> Result<Next, Error>;

    /// Sends `error` as the last response.
    fn end(&self, error: Error, cx: &mut Cx);
}

struct LogFollower {
    call: CallKey,
    cred: Cred,
    id: JobId,
    key: JobKey,
    responder: Box<dyn Responder>,
    /// The reads that wait in the KVS, for the eventlog and for the key.
    waits: [Option<Matchtag>; 2],
}

impl LogFollower {
    fn stop_waiting(&mut self, cx: &mut Cx) {
        for matchtag in self.waits.iter_mut().filter_map(Option::take) {
            cx.forget(matchtag);
            cx.on_behalf_of(self.cred).send(ReadCancel { matchtag });
        }
    }

    fn wait(&mut self, slot: usize, key: String, past: u64, reader_id: ReaderId, cx: &mut Cx) {
        let then =
            move |service: &mut JobInfoService, answer, cx: &mut Cx| service.readers.wake(reader_id, slot, answer, cx);
        self.waits[slot] = Some(
            cx.on_behalf_of(self.cred)
                .call(Read::range(key, past, 1).waiting(), then),
        );
    }
}

/// Every open reader.
#[derive(Default)]
pub struct Readers {
    by_id: FxHashMap<ReaderId, LogFollower>,
    by_call: BTreeMap<CallKey, ReaderId>,
    issued: u64,
    cache: FxHashMap<JobId, MainLog>,
}

impl Readers {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Starts to follow the key `path` of job `id` for `caller`.
    pub fn open<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
        id: JobId,
        path: &str,
        responder: impl Responder + 'static,
        cx: &mut Cx,
    ) {
        self.issued += 1;
        let (reader_id, call) = (ReaderId(self.issued), caller.key().clone());
        if let Some(&superseded) = self.by_call.get(&call) {
            self.remove(superseded, cx);
        }
        self.by_call.insert(call.clone(), reader_id);
        let key = JobKey::parse(path);
        let reader = LogFollower {
            call,
            cred: caller.cred(),
            id,
            key,
            responder: Box::new(responder),
            waits: [None; 2],
        };
        self.by_id.insert(reader_id, reader);
        self.begin_round(reader_id, cx);
    }

    /// Ends a request with `ENODATA`, if it is still open.
    pub fn cancel(&mut self, call: &CallKey, cx: &mut Cx) {
        if let Some(&reader_id) = self.by_call.get(call) {
            self.end(reader_id, Errno::ENODATA.into(), cx);
        }
    }

    /// Forgets the requests of a sender that has gone.
    pub fn drop_all_of(&mut self, sender: &Sender, cx: &mut Cx) {
        let reader_ids: Vec<_> = self
            .by_call
            .range(CallKey::all_of(sender.clone()))
            .map(|(_, &reader_id)| reader_id)
            .collect();
        for reader_id in reader_ids {
            self.remove(reader_id, cx);
        }
    }

    /// Begins a round of the loop.
    pub fn begin_round(&mut self, reader_id: ReaderId, cx: &mut Cx) {
        if let Some(reader) = self.by_id.get(&reader_id) {
            let known = self
                .cache
                .get(&reader.id)
                .cloned()
                .unwrap_or_else(|| MainLog::unread(reader.id));
            cx.on_behalf_of(reader.cred)
                .call(known.request_more(), move |service, answer, cx| {
                    service.readers.read_key(reader_id, known, answer, cx)
                });
        }
    }

    fn read_key(&mut self, reader_id: ReaderId, known: MainLog, eventlog: Result<KvsData, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_id.get_mut(&reader_id) else {
            return;
        };
        // An eventlog that has become shorter was replaced, so the cached one is wrong.
        if eventlog.as_ref().is_ok_and(|eventlog| eventlog.size < known.size) {
            self.cache.remove(&reader.id);
            return self.begin_round(reader_id, cx);
        }
        let log = match known.extended(reader.cred, eventlog) {
            Ok(log) => log,
            Err(error) => return self.end(reader_id, error, cx),
        };
        if log.size > LONG_EVENTLOG && log.tail.ends_with(b"\n") {
            if self.cache.len() == CACHED_LOGS {
                self.cache.clear();
            }
            let cached = MainLog {
                tail: Bytes::new(),
                ..log.clone()
            };
            self.cache.insert(log.id, cached);
        }
        if reader.responder.spans_attempts() {
            reader.key.attempt.get_or_insert(log.job.attempt_number());
        }
        let (offset, limit) = reader.responder.wanted();
        let (size, held) = (log.size, log.tail.len() as u64);
        // A reader of the main eventlog needs no second read if its bytes have just been read.
        if reader.key.is_main_log()
            && let Some(from) = offset.checked_sub(size - held)
        {
            let bytes = log
                .tail
                .slice(from.min(held) as usize..from.saturating_add(limit).min(held) as usize);
            return self.respond(reader_id, &log, Ok(KvsData { bytes, size }), cx);
        }
        let read = Read::range(log.locate(&reader.key), offset, limit);
        cx.on_behalf_of(reader.cred).call(read, move |service, answer, cx| {
            service.readers.check_attempt(reader_id, log, answer, cx)
        });
    }

    /// The job may have gone back to the queue between the two reads of a round. The key then seemed to be missing, or
    /// held the next attempt's bytes. So the eventlog is read once more, and in that case the round starts again.
    fn check_attempt(&mut self, reader_id: ReaderId, log: MainLog, answer: Result<KvsData, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_id.get(&reader_id) else {
            return;
        };
        if !log.may_move(&reader.key) || (log.job.attempt().is_none() && answer.is_err()) {
            return self.respond(reader_id, &log, answer, cx);
        }
        let cred = reader.cred;
        cx.on_behalf_of(cred)
            .call(log.request_more(), move |service, more, cx| {
                let later = log.clone().extended(cred, more);
                if later.is_ok_and(|later| later.job.attempt_number() == log.job.attempt_number()) {
                    service.readers.respond(reader_id, &log, answer, cx);
                } else {
                    service.readers.begin_round(reader_id, cx);
                }
            });
    }

    fn respond(&mut self, reader_id: ReaderId, log: &MainLog, answer: Result<KvsData, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_id.get_mut(&reader_id) else {
            return;
        };
        // A read that waits behind a link to no namespace would fail at once, again and again.
        let can_wait_for_key = !matches!(&answer, Err(error) if error.errno != Errno::ENOENT);
        let (bytes, size) = match answer {
            Ok(data) => (data.bytes, Some(data.size)),
            Err(error) if is_missing(&error) => (Bytes::new(), None),
            Err(error) => return self.end(reader_id, error, cx),
        };
        let seen = reader.responder.wanted().0.saturating_add(bytes.len() as u64);
        let is_last = log.is_complete(&reader.key) && seen >= size.unwrap_or(0);
        let reading = Reading {
            log,
            key: &reader.key,
            bytes,
            size,
            is_last,
        };
        let past = match reader.responder.respond(reading, reader_id, cx) {
            Ok(Next::AwaitBytes(past)) if size.is_some_and(|size| size > past) => {
                return self.begin_round(reader_id, cx);
            }
            // A read that waits past the start of a missing key would also fail at once.
            Ok(Next::AwaitBytes(1..)) if size.is_none() && can_wait_for_key => {
                let error = Error::not_found(format_args!("the key {} of job {} was removed", reader.key, reader.id));
                return self.end(reader_id, error, cx);
            }
            Ok(Next::AwaitBytes(past)) if can_wait_for_key && !reader.key.is_main_log() => Some(past),
            Ok(Next::AwaitBytes(_) | Next::AwaitEvent) => None,
            Ok(Next::FollowAttempt) => {
                reader.key.attempt = reader
                    .key
                    .attempt
                    .map(|attempt| AttemptNumber(attempt.0.saturating_add(1)));
                return self.begin_round(reader_id, cx);
            }
            Ok(Next::Paused) => return,
            Ok(Next::Done) => return drop(self.remove(reader_id, cx)),
            Err(error) => return self.end(reader_id, error, cx),
        };
        reader.wait(0, reader.id.kvs_key(MAIN_LOG), log.size, reader_id, cx);
        if let Some(past) = past {
            reader.wait(1, log.locate(&reader.key), past, reader_id, cx);
        }
    }

    fn wake(&mut self, reader_id: ReaderId, slot: usize, answer: Result<KvsData, Error>, cx: &mut Cx) {
        let Some(reader) = self.by_id.get_mut(&reader_id) else {
            return;
        };
        reader.waits[slot] = None;
        reader.stop_waiting(cx);
        match answer {
            Err(error) if !is_missing(&error) => self.end(reader_id, error, cx),
            _ => self.begin_round(reader_id, cx),
        }
    }

    fn end(&mut self, reader_id: ReaderId, error: Error, cx: &mut Cx) {
        if let Some(reader) = self.remove(reader_id, cx) {
            reader.responder.end(error, cx);
        }
    }

    fn remove(&mut self, reader_id: ReaderId, cx: &mut Cx) -> Option<LogFollower> {
        let mut reader = self.by_id.remove(&reader_id)?;
        self.by_call.remove(&reader.call);
        reader.stop_waiting(cx);
        Some(reader)
    }
}
