// SPDX-License-Identifier: MPL-2.0
//! An instance that runs as a job: its inventory is the job's R, and follows that R as it shrinks or gets more time.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, json};
use ferroflux_resource::{ResourceSet, Shape};
use ferroflux_service::Level;
use ferroflux_wire::proto::job_info::UpdateWatch;
use ferroflux_wire::proto::resource::{InventoryMethod, ResourceStatus, StatusGet};
use ferroflux_wire::{Errno, Error, Json};
use serde::Deserialize;

use super::discovery::{Discovery, NestedMemory};
use super::inventory::InstanceInventory;
use super::{Cx, ResourceService, restore};

/// How long to wait before watching again, when the enclosing instance has reloaded the service that we watch.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct EnclosingUpdate {
    #[serde(rename = "R")]
    resources: ResourceSet,
}

/// Reads the job's R and goes on with the start, then follows its updates.
pub fn follow(job: JobId, cx: &mut Cx) {
    watch(job, None, cx);
}

/// `ranks` are the job's ranks at the start, once they are known. The position of each is its rank here.
fn watch(job: JobId, mut ranks: Option<Idset>, cx: &mut Cx) {
    cx.enclosing().stream(
        UpdateWatch {
            id: job,
            key: "R".into(),
            flags: 0,
        },
        move |service, response, cx| {
            let update =
                response.and_then(|update: Json| json::from_value::<EnclosingUpdate>(&update).map_err(Error::protocol));
            match (update, &ranks) {
                (Ok(EnclosingUpdate { resources }), None) => {
                    ranks = Some(resources.ranks().clone());
                    service.adopt(resources, cx);
                }
                (Ok(EnclosingUpdate { resources }), Some(ranks)) => service.update(ranks, &resources, cx),
                (Err(error), _) if error.errno == Errno::ECONNRESET => watch(job, ranks.clone(), cx),
                (Err(error), None) => cx.fail(format_args!("can't read the R of the enclosing job {job}: {error}")),
                (Err(error), Some(_)) if error.errno == Errno::ENOSYS => {
                    let ranks = ranks.clone();
                    cx.after(RETRY, move |_, cx| watch(job, ranks, cx));
                }
                (Err(error), Some(_)) if error.is_end() => {}
                (Err(error), Some(_)) => cx.log(Level::Warning, format_args!("no longer following job {job}: {error}")),
            }
        },
    );
}

impl ResourceService {
    /// Takes the job's resources, unless there are other resources to use or the brokers are not one to a node.
    fn adopt(&mut self, job: ResourceSet, cx: &mut Cx) {
        let usable = self.discovery.is_some() && !self.settings.table.rediscover;
        if !usable || job.node_count() != self.hosts.len() {
            let resources = Arc::make_mut(&mut self.inventory.resources);
            resources.expiration = job.expiration.or(resources.expiration);
            return restore::begin(cx);
        }
        let mut ours = job.remap();
        if ours.hosts().is_empty() && ours.set_hosts((*self.hosts).clone()).is_err() {
            return cx.fail("the hosts of the enclosing job are not known");
        }
        if ours.whole_graph().is_some() {
            return match InstanceInventory::given(ours, InventoryMethod::JobInfo, |_| (None, 0)) {
                Ok(inventory) => self.adopt_subgraph(inventory, cx),
                Err(error) => cx.fail(error.context("the R of the enclosing job")),
            };
        }
        ours.scheduling.take_if(|scheduling| scheduling.is_shorthand());
        self.inventory = InstanceInventory::expected_nodes(ours);
        discover_share(job, cx);
    }

    /// Uses the job's subgraph as the inventory. Whole nodes that it gives in little detail are discovered.
    fn adopt_subgraph(&mut self, inventory: InstanceInventory, cx: &mut Cx) {
        let graph = &inventory.graph;
        let lacks_detail =
            |node| graph.vertex(node).pool.exclusive && graph.shape_of(node).is_some_and(Shape::is_coarse);
        let whole: Idset = graph
            .nodes()
            .iter()
            .filter(|(_, node)| lacks_detail(*node))
            .map(|(rank, _)| *rank)
            .collect();
        self.discovery = (!whole.is_empty()).then(|| Discovery::of_share(NestedMemory { whole, memory: None }));
        self.inventory = inventory;
        restore::begin(cx);
    }

    /// Follows a new R of the job, which had `ranks` at the start.
    fn update(&mut self, ranks: &Idset, job: &ResourceSet, cx: &mut Cx) {
        if ranks.len() == self.hosts.len() {
            let gone = ranks.difference(job.ranks());
            self.monitor.lose(
                &gone
                    .iter()
                    .filter_map(|rank| Some(ranks.position(rank)? as u32))
                    .collect(),
            );
            self.announce(cx);
        }
        self.set_given_expiration(job.expiration, cx);
    }
}

fn discover_share(job: ResourceSet, cx: &mut Cx) {
    cx.enclosing().call(StatusGet, move |service, status, cx| match status {
        Err(error) if error.errno == Errno::ECONNRESET => discover_share(job, cx),
        status => {
            service.discovery = Some(Discovery::of_share(share(&job, status.ok())));
            restore::begin(cx);
        }
    });
}

/// Works out from the enclosing instance's inventory which nodes the job has in full.
fn share(job: &ResourceSet, enclosing: Option<ResourceStatus>) -> NestedMemory {
    let Some(ResourceStatus { resources, memory, .. }) = enclosing else {
        return NestedMemory {
            whole: Idset::new(),
            memory: None,
        };
    };
    let renumbered = job.children_by_rank().zip((0..).map(Rank));
    let whole = renumbered.filter(|((theirs, children), _)| resources.children(*theirs) == Some(children));
    let whole: Vec<(Rank, Rank)> = whole.map(|((theirs, _), ours)| (theirs, ours)).collect();
    NestedMemory {
        whole: whole.iter().map(|&(_, ours)| ours).collect(),
        memory: memory.map(|sizes| whole.iter().map(|&(theirs, ours)| (ours, sizes.of(theirs))).collect()),
    }
}
