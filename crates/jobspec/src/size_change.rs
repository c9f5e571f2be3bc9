// SPDX-License-Identifier: MPL-2.0
//! Changing a part of the size of a job that has a jobspec already, as a rerun may.

use ferroflux_format::size;
use ferroflux_resource::GpuFraction;
use serde::Deserialize;

use crate::{JobSize, Jobspec, RequestError, Resource, Slots, TaskCount};

/// New values for some of the fields of [`Slots`]. The others stay as the job has them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SizeChange {
    /// The number of slots.
    pub count: Option<u64>,
    /// The cores of each slot.
    pub cores: Option<u64>,
    /// The GPUs of each slot.
    pub gpus: Option<u64>,
    /// With `gpus`: the fraction of each that the slot has.
    pub gpu_fraction: Option<GpuFraction>,
    /// The memory of each slot in bytes.
    pub memory: Option<u64>,
    /// The number of nodes.
    pub nodes: Option<u64>,
    /// Whether the job has its nodes to itself.
    pub exclusive: Option<bool>,
    /// The memory of each node in bytes.
    pub memory_per_node: Option<u64>,
}

impl SizeChange {
    /// Makes the change. It fails for a job whose resources are not equal slots.
    pub fn apply(&self, jobspec: &mut Jobspec) -> Result<(), RequestError> {
        if *self == SizeChange::default() {
            return Ok(());
        }
        let Some(old) = slots_of(jobspec) else {
            let cause =
                "the job's resources are not equal slots of cores, so give them whole, as with --resources-shape";
            return Err(RequestError::Size(cause.to_owned()));
        };
        let nodes = self.nodes.unwrap_or(old.nodes);
        // A job that had one slot on each node keeps that.
        let count = if old.count == old.nodes {
            nodes
        } else {
            old.count.max(nodes)
        };
        let size = JobSize::Slots(Slots {
            count: self.count.unwrap_or(count),
            cores: self.cores.unwrap_or(old.cores),
            gpus: self.gpus.unwrap_or(old.gpus),
            gpu_fraction: self.gpus.map_or(old.gpu_fraction, |_| self.gpu_fraction),
            // Memory for each slot and memory for each node exclude each other.
            memory: self.memory.or(self.memory_per_node.and(Some(0))).unwrap_or(old.memory),
            memory_per_node: (self.memory_per_node.or(self.memory.and(Some(0)))).unwrap_or(old.memory_per_node),
            nodes,
            exclusive: self.exclusive.unwrap_or(old.exclusive),
        });
        size.apply(jobspec)
    }
}

/// The size from which [`Jobspec::from_command`] would make these resources, if there is one.
fn slots_of(jobspec: &Jobspec) -> Option<Slots> {
    let ([top], [task]) = (&jobspec.resources[..], &jobspec.tasks[..]) else {
        return None;
    };
    let mut slots = Slots::default();
    let mut slot = top;
    if top.kind == Resource::NODE {
        slots.nodes = top.count.exact()?;
        slots.exclusive = top.exclusive == Some(true);
        slot = top.with.first()?;
        slots.memory_per_node = match &top.with[1..] {
            [] => 0,
            [memory] if memory.kind == Resource::MEMORY => bytes_of(memory)?,
            _ => return None,
        };
    }
    for vertex in &slot.with {
        match vertex.kind.as_str() {
            _ if !slot.is_slot() || !vertex.with.is_empty() || vertex.id.is_some() => return None,
            Resource::CORE => slots.cores = vertex.count.exact()?,
            Resource::GPU => (slots.gpus, slots.gpu_fraction) = (vertex.count.exact()?, vertex.gpu_fraction()),
            Resource::MEMORY => slots.memory = bytes_of(vertex)?,
            _ => return None,
        }
    }
    slots.count = match task.count {
        TaskCount::PerSlot(1) => slot.count.exact()?.checked_mul(slots.nodes.max(1))?,
        TaskCount::Total(total) => total,
        _ => return None,
    };
    Some(slots)
}

fn bytes_of(memory: &Resource) -> Option<u64> {
    memory.count.exact()?.checked_mul(size::unit(memory.unit.as_deref()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jobspec(slots: &str) -> Jobspec {
        Jobspec::from_command(["sim"], serde_json::from_str(slots).unwrap())
    }

    #[test]
    fn only_the_given_parts_change() {
        for (old, change, new) in [
            (
                r#"{"count": 3, "nodes": 2, "gpus": 1, "gpu_fraction": 0.5, "memory": 1048576}"#,
                r#"{"cores": 4}"#,
                r#"{"count": 3, "nodes": 2, "gpus": 1, "gpu_fraction": 0.5, "memory": 1048576, "cores": 4}"#,
            ),
            (
                r#"{"count": 4, "nodes": 4, "exclusive": true, "memory_per_node": 1073741824}"#,
                r#"{"nodes": 2}"#,
                r#"{"count": 2, "nodes": 2, "exclusive": true, "memory_per_node": 1073741824}"#,
            ),
            (
                r#"{"gpus": 1, "gpu_fraction": 0.5}"#,
                r#"{"gpus": 2}"#,
                r#"{"gpus": 2}"#,
            ),
        ] {
            let (mut changed, change) = (jobspec(old), serde_json::from_str::<SizeChange>(change).unwrap());
            change.apply(&mut changed).unwrap();
            assert_eq!(changed, jobspec(new));
        }
    }
}
