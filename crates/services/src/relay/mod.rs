// SPDX-License-Identifier: MPL-2.0
//! The service `shell-relay`, on every rank: it carries orders from the execution service down the tree to the shell
//! hosts, and their notices back up, so that no broker does work for more than its own children.
//!
//! It starts this broker's host when the first order for it comes. [`Junction`] decides what goes where.

mod junction;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use ferroflux_broker::{Access, Caller, Context, Hosted, Methods, ModuleSpec, Ranks, Service, Setup, Step};
use ferroflux_format::Rank;
use ferroflux_wire::job::WaitStatus;
use ferroflux_wire::proto::broker::{Helper, HelperStart};
use ferroflux_wire::proto::shell::{
    Deposit, FollowNotices, FollowOrders, HostSettings, Loss, Notices, Orders, PauseNotices, WatchRelay, Withdraw,
};
use ferroflux_wire::{Errno, Error, Json, Raw, Sender};
use junction::Junction;

/// The module. The tasks of its rank live only as long as it does, so it can't be reloaded.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    permanent: true,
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
    host_settings: String,
    host: Option<Host>,
    /// On rank 0, the execution service and what its predecessor left for it.
    exec: Option<Caller<FollowNotices>>,
    deposit: Raw,
}

/// A host that has been asked for.
#[derive(Default)]
struct Host {
    pid: Option<u32>,
    follower: Option<Caller<FollowOrders>>,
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
        };
        Ok(Relay {
            rank: setup.rank,
            parent: setup.tree.parent(setup.rank),
            junction: Junction::new(setup.rank, setup.tree.clone()),
            watched: BTreeSet::new(),
            host_settings: serde_json::to_string(&settings)
                .map_err(|error| Error::invalid(error).context("the run directory"))?,
            host: None,
            exec: None,
            deposit: Raw::default(),
        })
    }

    fn follow(&mut self, _: FollowOrders, caller: &Caller<FollowOrders>, _: &mut Context<Self>) -> Result<(), Error> {
        match &mut self.host {
            Some(Host { follower: follower @ None, .. }) => *follower = Some(caller.clone()),
            _ => return Err(Error::new(Errno::EBUSY, "this broker is not waiting for a shell host")),
        }
        Ok(())
    }

    fn start_host(&mut self, cx: &mut Context<Self>) {
        self.host = Some(Host::default());
        let arguments = vec![HostSettings::COMMAND.to_owned(), self.host_settings.clone()];
        cx.stream(HelperStart { program: None, arguments }, |relay, helper, cx| match helper {
            Ok(Helper::Started { pid }) => relay.host.iter_mut().for_each(|host| host.pid = Some(pid)),
            Ok(Helper::Exited { status }) => {
                // A host that was killed has taken its tasks along, but not what they started.
                if let Some(pid) = relay.host.as_ref().and_then(|host| host.pid).filter(|_| status != 0) {
                    let arguments = [HostSettings::COMMAND, HostSettings::SWEEP, &pid.to_string()].map(String::from);
                    cx.stream(HelperStart { program: None, arguments: arguments.into() }, |_, _, _| {});
                }
                relay.lose_host(format!("the shell host {}", WaitStatus(status)), cx);
            }
            Err(error) if error.is_end() => {}
            Err(error) => relay.lose_host(format!("can't start the shell host: {error}"), cx),
        });
    }

    fn lose_host(&mut self, reason: String, cx: &mut Context<Self>) {
        self.host = None;
        self.junction.lose(self.rank, Loss::Host(reason));
        cx.done();
    }

    fn watch(&mut self, child: Rank, cx: &mut Context<Self>) {
        if self.watched.insert(child) {
            cx.to(child).call(WatchRelay, move |relay, _, _| {
                relay.watched.remove(&child);
                relay.junction.lose(child, Loss::Node);
            });
        }
    }
}

impl Service for Relay {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Owner, |relay: &mut Relay, Orders(orders), _, _| {
            orders.into_iter().for_each(|order| relay.junction.order(order));
            Ok(())
        });
        methods.defer(Access::Owner, |relay: &mut Relay, Notices(notices), _, _| {
            notices.into_iter().for_each(|notice| relay.junction.notice(notice));
            Ok(())
        });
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

    fn disconnect(&mut self, sender: &Sender, _: &mut Context<Self>) {
        self.exec.take_if(|exec| exec.sender() == sender);
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        for (child, orders) in self.junction.take_child_orders() {
            self.watch(child, cx);
            cx.to(child).send(Orders(orders));
        }
        if self.junction.has_host_orders() {
            match &self.host {
                None => self.start_host(cx),
                Some(Host { follower: None, .. }) => {}
                Some(Host { follower: Some(host), .. }) => cx.reply(host, Orders(self.junction.take_host_orders())),
            }
        }
        match (self.parent, &self.exec) {
            _ if !self.junction.has_notices() => {}
            (Some(parent), _) => cx.to(parent).send(Notices(self.junction.take_notices())),
            (None, Some(exec)) => cx.reply(exec, Notices(self.junction.take_notices())),
            (None, None) => {}
        }
    }

    /// Has the host end its tasks and exit. Its directories are gone before the broker's is removed.
    fn stop(&mut self, cx: &mut Context<Self>) -> Step {
        match self.host.as_mut().and_then(|host| host.follower.take()) {
            Some(host) => {
                cx.end(&host);
                cx.after(HOST_PATIENCE, |_, cx| cx.done());
                Step::Later
            }
            None => Step::Done,
        }
    }

    fn stats(&self) -> Json {
        let host = self.host.as_ref().and_then(|host| host.pid);
        serde_json::json!({"steps": self.junction.step_count(), "host-pid": host})
    }
}
