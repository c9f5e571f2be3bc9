// SPDX-License-Identifier: MPL-2.0
//! `job-info.lookup`: whole values of a job's keys.

use std::collections::BTreeMap;

use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::{Lookup, Values};
use ferroflux_wire::proto::kvs::{Data, Read};
use ferroflux_wire::{Errno, Error};

use super::record::{Record, is_absence};
use super::{Cx, JobInfoService, LARGEST_RESPONSE, check_flags};

pub fn begin(_: &mut JobInfoService, request: Lookup, caller: &Caller<Lookup>, cx: &mut Cx) -> Result<(), Error> {
    let Lookup { id, mut keys, flags } = request;
    check_flags(flags, Lookup::JSON_DECODE | Lookup::CURRENT)?;
    keys.sort_unstable_by(|a, b| b.cmp(a));
    keys.dedup();
    let caller = caller.clone();
    cx.on_behalf_of(caller.cred()).call(Record::request(id), move |_, answer, cx| {
        match Record::admit(id, caller.cred(), answer) {
            Ok(record) => {
                let found = Values { id, values: BTreeMap::new(), json_decode: flags & Lookup::JSON_DECODE != 0 };
                let current = flags & Lookup::CURRENT != 0;
                Gathering { caller, record, keys, current, found, room: LARGEST_RESPONSE }.go_on(cx);
            }
            Err(error) => cx.reject(&caller, error),
        }
    });
    Ok(())
}

/// A lookup under way. It reads one key at a time, so that it never holds more than fits in the response.
struct Gathering {
    caller: Caller<Lookup>,
    record: Record,
    keys: Vec<String>,
    current: bool,
    found: Values,
    room: u64,
}

impl Gathering {
    fn go_on(mut self, cx: &mut Cx) {
        let Some(key) = self.keys.pop() else { return cx.reply(&self.caller, self.found) };
        let read = Read::range(self.record.id.kvs_key(&key), 0, self.room);
        cx.on_behalf_of(self.caller.cred()).call(read, move |_, answer, cx| match self.take(key, answer) {
            Ok(()) => self.go_on(cx),
            Err(error) => cx.reject(&self.caller, error),
        });
    }

    fn take(&mut self, key: String, answer: Result<Data, Error>) -> Result<(), Error> {
        let data = answer.map_err(|error| if is_absence(&error) { self.record.lacks(&key) } else { error })?;
        self.room = self.room.checked_sub(data.size).ok_or_else(|| {
            Error::new(Errno::EFBIG, format_args!("{key} has {} bytes, too many for one lookup: watch it", data.size))
        })?;
        self.caller.hold(|| (LARGEST_RESPONSE - self.room) as usize + self.record.eventlog.len())?;
        let value = if self.current { self.record.current(&key, data.bytes)? } else { data.bytes };
        self.found.values.insert(key, value);
        Ok(())
    }
}
