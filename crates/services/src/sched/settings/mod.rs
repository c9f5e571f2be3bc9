// SPDX-License-Identifier: MPL-2.0
//! The scheduler's configuration: `[sched]`, each queue's `policy.scheduler`, and the keys of Fluxion that mean the
//! same.

mod fluxion;

use std::num::NonZeroU32;

use ferroflux_format::json;
use ferroflux_jobspec::policy::{Queue, Size};
use ferroflux_sched::{MatchFormat, MatchPolicy, QueuePolicy, SchedSettings};
use ferroflux_service::Config;
use ferroflux_wire::{Error, Json};
use serde::Deserialize;

use crate::job_manager::policies;

pub(super) const TABLES: &[&str] = &["sched", "sched-fluxion-qmanager", "sched-fluxion-resource"];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct SchedTable {
    queue_policy: Option<QueuePolicy>,
    match_policy: Option<MatchPolicy>,
    node_exclusive: Option<bool>,
    match_format: Option<MatchFormat>,
    reservation_depth: Option<NonZeroU32>,
    queue_depth: Option<NonZeroU32>,
}

/// `policy.scheduler`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct QueueSchedulerTable {
    queue_policy: Option<QueuePolicy>,
}

/// The scheduler's configuration.
pub(super) struct SchedConfig {
    pub settings: SchedSettings,
    /// The most waiting jobs that the job manager passes on, if there is a limit.
    pub queue_depth: Option<NonZeroU32>,
}

impl SchedConfig {
    pub fn read(config: &Config) -> Result<SchedConfig, Error> {
        let ours: SchedTable = config.table("sched")?;
        let general: QueueSchedulerTable = config.table("policy.scheduler")?;
        let policies = policies(config)?;
        let mut settings = fluxion::read(config, &policies)?;
        settings.queue_policy = general
            .queue_policy
            .or(ours.queue_policy)
            .unwrap_or(settings.queue_policy);
        settings.match_policy = ours.match_policy.unwrap_or(settings.match_policy);
        settings.node_exclusive = ours.node_exclusive.unwrap_or(settings.node_exclusive);
        settings.match_format = ours.match_format.unwrap_or(settings.match_format);
        if let Some(depth) = ours.reservation_depth {
            settings.depths.hybrid = depth.get() as usize;
            settings.depths.conservative = depth.get() as usize;
        }
        fluxion::read_depths_per_queue(config, &policies, &mut settings)?;
        settings.size_limit = policies
            .queue(None)
            .map_or(Size::UNLIMITED, |queue| queue.limits.largest());
        for (name, queue) in policies.named() {
            if queue.limits.largest() != Size::UNLIMITED {
                settings.queue_size_limits.insert(name.clone(), queue.limits.largest());
            }
            settings
                .parents
                .extend(queue.parent.clone().map(|parent| (name.clone(), parent)));
            settings
                .queues
                .extend(policy_of(name, queue)?.map(|policy| (name.clone(), policy)));
        }
        Ok(SchedConfig {
            settings,
            queue_depth: ours.queue_depth,
        })
    }
}

/// Whether every job gets all of each node that it is on.
pub(crate) fn is_node_exclusive(config: &Config) -> bool {
    SchedConfig::read(config).is_ok_and(|configured| configured.settings.node_exclusive)
}

fn policy_of(name: &str, queue: &Queue) -> Result<Option<QueuePolicy>, Error> {
    match json::from_value::<QueueSchedulerTable>(&Json::Object(queue.scheduler.clone())) {
        Ok(table) => Ok(table.queue_policy),
        Err(error) => Err(Error::invalid(format_args!(
            "configuration: queues.{name}.policy.scheduler: {error}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str) -> Result<SchedSettings, String> {
        SchedConfig::read(&Config::from_text(toml).unwrap())
            .map(|it| it.settings)
            .map_err(|error| error.text)
    }

    #[test]
    fn each_queue_has_its_own_policy_or_the_general_one() {
        let settings = read(
            r#"
            sched-fluxion-qmanager.queue-policy = "fcfs"
            sched-fluxion-resource.match-policy = "hinodex"
            sched-fluxion-qmanager.queue-policy-per-queue = "short:easy"
            queues.short = {}
            queues.batch.policy.scheduler.queue-policy = "conservative"
            queues.debug = {}
            queues.urgent.parent = "batch"
            "#,
        );
        let settings = settings.unwrap();
        assert_eq!(
            (settings.queue_policy, settings.match_policy),
            (QueuePolicy::Fcfs, MatchPolicy::High)
        );
        assert_eq!(settings.queues.get("batch"), Some(&QueuePolicy::Conservative));
        assert_eq!(
            (settings.queues.get("debug"), settings.queues["short"]),
            (None, QueuePolicy::Easy)
        );
        assert!(settings.node_exclusive);
        assert_eq!(settings.parents["urgent"], "batch");
    }

    #[test]
    fn fluxions_depths_are_capped_by_their_maximums_and_may_differ_by_queue() {
        let settings = read(
            r#"
            queues = { batch = {}, debug = {}, plain = {} }
            [sched-fluxion-resource]
            match-policy = "policy=high node_exclusive=true set_stop_on_1_matches=true"
            match-format = "rv1_shorthand"
            prune-filters = "ALL:core"
            [sched-fluxion-qmanager]
            queue-policy = "hybrid"
            queue-params = { queue-depth = 500, max-queue-depth = 400 }
            policy-params = "reservation-depth=20"
            queue-params-per-queue = "debug:queue-depth=16"
            policy-params-per-queue = "batch:max-reservation-depth=8,reservation-depth=10 debug:reservation-depth=2"
            "#,
        );
        let settings = settings.unwrap();
        let depths = |depths: &ferroflux_sched::Depths| [depths.queue, depths.hybrid, depths.conservative];
        assert_eq!(
            (settings.queue_policy, depths(&settings.depths)),
            (QueuePolicy::Hybrid, [400, 20, 100])
        );
        assert_eq!(
            settings.queue_depths.values().map(depths).collect::<Vec<_>>(),
            [[400, 8, 8], [16, 2, 100]]
        );
        assert_eq!(
            (settings.match_policy, settings.node_exclusive),
            (MatchPolicy::High, true)
        );
        assert_eq!(settings.match_format, MatchFormat::Graph);
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        let faults = [
            ("sched.queue-policy = 'lifo'", "choose one of fcfs, easy"),
            ("sched.reservation-depth = 0", "sched.reservation-depth"),
            ("sched-fluxion-resource.prune-filter = 'ALL:core'", "prune-filter"),
            (
                "sched-fluxion-resource.match-policy = 'policy=low exclusive=true'",
                "match-policy: unknown match",
            ),
            (
                "sched-fluxion-qmanager.queue-params.queue-depth = 0",
                "queue-params.queue-depth",
            ),
            (
                "sched-fluxion-qmanager.queue-params = 'depth=3'",
                "unknown field `depth`",
            ),
            (
                "sched-fluxion-qmanager.policy-params = 'reservation-depth'",
                "expected NAME=NUMBER",
            ),
            (
                "sched-fluxion-qmanager.queue-params-per-queue = 'batch:queue-depth=3'",
                "no queue \"batch\"",
            ),
            (
                "sched-fluxion-qmanager.queue-policy-per-queue = 'batch:easy'",
                "no queue \"batch\"",
            ),
            ("policy.scheduler.depth = 3", "depth"),
            (
                "queues.batch.policy.scheduler.queue-policy = 'lifo'",
                "queues.batch.policy.scheduler",
            ),
        ];
        for (toml, words) in faults {
            let error = read(toml).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
