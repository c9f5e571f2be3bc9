// SPDX-License-Identifier: MPL-2.0
//! flux-core's two views of the job manager's own jobs, which its administrators and tests use in place of `job-list`.

use std::cmp::Reverse;

use ferroflux_format::{JobId, eventlog};
use ferroflux_job::{Priority, State};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_info::{Lookup, MAIN_LOG};
use ferroflux_wire::{Bytes, Error, Json, json_body, rpc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Cx, JobManager, Topics, stored};

/// Lists the active jobs: first those that wait for the scheduler, in its order.
#[derive(Serialize, Deserialize)]
struct ListActive {
    /// Zero for all.
    max_entries: usize,
}

/// Reads any of `jobspec`, `R` and `eventlog`, as they are now.
#[derive(Serialize, Deserialize)]
struct GetAttributes {
    id: JobId,
    attrs: Vec<String>,
}

json_body!(ListActive, GetAttributes);
rpc!(ListActive => Json, "job-manager.list");
rpc!(GetAttributes => Json, "job-manager.getattr");

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, ListActive { max_entries }, _, _| {
        let mut jobs: Vec<_> = manager
            .jobs
            .iter()
            .filter(|job| job.state() != State::Inactive)
            .collect();
        jobs.sort_by_key(|job| (job.state() != State::Sched, Reverse(job.priority()), job.arrival()));
        let listed = jobs
            .into_iter()
            .take(if max_entries == 0 { usize::MAX } else { max_entries })
            .map(|job| {
                json!({
                    "id": job.id(), "userid": job.userid(), "urgency": job.urgency(), "t_submit": job.times().submit,
                    "priority": job.priority().unwrap_or(Priority::HELD), "state": job.state(),
                })
            });
        Ok(json!({"jobs": listed.collect::<Vec<_>>()}))
    });
    topics.defer(Access::Owner, get_attributes);
}

fn get_attributes(
    _: &mut JobManager,
    GetAttributes { id, attrs }: GetAttributes,
    caller: &Caller<GetAttributes>,
    cx: &mut Cx,
) -> Result<(), Error> {
    if let Some(name) = attrs
        .iter()
        .find(|name| !["jobspec", "R", MAIN_LOG].contains(&name.as_str()))
    {
        return Err(Error::not_found(format_args!(
            "no attribute is named {name:?}: expected jobspec, R or eventlog"
        )));
    }
    let parse = |(key, value): (String, Bytes)| {
        let parsed: Result<Json, Error> = match key.as_str() {
            MAIN_LOG => eventlog::lines(&value).map(stored::from_json::<Json>).collect(),
            _ => stored::from_json(&value),
        };
        parsed.map(|parsed| (key, parsed))
    };
    let caller = caller.clone();
    cx.call(
        Lookup {
            id,
            keys: attrs,
            flags: Lookup::CURRENT,
        },
        move |_, found, cx| {
            cx.respond(
                &caller,
                found.and_then(|found| found.values.into_iter().map(parse).collect()),
            );
        },
    );
    Ok(())
}
