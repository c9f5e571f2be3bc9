// SPDX-License-Identifier: MPL-2.0
//! `job-info.update-watch`: a job's current `R` or jobspec, and then each later one, until the job is inactive.

use bytes::Bytes;
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::UpdateWatch;
use ferroflux_wire::{Errno, Error};
use serde_json::json;

use super::reader::{Follower, Next, Sight, Ticket};
use super::{Cx, JobInfoService, check_flags};

pub fn begin(
    service: &mut JobInfoService,
    request: UpdateWatch,
    caller: &Caller<UpdateWatch>,
    cx: &mut Cx,
) -> Result<(), Error> {
    check_flags(request.flags, 0)?;
    if !matches!(request.key.as_str(), "R" | "jobspec") {
        return Err(Error::invalid(format_args!("only R and jobspec are updated, not {}", request.key)));
    }
    service.readers.open(caller, request.id, request.key, Watcher { caller: caller.clone(), sent: None }, cx);
    Ok(())
}

struct Watcher {
    caller: Caller<UpdateWatch>,
    sent: Option<Bytes>,
}

impl Follower for Watcher {
    fn wanted(&self) -> (u64, u64) {
        (0, u64::MAX)
    }

    fn see(
        &mut self,
        Sight { record, key, bytes, size, is_last }: Sight<'_>,
        _: Ticket,
        cx: &mut Cx,
    ) -> Result<Next, Error> {
        // An outside scheduler writes R before the job manager has accepted the allocation.
        if size.is_some() && (key != "R" || record.fold.was_allocated()) {
            let current = record.current(key, bytes)?;
            if self.sent.as_ref() != Some(&current) {
                self.caller.hold(|| current.len())?;
                cx.reply(&self.caller, json!({ key: record.parse(key, &current)? }));
                self.sent = Some(current);
            }
        }
        match (is_last, &self.sent) {
            (false, _) => Ok(Next::AwaitEvent),
            (true, Some(_)) => Err(Errno::ENODATA.into()),
            (true, None) => Err(record.lacks(key)),
        }
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
