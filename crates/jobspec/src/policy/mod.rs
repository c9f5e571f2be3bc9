// SPDX-License-Identifier: MPL-2.0
//! A site's queues, with their defaults, limits and access (RFC 33).
//!
//! Each key of a queue's policy comes from the first of these that sets it: the queue, its parent, `[policy]`.

mod limits;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_resource::Constraint;
pub use limits::{Bounds, Excess, Limits, Size};
pub use tables::{PolicyTable, QueueTable};

use crate::shell_options::PtyOptions;
use crate::{Demand, Object, System};

/// Queues that cannot be configured, or a queue that does not exist.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    /// The key is wrong, for this reason.
    #[error("configuration: {0}: {1}")]
    Config(String, String),
    /// No queue has this name. The second field lists those that there are.
    #[error("there is no queue {0:?}: choose one of {1}")]
    UnknownQueue(String, String),
    /// A queue was named, but there is only the anonymous one.
    #[error("there is no queue {0:?}: this instance has no named queues")]
    NoNamedQueues(String),
    /// No queue was named, though there are these.
    #[error("a queue must be named: choose one of {0}")]
    QueueRequired(String),
}

/// The policy of one queue, including the keys that it inherits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    /// The queue whose resources and scheduling this one shares, if it is virtual.
    pub parent: Option<String>,
    /// Which nodes its jobs may use.
    pub requires: Constraint,
    /// The time limit of a job that has none.
    pub default_duration: Option<Duration>,
    /// Whether a job that does not say otherwise gets `--requeue`.
    pub default_requeue: bool,
    /// The limits on a job's time and size.
    pub limits: Limits,
    /// Who may submit, unless everyone may.
    pub access: Option<Admitted>,
    /// Settings that only the scheduler understands.
    pub scheduler: Object,
}

impl Queue {
    /// Gives a job this queue's default for `requeue`, in place of another queue's. A choice of its user stays. Says
    /// whether anything changed.
    pub fn apply_requeue_default(&self, system: &mut System) -> bool {
        let before = (system.requeue, system.queue_requeue);
        if system.queue_requeue.take() == Some(true) {
            system.requeue = None;
        }
        // An interactive session is of no use once its user has lost it, so it is requeued only on request.
        let is_interactive = || {
            let pty = system.shell.options.get("pty").cloned();
            pty.and_then(|pty| PtyOptions::try_from(pty).ok())
                .is_some_and(|pty| pty.interactive)
        };
        if self.default_requeue && system.requeue.is_none() && !is_interactive() {
            system.requeue = Some(true);
            system.queue_requeue = Some(true);
        }
        before != (system.requeue, system.queue_requeue)
    }
}

/// The users of a queue: those who are named, and the members of the groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Admitted {
    /// Login names.
    pub users: Vec<String>,
    /// Names of groups.
    pub groups: Vec<String>,
}

/// Every queue of an instance: named ones, or else the anonymous one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policies {
    anonymous: Queue,
    named: BTreeMap<String, Queue>,
    default_queue: Option<String>,
}

impl Policies {
    /// Checks and joins the tables `[policy]` and `[queues]`.
    pub fn new(general: PolicyTable, queues: BTreeMap<String, QueueTable>) -> Result<Policies, PolicyError> {
        let anonymous = general
            .resolve()
            .map_err(|cause| PolicyError::Config("policy".into(), cause))?;
        let resolve = |(name, table): (&String, _)| match resolve_queue(name, table, &general, &queues) {
            Ok(queue) => Ok((name.clone(), queue)),
            Err(cause) => Err(PolicyError::Config(format!("queues.{name}"), cause)),
        };
        let named = queues.iter().map(resolve).collect::<Result<_, _>>()?;
        let policies = Policies {
            anonymous,
            named,
            default_queue: general.default_queue().map(str::to_owned),
        };
        if let Some(name) = policies.default_queue() {
            let key = "policy.jobspec.defaults.system.queue";
            policies
                .queue(Some(name))
                .map_err(|error| PolicyError::Config(key.into(), error.to_string()))?;
        }
        Ok(policies)
    }

    /// The named queues, in order of name. There are none if the instance has the anonymous one.
    pub fn named(&self) -> &BTreeMap<String, Queue> {
        &self.named
    }

    /// The queue of a job that names none.
    pub fn default_queue(&self) -> Option<&str> {
        self.default_queue.as_deref()
    }

    /// The queue of this name, or the anonymous one.
    pub fn queue(&self, name: Option<&str>) -> Result<&Queue, PolicyError> {
        let choices = || self.named.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        match name {
            None if self.named.is_empty() => Ok(&self.anonymous),
            None => Err(PolicyError::QueueRequired(choices())),
            Some(name) if self.named.is_empty() => Err(PolicyError::NoNamedQueues(name.to_owned())),
            Some(name) => self
                .named
                .get(name)
                .ok_or_else(|| PolicyError::UnknownQueue(name.to_owned(), choices())),
        }
    }

    /// Gives a new job its queue, and that queue's defaults and constraints. Says whether anything changed.
    pub fn apply_defaults(&self, system: &mut System) -> Result<bool, PolicyError> {
        let mut changed = system.queue.is_none() && self.default_queue.is_some();
        if changed {
            system.queue.clone_from(&self.default_queue);
        }
        let queue = self.queue(system.queue.as_deref())?;
        if let Some(duration) = queue.default_duration.filter(|_| system.duration.unwrap_or(0.0) == 0.0) {
            system.duration = Some(duration.as_secs_f64());
            changed = true;
        }
        changed |= queue.apply_requeue_default(system);
        system.constraints = std::mem::take(&mut system.constraints).and(queue.requires.clone());
        // The queue's part is recorded so that it can be replaced later. A submitter's own value must not stay.
        let is_recorded = system.queue.is_some() && !system.constraints.is_any();
        changed |= is_recorded || system.queue_constraints.is_some();
        system.queue_constraints = is_recorded.then(|| queue.requires.clone());
        Ok(changed)
    }

    /// A job's constraints without those that its queue added.
    pub fn own_constraints(&self, demand: &Demand) -> Constraint {
        // A job that was stored without the record is taken to have its queue's present requirements.
        let present = self.queue(demand.queue.as_deref()).ok().map(|queue| &queue.requires);
        let Some(added) = demand
            .queue_constraints
            .as_ref()
            .or(present)
            .filter(|added| !added.is_any())
        else {
            return demand.constraints.clone();
        };
        let mut conditions = demand.constraints.conditions();
        for required in added.conditions() {
            if let Some(position) = conditions.iter().rposition(|condition| *condition == required) {
                conditions.remove(position);
            }
        }
        conditions.into_iter().fold(Constraint::Any, Constraint::and)
    }

    /// The demand with the present requirements of `queue` in place of those that its own queue added.
    pub fn in_queue(&self, demand: &Demand, queue: &str) -> Result<Demand, PolicyError> {
        let requires = &self.queue(Some(queue))?.requires;
        Ok(Demand {
            constraints: self.own_constraints(demand).and(requires.clone()),
            queue: Some(queue.to_owned()),
            queue_constraints: Some(requires.clone()),
            ..demand.clone()
        })
    }

    /// The demand with its queue's present requirements, unless it has them already or the queue has gone.
    pub fn refreshed(&self, demand: &Demand) -> Option<Demand> {
        let name = demand.queue.as_deref()?;
        let requires = &self.named.get(name)?.requires;
        let is_current = match &demand.queue_constraints {
            Some(added) => added == requires,
            None => demand.constraints.is_any() && requires.is_any(),
        };
        if is_current {
            None
        } else {
            self.in_queue(demand, name).ok()
        }
    }
}

fn resolve_queue(
    name: &str,
    table: &QueueTable,
    general: &PolicyTable,
    queues: &BTreeMap<String, QueueTable>,
) -> Result<Queue, String> {
    if name.is_empty() || name.contains(|c: char| c == ',' || c.is_whitespace() || c.is_control()) {
        return Err("the name of a queue must not be empty, or hold commas or blanks".into());
    }
    if table.policy.default_queue().is_some() {
        return Err("the default queue is set in [policy], not in a queue's own policy".into());
    }
    let Some(parent_name) = &table.parent else {
        return Ok(Queue {
            requires: requirements(table)?,
            ..table.policy.over(general).resolve()?
        });
    };
    let parent = queues
        .get(parent_name)
        .ok_or_else(|| format!("its parent {parent_name:?} is not a queue"))?;
    if parent.parent.is_some() {
        return Err(format!("its parent {parent_name:?} is itself a virtual queue"));
    }
    if table.requires.is_some() || table.hosts.is_some() || !table.policy.scheduler.is_empty() {
        return Err("a virtual queue takes requires, hosts and policy.scheduler from its parent".into());
    }
    let queue = table.policy.over(&parent.policy.over(general)).resolve()?;
    Ok(Queue {
        parent: table.parent.clone(),
        requires: requirements(parent)?,
        ..queue
    })
}

fn requirements(table: &QueueTable) -> Result<Constraint, String> {
    match (table.requires.as_deref(), table.hosts.as_deref()) {
        (Some(_), Some(_)) => Err("requires and hosts exclude each other".into()),
        (None | Some([]), None) | (None, Some("all")) => Ok(Constraint::Any),
        (None, Some("")) => Err("hosts: the list is empty".into()),
        (None, Some(hosts)) => hosts
            .parse()
            .map(|hosts| Constraint::Hostlist(vec![hosts]))
            .map_err(|error| format!("hosts: {error}")),
        (Some(names), None) => Constraint::properties(names.to_vec()).map_err(|error| format!("requires: {error}")),
    }
}
