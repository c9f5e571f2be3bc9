// SPDX-License-Identifier: MPL-2.0
//! The configuration table `[exec]`.

use std::time::Duration;

use ferroflux_format::duration::Fsd;
use ferroflux_service::Config;
use ferroflux_wire::Error;
use serde::{Deserialize, Deserializer};

use super::containment::CgroupSettings;

/// How many kills are sent at intervals of `kill-timeout`, before those that `max-kill-count` counts.
const EARLY_KILLS: u32 = 4;
const LONGEST_KILL_DELAY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct ExecSettings {
    pub job_shell: Option<String>,
    pub imp: Option<String>,
    pub cgroup: CgroupSettings,
    pub kill_timeout: Fsd,
    pub max_kill_count: u32,
    pub max_kill_timeout: Option<Fsd>,
    #[serde(deserialize_with = "signal")]
    pub term_signal: i32,
    #[serde(deserialize_with = "signal")]
    pub kill_signal: i32,
    pub max_start_delay_percent: f64,
    /// How long a node may be away before its jobs fail, if they outlive its broker.
    pub node_timeout: Option<Fsd>,
    pub testexec: MockSettings,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct MockSettings {
    pub allow_guests: bool,
}

impl Default for ExecSettings {
    fn default() -> ExecSettings {
        ExecSettings {
            job_shell: None,
            imp: None,
            cgroup: CgroupSettings::default(),
            kill_timeout: Fsd(Duration::from_secs(5)),
            max_kill_count: 8,
            max_kill_timeout: None,
            term_signal: libc::SIGTERM,
            kill_signal: libc::SIGKILL,
            max_start_delay_percent: 25.0,
            node_timeout: None,
            testexec: MockSettings::default(),
        }
    }
}

fn signal<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
    ferroflux_sys::signal::parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl ExecSettings {
    pub fn read(config: &Config) -> Result<ExecSettings, Error> {
        let mut settings: ExecSettings = config.table("exec")?;
        settings.cgroup.follow_scheduler(config);
        if settings.kill_timeout.0.is_zero() {
            return Err(Error::invalid(
                "configuration: exec.kill-timeout: expected a time above 0",
            ));
        }
        if settings.max_start_delay_percent < 0.0 {
            return Err(Error::invalid(
                "configuration: exec.max-start-delay-percent: expected 0 or more",
            ));
        }
        match &settings.imp {
            Some(imp) if !imp.starts_with('/') => {
                Err(Error::invalid("configuration: exec.imp: expected an absolute path"))
            }
            Some(_) if rustix::process::geteuid().is_root() => Err(Error::denied(
                "configuration: exec.imp: an instance that has guests must not run as root: give it an account of its own",
            )),
            _ => Ok(settings),
        }
    }

    /// The delay until the next kill, for tasks that have survived `kills` of them over `elapsed`. `None` means to give
    /// up.
    pub fn next_kill(&self, kills: u32, elapsed: Duration) -> Option<Duration> {
        let (plain, doublings) = (self.kill_timeout.0, kills.saturating_sub(EARLY_KILLS + 1));
        let delay = plain
            .saturating_mul(2u32.saturating_pow(doublings))
            .min(LONGEST_KILL_DELAY.max(plain));
        match self.max_kill_timeout.and_then(Fsd::limit) {
            Some(limit) => Some(delay.min(limit.saturating_sub(elapsed))).filter(|delay| !delay.is_zero()),
            None => (kills < EARLY_KILLS.saturating_add(self.max_kill_count)).then_some(delay),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kills_slow_down_and_end() {
        let times = |table: &str| {
            let settings = ExecSettings::read(&Config::from_text(&format!("[exec]\n{table}")).unwrap()).unwrap();
            let mut elapsed = Duration::ZERO;
            let next = |kills| {
                elapsed += settings.next_kill(kills, elapsed)?;
                Some(elapsed.as_secs())
            };
            (0..).map_while(next).collect::<Vec<_>>()
        };
        assert_eq!(
            times("kill-timeout = '1s'\nmax-kill-count = 4"),
            [1, 2, 3, 4, 5, 6, 8, 12]
        );
        assert_eq!(times("max-kill-timeout = '12s'"), [5, 10, 12]);
        assert_eq!(times("").last(), Some(&640));
    }
}
