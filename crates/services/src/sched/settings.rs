// SPDX-License-Identifier: MPL-2.0
//! The scheduler's configuration: `[sched]`, each queue's `policy.scheduler`, and the keys of Fluxion that mean the
//! same.

use std::num::NonZeroU32;

use ferroflux_broker::Config;
use ferroflux_format::json;
use ferroflux_jobspec::policy::Queue;
use ferroflux_sched::{MatchFormat, MatchPolicy, QueuePolicy, Settings};
use ferroflux_wire::{Error, Json};
use serde::Deserialize;

use crate::job_manager::policies;

pub(super) const TABLES: &[&str] = &["sched", "sched-fluxion-qmanager", "sched-fluxion-resource"];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct SchedTable {
    queue_policy: Option<QueuePolicy>,
    match_policy: Option<MatchPolicy>,
    match_format: Option<MatchFormat>,
    reservation_depth: Option<NonZeroU32>,
    queue_depth: Option<NonZeroU32>,
}

/// Both `policy.scheduler` and `[sched-fluxion-qmanager]`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct QueueTable {
    queue_policy: Option<QueuePolicy>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct FluxionResourceTable {
    match_policy: Option<MatchPolicy>,
    match_format: Option<MatchFormat>,
}

/// All that is configured.
pub(super) struct Configured {
    pub settings: Settings,
    /// The most waiting jobs that the job manager passes on, if there is a limit.
    pub queue_depth: Option<NonZeroU32>,
}

impl Configured {
    pub fn read(config: &Config) -> Result<Configured, Error> {
        let ours: SchedTable = config.table("sched")?;
        let qmanager: QueueTable = config.table("sched-fluxion-qmanager")?;
        let resource: FluxionResourceTable = config.table("sched-fluxion-resource")?;
        let general: QueueTable = config.table("policy.scheduler")?;
        let defaults = Settings::default();
        let mut settings = Settings {
            queue_policy: general.queue_policy.or(ours.queue_policy).or(qmanager.queue_policy).unwrap_or_default(),
            match_policy: ours.match_policy.or(resource.match_policy).unwrap_or_default(),
            match_format: ours.match_format.or(resource.match_format).unwrap_or_default(),
            reservation_depth: ours.reservation_depth.map_or(defaults.reservation_depth, |depth| depth.get() as usize),
            ..defaults
        };
        for (name, queue) in policies(config)?.named() {
            settings.parents.extend(queue.parent.clone().map(|parent| (name.clone(), parent)));
            settings.queues.extend(policy_of(name, queue)?.map(|policy| (name.clone(), policy)));
        }
        Ok(Configured { settings, queue_depth: ours.queue_depth })
    }
}

fn policy_of(name: &str, queue: &Queue) -> Result<Option<QueuePolicy>, Error> {
    match json::from_value::<QueueTable>(&Json::Object(queue.scheduler.clone())) {
        Ok(table) => Ok(table.queue_policy),
        Err(error) => Err(Error::invalid(format_args!("configuration: queues.{name}.policy.scheduler: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str) -> Result<Settings, String> {
        Configured::read(&Config::from_text(toml).unwrap()).map(|it| it.settings).map_err(|error| error.text)
    }

    #[test]
    fn each_queue_has_its_own_policy_or_the_general_one() {
        let settings = read(
            r#"
            sched-fluxion-qmanager.queue-policy = "fcfs"
            sched-fluxion-resource.match-policy = "high"
            queues.batch.policy.scheduler.queue-policy = "conservative"
            queues.debug = {}
            queues.urgent.parent = "batch"
            "#,
        );
        let settings = settings.unwrap();
        assert_eq!((settings.queue_policy, settings.match_policy), (QueuePolicy::Fcfs, MatchPolicy::High));
        assert_eq!(settings.queues.get("batch"), Some(&QueuePolicy::Conservative));
        assert_eq!(settings.queues.get("debug"), None);
        assert_eq!(settings.parents["urgent"], "batch");
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        let faults = [
            ("sched.queue-policy = 'hybrid'", "choose one of fcfs, easy"),
            ("sched.reservation-depth = 0", "sched.reservation-depth"),
            ("sched-fluxion-resource.prune-filters = 'ALL:core'", "prune-filters"),
            ("policy.scheduler.depth = 3", "depth"),
            ("queues.batch.policy.scheduler.queue-policy = 'lifo'", "queues.batch.policy.scheduler"),
        ];
        for (toml, words) in faults {
            let error = read(toml).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
