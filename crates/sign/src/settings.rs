// SPDX-License-Identifier: MPL-2.0
//! How a site signs: flux-security's table `[sign]`, and our `[terms]`, which flux-security does not read.

use std::env;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use ferroflux_format::UserId;
use ferroflux_format::duration::Fsd;
use serde::Deserialize;
use uuid::Uuid;

use crate::{GuestTerms, SignError, site};

const FORTNIGHT: u32 = 14 * 24 * 3600;

/// The site's rules for signed requests.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SignSettings {
    sign: SignTable,
    terms: TermsTable,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct SignTable {
    max_ttl: Option<u32>,
    /// This key and the next are only parsed, which refuses any mechanism but `munge`.
    #[serde(rename = "default-type")]
    _default_type: Option<Mechanism>,
    #[serde(rename = "allowed-types")]
    _allowed_types: Option<[Mechanism; 1]>,
    munge: MungeTable,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mechanism {
    Munge,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct MungeTable {
    socket_path: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TermsTable {
    required: Option<bool>,
    ttl: Option<Fsd>,
    shell: Option<String>,
}

impl SignSettings {
    /// The directory of the site's settings.
    pub const DIRECTORY: &str = "/etc/flux/security/conf.d";

    /// Loads the settings in `$FLUX_SECURITY_CONF_DIR`, or else the site's. Privileged code must not use this.
    pub fn load() -> Result<SignSettings, SignError> {
        match env::var_os("FLUX_SECURITY_CONF_DIR") {
            Some(directory) => SignSettings::from_directory(directory.as_ref()),
            None => SignSettings::of_site(),
        }
    }

    /// Loads the site's settings, and requires that only root can change them. Gives the defaults if there are none.
    pub fn of_site() -> Result<SignSettings, SignError> {
        let directory = Path::new(SignSettings::DIRECTORY);
        if matches!(directory.try_exists(), Ok(false)) {
            // A user who can write to the parent could remove the directory to get the defaults, so the parent is
            // checked too.
            directory
                .parent()
                .filter(|parent| parent.exists())
                .map(site::check_path)
                .transpose()?;
            Ok(SignSettings::default())
        } else {
            site::read_trusted(directory)
        }
    }

    /// Loads the settings in a directory that the caller trusts.
    pub fn from_directory(directory: &Path) -> Result<SignSettings, SignError> {
        site::read(directory, |_| Ok(()))
    }

    /// The terms of a new request to an instance of `recipient`. The user's `FLUX_SIGN_TTL`, `FLUX_SIGN_SHELL` and
    /// `FLUX_SIGN_HOSTS` come before the site's defaults.
    pub fn terms(&self, recipient: UserId) -> Result<GuestTerms, SignError> {
        let ttl = variable("FLUX_SIGN_TTL")?
            .or(self.terms.ttl)
            .map_or(Duration::from_secs(FORTNIGHT.into()), |ttl| ttl.0);
        Ok(GuestTerms {
            uuid: Uuid::new_v4(),
            ttl: Duration::from_secs(ttl.min(self.max_ttl()).as_secs_f64().ceil() as u64),
            recipient,
            shell: variable("FLUX_SIGN_SHELL")?.or_else(|| self.terms.shell.clone()),
            hosts: variable("FLUX_SIGN_HOSTS")?,
            job: None,
        })
    }

    pub(crate) fn max_ttl(&self) -> Duration {
        Duration::from_secs(self.sign.max_ttl.unwrap_or(FORTNIGHT).into())
    }

    pub(crate) fn socket(&self) -> Option<&str> {
        self.sign.munge.socket_path.as_deref()
    }

    pub(crate) fn requires_terms(&self) -> bool {
        self.terms.required.unwrap_or(true)
    }
}

fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>, SignError> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    let parsed = value.map(|value| value.to_string_lossy().parse()).transpose();
    parsed.map_err(|error| SignError::Settings(format!("{name}: {error}")))
}
