// SPDX-License-Identifier: MPL-2.0
//! What became of the latest batches that came with a ticket, for submitters whose answer a restart has lost.
//!
//! A receipt enters the ledger in the transaction that records its jobs, so a batch that has none has no job. Only the
//! latest receipts are kept. Of a ticket as old as one that was dropped nothing can be said, and nothing is guessed.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_service::Access;
use ferroflux_wire::proto::ingest::Ticket;
use ferroflux_wire::proto::job_manager::{GetReceipt, Receipt};
use ferroflux_wire::{Errno, Error};

use super::{JobManager, Topics};

/// How many ids are kept, at 16 bytes each.
const CAPACITY: usize = if cfg!(test) { 100 } else { 1 << 18 };
/// What a receipt takes beside its ids, counted in ids.
const OVERHEAD: usize = 8;
/// How far a guest's clock may be ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// A batch, and who submitted it.
pub(super) type Claim = (Ticket, UserId);

#[derive(Default)]
pub(super) struct Receipts {
    /// Without a `statedir` no submitter comes back.
    are_wanted: bool,
    kept: BTreeMap<Claim, Receipt>,
    size: usize,
    /// The receipts of tickets up to this time may have been dropped.
    pub horizon: Timestamp,
}

impl Receipts {
    pub fn new(are_wanted: bool) -> Receipts {
        Receipts { are_wanted, ..Receipts::default() }
    }

    pub fn are_wanted(&self) -> bool {
        self.are_wanted
    }

    pub fn get(&self, claim: Claim) -> Option<&Receipt> {
        self.kept.get(&claim)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Claim, &Receipt)> {
        self.kept.iter().map(|(claim, receipt)| (*claim, receipt))
    }

    pub fn keep(&mut self, claim: Claim, receipt: Receipt) {
        self.size += OVERHEAD + receipt.ids.len();
        self.size -= self.kept.insert(claim, receipt).map_or(0, |old| OVERHEAD + old.ids.len());
        while self.size > CAPACITY
            && let Some(((Ticket(time, _), _), oldest)) = self.kept.pop_first()
        {
            self.size -= OVERHEAD + oldest.ids.len();
            self.horizon = self.horizon.max(time);
        }
    }

    /// Notes that the jobs of a batch could not be recorded after all.
    pub fn take_back(&mut self, claim: Claim) {
        self.keep(claim, Receipt::default());
    }

    fn look_up(&self, claim @ (Ticket(time, _), _): Claim) -> Result<Receipt, Error> {
        match self.get(claim) {
            Some(receipt) => Ok(receipt.clone()),
            None if self.are_wanted && time > self.horizon => Ok(Receipt::default()),
            None => Err(Error::new(Errno::ERANGE, "the instance no longer knows which jobs that submission made")),
        }
    }
}

impl JobManager {
    /// Whether a ticket may have a receipt. Guests' tickets from the far future would push out all others for good.
    pub(super) fn takes_ticket(&self, (Ticket(time, _), user): Claim, now: Timestamp) -> bool {
        user == self.owner || time <= now + CLOCK_SKEW
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Anyone, |manager, GetReceipt { ticket }, caller, cx| {
        let (claim, caller) = ((ticket, caller.cred().userid), caller.clone());
        if !manager.takes_ticket(claim, cx.wall_time()) {
            return Err(Error::new(Errno::ERANGE, "the ticket is from the future: a clock is wrong"));
        }
        // An empty receipt shuts out a batch that is still on its way.
        let receipt = manager.receipts.look_up(claim)?;
        manager.receipts.keep(claim, receipt);
        manager.after_commit(move |manager, cx| cx.respond(&caller, manager.receipts.look_up(claim)));
        Ok(())
    });
}
