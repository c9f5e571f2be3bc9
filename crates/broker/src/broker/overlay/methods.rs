// SPDX-License-Identifier: MPL-2.0
//! The `overlay` service: the health and the shape of the tree.

use ferroflux_format::Rank;
use ferroflux_wire::proto::overlay::{
    ChildHealth, DisconnectSubtree, Health, HealthGet, HealthReport, OverlayTopology, Signal, TopologyGet,
};
use ferroflux_wire::{Empty, Error};

use crate::broker::{Broker, Cx};
use crate::{Access, Methods, Tree};

/// A topology nests two levels of JSON for each level of the tree, and readers refuse more than 128.
const MAX_DEPTH: usize = 60;

pub(in crate::broker) fn methods(methods: &mut Methods<Broker>) {
    methods.defer(Access::Anyone, |broker, HealthGet, caller, cx| {
        cx.reply(caller, broker.health_report(cx));
        if caller.is_streaming() {
            broker.overlay.health_watchers.push(caller.clone());
        }
        Ok(())
    });
    methods.answer(Access::Anyone, |broker, TopologyGet { rank }, _, _| {
        if !broker.overlay.subtree.contains(rank.0) {
            return Err(Error::not_found(format_args!(
                "rank {rank} is not below rank {}",
                broker.rank
            )));
        }
        topology(&children_by_rank(&broker.place.tree), rank, MAX_DEPTH)
    });
    methods.answer(Access::Owner, |broker, DisconnectSubtree { rank }, _, cx| {
        if broker.overlay.joined_children().all(|child| child != rank) {
            return Err(Error::not_found(format_args!(
                "rank {rank} is no connected child of rank {}",
                broker.rank
            )));
        }
        broker.drop_child(rank, "the instance owner has disconnected it", cx);
        Ok(Empty)
    });
}

fn children_by_rank(tree: &Tree) -> Vec<Vec<Rank>> {
    let mut children = vec![Vec::new(); tree.size() as usize];
    for rank in (0..tree.size()).map(Rank) {
        if let Some(parent) = tree.parent(rank) {
            children[parent.index()].push(rank);
        }
    }
    children
}

fn topology(children: &[Vec<Rank>], rank: Rank, depth_left: usize) -> Result<OverlayTopology, Error> {
    let too_deep = || Error::invalid(format_args!("the tree is over {MAX_DEPTH} levels deep"));
    let depth_left = depth_left.checked_sub(1).ok_or_else(too_deep)?;
    let below = children[rank.index()]
        .iter()
        .map(|&child| topology(children, child, depth_left));
    let children: Vec<_> = below.collect::<Result<_, _>>()?;
    Ok(OverlayTopology {
        rank,
        size: 1 + children.iter().map(|child| child.size).sum::<u32>(),
        children,
    })
}

impl Broker {
    fn health_report(&self, cx: &Cx) -> HealthReport {
        let age = |since| cx.now().since(since).as_secs_f64();
        let children = self.overlay.children.iter().map(|(&rank, child)| ChildHealth {
            rank,
            status: child.health.0,
            duration: age(child.health.1),
            error: child.error.clone(),
        });
        let (status, since) = self.overlay.health;
        HealthReport {
            rank: self.rank,
            status,
            duration: age(since),
            children: children.collect(),
        }
    }

    /// Notes the health of a child's subtree, and reports any resulting change of this broker's health.
    pub(super) fn set_health(&mut self, rank: Rank, health: Health, cx: &mut Cx) {
        let Some(child) = self
            .overlay
            .children
            .get_mut(&rank)
            .filter(|child| child.health.0 != health)
        else {
            return;
        };
        child.health = (health, cx.now());
        let effect = |health| match health {
            Health::Full => Health::Full,
            Health::Partial | Health::Offline => Health::Partial,
            Health::Degraded | Health::Lost => Health::Degraded,
        };
        let own = self
            .overlay
            .children
            .values()
            .map(|child| effect(child.health.0))
            .max()
            .unwrap_or(Health::Full);
        if own != self.overlay.health.0 {
            self.overlay.health = (own, cx.now());
            self.signal_parent(Signal::Health(own), cx);
        }
        for watcher in &self.overlay.health_watchers {
            cx.reply(watcher, self.health_report(cx));
        }
    }
}
