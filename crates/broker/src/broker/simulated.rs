// SPDX-License-Identifier: MPL-2.0
//! A broker for a simulation: the same routing, links, stages and module hosting, with no descriptor, clock or file.
//!
//! Its caller gives it the time, and carries the messages between it and its neighbours. It starts no thread or process
//! as long as its modules ask for none.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Rank, Timestamp, UserId};
use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::proto::log::LogRecord;
use ferroflux_wire::{Error, Message};
use ferroflux_zmq::EventKind;

use super::Broker;
use super::clients::Clients;
use super::life::{BrokerExit, Lifecycle};
use super::log::BrokerLog;
use super::modules::Modules;
use super::overlay::Overlay;
use super::program::InitialProgram;
use super::reactor::Reactor;
use crate::attributes::Attributes;
use crate::directories::Directories;
use crate::settings::{self, Timing};
pub use crate::sockets::Identity;
use crate::sockets::{OverlayInput, Transport};
use crate::{Config, ModuleSpec, Tree, boot};

/// The settings of a simulated broker, in place of its command line and its bootstrap.
#[derive(Clone)]
pub struct SimulatedSetup {
    /// Its rank.
    pub rank: Rank,
    /// How the brokers are connected.
    pub tree: Tree,
    /// The host of each rank.
    pub hosts: Arc<Hostlist>,
    /// Whether a launcher started all brokers at once. If not, they are listed under `[bootstrap]`.
    pub is_launched: bool,
    /// Whether the instance has a `statedir`.
    pub is_durable: bool,
    /// The instance owner.
    pub owner: UserId,
    /// Attributes, as `-S` gives them.
    pub attributes: Vec<(String, String)>,
    /// The configuration.
    pub config: Arc<Config>,
    /// The built-in modules.
    pub specs: &'static [ModuleSpec],
}

/// A message or a connection event from the simulated network.
pub enum Delivery {
    /// A message from the parent.
    FromParent(Message),
    /// A message from a child.
    FromChild(Identity, Message),
    /// A connection to the parent has been made.
    ParentConnected,
    /// That connection has closed.
    ParentClosed,
    /// The connection of a child has closed. The broker is not told whose, but sends to that child fail.
    ChildClosed(Identity),
}

/// The broker's end of the network.
#[derive(Default)]
struct SimulatedSockets {
    arrivals: Vec<OverlayInput>,
    connected: BTreeSet<Identity>,
    sent: Vec<(Option<Identity>, Message)>,
}

impl Transport for Rc<RefCell<SimulatedSockets>> {
    fn send(&mut self, child: Option<&Identity>, message: &Message) -> bool {
        let sockets = &mut *self.borrow_mut();
        let is_there = child.is_none_or(|child| sockets.connected.contains(child));
        // The copy holds its payload as bytes.
        sockets.sent.extend(is_there.then(|| (child.cloned(), message.clone())));
        is_there
    }

    fn receive(&mut self, arrivals: &mut Vec<OverlayInput>) -> bool {
        arrivals.append(&mut self.borrow_mut().arrivals);
        false
    }
}

/// A simulated broker. To drop it is to kill it.
pub struct Simulated {
    reactor: Reactor,
    sockets: Rc<RefCell<SimulatedSockets>>,
}

impl Simulated {
    /// Starts a broker.
    pub fn start(role: SimulatedSetup, now: Timestamp) -> Result<Simulated, Error> {
        let mut attributes = Attributes::new(&role.attributes, role.specs)?;
        settings::check(&role.config, &attributes, role.specs)?;
        let timing = Timing::new(&role.config, &attributes)?;
        let place = boot::simulate(&role, &mut attributes)?;
        let SimulatedSetup {
            rank,
            owner,
            config,
            specs,
            ..
        } = role;
        attributes.set("security.owner", owner);
        attributes.set("broker.starttime", now);
        let sockets = Rc::<RefCell<SimulatedSockets>>::default();
        let broker = Broker {
            program: InitialProgram::none(),
            clients: Clients::none(),
            log: BrokerLog::new(rank, &attributes)?,
            modules: Modules::new(None),
            overlay: Overlay::new(rank, &place.tree, Some(Box::new(sockets.clone())), timing, now),
            life: Lifecycle::new(now),
            directories: Directories::simulated(role.is_durable),
            config_source: Default::default(),
            config_changes: Default::default(),
            queue: Default::default(),
            inbox: Default::default(),
            access: Default::default(),
            events: Default::default(),
            groups: Default::default(),
            helpers: Default::default(),
            routes: Default::default(),
            tracer: Default::default(),
            rank,
            owner,
            place,
            specs,
            config,
            attributes,
        };
        let mut reactor = Reactor::new(broker, Some(now));
        reactor.start()?;
        Ok(Simulated { reactor, sockets })
    }

    /// Queues an input for the next turn.
    pub fn deliver(&mut self, delivery: Delivery) {
        let sockets = &mut *self.sockets.borrow_mut();
        sockets.arrivals.push(match delivery {
            Delivery::FromParent(message) => OverlayInput::FromParent(Ok(message)),
            Delivery::ParentConnected => OverlayInput::ParentEvent(EventKind::Connected),
            Delivery::ParentClosed => OverlayInput::ParentEvent(EventKind::Disconnected),
            Delivery::FromChild(identity, message) => {
                sockets.connected.insert(identity.clone());
                OverlayInput::FromChild(identity, Ok(message))
            }
            Delivery::ChildClosed(identity) => {
                sockets.connected.remove(&identity);
                OverlayInput::ChildEvent(EventKind::Disconnected)
            }
        });
        self.reactor.hosted.service.overlay.wake();
    }

    /// Takes one turn of the loop, and says how the broker has ended if it has.
    pub fn turn(&mut self, now: Timestamp) -> Option<BrokerExit> {
        self.reactor.simulated_time = Some(now);
        self.reactor.with(Broker::read_overlay);
        self.reactor.run_ready_work();
        (self.stage() == Stage::Exit).then(|| self.reactor.finish())
    }

    /// When it wants its next turn, unless something comes first.
    pub fn next_turn(&self) -> Option<Timestamp> {
        Some(self.reactor.simulated_time? + self.reactor.poll_timeout()?)
    }

    /// Its stage.
    pub fn stage(&self) -> Stage {
        self.reactor.hosted.service.life.stage
    }

    /// Takes the messages that it has sent, each with the child that it is for, or with `None` for the parent.
    pub fn take_sent(&mut self) -> Vec<(Option<Identity>, Message)> {
        mem::take(&mut self.sockets.borrow_mut().sent)
    }

    /// Takes the records that it has logged.
    pub fn take_log(&mut self) -> VecDeque<LogRecord> {
        self.reactor.hosted.service.log.take_records()
    }
}
