// SPDX-License-Identifier: MPL-2.0
//! A broker's command-line options, and the sources of its configuration.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::{env, io};

use ferroflux_format::Rank;
use ferroflux_wire::Error;

use crate::Config;
use crate::attributes::Attributes;

/// The command line of a broker.
#[derive(Clone, Debug)]
pub struct BrokerOptions {
    /// Attributes, as names and values.
    pub attributes: Vec<(String, String)>,
    /// A configuration file or directory.
    pub config_path: Option<PathBuf>,
    /// Settings that override it; see [`Config::from_option`].
    pub conf: Vec<String>,
    /// The initial program and its arguments, or nothing for an interactive shell.
    pub command: Vec<OsString>,
    /// Whether the broker looks in its environment for a launcher, and for a job that it runs as.
    pub may_nest: bool,
    /// Checks the run directory of this rank before anything is opened or joined. An error stops the start.
    pub check_rundir: fn(&Path, Rank) -> io::Result<()>,
}

/// The sources of a configuration. The settings of the command line still override the files after a reload.
#[derive(Default)]
pub struct ConfigSource {
    path: Option<PathBuf>,
    overrides: Config,
    /// The configuration as it was read at the start. On ranks other than 0, a reload requested there updates it.
    pub last_read: Config,
}

impl ConfigSource {
    /// The configuration as its files have it now, if it has files.
    pub fn reread(&self) -> Result<Option<Config>, Error> {
        let Some(path) = &self.path else { return Ok(None) };
        let mut config = Config::from_path(path)?;
        config.merge(self.overrides.clone());
        Ok(Some(config))
    }
}

impl BrokerOptions {
    pub(crate) fn read_config(&self, attributes: &mut Attributes) -> Result<(ConfigSource, Config), Error> {
        let inherited = || {
            env::var_os("FLUX_CONF_DIR")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from)
        };
        let path = self
            .config_path
            .clone()
            .or_else(|| attributes.get("config.path").map(Into::into));
        let mut source = ConfigSource {
            path: path.or_else(inherited).map(path::absolute).transpose()?,
            ..ConfigSource::default()
        };
        if let Some(path) = &source.path {
            attributes.set("config.path", path.display());
        }
        for option in &self.conf {
            source
                .overrides
                .merge(Config::from_option(option).map_err(|error| error.context("--conf"))?);
        }
        let config = source.reread()?.unwrap_or_else(|| source.overrides.clone());
        source.last_read = config.clone();
        Ok((source, config))
    }
}
