// SPDX-License-Identifier: MPL-2.0
//! The two switches of each queue (RFC 33): *enabled* queues accept jobs, and *started* ones schedule them. This file
//! also serves `flux queue drain` and `flux queue idle`.
//!
//! The switches are stored under flux-core's key and in its form, so a dump carries them between the two.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_jobspec::policy::Policies;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{
    AllocCounts, AllocQuery, Drain, Hold, Idle, Idled, QueueEnable, QueueList, QueueNames, QueueStart, QueueState,
    QueueStatus,
};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Empty, Error, Sender};
use serde::{Deserialize, Serialize};

use super::{Cx, JobManager, Topics, stored};

pub(super) const CHECKPOINT_KEY: &str = "checkpoint.job-manager";

/// The anonymous queue goes by this name here, which no other can have.
const ANONYMOUS: &str = "";

/// The state that outlives the job manager, besides the jobs.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ManagerCheckpoint {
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
    stop_reason: Option<Arc<str>>,
}

struct QueueEntry {
    parent: Option<String>,
    now: Switches,
    /// The switches as they are saved for a restart. A change with `nocheckpoint` is not among them.
    saved: Switches,
}

#[derive(Default)]
pub(super) struct Queues {
    by_name: BTreeMap<String, QueueEntry>,
    /// In recovery mode, the saved switches of queues that are not configured.
    unconfigured: Vec<Switches>,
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
        let named = policies
            .named()
            .iter()
            .map(|(name, queue)| (name.clone(), queue.parent.clone()));
        let anonymous = policies.named().is_empty().then(|| (ANONYMOUS.to_owned(), None));
        let mut old = std::mem::take(&mut self.by_name);
        for (name, parent) in named.chain(anonymous) {
            let start = name == ANONYMOUS;
            let fresh = Switches {
                name: name.clone(),
                enable: true,
                disable_reason: None,
                start,
                stop_reason: None,
            };
            let (now, saved) = old
                .remove(&name)
                .map_or((fresh.clone(), fresh), |queue| (queue.now, queue.saved));
            self.by_name.insert(name, QueueEntry { parent, now, saved });
        }
    }

    /// Restores the switches from a checkpoint. With `stop`, the queues that were started are stopped.
    pub fn restore(&mut self, checkpoint: ManagerCheckpoint, stop: bool) {
        for mut saved in checkpoint.queue {
            if stop && saved.start {
                saved.start = false;
                saved.stop_reason = Some("Automatically stopped due to restart".into());
            }
            if let Some(queue) = self.by_name.get_mut(&saved.name) {
                queue.now = saved.clone();
                queue.saved = saved;
            }
        }
    }

    /// Keeps a checkpoint's switches for queues that are not configured, so that the next checkpoint has them too.
    pub fn preserve_unconfigured(&mut self, checkpoint: &ManagerCheckpoint) {
        let others = checkpoint
            .queue
            .iter()
            .filter(|saved| !self.by_name.contains_key(&saved.name));
        self.unconfigured = others.cloned().collect();
    }

    /// Why the jobs of a queue are not offered to the scheduler, if they are not.
    pub fn hold(&self, name: Option<&str>) -> Option<Hold> {
        match self.by_name.get(name.unwrap_or(ANONYMOUS)) {
            None => Some(Hold::QueueRemoved),
            Some(queue) if !queue.now.start => Some(Hold::QueueStopped(queue.now.stop_reason.clone())),
            Some(queue) => self.hold(Some(queue.parent.as_deref()?)),
        }
    }

    pub fn check_enabled(&self, name: Option<&str>) -> Result<(), Error> {
        let Some(QueueEntry { now, .. }) = self
            .by_name
            .get(name.unwrap_or(ANONYMOUS))
            .filter(|queue| !queue.now.enable)
        else {
            return Ok(());
        };
        let to = name.map(|name| format!(" to {name}")).unwrap_or_default();
        let reason = now.disable_reason.as_deref().unwrap_or("no reason was given");
        Err(Error::invalid(format_args!("job submission{to} is disabled: {reason}")))
    }

    /// The state of a queue that is configured.
    fn state(&self, name: Option<&str>, has_scheduler: bool) -> QueueState {
        let QueueEntry { parent, now, .. } = &self.by_name[name.unwrap_or(ANONYMOUS)];
        let obstacle = match parent {
            _ if !now.start => None,
            _ if !has_scheduler => Some(("scheduler", "Scheduler is offline".to_owned())),
            Some(parent) if !self.by_name[parent].now.start => {
                Some(("parent", format!("parent queue '{parent}' is stopped")))
            }
            _ => None,
        };
        let (blocked, reason) = obstacle.unzip();
        QueueState {
            enable: now.enable,
            disable_reason: now.disable_reason.clone(),
            start: now.start && blocked.is_none(),
            stop_reason: reason.or_else(|| now.stop_reason.as_deref().map(str::to_owned)),
            blocked: blocked.map(str::to_owned),
            parent: parent.clone(),
        }
    }

    /// Changes the switches of one queue, or of all if there is no `name`.
    fn switch(&mut self, name: Option<&str>, until_restart: bool, change: impl Fn(&mut Switches)) {
        for (_, queue) in self
            .by_name
            .iter_mut()
            .filter(|(own, _)| name.is_none_or(|name| name == *own))
        {
            change(&mut queue.now);
            if !until_restart {
                change(&mut queue.saved);
            }
        }
    }

    /// Stops each queue that is started, until it is started again.
    pub fn stop_all(&mut self, reason: &str) {
        for queue in self.by_name.values_mut().filter(|queue| queue.now.start) {
            queue.now.start = false;
            queue.now.stop_reason = Some(reason.into());
            queue.saved = queue.now.clone();
        }
    }

    fn checkpoint(&self, max_jobid: JobId) -> ManagerCheckpoint {
        let configured = self.by_name.values().map(|queue| &queue.saved);
        ManagerCheckpoint {
            version: 1,
            max_jobid,
            queue: self.unconfigured.iter().chain(configured).cloned().collect(),
        }
    }

    /// Answers `flux queue drain` if no job is active, and `flux queue idle` if none runs.
    pub fn answer_waiters(&mut self, active_jobs: usize, is_idle: bool, cx: &mut Cx) {
        if active_jobs == 0 {
            for caller in self.draining.drain(..) {
                cx.reply(&caller, Empty);
            }
        }
        if is_idle {
            for caller in self.idling.drain(..) {
                cx.reply(&caller, Idled { pending: active_jobs });
            }
        }
    }

    pub fn is_drain_awaited(&self) -> bool {
        !self.draining.is_empty()
    }

    pub fn fail_drains(&mut self, error: &Error, cx: &mut Cx) {
        for caller in self.draining.drain(..) {
            cx.reject(&caller, error.clone());
        }
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.draining.retain(|caller| caller.sender() != sender);
        self.idling.retain(|caller| caller.sender() != sender);
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Anyone, |manager, QueueList, _, _| {
        Ok(QueueNames {
            queues: manager.settings.policies.named().keys().cloned().collect(),
        })
    });
    topics.query(Access::Anyone, |manager, QueueStatus { name }, _, _| {
        manager
            .settings
            .policies
            .queue(name.as_deref())
            .map_err(Error::invalid)?;
        Ok(manager.queues.state(name.as_deref(), manager.scheduler.is_ready()))
    });
    topics.query(Access::Unconfined, |manager, AllocQuery, _, _| {
        let (queue_length, alloc_pending) = (manager.scheduler.queued(), manager.scheduler.unanswered());
        Ok(AllocCounts {
            queue_length,
            alloc_pending,
            running: manager.jobs.running(),
        })
    });
    topics.command(
        Access::Owner,
        |manager,
         QueueEnable {
             name,
             all,
             enable,
             reason,
             nocheckpoint,
         },
         _,
         _| {
            if !enable && reason.is_none() {
                return Err(Error::invalid("a queue can be disabled only with a reason"));
            }
            check_choice(&manager.settings.policies, name.as_deref(), all)?;
            manager.queues.switch(name.as_deref(), nocheckpoint, |switches| {
                switches.enable = enable;
                switches.disable_reason = reason.clone().filter(|_| !enable);
            });
            save_checkpoint(manager);
            Ok(Empty)
        },
    );
    topics.command(
        Access::Owner,
        |manager,
         QueueStart {
             name,
             all,
             start,
             reason,
             nocheckpoint,
         },
         _,
         cx| {
            check_choice(&manager.settings.policies, name.as_deref(), all)?;
            manager.queues.switch(name.as_deref(), nocheckpoint, |switches| {
                switches.start = start;
                switches.stop_reason = reason.as_deref().filter(|_| !start).map(Arc::from);
            });
            save_checkpoint(manager);
            manager.review_requests(cx);
            Ok(Empty)
        },
    );
    topics.defer(Access::Unconfined, |manager, Drain, caller, _| {
        manager.queues.draining.push(caller.clone());
        Ok(())
    });
    topics.defer(Access::Unconfined, |manager, Idle, caller, _| {
        manager.queues.idling.push(caller.clone());
        Ok(())
    });
}

/// Checks that a request names a queue that exists, or all of them.
fn check_choice(policies: &Policies, name: Option<&str>, all: bool) -> Result<(), Error> {
    if name.is_some() || !all {
        let hint = if name.is_none() { ", or use --all" } else { "" };
        policies
            .queue(name)
            .map_err(|error| Error::invalid(format_args!("{error}{hint}")))?;
    }
    Ok(())
}

pub(super) fn save_checkpoint(manager: &mut JobManager) {
    let checkpoint = manager.queues.checkpoint(manager.jobs.max_id());
    manager
        .commits
        .add_op(Op::put(CHECKPOINT_KEY, stored::to_json(&checkpoint)));
}
