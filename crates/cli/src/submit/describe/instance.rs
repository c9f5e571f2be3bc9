// SPDX-License-Identifier: MPL-2.0
//! The options of a job that is an instance of its own: one `flux broker` on each of its nodes.

use anyhow::{Context, Result, ensure};
use ferroflux_jobspec::{ByteString, File, Jobspec};
use ferroflux_service::Config;

use super::files::{CONFIGURATION, SCRIPT};
use super::setting::set;
use super::size::{NodeOptions, SlotCounts, count};
use super::{Fill, Template};
use crate::front::env::own_path_if_hidden;

/// The size and the settings of a new instance.
#[derive(clap::Args)]
#[command(next_help_heading = "Size")]
pub struct InstanceOptions {
    /// Allocate this many slots [default: one on each node]
    #[arg(short, long, value_name = "N")]
    nslots: Option<Template>,
    /// Cores in each slot [default: 1]
    #[arg(short, long, value_name = "N", conflicts_with = "tree")]
    cores_per_slot: Option<Template>,
    /// GPUs in each slot
    #[arg(short, long, value_name = "N", conflicts_with = "tree")]
    gpus_per_slot: Option<Template>,
    #[command(flatten)]
    common: NodeOptions,
    /// Instead of sizing slots: whole nodes, each with this many GPUs
    #[arg(long, value_name = "N", requires = "nodes", conflicts_with_all = ["nslots", "cores_per_slot", "gpus_per_slot", "mem", "tree"])]
    gpus_per_node: Option<Template>,
    /// Configure the instance: KEY=VALUE, a .toml or .json file, a named configuration, or lines of TOML
    #[arg(long, value_name = "CONFIG", help_heading = "Instance")]
    conf: Vec<String>,
    /// Pass options to its brokers, with commas between them
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, help_heading = "Instance")]
    broker_opts: Vec<String>,
    /// Archive its KVS when it ends [default: flux-{{jobid}}-dump.tgz]
    #[arg(long, value_name = "FILE", require_equals = true, help_heading = "Instance")]
    dump: Option<Option<String>>,
}

/// What a new instance runs.
pub enum InitialProgram<'a> {
    /// A script that travels with the job, and its arguments.
    Script(&'a [u8], Vec<ByteString>),
    /// A command, or an interactive shell if it is empty.
    Command(Vec<ByteString>),
    /// Nothing: the instance runs until it is shut down.
    None,
}

impl InstanceOptions {
    /// Whether the options say how large the instance is.
    pub fn has_size(&self) -> bool {
        self.nslots.is_some() || self.common.has_size()
    }

    /// A jobspec with resources, and brokers for tasks.
    pub fn jobspec(&self, program: InitialProgram) -> Result<Jobspec> {
        ensure!(self.has_size(), "say how large the instance is: -N for nodes, or -n for slots of one core");
        let mut files = Vec::new();
        let mut command = vec!["broker".to_owned()];
        command.extend(self.broker_opts.iter().flat_map(|options| split_options(options)));
        if let Some(path) = &self.dump {
            command.push(format!("-Scontent.dump={}", path.as_deref().unwrap_or("flux-{{jobid}}-dump.tgz")));
        }
        if !self.conf.is_empty() {
            command.push(format!("-c{{{{tmpdir}}}}/{CONFIGURATION}"));
            files.push((CONFIGURATION.to_owned(), File::json(self.configuration()?.to_json(), 0o600)));
        }
        let flux = own_path_if_hidden()?.unwrap_or_else(|| "flux".into());
        let mut command: Vec<_> = command.into_iter().map(ByteString::from_os_str).collect();
        command.insert(0, ByteString::from_os_str(flux));
        match program {
            InitialProgram::Script(script, arguments) => {
                command.push(ByteString::from_encoded(format!("{{{{tmpdir}}}}/{SCRIPT}")));
                command.extend(arguments);
                files.push((SCRIPT.to_owned(), File::regular(script, 0o700)));
            }
            InitialProgram::Command(words) => {
                let is_like_option = words.first().is_some_and(|word| word.as_str().starts_with('-'));
                command.extend(is_like_option.then(|| ByteString::from("--")).into_iter().chain(words));
            }
            InitialProgram::None => command.push("-Sbroker.rc2_none=1".into()),
        }
        let fill = &Fill::default();
        let mut jobspec = self.common.jobspec(command, fill, |_| {
            Ok(SlotCounts {
                slots: count(fill, "-n", &self.nslots, 1)?,
                cores: count(fill, "-c", &self.cores_per_slot, 1)?,
                gpus: count(fill, "-g", &self.gpus_per_slot, 0)?.or(count(
                    fill,
                    "--gpus-per-node",
                    &self.gpus_per_node,
                    0,
                )?),
            })
        })?;
        jobspec.tasks.truncate(1);
        let system = &mut jobspec.attributes.system;
        system.files.extend(files);
        for (option, value) in [("per-resource.type", "node"), ("mpi", "none"), ("exit-timeout", "none")] {
            set(&mut system.shell.options, option, value);
        }
        Ok(jobspec)
    }

    fn configuration(&self) -> Result<Config> {
        self.conf.iter().try_fold(Config::default(), |mut config, option| {
            config.merge(Config::from_option(option).context("--conf")?);
            Ok(config)
        })
    }
}

/// Splits at each comma that is followed by a dash, so that a value such as `0,2` stays whole.
fn split_options(options: &str) -> impl Iterator<Item = String> {
    options.split(",-").enumerate().map(|(index, option)| if index == 0 { option.into() } else { format!("-{option}") })
}
