// SPDX-License-Identifier: MPL-2.0
//! The stream that gives a scheduler its resources and tells it what changes (RFC 28).

use std::sync::Arc;

use ferroflux_format::Idset;
use ferroflux_service::Caller;
use ferroflux_wire::proto::resource::{Acquire, Acquired};
use ferroflux_wire::{Errno, Error, Hop};

use super::{Cx, ResourceService};

/// The scheduler that holds the resources.
pub struct Acquirer {
    pub caller: Caller<Acquire>,
    /// `None` until the first response.
    told: Option<SchedulerView>,
    muted: bool,
}

impl Acquirer {
    fn is_built_in(&self) -> bool {
        matches!(self.caller.sender().0[..], [Hop::Module(..)])
    }
}

/// The state of the nodes, as the scheduler was last told it.
struct SchedulerView {
    ranks: Idset,
    up: Idset,
    /// The ranks that are not up but expected back. Only the built-in scheduler is told of any.
    away: Idset,
}

pub fn begin(service: &mut ResourceService, _: Acquire, caller: &Caller<Acquire>, cx: &mut Cx) -> Result<(), Error> {
    if service.acquirer.is_some() {
        return Err(Error::new(Errno::EBUSY, "another scheduler holds the resources"));
    }
    service.acquirer = Some(Acquirer {
        caller: caller.clone(),
        told: None,
        muted: false,
    });
    service.announce(cx);
    Ok(())
}

impl ResourceService {
    /// The ranks that a scheduler may count on, up or not.
    pub(super) fn offered(&self) -> Idset {
        self.inventory
            .resources
            .ranks()
            .difference(&self.excluded)
            .difference(self.monitor.lost())
    }

    pub(super) fn has_built_in_scheduler(&self) -> bool {
        self.acquirer.as_ref().is_some_and(Acquirer::is_built_in)
    }

    pub(super) fn has_outside_scheduler(&self) -> bool {
        self.acquirer.as_ref().is_some_and(|acquirer| !acquirer.is_built_in())
    }

    /// Has the next [`Self::announce`] send the built-in scheduler the whole inventory again, so that it starts over.
    /// That is how it gains nodes, for which RFC 28 has no message, and how it loses some and keeps its waiting jobs.
    pub(super) fn repeat_inventory(&mut self) {
        if let Some(acquirer) = self.acquirer.as_mut().filter(|acquirer| acquirer.is_built_in()) {
            acquirer.told = None;
        }
    }

    pub(super) fn mute(&mut self) {
        if let Some(acquirer) = &mut self.acquirer {
            acquirer.muted = true;
        }
    }

    /// Brings the scheduler up to date on which ranks there are, and which are up.
    pub(super) fn announce(&mut self, cx: &mut Cx) {
        let expected = self
            .absences
            .update(&self.monitor.brokers().difference(&self.monitor.usable()), cx);
        let ready = self.restored && self.discovery.is_none() && !self.is_in_recovery;
        let Some(acquirer) = self.acquirer.as_ref().filter(|acquirer| ready && !acquirer.muted) else {
            return;
        };
        let mut now = SchedulerView {
            ranks: self.offered(),
            up: self.up(),
            away: Idset::new(),
        };
        if acquirer.is_built_in() {
            now.away = expected
                .intersection(&now.ranks)
                .difference(&now.up)
                .difference(&self.admin_state.drained());
        }
        let some = |ranks: Idset| (!ranks.is_empty()).then_some(ranks);
        match &acquirer.told {
            None => cx.respond(&acquirer.caller, self.first_response(&now)),
            Some(before) if before.ranks == now.ranks && before.up == now.up && before.away == now.away => {}
            Some(before) => {
                let shrink = before.ranks.difference(&now.ranks);
                let down = some(before.up.difference(&now.up).union(&shrink));
                let up = some(now.up.difference(&before.up));
                let away = (before.away != now.away).then(|| now.away.clone());
                let update = Acquired {
                    up,
                    down,
                    away,
                    shrink: some(shrink),
                    ..Acquired::default()
                };
                cx.reply(&acquirer.caller, update);
            }
        }
        if let Some(acquirer) = &mut self.acquirer {
            acquirer.told = Some(now);
        }
    }

    fn first_response(&self, now: &SchedulerView) -> Result<Acquired, Error> {
        let (mut resources, mut graph) = (self.inventory.resources.clone(), self.inventory.graph.clone());
        let mut shrink = Some(resources.ranks().difference(&now.ranks)).filter(|withheld| !withheld.is_empty());
        // The built-in scheduler is given the withheld ranks and told that they have left. So it still finds what the
        // jobs hold that were running there when the ranks were excluded.
        if !self.has_built_in_scheduler() && shrink.take().is_some() {
            resources = Arc::new(resources.restrict(&now.ranks));
            graph = resources
                .graph()
                .unwrap_or(&graph)
                .fit(&resources)
                .map_err(Error::invalid)?;
        }
        let (up, away) = (Some(now.up.clone()), Some(now.away.clone()));
        Ok(Acquired {
            resources: Some(resources),
            graph: Some(graph),
            up,
            away,
            shrink,
            ..Acquired::default()
        })
    }

    /// Sends a change of the inventory to a scheduler that has had the inventory.
    pub(super) fn announce_change(&self, change: Acquired, cx: &mut Cx) {
        if let Some(acquirer) = self
            .acquirer
            .as_ref()
            .filter(|acquirer| acquirer.told.is_some() && !acquirer.muted)
        {
            cx.reply(&acquirer.caller, change);
        }
    }
}
