// SPDX-License-Identifier: MPL-2.0
//! `flux broker`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use ferroflux_broker::{BrokerExit, BrokerOptions};

use crate::command::Run;

/// Run one broker of an instance, as a launcher or a service manager does
#[derive(clap::Parser)]
#[command(
    after_help = "Example:\n  flux broker --config-path=/etc/flux/conf.d -Sstatedir=/var/lib/flux -Sbroker.rc2_none"
)]
pub struct BrokerArgs {
    /// Log the broker's stages to standard error; twice, log everything
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    #[command(flatten)]
    settings: BrokerSettings,
    /// The initial program; without one, an interactive shell
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The options that `flux start` passes on to each broker.
#[derive(clap::Args)]
pub struct BrokerSettings {
    /// Set an attribute, such as statedir=DIR
    #[arg(short = 'S', long, value_name = "NAME=VALUE")]
    pub(super) setattr: Vec<String>,
    /// Read the configuration from a TOML or JSON file, or from the *.toml files of a directory
    #[arg(short, long, alias = "config", value_name = "PATH")]
    pub(super) config_path: Option<PathBuf>,
    /// Add to the configuration: KEY=VALUE, a file, a named configuration, or lines of TOML or JSON
    #[arg(long, value_name = "CONFIG")]
    conf: Vec<String>,
}

impl BrokerSettings {
    /// The words that give these settings.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let attributes = self.setattr.iter().map(|setting| format!("--setattr={setting}").into());
        let path = self
            .config_path
            .iter()
            .flat_map(|path| ["--config-path".into(), path.into()]);
        attributes
            .chain(path)
            .chain(self.conf.iter().map(|conf| format!("--conf={conf}").into()))
            .collect()
    }
}

impl BrokerArgs {
    /// The initial program and its arguments.
    pub fn command(&self) -> &[OsString] {
        &self.command
    }

    /// Whether it is given a `statedir`.
    pub fn has_statedir(&self) -> bool {
        self.settings
            .setattr
            .iter()
            .any(|setting| setting.starts_with("statedir="))
    }

    /// Runs the broker in this process. With `may_nest` false, it takes no notice of a job that it runs in.
    pub fn serve(self, may_nest: bool) -> Result<ExitCode> {
        let BrokerSettings {
            setattr,
            config_path,
            conf,
        } = self.settings;
        let verbosity = (self.verbose > 0).then(|| format!("log-stderr-level={}", 5 + self.verbose.min(2)));
        let split = |setting: String| match setting.split_once('=') {
            Some((name, value)) => (name.into(), value.into()),
            None => (setting, String::new()),
        };
        let attributes = verbosity.into_iter().chain(setattr).map(split).collect();
        let options = BrokerOptions {
            attributes,
            config_path,
            conf,
            command: self.command,
            may_nest,
            check_rundir: ferroflux_shell::check_rundir,
        };
        // Once the program has been replaced on disk, the kernel no longer gives its path.
        let program = env::current_exe()?;
        match ferroflux_broker::run(options, ferroflux_services::MODULES)? {
            BrokerExit::Exit(code) => Ok(code.into()),
            BrokerExit::Restart => {
                Err(Command::new(program).args(env::args_os().skip(1)).exec()).context("cannot restart")
            }
        }
    }
}

impl Run for BrokerArgs {
    fn run(self) -> Result<ExitCode> {
        self.serve(true)
    }
}
