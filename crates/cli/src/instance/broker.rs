// SPDX-License-Identifier: MPL-2.0
//! `flux broker`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use ferroflux_broker::{BrokerExit, BrokerOptions};
use ferroflux_format::duration::{self, Fsd};
use ferroflux_wire::proto::broker::{BATCH_JOB, BATCH_JOB_END, TIME_LIMIT};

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
    /// End the instance after this long, such as 2h; a bare number is minutes
    #[arg(short, long, value_name = "DURATION", value_parser = parse_time_limit)]
    time_limit: Option<Fsd>,
}

/// A bare number is minutes, as in the time limit of a job.
fn parse_time_limit(text: &str) -> Result<Fsd, duration::DurationError> {
    duration::parse_with_default_unit(text, 60.0).map(|seconds| Fsd(duration::saturating(seconds)))
}

fn time_limit_setting(limit: Fsd) -> String {
    format!("{TIME_LIMIT}={}", limit.limit().unwrap_or_default().as_secs_f64())
}

/// The attributes that describe the job of Slurm or PBS that this process runs in, if it does.
fn batch_job_settings() -> Vec<String> {
    let number = |name| {
        env::var(name)
            .ok()
            .filter(|text| text.starts_with(|first: char| first.is_ascii_digit()))
    };
    // Slurm's imitation of qsub sets PBS_JOBID too.
    if let Some(id) = number("SLURM_JOB_ID") {
        let end = number("SLURM_JOB_END_TIME").map(|end| format!("{BATCH_JOB_END}={end}"));
        return [format!("{BATCH_JOB}=slurm:{id}")].into_iter().chain(end).collect();
    }
    Vec::from_iter(number("PBS_JOBID").map(|id| format!("{BATCH_JOB}=pbs:{id}")))
}

impl BrokerSettings {
    /// The words that give these settings.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let settings = self
            .setattr
            .iter()
            .cloned()
            .chain(self.time_limit.map(time_limit_setting));
        let attributes = settings.map(|setting| format!("--setattr={setting}").into());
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
            time_limit,
        } = self.settings;
        let verbosity = (self.verbose > 0).then(|| format!("log-stderr-level={}", 5 + self.verbose.min(2)));
        let split = |setting: String| match setting.split_once('=') {
            Some((name, value)) => (name.into(), value.into()),
            None => (setting, String::new()),
        };
        let settings = verbosity.into_iter().chain(batch_job_settings()).chain(setattr);
        let attributes = settings.chain(time_limit.map(time_limit_setting)).map(split).collect();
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
