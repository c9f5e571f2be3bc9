// SPDX-License-Identifier: MPL-2.0
//! The usual request: some equal slots with a task on each, perhaps spread over a number of nodes.

use ferroflux_resource::GpuFraction;
use serde::Deserialize;

use crate::{ByteString, Jobspec, Resource, Task, TaskCount};

const LABEL: &str = "task";

/// The size of a job that runs one command. The default is one task on one core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slots {
    /// The number of slots, and so of tasks.
    pub count: u64,
    /// The cores of each slot.
    pub cores: u64,
    /// The GPUs of each slot.
    pub gpus: u64,
    /// With `gpus`: the fraction of each that the slot has, if it shares them.
    pub gpu_fraction: Option<GpuFraction>,
    /// The memory of each slot in bytes, or 0 to ask for none.
    pub memory: u64,
    /// The number of nodes to spread the slots over, or 0 to let the scheduler choose.
    pub nodes: u64,
    /// With `nodes`: whether the job has them to itself.
    pub exclusive: bool,
    /// With `nodes`: the memory of each in bytes, or 0 to ask for none.
    pub memory_per_node: u64,
}

impl Default for Slots {
    fn default() -> Slots {
        Slots {
            count: 1,
            cores: 1,
            gpus: 0,
            gpu_fraction: None,
            memory: 0,
            nodes: 0,
            exclusive: false,
            memory_per_node: 0,
        }
    }
}

/// A request for memory, rounded up to a whole number of MB.
fn memory(bytes: u64) -> Option<Resource> {
    let megabytes = bytes.div_ceil(1 << 20);
    let (count, unit) = if megabytes.is_multiple_of(1024) {
        (megabytes / 1024, "GB")
    } else {
        (megabytes, "MB")
    };
    (count > 0).then(|| Resource {
        unit: Some(unit.to_owned()),
        ..Resource::new(Resource::MEMORY, count, Vec::new())
    })
}

impl Jobspec {
    /// A jobspec that runs `command` once in each slot. Slots that do not divide evenly among nodes are rounded up.
    pub fn from_command(command: impl IntoIterator<Item = impl Into<ByteString>>, slots: Slots) -> Jobspec {
        let mut contents = vec![Resource::new(Resource::CORE, slots.cores, Vec::new())];
        contents.extend((slots.gpus > 0).then(|| Resource {
            unit: slots.gpu_fraction.map(GpuFraction::unit),
            ..Resource::new(Resource::GPU, slots.gpus, Vec::new())
        }));
        contents.extend(memory(slots.memory));
        let mut top = Resource::slot(LABEL, slots.count.div_ceil(slots.nodes.max(1)), contents);
        if slots.nodes > 0 {
            let contents = [top].into_iter().chain(memory(slots.memory_per_node)).collect();
            top = Resource::new(Resource::NODE, slots.nodes, contents);
            top.exclusive = slots.exclusive.then_some(true);
        }
        let is_even = slots.count.is_multiple_of(slots.nodes.max(1));
        let count = if is_even {
            TaskCount::PerSlot(1)
        } else {
            TaskCount::Total(slots.count)
        };
        Jobspec::new(
            vec![top],
            vec![Task::new(command.into_iter().map(Into::into).collect(), LABEL, count)],
        )
    }

    /// A jobspec that runs `command` once in every slot of `resources`.
    pub fn from_resources(command: &[ByteString], resources: Vec<Resource>) -> Jobspec {
        let labels = Resource::walk(&resources)
            .filter(|vertex| vertex.is_slot())
            .flat_map(|slot| &slot.label);
        let tasks = labels
            .map(|label| Task::new(command.to_vec(), label, TaskCount::PerSlot(1)))
            .collect();
        Jobspec::new(resources, tasks)
    }
}
