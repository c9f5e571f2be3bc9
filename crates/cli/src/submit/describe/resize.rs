// SPDX-License-Identifier: MPL-2.0
//! The options of size as `flux job rerun` takes them: each changes one part of a job's size, and the rest stays.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use ferroflux_jobspec::{JobRequest, JobSize, Jobspec, SizeChange};

use super::{Fill, TaskOptions};

/// [`TaskOptions`] that tell an option that was given from its default.
pub struct ResizeOptions {
    options: TaskOptions,
    /// The field names of the options that were given.
    given: BTreeSet<String>,
}

impl clap::Args for ResizeOptions {
    fn augment_args(command: Command) -> Command {
        TaskOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ResizeOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let ids = matches.ids().map(|id| id.as_str());
        let given = ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        Ok(ResizeOptions {
            options: TaskOptions::from_arg_matches(matches)?,
            given: given.map(str::to_owned).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl ResizeOptions {
    /// Changes a job's size. Returns a request with the options that lay out its tasks.
    pub fn resize(&self, jobspec: &mut Jobspec, fill: &Fill) -> Result<JobRequest> {
        let mut request = self.options.request(&[], fill)?;
        let has = |names: &[&str]| names.iter().any(|&name| self.given.contains(name));
        match std::mem::take(&mut request.size) {
            JobSize::Slots(new) => {
                let change = SizeChange {
                    count: has(&["ntasks", "cores"]).then_some(new.count),
                    cores: has(&["cores_per_task", "cores"]).then_some(new.cores),
                    gpus: has(&["gpus_per_task", "gpus_per_node"]).then_some(new.gpus),
                    gpu_fraction: new.gpu_fraction,
                    memory: has(&["mem"]).then_some(new.memory),
                    nodes: has(&["nodes"]).then_some(new.nodes),
                    exclusive: has(&["exclusive"]).then_some(true),
                    memory_per_node: has(&["mem_per_node"]).then_some(new.memory_per_node),
                };
                change.apply(jobspec)?;
            }
            whole => whole.apply(jobspec)?,
        }
        Ok(request)
    }
}
