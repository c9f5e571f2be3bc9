// SPDX-License-Identifier: MPL-2.0
//! `job-info.lookup`: whole values of a job's keys.

use std::collections::BTreeMap;

use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::{Lookup, Values};
use ferroflux_wire::proto::kvs::{KvsData, Read};
use ferroflux_wire::{Errno, Error};

use super::main_log::{JobKey, MainLog, is_missing};
use super::{Cx, JobInfoService, MAX_RESPONSE_BYTES, check_flags};

pub fn begin(_: &mut JobInfoService, request: Lookup, caller: &Caller<Lookup>, cx: &mut Cx) -> Result<(), Error> {
    let Lookup { id, mut keys, flags } = request;
    check_flags(flags, Lookup::JSON_DECODE | Lookup::CURRENT)?;
    keys.sort_unstable_by(|a, b| b.cmp(a));
    keys.dedup();
    let caller = caller.clone();
    let unread = MainLog::unread(id);
    cx.on_behalf_of(caller.cred())
        .call(unread.request_more(), move |_, answer, cx| {
            match unread.extended(caller.cred(), answer) {
                Ok(log) => {
                    let found = Values {
                        id,
                        values: BTreeMap::new(),
                        json_decode: flags & Lookup::JSON_DECODE != 0,
                    };
                    let current = flags & Lookup::CURRENT != 0;
                    PendingLookup {
                        caller,
                        log,
                        keys,
                        current,
                        found,
                        room: MAX_RESPONSE_BYTES,
                    }
                    .proceed(cx);
                }
                Err(error) => cx.reject(&caller, error),
            }
        });
    Ok(())
}

/// A lookup under way. It reads one key at a time, so that it never holds more than fits in the response.
struct PendingLookup {
    caller: Caller<Lookup>,
    log: MainLog,
    keys: Vec<String>,
    current: bool,
    found: Values,
    room: u64,
}

impl PendingLookup {
    fn proceed(mut self, cx: &mut Cx) {
        let Some(path) = self.keys.pop() else {
            return cx.reply(&self.caller, self.found);
        };
        let key = JobKey::parse(&path);
        let read = Read::range(self.log.locate(&key), 0, self.room);
        cx.on_behalf_of(self.caller.cred())
            .call(read, move |_, answer, cx| match self.take(path, &key, answer) {
                Ok(()) => self.proceed(cx),
                Err(error) => cx.reject(&self.caller, error),
            });
    }

    fn take(&mut self, path: String, key: &JobKey, answer: Result<KvsData, Error>) -> Result<(), Error> {
        let data = answer.map_err(|error| {
            if is_missing(&error) {
                self.log.missing_key(key)
            } else {
                error
            }
        })?;
        self.room = self.room.checked_sub(data.size).ok_or_else(|| {
            Error::new(
                Errno::EFBIG,
                format_args!("{key} has {} bytes, too many for one lookup: watch it", data.size),
            )
        })?;
        self.caller
            .hold(|| (MAX_RESPONSE_BYTES - self.room) as usize + self.log.tail.len())?;
        let value = if self.current {
            self.log.current(key, data.bytes)?
        } else {
            data.bytes
        };
        self.found.values.insert(path, value);
        Ok(())
    }
}
