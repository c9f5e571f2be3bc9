// SPDX-License-Identifier: MPL-2.0
//! The service `shell-relay`, on every rank: it carries orders from the execution service down the tree to the shell
//! hosts, and their notices back up, so that no broker does work for more than its own children.
//!
//! [`Junction`] routes and merges, `host` starts or finds the shell host, and `lease` renews the leases of its tasks.

mod host;
mod junction;
mod lease;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_service::{Access, Caller, Context, Hosted, Methods, ModuleSpec, PhaseStatus, Ranks, Service, Setup};
use ferroflux_wire::proto::broker::{KeepJobs, RESUMABLE};
use ferroflux_wire::proto::shell::{
    Contribution, FollowNotices, HostSettings, Notice, Notices, Orders, PauseNotices, SaveExecState, StepEvent,
    StepPhase, TakeExecState, WatchRelay,
};
use ferroflux_wire::{Errno, Error, Json, Raw, Sender};
use host::Host;
use junction::Junction;
use lease::RenewedLeases;
#[cfg(test)]
pub(crate) use lease::renewal_period;

/// The module. It holds the connection to the host of its rank, so it can't be reloaded.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    permanent: true,
    in_recovery: false,
    ..ModuleSpec::new("shell-relay", |setup| Ok(Hosted::boxed(Relay::new(setup)?)))
};

/// How long a broker that stops waits for its host to exit.
const HOST_TIMEOUT: Duration = Duration::from_secs(10);

struct Relay {
    rank: Rank,
    parent: Option<Rank>,
    junction: Junction,
    /// The children whose loss will be noticed.
    watched: BTreeSet<Rank>,
    leases: RenewedLeases,
    is_resumable: bool,
    host_settings: String,
    host: Option<Host>,
    hosts_started: u64,
    /// How many helpers are killing the processes that dead hosts have left.
    sweeps: u32,
    /// Whether the host has failed to start, which is logged once.
    is_host_failing: bool,
    state: RelayState,
    /// Whether the host is to run on when the broker ends.
    keeps_jobs: bool,
    /// On rank 0, the execution service and the state that its predecessor left for it.
    exec: Option<Caller<FollowNotices>>,
    deposit: Raw,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RelayState {
    Serving,
    /// It waits for a host that is starting, so that it can be dismissed.
    Quiescing,
    Quiet,
    /// It waits for the host to exit.
    Stopping,
}

impl Relay {
    fn new(setup: &Setup) -> Result<Relay, Error> {
        let attribute = |name| setup.attributes.get(name).map_or("", String::as_str);
        let settings = HostSettings {
            rank: setup.rank,
            rundir: setup.rundir.clone(),
            jobid_path: attribute("jobid-path").trim_end_matches('/').to_owned(),
            enclosing_job: setup.enclosing_job,
            instance_level: attribute("instance-level").parse().unwrap_or(0),
            is_resumable: setup.attributes.contains_key(RESUMABLE),
        };
        let host_settings =
            serde_json::to_string(&settings).map_err(|error| Error::invalid(error).context("the run directory"))?;
        Ok(Relay {
            rank: setup.rank,
            parent: setup.tree.parent(setup.rank),
            junction: Junction::new(setup.rank, setup.tree.clone()),
            watched: BTreeSet::new(),
            leases: RenewedLeases::new(setup.rank, setup.tree.parent(setup.rank)),
            is_resumable: settings.is_resumable,
            host_settings,
            host: None,
            hosts_started: 0,
            sweeps: 0,
            is_host_failing: false,
            state: RelayState::Serving,
            keeps_jobs: false,
            exec: None,
            deposit: Raw::default(),
        })
    }

    /// Ends a phase that waits for the host, if the host has connected or exited.
    fn check_host(&mut self, cx: &mut Context<Self>) {
        match self.state {
            RelayState::Quiescing if self.host.as_ref().is_none_or(|host| host.follower.is_some()) => {
                self.finish_quiesce(cx)
            }
            RelayState::Stopping if self.host.is_none() => cx.done(),
            _ => {}
        }
    }

    fn finish_quiesce(&mut self, cx: &mut Context<Self>) {
        if self.state == RelayState::Quiescing {
            self.state = RelayState::Quiet;
            cx.done();
        }
    }

    fn watch(&mut self, child: Rank, cx: &mut Context<Self>) {
        if self.watched.insert(child) {
            cx.to(child).call(WatchRelay, move |relay, _, _| {
                relay.watched.remove(&child);
                if relay.is_resumable {
                    relay.junction.miss_child(child);
                } else {
                    relay.junction.lose_child(child);
                }
            });
        }
    }

    fn on_notice(&mut self, notice: Notice, cx: &mut Context<Self>) {
        match &notice.news {
            StepEvent::Here { rank, .. } => {
                if let Some(child) = self.junction.child_toward(*rank) {
                    self.watch(child, cx);
                }
            }
            StepEvent::Reached(StepPhase::Finished, Contribution { ranks, .. }) | StepEvent::Lost { ranks, .. }
                if ranks.contains(self.rank.0) =>
            {
                self.leases.end(notice.step);
            }
            _ => {}
        }
        self.junction.notice(notice);
    }
}

impl Service for Relay {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, |relay: &mut Relay, Orders(orders), _, _| {
            for order in orders {
                relay.junction.order(order);
            }
            Ok(())
        });
        methods.defer(Access::Owner, |relay: &mut Relay, Notices(notices), _, cx| {
            for notice in notices {
                relay.on_notice(notice, cx);
            }
            Ok(())
        });
        methods.event(|relay: &mut Relay, KeepJobs, _| relay.keeps_jobs = true);
        methods.defer(Access::Owner, |_, WatchRelay, _, _| Ok(()));
        methods.defer(Access::Owner, Relay::follow);
        methods.defer(
            Access::Owner,
            |relay: &mut Relay, FollowNotices, caller, _| match relay.exec {
                Some(_) => Err(Error::new(Errno::EBUSY, "another execution service is running")),
                None => {
                    relay.exec = Some(caller.clone());
                    Ok(())
                }
            },
        );
        methods.defer(Access::Owner, |relay: &mut Relay, PauseNotices, _, cx| {
            if let Some(exec) = relay.exec.take() {
                cx.end(&exec);
            }
            Ok(())
        });
        methods.defer(Access::Owner, |relay: &mut Relay, SaveExecState(jobs), _, _| {
            relay.deposit = Raw(jobs);
            Ok(())
        });
        methods.answer(Access::Owner, |relay: &mut Relay, TakeExecState, _, _| {
            Ok(mem::take(&mut relay.deposit))
        });
        lease::methods(methods);
    }

    fn start(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        if self.is_resumable {
            self.start_host(cx);
        }
        PhaseStatus::Done
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Context<Self>) {
        self.on_disconnect(sender, cx);
        self.exec.take_if(|exec| exec.sender() == sender);
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        for (child, orders) in self.junction.take_child_orders() {
            self.watch(child, cx);
            cx.to(child).send(Orders(orders));
        }
        self.flush_host(cx);
        match (self.parent, &self.exec) {
            // The jobs of a dead host may run again once rank 0 hears of it, so their last processes must be gone.
            _ if self.sweeps > 0 || !self.junction.has_notices() => {}
            (Some(parent), _) => cx.to(parent).send(Notices(self.junction.take_notices())),
            (None, Some(exec)) => cx.reply(exec, Notices(self.junction.take_notices())),
            (None, None) => {}
        }
    }

    fn quiesce(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        self.state = RelayState::Quiescing;
        cx.after(HOST_TIMEOUT, Relay::finish_quiesce);
        self.check_host(cx);
        PhaseStatus::Later
    }

    /// Has the host end its tasks and exit, unless they are to run on. Its directories are gone before the
    /// broker's is removed.
    fn stop(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        self.state = RelayState::Stopping;
        let Some(host) = self
            .host
            .as_mut()
            .filter(|_| !self.keeps_jobs)
            .and_then(|host| host.follower.take())
        else {
            return PhaseStatus::Done;
        };
        cx.end(&host);
        cx.after(HOST_TIMEOUT, |_, cx| cx.done());
        PhaseStatus::Later
    }

    fn stats(&self) -> Json {
        serde_json::json!({"steps": self.junction.step_count(), "host-pid": self.host.as_ref().and_then(|host| host.pid)})
    }
}
