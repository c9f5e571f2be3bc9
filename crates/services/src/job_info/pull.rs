// SPDX-License-Identifier: MPL-2.0
//! `job-info.pull`: the next lines of an eventlog, from the reader's own offset.

use ferroflux_service::Caller;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_info::{Chunk, Pull};

use super::reader::{Follower, Next, PORTION_BYTES, Sight, Ticket};
use super::{Cx, JobInfoService};

pub fn begin(service: &mut JobInfoService, request: Pull, caller: &Caller<Pull>, cx: &mut Cx) -> Result<(), Error> {
    let Pull { id, path, offset, wait } = request;
    service.readers.open(caller, id, path, Puller { caller: caller.clone(), offset, wait }, cx);
    Ok(())
}

struct Puller {
    caller: Caller<Pull>,
    offset: u64,
    wait: bool,
}

impl Follower for Puller {
    fn wanted(&self) -> (u64, u64) {
        (self.offset, PORTION_BYTES)
    }

    fn see(&mut self, Sight { bytes, is_last, .. }: Sight<'_>, _: Ticket, cx: &mut Cx) -> Result<Next, Error> {
        let length = match memchr::memrchr(b'\n', &bytes) {
            _ if is_last || !self.wait => bytes.len(),
            Some(newline) => newline + 1,
            None if bytes.len() as u64 == PORTION_BYTES => bytes.len(),
            None => return Ok(Next::AwaitBytes(self.offset + bytes.len() as u64)),
        };
        cx.reply(&self.caller, Chunk { data: bytes.slice(..length), end: is_last });
        Ok(Next::Done)
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
