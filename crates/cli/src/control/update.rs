// SPDX-License-Identifier: MPL-2.0
//! `flux update`.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_format::{JobId, JobSelector, duration, json};
use ferroflux_job::{Event, Object, parse_eventlog};
use ferroflux_jobspec::Demand;
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_info::MAIN_LOG;
use ferroflux_wire::proto::job_manager;

use super::selection::{ChosenJobs, IndexOption, JobSelection, list_in_pages};
use crate::command::Run;
use crate::output::progress::aside;
use crate::output::warning;
use ferroflux_client::job::{ArrayBounds, MemberStatus};

const SYSTEM: &str = "attributes.system.";

/// Change the time limit, queue, name, project or retries of active jobs, or the bounds of an array
///
/// For each job, all of the changes are made, or none. Only the instance owner may change the time limit of a running
/// job.
#[derive(clap::Parser)]
#[command(
    override_usage = "flux update [OPTIONS] <JOBID>... <KEY=VALUE>...",
    after_help = "Keys:
  duration=[+|-]DURATION    a bare number is seconds
  queue=NAME, name=NAME, project=NAME
  retry=N, retry-delay=DURATION, retry-on=CODES, retry-grow=time=F,mem=F, requeue=true|false
  max-running=N             for @JOBID; 0 lifts the bound
  max-fails=N|P%            for @JOBID; 100% lifts the bound

Examples:
  flux update ƒ2x8Tq duration=+30m
  flux update ƒ2x8Tq queue=debug duration=5m
  flux update @ƒ2x8Tq max-running=50"
)]
pub struct UpdateArgs {
    /// Print the updates as JSON, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Print what was updated
    #[arg(short, long)]
    verbose: bool,
    /// Wait until the update is in each job's eventlog
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs, or @JOBID for the active jobs of an array, and then the changes
    #[arg(required = true, num_args = 2.., value_name = "JOBID|KEY=VALUE")]
    words: Vec<String>,
}

/// The changes that the command line asks for.
#[derive(Default)]
struct Changes {
    /// The updates that are the same for every job.
    updates: Object,
    /// The text of a change to the time limit that depends on the present one, such as `+5m`.
    relative_limit: Option<String>,
    bounds: ArrayBounds,
}

impl Changes {
    fn add(&mut self, word: &str) -> Result<()> {
        let (key, text) = word
            .split_once('=')
            .with_context(|| format!("expected KEY=VALUE, not {word:?}"))?;
        let key = full_key(key);
        let value = match key.strip_prefix(SYSTEM) {
            Some("max-running") => {
                let bad = || format!("max-running: expected a number of jobs, or 0 for no bound, not {text:?}");
                self.bounds.max_running = Some(text.parse().ok().with_context(bad)?);
                return Ok(());
            }
            Some("max-fails") => {
                self.bounds.max_fails = Some(text.parse().context("max-fails")?);
                return Ok(());
            }
            Some("duration") if text.starts_with(['+', '-']) => {
                duration::parse(&text[1..])?;
                self.relative_limit = Some(text.to_owned());
                return Ok(());
            }
            Some("duration") => {
                self.relative_limit = None;
                time_limit(text, || Ok(None))?.into()
            }
            Some("retry-delay") => duration::parse(text)?.into(),
            Some("retry-on" | "retry-grow") if text.is_empty() => Json::Null,
            Some("retry-on" | "retry-grow" | "queue" | "job.name" | "project") => text.into(),
            _ => serde_json::from_str(text).unwrap_or_else(|_| Json::from(text)),
        };
        self.updates.insert(key, value);
        Ok(())
    }
}

impl Run for UpdateArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let mut ids = vec![self.words[0].parse::<JobSelector>()?];
        ids.extend(
            self.words[1..]
                .iter()
                .map_while(|word| word.parse::<JobSelector>().ok()),
        );
        ensure!(ids.len() < self.words.len(), "expected KEY=VALUE after the jobs");
        let mut changes = Changes::default();
        for word in &self.words[ids.len()..] {
            changes.add(word)?;
        }
        let (selection, mut flux) = (self.index.select(&ids)?, Client::connect()?);
        if changes.bounds != ArrayBounds::default() {
            self.set_bounds(&mut flux, &selection, changes.bounds)?;
        }
        if changes.updates.is_empty() && changes.relative_limit.is_none() {
            return Ok(ExitCode::SUCCESS);
        }
        self.update_jobs(&mut flux, &selection, &changes)
    }
}

impl UpdateArgs {
    fn set_bounds(&self, flux: &mut Client, selection: &JobSelection, bounds: ArrayBounds) -> Result<()> {
        if let Some(id) = selection.plain_ids().next() {
            bail!("max-running and max-fails are bounds of an array: write @{id} in place of {id}");
        }
        ensure!(
            !selection.is_narrowed(),
            "max-running and max-fails are bounds of a whole array, so --index can't be given"
        );
        let text = serde_json::to_string(&bounds)?;
        if self.dry_run {
            return Ok(writeln!(io::stdout(), "{text}")?);
        }
        for id in selection.array_jobs() {
            flux.set_array_bounds(id, bounds)?;
            if self.verbose {
                warning!("flux-update: @{id}: updated the bounds with {text}");
            }
        }
        Ok(())
    }

    fn update_jobs(&self, flux: &mut Client, selection: &JobSelection, changes: &Changes) -> Result<ExitCode> {
        let statuses = if changes.updates.contains_key(&full_key("queue")) {
            &[MemberStatus::Pending][..]
        } else {
            &MemberStatus::ACTIVE
        };
        let mut jobs = ChosenJobs::new("flux-update", flux, selection, statuses)?;
        jobs.warn_if_none();
        let mut limits = HashMap::new();
        if let Some(change) = &changes.relative_limit {
            limits = new_time_limits(flux, selection, &jobs.ids, change)?;
            jobs.ids.retain(|id| limits.contains_key(id));
        }
        let updates_of = |id: JobId| {
            let mut updates = changes.updates.clone();
            updates.extend(limits.get(&id).map(|&limit| (full_key("duration"), limit.into())));
            updates
        };
        if self.dry_run {
            let mut out = BufWriter::new(io::stdout().lock());
            for &id in &jobs.ids {
                writeln!(out, "{}", Json::Object(updates_of(id)))?;
            }
            out.flush()?;
            return Ok(ExitCode::SUCCESS);
        }
        // Only flux-core needs `--wait`, and it has no arrays.
        let mut earlier_updates = HashMap::new();
        for id in selection.plain_ids().filter(|_| self.wait) {
            earlier_updates.insert(id, count_updates(flux, id)?);
        }
        let mut awaited = Vec::new();
        let request = |id| job_manager::Update {
            id,
            updates: updates_of(id),
        };
        let failures = jobs.request(flux, request, |id, _| {
            awaited.extend(earlier_updates.remove_entry(&id));
            if self.verbose {
                for (key, value) in updates_of(id) {
                    aside(|| warning!("flux-update: {id}: updated {key} to {value}"));
                }
            }
        })?;
        for (id, earlier) in awaited {
            await_update(flux, id, earlier)?;
        }
        Ok(u8::from(failures > 0).into())
    }
}

/// The time limit of each job after a relative change. A job of an array that has been purged meanwhile gets none.
fn new_time_limits(
    flux: &mut Client,
    selection: &JobSelection,
    ids: &[JobId],
    change: &str,
) -> Result<HashMap<JobId, f64>> {
    let mut limits = HashMap::new();
    if selection.has_arrays() {
        list_in_pages(flux, ids, false, |jobs| {
            for job in jobs {
                let limit = time_limit(change, || Ok(job.duration.filter(|&seconds| seconds > 0.0)));
                limits.insert(job.id, limit.with_context(|| job.id.to_string())?);
            }
            Ok(())
        })?;
    }
    // flux-core's listing may lag behind an update, so the jobspec is read for a job that is named by its id.
    for id in selection.plain_ids() {
        limits.insert(id, time_limit(change, || present_time_limit(flux, id))?);
    }
    Ok(limits)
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
