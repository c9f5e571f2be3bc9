// SPDX-License-Identifier: MPL-2.0
//! Limits the memory and the processor time that each guest can take in one service. The owner has no such limits.
//!
//! A request's memory counts against its guest for as long as the service keeps its [`super::Caller`], even after a
//! disconnect. A guest who has used up their share of the time is throttled: their requests wait in a queue of their
//! own, in order, and delay nobody else.
//!
//! The broker has limits too, but they end at a disconnect and measure only its own loop. These cover the rest: memory
//! that a service keeps afterwards, services that have a thread, and requests that one service makes for a guest.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId, size};
use ferroflux_wire::{Errno, Error, Message};

use crate::request::{address_bytes, is_disconnect, payload_bytes};

/// The most bytes that a service holds for one guest.
const MAX_HELD: usize = 256 << 20;
/// A generous estimate of the bookkeeping for one request.
const REQUEST_BYTES: usize = 2 << 10;
/// A guest gets at most `1 / SHARE_DIVISOR` of the service's time.
const SHARE_DIVISOR: u32 = 4;
/// A guest is throttled only when `within_share_at` is further ahead than this, so a short burst is served at once.
const BURST_ALLOWANCE: Duration = Duration::from_millis(200);
/// The longest wait that one request can cause. Its measured time is too high if the process was stopped meanwhile.
const MAX_COST: Duration = Duration::from_secs(10);

/// The memory that is charged to a guest for one request. Dropping it refunds the charge.
pub(super) struct Charge {
    /// The sum over the guest's requests.
    total: Arc<AtomicUsize>,
    /// The size of the request.
    pub size: usize,
    /// The further bytes that the service has declared with [`super::Caller::hold`].
    extra: AtomicUsize,
}

fn reserve(total: &AtomicUsize, bytes: usize) -> Result<(), Error> {
    let add = |held: usize| held.checked_add(bytes).filter(|sum| *sum <= MAX_HELD);
    total.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|_| {
        let most = size::format(MAX_HELD as u64);
        Error::new(
            Errno::EAGAIN,
            format_args!("too many open requests: a service holds at most {most} for a guest"),
        )
    })
}

impl Charge {
    /// Raises the charge to `bytes` more than the size of the request, unless it is that high already.
    pub fn raise_to(&self, bytes: usize) -> Result<(), Error> {
        let more = bytes.saturating_sub(self.extra.load(Relaxed));
        reserve(&self.total, more)?;
        self.extra.fetch_add(more, Relaxed);
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total
            .fetch_sub(REQUEST_BYTES + self.size + *self.extra.get_mut(), Relaxed);
    }
}

/// A request with its charge. A request that a service makes for a guest has none.
pub(super) type ChargedRequest = (Message, Option<Arc<Charge>>);

#[derive(Default)]
struct GuestShare {
    held: Arc<AtomicUsize>,
    /// When the guest's use of time will be back within the share. Each request adds `SHARE_DIVISOR` times its
    /// duration.
    within_share_at: Timestamp,
    queue: VecDeque<ChargedRequest>,
}

/// Whether a request is served at once, is queued, or is refused.
pub(super) enum Admission {
    Now(ChargedRequest),
    Later,
    Refused(Message, Error),
}

#[derive(Default)]
pub(super) struct Shares {
    by_user: BTreeMap<UserId, GuestShare>,
    /// The guests who have queued requests, in round-robin order.
    waiting: VecDeque<UserId>,
}

impl Shares {
    /// Decides when to serve a guest's request, and charges its memory. A request that another service makes for a
    /// guest is not charged, since that service has charged the original.
    pub fn admit(&mut self, request: Message, now: Timestamp) -> Admission {
        let user = request.cred.userid;
        let (share, size) = (
            self.by_user.entry(user).or_default(),
            payload_bytes(&request) + address_bytes(&request),
        );
        let charge = match (!request.cred.is_owner()).then(|| reserve(&share.held, REQUEST_BYTES + size)) {
            None => None,
            Some(Ok(())) => Some(Arc::new(Charge {
                total: share.held.clone(),
                size,
                extra: 0.into(),
            })),
            // A disconnect frees memory, so it is never refused. It cannot be queued without a charge, so it is served
            // at once, and its sender's queued requests are dropped because they must not come after it.
            Some(Err(_)) if is_disconnect(&request) => {
                share.queue.retain(|(waiting, _)| waiting.route != request.route);
                return Admission::Now((request, None));
            }
            Some(Err(error)) => return Admission::Refused(request, error),
        };
        if share.queue.is_empty() && share.within_share_at <= now + BURST_ALLOWANCE {
            return Admission::Now((request, charge));
        }
        if share.queue.is_empty() && !self.waiting.contains(&user) {
            self.waiting.push_back(user);
        }
        share.queue.push_back((request, charge));
        Admission::Later
    }

    /// Notes how long a guest's request took.
    pub fn spend(&mut self, user: UserId, took: Duration, now: Timestamp) {
        if let Some(share) = self.by_user.get_mut(&user) {
            share.within_share_at = share.within_share_at.max(now) + (took * SHARE_DIVISOR).min(MAX_COST);
        }
    }

    /// Takes the next queued request that is due at `now`, or any if `now` is `None`.
    pub fn next(&mut self, now: Option<Timestamp>) -> Option<ChargedRequest> {
        loop {
            let is_due =
                |user: &UserId| now.is_none_or(|now| self.by_user[user].within_share_at <= now + BURST_ALLOWANCE);
            let user = self.waiting.remove(self.waiting.iter().position(is_due)?)?;
            let queue = &mut self.by_user.get_mut(&user)?.queue;
            if let Some(request) = queue.pop_front() {
                if !queue.is_empty() {
                    self.waiting.push_back(user);
                }
                return Some(request);
            }
        }
    }

    /// When the first queued request is due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.waiting
            .iter()
            .map(|user| self.by_user[user].within_share_at - BURST_ALLOWANCE)
            .min()
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::{Cred, Kind, Matchtag, Payload, Target};

    use super::*;

    fn request(user: u32, topic: &'static str) -> Message {
        let kind = Kind::Request {
            target: Target::Any,
            tag: Matchtag(1),
        };
        Message {
            cred: Cred::guest(UserId(user)),
            ..Message::new(kind, topic, Payload::None)
        }
    }

    #[test]
    fn a_request_counts_until_it_is_dropped() {
        let (mut shares, now) = (Shares::default(), Timestamp::ZERO);
        let Admission::Now((_, Some(charge))) = shares.admit(request(1, "a.b"), now) else {
            panic!()
        };
        assert!(charge.raise_to(MAX_HELD).is_err() && charge.raise_to(MAX_HELD - REQUEST_BYTES - 3).is_ok());
        assert!(matches!(shares.admit(request(1, "a.b"), now), Admission::Refused(..)));
        assert!(matches!(
            shares.admit(request(1, "a.disconnect"), now),
            Admission::Now(_)
        ));
        assert!(matches!(shares.admit(request(2, "a.b"), now), Admission::Now(_)));
        drop(charge);
        assert_eq!(shares.by_user[&UserId(1)].held.load(Relaxed), 0);
    }

    #[test]
    fn a_guest_who_has_had_their_time_waits_alone_and_in_order() {
        let (mut shares, now) = (Shares::default(), Timestamp::from_secs_f64(100.0));
        assert!(matches!(shares.admit(request(1, "a.first"), now), Admission::Now(_)));
        shares.spend(UserId(1), Duration::from_secs(1), now);
        let due = now + Duration::from_secs(SHARE_DIVISOR.into()) - BURST_ALLOWANCE;
        assert!(matches!(shares.admit(request(1, "a.second"), now), Admission::Later));
        assert!(matches!(shares.admit(request(2, "a.other"), now), Admission::Now(_)));
        assert!(shares.next(Some(now)).is_none() && shares.deadline() == Some(due));
        assert!(matches!(shares.admit(request(1, "a.third"), due), Admission::Later));
        let served: Vec<_> = std::iter::from_fn(|| shares.next(Some(due)))
            .map(|(request, _)| request.topic)
            .collect();
        assert_eq!(
            (served, shares.deadline()),
            (vec!["a.second".into(), "a.third".into()], None)
        );
    }
}
