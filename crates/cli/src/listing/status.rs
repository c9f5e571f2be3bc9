// SPDX-License-Identifier: MPL-2.0
//! `flux job status`.

use std::collections::HashMap;
use std::io;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobId, Timestamp, text};
use ferroflux_job::{Event, Exception, Fold, JobEvent, parse_eventlog};
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::{Json, Kind};
use serde_json::json;

use crate::command::Run;
use crate::output::warning;

/// Wait for jobs to end, and exit with the largest of their exit codes
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job status -v $(flux submit --cc=1-4 ./step.sh)")]
pub struct Status {
    /// Count N as the exit code of a job that an exception ended
    #[arg(short, long, value_name = "N")]
    exception_exit_code: Option<u8>,
    /// Print how each job ended, as a line of JSON
    #[arg(short, long)]
    json: bool,
    /// Say how each job ended
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    /// The jobs
    #[arg(value_name = "JOBID", required = true)]
    ids: Vec<JobId>,
}

impl Run for Status {
    fn run(self) -> Result<ExitCode> {
        let mut largest = 0;
        for (&id, history) in self.ids.iter().zip(follow_to_the_end(&mut crate::patience::connect()?, &self.ids)?) {
            let outcome = &history.fold.outcome;
            let chosen_code = self.exception_exit_code.filter(|_| outcome.exception.is_some());
            largest = largest.max(chosen_code.unwrap_or(outcome.exit_code()));
            if self.json {
                crate::output::safe::write_json(&mut io::stdout(), &history.to_json(id))?;
            }
            match (&outcome.exception, outcome.status) {
                _ if self.verbose == 0 => {}
                (Some(exception), _) => warning!("flux-job: {id}: exception type={}", text::escape(&exception.kind)),
                (None, status) => {
                    warning!("flux-job: {id}: {}", crate::output::ending::status(status.unwrap_or_default()))
                }
            }
        }
        Ok(largest.into())
    }
}

#[derive(Clone, Default)]
struct History {
    fold: Fold,
    t_run: Option<Timestamp>,
    t_cleanup: Option<Timestamp>,
    /// The first of the most severe, fatal or not.
    exception: Option<Exception>,
}

impl History {
    fn apply(&mut self, event: &JobEvent) {
        self.fold.apply(event);
        match &event.event {
            Event::Exception(raised)
                if self.exception.as_ref().is_none_or(|it| raised.severity.get() < it.severity.get()) =>
            {
                self.exception = Some(Exception::clone(raised));
            }
            Event::Alloc { .. } => self.t_run = Some(event.timestamp),
            Event::Finish(_) => self.t_cleanup = Some(event.timestamp),
            _ => {}
        }
    }

    fn to_json(&self, id: JobId) -> Json {
        let (outcome, exception) = (&self.fold.outcome, self.exception.as_ref());
        let mut json = json!({
            "id": id, "result": outcome.result(), "waitstatus": outcome.status,
            "t_submit": self.fold.t_submit, "t_run": self.t_run, "t_cleanup": self.t_cleanup,
            "exception_occurred": exception.is_some(),
            "exception_type": exception.map(|exception| &exception.kind),
            "exception_note": exception.map(|exception| &exception.note),
            "exception_severity": exception.map(|exception| exception.severity),
        });
        if let Json::Object(members) = &mut json {
            members.retain(|_, value| !value.is_null());
        }
        json
    }
}

/// Follows all the jobs at once, so that a wrong id is reported before any job is waited for.
fn follow_to_the_end(flux: &mut Client, ids: &[JobId]) -> Result<Vec<History>> {
    let (mut histories, mut readers) = (vec![History::default(); ids.len()], HashMap::new());
    for (index, &id) in ids.iter().enumerate() {
        let reader = flux.follow_log(id, MAIN_LOG)?;
        readers.extend(reader.tag().map(|tag| (tag, (index, reader))));
    }
    while !readers.is_empty() {
        let response = flux.recv_matching(|message| matches!(message.kind, Kind::Response { .. }))?;
        let Some((index, mut reader)) = readers.remove(&response.tag()) else { continue };
        for event in parse_eventlog(&reader.accept(flux, response)?) {
            histories[index].apply(&event?);
        }
        readers.extend(reader.tag().map(|tag| (tag, (index, reader))));
    }
    Ok(histories)
}
