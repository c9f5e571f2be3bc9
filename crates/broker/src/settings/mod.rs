// SPDX-License-Identifier: MPL-2.0
//! The tables of the configuration that the broker reads itself.

mod check;

use std::time::Duration;

use ferroflux_format::duration;
use ferroflux_wire::Error;
use serde::Deserialize;

use crate::attributes::Attributes;
pub use check::check;

use crate::Config;

/// The keys that set up the tree and its sockets. All of `[bootstrap]` does too.
const READ_AT_START: [&str; 4] = [
    "tbon.topo",
    "tbon.interface-hint",
    "tbon.tcp_user_timeout",
    "tbon.connect_timeout",
];

/// Refuses a change to the keys that a broker reads only as it starts. The error names them all.
pub fn check_change(old: &Config, new: &Config) -> Result<(), Error> {
    let mut keys = old.changed_keys(new);
    keys.retain(|key| key.starts_with("bootstrap.") || READ_AT_START.contains(&key.as_str()));
    if keys.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "configuration: {}: a change takes a restart of the brokers",
        keys.join(", ")
    )))
}

/// `[tbon]`. An attribute of the same name overrides each key.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tbon {
    pub topo: Option<String>,
    #[serde(rename = "interface-hint")]
    pub interface_hint: Option<String>,
    torpid_min: Option<String>,
    torpid_max: Option<String>,
    tcp_user_timeout: Option<String>,
    connect_timeout: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heartbeat {
    period: Option<String>,
    timeout: Option<String>,
}

/// How brokers notice that a neighbour is silent. `None` turns a check off.
#[derive(Clone, Copy)]
pub struct Timing {
    /// The time between heartbeats.
    pub period: Duration,
    /// How long a parent may be silent, or a child torpid, before it counts as lost.
    pub timeout: Option<Duration>,
    /// A child sends a heartbeat to its parent if it would otherwise be silent for this long.
    pub torpid_min: Duration,
    /// How long a child may be silent before it counts as torpid.
    pub torpid_max: Option<Duration>,
    pub tcp_user_timeout: Option<Duration>,
    pub connect_timeout: Option<Duration>,
}

impl Timing {
    pub fn new(config: &Config, attributes: &Attributes) -> Result<Timing, Error> {
        let (tbon, heartbeat): (Tbon, Heartbeat) = (config.table("tbon")?, config.table("heartbeat")?);
        let read = |key: &str, configured: Option<String>, default: &str| {
            let text = attributes.get(key).or(configured.as_deref()).unwrap_or(default);
            let seconds = if text == "none" { Ok(0.0) } else { duration::parse(text) };
            let seconds = seconds.map_err(|error| Error::invalid(format_args!("configuration: {key}: {error}")))?;
            Ok::<_, Error>((seconds > 0.0 && seconds.is_finite()).then(|| duration::saturating(seconds)))
        };
        let positive = |key: &str, configured, default| {
            let too_short = || Error::invalid(format_args!("configuration: {key}: expected 1ms or more"));
            read(key, configured, default)?
                .filter(|time| time.as_millis() > 0)
                .ok_or_else(too_short)
        };
        let timing = Timing {
            period: positive("heartbeat.period", heartbeat.period, "2s")?,
            timeout: read("heartbeat.timeout", heartbeat.timeout, "5m")?,
            torpid_min: positive("tbon.torpid_min", tbon.torpid_min, "5s")?,
            torpid_max: read("tbon.torpid_max", tbon.torpid_max, "30s")?,
            tcp_user_timeout: read("tbon.tcp_user_timeout", tbon.tcp_user_timeout, "20s")?,
            connect_timeout: read("tbon.connect_timeout", tbon.connect_timeout, "30s")?,
        };
        if timing.torpid_max.is_some_and(|most| most <= timing.torpid_min) {
            return Err(Error::invalid(
                "configuration: tbon.torpid_max must be longer than tbon.torpid_min",
            ));
        }
        if timing.timeout.is_some_and(|most| most / 2 < timing.period) {
            return Err(Error::invalid(
                "configuration: heartbeat.timeout must be at least twice heartbeat.period",
            ));
        }
        Ok(timing)
    }
}
