// SPDX-License-Identifier: MPL-2.0
//! The options that give a job its resources and its tasks.

use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_format::size;
use ferroflux_jobspec::shell_options::{PerResource, ResourceKind};
use ferroflux_jobspec::{JobRequest, JobSize, Jobspec, Resource, Slots, shape};
use ferroflux_resource::GpuFraction;
use serde::Deserialize;

use super::{Fill, Template, path_of, read_file};

/// The options of size that jobs of tasks and instances have in common.
#[derive(clap::Args)]
#[command(next_help_heading = "Size")]
pub struct NodeOptions {
    /// Spread the job over this many nodes; with no other count, it has them to itself
    #[arg(short = 'N', long, value_name = "N")]
    nodes: Option<Template>,
    /// Have the nodes to itself
    #[arg(short = 'x', long, requires = "nodes")]
    exclusive: bool,
    /// Memory for each task or slot, such as 4G
    #[arg(long, value_name = "SIZE")]
    mem: Option<Template>,
    /// Memory on each node
    #[arg(long, value_name = "SIZE", requires = "nodes", conflicts_with = "mem")]
    mem_per_node: Option<Template>,
    /// Any other resources (RFC 46), such as 'slot=4/socket/[core=2;memory=4{unit:GB}]'
    #[arg(long, value_name = "SHAPE", group = "tree", conflicts_with_all = PER_NODE)]
    resources_shape: Option<Template>,
    /// The same from a file that holds a jobspec, or its list of resources
    #[arg(long, value_name = "FILE", group = "tree", conflicts_with_all = PER_NODE)]
    resources_json: Option<Template>,
}

const PER_NODE: [&str; 4] = ["nodes", "exclusive", "mem", "mem_per_node"];

/// The number and size of slots, as far as the options give them.
pub struct SlotCounts {
    pub slots: Option<u64>,
    pub cores: Option<u64>,
    pub gpus: SlotGpus,
}

/// The GPUs of each slot.
#[derive(Default)]
pub struct SlotGpus {
    count: u64,
    fraction: Option<GpuFraction>,
}

impl SlotGpus {
    /// Reads `-g` or `--gpus-per-node`, of which at most one is given.
    pub fn read(fill: &Fill, per_slot: &Option<Template>, per_node: &Option<Template>) -> Result<SlotGpus> {
        if let Some(count) = count(fill, "--gpus-per-node", per_node, 0)? {
            return Ok(SlotGpus { count, fraction: None });
        }
        Ok(fill.optional("-g", per_slot, SlotGpus::parse)?.unwrap_or_default())
    }

    fn parse(text: &str) -> Result<SlotGpus> {
        // A sweep over 0.5, 1.0 and 2.0 writes its whole numbers with a point too.
        let whole = match text.split_once('.') {
            Some((whole, decimals)) if decimals.bytes().all(|digit| digit == b'0') => whole,
            _ => text,
        };
        if let Ok(count) = whole.parse::<u32>() {
            return Ok(SlotGpus {
                count: count.into(),
                fraction: None,
            });
        }
        let Ok(fraction) = text.parse() else {
            bail!("expected a whole number of GPUs, or a fraction of one from 0.0001 to 1, not {text:?}");
        };
        Ok(SlotGpus {
            count: 1,
            fraction: Some(fraction),
        })
    }
}

/// Reads a number of at least `least`.
pub fn count(fill: &Fill, option: &str, value: &Option<Template>, least: u32) -> Result<Option<u64>> {
    fill.optional(option, value, |text| match text.parse::<u32>() {
        Ok(number) if number >= least => Ok(number.into()),
        _ => bail!("expected a number from {least} to {}, not {text:?}", u32::MAX),
    })
}

fn memory(text: &str) -> Result<u64> {
    ensure!(
        !text.ends_with(|last: char| last.is_ascii_digit()),
        "give a unit, as in {text}M or {text}G"
    );
    Some(size::parse(text)?)
        .filter(|&bytes| bytes > 0)
        .context("expected more than 0")
}

fn read_resources(path: &str) -> Result<Vec<Resource>> {
    let document = Jobspec::parse_document(&read_file(&path_of(path))?)?;
    Ok(Vec::deserialize(document.get("resources").unwrap_or(&document))?)
}

impl NodeOptions {
    /// Whether these options alone give the job a size.
    pub fn has_size(&self) -> bool {
        self.nodes.is_some() || self.resources_shape.is_some() || self.resources_json.is_some()
    }

    /// The job's size. `counts` is given the number of nodes.
    pub fn size(&self, fill: &Fill, counts: impl FnOnce(Option<u64>) -> Result<SlotCounts>) -> Result<JobSize> {
        let nodes = count(fill, "-N", &self.nodes, 1)?;
        let SlotCounts { slots, cores, gpus } = counts(nodes)?;
        let shaped = fill.optional("--resources-shape", &self.resources_shape, |text| {
            Ok(shape::parse(text)?)
        })?;
        if let Some(resources) = shaped.or(fill.optional("--resources-json", &self.resources_json, read_resources)?) {
            return Ok(JobSize::Resources {
                resources,
                tasks: slots,
            });
        }
        Ok(JobSize::Slots(Slots {
            count: slots.or(nodes).unwrap_or(1),
            cores: cores.unwrap_or(1),
            gpus: gpus.count,
            gpu_fraction: gpus.fraction,
            memory: fill.optional("--mem", &self.mem, memory)?.unwrap_or(0),
            nodes: nodes.unwrap_or(0),
            exclusive: self.exclusive || (nodes.is_some() && slots.is_none()),
            memory_per_node: fill
                .optional("--mem-per-node", &self.mem_per_node, memory)?
                .unwrap_or(0),
        }))
    }
}

const PER_TASK: [&str; 5] = ["ntasks", "cores_per_task", "gpus_per_task", "mem", "tree"];

/// The size of a job that runs a command, by task or by resource.
#[derive(clap::Args)]
#[command(next_help_heading = "Size")]
pub struct TaskOptions {
    /// Run this many tasks [default: 1, or one on each node]
    #[arg(short, long, value_name = "N")]
    ntasks: Option<Template>,
    /// Cores for each task [default: 1]
    #[arg(short, long, value_name = "N", conflicts_with = "tree")]
    cores_per_task: Option<Template>,
    /// GPUs for each task, or a fraction of one such as 0.25
    #[arg(short, long, value_name = "N", conflicts_with = "tree")]
    gpus_per_task: Option<Template>,
    #[command(flatten)]
    common: NodeOptions,
    /// Instead of sizing tasks: cores in all
    #[arg(long, value_name = "N", conflicts_with_all = PER_TASK)]
    cores: Option<Template>,
    /// Instead of sizing tasks: GPUs on each node
    #[arg(long, value_name = "N", conflicts_with_all = PER_TASK, requires = "nodes")]
    gpus_per_node: Option<Template>,
    /// Instead of sizing tasks: run this many on each node
    #[arg(long, value_name = "N", conflicts_with_all = PER_TASK)]
    tasks_per_node: Option<Template>,
    /// Instead of sizing tasks: run this many on each core that the job gets
    #[arg(long, value_name = "N", conflicts_with_all = PER_TASK, conflicts_with = "tasks_per_node")]
    tasks_per_core: Option<Template>,
    /// Lay tasks out over nodes: block, cyclic[:STRIDE], manual:TASKMAP or hostfile:FILE
    #[arg(long, value_name = "SCHEME")]
    taskmap: Option<Template>,
}

impl TaskOptions {
    /// Whether the options say anything of the job's size.
    pub fn has_size(&self) -> bool {
        let counts = [&self.ntasks, &self.cores_per_task, &self.gpus_per_task, &self.cores];
        self.common.has_size() || counts.iter().any(|count| count.is_some())
    }

    /// A request to run `command` at this size.
    pub fn request(&self, command: &[Template], fill: &Fill) -> Result<JobRequest> {
        let mut request = JobRequest::new(fill.command(command)?);
        request.size = self.common.size(fill, |nodes| self.counts(nodes, fill))?;
        for (option, value, kind) in [
            ("--tasks-per-node", &self.tasks_per_node, ResourceKind::Node),
            ("--tasks-per-core", &self.tasks_per_core, ResourceKind::Core),
        ] {
            if let Some(each) = count(fill, option, value, 1)? {
                ensure!(
                    self.common.has_size() || self.cores.is_some(),
                    "{option} needs -N or --cores"
                );
                request.shell.per_resource = Some(PerResource {
                    kind,
                    count: NonZeroU32::new(each.try_into()?),
                });
            }
        }
        request.shell.taskmap = fill.parse("--taskmap", &self.taskmap)?;
        Ok(request)
    }

    fn counts(&self, nodes: Option<u64>, fill: &Fill) -> Result<SlotCounts> {
        let gpus = SlotGpus::read(fill, &self.gpus_per_task, &self.gpus_per_node)?;
        let (slots, cores) = match (count(fill, "--cores", &self.cores, 1)?, nodes) {
            (None, _) => (
                count(fill, "-n", &self.ntasks, 1)?,
                count(fill, "-c", &self.cores_per_task, 1)?,
            ),
            (Some(total), None) => (Some(total), None),
            (Some(total), Some(nodes)) => {
                ensure!(
                    total.is_multiple_of(nodes),
                    "--cores={total} does not divide evenly among {nodes} nodes"
                );
                (Some(nodes), Some(total / nodes))
            }
        };
        Ok(SlotCounts { slots, cores, gpus })
    }
}
