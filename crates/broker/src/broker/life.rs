// SPDX-License-Identifier: MPL-2.0
//! The life cycle of a broker: its stages, its signals and its end. Modules start from the root of the tree down, and
//! stop from the leaves up.

use std::time::Duration;

use ferroflux_client::AWAITED_PARENT;
use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::proto::broker::{
    AttrGet, BrokerStatus, KeepJobs, RESUMABLE, SIGNAL_SPREAD, Shutdown, ShutdownKeepsJobs, Stage, StateGet, StateWait,
    TERMINATED,
};
use ferroflux_wire::{Cred, Empty, Errno, Error, Event, Message, Payload, Sender};

use super::{Broker, Cx};
use crate::{Access, Caller, Level, Methods, Ranks};

/// Why a broker's loop has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerExit {
    /// The process is to exit with this code.
    Exit(u8),
    /// The broker lost its parent, and is to start afresh and join again.
    Restart,
}

pub struct Lifecycle {
    pub stage: Stage,
    since: Timestamp,
    began: Timestamp,
    /// The first failure or restart decides this. A plain exit with 0 does not.
    pub ending: BrokerExit,
    waiters: Vec<Caller<StateWait>>,
    /// The clients that have asked for their next shutdown request to leave the jobs running.
    keep_jobs_senders: Vec<Sender>,
    /// Whether this broker, or one above it, has said that the jobs are to run on.
    pub keeps_jobs: bool,
    /// Whether only this broker is to end, and not the instance. Its jobs run on, and its children wait for it.
    pub is_interrupted: bool,
    /// Whether a service manager should leave this broker down: it was shut down, or would fail to start again.
    stays_down: bool,
}

impl Lifecycle {
    pub fn new(now: Timestamp) -> Lifecycle {
        Lifecycle {
            stage: Stage::Join,
            since: now,
            began: now,
            ending: BrokerExit::Exit(0),
            waiters: Vec::new(),
            keep_jobs_senders: Vec::new(),
            keeps_jobs: false,
            is_interrupted: false,
            stays_down: false,
        }
    }

    /// Keeps the code to exit with, unless a failure or a restart has decided on the ending already.
    pub fn note_exit_code(&mut self, code: u8) {
        if self.ending == BrokerExit::Exit(0) {
            self.ending = BrokerExit::Exit(code);
        }
    }

    pub fn forget(&mut self, sender: &Sender) {
        self.waiters.retain(|waiter| waiter.sender() != sender);
        self.keep_jobs_senders.retain(|other| other != sender);
    }
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Anyone, |broker, StateGet, _, cx| {
        Ok(BrokerStatus {
            state: broker.life.stage,
            duration: cx.now().since(broker.life.since).as_secs_f64(),
        })
    });
    methods.defer(Access::Anyone, |broker, StateWait, caller, cx| {
        broker.life.waiters.push(caller.clone());
        broker.answer_waiters(cx);
        Ok(())
    });
    methods.answer(Access::Owner, |broker, ShutdownKeepsJobs, caller, _| {
        broker.require_leader("an instance is shut down")?;
        match broker.attributes.get(RESUMABLE) {
            None if broker.place.enclosing_job.is_some() => Err(Error::invalid("a nested instance's jobs end with it")),
            None => Err(Error::invalid(
                "jobs can be kept only by an instance with a lasting statedir",
            )),
            Some(_) if broker.life.stage >= Stage::Cleanup => Err(Error::invalid("the instance is shutting down")),
            Some(_) => {
                broker.life.keep_jobs_senders.push(caller.sender().clone());
                Ok(Empty)
            }
        }
    });
    methods.defer(Access::Owner, |broker, request: Shutdown, caller, cx| {
        broker.require_leader("an instance is shut down")?;
        broker.log.follow_shutdown(caller, request.loglevel);
        cx.log(
            Level::Info,
            format_args!("user {} has asked for a shutdown", caller.cred().userid),
        );
        if broker.life.stage < Stage::Cleanup {
            broker.life.is_interrupted = false;
            // With an initial program, the exit code is that program's.
            broker.life.stays_down = !broker.has_program();
        }
        if broker.life.keep_jobs_senders.contains(caller.sender()) {
            broker.keep_jobs(cx);
        }
        if broker.hang_up_program(cx) {
            // The program may pass the signal on to its jobs, as `flux run` does.
            broker.attributes.set(TERMINATED, cx.wall_time());
        } else {
            broker.end(0, cx);
        }
        Ok(())
    });
}

impl Broker {
    pub(super) fn require_leader(&self, what: &str) -> Result<(), Error> {
        if self.rank == Rank::LEADER {
            Ok(())
        } else {
            Err(Error::invalid(format_args!("{what} only on rank 0")))
        }
    }

    pub(super) fn begin(&mut self, cx: &mut Cx) {
        self.start_overlay(cx);
        self.await_enclosing(cx);
        if self.rank == Rank::LEADER {
            // The resources of a nested instance go to others when it ends.
            if self.directories.has_lasting_state() && self.place.enclosing_job.is_none() {
                self.attributes.set(RESUMABLE, 1);
            }
            self.enter(Stage::Init, cx);
        } else {
            self.attributes.set(AWAITED_PARENT, self.describe_parent());
            self.notify_stage(cx);
        }
    }

    pub(super) fn is_in_recovery(&self) -> bool {
        crate::is_in_recovery(self.attributes.all())
    }

    fn has_program(&self) -> bool {
        self.attributes.get("broker.rc2_none").is_none()
    }

    /// Whether this broker runs as a system service does: with no launcher, so it can be restarted by itself.
    fn is_service(&self) -> bool {
        let is_configured = self.attributes.get("broker.boot-method") == Some("config");
        !self.place.is_launched() && (is_configured || !self.has_program())
    }

    /// Moves on to a later stage, and starts its work.
    pub(super) fn enter(&mut self, stage: Stage, cx: &mut Cx) {
        if stage <= self.life.stage {
            return;
        }
        let took = cx.now().since(self.life.since).as_secs_f64();
        cx.log(
            Level::Info,
            format_args!("{} -> {stage} after {took:.3}s", self.life.stage),
        );
        self.life.stage = stage;
        self.life.since = cx.now();
        if stage == Stage::Shutdown && self.life.keeps_jobs {
            // Brokers that have joined during the cleanup missed the first event.
            self.say_jobs_are_kept(cx);
        }
        self.announce_stage(cx);
        self.notify_stage(cx);
        self.answer_waiters(cx);
        match stage {
            Stage::Init => self.load_from(0, cx),
            Stage::Quorum => self.await_quorum(cx),
            Stage::Run if self.rank == Rank::LEADER => self.start_program(cx),
            Stage::Cleanup => {
                self.open_to_clients();
                self.limit_stage(self.attributes.duration("broker.cleanup-timeout"), Stage::Shutdown, cx);
                self.quiesce_modules(|broker, cx| broker.enter(Stage::Shutdown, cx), cx);
            }
            Stage::Shutdown => {
                self.limit_stage(self.attributes.duration("broker.shutdown-timeout"), Stage::Finalize, cx);
                self.warn_while("broker.shutdown-warn", Broker::lingering_children, cx);
                if self.life.is_interrupted {
                    self.drop_children(cx);
                }
                self.check_progress(cx);
            }
            Stage::Finalize => self.unload_modules(|broker, cx| broker.enter(Stage::Exit, cx), cx),
            Stage::Exit if self.life.stays_down => {
                self.life.ending = self.ending_without_restart().unwrap_or(self.life.ending);
            }
            Stage::Join | Stage::Run | Stage::Exit => {}
        }
    }

    fn answer_waiters(&mut self, cx: &mut Cx) {
        let result = match self.life.stage {
            Stage::Join | Stage::Init | Stage::Quorum => return,
            Stage::Run => Ok(Empty),
            _ => Err(Error::new(Errno::ENOENT, "the instance is shutting down")),
        };
        for waiter in self.life.waiters.drain(..) {
            cx.respond(&waiter, result.clone());
        }
    }

    fn load_from(&mut self, index: usize, cx: &mut Cx) {
        match self.specs.get(index) {
            _ if self.life.stage != Stage::Init => {}
            None => self.enter(Stage::Quorum, cx),
            Some(spec) if spec.ranks == Ranks::Leader && self.rank != Rank::LEADER => self.load_from(index + 1, cx),
            Some(spec) if self.is_in_recovery() && !spec.in_recovery => self.load_from(index + 1, cx),
            Some(spec) => {
                let then = move |broker: &mut Broker, result: Result<(), Error>, cx: &mut Cx| match result {
                    Err(error) if broker.life.stage == Stage::Init => {
                        // A restart cannot help with invalid settings or state. It may with a full disk or a lock.
                        broker.life.stays_down = [Errno::EINVAL, Errno::ENOTSUP].contains(&error.errno);
                        broker.fail(error.context(spec.name), cx);
                    }
                    _ => broker.load_from(index + 1, cx),
                };
                self.load_built_in(spec, Box::new(then), cx);
            }
        }
    }

    fn await_quorum(&mut self, cx: &mut Cx) {
        if self.rank == Rank::LEADER {
            // The state has been accepted, so its directory may be written to.
            self.directories.publish(self.is_in_recovery());
        }
        self.open_to_clients();
        self.admit_children(cx);
        // This must precede coming online, which may complete the quorum and end this stage.
        if self.rank == Rank::LEADER {
            self.warn_while("broker.quorum-warn", Broker::missing_brokers, cx);
        }
        self.come_online(cx);
        self.check_progress(cx);
    }

    /// Leaves a stage that waits for other brokers, if they have done their part.
    pub(super) fn check_progress(&mut self, cx: &mut Cx) {
        let has_quorum = match self.overlay.parent_stage() {
            None => self.groups.online().len() >= self.attributes.number("broker.quorum"),
            Some(stage) => stage == Stage::Run,
        };
        match self.life.stage {
            Stage::Quorum if has_quorum => self.enter(Stage::Run, cx),
            Stage::Shutdown if self.overlay.joined_children().next().is_none() => self.enter(Stage::Finalize, cx),
            _ => {}
        }
    }

    /// Fails the start if the quorum needs brokers that are gone for good.
    pub(super) fn give_up_quorum(&mut self, gone: &Idset, cx: &mut Cx) {
        if self.place.tree.size() as usize - gone.len() < self.attributes.number("broker.quorum") {
            let cause = format_args!("the instance cannot start without {}", self.place.describe(gone));
            self.fail(Error::new(Errno::EHOSTUNREACH, cause), cx);
        }
    }

    fn missing_brokers(&self) -> Idset {
        Idset::below(self.place.tree.size()).difference(self.groups.online())
    }

    fn lingering_children(&self) -> Idset {
        self.overlay.joined_children().collect()
    }

    /// Logs the brokers that this stage still waits for, with the period that `attribute` gives.
    fn warn_while(&mut self, attribute: &'static str, awaited: fn(&Broker) -> Idset, cx: &mut Cx) {
        let (stage, Some(period)) = (self.life.stage, self.attributes.duration(attribute)) else {
            return;
        };
        cx.after(period, move |broker, cx| {
            if broker.life.stage == stage {
                cx.log(
                    Level::Error,
                    format_args!("{stage} waits for {}", broker.place.describe(&awaited(broker))),
                );
                broker.warn_while(attribute, awaited, cx);
            }
        });
    }

    fn limit_stage(&mut self, limit: Option<Duration>, next: Stage, cx: &mut Cx) {
        let (stage, Some(limit)) = (self.life.stage, limit) else {
            return;
        };
        cx.after(limit, move |broker, cx| {
            if broker.life.stage == stage {
                cx.log(
                    Level::Error,
                    format_args!("gave up on {stage} after {}s", limit.as_secs_f64()),
                );
                broker.enter(next, cx);
            }
        });
    }

    /// Begins an orderly end.
    pub(super) fn end(&mut self, code: u8, cx: &mut Cx) {
        self.end_with(BrokerExit::Exit(code), cx);
    }

    pub(super) fn end_with(&mut self, ending: BrokerExit, cx: &mut Cx) {
        if self.life.ending == BrokerExit::Exit(0) {
            self.life.ending = ending;
        }
        // A broker that never got to run has not taken over the jobs of an earlier one, so it must not cancel them.
        let has_started = self.life.stage
            >= if self.rank == Rank::LEADER {
                Stage::Run
            } else {
                Stage::Quorum
            };
        if self.life.is_interrupted || !has_started {
            self.keep_jobs(cx);
        }
        if self.life.stage < Stage::Cleanup {
            self.hang_up_program(cx);
            self.go_offline(cx);
            self.enter(Stage::Cleanup, cx);
        }
    }

    /// Tells the modules of this broker and its subtree to leave the jobs running through the coming stop.
    pub(super) fn keep_jobs(&mut self, cx: &mut Cx) {
        if self.life.stage < Stage::Cleanup && self.attributes.get(RESUMABLE).is_some() {
            self.life.keeps_jobs = true;
            self.say_jobs_are_kept(cx);
        }
    }

    fn say_jobs_are_kept(&mut self, cx: &mut Cx) {
        let event = Message {
            cred: Cred::owner(self.owner),
            ..Message::event(KeepJobs::TOPIC, Payload::None)
        };
        self.send_to_children(&event, cx);
        self.give_event(&event, cx);
    }

    /// Ends the broker for a cause that its user must see.
    pub(super) fn fail(&mut self, cause: Error, cx: &mut Cx) {
        cx.log(Level::Critical, cause);
        self.interrupt();
        self.keep_jobs(cx);
        self.end(1, cx);
    }

    /// Limits the coming stop to this broker, if it can be restarted by itself. The instance goes on.
    fn interrupt(&mut self) {
        if self.life.stage < Stage::Cleanup && self.is_service() {
            self.life.is_interrupted = true;
        }
    }

    pub(super) fn on_signal(&mut self, signum: i32, cx: &mut Cx) {
        if signum == libc::SIGCHLD {
            return self.reap(cx);
        }
        let uptime = cx.now().since(self.life.began).as_secs_f64();
        cx.log(Level::Info, format_args!("signal {signum} after {uptime:.3}s"));
        let is_passed_on = self.program.signal(signum);
        if signum == libc::SIGTERM && self.rank == Rank::LEADER {
            self.attributes.set(TERMINATED, cx.wall_time());
        }
        // SIGTERM is how a service manager stops one broker. Any other signal is meant for the initial program, if one
        // runs, and the whole instance ends if that program does.
        if signum == libc::SIGTERM || !is_passed_on {
            self.interrupt();
        }
        match self.life.stage {
            // The broker had just lost its parent, and was about to restart. It exits instead.
            _ if self.life.ending == BrokerExit::Restart => {
                self.life.ending = BrokerExit::Exit(0);
                self.life.is_interrupted = true;
            }
            // A launcher signals every rank. If this one left at once, its jobs would fail while the initial program may
            // still be running. So it waits for rank 0, and leaves only if the signal was for this rank alone.
            _ if self.rank != Rank::LEADER && self.place.is_launched() && self.life.stage >= Stage::Quorum => {
                if signum == libc::SIGTERM {
                    cx.after(SIGNAL_SPREAD, Broker::end_unless_all_do);
                }
            }
            Stage::Quorum | Stage::Run if self.rank != Rank::LEADER => {
                // It may be started again, and its jobs wait for that.
                self.keep_jobs(cx);
                self.end(0, cx);
            }
            Stage::Run if is_passed_on => {}
            Stage::Run => self.end(0, cx),
            Stage::Join | Stage::Init if self.rank != Rank::LEADER => self.end(0, cx),
            Stage::Join | Stage::Init | Stage::Quorum => self.end(128 + signum as u8, cx),
            // Ctrl-C during a slow end cuts the wait short, but the modules still stop in order.
            Stage::Cleanup | Stage::Shutdown if signum == libc::SIGINT && self.has_waited(cx) => {
                self.enter(
                    if self.life.stage == Stage::Cleanup {
                        Stage::Shutdown
                    } else {
                        Stage::Finalize
                    },
                    cx,
                );
            }
            Stage::Cleanup | Stage::Shutdown | Stage::Finalize | Stage::Exit => {}
        }
    }

    /// Stops after a `SIGTERM`, unless rank 0 got one too, in which case rank 0 shuts the whole instance down in order.
    fn end_unless_all_do(&mut self, cx: &mut Cx) {
        cx.to(Rank::LEADER).call(
            AttrGet {
                name: TERMINATED.into(),
            },
            |broker, terminated, cx| {
                if terminated.is_err() {
                    broker.end(0, cx);
                }
            },
        );
    }

    /// Whether this stage has lasted so long that a signal is not just a duplicate of the one that began it.
    fn has_waited(&self, cx: &Cx) -> bool {
        cx.now().since(self.life.since) > Duration::from_secs(2)
    }
}
