// SPDX-License-Identifier: MPL-2.0
//! The site's configuration. Its path is fixed, and only root may be able to change its files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ferroflux_sign::site;
use serde::Deserialize;

use crate::Result;
use crate::system::Account;

const DIRECTORY: &str = "/etc/flux/imp/conf.d";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ImpConfig {
    /// Where audit records go, if not to syslog.
    pub audit_log: Option<PathBuf>,
    pub exec: ExecConfig,
    pub run: BTreeMap<String, Script>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ExecConfig {
    /// The system owners, who own all resources of their cgroup.
    pub allowed_users: Users,
    /// Those who may have guests inside a job of their own.
    pub nested_users: Users,
    /// The first is the default.
    pub allowed_shells: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Script {
    /// One script. Exactly one of this and `directory` is given.
    pub path: Option<PathBuf>,
    /// A directory whose scripts run in order of name.
    pub directory: Option<PathBuf>,
    pub allowed_users: Users,
    /// Names, or beginnings of names followed by `*`.
    #[serde(default)]
    pub allowed_environment: Vec<String>,
}

/// Login names.
#[derive(Default, Deserialize)]
pub struct Users(Vec<String>);

impl Users {
    pub fn include(&self, account: &Account) -> bool {
        self.0.iter().any(|name| name.as_bytes() == account.name.to_bytes())
    }

    /// Whether `*` stands for everyone, which only `nested-users` allows.
    pub fn has_wildcard(&self) -> bool {
        self.0.iter().any(|name| name == "*")
    }
}

impl ImpConfig {
    pub fn read() -> Result<ImpConfig> {
        let config: ImpConfig = site::read_trusted(DIRECTORY.as_ref())?;
        let scripts = config.run.values();
        if config.exec.allowed_users.has_wildcard() || scripts.clone().any(|it| it.allowed_users.has_wildcard()) {
            return Err(format!("{DIRECTORY}: allowed-users must name each user").into());
        }
        let is_glob = |pattern: &&String| pattern.strip_suffix('*').unwrap_or(pattern).contains(['*', '?', '[']);
        match scripts.flat_map(|script| &script.allowed_environment).find(is_glob) {
            Some(pattern) => Err(format!("{DIRECTORY}: the pattern {pattern:?} may have only a * at its end").into()),
            None => Ok(config),
        }
    }
}
