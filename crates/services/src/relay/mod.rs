// SPDX-License-Identifier: MPL-2.0
//! The service `shell-relay`, on every rank: it carries orders from the execution service down the tree to the shell
//! hosts, and their notices back up, so that no broker does work for more than its own children.
//!
//! [`Junction`] decides what goes where, and `host` starts or finds the shell host.

mod host;
mod junction;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_service::{Access, Caller, Context, Hosted, Methods, ModuleSpec, Ranks, Service, Setup, Step};
use ferroflux_wire::proto::broker::{KeepJobs, RESUMABLE};
use ferroflux_wire::proto::shell::{
    Deposit, FollowNotices, HostSettings, News, Notice, Notices, Orders, PauseNotices, WatchRelay, Withdraw,
};
use ferroflux_wire::{Errno, Error, Json, Raw, Sender};
use host::Host;
use junction::Junction;

/// The module. It holds the tie to the host of its rank, so it can't be reloaded.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    permanent: true,
    in_recovery: false,
    ..ModuleSpec::new("shell-relay", |setup| Ok(Hosted::boxed(Relay::new(setup)?)))
};

/// How long a broker that stops waits for its host to exit.
const HOST_PATIENCE: Duration = Duration::from_secs(10);

struct Relay {
    rank: Rank,
    parent: Option<Rank>,
    junction: Junction,
    /// The children whose loss will be noticed.
    watched: BTreeSet<Rank>,
    is_resumable: bool,
    host_settings: String,
    host: Option<Host>,
    hosts_started: u64,
    /// Whether the host has failed to start, which is logged once.
    is_host_failing: bool,
    life: Life,
    /// Whether the host is to run on when the broker ends.
    keeps_jobs: bool,
    /// On rank 0, the execution service and what its predecessor left for it.
    exec: Option<Caller<FollowNotices>>,
    deposit: Raw,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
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
            is_resumable: settings.is_resumable,
            host_settings,
            host: None,
            hosts_started: 0,
            is_host_failing: false,
            life: Life::Serving,
            keeps_jobs: false,
            exec: None,
            deposit: Raw::default(),
        })
    }

    /// Ends a wait for the host, if that has done its part.
    fn check_host(&mut self, cx: &mut Context<Self>) {
        match self.life {
            Life::Quiescing if self.host.as_ref().is_none_or(|host| host.follower.is_some()) => self.be_quiet(cx),
            Life::Stopping if self.host.is_none() => cx.done(),
            _ => {}
        }
    }

    fn be_quiet(&mut self, cx: &mut Context<Self>) {
        if self.life == Life::Quiescing {
            self.life = Life::Quiet;
            cx.done();
        }
    }

    fn watch(&mut self, child: Rank, cx: &mut Context<Self>) {
        if self.watched.insert(child) {
            cx.to(child).call(WatchRelay, move |relay, _, _| {
                relay.watched.remove(&child);
                match relay.is_resumable {
                    true => relay.junction.miss_child(child),
                    false => relay.junction.lose_child(child),
                }
            });
        }
    }

    fn hear(&mut self, notice: Notice, cx: &mut Context<Self>) {
        if let News::Here { rank, .. } = notice.news {
            self.junction.child_toward(rank).into_iter().for_each(|child| self.watch(child, cx));
        }
        self.junction.notice(notice);
    }
}

impl Service for Relay {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, |relay: &mut Relay, Orders(orders), _, _| {
            orders.into_iter().for_each(|order| relay.junction.order(order));
            Ok(())
        });
        methods.defer(Access::Owner, |relay: &mut Relay, Notices(notices), _, cx| {
            notices.into_iter().for_each(|notice| relay.hear(notice, cx));
            Ok(())
        });
        methods.event(|relay: &mut Relay, KeepJobs, _| relay.keeps_jobs = true);
        methods.defer(Access::Owner, |_, WatchRelay, _, _| Ok(()));
        methods.defer(Access::Owner, Relay::follow);
        methods.defer(Access::Owner, |relay: &mut Relay, FollowNotices, caller, _| match relay.exec {
            Some(_) => Err(Error::new(Errno::EBUSY, "another execution service is running")),
            None => {
                relay.exec = Some(caller.clone());
                Ok(())
            }
        });
        methods.defer(Access::Owner, |relay: &mut Relay, PauseNotices, _, cx| {
            relay.exec.take().iter().for_each(|exec| cx.end(exec));
            Ok(())
        });
        methods.defer(Access::Owner, |relay: &mut Relay, Deposit(jobs), _, _| {
            relay.deposit = Raw(jobs);
            Ok(())
        });
        methods.answer(Access::Owner, |relay: &mut Relay, Withdraw, _, _| Ok(mem::take(&mut relay.deposit)));
    }

    fn start(&mut self, cx: &mut Context<Self>) -> Step {
        if self.is_resumable {
            self.start_host(cx);
        }
        Step::Done
    }

    fn disconnect(&mut self, sender: &Sender, cx: &mut Context<Self>) {
        self.miss_follower(sender, cx);
        self.exec.take_if(|exec| exec.sender() == sender);
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        for (child, orders) in self.junction.take_child_orders() {
            self.watch(child, cx);
            cx.to(child).send(Orders(orders));
        }
        self.flush_host(cx);
        match (self.parent, &self.exec) {
            _ if !self.junction.has_notices() => {}
            (Some(parent), _) => cx.to(parent).send(Notices(self.junction.take_notices())),
            (None, Some(exec)) => cx.reply(exec, Notices(self.junction.take_notices())),
            (None, None) => {}
        }
    }

    fn quiesce(&mut self, cx: &mut Context<Self>) -> Step {
        self.life = Life::Quiescing;
        cx.after(HOST_PATIENCE, Relay::be_quiet);
        self.check_host(cx);
        Step::Later
    }

    /// Has the host end its tasks and exit, unless they are to run on. Its directories are gone before the
    /// broker's is removed.
    fn stop(&mut self, cx: &mut Context<Self>) -> Step {
        self.life = Life::Stopping;
        let Some(host) = self.host.as_mut().filter(|_| !self.keeps_jobs).and_then(|host| host.follower.take()) else {
            return Step::Done;
        };
        cx.end(&host);
        cx.after(HOST_PATIENCE, |_, cx| cx.done());
        Step::Later
    }

    fn stats(&self) -> Json {
        serde_json::json!({"steps": self.junction.step_count(), "host-pid": self.host.as_ref().and_then(|host| host.pid)})
    }
}
