// SPDX-License-Identifier: MPL-2.0
//! The barrier of a step's nodes, which PMI-1 and PMIx share. It gives each node the data of all, one after another.

use std::collections::VecDeque;

use bytes::Bytes;
use ferroflux_pmi::Entry;
use ferroflux_wire::proto::shell::{Contribution, StepEvent, StepPhase};
use serde::de::DeserializeOwned;

use super::Step;
use crate::failure::StepFailure;
use crate::host::HostContext;

/// A node's data for PMI-1 is a list of entries, which begins with its length. Its data for PMIx begins with this
/// impossible length, so that neither is taken for the other.
const PMIX_MARK: u64 = u64::MAX;

/// The data of a barrier.
#[derive(Debug, PartialEq)]
pub(super) enum BarrierData {
    Pmi(Vec<Entry>),
    Pmix(Vec<u8>),
}

impl BarrierData {
    fn encode(&self) -> Vec<u8> {
        let encoded = match self {
            BarrierData::Pmi(entries) => postcard::to_extend(entries, Vec::new()),
            BarrierData::Pmix(data) => postcard::to_extend(&(PMIX_MARK, data), Vec::new()),
        };
        encoded.expect("a list has a known length")
    }
}

/// The barriers that this node has asked for. It is in the first, and enters the next when that has ended.
#[derive(Default)]
pub(super) struct BarrierQueue(VecDeque<BarrierData>);

impl Step {
    pub(super) fn enter_barrier(&mut self, data: BarrierData, cx: &mut HostContext) {
        self.barriers.0.push_back(data);
        if self.barriers.0.len() == 1 {
            self.enter_first_barrier(cx);
        }
    }

    fn enter_first_barrier(&self, cx: &mut HostContext) {
        let Some(data) = self.barriers.0.front() else { return };
        let contribution = Contribution {
            data: Bytes::from(data.encode()).into(),
            ..Contribution::of(cx.rank)
        };
        cx.tell(self.id, StepEvent::Reached(StepPhase::Barrier, contribution));
    }

    /// Ends the barrier that this node is in.
    pub(super) fn leave_barrier(&mut self, data: &[u8], cx: &mut HostContext) {
        let Some(own) = self.barriers.0.pop_front() else { return };
        if self.is_running() {
            self.enter_first_barrier(cx);
        }
        match gather(&own, data) {
            Some(BarrierData::Pmi(entries)) => self.finish_pmi_barrier(entries, cx),
            Some(BarrierData::Pmix(data)) => self.finish_fence(&data),
            None => {
                let note = "another node has sent malformed PMI data, or some tasks use PMI-1 while others use PMIx";
                self.fail(StepFailure::new(note), cx);
            }
        }
    }
}

/// Joins the data of all nodes, if it is all of the same kind as this node's `own`.
fn gather(own: &BarrierData, data: &[u8]) -> Option<BarrierData> {
    match own {
        BarrierData::Pmi(_) => Some(BarrierData::Pmi(
            split::<Vec<Entry>>(data)?.into_iter().flatten().collect(),
        )),
        BarrierData::Pmix(_) => {
            let mut joined = Vec::new();
            for (mark, of_node) in split::<(u64, Vec<u8>)>(data)? {
                if mark != PMIX_MARK {
                    return None;
                }
                joined.extend(of_node);
            }
            Some(BarrierData::Pmix(joined))
        }
    }
}

/// The data of each node.
fn split<T: DeserializeOwned>(mut data: &[u8]) -> Option<Vec<T>> {
    let mut parts = Vec::new();
    while !data.is_empty() {
        let (part, rest) = postcard::take_from_bytes(data).ok()?;
        parts.push(part);
        data = rest;
    }
    Some(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_data_of_nodes_is_joined_only_if_it_is_of_one_kind() {
        let join = |own: &BarrierData, other: &BarrierData| gather(own, &[own.encode(), other.encode()].concat());
        let entry = ("key".to_owned(), "value".to_owned());
        let pmi = [BarrierData::Pmi(vec![entry.clone()]), BarrierData::Pmi(Vec::new())];
        let pmix = [BarrierData::Pmix(vec![1, 2]), BarrierData::Pmix(Vec::new())];
        assert_eq!(join(&pmi[1], &pmi[0]), Some(BarrierData::Pmi(vec![entry])));
        assert_eq!(join(&pmix[0], &pmix[0]), Some(BarrierData::Pmix(vec![1, 2, 1, 2])));
        for first in &pmi {
            for second in &pmix {
                assert_eq!((join(first, second), join(second, first)), (None, None));
            }
        }
    }
}
