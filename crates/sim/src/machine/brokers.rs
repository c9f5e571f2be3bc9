// SPDX-License-Identifier: MPL-2.0
//! Broker processes: starting them, giving them turns, running their deferred, and starting them again when they end.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use ferroflux_broker::BrokerExit;
use ferroflux_broker::simulated::{Simulated, SimulatedSetup};
use ferroflux_format::{Rank, Timestamp};
use ferroflux_service::{Input, Level, Work};
use ferroflux_wire::proto::broker::Stage;

use super::modules::{BrokerState, Deferred, Mailbox, Shared, with_shared};
use super::network::{CloseMode, Sockets};
use crate::check::Promise;
use crate::faults::Fault;
use crate::world::World;

/// How long a launched instance runs at most without one of its brokers.
pub const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(4);

/// A running broker.
pub struct Process {
    pub broker: Simulated,
    /// No other start of any broker has this number.
    pub number: u64,
    pub shared: Shared,
    pub sockets: Sockets,
    /// When its next turn is.
    due: Option<Timestamp>,
    /// When the last input that is on its way to another thread arrives.
    crossing: Timestamp,
    /// Whether its modules have all started.
    has_opened: bool,
    /// The last critical thing that it logged.
    last_error: String,
}

impl World {
    /// Starts the brokers that are not running, each when its node lets it.
    pub fn start_brokers(&mut self) {
        for rank in self.ranks() {
            let delay = self.dice.millis(1..=50);
            self.after(delay, move |world| world.start_broker(rank));
        }
    }

    fn start_broker(&mut self, rank: Rank) {
        let down_until = self.node(rank).down_until;
        if down_until > self.now {
            return self.at(down_until, move |world| world.start_broker(rank));
        }
        if self.node(rank).process.is_some() {
            return;
        }
        self.note(format_args!("rank {rank} starts"));
        let shared = Rc::new(RefCell::new(BrokerState {
            deferred: Vec::new(),
            port: Vec::new(),
            disk: self.disk.clone(),
            backfill: Default::default(),
            defect: self.defect,
            is_traced: self.trace.is_some(),
        }));
        let role = SimulatedSetup {
            rank,
            ..self.role.clone()
        };
        let broker = match with_shared(&shared, || Simulated::start(role, self.now)) {
            Ok(broker) => broker,
            Err(error) => return self.violate(Promise::Life, format_args!("rank {rank} cannot start: {error}")),
        };
        self.events += 1;
        let number = self.events;
        self.node(rank).process = Some(Process {
            broker,
            number,
            shared,
            sockets: Sockets::default(),
            due: None,
            crossing: Timestamp::ZERO,
            has_opened: false,
            last_error: String::new(),
        });
        self.dial(rank, number, Duration::ZERO);
        self.wake(rank);
    }

    /// The broker of a rank, if it is still the one with this number.
    pub fn process(&mut self, rank: Rank, number: u64) -> Option<&mut Process> {
        self.node(rank)
            .process
            .as_mut()
            .filter(|process| process.number == number)
    }

    /// Gives a broker a turn in a moment. What arrives meanwhile is taken in the same turn.
    pub fn wake(&mut self, rank: Rank) {
        self.wake_at(rank, self.now);
    }

    fn wake_at(&mut self, rank: Rank, time: Timestamp) {
        let time = time.max(self.node(rank).stalled_until) + self.dice.micros(5..=100);
        let Some(process) = &mut self.node(rank).process else {
            return;
        };
        if process.due.is_some_and(|due| due <= time) {
            return;
        }
        process.due = Some(time);
        let number = process.number;
        self.at(time, move |world| {
            if world
                .process(rank, number)
                .and_then(|process| process.due.take_if(|due| *due == time))
                .is_some()
            {
                world.turn(rank, number);
            }
        });
    }

    fn turn(&mut self, rank: Rank, number: u64) {
        let now = self.now;
        if self.node(rank).stalled_until > now {
            return self.wake(rank);
        }
        let process = self.nodes[rank.index()]
            .process
            .as_mut()
            .filter(|process| process.number == number);
        let Some(Process {
            broker,
            shared,
            has_opened,
            last_error,
            ..
        }) = process
        else {
            return;
        };
        let ending = with_shared(shared, || match &mut self.meter {
            Some(meter) if rank == Rank::LEADER => meter.time(|| broker.turn(now)),
            _ => broker.turn(now),
        });
        *has_opened |= matches!(broker.stage(), Stage::Quorum | Stage::Run);
        let (sent, log, next) = (broker.take_sent(), broker.take_log(), broker.next_turn());
        if let Some(record) = log.iter().rfind(|record| record.level as i32 <= Level::Critical as i32) {
            last_error.clone_from(&record.text);
        }
        let deferred = mem::take(&mut shared.borrow_mut().deferred);
        let findings = shared.borrow_mut().backfill.take_findings();
        for work in deferred {
            self.run_deferred(rank, number, work);
        }
        for record in log {
            self.note(format_args!(
                "rank {rank} {} logs {:?}: {}",
                record.source, record.level, record.text
            ));
        }
        for finding in findings {
            match finding {
                Ok(()) => self.history.mark("job backfilled"),
                Err(detail) => self.violate(Promise::Backfill, detail),
            }
        }
        for (child, message) in sent {
            self.transmit(rank, child, message);
        }
        if let Some(ending) = ending {
            self.broker_exits(rank, ending);
        } else if let Some(next) = next {
            self.wake_at(rank, next);
        }
    }

    fn run_deferred(&mut self, rank: Rank, number: u64, work: Deferred) {
        match work {
            Deferred::Note(text) => self.note(format_args!("rank {rank} {text}")),
            Deferred::Inconsistent(detail) => self.violate(Promise::Invariants, detail),
            Deferred::Respond(client, response) => self.respond(client, response),
            Deferred::Serve(mailbox, request) => self.serve(rank, number, mailbox, request),
            Deferred::Work(mailbox, work, is_store) => {
                self.soon(move |world| world.work(rank, number, mailbox, work, is_store));
            }
            Deferred::Cross(mailbox, input) => {
                let time = self.now + self.dice.micros(5..=1000);
                let Some(process) = self.process(rank, number) else {
                    return;
                };
                process.crossing = process.crossing.max(time);
                let time = process.crossing;
                self.at(time, move |world| world.post(rank, &mailbox, input));
            }
        }
    }

    /// The work is done at once, and its module hears of that later. A crash may come before, within or between.
    fn work(&mut self, rank: Rank, number: u64, mailbox: Mailbox, work: Work, is_store: bool) {
        if self.process(rank, number).is_none() {
            return;
        }
        let outcome = if is_store {
            self.write_under_faults(|| work.run())
        } else {
            work.run()
        };
        let delay = self.dice.micros(50..=self.shape.disk_micros);
        self.after(delay, move |world| world.post(rank, &mailbox, Input::Worked(outcome)));
    }

    /// Gives a module an input. That of a module which has gone is never taken.
    pub fn post(&mut self, rank: Rank, mailbox: &Mailbox, input: Input) {
        mailbox.borrow_mut().push(input);
        self.wake(rank);
    }

    fn broker_exits(&mut self, rank: Rank, ending: BrokerExit) {
        self.note(format_args!("rank {rank} ends: {ending:?}"));
        let Some(process) = &self.nodes[rank.index()].process else {
            return;
        };
        if !self.may_end(rank, ending, process.has_opened) {
            let detail = format!("rank {rank} gave up ({ending:?}): {}", process.last_error);
            return self.violate(Promise::Life, detail);
        }
        if ending != BrokerExit::Restart {
            let until = self.now + self.dice.millis(100..=1000);
            self.keep_down(rank, until);
        }
        self.end_broker(rank, CloseMode::Flush);
    }

    /// Keeps a node from starting its broker before a time.
    pub fn keep_down(&mut self, rank: Rank, until: Timestamp) {
        let node = self.node(rank);
        node.down_until = node.down_until.max(until);
    }

    /// The stage of a rank's broker, if it has one.
    pub fn stage(&self, rank: Rank) -> Option<Stage> {
        self.nodes[rank.index()]
            .process
            .as_ref()
            .map(|process| process.broker.stage())
    }

    /// Ends a broker, if it runs. A listed one is started again. A launched instance goes on without it for a
    /// while, unless it is rank 0 or the start is not over. Then the launcher kills all, and starts them again.
    pub fn end_broker(&mut self, rank: Rank, close_mode: CloseMode) {
        let Some(process) = self.node(rank).process.take() else {
            return;
        };
        self.close_sockets(process.sockets, close_mode);
        self.reset_clients(rank);
        if !self.shape.is_launched {
            let delay = self.dice.millis(1..=50);
            self.after(delay, move |world| world.start_broker(rank));
        } else if self.stage(Rank::LEADER) >= Some(Stage::Run) {
            let leader = self
                .node(Rank::LEADER)
                .process
                .as_ref()
                .map_or(0, |process| process.number);
            let delay = self.dice.up_to(LAUNCHER_TIMEOUT);
            self.after(delay, move |world| {
                if world
                    .process(Rank::LEADER, leader)
                    .is_some_and(|process| process.broker.stage() == Stage::Run)
                {
                    world.strike(Fault::KillAll);
                }
            });
        } else if !mem::replace(&mut self.is_relaunching, true) {
            let time = self.node(Rank::LEADER).down_until;
            self.at(time, |world| {
                for rank in world.ranks() {
                    world.end_broker(rank, CloseMode::Cut);
                }
                world.is_relaunching = false;
                world.start_brokers();
            });
        }
    }
}
