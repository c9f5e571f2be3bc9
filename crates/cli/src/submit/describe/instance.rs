// SPDX-License-Identifier: MPL-2.0
//! The options of a job that is an instance of its own: one `flux broker` on each of its nodes.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use ferroflux_jobspec::{ByteString, JobRequest, NestedInstance};
use ferroflux_service::Config;
use serde_json::Value;

use super::size::{NodeOptions, SlotCounts, SlotGpus, count};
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
    /// GPUs in each slot, or a fraction of one such as 0.25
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
    dump: Option<Option<Template>>,
}

impl InstanceOptions {
    /// Whether the options say how large the instance is.
    pub fn has_size(&self) -> bool {
        self.nslots.is_some() || self.common.has_size()
    }

    /// A request for an instance whose initial program is `command`, or else an interactive shell. `instance` has the
    /// settings that the options do not give.
    pub fn request(&self, command: &[OsString], mut instance: NestedInstance, fill: &Fill) -> Result<JobRequest> {
        ensure!(
            self.has_size(),
            "say how large the instance is: -N for nodes, or -n for slots of one core"
        );
        let options = self.broker_opts.iter().flat_map(|options| split_options(options));
        instance.broker_options = options.map(ByteString::from_os_str).collect();
        if let Some(path) = &self.dump {
            let path: Option<String> = fill.parse("--dump", path)?;
            let option = format!(
                "-Scontent.dump={}",
                path.as_deref().unwrap_or("flux-{{jobid}}-dump.tgz")
            );
            instance.broker_options.push(ByteString::from_encoded(option));
        }
        instance.config = self.configuration()?;
        instance.flux = own_path_if_hidden()?.map(ByteString::from_os_str);
        let size = self.common.size(fill, |_| {
            Ok(SlotCounts {
                slots: count(fill, "-n", &self.nslots, 1)?,
                cores: count(fill, "-c", &self.cores_per_slot, 1)?,
                gpus: SlotGpus::read(fill, &self.gpus_per_slot, &self.gpus_per_node)?,
            })
        })?;
        Ok(JobRequest {
            size,
            instance: Some(instance),
            ..JobRequest::new(fill.arguments(command)?)
        })
    }

    fn configuration(&self) -> Result<Option<Value>> {
        if self.conf.is_empty() {
            return Ok(None);
        }
        let mut config = Config::default();
        for option in &self.conf {
            config.merge(Config::from_option(option).context("--conf")?);
        }
        Ok(Some(config.to_json()))
    }
}

/// Splits at each comma that is followed by a dash, so that a value such as `0,2` stays whole.
fn split_options(options: &str) -> impl Iterator<Item = String> {
    options.split(",-").enumerate().map(|(index, option)| {
        if index == 0 {
            option.into()
        } else {
            format!("-{option}")
        }
    })
}
