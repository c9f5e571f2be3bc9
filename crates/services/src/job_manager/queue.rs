// SPDX-License-Identifier: MPL-2.0
//! The switches of the queues (RFC 33): whether each takes jobs and schedules them. Also waiting for them to empty.
//!
//! The switches are kept under flux-core's key and in its form, so they travel in a dump.

use std::collections::BTreeMap;

use ferroflux_format::JobId;
use ferroflux_jobspec::policy::Policies;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{
    AllocCounts, AllocQuery, Drain, Idle, Idled, QueueEnable, QueueList, QueueNames, QueueStart, QueueState,
    QueueStatus,
};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Empty, Error, Sender};
use serde::{Deserialize, Serialize};

use super::{Cx, JobManager, Topics, record};

pub(super) const CHECKPOINT_KEY: &str = "checkpoint.job-manager";

/// The anonymous queue goes by this name here, which no other can have.
const ANONYMOUS: &str = "";

/// What outlives the job manager, besides the jobs.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Checkpoint {
    version: u32,
    pub max_jobid: JobId,
    queue: Vec<Switches>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Switches {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    enable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    disable_reason: Option<String>,
    #[serde(default)]
    start: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<String>,
}

struct Queue {
    parent: Option<String>,
    now: Switches,
    /// How a restart will find them.
    saved: Switches,
}

#[derive(Default)]
pub(super) struct Queues {
    by_name: BTreeMap<String, Queue>,
    /// The saved switches of queues that are not configured, in an instance that is only looked at.
    unconfigured: Vec<Switches>,
    /// No queue schedules, whatever its switches say.
    pub halted: bool,
    draining: Vec<Caller<Drain>>,
    idling: Vec<Caller<Idle>>,
}

impl Queues {
    pub fn new(policies: &Policies) -> Queues {
        let mut queues = Queues::default();
        queues.configure(policies);
        queues
    }

    /// Queues that remain keep their switches. A new one that has a name begins stopped.
    pub fn configure(&mut self, policies: &Policies) {
        let named = policies.named().iter().map(|(name, queue)| (name.clone(), queue.parent.clone()));
        let anonymous = policies.named().is_empty().then(|| (ANONYMOUS.to_owned(), None));
        let mut old = std::mem::take(&mut self.by_name);
        for (name, parent) in named.chain(anonymous) {
            let start = name == ANONYMOUS;
            let fresh = Switches { name: name.clone(), enable: true, disable_reason: None, start, stop_reason: None };
            let (now, saved) = old.remove(&name).map_or((fresh.clone(), fresh), |queue| (queue.now, queue.saved));
            self.by_name.insert(name, Queue { parent, now, saved });
        }
    }

    /// Takes the switches of a checkpoint, and with `stop` stops the queues that it has as started.
    pub fn restore(&mut self, checkpoint: Checkpoint, stop: bool) {
        for mut saved in checkpoint.queue {
            if stop && saved.start {
                (saved.start, saved.stop_reason) = (false, Some("Automatically stopped due to restart".to_owned()));
            }
            if let Some(queue) = self.by_name.get_mut(&saved.name) {
                (queue.now, queue.saved) = (saved.clone(), saved);
            }
        }
    }

    /// Keeps the switches that a checkpoint has for other queues than these, so that the next one has them too.
    pub fn preserve_unconfigured(&mut self, checkpoint: &Checkpoint) {
        let others = checkpoint.queue.iter().filter(|saved| !self.by_name.contains_key(&saved.name));
        self.unconfigured = others.cloned().collect();
    }

    /// Whether the jobs of a queue are offered to the scheduler. Those of one that is no longer configured are not.
    pub fn is_scheduling(&self, name: Option<&str>) -> bool {
        let queue = self.by_name.get(name.unwrap_or(ANONYMOUS)).filter(|queue| queue.now.start && !self.halted);
        queue.is_some_and(|queue| queue.parent.as_deref().is_none_or(|parent| self.is_scheduling(Some(parent))))
    }

    pub fn check_enabled(&self, name: Option<&str>) -> Result<(), Error> {
        let Some(Queue { now, .. }) = self.by_name.get(name.unwrap_or(ANONYMOUS)).filter(|queue| !queue.now.enable)
        else {
            return Ok(());
        };
        let to = name.map(|name| format!(" to {name}")).unwrap_or_default();
        let reason = now.disable_reason.as_deref().unwrap_or("no reason was given");
        Err(Error::invalid(format_args!("job submission{to} is disabled: {reason}")))
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.draining.retain(|caller| caller.sender() != sender);
        self.idling.retain(|caller| caller.sender() != sender);
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Anyone, |manager, QueueList, _, _| {
        Ok(QueueNames { queues: manager.settings.policies.named().keys().cloned().collect() })
    });
    topics.query(Access::Anyone, |manager, QueueStatus { name }, _, _| manager.queue_state(name.as_deref()));
    topics.query(Access::Unconfined, |manager, AllocQuery, _, _| {
        let (queue_length, alloc_pending) = manager.scheduler.depths();
        Ok(AllocCounts { queue_length, alloc_pending, running: manager.running })
    });
    topics.command(Access::Owner, |manager, QueueEnable { name, all, enable, reason, nocheckpoint }, _, _| {
        if !enable && reason.is_none() {
            return Err(Error::invalid("a queue can be disabled only with a reason"));
        }
        manager.switch(name.as_deref(), all, nocheckpoint, |switches| {
            (switches.enable, switches.disable_reason) = (enable, reason.clone().filter(|_| !enable));
        })
    });
    topics.command(Access::Owner, |manager, QueueStart { name, all, start, reason, nocheckpoint }, _, _| {
        manager.switch(name.as_deref(), all, nocheckpoint, |switches| {
            (switches.start, switches.stop_reason) = (start, reason.clone().filter(|_| !start));
        })?;
        manager.review_requests();
        Ok(Empty)
    });
    topics.defer(Access::Unconfined, |manager, Drain, caller, _| {
        manager.queues.draining.push(caller.clone());
        Ok(())
    });
    topics.defer(Access::Unconfined, |manager, Idle, caller, _| {
        manager.queues.idling.push(caller.clone());
        Ok(())
    });
}

impl JobManager {
    fn queue_state(&self, name: Option<&str>) -> Result<QueueState, Error> {
        self.settings.policies.queue(name).map_err(Error::invalid)?;
        let Queue { parent, now, .. } = &self.queues.by_name[name.unwrap_or(ANONYMOUS)];
        let obstacle = match parent {
            _ if !now.start => None,
            _ if !self.scheduler.is_ready() => Some(("scheduler", "Scheduler is offline".to_owned())),
            Some(parent) if !self.queues.by_name[parent].now.start => {
                Some(("parent", format!("parent queue '{parent}' is stopped")))
            }
            _ => None,
        };
        let (blocked, reason) = obstacle.unzip();
        Ok(QueueState {
            enable: now.enable,
            disable_reason: now.disable_reason.clone(),
            start: now.start && blocked.is_none(),
            stop_reason: reason.or_else(|| now.stop_reason.clone()),
            blocked: blocked.map(str::to_owned),
            parent: parent.clone(),
        })
    }

    /// Changes the switches of one queue or of all.
    fn switch(
        &mut self,
        name: Option<&str>,
        all: bool,
        until_restart: bool,
        change: impl Fn(&mut Switches),
    ) -> Result<Empty, Error> {
        if name.is_some() || !all {
            let hint = if name.is_none() { ", or use --all" } else { "" };
            self.settings.policies.queue(name).map_err(|error| Error::invalid(format_args!("{error}{hint}")))?;
        }
        for (_, queue) in self.queues.by_name.iter_mut().filter(|(own, _)| name.is_none_or(|name| name == *own)) {
            change(&mut queue.now);
            if !until_restart {
                change(&mut queue.saved);
            }
        }
        self.save_checkpoint();
        Ok(Empty)
    }

    /// Stops each queue that is started, until it is started again.
    pub(super) fn stop_all_queues(&mut self, reason: &str) {
        for queue in self.queues.by_name.values_mut().filter(|queue| queue.now.start) {
            queue.now.start = false;
            queue.now.stop_reason = Some(reason.to_owned());
            queue.saved = queue.now.clone();
        }
        self.save_checkpoint();
    }

    pub(super) fn save_checkpoint(&mut self) {
        let configured = self.queues.by_name.values().map(|queue| &queue.saved);
        let queue = self.queues.unconfigured.iter().chain(configured).cloned().collect();
        let checkpoint = Checkpoint { version: 1, max_jobid: self.intake.max_id, queue };
        self.commits.next.ops.push(Op::put(CHECKPOINT_KEY, record::to_json(&checkpoint)));
    }

    /// Whether no job runs, and none is about to.
    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.scheduler.depths().1 == 0 && self.agenda.is_empty()
    }

    pub(super) fn answer_queue_waiters(&mut self, cx: &mut Cx) {
        if self.jobs.is_empty() {
            self.queues.draining.drain(..).for_each(|caller| cx.reply(&caller, Empty));
        }
        if self.is_idle() {
            self.queues.idling.drain(..).for_each(|caller| cx.reply(&caller, Idled { pending: self.jobs.len() }));
        }
    }
}
