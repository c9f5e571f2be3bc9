// SPDX-License-Identifier: MPL-2.0
//! The fields of a jobspec that listings (RFC 43) and the job manager need, apart from the [`Demand`](crate::Demand)
//! that the scheduler gets.
//!
//! A summary is never stored: it is computed from the jobspec, so a new field needs no migration. To show a field in
//! listings, add an entry to `wire/src/proto/job_list/fields.rs`.

use serde::{Deserialize, Serialize};

use crate::{Jobspec, Resource, RetryPolicy, Task, TaskCount, Totals};

/// A job's name, directory, accounts, size and retry policy. A size is `None` when only the allocation can tell it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Summary {
    /// The name that the user gave, or else the base name of the command.
    pub name: String,
    /// Whether the user gave the name.
    pub named: bool,
    /// The working directory, in the encoding of [`ByteString`](crate::ByteString).
    pub cwd: Option<String>,
    /// The account that is charged.
    pub bank: Option<String>,
    /// The project.
    pub project: Option<String>,
    /// The number of nodes.
    pub nnodes: Option<u64>,
    /// The number of cores.
    pub ncores: Option<u64>,
    /// The number of tasks.
    pub ntasks: Option<u64>,
    /// The tasks on each node, if the job asks for them that way. See [`Summary::tasks_given`].
    pub tasks_per_node: Option<u64>,
    /// The tasks on each core, if the job asks for them that way.
    pub tasks_per_core: Option<u64>,
    /// The tasks in each slot, if the job has one kind of slot and one program.
    pub tasks_per_slot: Option<u64>,
    /// Whether its tasks are the brokers of an instance, as with `flux batch` and `flux alloc`.
    #[serde(default)]
    pub runs_brokers: bool,
    /// When it gets another attempt.
    #[serde(default)]
    pub retry: RetryPolicy,
}

/// The total of the vertices that `wanted` selects, if there are any and the scheduler has no choice in it.
fn exact_total(resources: &[Resource], wanted: impl Fn(&Resource) -> bool) -> Option<u64> {
    let (total, exact) = Resource::total(resources, &wanted);
    (exact && total > 0).then_some(total)
}

fn task_count(resources: &[Resource], task: &Task) -> Option<u64> {
    let is_its_slot = |vertex: &Resource| vertex.label.as_ref() == Some(&task.slot);
    let per_slot = match &task.count {
        TaskCount::Total(total) => return Some(*total),
        TaskCount::PerSlot(count) => *count,
        TaskCount::PerResource { kind, count } => {
            let slot = Resource::walk(resources).find(|vertex| is_its_slot(vertex))?;
            exact_total(&slot.with, |vertex| vertex.kind == *kind)?.saturating_mul(*count)
        }
    };
    Some(exact_total(resources, is_its_slot)?.saturating_mul(per_slot))
}

fn tasks_per_slot(jobspec: &Jobspec) -> Option<u64> {
    let [
        Task {
            count: TaskCount::PerSlot(each),
            ..
        },
    ] = jobspec.tasks[..]
    else {
        return None;
    };
    (Resource::walk(&jobspec.resources)
        .filter(|vertex| vertex.is_slot())
        .count()
        == 1)
        .then_some(each)
}

impl Task {
    /// Whether it is a broker of a nested instance, as with `flux batch` and `flux alloc`.
    pub fn is_broker(&self) -> bool {
        let [program, subcommand, ..] = &self.command[..] else {
            return false;
        };
        program.as_str().rsplit('/').next() == Some("flux") && subcommand.as_str() == "broker"
    }
}

impl Summary {
    /// The summary of a jobspec.
    pub fn of(jobspec: &Jobspec) -> Summary {
        let (resources, system) = (&jobspec.resources, &jobspec.attributes.system);
        let total = |kind: &str| exact_total(resources, |vertex| vertex.kind == kind);
        let tasks_per = |kind: &str| {
            let option = system
                .shell
                .options
                .get("per-resource")
                .filter(|option| option["type"] == kind)?;
            Some(option["count"].as_u64().unwrap_or(1))
        };
        let mut summary = Summary {
            name: jobspec.name().to_owned(),
            named: system.job.name.is_some(),
            cwd: system.cwd.as_ref().map(|cwd| cwd.as_str().to_owned()),
            bank: system.bank.clone(),
            project: system.project.clone(),
            nnodes: total(Resource::NODE),
            // A whole node comes with all its cores, which may be more than the request names.
            ncores: total(Resource::CORE).filter(|_| !Totals::of(resources).whole_nodes),
            ntasks: None,
            tasks_per_node: tasks_per(Resource::NODE),
            tasks_per_core: tasks_per(Resource::CORE),
            tasks_per_slot: tasks_per_slot(jobspec),
            runs_brokers: jobspec.tasks.iter().any(Task::is_broker),
            retry: RetryPolicy::of(system),
        };
        summary.ntasks = match (summary.tasks_per_node, summary.tasks_per_core) {
            (Some(each), _) => summary.nnodes.map(|nodes| nodes.saturating_mul(each)),
            (_, Some(each)) => summary.ncores.map(|cores| cores.saturating_mul(each)),
            _ => jobspec
                .tasks
                .iter()
                .try_fold(0u64, |sum, task| Some(sum.saturating_add(task_count(resources, task)?))),
        };
        summary
    }

    /// The number of tasks, once the job has been given so many nodes, cores and slots (R's `nslots`).
    pub fn tasks_given(&self, nodes: u64, cores: u64, slots: Option<u64>) -> Option<u64> {
        let by_node = self.tasks_per_node.map(|each| each.saturating_mul(nodes));
        let by_slot = self
            .tasks_per_slot
            .zip(slots)
            .map(|(each, slots)| each.saturating_mul(slots));
        by_node
            .or(self.tasks_per_core.map(|each| each.saturating_mul(cores)))
            .or(self.ntasks)
            .or(by_slot)
    }
}
