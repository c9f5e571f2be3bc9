// SPDX-License-Identifier: MPL-2.0
//! `job-info.update-watch`: a job's current `R` or jobspec, and then each later one, until the job is inactive.
//! Each attempt's `R` is such an update.

use bytes::Bytes;
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::UpdateWatch;
use ferroflux_wire::{Errno, Error, Json};
use serde_json::json;

use super::reader::{Next, ReaderId, Reading, Responder};
use super::{Cx, JobInfoService, check_flags};

pub fn begin(
    service: &mut JobInfoService,
    request: UpdateWatch,
    caller: &Caller<UpdateWatch>,
    cx: &mut Cx,
) -> Result<(), Error> {
    check_flags(request.flags, 0)?;
    if !matches!(request.key.as_str(), "R" | "jobspec") {
        return Err(Error::invalid(format_args!(
            "only R and jobspec are updated, not {}",
            request.key
        )));
    }
    let responder = UpdateResponder {
        caller: caller.clone(),
        sent: None,
    };
    service.readers.open(caller, request.id, &request.key, responder, cx);
    Ok(())
}

struct UpdateResponder {
    caller: Caller<UpdateWatch>,
    sent: Option<Bytes>,
}

impl Responder for UpdateResponder {
    fn wanted(&self) -> (u64, u64) {
        (0, u64::MAX)
    }

    fn respond(&mut self, reading: Reading<'_>, _: ReaderId, cx: &mut Cx) -> Result<Next, Error> {
        let Reading {
            log,
            key,
            bytes,
            size,
            is_last,
        } = reading;
        // An outside scheduler writes R before the job manager has accepted the allocation.
        if size.is_some() && (key.name != "R" || log.job.attempt().is_some()) {
            let current = log.current(key, bytes)?;
            if self.sent.as_ref() != Some(&current) {
                self.caller.hold(|| current.len())?;
                let value: Json = serde_json::from_slice(&current)
                    .map_err(|error| Error::invalid(format_args!("{key} of job {}: {error}", log.id)))?;
                cx.reply(&self.caller, json!({ &key.name: value }));
                self.sent = Some(current);
            }
        }
        match (is_last, &self.sent) {
            (false, _) => Ok(Next::AwaitEvent),
            (true, Some(_)) => Err(Errno::ENODATA.into()),
            (true, None) => Err(log.missing_key(key)),
        }
    }

    fn end(&self, error: Error, cx: &mut Cx) {
        cx.reject(&self.caller, error);
    }
}
