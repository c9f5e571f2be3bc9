// SPDX-License-Identifier: MPL-2.0
//! Each guest's share of one service: of its memory, and of its time.
//!
//! A request counts against its guest for as long as the service keeps its [`super::Caller`], whatever the guest does
//! meanwhile. A guest whose requests have taken their share of the time waits, in order, and nobody waits behind them.
//! The owner's requests never come here.
//!
//! The broker's own accounts end at a disconnect, and its turns see only its loop. These cover what a service still
//! holds then, services that have a thread, and the requests that one service makes of another for a guest.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId, size};
use ferroflux_wire::{Errno, Error, Message};

use crate::request::{address_bytes, is_disconnect, payload_bytes};

/// The most bytes that a service holds for one guest.
const MAX_HELD: usize = 256 << 20;
/// What is kept of a request besides its own bytes, generously.
const REQUEST_BYTES: usize = 2 << 10;
/// A guest gets one part in this many of the time.
const PARTS: u32 = 4;
/// How far a guest may run ahead of that.
const LEAD: Duration = Duration::from_millis(200);
/// The most that one request costs, since the process may have been stopped meanwhile.
const MAX_COST: Duration = Duration::from_secs(10);

/// What one request counts for, until it is dropped.
pub(super) struct Charge {
    /// The sum over the guest's requests.
    total: Arc<AtomicUsize>,
    /// The size of the request.
    pub size: usize,
    /// What the service has said that it holds besides.
    extra: AtomicUsize,
}

fn take(total: &AtomicUsize, bytes: usize) -> Result<(), Error> {
    let add = |held: usize| held.checked_add(bytes).filter(|sum| *sum <= MAX_HELD);
    total.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|_| {
        let most = size::format(MAX_HELD as u64);
        Error::new(Errno::EAGAIN, format_args!("too many open requests: a service holds at most {most} for a guest"))
    })
}

impl Charge {
    /// Makes it count for at least `bytes` more than the request.
    pub fn raise_to(&self, bytes: usize) -> Result<(), Error> {
        let more = bytes.saturating_sub(self.extra.load(Relaxed));
        take(&self.total, more).map(|()| _ = self.extra.fetch_add(more, Relaxed))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(REQUEST_BYTES + self.size + *self.extra.get_mut(), Relaxed);
    }
}

/// A request, and what it counts for.
pub(super) type Charged = (Message, Option<Arc<Charge>>);

#[derive(Default)]
struct Share {
    held: Arc<AtomicUsize>,
    /// When the time that the guest has had will have been earned.
    paid_at: Timestamp,
    line: VecDeque<Charged>,
}

/// What becomes of a request.
pub(super) enum Admission {
    Now(Charged),
    Later,
    Refused(Message, Error),
}

#[derive(Default)]
pub(super) struct Shares {
    by_user: BTreeMap<UserId, Share>,
    /// The guests who have a line, in turn.
    waiting: VecDeque<UserId>,
}

impl Shares {
    /// Takes a request of a guest, or one that another service makes for a guest, which has been counted there.
    pub fn admit(&mut self, request: Message, now: Timestamp) -> Admission {
        let user = request.cred.userid;
        let (share, size) = (self.by_user.entry(user).or_default(), payload_bytes(&request) + address_bytes(&request));
        let charge = match (!request.cred.is_owner()).then(|| take(&share.held, REQUEST_BYTES + size)) {
            None => None,
            Some(Ok(())) => Some(Arc::new(Charge { total: share.held.clone(), size, extra: 0.into() })),
            // A disconnect gives memory back, so it is never refused. Nothing of its sender's may come after it.
            Some(Err(_)) if is_disconnect(&request) => {
                share.line.retain(|(waiting, _)| waiting.route != request.route);
                return Admission::Now((request, None));
            }
            Some(Err(error)) => return Admission::Refused(request, error),
        };
        if share.line.is_empty() && share.paid_at <= now + LEAD {
            return Admission::Now((request, charge));
        }
        if share.line.is_empty() && !self.waiting.contains(&user) {
            self.waiting.push_back(user);
        }
        share.line.push_back((request, charge));
        Admission::Later
    }

    /// Notes how long a guest's request took.
    pub fn spend(&mut self, user: UserId, took: Duration, now: Timestamp) {
        if let Some(share) = self.by_user.get_mut(&user) {
            share.paid_at = share.paid_at.max(now) + (took * PARTS).min(MAX_COST);
        }
    }

    /// The next request whose wait is over by `now`; with `None`, any that waits.
    pub fn next(&mut self, now: Option<Timestamp>) -> Option<Charged> {
        loop {
            let is_due = |user: &UserId| now.is_none_or(|now| self.by_user[user].paid_at <= now + LEAD);
            let user = self.waiting.remove(self.waiting.iter().position(is_due)?)?;
            let line = &mut self.by_user.get_mut(&user)?.line;
            if let Some(request) = line.pop_front() {
                self.waiting.extend((!line.is_empty()).then_some(user));
                return Some(request);
            }
        }
    }

    /// When the first wait is over.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.waiting.iter().map(|user| self.by_user[user].paid_at - LEAD).min()
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::{Cred, Kind, Matchtag, Payload, Target};

    use super::*;

    fn request(user: u32, topic: &'static str) -> Message {
        let kind = Kind::Request { target: Target::Any, tag: Matchtag(1) };
        Message { cred: Cred::guest(UserId(user)), ..Message::new(kind, topic, Payload::None) }
    }

    #[test]
    fn a_request_counts_until_it_is_dropped() {
        let (mut shares, now) = (Shares::default(), Timestamp::ZERO);
        let Admission::Now((_, Some(charge))) = shares.admit(request(1, "a.b"), now) else { panic!() };
        assert!(charge.raise_to(MAX_HELD).is_err() && charge.raise_to(MAX_HELD - REQUEST_BYTES - 3).is_ok());
        assert!(matches!(shares.admit(request(1, "a.b"), now), Admission::Refused(..)));
        assert!(matches!(shares.admit(request(1, "a.disconnect"), now), Admission::Now(_)));
        assert!(matches!(shares.admit(request(2, "a.b"), now), Admission::Now(_)));
        drop(charge);
        assert_eq!(shares.by_user[&UserId(1)].held.load(Relaxed), 0);
    }

    #[test]
    fn a_guest_who_has_had_their_time_waits_alone_and_in_order() {
        let (mut shares, now) = (Shares::default(), Timestamp::from_secs_f64(100.0));
        assert!(matches!(shares.admit(request(1, "a.first"), now), Admission::Now(_)));
        shares.spend(UserId(1), Duration::from_secs(1), now);
        let due = now + Duration::from_secs(PARTS.into()) - LEAD;
        assert!(matches!(shares.admit(request(1, "a.second"), now), Admission::Later));
        assert!(matches!(shares.admit(request(2, "a.other"), now), Admission::Now(_)));
        assert!(shares.next(Some(now)).is_none() && shares.deadline() == Some(due));
        assert!(matches!(shares.admit(request(1, "a.third"), due), Admission::Later));
        let served: Vec<_> = std::iter::from_fn(|| shares.next(Some(due))).map(|(request, _)| request.topic).collect();
        assert_eq!((served, shares.deadline()), (vec!["a.second".into(), "a.third".into()], None));
    }
}
