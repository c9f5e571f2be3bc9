// SPDX-License-Identifier: MPL-2.0
//! The distinct requests that jobs make, each worked out once, with what is known of their chances.

use std::cell::{Cell, OnceCell};

use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::Constraint;
use rustc_hash::FxHashMap;

use crate::bits::NodeSet;
use crate::matcher::{Matcher, SizeLimit};
use crate::request::Request;
use crate::site::Site;
use crate::{Refusal, Settings};

/// How many requests that no job makes are kept for the next job.
const SPARES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(u64);

#[derive(Debug)]
pub(crate) struct Entry {
    pub request: Request,
    /// It did not fit, and nothing that it could use has been freed since.
    misfit: Cell<bool>,
    stalled: OnceCell<bool>,
    /// How many groups of jobs make it.
    users: usize,
}

impl Entry {
    pub fn is_misfit(&self) -> bool {
        self.misfit.get()
    }

    /// Whether it would not fit even if no job ran, because nodes are down that are not expected back.
    pub fn is_stalled(&self, site: &Site) -> bool {
        let matcher = Matcher::any(&site.machine, self.request.reservable());
        *self.stalled.get_or_init(|| matcher.take(&self.request.least, &mut site.fresh.clone()).is_none())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Requests {
    ids: FxHashMap<(Vec<Resource>, Constraint, Option<SizeLimit>), RequestId>,
    entries: FxHashMap<RequestId, Entry>,
    made: u64,
    unused: usize,
    /// How many entries are misfits. All of those are used.
    misfits: Cell<usize>,
}

impl Requests {
    pub fn get(&self, id: RequestId) -> &Entry {
        &self.entries[&id]
    }

    /// Takes note of whether a request that is used fails to fit what is free now.
    pub fn set_misfit(&self, entry: &Entry, misfit: bool) {
        self.misfits.set(self.misfits.get() + usize::from(misfit) - usize::from(entry.misfit.replace(misfit)));
    }

    /// Whether no request that is used can fit.
    pub fn are_all_misfits(&self) -> bool {
        self.misfits.get() + self.unused == self.entries.len()
    }

    /// Finds or makes the request of a demand. It stays at least until the next call.
    pub fn intern(&mut self, site: &Site, settings: &Settings, demand: &Demand) -> Result<RequestId, Refusal> {
        let most = settings.size_limit_of(demand.queue.as_deref()).allowing(&demand.resources);
        let key = (demand.resources.clone(), demand.constraints.clone(), SizeLimit::new(most, settings.node_exclusive));
        if let Some(&id) = self.ids.get(&key) {
            return Ok(id);
        }
        let request = Request::new(site, &key.0, &key.1, key.2)?;
        if self.unused > SPARES.max(self.entries.len() / 2) {
            self.drop_unused();
        }
        (self.made, self.unused) = (self.made + 1, self.unused + 1);
        let id = RequestId(self.made);
        self.ids.insert(key, id);
        self.entries.insert(id, Entry { request, misfit: Cell::new(false), stalled: OnceCell::new(), users: 0 });
        Ok(id)
    }

    pub fn add_user(&mut self, id: RequestId) {
        let entry = self.entries.get_mut(&id).expect("a request that is used exists");
        self.unused -= usize::from(entry.users == 0);
        entry.users += 1;
    }

    pub fn remove_user(&mut self, id: RequestId) {
        let entry = self.entries.get_mut(&id).expect("a request that is used exists");
        entry.users -= 1;
        if entry.users == 0 {
            *self.misfits.get_mut() -= usize::from(entry.misfit.take());
            self.unused += 1;
        }
    }

    pub fn drop_unused(&mut self) {
        self.entries.retain(|_, entry| entry.users > 0);
        self.ids.retain(|_, id| self.entries.contains_key(id));
        self.unused = 0;
    }

    /// Gives another chance to the requests that could use what was freed: some nodes, or anything.
    pub fn note_freed(&mut self, nodes: Option<&NodeSet>) {
        for entry @ Entry { request, .. } in self.entries.values().filter(|entry| entry.is_misfit()) {
            // A request for more than nodes may be waiting for a rack to empty.
            self.set_misfit(entry, request.least.plain && nodes.is_some_and(|nodes| !nodes.overlaps(&request.usable)));
        }
    }

    /// Takes note that nodes have come up or gone down.
    pub fn note_up(&mut self, site: &Site) {
        self.misfits.set(0);
        for entry in self.entries.values_mut() {
            entry.request.note_up(site);
            (entry.misfit, entry.stalled) = Default::default();
        }
    }

    /// Takes note that properties have changed or nodes have left. Returns the requests that have become impossible,
    /// which must lose their users and be [dropped](Self::drop_unused).
    pub fn review(&mut self, site: &Site) -> FxHashMap<RequestId, Refusal> {
        self.drop_unused();
        self.misfits.set(0);
        let review = |(&id, entry): (_, &mut Entry)| {
            (entry.misfit, entry.stalled) = Default::default();
            Some((id, entry.request.review(site).err()?))
        };
        self.entries.iter_mut().filter_map(review).collect()
    }
}
