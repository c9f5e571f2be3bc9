// SPDX-License-Identifier: MPL-2.0
//! The `job-info` service (RFC 41): lets a job's user read its keys and follow its eventlogs.
//!
//! Every answer comes from the KVS. The service keeps only its open requests and a cache of a few long eventlogs, so a job
//! that nobody reads costs it nothing, and a reader that stalls costs one offset.

mod events;
mod lookup;
mod main_log;
mod pull;
mod reader;
#[cfg(test)]
mod tests;
mod updates;

use ferroflux_service::{Access, Context, Hosted, Methods, ModuleSpec, Service};
use ferroflux_wire::proto::job_info::{EventlogWatchCancel, UpdateWatchCancel};
use ferroflux_wire::{Error, Json, Sender};
use reader::Readers;
use serde_json::json;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec::new("job-info", |_| Ok(Hosted::boxed(JobInfoService::default())));

/// The most bytes that one response may hold.
const MAX_RESPONSE_BYTES: u64 = 64 << 20;

type Cx = Context<JobInfoService>;

#[derive(Default)]
struct JobInfoService {
    readers: Readers,
}

impl Service for JobInfoService {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Anyone, lookup::begin);
        methods.defer(Access::Anyone, pull::begin);
        methods.defer(Access::Anyone, events::begin);
        methods.defer(Access::Anyone, updates::begin);
        methods.defer(
            Access::Anyone,
            |service: &mut Self, EventlogWatchCancel { matchtag }, caller, cx| {
                service.readers.cancel(&caller.key_of(matchtag), cx);
                Ok(())
            },
        );
        methods.defer(
            Access::Anyone,
            |service: &mut Self, UpdateWatchCancel { matchtag }, caller, cx| {
                service.readers.cancel(&caller.key_of(matchtag), cx);
                Ok(())
            },
        );
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Cx) {
        self.readers.drop_all_of(sender, cx);
    }

    fn stats(&self) -> Json {
        json!({ "watchers": self.readers.count() })
    }
}

fn check_flags(flags: u32, known: u32) -> Result<(), Error> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Error::protocol(format_args!("unknown flags {unknown:#x}"))),
    }
}
