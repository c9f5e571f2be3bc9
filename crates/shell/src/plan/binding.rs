// SPDX-License-Identifier: MPL-2.0
//! The processors that a task is bound to, and the GPUs that it sees.

use ferroflux_format::Idset;
use ferroflux_jobspec::shell_options::{Affinity, Binding};
use ferroflux_resource::topology::Vendor;
use ferroflux_resource::{Children, Topology};
use ferroflux_sys::spawn::SpawnEnvironment;

use super::StepPlan;
use super::layout::TaskPlacement;
use super::share::slice;

impl StepPlan<'_> {
    /// The cores or the GPUs, as `ids` selects, of the node's task number `local_id`.
    pub(super) fn assigned(
        &self,
        affinity: &Affinity,
        ids: fn(&Children) -> &Idset,
        placement: &TaskPlacement,
        local_id: u32,
    ) -> Result<Option<Idset>, String> {
        Ok(match &affinity.binding {
            Binding::Off => None,
            // The tasks of RFC 25 share all of the job's resources on their node, as under flux-core.
            Binding::On if self.jobspec.version == 1 && self.jobspec.tasks.len() == 1 => {
                Some(ids(&self.children).clone())
            }
            Binding::On => Some(ids(&placement.children).clone()),
            Binding::PerTask => Some(slice(ids(&placement.children), placement.sharers, placement.position)),
            Binding::Map(entries) => {
                let too_short = || format!("the map has {} entries, and this node has more tasks", entries.len());
                Some(entries.get(local_id as usize).ok_or_else(too_short)?.clone())
            }
        })
    }
}

/// Lets a task see `gpus` and no others, where it can't open `hidden`. One that the topology lacks is taken for
/// NVIDIA's.
pub fn show_gpus(gpus: &Idset, hidden: &Idset, topology: &Topology, environment: &mut SpawnEnvironment) {
    let is_amd = |id: u32| topology.gpu(id).is_some_and(|gpu| gpu.vendor == Vendor::Amd);
    // R numbers all of a node's GPUs together, and each vendor's library numbers only its own.
    let list = |amd: bool| {
        let others = topology
            .gpus
            .iter()
            .map(|gpu| gpu.id)
            .filter(|&id| is_amd(id) != amd)
            .collect();
        let uncounted = hidden.union(&others);
        let others_below = |id: u32| uncounted.intersection(&Idset::below(id)).len();
        let numbers = gpus
            .iter()
            .filter(|&id| is_amd(id) == amd)
            .map(|id| id as usize - others_below(id));
        let list = numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(",");
        if list.is_empty() { "-1".to_owned() } else { list }
    };
    let has_amd = topology.gpus.iter().any(|gpu| gpu.vendor == Vendor::Amd);
    if has_amd {
        environment.set(Vendor::Amd.visibility_variable(), list(true));
    }
    // AMD's HIP obeys CUDA's variable too, as a second filter.
    if has_amd && !gpus.is_empty() && gpus.iter().all(is_amd) {
        environment.remove(Vendor::Nvidia.visibility_variable());
    } else {
        environment.set(Vendor::Nvidia.visibility_variable(), list(false));
        environment.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_resource::topology::Gpu;

    use super::*;

    #[test]
    fn each_vendor_is_told_of_its_own_gpus() {
        let shown = |vendors: &[Vendor], gpus: &str| {
            let all = (0..)
                .zip(vendors)
                .map(|(id, &vendor)| Gpu {
                    id,
                    vendor,
                    domain: None,
                })
                .collect();
            let mut environment = SpawnEnvironment::default();
            let (gpus, hidden) = gpus.split_once(" without ").unwrap_or((gpus, ""));
            show_gpus(
                &gpus.parse().unwrap(),
                &hidden.parse().unwrap(),
                &Topology {
                    gpus: all,
                    ..Topology::default()
                },
                &mut environment,
            );
            let value = |name| environment.get(name).map_or("unset".into(), String::from_utf8_lossy);
            format!("{} {}", value("CUDA_VISIBLE_DEVICES"), value("ROCR_VISIBLE_DEVICES"))
        };
        assert_eq!(shown(&[], ""), "-1 unset");
        assert_eq!(shown(&[], "1-2"), "1,2 unset");
        assert_eq!(shown(&[], "1,3 without 0,2"), "0,1 unset");
        assert_eq!(shown(&[Vendor::Amd; 2], "1"), "unset 1");
        assert_eq!(shown(&[Vendor::Amd; 2], ""), "-1 -1");
        assert_eq!(shown(&[Vendor::Nvidia, Vendor::Amd, Vendor::Nvidia], "1-2"), "1 0");
    }
}
