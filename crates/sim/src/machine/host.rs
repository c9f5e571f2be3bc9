// SPDX-License-Identifier: MPL-2.0
//! A model of the shell host's process. The product's [`Ledger`] decides what it remembers, repeats and refuses.
//!
//! A host outlives its broker while it has tasks, and serves the next one. An idle one exits, and leaves its ledger to
//! its successor. One that is killed leaves nothing, and takes its tasks along.

use std::mem;

use ferroflux_format::{Rank, Timestamp};
use ferroflux_job::{AttemptId, WaitStatus};
use ferroflux_service::Input;
use ferroflux_shell::Ledger;
use ferroflux_wire::proto::broker::{Helper, HelperStart};
use ferroflux_wire::proto::shell::{
    Action, Contribution, HostSettings, Incarnation, Notices, Order, Orders, Resume, StepEvent, StepId, StepPhase,
};
use ferroflux_wire::{Errno, Error, Kind, Matchtag, Message, Payload, Rpc, Target};

use super::modules::{Mailbox, peek};
use crate::Defect;
use crate::clients::ClientId;
use crate::world::World;

/// A running host.
pub struct Host {
    ledger: Ledger,
    broker: Option<(Starter, ClientId)>,
    /// Whether it is about to send what its ledger has.
    is_awake: bool,
    /// When it next looks at the deadlines of its ledger.
    timer: Option<Timestamp>,
}

/// A relay's request to start a host. It stays open for as long as the host serves that relay.
struct Starter(Mailbox, Message);

/// Whether a module's request is one that the simulation answers in place of the broker.
pub fn is_served(message: &Message) -> bool {
    matches!(message.kind, Kind::Request { .. }) && message.topic == HelperStart::TOPIC
}

/// Orders or notices, for a trace.
pub fn describe(message: &Message) -> Option<String> {
    let is_request = matches!(message.kind, Kind::Request { .. });
    match &*message.topic {
        Orders::TOPIC if is_request => message.body().ok().map(|Orders(orders)| list_orders(&orders)),
        Notices::TOPIC if is_request => message.body().ok().map(|notices| list_notices(&notices)),
        _ => peek(message).map(list_notices),
    }
}

fn list_orders(orders: &[Order]) -> String {
    let describe = |Order {
                        step, ranks, action, ..
                    }: &Order| match action {
        Action::Launch(_) => format!("[{} on {ranks}: Launch]", step.attempt),
        Action::Resume(resume) => format!(
            "[{} on {ranks}: Resume, launch {}]",
            step.attempt,
            resume.launch.is_some()
        ),
        _ if *step == StepId::NODE => format!("[{ranks}: {action:?}]"),
        _ => format!("[{} on {ranks}: {action:?}]", step.attempt),
    };
    orders.iter().map(describe).collect()
}

fn list_notices(Notices(notices): &Notices) -> String {
    let describe = |step: StepId, news: &StepEvent| match news {
        StepEvent::Opened(_) => format!("[{}: Opened]", step.attempt),
        StepEvent::Reached(phase, contribution) => format!("[{}: {phase:?} on {}]", step.attempt, contribution.ranks),
        _ if step == StepId::NODE => format!("[{news:?}]"),
        _ => format!("[{}: {news:?}]", step.attempt),
    };
    notices
        .iter()
        .map(|notice| describe(notice.step, &notice.news))
        .collect()
}

impl World {
    pub(super) fn serve(&mut self, rank: Rank, number: u64, mailbox: Mailbox, request: Message) {
        let is_sweep = |start: &HelperStart| start.arguments.iter().any(|word| word == HostSettings::SWEEP);
        let (is_sweep, starter) = (peek(&request).is_some_and(is_sweep), Starter(mailbox, request));
        self.report(rank, &starter, Ok(Helper::Started { pid: 100 }));
        let delay = self.dice.millis(1..=30);
        self.after(delay, move |world| match world.process(rank, number) {
            Some(_) if !is_sweep => world.attach_host(rank, starter),
            _ => world.report_exit(rank, &starter, 0),
        });
    }

    fn report(&mut self, rank: Rank, Starter(mailbox, request): &Starter, result: Result<Helper, Error>) {
        let response = request.clone().answer(result.map(Payload::of));
        if let Some(response) = response {
            self.post(rank, mailbox, Input::Message(response));
        }
    }

    fn report_exit(&mut self, rank: Rank, starter: &Starter, status: i32) {
        self.report(rank, starter, Ok(Helper::Exited { status }));
        self.report(rank, starter, Err(Errno::ENODATA.into()));
    }

    /// Has the node's host serve a relay. If there is none, one is started.
    fn attach_host(&mut self, rank: Rank, starter: Starter) {
        self.detach_host(rank);
        let (fresh, node) = (Incarnation(self.events), self.node(rank));
        let ledger = node.host.take().map(|host| host.ledger).or(node.saved_ledger.take());
        let mut ledger = ledger.unwrap_or_else(|| Ledger::new(rank, Some(fresh)));
        let connection = self.stream(rank, ledger.follow(), move |world, orders| match orders {
            Ok(Orders(orders)) => {
                for order in orders {
                    world.take_order(rank, order);
                }
                world.run_timers(rank);
            }
            Err(error) if error.is_end() => world.end_host(rank, 0),
            Err(_) => world.detach_host(rank),
        });
        self.node(rank).host = Some(Host {
            ledger,
            broker: Some((starter, connection)),
            is_awake: false,
            timer: None,
        });
    }

    fn detach_host(&mut self, rank: Rank) {
        let now = self.now;
        let Some(host) = &mut self.node(rank).host else { return };
        let Some((starter, connection)) = host.broker.take() else {
            return;
        };
        let orders = host.ledger.detach(now);
        self.hang_up(connection);
        self.report_exit(rank, &starter, 1 << 8);
        self.obey(rank, orders);
        self.run_timers(rank);
    }

    /// Carries out the orders that the ledger has due, and comes back at its next deadline.
    fn run_timers(&mut self, rank: Rank) {
        let now = self.now;
        let Some(host) = &mut self.node(rank).host else { return };
        let orders = host.ledger.expire(now);
        let is_set = |deadline: &Timestamp| host.timer.is_some_and(|timer| now < timer && timer <= *deadline);
        if let Some(deadline) = host.ledger.deadline().filter(|deadline| !is_set(deadline)) {
            host.timer = Some(deadline);
            self.at(deadline, move |world| world.run_timers(rank));
        }
        if orders
            .iter()
            .any(|order| !matches!(order.action, Action::Pause | Action::Continue))
        {
            self.history.mark("time limit kept by a host");
        }
        self.obey(rank, orders);
    }

    /// Ends a host, and its tasks with it. It leaves no ledger.
    pub fn end_host(&mut self, rank: Rank, status: i32) {
        let Some(host) = self.node(rank).host.take() else {
            return;
        };
        for id in self.node(rank).attempts.clone() {
            self.record_exit(rank, id, WaitStatus(libc::SIGKILL));
        }
        if let Some((starter, connection)) = host.broker {
            self.hang_up(connection);
            self.report_exit(rank, &starter, status);
        }
    }

    fn take_order(&mut self, rank: Rank, mut order: Order) {
        let skips_check = self.defect == Some(Defect::NoStartCheck);
        let Some(host) = &mut self.node(rank).host else { return };
        let mut orders = host.ledger.admit(order.clone());
        if let (
            true,
            Action::Resume(Resume {
                launch: Some(launch), ..
            }),
        ) = (skips_check, order.action)
        {
            order.action = Action::Launch(launch);
            orders = vec![order];
        }
        self.obey(rank, orders);
    }

    fn obey(&mut self, rank: Rank, orders: Vec<Order>) {
        for Order {
            step, query, action, ..
        } in orders
        {
            let id = step.attempt;
            match action {
                Action::Launch(launch) => self.start_task(rank, id, &launch),
                Action::Signal(signum) | Action::Terminate(signum) => self.signal_task(rank, id, signum),
                Action::Abandon => _ = self.record_exit(rank, id, WaitStatus(libc::SIGKILL)),
                Action::Pause if self.defect == Some(Defect::NoPause) => {}
                Action::Pause => self.pause_task(rank, id),
                Action::Continue => self.continue_task(rank, id),
                Action::LeaveBarrier(pairs) => self.leave_barrier(rank, id, &pairs),
                // The rest is about files, terminals and credit, for which the scripts have no use.
                _ => {}
            }
            if let Some(query) = query {
                self.tell(
                    rank,
                    id,
                    StepEvent::Reached(StepPhase::Answer(query), Contribution::of(rank)),
                );
            }
        }
        self.wake_host(rank);
    }

    /// Takes news of a task.
    pub(super) fn tell(&mut self, rank: Rank, id: AttemptId, news: StepEvent) {
        if let Some(host) = &mut self.node(rank).host {
            host.ledger.tell(StepId::main(id), news);
        }
        self.wake_host(rank);
    }

    fn wake_host(&mut self, rank: Rank) {
        if self
            .node(rank)
            .host
            .as_mut()
            .is_some_and(|host| !mem::replace(&mut host.is_awake, true))
        {
            self.soon(move |world| world.host_turn(rank));
        }
    }

    /// Sends what there is to send, or exits if there is no task and no broker.
    fn host_turn(&mut self, rank: Rank) {
        let node = self.node(rank);
        let Some(host) = &mut node.host else { return };
        host.is_awake = false;
        match (host.ledger.take_notices(), &host.broker) {
            (notices, &Some((_, connection))) if !notices.is_empty() => {
                self.send(
                    connection,
                    Message::request(Notices(notices), Target::Any, Matchtag::NONE),
                );
            }
            (_, None) if node.attempts.is_empty() => node.saved_ledger = node.host.take().map(|host| host.ledger),
            _ => {}
        }
    }
}
