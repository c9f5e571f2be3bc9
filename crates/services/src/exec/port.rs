// SPDX-License-Identifier: MPL-2.0
//! Passes a job's port from its first node to all of its nodes, whose launches wait for it.
//!
//! The port is not stored. After a restart the first node repeats it, with its other events.

use ferroflux_format::{Idset, Rank};
use ferroflux_wire::proto::shell::{Action, StepId};
use serde::{Deserialize, Serialize};

use super::context::OrderOutbox;

#[derive(Default, Serialize, Deserialize)]
pub(super) enum SharedPort {
    /// The first node has not told it yet, or the job has only one node.
    #[default]
    Unknown,
    /// `None` if the first node found no free port.
    Known(Option<u16>),
}

impl SharedPort {
    /// Sends the port to `ranks`, unless that has been done.
    pub fn announce(&mut self, step: StepId, ranks: &Idset, port: Option<u16>, outbox: &mut OrderOutbox) {
        if let SharedPort::Unknown = self {
            *self = SharedPort::Known(port);
            outbox.send(step, ranks.clone(), Action::Port(port));
        }
    }

    /// Sends it again to a rank that has been away, and may have missed it.
    pub fn repeat(&self, step: StepId, rank: Rank, outbox: &mut OrderOutbox) {
        if let SharedPort::Known(port) = self {
            outbox.send(step, Idset::single(rank.0), Action::Port(*port));
        }
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::JobId;
    use ferroflux_job::AttemptId;

    use super::*;

    #[test]
    fn all_ranks_get_the_port_once_and_one_that_comes_back_gets_it_again() {
        let (step, ranks) = (StepId::main(AttemptId::first(JobId(1))), Idset::below(3));
        let (mut port, mut outbox) = (SharedPort::default(), OrderOutbox::default());
        port.repeat(step, Rank(1), &mut outbox);
        port.announce(step, &ranks, Some(20001), &mut outbox);
        port.announce(step, &ranks, Some(20002), &mut outbox);
        port.repeat(step, Rank(2), &mut outbox);
        let sent = outbox
            .0
            .iter()
            .map(|order| format!("{} {:?}", order.ranks, order.action));
        assert_eq!(
            sent.collect::<Vec<_>>(),
            ["0-2 Port(Some(20001))", "2 Port(Some(20001))"]
        );
    }
}
