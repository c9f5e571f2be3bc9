// SPDX-License-Identifier: MPL-2.0
//! `job-info.eventlog-watch`: an eventlog as a stream with one response for each line.

use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::{EXEC_LOG, EventlogLine, EventlogWatch, INPUT_LOG, OUTPUT_LOG, is_guest_key};
use ferroflux_wire::{Errno, Error};

use super::reader::{CHUNK_BYTES, Next, ReaderId, Reading, Responder};
use super::{Cx, JobInfoService, MAX_RESPONSE_BYTES, check_flags};

/// After this many bytes the stream waits until the caller has read them.
const WINDOW_BYTES: usize = 256 << 10;

pub fn begin(
    service: &mut JobInfoService,
    request: EventlogWatch,
    caller: &Caller<EventlogWatch>,
    cx: &mut Cx,
) -> Result<(), Error> {
    check_flags(request.flags, EventlogWatch::WAIT_CREATE | EventlogWatch::SENTINEL)?;
    let responder = EventResponder {
        caller: caller.clone(),
        waits_for_key: request.flags & EventlogWatch::WAIT_CREATE != 0,
        sentinel: if request.flags & EventlogWatch::SENTINEL != 0 {
            Sentinel::Unplaced
        } else {
            Sentinel::None
        },
        spans_attempts: is_guest_key(&request.path),
        offset: 0,
        line: Vec::new(),
        unread: 0,
    };
    service.readers.open(caller, request.id, &request.path, responder, cx);
    Ok(())
}

/// The response without an event that marks the end of the events that were there at the start.
enum Sentinel {
    /// It was not asked for, or has been sent.
    None,
    /// The log's size is not known yet.
    Unplaced,
    /// It is due at this offset.
    After(u64),
}

struct EventResponder {
    caller: Caller<EventlogWatch>,
    waits_for_key: bool,
    sentinel: Sentinel,
    spans_attempts: bool,
    offset: u64,
    /// The start of a line whose end has not been read.
    line: Vec<u8>,
    /// Bytes that were sent since the caller was last known to have read everything.
    unread: usize,
}

impl EventResponder {
    /// Fails for a missing key, unless the job may still make it.
    fn check_missing_key(&self, Reading { log, key, is_last, .. }: &Reading<'_>) -> Result<(), Error> {
        let has_started = !log.is_present(key) || log.job.attempt().is_some_and(|attempt| attempt.has_started);
        let not_begun = is_guest_key(&key.name) && !has_started;
        let on_its_way = !is_last && [EXEC_LOG, INPUT_LOG, OUTPUT_LOG].contains(&key.name.as_str());
        let runs_again = self.spans_attempts && (log.past_attempt(key).is_some() || log.job.will_run_again());
        if self.waits_for_key || not_begun || on_its_way || runs_again {
            Ok(())
        } else {
            Err(log.missing_key(key))
        }
    }

    fn send_sentinel_if_due(&mut self, cx: &mut Cx) {
        if matches!(self.sentinel, Sentinel::After(size) if self.offset >= size) {
            self.sentinel = Sentinel::None;
            cx.reply(&self.caller, EventlogLine { event: None });
        }
    }

    /// Sends the line that has been gathered. The `done` of the last attempt's execution eventlog ends the stream (RFC 41).
    fn send_line(&mut self, Reading { log, key, .. }: &Reading<'_>, cx: &mut Cx) -> Result<(), Error> {
        let line = std::mem::take(&mut self.line);
        let entry =
            RawEntry::parse(&line).map_err(|error| Error::invalid(format_args!("{key} is no eventlog: {error}")))?;
        let is_last_attempt = log.past_attempt(key).is_none() && log.job.outcome().status.is_some();
        let closes = key.name == EXEC_LOG && entry.name == "done" && is_last_attempt;
        self.unread += line.len();
        let reply = EventlogLine {
            event: Some(String::from_utf8_lossy(&line).into_owned()),
        };
        cx.reply(&self.caller, reply);
        self.send_sentinel_if_due(cx);
        if closes { Err(Errno::ENODATA.into()) } else { Ok(()) }
    }
}

impl Responder for EventResponder {
    fn spans_attempts(&self) -> bool {
        self.spans_attempts
    }

    fn wanted(&self) -> (u64, u64) {
        (self.offset, CHUNK_BYTES)
    }

    fn respond(&mut self, reading: Reading<'_>, reader_id: ReaderId, cx: &mut Cx) -> Result<Next, Error> {
        if reading.size.is_none() {
            self.check_missing_key(&reading)?;
        }
        if matches!(self.sentinel, Sentinel::Unplaced) {
            self.sentinel = Sentinel::After(reading.size.unwrap_or(0));
        }
        for part in eventlog::lines(&reading.bytes) {
            self.offset += part.len() as u64;
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                self.send_line(&reading, cx)?;
            }
        }
        self.send_sentinel_if_due(cx);
        if reading.is_last {
            if !self.line.is_empty() {
                self.line.push(b'\n');
                self.send_line(&reading, cx)?;
            }
            if self.spans_attempts && reading.log.past_attempt(reading.key).is_some() {
                self.offset = 0;
                // The next attempt need not write the log at all.
                self.waits_for_key = true;
                return Ok(Next::FollowAttempt);
            }
            return Err(Errno::ENODATA.into());
        }
        if self.line.len() as u64 > MAX_RESPONSE_BYTES {
            return Err(Error::new(
                Errno::EFBIG,
                format_args!("{} has a line too long for a message", reading.key),
            ));
        }
        self.caller.hold(|| self.line.len())?;
        if self.unread < WINDOW_BYTES {
            return Ok(Next::AwaitBytes(self.offset));
        }
        self.unread = 0;
        cx.when_drained(&self.caller, move |service, cx| {
            service.readers.begin_round(reader_id, cx)
        });
        Ok(Next::Paused)
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
