// SPDX-License-Identifier: MPL-2.0
//! The relay's connection to the shell host of its rank.
//!
//! The host is started when the first order for it comes. In a resumable instance it is started at once, since it may
//! have jobs from before, and it gets no order until rank 0 has welcomed it.

use std::mem;
use std::time::Duration;

use ferroflux_format::Idset;
use ferroflux_job::WaitStatus;
use ferroflux_service::{Caller, Context, Level};
use ferroflux_wire::proto::broker::{Helper, HelperStart};
use ferroflux_wire::proto::shell::{
    Action, Blame, Contribution, FollowOrders, HostSettings, Incarnation, Notice, Order, Orders, PROTOCOL, StepEvent,
    StepId, StepPhase,
};
use ferroflux_wire::{Errno, Error, Sender};

use super::{Relay, RelayState};

/// How soon a host that has failed to start is started again.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long notices wait for the sweep after a host has died.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(5);

type Cx = Context<Relay>;

/// A host that has been asked for.
#[derive(Default)]
pub(super) struct Host {
    /// Distinguishes it from earlier hosts.
    serial: u64,
    pub pid: Option<u32>,
    /// Its request for orders, once it has connected.
    pub follower: Option<Caller<FollowOrders>>,
    incarnation: Option<Incarnation>,
    is_welcome: bool,
    orders: Vec<Order>,
}

impl Relay {
    /// Starts a host, or the process that finds the one which an earlier broker has started.
    pub(super) fn start_host(&mut self, cx: &mut Cx) {
        self.hosts_started += 1;
        let (serial, mut pid) = (self.hosts_started, None);
        self.host = Some(Host {
            serial,
            is_welcome: !self.is_resumable,
            ..Host::default()
        });
        let arguments = vec![HostSettings::COMMAND.to_owned(), self.host_settings.clone()];
        cx.stream(
            HelperStart {
                program: None,
                arguments,
            },
            move |relay, helper, cx| {
                let host = relay.host.as_mut().filter(|host| host.serial == serial);
                let mut dead_session = None;
                let reason = match helper {
                    Ok(Helper::Started { pid: started }) => {
                        pid = Some(started);
                        if let Some(host) = host {
                            host.pid = pid;
                        }
                        return;
                    }
                    Ok(Helper::Exited { status }) => {
                        dead_session = pid.filter(|_| status != 0);
                        format!("the shell host {}", WaitStatus(status))
                    }
                    Err(error) if error.is_end() => return,
                    Err(error) => format!("can't start the shell host: {error}"),
                };
                if host.is_some() {
                    relay.lose_host(reason, cx);
                }
                if let Some(pid) = dead_session {
                    relay.sweep(pid, cx);
                }
            },
        );
    }

    /// Kills the processes that a dead host has left. Its tasks died with it, but their children did not.
    fn sweep(&mut self, pid: u32, cx: &mut Cx) {
        self.sweeps += 1;
        let mut timer = Some(cx.after(SWEEP_TIMEOUT, |relay, _| relay.sweeps -= 1));
        let deadline = cx.now() + SWEEP_TIMEOUT;
        let arguments = [HostSettings::COMMAND, HostSettings::SWEEP, &pid.to_string()].map(String::from);
        cx.stream(
            HelperStart {
                program: None,
                arguments: arguments.into(),
            },
            move |relay, helper, cx| {
                if let Some(timer) = timer.take_if(|_| helper.is_err() && cx.now() < deadline) {
                    cx.cancel(timer);
                    relay.sweeps -= 1;
                }
            },
        );
    }

    pub(super) fn follow(
        &mut self,
        request: FollowOrders,
        caller: &Caller<FollowOrders>,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        if !PROTOCOL.overlaps(request.versions) {
            let theirs = request.versions;
            return Err(Error::protocol(format_args!(
                "the shell host speaks protocol {theirs}, and its broker {PROTOCOL}"
            )));
        }
        let Some(host) = self.host.as_mut().filter(|host| host.follower.is_none()) else {
            return Err(Error::new(Errno::EBUSY, "this broker is not waiting for a shell host"));
        };
        host.follower = Some(caller.clone());
        host.incarnation = request.incarnation;
        self.is_host_failing = false;
        if let Some(incarnation) = request.incarnation {
            let news = StepEvent::Here {
                rank: self.rank,
                incarnation,
                attempts: request.attempts,
            };
            self.junction.notice(Notice {
                step: StepId::NODE,
                news,
            });
        }
        self.check_host(cx);
        Ok(())
    }

    /// Takes the end of a connection. A host that outlives its broker may only have lost its connection, and is looked for again.
    pub(super) fn on_disconnect(&mut self, sender: &Sender, cx: &mut Cx) {
        let follower = self.host.as_ref().and_then(|host| host.follower.as_ref());
        if self.is_resumable && follower.is_some_and(|follower| follower.sender() == sender) {
            self.lose_host("the shell host has gone".to_owned(), cx);
        }
    }

    fn lose_host(&mut self, reason: String, cx: &mut Cx) {
        let host = self.host.take().unwrap_or_default();
        let had_followed = host.follower.is_some();
        self.leases.end_all();
        if self.is_resumable {
            let news = StepEvent::Gone {
                ranks: Idset::single(self.rank.0),
                is_starting: true,
            };
            self.junction.notice(Notice {
                step: StepId::NODE,
                news,
            });
            if !had_followed && self.state == RelayState::Serving && !mem::replace(&mut self.is_host_failing, true) {
                cx.log(
                    Level::Error,
                    format_args!("no job can run on this node for now: {reason}"),
                );
            }
            // Rank 0 may be waiting for a job here while the instance ends.
            cx.after(if had_followed { Duration::ZERO } else { RETRY_DELAY }, |relay, cx| {
                if relay.state != RelayState::Stopping {
                    relay.start_host(cx);
                }
            });
        } else {
            // A host that never connected has launched nothing, so those jobs can go to another node.
            if !had_followed {
                for order in host
                    .orders
                    .iter()
                    .filter(|order| matches!(order.action, Action::Launch(_)))
                {
                    self.fail_launch(order.step, &reason);
                }
            }
            self.junction.lose_host(reason);
        }
        self.check_host(cx);
    }

    /// Reports a launch as a host would that can't start any task.
    fn fail_launch(&mut self, step: StepId, reason: &str) {
        let rank = self.rank;
        let failure = StepEvent::Failed {
            note: format!("on rank {rank}: {reason}"),
            exit_code: 1,
            blame: Blame::Node(rank),
        };
        let contribution = Contribution {
            idle: Idset::single(rank.0),
            ..Contribution::of(rank)
        };
        let started = StepEvent::Reached(StepPhase::Started, contribution);
        for news in [
            failure,
            started,
            StepEvent::Reached(StepPhase::Finished, Contribution::of(rank)),
        ] {
            self.junction.notice(Notice { step, news });
        }
    }

    /// Sends the host its orders.
    pub(super) fn flush_host(&mut self, cx: &mut Cx) {
        let orders = self.junction.take_host_orders();
        if self.host.is_none() && !self.is_resumable && !orders.is_empty() {
            self.start_host(cx);
        }
        let Some(host) = &mut self.host else { return };
        for order in orders {
            if let Action::Welcome(incarnation) = order.action {
                host.is_welcome = host.incarnation == Some(incarnation);
            }
            if host.is_welcome {
                host.orders.push(order);
            }
        }
        if let Some(follower) = &host.follower
            && self.leases.prepare(&mut host.orders, cx)
            && !host.orders.is_empty()
        {
            cx.reply(follower, Orders(mem::take(&mut host.orders)));
        }
    }
}
