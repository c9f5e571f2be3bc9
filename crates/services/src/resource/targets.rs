// SPDX-License-Identifier: MPL-2.0
//! Resolves the targets of an administrator's command to ranks.

use ferroflux_format::{Hostlist, Idset};
use ferroflux_resource::ResourceSet;
use ferroflux_resource::graph::Place;
use ferroflux_wire::Error;
use rustc_hash::{FxHashMap, FxHashSet};

use super::inventory::InstanceInventory;

impl InstanceInventory {
    /// The ranks that `targets` names, every one of which must exist.
    ///
    /// It is an idset of ranks, or else a hostlist. A name that is not a host's is that of a vertex, such as a rack,
    /// and so is a path; either stands for the nodes below it.
    pub fn resolve(&self, targets: &str) -> Result<Idset, Error> {
        let all = self.resources.ranks();
        let ranks = match targets.trim().parse::<Idset>() {
            Ok(ranks) if !ranks.is_subset(all) => {
                let unknown = ranks.difference(all);
                return Err(Error::invalid(format_args!(
                    "there is no rank {unknown}: the ranks are {all}"
                )));
            }
            Ok(ranks) => ranks,
            Err(_) => self.resolve_names(&targets.parse().map_err(Error::invalid)?)?,
        };
        if ranks.is_empty() {
            Err(Error::invalid(format_args!("{targets:?} names no node")))
        } else {
            Ok(ranks)
        }
    }

    fn resolve_names(&self, names: &Hostlist) -> Result<Idset, Error> {
        if names.len() > ResourceSet::MAX_RANKS {
            return Err(Error::invalid("the list names more hosts than an instance can have"));
        }
        let mut ranks = self.resources.ranks_on(names);
        let hosts: FxHashSet<String> = self.resources.hosts_of(&ranks).iter().collect();
        let mut others = names.iter().filter(|name| !hosts.contains(name)).peekable();
        let vertices = if others.peek().is_some() {
            self.vertices_by_name()
        } else {
            FxHashMap::default()
        };
        let mut unknown = Hostlist::new();
        for name in others {
            match vertices.get(&name).map(Vec::as_slice) {
                Some(&[vertex]) => ranks.insert_all(&self.graph.ranks_below(vertex)),
                Some(&[first, ..]) => {
                    let path = self.graph.path(first);
                    return Err(Error::invalid(format_args!(
                        "several vertices are named {name}: give a path, as {path}"
                    )));
                }
                _ => unknown.push(&name),
            }
        }
        if unknown.is_empty() {
            Ok(ranks)
        } else {
            Err(Error::invalid(format_args!("there is no host {unknown}")))
        }
    }

    /// The vertices outside the nodes, under their names and their paths.
    fn vertices_by_name(&self) -> FxHashMap<String, Vec<Place>> {
        let mut vertices: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for place in self.graph.vertex_ids().map(Place::from) {
            for name in [self.graph.pool(place).name().into_owned(), self.graph.path(place)] {
                vertices.entry(name).or_default().push(place);
            }
        }
        vertices
    }
}
