// SPDX-License-Identifier: MPL-2.0
//! The state that administrators set: which nodes are drained, and which properties have been added or removed.
//!
//! The admin state is rebuilt from a checkpoint and the events after it. Both name hosts as well as ranks, and the
//! hosts decide where the ranks have changed since.

use std::collections::BTreeMap;

use ferroflux_format::eventlog::Entry;
use ferroflux_format::json::JsonError;
use ferroflux_format::{Hostlist, Idset, Timestamp};
use ferroflux_resource::{Properties, ResourceSet};
use ferroflux_wire::proto::resource::{DrainEvent, DrainInfo, PropertyEvent};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PropertyChange {
    Add,
    Remove,
}

impl PropertyChange {
    /// The name of its event.
    pub const fn event(self) -> &'static str {
        match self {
            Self::Add => "property-add",
            Self::Remove => "property-remove",
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct AdminState {
    /// Disjoint, and none is empty.
    drains: BTreeMap<DrainInfo, Idset>,
    /// For each name, these two are disjoint.
    added: Properties,
    removed: Properties,
}

/// The admin state at one time, as flux-core keeps it in the KVS. The lists of properties are ours.
#[derive(Default, Serialize, Deserialize)]
pub struct AdminCheckpoint {
    /// Events before this time are accounted for.
    pub timestamp: Timestamp,
    drain_state: BTreeMap<Idset, CheckpointedDrain>,
    #[serde(default)]
    added_properties: Vec<PropertyEvent>,
    #[serde(default)]
    removed_properties: Vec<PropertyEvent>,
}

#[derive(Serialize, Deserialize)]
struct CheckpointedDrain {
    timestamp: Timestamp,
    reason: String,
    nodelist: Hostlist,
}

impl AdminState {
    /// The admin state that a checkpoint stands for, among the ranks of `resources`.
    pub fn from_checkpoint(checkpoint: AdminCheckpoint, resources: &ResourceSet) -> Self {
        let mut admin_state = Self::default();
        for (idset, drain) in checkpoint.drain_state {
            let event = DrainEvent {
                idset,
                nodelist: drain.nodelist,
                reason: Some(drain.reason),
                overwrite: 0,
            };
            let ranks = ranks_now(&event.idset, &event.nodelist, resources);
            admin_state.drain(&ranks, &event, drain.timestamp);
        }
        for event in &checkpoint.added_properties {
            admin_state.replay_property(PropertyChange::Add, event, resources);
        }
        for event in &checkpoint.removed_properties {
            admin_state.replay_property(PropertyChange::Remove, event, resources);
        }
        admin_state
    }

    pub fn checkpoint(&self, timestamp: Timestamp, resources: &ResourceSet) -> AdminCheckpoint {
        let drain = |(DrainInfo { timestamp, reason }, ranks): (&DrainInfo, &Idset)| {
            let nodelist = resources.hosts_of(ranks);
            (
                ranks.clone(),
                CheckpointedDrain {
                    timestamp: *timestamp,
                    reason: reason.clone(),
                    nodelist,
                },
            )
        };
        let property = |(name, ranks): (&String, &Idset)| PropertyEvent {
            property: name.clone(),
            idset: ranks.clone(),
            nodelist: resources.hosts_of(ranks),
        };
        AdminCheckpoint {
            timestamp,
            drain_state: self.drains.iter().map(drain).collect(),
            added_properties: self.added.iter().map(property).collect(),
            removed_properties: self.removed.iter().map(property).collect(),
        }
    }

    /// Whether an event is one that [`AdminState::replay`] applies.
    pub fn is_changed_by(entry: &Entry) -> bool {
        [
            "drain",
            "undrain",
            PropertyChange::Add.event(),
            PropertyChange::Remove.event(),
        ]
        .contains(&&*entry.name)
    }

    /// Applies an event of an earlier run. Those that say nothing of the admin state are passed over.
    pub fn replay(&mut self, entry: &Entry, resources: &ResourceSet) -> Result<(), JsonError> {
        if let Some(change) = [PropertyChange::Add, PropertyChange::Remove]
            .into_iter()
            .find(|change| change.event() == entry.name)
        {
            self.replay_property(change, &entry.context_as()?, resources);
        } else if entry.name == "drain" || entry.name == "undrain" {
            let event: DrainEvent = entry.context_as()?;
            let ranks = ranks_now(&event.idset, &event.nodelist, resources);
            if entry.name == "drain" {
                self.drain(&ranks, &event, entry.timestamp)
            } else {
                self.undrain(&ranks)
            }
        }
        Ok(())
    }

    fn replay_property(&mut self, change: PropertyChange, event: &PropertyEvent, resources: &ResourceSet) {
        self.change_property(
            change,
            &event.property,
            &ranks_now(&event.idset, &event.nodelist, resources),
        );
    }

    pub fn drained(&self) -> Idset {
        self.drains.values().flat_map(Idset::ranges).collect()
    }

    pub fn drains(&self) -> BTreeMap<Idset, DrainInfo> {
        self.drains
            .iter()
            .map(|(drained, ranks)| (ranks.clone(), drained.clone()))
            .collect()
    }

    /// Drains `ranks`, with the reason of `event` and its rule for those that are drained already.
    pub fn drain(&mut self, ranks: &Idset, event: &DrainEvent, time: Timestamp) {
        let new = DrainInfo {
            timestamp: time,
            reason: event.reason.clone().unwrap_or_default(),
        };
        let mut changed = vec![(new.clone(), ranks.difference(&self.drained()))];
        for (old, holders) in self.drains.iter().filter(|(_, holders)| !holders.is_disjoint(ranks)) {
            let replaced = match event.overwrite {
                0 if !old.reason.is_empty() => old.clone(),
                0 | 1 => DrainInfo {
                    timestamp: old.timestamp,
                    ..new.clone()
                },
                _ => new.clone(),
            };
            changed.push((replaced, holders.intersection(ranks)));
        }
        self.undrain(ranks);
        for (drained, ranks) in changed.into_iter().filter(|(_, ranks)| !ranks.is_empty()) {
            self.drains.entry(drained).or_default().insert_all(&ranks);
        }
    }

    pub fn undrain(&mut self, ranks: &Idset) {
        take_from(&mut self.drains, ranks, |_| true);
    }

    pub fn change_property(&mut self, change: PropertyChange, name: &str, ranks: &Idset) {
        let (gaining, losing) = match change {
            PropertyChange::Add => (&mut self.added, &mut self.removed),
            PropertyChange::Remove => (&mut self.removed, &mut self.added),
        };
        take_from(losing, ranks, |other| other == name);
        if !ranks.is_empty() {
            gaining.entry(name.to_owned()).or_default().insert_all(ranks);
        }
    }

    pub fn apply_properties(&self, resources: &mut ResourceSet) {
        for (name, ranks) in &self.added {
            resources.adopt_property(name, ranks);
        }
        for (name, ranks) in &self.removed {
            resources.remove_property(name, ranks);
        }
    }
}

/// Takes `ranks` from the sets that are `chosen`, and drops those that are left empty.
fn take_from<K: Ord>(sets: &mut BTreeMap<K, Idset>, ranks: &Idset, chosen: impl Fn(&K) -> bool) {
    sets.retain(|key, set| {
        if chosen(key) && !set.is_disjoint(ranks) {
            set.remove_all(ranks);
        }
        !set.is_empty()
    });
}

/// The ranks that stand for `ranks` on `hosts` of an earlier run. A host that has gone has none.
fn ranks_now(ranks: &Idset, hosts: &Hostlist, resources: &ResourceSet) -> Idset {
    if hosts.is_empty() || resources.hosts_of(ranks) == *hosts {
        ranks.intersection(resources.ranks())
    } else {
        resources.ranks_on(hosts)
    }
}
