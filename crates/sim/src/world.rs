// SPDX-License-Identifier: MPL-2.0
//! The whole simulated system, and the clock, which jumps from each event to the next.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::Duration;

use ferroflux_broker::simulated::SimulatedSetup;
use ferroflux_format::{Rank, Timestamp};
use ferroflux_store::disk::MemoryDisk;

use crate::Defect;
use crate::check::{Promise, Violation};
use crate::clients::Clients;
use crate::dice::Dice;
use crate::faults::Faults;
use crate::history::History;
use crate::machine::{Network, Node};
use crate::plan::Shape;
use crate::traffic::Meter;

/// When every run begins.
pub const START_TIME: Timestamp = Timestamp::from_secs(1_700_000_000);

/// A run that needs more events than this for each node is going round in circles.
const MAX_EVENTS: u64 = 100_000;

type Action = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub now: Timestamp,
    pub dice: Dice,
    pub shape: Shape,
    /// The settings of rank 0.
    pub role: SimulatedSetup,
    pub defect: Option<Defect>,
    pub nodes: Vec<Node>,
    pub network: Network,
    /// Whether the launcher is about to start all brokers again.
    pub is_relaunching: bool,
    /// The `statedir`, on the node of rank 0.
    pub disk: MemoryDisk,
    pub clients: Clients,
    pub faults: Faults,
    pub history: History,
    pub meter: Option<Meter>,
    /// A line for each event, if that is wanted. It changes nothing of the run.
    pub trace: Option<String>,
    /// How the run has ended.
    pub verdict: Option<Result<(), Violation>>,
    /// The events that have been scheduled. Those of one moment happen in this order.
    pub events: u64,
    agenda: BTreeMap<(Timestamp, u64), Action>,
}

impl World {
    pub fn new(shape: Shape, dice: Dice) -> World {
        World {
            now: START_TIME,
            role: shape.role(),
            nodes: (0..shape.size).map(|_| Node::default()).collect(),
            network: Network::new(shape.size),
            is_relaunching: false,
            defect: None,
            disk: MemoryDisk::default(),
            clients: Clients::default(),
            faults: Faults::default(),
            history: History::default(),
            meter: None,
            trace: None,
            verdict: None,
            events: 0,
            agenda: BTreeMap::new(),
            dice,
            shape,
        }
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.shape.size).map(Rank)
    }

    pub fn any_rank(&mut self) -> Rank {
        Rank(self.dice.number(0..=self.shape.size - 1))
    }

    pub fn node(&mut self, rank: Rank) -> &mut Node {
        &mut self.nodes[rank.index()]
    }

    pub fn at(&mut self, time: Timestamp, action: impl FnOnce(&mut World) + 'static) {
        self.events += 1;
        self.agenda.insert((time.max(self.now), self.events), Box::new(action));
    }

    pub fn after(&mut self, delay: Duration, action: impl FnOnce(&mut World) + 'static) {
        self.at(self.now + delay, action);
    }

    /// Acts after about as long as it takes to wake a process.
    pub fn soon(&mut self, action: impl FnOnce(&mut World) + 'static) {
        let delay = self.dice.micros(5..=500);
        self.after(delay, action);
    }

    /// Lets time pass until there is a verdict.
    pub fn run(&mut self) {
        while self.verdict.is_none() {
            match self.agenda.pop_first() {
                Some(((time, _), action)) if self.events < MAX_EVENTS * u64::from(self.shape.size) => {
                    self.now = time;
                    action(self);
                }
                Some(_) => self.violate(Promise::Progress, "the instance is busy for ever"),
                None => self.violate(Promise::Progress, "nothing more happens"),
            }
        }
    }

    /// Ends the run, unless it has ended.
    pub fn violate(&mut self, promise: Promise, detail: impl Display) {
        self.note(format_args!("BROKEN: {promise}: {detail}"));
        self.verdict.get_or_insert_with(|| Err(Violation::new(promise, detail)));
    }

    /// Adds a line to the trace.
    pub fn note(&mut self, text: impl Display) {
        if let Some(trace) = &mut self.trace {
            let _ = writeln!(trace, "{:11.6} {text}", self.now.since(START_TIME).as_secs_f64());
        }
    }
}
