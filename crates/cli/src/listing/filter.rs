// SPDX-License-Identifier: MPL-2.0
//! The options that choose jobs, and the constraint (RFC 43) that they stand for.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferroflux_client::Client;
use ferroflux_format::{Hostlist, Idset, Timestamp};
use ferroflux_job::{JobResult, State, StateSet};
use ferroflux_wire::proto::broker::ConfigGet;
use ferroflux_wire::proto::job_list::{JobConstraint, ResultSet};

use crate::control::targets::{find_user, myself};
use crate::output::when::{self, Looking};

/// States and results, of which a job must have one: the value of `--filter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statuses {
    states: StateSet,
    results: ResultSet,
}

impl Statuses {
    pub const RUNNING: Self = Self {
        states: StateSet::RUNNING,
        results: ResultSet(0),
    };
    pub const ACTIVE: Self = Self {
        states: StateSet::ACTIVE,
        results: ResultSet(0),
    };
    pub const ALL: Self = Self {
        states: StateSet(StateSet::ACTIVE.0 | State::Inactive as u32),
        results: ResultSet(0),
    };

    /// The union of `given`, or `default` if that is empty.
    pub fn union_or(given: &[Statuses], default: Statuses) -> Statuses {
        given.iter().copied().reduce(Statuses::with).unwrap_or(default)
    }

    pub fn with(self, other: Statuses) -> Statuses {
        Statuses {
            states: self.states | other.states,
            results: ResultSet(self.results.0 | other.results.0),
        }
    }

    /// These statuses as an array counts them, for which a job that has timed out has failed.
    pub fn in_array(self) -> Statuses {
        let timeout = self.results.contains(JobResult::Failed).then_some(JobResult::Timeout);
        self.with(Statuses {
            results: timeout.into_iter().collect(),
            ..Statuses::default()
        })
    }

    pub fn constraint(self) -> JobConstraint {
        JobConstraint::Or(vec![
            JobConstraint::States(self.states),
            JobConstraint::Results(self.results),
        ])
    }
}

impl FromStr for Statuses {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',')
            .map(str::trim)
            .try_fold(Statuses::default(), |all, name| {
                Ok(all.with(match (name.parse(), name.parse::<JobResult>()) {
                (Ok(states), _) => Statuses { states, ..Statuses::default() },
                (_, Ok(result)) => Statuses { results: [result].into_iter().collect(), ..Statuses::default() },
                _ => bail!(
                    "'{name}' is no state or result: use pending, running, active, inactive, depend, priority, sched, \
                     run, cleanup, completed, failed, canceled or timeout"
                ),
            }))
            })
    }
}

/// The jobs of the user with this name or number, or of `all`. Without a name, those of the caller.
pub fn of_user(name: Option<&str>) -> Result<JobConstraint> {
    let userid = match name {
        None => myself(),
        Some("all") => return Ok(JobConstraint::default()),
        Some(name) => find_user(name)?.with_context(|| format!("no user is named '{name}'"))?,
    };
    Ok(JobConstraint::Users([userid].into()))
}

/// The jobs that were given one of these ranks or hosts.
pub fn on_targets(targets: &str) -> Result<JobConstraint> {
    if let Ok(ranks) = targets.parse::<Idset>() {
        return Ok(JobConstraint::Ranks(ranks));
    }
    let hosts: Hostlist = targets.parse().context("--include takes ranks or hosts")?;
    JobConstraint::hosts(&hosts).map_err(|cause| anyhow!("--include: {cause}"))
}

/// These queues, and the virtual queues that are scheduled as parts of them (RFC 33).
pub fn with_virtual_queues(flux: &mut Client, names: &[String]) -> Result<BTreeSet<String>> {
    let mut queues: BTreeSet<_> = names.iter().cloned().collect();
    if !names.is_empty() {
        let config = flux.call(&ConfigGet)?;
        let configured = config["queues"].as_object().into_iter().flatten();
        let inside = configured.filter(|(_, queue)| names.iter().any(|name| queue["parent"] == *name));
        queues.extend(inside.map(|(name, _)| name.clone()));
    }
    Ok(queues)
}

/// The value of `--since`.
pub fn past_time(text: &str) -> Result<Timestamp> {
    let now = Timestamp::now();
    let time = when::parse(text, now, Looking::Back)?;
    ensure!(time <= now, "'{text}' is in the future");
    Ok(time)
}
