// SPDX-License-Identifier: MPL-2.0
//! The faults: when they strike, what they do, and what each may excuse. Every one passes by itself.

use std::time::Duration;

use ferroflux_broker::BrokerExit;
use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::proto::broker::{Shutdown, ShutdownKeepsJobs};
use ferroflux_wire::proto::kvs::Collect;
use ferroflux_wire::proto::module::{LoadModule, ReloadModule, Remove};
use ferroflux_wire::{Errno, Flags, Matchtag, Message, Target};

use crate::history::{FaultEffect, Harm};
use crate::machine::{CloseMode, TCP_TIMEOUT};
use crate::plan::FAULT_PERIOD;
use crate::world::World;

/// The modules that an operator reloads.
const RELOADED: [&str; 7] = [
    "job-manager",
    "job-exec",
    "sched",
    "resource",
    "job-list",
    "job-info",
    "job-ingest",
];
/// How long a module may take to be noticed as gone or back, and how soon an operator tries again.
const MOMENT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `kill -9` of one broker.
    Kill(Rank),
    /// The same of all at once.
    KillAll,
    /// A node loses its broker, its host, its tasks and what its disk had not synced.
    PowerCut(Rank),
    Blackout,
    KillHost(Rank),
    /// A node can start no task, as when its run directory is full.
    FaultyNode(Rank),
    /// It cancels the running jobs.
    Shutdown,
    /// `flux shutdown --keep-jobs`.
    Upgrade,
    FullDisk,
    FailingDisk,
    /// Between a rank and its parent.
    Partition(Rank),
    SlowLink(Rank),
    /// A broker gets no processor.
    Stall(Rank),
    Reload(&'static str),
    /// A module is removed, and loaded later.
    Unload(&'static str),
    /// The store's garbage is collected.
    Collect,
}

#[derive(Default)]
pub struct Faults {
    /// Faults that wait for so many more writes to the store.
    after_writes: Vec<(u32, Fault)>,
    /// When the last that has struck is over.
    pub over_at: Timestamp,
    disk_mended_at: Timestamp,
    has_shut_down: bool,
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Fault::Kill(_) => "broker killed",
            Fault::KillAll => "all brokers killed",
            Fault::PowerCut(_) => "power cut of a node",
            Fault::Blackout => "power cut of all nodes",
            Fault::KillHost(_) => "shell host killed",
            Fault::FaultyNode(_) => "faulty node",
            Fault::Shutdown => "shutdown",
            Fault::Upgrade => "shutdown that keeps jobs",
            Fault::FullDisk => "disk full",
            Fault::FailingDisk => "disk failing",
            Fault::Partition(_) => "partition",
            Fault::SlowLink(_) => "slow link",
            Fault::Stall(_) => "broker stalled",
            Fault::Reload(_) => "module reloaded",
            Fault::Unload(_) => "module removed",
            Fault::Collect => "garbage collected",
        }
    }

    fn ends_the_store(self) -> bool {
        matches!(
            self,
            Fault::Kill(Rank::LEADER) | Fault::KillAll | Fault::PowerCut(Rank::LEADER) | Fault::Blackout
        )
    }
}

impl World {
    /// Plans the faults. Half come with a write to the store, since every step of a job is one.
    pub fn plan_faults(&mut self) {
        for _ in 0..self.dice.number(1..=4) {
            let (fault, delay, writes) = (
                self.draw_fault(),
                self.dice.up_to(FAULT_PERIOD),
                self.dice.number(1..=8),
            );
            if self.dice.one_in(2) {
                self.after(delay, move |world| world.faults.after_writes.push((writes, fault)));
            } else {
                self.after(delay, move |world| world.strike(fault));
            }
        }
    }

    fn draw_fault(&mut self) -> Fault {
        let (rank, module) = (self.any_rank(), self.dice.pick(&RELOADED));
        let follower = Rank(rank.0.max(1).min(self.shape.size - 1));
        match self.dice.number(0..=28) {
            0..=1 => Fault::Kill(Rank::LEADER),
            2..=4 => Fault::Kill(rank),
            5..=7 => Fault::KillAll,
            8..=9 => Fault::PowerCut(rank),
            10 => Fault::Blackout,
            11 => Fault::KillHost(rank),
            12 => Fault::Shutdown,
            13 => Fault::FullDisk,
            14 => Fault::FailingDisk,
            15..=16 if follower != Rank::LEADER => Fault::Partition(follower),
            17 if follower != Rank::LEADER => Fault::SlowLink(follower),
            18 => Fault::Stall(rank),
            19 => Fault::Collect,
            20 => Fault::Unload(module),
            25..=26 => Fault::Upgrade,
            27..=28 => Fault::FaultyNode(rank),
            21..=22 => Fault::Reload(self.dice.pick(&RELOADED[..3])),
            _ => Fault::Reload(module),
        }
    }

    /// From now on no fault strikes.
    pub fn stop_faults(&mut self) {
        self.faults.after_writes.clear();
    }

    /// Does some work of the store, and sets off the faults that wait for it. A crash may cut the work short.
    pub fn write_under_faults<T>(&mut self, work: impl FnOnce() -> T) -> T {
        for (writes, _) in &mut self.faults.after_writes {
            *writes = writes.saturating_sub(1);
        }
        let Some((_, fault)) = self
            .faults
            .after_writes
            .extract_if(.., |(writes, _)| *writes == 0)
            .next()
        else {
            return work();
        };
        if !fault.ends_the_store() || self.dice.one_in(2) {
            let delay = self.dice.micros(5..=2 * self.shape.disk_micros);
            self.after(delay, move |world| world.strike(fault));
            self.faults.over_at = self.faults.over_at.max(self.now + delay);
            return work();
        }
        self.history.mark("crash within a write");
        self.disk.fail_after(Some(self.dice.number(0..=2)));
        let outcome = work();
        self.disk.fail_after(None);
        self.strike(fault);
        outcome
    }

    /// Begins a fault of any length, which may bring on another.
    pub fn strike(&mut self, fault: Fault) {
        let length = match self.dice.number(0..=39) {
            0 => self.dice.millis(9000..=40_000),
            1..=5 => self.dice.millis(3000..=9000),
            _ => self.dice.millis(5..=3000),
        };
        let is_long_partition = matches!(fault, Fault::Partition(_)) && self.dice.one_in(3);
        let length = if is_long_partition {
            self.dice.millis(6000..=15_000)
        } else {
            length
        };
        if !self.history.is_closed && self.dice.one_in(3) {
            // The next one comes as the instance goes down, or as it recovers.
            let time = self.now + self.dice.pick(&[Duration::ZERO, length, length]) + self.dice.micros(100..=100_000);
            let next = self.draw_fault();
            self.faults.over_at = self.faults.over_at.max(time);
            self.at(time, move |world| world.strike(next));
        }
        if fault == Fault::FullDisk && self.dice.one_in(2) {
            // An operator makes room, which has to be done in place.
            let delay = self.dice.up_to(length);
            self.after(delay, |world| world.strike(Fault::Collect));
        }
        self.inflict(fault, length);
    }

    /// Begins a fault that lasts for so long.
    pub fn inflict(&mut self, fault: Fault, length: Duration) {
        let until = self.now + length;
        self.note(format_args!("FAULT {fault:?} for {length:?}"));
        self.history.mark(fault.name());
        self.faults.over_at = self.faults.over_at.max(until);
        match fault {
            Fault::Kill(rank) => {
                self.lose_brokers(rank, until);
                self.kill(rank, until);
            }
            Fault::KillAll => {
                self.note_effect(Harm::Absence, Rank::LEADER, until);
                for rank in self.ranks() {
                    self.kill(rank, until);
                }
            }
            Fault::PowerCut(rank) => {
                self.lose_brokers(rank, until);
                self.note_effect(Harm::Delay, rank, until + TCP_TIMEOUT);
                self.cut_power(rank, until);
            }
            Fault::Blackout => {
                for rank in self.ranks() {
                    self.cut_power(rank, until);
                }
            }
            Fault::KillHost(rank) => {
                self.note_failure(rank, self.now);
                self.end_host(rank, libc::SIGKILL);
            }
            Fault::FaultyNode(rank) => self.node(rank).faulty_until = until,
            Fault::Shutdown | Fault::Upgrade => self.shut_down(fault == Fault::Upgrade),
            Fault::FullDisk | Fault::FailingDisk => self.break_disk(fault, until),
            Fault::Partition(rank) => {
                self.note_effect(Harm::Delay, rank, until);
                if self.partition(rank, until) {
                    self.lose_brokers(rank, until);
                }
            }
            Fault::SlowLink(rank) => {
                self.note_effect(Harm::Delay, rank, until + MOMENT);
                self.slow_down(rank, until);
            }
            Fault::Stall(rank) => {
                self.note_effect(Harm::Delay, rank, until);
                self.node(rank).stalled_until = until;
            }
            Fault::Reload(name) => self.call(Rank::LEADER, ReloadModule(load(name)), move |world, _| {
                world.restore(name)
            }),
            Fault::Unload(name) => {
                self.note_effect(Harm::Delay, Rank::LEADER, until + MOMENT);
                self.call(
                    Rank::LEADER,
                    Remove {
                        name: name.into(),
                        cancel: false,
                    },
                    move |world, _| {
                        world.at(until, move |world| world.restore(name));
                    },
                );
            }
            Fault::Collect => self.call(Rank::LEADER, Collect, |_, _| {}),
        }
    }

    /// Notes what a fault may do to the jobs on a rank and below it.
    fn note_effect(&mut self, harm: Harm, top: Rank, until: Timestamp) {
        self.history.effects.push(FaultEffect {
            harm,
            ranks: self.role.tree.subtree(top),
            from: self.now,
            until,
        });
    }

    /// Notes that the jobs on one rank may fail.
    fn note_failure(&mut self, rank: Rank, until: Timestamp) {
        self.history.effects.push(FaultEffect {
            harm: Harm::Failure,
            ranks: Idset::single(rank.0),
            from: self.now,
            until,
        });
    }

    /// Notes that a broker and those below it are about to leave, which may not be noticed at once.
    fn lose_brokers(&mut self, top: Rank, until: Timestamp) {
        self.note_effect(Harm::Absence, top, until + TCP_TIMEOUT);
    }

    fn kill(&mut self, rank: Rank, until: Timestamp) {
        self.keep_down(rank, until);
        self.end_broker(rank, CloseMode::Cut);
    }

    fn cut_power(&mut self, rank: Rank, until: Timestamp) {
        self.note_failure(rank, until);
        self.keep_down(rank, until);
        self.end_host(rank, libc::SIGKILL);
        self.node(rank).saved_ledger = None;
        self.end_broker(rank, CloseMode::Silence);
        if rank == Rank::LEADER {
            self.disk.cut_power(|| self.dice.one_in(2));
        }
    }

    fn shut_down(&mut self, keeps_jobs: bool) {
        if !self.is_open(Rank::LEADER) {
            return;
        }
        self.faults.has_shut_down = true;
        let index = self.history.effects.len();
        self.note_effect(
            if keeps_jobs { Harm::Absence } else { Harm::Failure },
            Rank::LEADER,
            Timestamp::MAX,
        );
        let connection = self.open::<Shutdown>(Rank::LEADER, move |world, record| {
            if record.is_err() {
                world.history.effects[index].until = world.now;
            }
        });
        if keeps_jobs {
            let request = Message::request(ShutdownKeepsJobs, Target::Any, Matchtag::NONE);
            let message = Message {
                flags: Flags::NO_RESPONSE,
                ..request
            };
            self.send(connection, message);
        }
        self.send(
            connection,
            Message::request(Shutdown { loglevel: Some(0) }, Target::Any, Matchtag(1)),
        );
    }

    fn break_disk(&mut self, fault: Fault, until: Timestamp) {
        match fault {
            Fault::FullDisk => {
                self.disk.set_room(Some(self.dice.number(0..=2000) as usize));
                self.history.full_disk_times.push(self.now..until + MOMENT);
            }
            _ => self.disk.fail_after(Some(self.dice.number(0..=4))),
        }
        self.note_effect(Harm::Delay, Rank::LEADER, until + MOMENT);
        self.faults.disk_mended_at = self.faults.disk_mended_at.max(until);
        self.at(until, |world| {
            world.disk.set_room(None);
            world.disk.fail_after(None);
        });
    }

    /// Loads a module, unless it is loaded or its broker has gone, and tries again until that works.
    fn restore(&mut self, name: &'static str) {
        self.call(Rank::LEADER, load(name), move |world, result| {
            if result.is_err_and(|error| error.errno != Errno::EEXIST) && world.is_open(Rank::LEADER) {
                world.after(MOMENT, move |world| world.restore(name));
            }
        });
    }

    /// Whether a fault has lately kept a node from hearing from rank 0.
    pub fn was_recently_cut_off(&self, rank: Rank) -> bool {
        let is_recent = |effect: &FaultEffect| self.now.since(effect.until) <= 10 * MOMENT;
        self.history
            .effects
            .iter()
            .any(|effect| effect.ranks.contains(rank.0) && is_recent(effect))
    }

    /// Whether the faults so far give the instance cause to drain a node.
    pub fn may_be_drained(&self, rank: Rank) -> bool {
        self.history
            .failed_launches
            .values()
            .any(|ranks| ranks.contains(rank.0))
    }

    /// Whether the faults so far give a broker cause to end by itself.
    pub fn may_end(&self, rank: Rank, ending: BrokerExit, has_opened: bool) -> bool {
        let has_lost_brokers = self.history.effects.iter().any(|effect| effect.harm != Harm::Delay);
        // The store cannot be opened on a disk that takes no write.
        let lacks_store = !has_opened && self.now <= self.faults.disk_mended_at + MOMENT;
        match ending {
            BrokerExit::Restart => has_lost_brokers,
            BrokerExit::Exit(_) if lacks_store && (rank == Rank::LEADER || self.shape.is_launched) => true,
            BrokerExit::Exit(0) => self.faults.has_shut_down || self.shape.is_launched && has_lost_brokers,
            BrokerExit::Exit(_) if self.shape.is_launched && has_lost_brokers => true,
            BrokerExit::Exit(_) => rank != Rank::LEADER && self.faults.has_shut_down,
        }
    }
}

fn load(name: &str) -> LoadModule {
    LoadModule {
        path: name.into(),
        name: None,
        args: Vec::new(),
        exec: false,
    }
}
