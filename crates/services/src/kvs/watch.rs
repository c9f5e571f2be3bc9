// SPDX-License-Identifier: MPL-2.0
//! `kvs-watch`: a key as it changes, once it exists, or a write at a time.
//!
//! A watcher of appends holds only an offset and the latest value that it has seen, so a slow one costs no memory and
//! misses nothing, even if its key goes meanwhile. Versions of a directory that pass while an earlier one is being
//! hashed are merged.

use ferroflux_service::{Access, Caller, Methods};
use ferroflux_store::{Entry, Query, Reader, Touch, Value, Wanted};
use ferroflux_wire::proto::kvs::{Found, Key, LookupFlags as Flags, TreeObject, Watch, WatchCancel};
use ferroflux_wire::{Body, Bytes, Errno, Error};

use super::interest::Reach;
use super::rounds::Rounds;
use super::waiting::{Cause, Fate, Finder, Request};
use super::{Cx, Kvs, classic};

/// After sending this many bytes of appends, counting some for each, a watcher waits until its caller has read them.
const WINDOW: u64 = 1 << 20;
const MESSAGE_COST: u64 = 128;

/// What a watch counts for against a guest at least. Each write is sent to every watch, so there must be few.
const WATCH_BYTES: usize = 256 << 10;

/// Every flag but 32, which is for commits.
const KNOWN_FLAGS: u32 = 2047 & !32;

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(Access::Anyone, |kvs, Watch { key, namespace, flags }, caller, cx| {
        check_flags(flags, caller.is_streaming())?;
        caller.hold(|| WATCH_BYTES)?;
        kvs.waiting.watches += 1;
        let watcher = Watcher {
            caller: caller.clone(),
            serial: kvs.waiting.watches,
            key: Key::new(namespace, key),
            flags,
            state: State::Missing,
            hashing: None,
        };
        kvs.serve(caller.key().clone(), Request::Watch(Box::new(watcher)), Cause::default(), cx);
        Ok(())
    });
    methods.defer(Access::Anyone, |kvs, WatchCancel { matchtag }, caller, cx| {
        kvs.waiting.with_watcher(&caller.key_of(matchtag), |watcher| watcher.reject(Errno::ENODATA.into(), cx));
        Ok(())
    });
}

fn check_flags(flags: Flags, is_streaming: bool) -> Result<(), Error> {
    let (watches, streams) = (flags.has(Flags::WATCH), flags.has(Flags::STREAM));
    let fault = match () {
        () if (watches || streams) && !is_streaming => {
            return Err(Error::protocol("set the streaming flag to watch a key"));
        }
        () if flags.0 & !KNOWN_FLAGS != 0 => "some are unknown",
        () if watches && streams => "a key is either watched or streamed",
        () if flags.has(Flags::APPEND) && !watches => "appends can only be watched",
        () if flags.has(Flags::INITIAL_SENTINEL) && !flags.has(Flags::APPEND) => "the sentinel is for appends",
        () if (streams || flags.has(Flags::APPEND)) && Wanted::from(flags) != Wanted::Value => "only a value has parts",
        () => return Ok(()),
    };
    Err(Error::invalid(format_args!("watch flags {}: {fault}", flags.0)))
}

pub(super) struct Watcher {
    caller: Caller<Watch>,
    /// Tells it from a later watcher with the same tag.
    serial: u64,
    key: Key,
    flags: Flags,
    state: State,
    /// While the writer works on its answer: why it must look again afterwards, if it must.
    hashing: Option<Option<Cause>>,
}

enum State {
    /// Nothing has been sent.
    Missing,
    /// This was sent last.
    Whole(TreeObject),
    Tail(Tail),
}

/// A value that is sent a write at a time.
struct Tail {
    value: Value,
    reader: Reader,
    offset: u64,
    /// The offset at which the sentinel is due.
    sentinel: Option<u64>,
    /// What has been sent since the caller was last seen to keep up.
    in_flight: u64,
    /// What the caller is told once it has all of the value.
    ending: Option<Error>,
}

impl Watcher {
    pub fn reach(&self) -> Reach {
        if matches!(Wanted::from(self.flags), Wanted::Value | Wanted::Link) { Reach::Key } else { Reach::Tree }
    }

    pub fn look(&mut self, finder: &mut Finder, cause: Cause, rounds: &mut Rounds, cx: &mut Cx) -> Fate {
        let wanted = Wanted::from(self.flags);
        let found = finder.find(&self.key, wanted.last_link(), self.caller.cred());
        if let Some(again) = &mut self.hashing {
            again.get_or_insert_default().direct = again.and_then(|earlier| earlier.direct).max(cause.direct);
            return Fate::Waits;
        }
        if self.flags.has(Flags::APPEND) || self.flags.has(Flags::STREAM) {
            return match found.and_then(|entry| self.extend(entry, cause, &finder.view.reader, cx)) {
                Ok(()) => self.send_writes(cx),
                Err(error) => self.miss(error, cx),
            };
        }
        match found
            .and_then(|entry| classic::answer_at_once(finder.view, &entry, &self.key, wanted, self.caller.cred()))
        {
            Ok(Some(object)) => self.send_whole(object, cause, cx),
            Ok(None) => self.ask_writer(cause, rounds),
            Err(error) => self.miss(error, cx),
        }
    }

    /// Ends the watch, once its caller has all that was there.
    pub fn end(&mut self, error: Error, cx: &mut Cx) -> Fate {
        let State::Tail(tail) = &mut self.state else { return self.reject(error, cx) };
        tail.ending.get_or_insert(error);
        self.send_writes(cx)
    }

    fn reject(&self, error: Error, cx: &mut Cx) -> Fate {
        cx.reject(&self.caller, error);
        Fate::Ended
    }

    fn miss(&mut self, error: Error, cx: &mut Cx) -> Fate {
        let is_absent = matches!(error.errno, Errno::ENOENT | Errno::ENOTSUP);
        let may_come = self.flags.has(Flags::WAITCREATE) && matches!(self.state, State::Missing);
        if is_absent && may_come { Fate::Waits } else { self.end(error, cx) }
    }

    fn send_whole(&mut self, object: TreeObject, cause: Cause, cx: &mut Cx) -> Fate {
        let repeats = cause.direct.is_some() && !self.flags.has(Flags::UNIQ) && !self.flags.has(Flags::FULL);
        if repeats || !matches!(&self.state, State::Whole(last) if *last == object) {
            let found = Found { val: Some(object.clone()) };
            if let Err(error) = self.caller.hold(|| found.encode().map_or(0, |bytes| bytes.len())) {
                return self.reject(error, cx);
            }
            cx.reply(&self.caller, found);
            self.state = State::Whole(object);
        }
        match (self.flags.has(Flags::WATCH), self.caller.is_streaming()) {
            (true, _) => Fate::Waits,
            (false, true) => self.reject(Errno::ENODATA.into(), cx),
            (false, false) => Fate::Ended,
        }
    }

    fn ask_writer(&mut self, cause: Cause, rounds: &mut Rounds) -> Fate {
        let mut query = Query::new(self.key.clone(), None, self.flags.into(), self.caller.cred());
        let (call, serial) = (self.caller.key().clone(), self.serial);
        self.hashing = Some(None);
        let then = move |kvs: &mut Kvs, result: Result<TreeObject, Error>, cx: &mut Cx| {
            let mut again = None;
            kvs.waiting.with_watcher(&call, |watcher| {
                if watcher.serial != serial {
                    return Fate::Waits;
                }
                again = watcher.hashing.take().flatten();
                match result {
                    Ok(object) => watcher.send_whole(object, cause, cx),
                    Err(error) => watcher.miss(error, cx),
                }
            });
            if let Some(cause) = again {
                kvs.wake(call, cause, cx);
            }
        };
        rounds.task(move |writer| writer.look_up(&mut query), then);
        Fate::Waits
    }

    /// Takes the latest version of a value that is sent in parts.
    fn extend(&mut self, entry: Entry, cause: Cause, reader: &Reader, cx: &mut Cx) -> Result<(), Error> {
        let (value, reader) = (entry.into_value(&self.key)?, reader.clone());
        match &mut self.state {
            State::Tail(tail) if tail.ending.is_some() => {}
            State::Tail(tail) if cause.direct > Some(Touch::Append) || value.size() < tail.value.size() => {
                return Err(Error::invalid(format_args!("{} was replaced, not appended to", self.key)));
            }
            State::Tail(tail) => (tail.value, tail.reader) = (value, reader),
            State::Missing | State::Whole(_) => {
                if value.size() == 0 {
                    cx.reply(&self.caller, Found { val: Some(TreeObject::Val(Bytes::new())) });
                }
                let sentinel = self.flags.has(Flags::INITIAL_SENTINEL).then_some(value.size());
                let ending = self.flags.has(Flags::STREAM).then(|| Errno::ENODATA.into());
                self.state = State::Tail(Tail { value, reader, offset: 0, sentinel, in_flight: 0, ending });
            }
        }
        Ok(())
    }

    fn send_writes(&mut self, cx: &mut Cx) -> Fate {
        let State::Tail(tail) = &mut self.state else { return Fate::Waits };
        if tail.in_flight >= WINDOW {
            return Fate::Waits;
        }
        while tail.in_flight < WINDOW {
            if tail.sentinel.take_if(|due| *due <= tail.offset).is_some() {
                cx.reply(&self.caller, Found { val: None });
            }
            if tail.offset >= tail.value.size() {
                return tail.ending.take().map_or(Fate::Waits, |error| self.reject(error, cx));
            }
            match tail.reader.read_write(&tail.value, tail.offset) {
                Ok(bytes) => {
                    tail.offset += bytes.len() as u64;
                    tail.in_flight += bytes.len() as u64 + MESSAGE_COST;
                    cx.reply(&self.caller, Found { val: Some(TreeObject::Val(bytes)) });
                }
                Err(error) => return self.reject(error.context(&self.key), cx),
            }
        }
        let (call, serial) = (self.caller.key().clone(), self.serial);
        cx.when_drained(&self.caller, move |kvs, cx| {
            kvs.waiting.with_watcher(&call, |watcher| watcher.resume(serial, cx))
        });
        Fate::Waits
    }

    fn resume(&mut self, serial: u64, cx: &mut Cx) -> Fate {
        if let (State::Tail(tail), true) = (&mut self.state, self.serial == serial) {
            tail.in_flight = 0;
        }
        self.send_writes(cx)
    }
}
