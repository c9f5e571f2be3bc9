// SPDX-License-Identifier: MPL-2.0
//! A plug-in for the job manager, with one rule of each kind:
//!
//! - every job needs a time limit;
//! - among jobs of one urgency, the shorter goes first;
//! - `--dependency=file:PATH` holds a job until the file exists.
//!
//! ```toml
//! [[job-manager.plugins]]
//! name = "site"
//! command = ["/path/to/site_policy"]
//! ```

use std::path::PathBuf;
use std::time::Duration;

use ferroflux_client::job::Priority;
use ferroflux_client::proto::job_manager::{
    AssignPriorities, AwaitDependency, Candidate, Objections, PluginHello, Priorities, Validate,
};
use ferroflux_client::{Client, Errno, Error, Message};
use serde_json::{Value, json};

const NAME: &str = "site";
const LOOK_EVERY: Duration = Duration::from_millis(200);
const MINUTES_IN_A_WEEK: u32 = 7 * 24 * 60;

fn time_limit(job: &Candidate) -> Option<f64> {
    let jobspec: Value = serde_json::from_str(job.jobspec.get()).ok()?;
    jobspec["attributes"]["system"]["duration"]
        .as_f64()
        .filter(|seconds| *seconds > 0.0)
}

fn validate(Validate { jobs }: Validate) -> Objections {
    let endless = jobs.iter().filter(|job| time_limit(job).is_none());
    Objections {
        refused: endless
            .map(|job| (job.id, "this site wants a time limit: add -t".to_owned()))
            .collect(),
    }
}

fn prioritize(AssignPriorities { jobs }: AssignPriorities) -> Priorities {
    let priority = |job: &Candidate| {
        let minutes = time_limit(job)
            .map_or(u32::MAX, |seconds| (seconds / 60.0) as u32)
            .min(MINUTES_IN_A_WEEK - 1);
        Priority(u32::from(job.urgency.get()) * MINUTES_IN_A_WEEK - minutes)
    };
    Priorities {
        jobs: jobs.iter().map(|job| (job.id, priority(job))).collect(),
    }
}

fn main() -> Result<(), Error> {
    let mut flux = Client::connect()?;
    flux.offer(NAME)?;
    flux.call(&PluginHello {
        service: NAME.into(),
        validate: true,
        priority: true,
        schemes: vec!["file".into()],
    })?;
    let mut waiting: Vec<(PathBuf, Message)> = Vec::new();
    loop {
        let patience = (!waiting.is_empty()).then_some(LOOK_EVERY);
        if let Some(request) = flux.recv_within(patience, |_| true)? {
            match request.method() {
                "validate" => flux.respond(&request, request.body().map(validate))?,
                "priority" => flux.respond(&request, request.body().map(prioritize))?,
                "depend" => match PathBuf::from(request.body::<AwaitDependency>()?.dependency.value) {
                    path if path.is_absolute() => waiting.push((path, request)),
                    _ => flux.refuse(&request, Error::invalid("the path must be absolute"))?,
                },
                _ => flux.refuse(&request, Errno::ENOSYS)?,
            }
        }
        for (_, request) in waiting.extract_if(.., |(path, _)| path.exists()) {
            flux.respond(&request, Ok(json!({})))?;
        }
    }
}
