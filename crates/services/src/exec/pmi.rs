// SPDX-License-Identifier: MPL-2.0
//! The part of PMI that is common to all nodes of a step: barriers and published names.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferroflux_format::Idset;
use ferroflux_pmi::{Code, NameRequest, PmiRequest};
use ferroflux_wire::proto::shell::{Action, Contribution, Series, StepId};
use serde::{Deserialize, Serialize};

use super::context::OrderOutbox;
use super::durable::Durable;

/// The barriers of one step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct PmiState {
    /// The ranks that run no task, and so enter no barrier.
    idle: Idset,
    /// The entries into each open barrier. There can be two, since after a restart the hosts repeat their last two.
    barriers: BTreeMap<u64, Contribution>,
    /// The last barrier that has ended, with its data, for a node that was away then.
    last: Option<(u64, Bytes)>,
    /// The size of the data of all barriers that have ended.
    sent_bytes: u64,
}

impl PmiState {
    /// Records that some ranks have entered a barrier of a step that runs on `ranks`. An error is fatal to the step.
    pub fn enter(
        &mut self,
        step: StepId,
        ranks: &Idset,
        contribution: Contribution,
        outbox: &mut OrderOutbox,
    ) -> Result<(), String> {
        let number = contribution.barrier;
        match &self.last {
            Some((last, data)) if number == *last => outbox.send(step, contribution.ranks, leave(number, data.clone())),
            Some((last, _)) if number < *last => {}
            _ => {
                let gathered = self.barriers.entry(number).or_default();
                // A host that is resumed repeats its entry.
                if !contribution.ranks.is_subset(&gathered.ranks) {
                    gathered.merge(contribution);
                }
                if gathered.data_size > Contribution::MAX_DATA_SIZE.saturating_sub(self.sent_bytes) {
                    self.barriers.remove(&number);
                    return Err(format!(
                        "the tasks have put over {} MiB through PMI",
                        Contribution::MAX_DATA_SIZE >> 20
                    ));
                }
                self.end_full_barriers(step, ranks, outbox);
            }
        }
        Ok(())
    }

    /// Whether some ranks are in a barrier that others have not entered.
    pub fn is_in_barrier(&self) -> bool {
        !self.barriers.is_empty()
    }

    /// Stops waiting for ranks that run no task.
    pub fn stop_waiting_for(&mut self, step: StepId, ranks: &Idset, idle: &Idset, outbox: &mut OrderOutbox) {
        self.idle.insert_all(idle);
        self.end_full_barriers(step, ranks, outbox);
    }

    fn end_full_barriers(&mut self, step: StepId, ranks: &Idset, outbox: &mut OrderOutbox) {
        let is_full = |contribution: &Contribution| ranks.difference(&self.idle).is_subset(&contribution.ranks);
        while let Some(number) = self
            .barriers
            .iter()
            .find(|(_, contribution)| is_full(contribution))
            .map(|(number, _)| *number)
        {
            let Contribution {
                ranks, data, data_size, ..
            } = self.barriers.remove(&number).unwrap_or_default();
            let data = data.freeze();
            self.sent_bytes += data_size;
            self.barriers.retain(|other, _| *other > number);
            self.last = (number > 0).then(|| (number, data.clone()));
            outbox.send(step, ranks, leave(number, data));
        }
    }
}

/// The order to leave a barrier. In an instance that is not resumable `number` is 0, and the order is never repeated.
fn leave(number: u64, data: Bytes) -> Action {
    let action = Action::LeaveBarrier(data);
    if number > 0 {
        Action::Once(Series::Barrier, number, Box::new(action))
    } else {
        action
    }
}

/// Reads a line of the wire protocol that publishes, unpublishes or looks up a name.
pub(super) fn parse_name_request(line: &str) -> Result<NameRequest, i32> {
    match PmiRequest::parse(line) {
        Ok(PmiRequest::Name(request)) => Ok(request),
        _ => Err(Code::FAIL.0),
    }
}

/// Serves a name request of the main step. A duplicate has taken effect already, so it is only answered.
pub(super) fn serve_name(durable: &mut Durable, line: &str, is_new: bool) -> Result<String, i32> {
    match parse_name_request(line)? {
        NameRequest::Publish { service, port } if !is_new => {
            let has_succeeded = durable.name(&service) == Some(&port);
            if has_succeeded { Ok(port) } else { Err(Code::FAIL.0) }
        }
        NameRequest::Unpublish { .. } if !is_new => Ok(String::new()),
        request => durable.apply_name_request(request).map_err(|code| code.0),
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::{JobId, Rank};
    use ferroflux_job::AttemptId;

    use super::*;

    #[test]
    fn a_barrier_takes_each_rank_once_and_ends_again_for_one_that_missed_its_end() {
        let (step, ranks) = (StepId::main(AttemptId::first(JobId(1))), Idset::below(3));
        let (mut pmi, mut outbox) = (PmiState::default(), OrderOutbox::default());
        pmi.stop_waiting_for(step, &ranks, &Idset::single(2), &mut outbox);
        for (rank, data) in [(0, "a"), (0, "a"), (1, "b"), (1, "b")] {
            let contribution = Contribution {
                barrier: 1,
                data: data.into(),
                ..Contribution::of(Rank(rank))
            };
            pmi.enter(step, &ranks, contribution, &mut outbox).unwrap();
        }
        assert!(!pmi.is_in_barrier());
        assert_eq!(
            outbox.0.iter().map(|order| order.ranks.to_string()).collect::<Vec<_>>(),
            ["0-1", "1"]
        );
        for order in outbox.0 {
            let Action::Once(Series::Barrier, 1, action) = order.action else {
                panic!("expected the barrier's end")
            };
            assert!(matches!(*action, Action::LeaveBarrier(data) if data == "ab"));
        }
    }

    #[test]
    fn a_repeated_name_request_gets_its_first_answer() {
        let (mut durable, publish) = (Durable::default(), "cmd=publish_name service=a port=x");
        assert_eq!(serve_name(&mut durable, publish, true), Ok("x".to_owned()));
        assert_eq!(serve_name(&mut durable, publish, false), Ok("x".to_owned()));
        assert_eq!(serve_name(&mut durable, publish, true), Err(Code::FAIL.0));
    }
}
