// SPDX-License-Identifier: MPL-2.0
//! The scheduler's configuration: `[sched]`, each queue's `policy.scheduler`, and the keys of Fluxion that mean the
//! same.

use std::num::NonZeroU32;

use ferroflux_broker::Config;
use ferroflux_format::json;
use ferroflux_jobspec::policy::{Policies, Queue, Size};
use ferroflux_sched::{Depths, MatchFormat, MatchPolicy, QueuePolicy, Settings};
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
struct QueueTable {
    queue_policy: Option<QueuePolicy>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct FluxionQueueTable {
    queue_policy: Option<QueuePolicy>,
    /// Words of the form `QUEUE:POLICY`.
    #[serde(default)]
    queue_policy_per_queue: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct FluxionResourceTable {
    #[serde(default)]
    match_policy: FluxionMatchPolicy,
    match_format: Option<MatchFormat>,
}

/// Those that end in `x` give out whole nodes.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum FluxionMatchPolicy {
    #[default]
    First,
    #[serde(alias = "lonode")]
    Low,
    #[serde(alias = "hinode")]
    High,
    Firstnodex,
    Lonodex,
    Hinodex,
}

impl FluxionMatchPolicy {
    /// Our policy, and whether nodes are exclusive.
    fn meaning(self) -> (MatchPolicy, bool) {
        match self {
            Self::First => (MatchPolicy::First, false),
            Self::Low => (MatchPolicy::Low, false),
            Self::High => (MatchPolicy::High, false),
            Self::Firstnodex => (MatchPolicy::First, true),
            Self::Lonodex => (MatchPolicy::Low, true),
            Self::Hinodex => (MatchPolicy::High, true),
        }
    }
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
        let qmanager: FluxionQueueTable = config.table("sched-fluxion-qmanager")?;
        let resource: FluxionResourceTable = config.table("sched-fluxion-resource")?;
        let general: QueueTable = config.table("policy.scheduler")?;
        let (match_policy, node_exclusive) = resource.match_policy.meaning();
        let policies = policies(config)?;
        let mut settings = Settings {
            queue_policy: general.queue_policy.or(ours.queue_policy).or(qmanager.queue_policy).unwrap_or_default(),
            match_policy: ours.match_policy.unwrap_or(match_policy),
            node_exclusive: ours.node_exclusive.unwrap_or(node_exclusive),
            match_format: ours.match_format.or(resource.match_format).unwrap_or_default(),
            depths: ours.reservation_depth.map_or_else(Depths::default, |depth| Depths {
                hybrid: depth.get() as usize,
                conservative: depth.get() as usize,
                ..Depths::default()
            }),
            size_limit: policies.queue(None).map_or(Size::UNLIMITED, |queue| queue.limits.largest()),
            ..Settings::default()
        };
        for word in qmanager.queue_policy_per_queue.split_whitespace() {
            let choice = queue_and_policy(word, &policies).map_err(|cause| {
                Error::invalid(format_args!("configuration: sched-fluxion-qmanager.queue-policy-per-queue: {cause}"))
            });
            settings.queues.extend([choice?]);
        }
        for (name, queue) in policies.named() {
            if queue.limits.largest() != Size::UNLIMITED {
                settings.queue_size_limits.insert(name.clone(), queue.limits.largest());
            }
            settings.parents.extend(queue.parent.clone().map(|parent| (name.clone(), parent)));
            settings.queues.extend(policy_of(name, queue)?.map(|policy| (name.clone(), policy)));
        }
        Ok(Configured { settings, queue_depth: ours.queue_depth })
    }
}

fn queue_and_policy(word: &str, policies: &Policies) -> Result<(String, QueuePolicy), Box<dyn std::error::Error>> {
    let (queue, policy) = word.rsplit_once(':').ok_or_else(|| format!("expected QUEUE:POLICY, found {word:?}"))?;
    policies.queue(Some(queue))?;
    Ok((queue.to_owned(), policy.parse()?))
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
            sched-fluxion-resource.match-policy = "hinodex"
            sched-fluxion-qmanager.queue-policy-per-queue = "short:easy"
            queues.short = {}
            queues.batch.policy.scheduler.queue-policy = "conservative"
            queues.debug = {}
            queues.urgent.parent = "batch"
            "#,
        );
        let settings = settings.unwrap();
        assert_eq!((settings.queue_policy, settings.match_policy), (QueuePolicy::Fcfs, MatchPolicy::High));
        assert_eq!(settings.queues.get("batch"), Some(&QueuePolicy::Conservative));
        assert_eq!((settings.queues.get("debug"), settings.queues["short"]), (None, QueuePolicy::Easy));
        assert!(settings.node_exclusive);
        assert_eq!(settings.parents["urgent"], "batch");
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        let faults = [
            ("sched.queue-policy = 'lifo'", "choose one of fcfs, easy"),
            ("sched.reservation-depth = 0", "sched.reservation-depth"),
            ("sched-fluxion-resource.prune-filters = 'ALL:core'", "prune-filters"),
            ("sched-fluxion-qmanager.queue-policy-per-queue = 'batch:easy'", "no queue \"batch\""),
            ("policy.scheduler.depth = 3", "depth"),
            ("queues.batch.policy.scheduler.queue-policy = 'lifo'", "queues.batch.policy.scheduler"),
        ];
        for (toml, words) in faults {
            let error = read(toml).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
