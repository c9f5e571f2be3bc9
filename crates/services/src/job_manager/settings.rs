// SPDX-License-Identifier: MPL-2.0
//! The job manager's configuration: `[job-manager]`, `[policy]` and `[queues]`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::duration::Fsd;
use ferroflux_jobspec::policy::Policies;
use ferroflux_service::{AccessPolicy, Config, GuestLimits};
use ferroflux_wire::Error;
use serde::Deserialize;

use super::hooks::{Hook, HookKind, HookSettings};
use crate::ingest::InstanceThreshold;

const MAX_REQUEUES: u16 = 5;
const PROLOG_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

/// The queues of a configuration, with their policies.
pub fn policies(config: &Config) -> Result<Policies, Error> {
    Policies::new(config.table("policy")?, config.table("queues")?).map_err(Error::invalid)
}

pub(super) struct ManagerSettings {
    pub policies: Policies,
    /// The size from which a job must be a nested instance. An ordinary job may not grow to that size.
    pub instance_threshold: Option<InstanceThreshold>,
    pub guest_limits: GuestLimits,
    pub inactive_age_limit: Option<Duration>,
    pub inactive_num_limit: Option<usize>,
    pub stop_queues_on_restart: bool,
    /// How many attempts of a job the instance may cut short without using up the job's retries.
    pub max_requeues: u16,
    /// Whether a node on which jobs fail is drained.
    pub auto_drain: bool,
    pub hooks: HookSettings,
    /// The command of each plug-in, by name.
    pub plugins: BTreeMap<String, Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct ManagerTable {
    inactive_age_limit: Option<Fsd>,
    inactive_num_limit: Option<usize>,
    stop_queues_on_restart: bool,
    max_requeues: Option<u16>,
    auto_drain: Option<bool>,
    prolog: Option<PerilogTable>,
    epilog: Option<PerilogTable>,
    housekeeping: Option<HousekeepingTable>,
    plugins: Vec<PluginTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct PerilogTable {
    command: Option<CommandLine>,
    #[serde(default)]
    per_rank: bool,
    timeout: Option<Fsd>,
    kill_timeout: Option<Fsd>,
    cancel_on_exception: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct HousekeepingTable {
    command: Option<CommandLine>,
    timeout: Option<Fsd>,
    kill_timeout: Option<Fsd>,
    release_after: Option<Fsd>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct PluginTable {
    name: Option<String>,
    command: Option<CommandLine>,
    load: Option<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "Vec<String>")]
struct CommandLine(Vec<String>);

impl TryFrom<Vec<String>> for CommandLine {
    type Error = &'static str;

    fn try_from(words: Vec<String>) -> Result<Self, Self::Error> {
        match words.first() {
            Some(program) if !program.is_empty() && !program.contains('=') => Ok(CommandLine(words)),
            _ => Err("expected a program, with no '=' in its name, and then its arguments"),
        }
    }
}

impl PerilogTable {
    /// Builds the hook. If it has no command, the IMP runs the script of the hook's name as root.
    fn into_hook(self, kind: HookKind, imp: Option<&str>) -> Result<Hook, Error> {
        let is_prolog = kind == HookKind::Prolog;
        let through_imp = || Some(vec![imp?.to_owned(), "run".to_owned(), kind.to_string()]);
        let missing = || {
            Error::invalid(format_args!(
                "configuration: job-manager.{kind}: missing field `command`"
            ))
        };
        Ok(Hook {
            command: self
                .command
                .map(|command| command.0)
                .or_else(through_imp)
                .ok_or_else(missing)?,
            per_rank: self.per_rank,
            timeout: self.timeout.map_or(is_prolog.then_some(PROLOG_TIMEOUT), Fsd::limit),
            kill_timeout: self.kill_timeout.map_or(KILL_TIMEOUT, |timeout| timeout.0),
            cancel_on_exception: self.cancel_on_exception.unwrap_or(is_prolog),
        })
    }
}

impl HousekeepingTable {
    fn into_hook(self, imp: Option<&str>) -> Result<Hook, Error> {
        let Self {
            command,
            timeout,
            kill_timeout,
            ..
        } = self;
        PerilogTable {
            command,
            per_rank: true,
            timeout,
            kill_timeout,
            cancel_on_exception: None,
        }
        .into_hook(HookKind::Housekeeping, imp)
    }
}

fn plugins(tables: Vec<PluginTable>) -> Result<BTreeMap<String, Vec<String>>, Error> {
    let mut plugins = BTreeMap::new();
    for (index, table) in tables.into_iter().enumerate() {
        let cause = match (table.name, table.command, table.load.as_deref()) {
            // flux-core needs this for its prolog and epilog, which are built in here.
            (None, None, Some("perilog.so")) => continue,
            (_, _, Some(_)) => "jobtap libraries cannot be loaded: give the name and the command of a program",
            (Some(name), Some(_), _) if plugins.contains_key(&name) => "another plug-in has that name",
            (Some(name), Some(command), _) => {
                plugins.insert(name, command.0);
                continue;
            }
            _ => "a plug-in needs a name and a command",
        };
        return Err(Error::invalid(format_args!(
            "configuration: job-manager.plugins[{index}]: {cause}"
        )));
    }
    Ok(plugins)
}

impl ManagerSettings {
    pub fn read(config: &Config) -> Result<ManagerSettings, Error> {
        let table: ManagerTable = config.table("job-manager")?;
        let imp = config.get("exec.imp").and_then(|path| path.as_str());
        Ok(ManagerSettings {
            policies: policies(config)?,
            instance_threshold: InstanceThreshold::configured(config),
            guest_limits: AccessPolicy::read(config)?.limits,
            inactive_age_limit: table.inactive_age_limit.map(|limit| limit.0),
            inactive_num_limit: table.inactive_num_limit,
            stop_queues_on_restart: table.stop_queues_on_restart,
            max_requeues: table.max_requeues.unwrap_or(MAX_REQUEUES),
            auto_drain: table.auto_drain.unwrap_or(true),
            hooks: HookSettings {
                prolog: table
                    .prolog
                    .map(|prolog| prolog.into_hook(HookKind::Prolog, imp))
                    .transpose()?,
                epilog: table
                    .epilog
                    .map(|epilog| epilog.into_hook(HookKind::Epilog, imp))
                    .transpose()?,
                release_after: table
                    .housekeeping
                    .as_ref()
                    .and_then(|table| Some(table.release_after?.0)),
                housekeeping: table.housekeeping.map(|table| table.into_hook(imp)).transpose()?,
            },
            plugins: plugins(table.plugins)?,
        })
    }
}
