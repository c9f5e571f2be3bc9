// SPDX-License-Identifier: MPL-2.0
//! Counts the messages between rank 0 and its children while an instance starts and runs one job on every node.

use std::mem;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_job::Urgency;
use ferroflux_wire::Message;
use ferroflux_wire::proto::job_manager::Drain;
use ferroflux_wire::proto::overlay::is_heartbeat;
use rustix::time::{ClockId, clock_gettime};

use crate::check::{Promise, Violation};
use crate::dice::Dice;
use crate::plan::{Script, Shape};
use crate::world::World;

/// Longer than any phase takes, so that each is over before the next begins.
const PHASE: Duration = Duration::from_millis(500);

/// The messages of one phase at rank 0, without heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// To its children.
    pub sent: u64,
    /// From them.
    pub received: u64,
    /// The payloads of both.
    pub bytes: u64,
    /// The real processor time of its turns. Only this differs from run to run.
    pub busy: Duration,
}

#[derive(Default)]
pub struct Meter {
    current: Traffic,
    phases: Vec<(&'static str, Traffic)>,
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Meter {
    /// Runs a turn of rank 0.
    pub fn time<T>(&mut self, turn: impl FnOnce() -> T) -> T {
        let (before, result) = (processor_time(), turn());
        self.current.busy += processor_time() - before;
        result
    }

    pub fn count(&mut self, from: Rank, to: Rank, message: &Message) {
        if !is_heartbeat(message) && [from, to].contains(&Rank::LEADER) {
            *if from == Rank::LEADER {
                &mut self.current.sent
            } else {
                &mut self.current.received
            } += 1;
            self.current.bytes += message.payload.to_bytes().map_or(0, |bytes| bytes.len() as u64);
        }
    }
}

/// Gives the traffic of the phases start, launch, barrier and exit, in a tree where a broker has `fanout` children.
/// Each task puts a value of `pmi_bytes` before the barrier, or none if that is 0.
pub fn count_messages(size: u32, fanout: u32, pmi_bytes: usize) -> Result<Vec<(&'static str, Traffic)>, Violation> {
    let mut world = World::new(Shape::plain(size, fanout), Dice::new(0));
    world.meter = Some(Meter::default());
    world.start_brokers();
    let script = Script {
        barrier: Some(PHASE),
        pmi_bytes,
        work: 2 * PHASE,
        ..Script::everywhere(&world.shape)
    };
    let script = world.history.add_script(script);
    world.after(PHASE, move |world| {
        world.end_phase("start");
        world.submit_one(
            Rank::LEADER,
            script,
            Urgency::DEFAULT,
            |world, accepted| match accepted {
                Ok(_) => world.call(Rank::LEADER, Drain, |world, _| world.after(PHASE, World::end_count)),
                Err(error) => world.violate(Promise::Progress, error),
            },
        );
    });
    world.after(2 * PHASE, |world| world.end_phase("launch"));
    world.after(3 * PHASE, |world| world.end_phase("barrier"));
    world.run();
    world.verdict.transpose()?;
    Ok(world.meter.unwrap_or_default().phases)
}

impl World {
    fn end_phase(&mut self, name: &'static str) {
        if let Some(meter) = &mut self.meter {
            meter.phases.push((name, mem::take(&mut meter.current)));
        }
    }

    fn end_count(&mut self) {
        self.end_phase("exit");
        let done = self
            .history
            .tasks
            .values()
            .filter(|task| task.ended.is_some() && task.signalled.is_none())
            .count();
        if done != self.nodes.len() {
            self.violate(Promise::Progress, format_args!("only {done} tasks ran to their end"));
        }
        self.verdict.get_or_insert(Ok(()));
    }
}
