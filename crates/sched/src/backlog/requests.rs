// SPDX-License-Identifier: MPL-2.0
//! The distinct requests of the waiting jobs. Each is compiled once, and remembers whether its last match failed.

use std::cell::{Cell, OnceCell};

use ferroflux_format::Idset;
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::Constraint;
use rustc_hash::FxHashMap;

use crate::bits::NodeSet;
use crate::matcher::SizeLimit;
use crate::request::CompiledRequest;
use crate::site::Site;
use crate::{Infeasible, SchedSettings};

/// How many requests that no waiting job has are cached for the next job.
const UNUSED_KEPT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(u64);

#[derive(Debug)]
pub(crate) struct RequestEntry {
    pub request: CompiledRequest,
    /// It did not fit, and nothing that it could use has been freed since.
    cannot_fit: Cell<bool>,
    needs_down_nodes: OnceCell<bool>,
    /// How many groups of jobs have this request.
    groups: usize,
}

impl RequestEntry {
    pub fn cannot_fit(&self) -> bool {
        self.cannot_fit.get()
    }

    /// Whether it would not fit even if no job ran, because nodes are down that are not expected back.
    pub fn needs_down_nodes(&self, site: &Site) -> bool {
        *self
            .needs_down_nodes
            .get_or_init(|| !self.request.fits_idle(site, self.request.reservable()))
    }

    fn forget_matches(&mut self) {
        self.cannot_fit.set(false);
        self.needs_down_nodes.take();
    }
}

#[derive(Debug, Default)]
pub(crate) struct Requests {
    /// By resources, constraints, size limit and ranks to avoid.
    ids: FxHashMap<(Vec<Resource>, Constraint, Option<SizeLimit>, Idset), RequestId>,
    entries: FxHashMap<RequestId, RequestEntry>,
    last_id: u64,
    /// How many entries no group has.
    unused: usize,
    /// How many entries are marked as unable to fit. An unused entry never is.
    cannot_fit: Cell<usize>,
}

impl Requests {
    pub fn get(&self, id: RequestId) -> &RequestEntry {
        &self.entries[&id]
    }

    /// Records whether a group's request fails to fit the resources that are free now.
    pub fn set_cannot_fit(&self, entry: &RequestEntry, cannot_fit: bool) {
        let before = entry.cannot_fit.replace(cannot_fit);
        self.cannot_fit
            .set(self.cannot_fit.get() + usize::from(cannot_fit) - usize::from(before));
    }

    /// Whether the request of every group is known not to fit.
    pub fn none_can_fit(&self) -> bool {
        self.cannot_fit.get() + self.unused == self.entries.len()
    }

    /// Finds or makes the request of a demand. Unless a group is added to it, the next call may drop it.
    pub fn intern(
        &mut self,
        site: &Site,
        settings: &SchedSettings,
        demand: &Demand,
        avoid: &Idset,
    ) -> Result<RequestId, Infeasible> {
        let most = settings
            .size_limit_of(demand.queue.as_deref())
            .allowing(&demand.resources);
        let limit = SizeLimit::new(most, settings.node_exclusive);
        let key = (
            demand.resources.clone(),
            demand.constraints.clone(),
            limit,
            avoid.clone(),
        );
        if let Some(&id) = self.ids.get(&key) {
            return Ok(id);
        }
        let request = CompiledRequest::new(site, &demand.resources, &demand.constraints, limit, avoid)?;
        if self.unused > UNUSED_KEPT.max(self.entries.len() / 2) {
            self.drop_unused();
        }
        self.last_id += 1;
        self.unused += 1;
        let id = RequestId(self.last_id);
        self.ids.insert(key, id);
        let entry = RequestEntry {
            request,
            cannot_fit: Cell::new(false),
            needs_down_nodes: OnceCell::new(),
            groups: 0,
        };
        self.entries.insert(id, entry);
        Ok(id)
    }

    pub fn add_group(&mut self, id: RequestId) {
        let entry = self.entries.get_mut(&id).expect("a group's request exists");
        self.unused -= usize::from(entry.groups == 0);
        entry.groups += 1;
    }

    pub fn remove_group(&mut self, id: RequestId) {
        let entry = self.entries.get_mut(&id).expect("a group's request exists");
        entry.groups -= 1;
        if entry.groups == 0 {
            *self.cannot_fit.get_mut() -= usize::from(entry.cannot_fit.take());
            self.unused += 1;
        }
    }

    pub fn drop_unused(&mut self) {
        self.entries.retain(|_, entry| entry.groups > 0);
        self.ids.retain(|_, id| self.entries.contains_key(id));
        self.unused = 0;
    }

    /// Has the requests matched again that could use resources freed on `nodes`. With `None`, all are matched again.
    pub fn note_freed(&mut self, nodes: Option<&NodeSet>) {
        for entry in self.entries.values().filter(|entry| entry.cannot_fit()) {
            let request = &entry.request;
            // A request for more than nodes may be waiting for a rack to empty, so any node can matter to it.
            let is_unaffected = request.least.plain && nodes.is_some_and(|nodes| !nodes.overlaps(&request.usable));
            self.set_cannot_fit(entry, is_unaffected);
        }
    }

    /// Updates each request after nodes have come up or gone down.
    pub fn note_up(&mut self, site: &Site) {
        self.cannot_fit.set(0);
        for entry in self.entries.values_mut() {
            entry.request.note_up(site);
            entry.forget_matches();
        }
    }

    /// Updates each request after properties have changed or nodes have left. Returns those that have become
    /// impossible, which must lose their groups and be [dropped](Self::drop_unused).
    pub fn review(&mut self, site: &Site) -> FxHashMap<RequestId, Infeasible> {
        self.drop_unused();
        self.cannot_fit.set(0);
        let mut refusals = FxHashMap::default();
        for (&id, entry) in &mut self.entries {
            entry.forget_matches();
            if let Err(refusal) = entry.request.review(site) {
                refusals.insert(id, refusal);
            }
        }
        refusals
    }
}
