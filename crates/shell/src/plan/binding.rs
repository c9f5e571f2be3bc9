// SPDX-License-Identifier: MPL-2.0
//! The processors that a task is bound to, and the GPUs that it sees.

use ferroflux_format::Idset;
use ferroflux_jobspec::shell_options::{Affinity, Binding};
use ferroflux_resource::Children;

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
