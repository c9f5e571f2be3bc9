// SPDX-License-Identifier: MPL-2.0
//! `job-info.eventlog-watch`: an eventlog as a stream with one response for each line.

use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::{EXEC_LOG, EventlogLine, EventlogWatch, INPUT_LOG, OUTPUT_LOG};
use ferroflux_wire::{Errno, Error};

use super::reader::{Follower, Next, PORTION_BYTES, Sight, Ticket};
use super::record::is_guest_key;
use super::{Cx, JobInfoService, LARGEST_RESPONSE, check_flags};

/// After this many bytes the stream waits until the caller has read them.
const WINDOW_BYTES: usize = 256 << 10;

pub fn begin(
    service: &mut JobInfoService,
    request: EventlogWatch,
    caller: &Caller<EventlogWatch>,
    cx: &mut Cx,
) -> Result<(), Error> {
    check_flags(request.flags, EventlogWatch::WAIT_CREATE | EventlogWatch::SENTINEL)?;
    let watcher = Watcher {
        caller: caller.clone(),
        waits_for_key: request.flags & EventlogWatch::WAIT_CREATE != 0,
        sentinel: if request.flags & EventlogWatch::SENTINEL != 0 { Sentinel::Unplaced } else { Sentinel::None },
        offset: 0,
        line: Vec::new(),
        unread: 0,
    };
    service.readers.open(caller, request.id, request.path, watcher, cx);
    Ok(())
}

enum Sentinel {
    None,
    Unplaced,
    After(u64),
}

struct Watcher {
    caller: Caller<EventlogWatch>,
    waits_for_key: bool,
    sentinel: Sentinel,
    offset: u64,
    /// The start of a line whose end has not been read.
    line: Vec<u8>,
    /// Bytes that were sent since the caller was last known to have read everything.
    unread: usize,
}

impl Watcher {
    /// Decides whether the lack of the key is an error.
    fn bear_absence(&self, Sight { record, key, is_last, .. }: &Sight<'_>) -> Result<(), Error> {
        let not_begun = is_guest_key(key) && !record.fold.has_started();
        let on_its_way = !is_last && [EXEC_LOG, INPUT_LOG, OUTPUT_LOG].contains(key);
        if self.waits_for_key || not_begun || on_its_way { Ok(()) } else { Err(record.lacks(key)) }
    }

    fn send_sentinel_if_due(&mut self, cx: &mut Cx) {
        if matches!(self.sentinel, Sentinel::After(size) if self.offset >= size) {
            self.sentinel = Sentinel::None;
            cx.reply(&self.caller, EventlogLine { event: None });
        }
    }

    /// Sends the line that has been gathered. The event that closes the execution eventlog ends the stream (RFC 41).
    fn send_line(&mut self, key: &str, cx: &mut Cx) -> Result<(), Error> {
        let line = std::mem::take(&mut self.line);
        let entry =
            RawEntry::parse(&line).map_err(|error| Error::invalid(format_args!("{key} is no eventlog: {error}")))?;
        let closes = key == EXEC_LOG && entry.name == "done";
        self.unread += line.len();
        cx.reply(&self.caller, EventlogLine { event: Some(String::from_utf8_lossy(&line).into_owned()) });
        self.send_sentinel_if_due(cx);
        if closes { Err(Errno::ENODATA.into()) } else { Ok(()) }
    }
}

impl Follower for Watcher {
    fn wanted(&self) -> (u64, u64) {
        (self.offset, PORTION_BYTES)
    }

    fn see(&mut self, sight: Sight<'_>, ticket: Ticket, cx: &mut Cx) -> Result<Next, Error> {
        if sight.size.is_none() {
            self.bear_absence(&sight)?;
        }
        if matches!(self.sentinel, Sentinel::Unplaced) {
            self.sentinel = Sentinel::After(sight.size.unwrap_or(0));
        }
        for part in eventlog::lines(&sight.bytes) {
            self.offset += part.len() as u64;
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                self.send_line(sight.key, cx)?;
            }
        }
        self.send_sentinel_if_due(cx);
        if sight.is_last {
            if !self.line.is_empty() {
                self.line.push(b'\n');
                self.send_line(sight.key, cx)?;
            }
            return Err(Errno::ENODATA.into());
        }
        if self.line.len() as u64 > LARGEST_RESPONSE {
            return Err(Error::new(Errno::EFBIG, format_args!("{} has a line too long for a message", sight.key)));
        }
        self.caller.hold(|| self.line.len())?;
        if self.unread < WINDOW_BYTES {
            return Ok(Next::AwaitBytes(self.offset));
        }
        self.unread = 0;
        cx.when_drained(&self.caller, move |service, cx| service.readers.look(ticket, cx));
        Ok(Next::Paused)
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
