// SPDX-License-Identifier: MPL-2.0
//! `flux uptime`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{Timestamp, duration};
use ferroflux_sys::user;
use ferroflux_wire::proto::broker::{GroupGet, Stage, StateGet};
use ferroflux_wire::proto::job_manager::{QueueList, QueueStatus};
use ferroflux_wire::proto::resource::StatusGet;

use crate::command::Run;
use crate::output::when;

/// Tell how long the instance has run, how large it is, and what is amiss
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux uptime")]
pub struct Uptime;

impl Run for Uptime {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, now) = (Client::connect()?, Timestamp::now().as_secs_f64());
        let (state, owner, size) = (
            flux.call(&StateGet)?,
            flux.attr("security.owner")?,
            flux.attr("size")?.parse()?,
        );
        let is_running = state.state == Stage::Run;
        let age = if is_running {
            now - flux.attr("broker.starttime")?.parse::<f64>()?
        } else {
            state.duration
        };
        let clock = when::format(now, "%H:%M:%S").unwrap_or_default();
        let mut parts = vec![
            format!(" {clock} {} {}", state.state, duration::format(rounded(age))),
            format!(
                "owner {}",
                owner
                    .parse()
                    .ok()
                    .and_then(|id| user::name_of(id).ok()?)
                    .unwrap_or(owner)
            ),
            format!("depth {}", flux.attr("instance-level")?),
            format!("size {size}"),
        ];
        if is_running {
            parts.extend(problems(&mut flux, size)?);
        }
        writeln!(io::stdout(), "{}", parts.join(",  "))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Rounds to a tenth of the largest unit that fits.
fn rounded(seconds: f64) -> f64 {
    let step = [86400.0, 3600.0, 60.0]
        .into_iter()
        .find(|unit| seconds >= *unit)
        .unwrap_or(1.0)
        / 10.0;
    (seconds.max(0.0) / step).round() * step
}

/// A service that is not loaded has nothing to report.
fn problems(flux: &mut Client, size: usize) -> Result<Vec<String>> {
    let drained = flux
        .call(&StatusGet)
        .map_or(0, |status| status.drain.keys().map(|ranks| ranks.len()).sum());
    let offline = size.saturating_sub(
        flux.call(&GroupGet {
            name: GroupGet::ONLINE.into(),
        })?
        .members
        .len(),
    );
    let counts = [(drained, "drained"), (offline, "offline")]
        .into_iter()
        .filter(|(count, _)| *count > 0);
    let mut problems: Vec<_> = counts.map(|(count, state)| format!("{count} {state}")).collect();
    let Ok(named) = flux.call(&QueueList) else {
        return Ok(problems);
    };
    let anonymous = named.queues.is_empty().then_some(None);
    let states = named
        .queues
        .into_iter()
        .map(Some)
        .chain(anonymous)
        .map(|name| flux.call(&QueueStatus { name }));
    let states = states.collect::<Result<Vec<_>, _>>()?;
    problems.extend(
        states
            .iter()
            .all(|queue| !queue.enable)
            .then(|| "submit disabled".into()),
    );
    problems.extend(
        states
            .iter()
            .all(|queue| !queue.start)
            .then(|| "scheduler stopped".into()),
    );
    Ok(problems)
}
