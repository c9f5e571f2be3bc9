// SPDX-License-Identifier: MPL-2.0
//! `flux start`.

mod launcher;

use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferroflux_format::Hostlist;
use ferroflux_format::duration::Fsd;
use launcher::{Clique, ExitMode, TestLauncher};

use super::broker::{BrokerArgs, BrokerSettings};
use super::{system, verbosity};
use crate::command::Run;
use crate::output::warning;

/// The most brokers on one machine.
const MAX_TEST_SIZE: i64 = 16_384;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum StartMode {
    /// Every rank
    All,
    /// Only rank 0. The instance needs a [bootstrap] table, by which brokers that you start yourself join it
    Leader,
}

/// Start an instance, and run a program or an interactive shell in it
///
/// The instance ends when the program does, with its exit code. Under srun, mpiexec or flux run, the processes of the
/// launcher together form one instance.
#[derive(Parser)]
#[command(
    after_help = "Examples:\n  flux start flux run -n2 hostname\n  flux start --test-size=4\n  srun --mpi=pmi2 flux start ./workflow.sh"
)]
pub struct StartArgs {
    #[command(flatten)]
    settings: BrokerSettings,
    /// Pass options, separated by commas, to each broker
    #[arg(
        short = 'o',
        long,
        value_name = "OPTIONS",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    broker_opts: Vec<OsString>,
    /// Print each broker's command line; twice, also the PMI that --test-size serves them
    #[arg(short, long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    verbose: Vec<u8>,
    /// Start nothing; useful with --verbose
    #[arg(short = 'X', long)]
    noexec: bool,
    /// Run each broker under this program, whose words are separated by commas
    #[arg(long, value_name = "WORDS", value_delimiter = ',', allow_hyphen_values = true)]
    wrap: Vec<OsString>,
    /// Open a state directory or a dump to look at it, with no node up [default: that of the system instance]
    #[arg(short, long, value_name = "PATH", require_equals = true)]
    recovery: Option<Option<PathBuf>>,
    /// Read the configuration of the system instance
    #[arg(long, conflicts_with = "config_path")]
    sysconfig: bool,
    /// Use this directory for the brokers' sockets; if it has to be made, it is removed at the end
    #[arg(long, value_name = "PATH", requires = "test_size", conflicts_with = "test_rundir")]
    rundir: Option<PathBuf>,
    /// Start this many brokers, all on this machine
    #[arg(short = 's', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_TEST_SIZE))]
    test_size: Option<u32>,
    /// Give those brokers these host names
    #[arg(long, value_name = "HOSTLIST", requires = "test_size")]
    test_hosts: Option<Hostlist>,
    /// Kill the other brokers this long after one has exited [default: 20s]
    #[arg(long, value_name = "DURATION", requires = "test_size")]
    test_exit_timeout: Option<Fsd>,
    /// Whose exit counts, for that and for the exit code [default: any]
    #[arg(long, value_name = "MODE", requires = "test_size")]
    test_exit_mode: Option<ExitMode>,
    /// Which of them to start [default: all]
    #[arg(long, value_name = "MODE", requires = "test_size")]
    test_start_mode: Option<StartMode>,
    /// Use this directory for the brokers' sockets, and keep it
    #[arg(long, value_name = "PATH", requires = "test_size")]
    test_rundir: Option<PathBuf>,
    /// Remove that directory at the end
    #[arg(long, requires = "test_rundir")]
    test_rundir_cleanup: bool,
    /// Which brokers are told that they share a node: single (all), per-broker, none, or a task map [default: single]
    #[arg(long, value_name = "MODE", requires = "test_size")]
    test_pmi_clique: Option<Clique>,
    /// The initial program and its arguments
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run for StartArgs {
    fn run(mut self) -> Result<ExitCode> {
        self.complete_broker_options()?;
        self.expand_shorthands()?;
        let size = self.test_size.unwrap_or(1);
        let count = self.test_hosts.as_ref().map_or(size as usize, Hostlist::len);
        ensure!(
            count == size as usize,
            "--test-hosts names {count} hosts, but --test-size is {size}"
        );
        if let Some(Clique::Map(map)) = &self.test_pmi_clique {
            ensure!(
                map.task_count() == size,
                "--test-pmi-clique maps {} brokers, not {size}",
                map.task_count()
            );
        }
        if let Some(path) = self
            .test_rundir
            .as_ref()
            .filter(|path| self.rundir.is_none() || path.exists())
        {
            ensure!(path.is_dir(), "--test-rundir: {} is not a directory", path.display());
        }
        let program = [env::current_exe()?.into(), "broker".into()];
        let prefix: Vec<OsString> = self.wrap.iter().cloned().chain(program).collect();
        let arguments: Vec<_> = (0..if self.starts_only_leader() { 1 } else { size })
            .map(|rank| self.arguments_of(rank))
            .collect();
        // The options are parsed here so that a mistake is reported once, and not by every broker.
        let leader = BrokerArgs::try_parse_from(["flux broker".into()].iter().chain(&arguments[0]))?;
        let lines: Vec<Vec<OsString>> = arguments
            .into_iter()
            .map(|own| [prefix.clone(), own].concat())
            .collect();
        for (rank, line) in lines.iter().enumerate().filter(|_| verbosity(&self.verbose) > 0) {
            warning!("flux-start: {rank}: {}", line.join(" ".as_ref()).display());
        }
        if let Some(path) = self.rundir.as_ref().filter(|path| !self.noexec && !path.exists()) {
            let made = fs::DirBuilder::new().mode(0o700).create(path);
            made.with_context(|| format!("--rundir: cannot make {}", path.display()))?;
            self.test_rundir_cleanup = true;
        }
        let result = match (self.test_size, &self.wrap[..]) {
            _ if self.noexec => return Ok(ExitCode::SUCCESS),
            (None | Some(1), []) => leader.serve(self.test_size.is_none()),
            (None, [wrapper, ..]) => {
                Err(Command::new(wrapper).args(&lines[0][1..]).exec()).context(wrapper.display().to_string())
            }
            (Some(_), _) => self.launcher(&leader).run(&lines),
        };
        if let Some(path) = self
            .test_rundir
            .filter(|path| self.test_rundir_cleanup && !ferroflux_broker::is_kept(path))
        {
            fs::remove_dir_all(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        result
    }
}

impl StartArgs {
    /// flux-core hands a broker the words of `-o` and the command as one line, and scripts rely on that. In
    /// `-o --config DIR -Sa=b PROGRAM`, the broker's options go on among the words that look like the command.
    fn complete_broker_options(&mut self) -> Result<()> {
        // In `-o,-S,a=b` the list begins with a comma.
        self.broker_opts.retain(|word| !word.is_empty());
        if self.broker_opts.is_empty() {
            return Ok(());
        }
        let name = ["flux broker".into()];
        let line = name.iter().chain(&self.broker_opts).chain(&self.command);
        let command = BrokerArgs::try_parse_from(line)?.command().to_vec();
        self.broker_opts.append(&mut self.command);
        self.broker_opts.truncate(self.broker_opts.len() - command.len());
        self.broker_opts.pop_if(|word| word == "--");
        self.command = command;
        Ok(())
    }

    /// Turns `--recovery`, `--sysconfig` and `--rundir` into the options that they stand for.
    fn expand_shorthands(&mut self) -> Result<()> {
        self.test_rundir = self.test_rundir.take().or(self.rundir.clone());
        if self.sysconfig || self.recovery == Some(None) {
            self.settings
                .config_path
                .get_or_insert_with(|| system::CONFIGURATION.into());
        }
        let Some(target) = &self.recovery else { return Ok(()) };
        ensure!(
            self.test_size.is_none_or(|size| size == 1),
            "--recovery starts only one broker"
        );
        let path = target.as_deref().unwrap_or(system::STATEDIR.as_ref());
        let is_directory = fs::metadata(path)
            .with_context(|| format!("--recovery: {}", path.display()))?
            .is_dir();
        let path = path.to_str().context("--recovery: the path is not UTF-8")?;
        let source = format!("{}={path}", if is_directory { "statedir" } else { "content.restore" });
        self.settings
            .setattr
            .splice(..0, [source, "broker.recovery-mode=1".into(), "broker.quorum=1".into()]);
        Ok(())
    }

    fn starts_only_leader(&self) -> bool {
        self.test_start_mode == Some(StartMode::Leader)
    }

    fn arguments_of(&self, rank: u32) -> Vec<OsString> {
        let mut arguments = self.settings.to_arguments();
        let host = self.test_hosts.as_ref().and_then(|hosts| hosts.get(rank as usize));
        arguments.extend(host.map(|host| format!("--setattr=hostname={host}").into()));
        arguments.extend(
            self.test_rundir
                .iter()
                .map(|path| format!("--setattr=rundir={}", path.display()).into()),
        );
        arguments.extend(
            self.starts_only_leader()
                .then(|| "--setattr=broker.boot-method=config".into()),
        );
        arguments.extend(self.broker_opts.iter().cloned());
        if rank == 0 && !self.command.is_empty() {
            arguments.extend(["--".into()].iter().chain(&self.command).cloned());
        }
        arguments
    }

    fn launcher(&self, leader: &BrokerArgs) -> TestLauncher {
        TestLauncher {
            exit_timeout: self.test_exit_timeout.map_or(Duration::from_secs(20), |time| time.0),
            exit_mode: self.test_exit_mode.unwrap_or(ExitMode::Any),
            clique: self.test_pmi_clique.clone().unwrap_or(Clique::Single),
            traces: verbosity(&self.verbose) > 1,
            // An orderly end would cancel the jobs that are to outlive a killed instance.
            death_signal: if leader.has_statedir() {
                libc::SIGKILL
            } else {
                libc::SIGTERM
            },
        }
    }
}
