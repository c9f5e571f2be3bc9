// SPDX-License-Identifier: MPL-2.0
//! How many tasks run where, and their ranks (RFC 14 and 34). Every host works out the same layout for itself.
//!
//! Ranks follow the order of the entries in the jobspec's `tasks`, and within an entry its task map scheme.

use std::collections::BTreeMap;

use ferroflux_format::taskmap::MAX_TASKS;
use ferroflux_format::{Hostlist, Taskmap};
use ferroflux_jobspec::shell_options::{ResourceKind, TaskmapScheme};
use ferroflux_jobspec::{Jobspec, Resource, ShellOptions, Task, TaskCount};
use ferroflux_resource::{Children, ResourceSet};

use super::share::{deal, even_share, slice_bounds};
use super::slots::{self, NodeSlots, Slots};

/// Far more than a node can run, and few enough to plan for.
const MAX_TASKS_ON_NODE: u64 = 1 << 17;

/// Where the tasks of a step run.
#[derive(Debug)]
pub struct TaskLayout {
    pub taskmap: Taskmap,
    /// The tasks of this node, by rank.
    pub placements: Vec<TaskPlacement>,
}

/// The place of one task.
#[derive(Debug)]
pub struct TaskPlacement {
    pub rank: u32,
    /// Its entry in the jobspec's `tasks`, which is MPI's `appnum`.
    pub program: usize,
    /// The resources that it shares with some other tasks.
    pub children: Children,
    /// Into how many shares they are divided, and which of those is this task's. A slot without a task counts too.
    pub sharers: u32,
    pub position: u32,
}

impl TaskPlacement {
    /// The number of cores in its share, whether or not it is bound to them. Tasks that share a core each count it.
    pub fn core_count(&self) -> usize {
        slice_bounds(self.children.cores.len(), self.sharers, self.position).len()
    }
}

/// The tasks of one command on one part of the job's resources.
struct PartTasks<'a> {
    part: NodeSlots<'a>,
    tasks: u64,
    /// The number of slots in the part, if that may be more than the tasks.
    slots: u64,
}

impl<'a> PartTasks<'a> {
    /// Tasks that divide the whole part among them.
    fn filling(part: NodeSlots<'a>, tasks: u64) -> Self {
        PartTasks { part, tasks, slots: 0 }
    }
}

/// The inputs of a layout.
pub struct LayoutInputs<'a> {
    pub jobspec: &'a Jobspec,
    pub options: &'a ShellOptions,
    pub resources: &'a ResourceSet,
    /// Reads the file of a `hostfile` scheme.
    pub read_hosts: &'a dyn Fn(&str) -> Result<Hostlist, String>,
}

impl TaskLayout {
    /// The layout as the node at position `node` sees it.
    pub fn new(request: &LayoutInputs, node: usize) -> Result<TaskLayout, String> {
        let mut maps = Vec::new();
        let mut placements = Vec::new();
        let mut first_rank = 0;
        for (program, task) in request.jobspec.tasks.iter().enumerate() {
            let shares = request.shares(task)?;
            let counts = node_counts(&shares, request.resources.node_count(), MAX_TASKS - first_rank)?;
            let map = request.map(task, &counts)?;
            let ranks = map.tasks_on(node as u32);
            let places = shares.iter().filter(|share| share.part.node == node).flat_map(|share| {
                let sharers = u32::try_from(share.tasks.max(share.slots)).unwrap_or(u32::MAX);
                (0..share.tasks as u32).map(move |position| (share.part.children.clone(), sharers, position))
            });
            placements.extend(
                ranks
                    .iter()
                    .zip(places)
                    .map(|(rank, (children, sharers, position))| TaskPlacement {
                        rank: first_rank + rank,
                        program,
                        children,
                        sharers,
                        position,
                    }),
            );
            if placements.len() as u64 > MAX_TASKS_ON_NODE {
                return Err(too_many_tasks());
            }
            first_rank += map.task_count();
            maps.push(map);
        }
        if first_rank == 0 {
            return Err("the job's resources have room for no task".into());
        }
        Ok(TaskLayout {
            taskmap: join(maps),
            placements,
        })
    }

    /// One task on each node, as a job shell is run.
    pub fn one_on_each(node_count: usize, node: usize) -> TaskLayout {
        let placement = TaskPlacement {
            rank: node as u32,
            program: 0,
            children: Children::default(),
            sharers: 1,
            position: 0,
        };
        TaskLayout {
            taskmap: Taskmap::block(&vec![1; node_count]),
            placements: vec![placement],
        }
    }
}

impl<'a> LayoutInputs<'a> {
    /// How many copies of a command run on each part of the job's resources.
    fn shares(&self, task: &Task) -> Result<Vec<PartTasks<'a>>, String> {
        if let Some(option) = self.options.per_resource {
            let each = u64::from(option.count.map_or(1, u32::from));
            let tasks = |part: NodeSlots<'a>| match option.kind {
                ResourceKind::Node => PartTasks::filling(part, each),
                ResourceKind::Core => PartTasks::filling(part, each * part.children.cores.len() as u64),
            };
            return Ok(slots::nodes(self.resources).into_iter().map(tasks).collect());
        }
        let request = &self.jobspec.resources;
        let slot = Resource::walk(request).find(|vertex| vertex.is_slot() && vertex.label.as_ref() == Some(&task.slot));
        let slot = slot.ok_or_else(|| format!("no slot has the label {:?}", task.slot))?;
        let granted = slots::granted(request, slot, self.resources)?;
        let on_each_slot = |each: u64| granted.iter().map(|slots| slots.count.saturating_mul(each)).collect();
        let on_each_part = |each: u64, units: fn(&Children) -> usize| {
            let tasks =
                |part: &NodeSlots<'a>| PartTasks::filling(*part, each.saturating_mul(units(part.children) as u64));
            Ok(granted.iter().flat_map(|slots| &slots.parts).map(tasks).collect())
        };
        let counts: Vec<u64> = match &task.count {
            TaskCount::PerSlot(each) => on_each_slot(*each),
            TaskCount::Total(total) => deal_to_slots(*total, &granted),
            TaskCount::PerResource { kind, count } => match kind.as_str() {
                Resource::NODE => return on_each_part(*count, |_| 1),
                Resource::CORE => return on_each_part(*count, |children| children.cores.len()),
                Resource::GPU => return on_each_part(*count, |children| children.gpus.len()),
                other => on_each_slot(slots::total_of(&slot.with, other).saturating_mul(*count)),
            },
        };
        let mut shares = Vec::with_capacity(granted.len());
        for (slots, count) in granted.iter().zip(counts) {
            for (index, &part) in slots.parts.iter().enumerate() {
                shares.push(PartTasks {
                    part,
                    tasks: even_share(count, slots.parts.len(), index),
                    slots: slots.count,
                });
            }
        }
        Ok(shares)
    }

    fn map(&self, task: &Task, counts: &[u32]) -> Result<Taskmap, String> {
        let own = task.distribution.as_deref().map(str::parse).transpose()?;
        let map = match own.as_ref().or(self.options.taskmap.as_ref()) {
            None | Some(TaskmapScheme::Block) => return Ok(Taskmap::block(counts)),
            Some(TaskmapScheme::Cyclic(stride)) => return Ok(Taskmap::cyclic(counts, stride.get())),
            Some(TaskmapScheme::Manual(map)) => map.clone(),
            Some(TaskmapScheme::Hostfile(path)) => self.map_by_hosts(&(self.read_hosts)(path)?, counts)?,
        };
        let mut mapped = map.counts();
        mapped.resize(mapped.len().max(counts.len()), 0);
        let allotted = |node: usize| counts.get(node).copied().unwrap_or(0);
        match (0..mapped.len()).find(|&node| mapped[node] != allotted(node)) {
            Some(node) => Err(format!(
                "the task map puts {} tasks on node {node}, which has {}",
                mapped[node],
                allotted(node)
            )),
            None => Ok(map),
        }
    }

    /// Gives each rank to the next host of a list. Where brokers share a host, they are filled in order.
    fn map_by_hosts(&self, hosts: &Hostlist, counts: &[u32]) -> Result<Taskmap, String> {
        let mut nodes_on: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (node, host) in self.resources.hosts().iter().enumerate() {
            nodes_on.entry(host).or_default().push(node);
        }
        let mut room = counts.to_vec();
        let place = |host: String| {
            let nodes = nodes_on
                .get(&host)
                .ok_or_else(|| format!("the host file names {host:?}, which the job lacks"))?;
            let node = nodes.iter().copied().find(|&node| room[node] > 0).unwrap_or(nodes[0]);
            room[node] = room[node].saturating_sub(1);
            Ok((node as u32, 1))
        };
        let turns = hosts.iter().cycle().take(counts.iter().sum::<u32>() as usize);
        turns
            .map(place)
            .collect::<Result<Vec<_>, String>>()
            .map(Taskmap::from_runs)
    }
}

/// Spreads tasks over the nodes first, so that none is left idle, and then over the slots that begin on each.
fn deal_to_slots(total: u64, granted: &[Slots]) -> Vec<u64> {
    let mut by_node: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, slots) in granted.iter().enumerate() {
        by_node.entry(slots.parts[0].node).or_default().push(index);
    }
    let capacities = |indexes: &Vec<usize>| indexes.iter().map(|&index| granted[index].count).collect::<Vec<_>>();
    let node_capacities: Vec<u64> = by_node
        .values()
        .map(|indexes| capacities(indexes).iter().sum())
        .collect();
    let mut counts = vec![0; granted.len()];
    for (indexes, on_node) in by_node.values().zip(deal(total, &node_capacities)) {
        for (&index, count) in indexes.iter().zip(deal(on_node, &capacities(indexes))) {
            counts[index] = count;
        }
    }
    counts
}

fn node_counts(shares: &[PartTasks], node_count: usize, most: u32) -> Result<Vec<u32>, String> {
    let mut counts = vec![0u64; node_count];
    for PartTasks { part, tasks, .. } in shares {
        counts[part.node] = counts[part.node].saturating_add(*tasks);
    }
    if counts.iter().any(|&count| count > MAX_TASKS_ON_NODE) || counts.iter().sum::<u64>() > most.into() {
        return Err(too_many_tasks());
    }
    Ok(counts.into_iter().map(|count| count as u32).collect())
}

fn too_many_tasks() -> String {
    format!("too many tasks: a job may have {MAX_TASKS}, and {MAX_TASKS_ON_NODE} on one node")
}

/// Concatenates task maps.
fn join(mut maps: Vec<Taskmap>) -> Taskmap {
    if maps.len() == 1 {
        return maps.remove(0);
    }
    let nodes = maps
        .iter()
        .flat_map(|map| (0..map.task_count()).filter_map(|task| map.node_of(task)));
    Taskmap::from_runs(nodes.map(|node| (node, 1)))
}
