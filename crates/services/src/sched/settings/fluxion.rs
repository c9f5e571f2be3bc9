// SPDX-License-Identifier: MPL-2.0
//! The keys of Fluxion's two tables that the scheduler implements. The others are in
//! [`ferroflux_format::peer_settings`].

use std::fmt::Display;
use std::num::NonZeroU32;

use ferroflux_format::json;
use ferroflux_job::Object;
use ferroflux_jobspec::policy::Policies;
use ferroflux_sched::{Depths, MatchFormat, MatchPolicy, QueuePolicy, SchedSettings};
use ferroflux_service::Config;
use ferroflux_wire::{Error, Json};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

const QMANAGER: &str = "sched-fluxion-qmanager";

/// `[sched-fluxion-qmanager]`. Each `per-queue` key has words of the form `QUEUE:VALUE`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct QmanagerTable {
    queue_policy: QueuePolicy,
    queue_policy_per_queue: String,
    queue_params_per_queue: String,
    policy_params_per_queue: String,
    /// These two may be tables or text, and are read by [`params`].
    #[serde(rename = "queue-params")]
    _queue_params: IgnoredAny,
    #[serde(rename = "policy-params")]
    _policy_params: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct QueueParams {
    queue_depth: Option<NonZeroU32>,
    max_queue_depth: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct PolicyParams {
    reservation_depth: Option<NonZeroU32>,
    max_reservation_depth: Option<NonZeroU32>,
}

fn depth_or(depth: Option<NonZeroU32>, default: usize) -> usize {
    depth.map_or(default, |depth| depth.get() as usize)
}

impl QueueParams {
    fn apply(self, depths: &mut Depths) {
        depths.queue = depth_or(self.queue_depth, depths.queue).min(depth_or(self.max_queue_depth, usize::MAX));
    }
}

impl PolicyParams {
    /// In Fluxion `reservation-depth` is only for `hybrid`, and `conservative` reserves up to the maximum.
    fn apply(self, depths: &mut Depths) {
        let most = self.max_reservation_depth;
        depths.hybrid = depth_or(self.reservation_depth, depths.hybrid).min(depth_or(most, usize::MAX));
        depths.conservative = depth_or(most, depths.conservative);
    }
}

/// `[sched-fluxion-resource]`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct FluxionResourceTable {
    #[serde(alias = "policy")]
    match_policy: Matching,
    match_format: Format,
}

/// Our settings for one of Fluxion's match policies.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
struct Matching {
    policy: MatchPolicy,
    node_exclusive: bool,
}

impl TryFrom<String> for Matching {
    type Error = String;

    /// A policy is a name, or a list of attributes.
    fn try_from(text: String) -> Result<Matching, String> {
        let mut matching = Matching::default();
        for word in text.split_whitespace() {
            match word {
                "first" | "firstnodex" => matching.policy = MatchPolicy::First,
                "low" | "lonode" | "lonodex" | "policy=low" => matching.policy = MatchPolicy::Low,
                "high" | "hinode" | "hinodex" | "policy=high" => matching.policy = MatchPolicy::High,
                "node_exclusive=true" | "node_exclusive=false" => {}
                // The matcher always goes node by node, and stops at the first place that fits.
                "node_centric=true" | "node_centric=false" => {}
                "set_stop_on_1_matches=true" | "set_stop_on_1_matches=false" => {}
                _ => {
                    return Err(format!(
                        "unknown match policy {word:?}: choose first, low, high, lonode, hinode, firstnodex, lonodex \
                         or hinodex, or list policy=low|high, node_exclusive, node_centric and set_stop_on_1_matches"
                    ));
                }
            }
            matching.node_exclusive |= word.ends_with("nodex") || word == "node_exclusive=true";
        }
        Ok(matching)
    }
}

#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
struct Format(MatchFormat);

impl TryFrom<String> for Format {
    type Error = ferroflux_sched::UnknownChoice;

    /// Fluxion's shorthand is taken as a whole subgraph, which has all the same information.
    fn try_from(word: String) -> Result<Format, Self::Error> {
        if word == "rv1_shorthand" {
            Ok(Format(MatchFormat::Graph))
        } else {
            word.parse().map(Format)
        }
    }
}

fn fault(key: &str, cause: impl Display) -> Error {
    Error::invalid(format_args!("configuration: {QMANAGER}.{key}: {cause}"))
}

/// Reads parameters in the form `NAME=NUMBER,NAME=NUMBER`, as module arguments and the `per-queue` keys have them.
fn parse_params<T: DeserializeOwned>(key: &str, text: &str) -> Result<T, Error> {
    let mut table = Object::new();
    for pair in text.split(',') {
        let parsed = pair
            .split_once('=')
            .and_then(|(name, number)| Some((name, number.trim().parse::<u64>().ok()?)));
        let (name, number) = parsed.ok_or_else(|| fault(key, format_args!("expected NAME=NUMBER, found {pair:?}")))?;
        table.insert(name.trim().to_owned(), number.into());
    }
    json::from_value(&Json::Object(table)).map_err(|error| fault(key, error))
}

/// Reads `queue-params` or `policy-params`.
fn params<T: DeserializeOwned + Default>(config: &Config, key: &str) -> Result<T, Error> {
    let path = format!("{QMANAGER}.{key}");
    match config.get(&path) {
        Some(Json::String(text)) => parse_params(key, text),
        _ => config.table(&path),
    }
}

/// Splits the value of a `per-queue` key into its queues and their values.
fn per_queue<'a>(key: &str, text: &'a str, policies: &Policies) -> Result<Vec<(String, &'a str)>, Error> {
    let mut values = Vec::new();
    for word in text.split_whitespace() {
        let (name, value) = word
            .rsplit_once(':')
            .ok_or_else(|| fault(key, format_args!("expected QUEUE:VALUE, found {word:?}")))?;
        policies.queue(Some(name)).map_err(|error| fault(key, error))?;
        values.push((name.to_owned(), value));
    }
    Ok(values)
}

/// The settings that the two tables give, but for the depths of single queues.
pub(super) fn read(config: &Config, policies: &Policies) -> Result<SchedSettings, Error> {
    let qmanager: QmanagerTable = config.table(QMANAGER)?;
    let resource: FluxionResourceTable = config.table("sched-fluxion-resource")?;
    let mut settings = SchedSettings {
        queue_policy: qmanager.queue_policy,
        match_policy: resource.match_policy.policy,
        node_exclusive: resource.match_policy.node_exclusive,
        match_format: resource.match_format.0,
        ..SchedSettings::default()
    };
    params::<QueueParams>(config, "queue-params")?.apply(&mut settings.depths);
    params::<PolicyParams>(config, "policy-params")?.apply(&mut settings.depths);
    let key = "queue-policy-per-queue";
    for (queue, policy) in per_queue(key, &qmanager.queue_policy_per_queue, policies)? {
        settings
            .queues
            .insert(queue, policy.parse().map_err(|error| fault(key, error))?);
    }
    Ok(settings)
}

/// Gives single queues their own depths. What such a queue does not set is as in `settings.depths`.
pub(super) fn read_depths_per_queue(
    config: &Config,
    policies: &Policies,
    settings: &mut SchedSettings,
) -> Result<(), Error> {
    let qmanager: QmanagerTable = config.table(QMANAGER)?;
    let key = "queue-params-per-queue";
    for (queue, text) in per_queue(key, &qmanager.queue_params_per_queue, policies)? {
        parse_params::<QueueParams>(key, text)?.apply(settings.queue_depths.entry(queue).or_insert(settings.depths));
    }
    let key = "policy-params-per-queue";
    for (queue, text) in per_queue(key, &qmanager.policy_params_per_queue, policies)? {
        parse_params::<PolicyParams>(key, text)?.apply(settings.queue_depths.entry(queue).or_insert(settings.depths));
    }
    Ok(())
}
