// SPDX-License-Identifier: MPL-2.0
//! The job manager's configuration: `[job-manager]`, `[policy]` and `[queues]`.

use std::time::Duration;

use ferroflux_broker::Config;
use ferroflux_format::duration::Fsd;
use ferroflux_jobspec::policy::Policies;
use ferroflux_wire::Error;
use serde::Deserialize;

/// The queues of a configuration, with their policies.
pub fn policies(config: &Config) -> Result<Policies, Error> {
    Policies::new(config.table("policy")?, config.table("queues")?).map_err(Error::invalid)
}

pub(super) struct Settings {
    pub policies: Policies,
    pub inactive_age_limit: Option<Duration>,
    pub inactive_num_limit: Option<usize>,
    pub stop_queues_on_restart: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct Table {
    inactive_age_limit: Option<Fsd>,
    inactive_num_limit: Option<usize>,
    stop_queues_on_restart: bool,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Settings, Error> {
        let table: Table = config.table("job-manager")?;
        Ok(Settings {
            policies: policies(config)?,
            inactive_age_limit: table.inactive_age_limit.map(|limit| limit.0),
            inactive_num_limit: table.inactive_num_limit,
            stop_queues_on_restart: table.stop_queues_on_restart,
        })
    }
}
