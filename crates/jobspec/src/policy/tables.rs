// SPDX-License-Identifier: MPL-2.0
//! The tables `[policy]` and `[queues.NAME]` as a site writes them, and how one inherits from another.

use ferroflux_format::duration::Fsd;
use serde::Deserialize;

use super::{Admitted, Bounds, Limits, Queue};
use crate::Object;

/// `[queues.NAME]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct QueueTable {
    pub(super) requires: Option<Vec<String>>,
    pub(super) hosts: Option<String>,
    pub(super) parent: Option<String>,
    pub(super) policy: PolicyTable,
}

/// `[policy]`, or that of one queue.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct PolicyTable {
    jobspec: JobspecTable,
    limits: LimitsTable,
    access: AccessTable,
    pub(super) scheduler: Object,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct JobspecTable {
    defaults: DefaultsTable,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct DefaultsTable {
    system: SystemTable,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct SystemTable {
    duration: Option<Fsd>,
    queue: Option<String>,
    requeue: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct LimitsTable {
    duration: Option<Fsd>,
    job_size: JobSizeTable,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct JobSizeTable {
    min: SizeTable,
    max: SizeTable,
}

/// -1 lifts a limit that would be inherited.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct SizeTable {
    nnodes: Option<i64>,
    ncores: Option<i64>,
    ngpus: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct AccessTable {
    allow_user: Option<Vec<String>>,
    allow_group: Option<Vec<String>>,
}

impl SizeTable {
    fn inherit(&mut self, below: &SizeTable) {
        self.nnodes = self.nnodes.or(below.nnodes);
        self.ncores = self.ncores.or(below.ncores);
        self.ngpus = self.ngpus.or(below.ngpus);
    }
}

impl PolicyTable {
    pub(super) fn default_queue(&self) -> Option<&str> {
        self.jobspec.defaults.system.queue.as_deref()
    }

    /// This table, with the keys that it lacks taken from `below`.
    pub(super) fn over(&self, below: &PolicyTable) -> PolicyTable {
        let mut joined = self.clone();
        let PolicyTable {
            jobspec,
            limits,
            access,
            scheduler,
        } = &mut joined;
        jobspec.defaults.system.duration = jobspec
            .defaults
            .system
            .duration
            .or(below.jobspec.defaults.system.duration);
        jobspec.defaults.system.requeue = jobspec
            .defaults
            .system
            .requeue
            .or(below.jobspec.defaults.system.requeue);
        limits.duration = limits.duration.or(below.limits.duration);
        limits.job_size.min.inherit(&below.limits.job_size.min);
        limits.job_size.max.inherit(&below.limits.job_size.max);
        access.allow_user = access.allow_user.take().or_else(|| below.access.allow_user.clone());
        access.allow_group = access.allow_group.take().or_else(|| below.access.allow_group.clone());
        for (key, value) in &below.scheduler {
            scheduler.entry(key).or_insert_with(|| value.clone());
        }
        joined
    }

    /// A queue with this policy, whose jobs may use any node.
    pub(super) fn resolve(&self) -> Result<Queue, String> {
        let JobSizeTable { min, max } = &self.limits.job_size;
        let limits = Limits {
            duration: self.limits.duration.and_then(Fsd::limit),
            nodes: bounds("nnodes", min.nnodes, max.nnodes)?,
            cores: bounds("ncores", min.ncores, max.ncores)?,
            gpus: bounds("ngpus", min.ngpus, max.ngpus)?,
        };
        let access = match self.access.clone() {
            AccessTable {
                allow_user: None,
                allow_group: None,
            } => None,
            AccessTable {
                allow_user,
                allow_group,
            } => Some(Admitted {
                users: allow_user.unwrap_or_default(),
                groups: allow_group.unwrap_or_default(),
            }),
        };
        let default_duration = self.jobspec.defaults.system.duration.and_then(Fsd::limit);
        let default_requeue = self.jobspec.defaults.system.requeue == Some(true);
        Ok(Queue {
            default_duration,
            default_requeue,
            limits,
            access,
            scheduler: self.scheduler.clone(),
            ..Queue::default()
        })
    }
}

fn bounds(key: &str, min: Option<i64>, max: Option<i64>) -> Result<Bounds, String> {
    let limit = |side, number: Option<i64>| match number {
        Some(..-1) => Err(format!(
            "limits.job-size.{side}.{key} must be 0 or more, or -1 for no limit"
        )),
        _ => Ok(number.and_then(|number| u64::try_from(number).ok())),
    };
    match (limit("min", min)?.unwrap_or(0), limit("max", max)?) {
        (min, Some(max)) if min > max => Err(format!("limits.job-size: min.{key} ({min}) exceeds max.{key} ({max})")),
        (min, max) => Ok(Bounds { min, max }),
    }
}
