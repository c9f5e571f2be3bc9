// SPDX-License-Identifier: MPL-2.0
//! `flux update`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_format::{JobId, duration, json};
use ferroflux_job::{Event, Object, parse_eventlog};
use ferroflux_jobspec::Demand;
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::job_manager;

use crate::command::Run;
use crate::output::warning;

const SYSTEM: &str = "attributes.system.";

/// Change the time limit, queue, name, project or retries of an active job
///
/// All of the changes are made, or none. Only the instance owner may change the time limit of a running job.
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux update ƒ2x8Tq duration=+30m\n  flux update ƒ2x8Tq queue=debug duration=5m")]
pub struct UpdateArgs {
    /// Print the updates as JSON, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Print what was updated
    #[arg(short, long)]
    verbose: bool,
    /// Wait until the update is in the job's eventlog
    #[arg(long)]
    wait: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
    /// duration=[+|-]DURATION (a bare number is seconds), queue=NAME, name=NAME, project=NAME, retry=N,
    /// retry-delay=DURATION, retry-on=CODES, retry-grow=time=F,mem=F or requeue=true|false
    #[arg(required = true, value_name = "KEY=VALUE")]
    updates: Vec<String>,
}

impl Run for UpdateArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut updates, id) = (Client::connect()?, Object::new(), self.id);
        for update in &self.updates {
            let (key, text) = update
                .split_once('=')
                .with_context(|| format!("expected KEY=VALUE, not {update:?}"))?;
            let key = full_key(key);
            let value = match key.strip_prefix(SYSTEM) {
                Some("duration") => time_limit(text, || present_time_limit(&mut flux, id))?.into(),
                Some("retry-delay") => duration::parse(text)?.into(),
                Some("retry-on" | "retry-grow") if text.is_empty() => Json::Null,
                Some("retry-on" | "retry-grow" | "queue" | "job.name" | "project") => text.into(),
                _ => serde_json::from_str(text).unwrap_or_else(|_| Json::from(text)),
            };
            updates.insert(key, value);
        }
        if self.dry_run {
            writeln!(io::stdout(), "{}", Json::Object(updates))?;
            return Ok(ExitCode::SUCCESS);
        }
        let before = if self.wait { count_updates(&mut flux, id)? } else { 0 };
        flux.call(&job_manager::Update {
            id,
            updates: updates.clone(),
        })?;
        if self.wait {
            await_update(&mut flux, id, before)?;
        }
        for (key, value) in updates.iter().filter(|_| self.verbose) {
            warning!("flux-update: {id}: updated {key} to {value}");
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn count_updates(flux: &mut Client, id: JobId) -> Result<usize> {
    Ok(flux
        .job_events(id)?
        .iter()
        .filter(|event| matches!(event.event, Event::JobspecUpdate(_)))
        .count())
}

/// Our job manager answers once the event is committed, but flux-core's answers before.
fn await_update(flux: &mut Client, id: JobId, earlier_updates: usize) -> Result<()> {
    let (mut log, mut seen) = (flux.follow_log(id, MAIN_LOG)?, 0);
    while seen <= earlier_updates {
        let lines = log.next(flux)?.context("the job ended without the update")?;
        seen += parse_eventlog(&lines)
            .flatten()
            .filter(|event| matches!(event.event, Event::JobspecUpdate(_)))
            .count();
    }
    Ok(log.close(flux)?)
}

fn full_key(key: &str) -> String {
    match key.split('.').next() {
        Some("attributes" | "resources" | "tasks") => key.to_owned(),
        _ if key == "name" => format!("{SYSTEM}job.name"),
        _ => format!("{SYSTEM}{key}"),
    }
}

fn present_time_limit(flux: &mut Client, id: JobId) -> Result<Option<f64>> {
    let demand: Demand = json::parse_payload(&flux.job_key(id, "jobspec")?)?;
    Ok(demand.duration.map(|limit| limit.as_secs_f64()))
}

/// The seconds that `text` asks for, or 0 for no limit.
fn time_limit(text: &str, present: impl FnOnce() -> Result<Option<f64>>) -> Result<f64> {
    let seconds = match text.split_at_checked(1) {
        Some((sign @ ("+" | "-"), change)) => {
            let change = duration::parse(change)?;
            let Some(present) = present()? else {
                bail!("the job has no time limit to change by {text}")
            };
            let seconds = if sign == "+" {
                present + change
            } else {
                present - change
            };
            ensure!(
                seconds > 0.0,
                "a change by {text} would leave nothing of {}",
                duration::format(present)
            );
            seconds
        }
        _ => duration::parse(text)?,
    };
    Ok(if seconds.is_finite() { seconds } else { 0.0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_limit_is_absolute_or_relative() {
        let from_a_minute = |text| time_limit(text, || Ok(Some(60.0))).ok();
        let limits = ["90", "+1m", "-15s", "inf", "+inf", "-1m", "soon", ""].map(from_a_minute);
        assert_eq!(
            limits,
            [
                Some(90.0),
                Some(120.0),
                Some(45.0),
                Some(0.0),
                Some(0.0),
                None,
                None,
                None
            ]
        );
        assert!(
            time_limit("+1m", || Ok(None))
                .unwrap_err()
                .to_string()
                .contains("no time limit")
        );
    }
}
