// SPDX-License-Identifier: MPL-2.0
//! `job-info.pull`: the next lines of an eventlog, from the reader's own offset.

use ferroflux_format::eventlog;
use ferroflux_job::Requeue;
use ferroflux_service::Caller;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_info::{Chunk, Pull, RequeueNotice};

use super::reader::{CHUNK_BYTES, Next, ReaderId, Reading, Responder};
use super::{Cx, JobInfoService};

pub fn begin(service: &mut JobInfoService, request: Pull, caller: &Caller<Pull>, cx: &mut Cx) -> Result<(), Error> {
    let Pull { id, path, offset, wait } = request;
    let responder = PullResponder {
        caller: caller.clone(),
        offset,
        wait,
    };
    service.readers.open(caller, id, &path, responder, cx);
    Ok(())
}

struct PullResponder {
    caller: Caller<Pull>,
    offset: u64,
    wait: bool,
}

impl Responder for PullResponder {
    fn wanted(&self) -> (u64, u64) {
        (self.offset, CHUNK_BYTES)
    }

    fn respond(&mut self, reading: Reading<'_>, _: ReaderId, cx: &mut Cx) -> Result<Next, Error> {
        let Reading {
            log,
            key,
            bytes,
            is_last,
            ..
        } = reading;
        let requeued = log.past_attempt(key).filter(|_| self.wait);
        if let Some(past) = requeued
            && is_last
            && bytes.is_empty()
        {
            let mut line = Vec::new();
            let notice = RequeueNotice {
                id: log.id,
                is_last: log.job.ended_waiting_after(past.requeue.attempt),
                requeue: Requeue::clone(&past.requeue),
            };
            eventlog::append(&mut line, past.t_end, "requeue", &notice);
            let chunk = Chunk {
                data: line.into(),
                end: true,
                is_requeue: true,
            };
            cx.reply(&self.caller, chunk);
            return Ok(Next::Done);
        }
        let length = match memchr::memrchr(b'\n', &bytes) {
            _ if is_last || !self.wait => bytes.len(),
            Some(newline) => newline + 1,
            None if bytes.len() as u64 == CHUNK_BYTES => bytes.len(),
            None => return Ok(Next::AwaitBytes(self.offset + bytes.len() as u64)),
        };
        let chunk = Chunk {
            data: bytes.slice(..length),
            end: is_last && requeued.is_none(),
            is_requeue: false,
        };
        cx.reply(&self.caller, chunk);
        Ok(Next::Done)
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
