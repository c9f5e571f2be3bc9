// SPDX-License-Identifier: MPL-2.0
//! The queries: the inventory, its graph, and the state of its nodes as administrators and as the scheduler see it.

use ferroflux_resource::ResourceSet;
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_manager::GetAllocated;
use ferroflux_wire::proto::resource::{
    GraphGet, InventoryGet, InventoryReply, NodeMachine, ResourceStatus, SchedStatus, SchedStatusGet, StatusGet,
};
use ferroflux_wire::{Errno, Error};

use super::{Cx, ResourceService, privacy};

pub fn nodes(
    service: &mut ResourceService,
    _: StatusGet,
    caller: &Caller<StatusGet>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let resources = service.inventory.resources.without_scheduling();
    let ranks = resources.ranks();
    let online = if service.settings.is_all_online() {
        ranks.clone()
    } else {
        service.monitor.online()
    };
    let mut drain = service.admin_state.drains();
    if !caller.cred().sees_all() {
        for drained in drain.values_mut() {
            privacy::redact_reason(&mut drained.reason);
        }
    }
    let status = ResourceStatus {
        drain,
        offline: ranks.union(service.monitor.brokers()).difference(&online),
        exclude: service.excluded.clone(),
        torpid: service.monitor.torpid().clone(),
        memory: Some(service.inventory.memory.clone()),
        online,
        resources,
    };
    cx.reply(caller, status);
    Ok(())
}

pub fn allocations(
    service: &mut ResourceService,
    _: SchedStatusGet,
    caller: &Caller<SchedStatusGet>,
    cx: &mut Cx,
) -> Result<(), Error> {
    service.require_inventory()?;
    let caller = caller.clone();
    cx.call(GetAllocated, move |service, result, cx| {
        let allocated = match result {
            Err(error) if error.errno == Errno::ENOSYS => Ok(ResourceSet::default()),
            other => other.map(|reply| reply.allocated),
        };
        let all = service
            .inventory
            .resources
            .without_scheduling()
            .restrict(&service.offered());
        let status = allocated.map(|allocated| SchedStatus {
            down: all.without(&service.up()),
            allocated: all.intersection(&allocated),
            all,
        });
        cx.respond(&caller, status);
    });
    Ok(())
}

pub fn inventory(
    service: &mut ResourceService,
    _: InventoryGet,
    caller: &Caller<InventoryGet>,
    cx: &mut Cx,
) -> Result<(), Error> {
    service.require_inventory()?;
    let reply = InventoryReply {
        resources: service.inventory.resources.clone(),
        method: service.inventory.method,
    };
    cx.reply(caller, reply);
    Ok(())
}

pub fn graph(service: &mut ResourceService, _: GraphGet, caller: &Caller<GraphGet>, cx: &mut Cx) -> Result<(), Error> {
    service.require_inventory()?;
    let reply = NodeMachine {
        graph: service.inventory.graph.clone(),
    };
    cx.reply(caller, reply);
    Ok(())
}

impl ResourceService {
    fn require_inventory(&self) -> Result<(), Error> {
        let Some(discovery) = &self.discovery else {
            return Ok(());
        };
        let expected_nodes = &self.inventory.resources;
        let hosts = expected_nodes.hosts_of(&discovery.missing(expected_nodes));
        Err(Error::new(
            Errno::EAGAIN,
            format_args!("the resources are not known until these hosts join: {hosts}"),
        ))
    }
}
