// SPDX-License-Identifier: MPL-2.0
//! `kvs-watch`: sends a key at each change, or once it exists, or sends each append by itself.
//!
//! A watcher of appends holds only an offset and the latest value that it has seen, so a slow one costs no memory and
//! misses nothing, even if its key goes meanwhile. Versions of a directory that pass while an earlier one is being
//! hashed are merged.

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_store::{ObjectKind, ObjectQuery, StoredValue, Touch, TreeEntry, ValueReader};
use ferroflux_wire::proto::kvs::{ClassicWatch, Found, Key, LookupFlags as Flags, TreeObject, WatchCancel};
use ferroflux_wire::{Body, Bytes, Errno, Error};

use super::interest::WaitScope;
use super::rounds::Rounds;
use super::waiting::{KeyFinder, WaitState, WaitingRequest, WakeCause};
use super::{Cx, Kvs, classic};

/// After sending this many bytes, with [`MESSAGE_COST`] for each append, a watcher waits until its caller has read them.
const WINDOW: u64 = 1 << 20;
const MESSAGE_COST: u64 = 128;

/// The least memory that a guest is charged for a watch. It is high to keep watches few, since each write goes to all.
const WATCH_BYTES: usize = 256 << 10;

/// Every flag but 32, which is for commits.
const KNOWN_FLAGS: u32 = 2047 & !32;

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(
        Access::Anyone,
        |kvs, ClassicWatch { key, namespace, flags }, caller, cx| {
            check_flags(flags, caller.is_streaming())?;
            caller.hold(|| WATCH_BYTES)?;
            kvs.waiting.watches += 1;
            let watcher = KeyWatcher {
                caller: caller.clone(),
                serial: kvs.waiting.watches,
                key: Key::new(namespace, key),
                flags,
                state: WatchState::Missing,
                hashing: None,
            };
            kvs.serve(
                caller.key().clone(),
                WaitingRequest::Watch(Box::new(watcher)),
                WakeCause::default(),
                cx,
            );
            Ok(())
        },
    );
    methods.defer(Access::Anyone, |kvs, WatchCancel { matchtag }, caller, cx| {
        kvs.waiting.with_watcher(&caller.key_of(matchtag), |watcher| {
            watcher.reject(Errno::ENODATA.into(), cx)
        });
        Ok(())
    });
}

fn check_flags(flags: Flags, is_streaming: bool) -> Result<(), Error> {
    let (watches, streams) = (flags.has(Flags::WATCH), flags.has(Flags::STREAM));
    if (watches || streams) && !is_streaming {
        return Err(Error::protocol("set the streaming flag to watch a key"));
    }
    let appends = flags.has(Flags::APPEND);
    let faults = [
        (flags.0 & !KNOWN_FLAGS != 0, "some are unknown"),
        (watches && streams, "a key is either watched or streamed"),
        (appends && !watches, "appends can only be watched"),
        (
            flags.has(Flags::INITIAL_SENTINEL) && !appends,
            "the sentinel is for appends",
        ),
        (
            (streams || appends) && ObjectKind::from(flags) != ObjectKind::Value,
            "only a value has parts",
        ),
    ];
    let Some((_, fault)) = faults.iter().find(|(applies, _)| *applies) else {
        return Ok(());
    };
    Err(Error::invalid(format_args!("watch flags {}: {fault}", flags.0)))
}

pub(super) struct KeyWatcher {
    caller: Caller<ClassicWatch>,
    /// Tells it from a later watcher with the same tag.
    serial: u64,
    key: Key,
    flags: Flags,
    state: WatchState,
    /// `Some` while the writer is hashing its answer. The inner value is set if the key was written meanwhile, so that
    /// the watcher is polled again afterwards.
    hashing: Option<Option<WakeCause>>,
}

enum WatchState {
    /// Nothing has been sent.
    Missing,
    /// This was sent last.
    Whole(TreeObject),
    Tail(Tail),
}

/// A value that is sent a write at a time.
struct Tail {
    value: StoredValue,
    reader: ValueReader,
    offset: u64,
    /// The offset at which the sentinel is due.
    sentinel: Option<u64>,
    /// The bytes that were sent since the caller's connection was last drained.
    in_flight: u64,
    /// The error that ends the stream once the whole value has been sent.
    ending: Option<Error>,
}

impl KeyWatcher {
    pub fn scope(&self) -> WaitScope {
        if matches!(ObjectKind::from(self.flags), ObjectKind::Value | ObjectKind::Link) {
            WaitScope::Key
        } else {
            WaitScope::Tree
        }
    }

    pub fn poll(&mut self, finder: &mut KeyFinder, cause: WakeCause, rounds: &mut Rounds, cx: &mut Cx) -> WaitState {
        let wanted = ObjectKind::from(self.flags);
        let found = finder.find(&self.key, wanted.last_link(), self.caller.cred());
        if let Some(again) = &mut self.hashing {
            again.get_or_insert_default().direct = again.and_then(|earlier| earlier.direct).max(cause.direct);
            return WaitState::Waiting;
        }
        if self.flags.has(Flags::APPEND) || self.flags.has(Flags::STREAM) {
            return match found.and_then(|entry| self.extend(entry, cause, &finder.view.reader, cx)) {
                Ok(()) => self.send_writes(cx),
                Err(error) => self.on_lookup_error(error, cx),
            };
        }
        match found
            .and_then(|entry| classic::answer_at_once(finder.view, &entry, &self.key, wanted, self.caller.cred()))
        {
            Ok(Some(object)) => self.send_whole(object, cause, cx),
            Ok(None) => self.ask_writer(cause, rounds),
            Err(error) => self.on_lookup_error(error, cx),
        }
    }

    /// Ends the watch, after sending any appends that its caller does not have yet.
    pub fn end(&mut self, error: Error, cx: &mut Cx) -> WaitState {
        let WatchState::Tail(tail) = &mut self.state else {
            return self.reject(error, cx);
        };
        tail.ending.get_or_insert(error);
        self.send_writes(cx)
    }

    fn reject(&self, error: Error, cx: &mut Cx) -> WaitState {
        cx.reject(&self.caller, error);
        WaitState::Ended
    }

    /// Handles a failed lookup. A key that does not exist yet is waited for, if the flags say so.
    fn on_lookup_error(&mut self, error: Error, cx: &mut Cx) -> WaitState {
        let is_absent = matches!(error.errno, Errno::ENOENT | Errno::ENOTSUP);
        let may_come = self.flags.has(Flags::WAITCREATE) && matches!(self.state, WatchState::Missing);
        if is_absent && may_come {
            WaitState::Waiting
        } else {
            self.end(error, cx)
        }
    }

    fn send_whole(&mut self, object: TreeObject, cause: WakeCause, cx: &mut Cx) -> WaitState {
        let repeats = cause.direct.is_some() && !self.flags.has(Flags::UNIQ) && !self.flags.has(Flags::FULL);
        if repeats || !matches!(&self.state, WatchState::Whole(last) if *last == object) {
            let found = Found {
                val: Some(object.clone()),
            };
            if let Err(error) = self.caller.hold(|| found.encode().map_or(0, |bytes| bytes.len())) {
                return self.reject(error, cx);
            }
            cx.reply(&self.caller, found);
            self.state = WatchState::Whole(object);
        }
        match (self.flags.has(Flags::WATCH), self.caller.is_streaming()) {
            (true, _) => WaitState::Waiting,
            (false, true) => self.reject(Errno::ENODATA.into(), cx),
            (false, false) => WaitState::Ended,
        }
    }

    fn ask_writer(&mut self, cause: WakeCause, rounds: &mut Rounds) -> WaitState {
        let mut query = ObjectQuery::new(self.key.clone(), None, self.flags.into(), self.caller.cred());
        let (call, serial) = (self.caller.key().clone(), self.serial);
        self.hashing = Some(None);
        let then = move |kvs: &mut Kvs, result: Result<TreeObject, Error>, cx: &mut Cx| {
            let mut again = None;
            kvs.waiting.with_watcher(&call, |watcher| {
                if watcher.serial != serial {
                    return WaitState::Waiting;
                }
                again = watcher.hashing.take().flatten();
                match result {
                    Ok(object) => watcher.send_whole(object, cause, cx),
                    Err(error) => watcher.on_lookup_error(error, cx),
                }
            });
            if let Some(cause) = again {
                kvs.wake(call, cause, cx);
            }
        };
        rounds.task(move |writer| writer.look_up(&mut query), then);
        WaitState::Waiting
    }

    /// Takes the latest version of a value that is sent in parts.
    fn extend(&mut self, entry: TreeEntry, cause: WakeCause, reader: &ValueReader, cx: &mut Cx) -> Result<(), Error> {
        let (value, reader) = (entry.into_value(&self.key)?, reader.clone());
        match &mut self.state {
            WatchState::Tail(tail) if tail.ending.is_some() => {}
            WatchState::Tail(tail) if cause.direct > Some(Touch::Append) || value.size() < tail.value.size() => {
                return Err(Error::invalid(format_args!(
                    "{} was replaced, not appended to",
                    self.key
                )));
            }
            WatchState::Tail(tail) => {
                tail.value = value;
                tail.reader = reader;
            }
            WatchState::Missing | WatchState::Whole(_) => {
                if value.size() == 0 {
                    let reply = Found {
                        val: Some(TreeObject::Val(Bytes::new())),
                    };
                    cx.reply(&self.caller, reply);
                }
                let sentinel = self.flags.has(Flags::INITIAL_SENTINEL).then_some(value.size());
                let ending = self.flags.has(Flags::STREAM).then(|| Errno::ENODATA.into());
                self.state = WatchState::Tail(Tail {
                    value,
                    reader,
                    offset: 0,
                    sentinel,
                    in_flight: 0,
                    ending,
                });
            }
        }
        Ok(())
    }

    fn send_writes(&mut self, cx: &mut Cx) -> WaitState {
        let WatchState::Tail(tail) = &mut self.state else {
            return WaitState::Waiting;
        };
        if tail.in_flight >= WINDOW {
            return WaitState::Waiting;
        }
        while tail.in_flight < WINDOW {
            if tail.sentinel.take_if(|due| *due <= tail.offset).is_some() {
                cx.reply(&self.caller, Found { val: None });
            }
            if tail.offset >= tail.value.size() {
                return tail
                    .ending
                    .take()
                    .map_or(WaitState::Waiting, |error| self.reject(error, cx));
            }
            match tail.reader.read_write(&tail.value, tail.offset) {
                Ok(bytes) => {
                    tail.offset += bytes.len() as u64;
                    tail.in_flight += bytes.len() as u64 + MESSAGE_COST;
                    let reply = Found {
                        val: Some(TreeObject::Val(bytes)),
                    };
                    cx.reply(&self.caller, reply);
                }
                Err(error) => return self.reject(error.context(&self.key), cx),
            }
        }
        let (call, serial) = (self.caller.key().clone(), self.serial);
        cx.when_drained(&self.caller, move |kvs, cx| {
            kvs.waiting.with_watcher(&call, |watcher| watcher.resume(serial, cx))
        });
        WaitState::Waiting
    }

    fn resume(&mut self, serial: u64, cx: &mut Cx) -> WaitState {
        if self.serial == serial
            && let WatchState::Tail(tail) = &mut self.state
        {
            tail.in_flight = 0;
        }
        self.send_writes(cx)
    }
}
