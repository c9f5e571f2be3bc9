// SPDX-License-Identifier: MPL-2.0
//! A new configuration while the instance runs.
//!
//! The broker first asks whether the change can be applied. One that would take anything from a running job is refused.
//! A new inventory is applied by a reload of this module, which the broker makes. All else is applied in place.

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Config};
use ferroflux_wire::proto::job_manager::GetAllocated;
use ferroflux_wire::proto::module::{ConfigCheck, ConfigVerdict};
use ferroflux_wire::{Errno, Error};

use super::inventory::InstanceInventory;
use super::settings::ResourceSettings;
use super::{Cx, ResourceService};

type Checker = Caller<ConfigCheck>;

pub fn check(service: &mut ResourceService, request: ConfigCheck, caller: &Checker, cx: &mut Cx) -> Result<(), Error> {
    let new = service.settings.renewed(&Config::from_json(request.config)?)?;
    let changed_key = service.settings.changed_inventory_key(&new);
    let Some(key) = changed_key.or(new.file_keys().filter(|_| request.reread)) else {
        return service.check_in_place(&new, caller, cx);
    };
    // The files may be large.
    let (hosts, caller) = (service.hosts.clone(), caller.clone());
    let read = move || InstanceInventory::configured(&new, &hosts).map(|inventory| (new, inventory));
    cx.offload(read, move |service, read, cx| {
        let checked = read.and_then(|(new, inventory)| {
            if changed_key.is_none() && inventory == service.as_read {
                service.check_in_place(&new, &caller, cx)
            } else {
                service.check_inventory(key, &new, inventory, &caller, cx)
            }
        });
        if let Err(error) = checked {
            cx.reject(&caller, error);
        }
    });
    Ok(())
}

fn refusal(key: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(Errno::EBUSY, format_args!("configuration: {key}: {cause}"))
}

impl ResourceService {
    fn check_in_place(&self, new: &ResourceSettings, caller: &Checker, cx: &mut Cx) -> Result<(), Error> {
        let excluded = new.excluded_from(&self.inventory)?;
        if self.has_outside_scheduler() && !self.excluded.is_subset(&excluded) {
            return Err(refusal(
                "resource.exclude",
                "the scheduler can't be given more nodes: remove its module first",
            ));
        }
        cx.reply(caller, ConfigVerdict { needs_reload: false });
        Ok(())
    }

    /// `inventory` is `None` if it is to be discovered.
    fn check_inventory(
        &self,
        key: &'static str,
        new: &ResourceSettings,
        inventory: Option<InstanceInventory>,
        caller: &Checker,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        match &inventory {
            Some(inventory) => new.excluded_from(inventory)?,
            None => new.excluded_from(&InstanceInventory::of_brokers(&self.hosts)?)?,
        };
        if self.has_outside_scheduler() {
            return Err(refusal(
                key,
                "the scheduler can't be given another inventory: remove its module first",
            ));
        }
        let caller = caller.clone();
        cx.call(GetAllocated, move |service, answer, cx| {
            let allocated = match answer {
                Ok(answer) => answer.allocated,
                Err(error) if error.errno == Errno::ENOSYS => ResourceSet::default(),
                Err(error) => return cx.reject(&caller, error),
            };
            let altered = altered_ranks(allocated.ranks(), &service.inventory, inventory.as_ref());
            if altered.is_empty() {
                return cx.reply(&caller, ConfigVerdict { needs_reload: true });
            }
            let hosts = service.inventory.resources.hosts_of(&altered);
            let cause = format_args!("this would alter {hosts}, where jobs run: drain there, and wait for their end");
            cx.reject(&caller, refusal(key, cause));
        });
        Ok(())
    }

    /// Applies a configuration that has passed [`check`], unless that has asked for a reload.
    pub(super) fn apply_config(&mut self, config: &Config, cx: &mut Cx) {
        let Ok(new) = self.settings.renewed(config) else { return };
        if self.settings.changed_inventory_key(&new).is_some() {
            return;
        }
        // It can only fail for an inventory from a file that has changed, and then a reload follows too.
        let Ok(excluded) = new.excluded_from(&self.inventory) else {
            return;
        };
        let old = std::mem::replace(&mut self.settings, new);
        self.journal.set_capacity(self.settings.table.journal_max);
        if !self.restored {
            return;
        }
        // Excluded nodes are not verified, so those that return are now.
        let mut unverified = self.excluded.difference(&excluded);
        if old.verification() != self.settings.verification() {
            unverified = self.monitor.brokers().clone();
        }
        let is_changed = excluded != self.excluded;
        self.excluded = excluded;
        self.examine_again(&unverified, cx);
        if is_changed {
            self.repeat_inventory();
            self.undrain_excluded(cx);
        }
        self.announce(cx);
    }
}

/// Those of the `busy` ranks that are not in the `new` inventory exactly as they are in the `old`, but for their
/// properties. The scheduler might not find there what their jobs hold, and would end those jobs.
fn altered_ranks(busy: &Idset, old: &InstanceInventory, new: Option<&InstanceInventory>) -> Idset {
    let Some(new) = new else { return busy.clone() };
    // A graph that the site has written may also have pools above the nodes.
    let is_written = old.resources.whole_graph().is_some() || new.resources.whole_graph().is_some();
    if is_written && old.graph != new.graph {
        return busy.clone();
    }
    let is_altered = |&rank: &Rank| {
        let [old, new] = [old, new].map(|inventory| {
            let shape = inventory
                .graph
                .node(rank)
                .and_then(|node| inventory.graph.shape_of(node));
            (inventory.resources.host(rank), shape)
        });
        old != new
    };
    busy.ranks().filter(is_altered).collect()
}
