// SPDX-License-Identifier: MPL-2.0
//! Receipts, by which a submitter learns which jobs were created when a restart has lost the answer to its batch.
//!
//! The submitter gives each batch a *ticket*, and the *receipt* lists that batch's job ids. It enters the ledger in the
//! transaction that records the jobs, so a batch with no receipt has no job. Only the latest receipts are kept. A
//! ticket that is as old as a dropped one gets an error, since its batch may or may not have been accepted.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_service::Access;
use ferroflux_wire::proto::ingest::Ticket;
use ferroflux_wire::proto::job_manager::{GetReceipt, Receipt};
use ferroflux_wire::{Errno, Error};

use super::Topics;

/// How many ids are kept, at 16 bytes each.
const CAPACITY: usize = if cfg!(test) { 100 } else { 1 << 18 };
/// The size of a receipt besides its ids, counted in ids.
const OVERHEAD: usize = 8;
/// How far a guest's clock may be ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// A batch, and who submitted it.
pub(super) type ReceiptKey = (Ticket, UserId);

pub(super) struct Receipts {
    owner: UserId,
    /// Whether receipts are kept. Without a `statedir` no job survives a restart, so nobody would ask for one.
    are_wanted: bool,
    kept: BTreeMap<ReceiptKey, Receipt>,
    size: usize,
    /// The receipts of tickets up to this time may have been dropped.
    horizon: Timestamp,
}

impl Receipts {
    pub fn new(owner: UserId, are_wanted: bool) -> Receipts {
        Receipts {
            owner,
            are_wanted,
            kept: BTreeMap::new(),
            size: 0,
            horizon: Timestamp::ZERO,
        }
    }

    /// Whether a batch with this ticket gets a receipt.
    pub fn wants(&self, key: ReceiptKey, now: Timestamp) -> bool {
        self.are_wanted && !self.is_from_future(key, now)
    }

    /// Whether a guest's ticket is dated too far ahead. The oldest receipts are dropped first, so such tickets would
    /// displace all others.
    fn is_from_future(&self, (Ticket(time, _), user): ReceiptKey, now: Timestamp) -> bool {
        user != self.owner && time > now + CLOCK_SKEW
    }

    pub fn horizon(&self) -> Timestamp {
        self.horizon
    }

    /// Notes that the receipts of tickets up to `time` may be missing.
    pub fn raise_horizon(&mut self, time: Timestamp) {
        self.horizon = self.horizon.max(time);
    }

    pub fn get(&self, key: ReceiptKey) -> Option<&Receipt> {
        self.kept.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ReceiptKey, &Receipt)> {
        self.kept.iter().map(|(key, receipt)| (*key, receipt))
    }

    pub fn keep(&mut self, key: ReceiptKey, receipt: Receipt) {
        self.size += OVERHEAD + receipt.ids.len();
        self.size -= self.kept.insert(key, receipt).map_or(0, |old| OVERHEAD + old.ids.len());
        while self.size > CAPACITY
            && let Some(((Ticket(time, _), _), oldest)) = self.kept.pop_first()
        {
            self.size -= OVERHEAD + oldest.ids.len();
            self.raise_horizon(time);
        }
    }

    /// Notes that the jobs of a batch could not be recorded after all.
    pub fn take_back(&mut self, key: ReceiptKey) {
        self.keep(key, Receipt::default());
    }

    fn look_up(&self, key @ (Ticket(time, _), _): ReceiptKey) -> Result<Receipt, Error> {
        match self.get(key) {
            Some(receipt) => Ok(receipt.clone()),
            None if self.are_wanted && time > self.horizon => Ok(Receipt::default()),
            None => Err(Error::new(
                Errno::ERANGE,
                "the instance no longer knows which jobs that submission made",
            )),
        }
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Anyone, |manager, GetReceipt { ticket }, caller, cx| {
        let (key, caller) = ((ticket, caller.cred().userid), caller.clone());
        if manager.receipts.is_from_future(key, cx.wall_time()) {
            return Err(Error::new(
                Errno::ERANGE,
                "the ticket is from the future: a clock is wrong",
            ));
        }
        // If the batch has not arrived, an empty receipt is stored. The batch is then refused if it arrives later.
        let receipt = manager.receipts.look_up(key)?;
        manager.receipts.keep(key, receipt);
        manager
            .commits
            .after_commit(move |manager, cx| cx.respond(&caller, manager.receipts.look_up(key)));
        Ok(())
    });
}
