// SPDX-License-Identifier: MPL-2.0
//! Renewing the leases of this node's tasks. `exec::lease` says why a job that may run again has one.
//!
//! A lease runs from the last time at which this node surely had contact with rank 0. To learn that time a relay asks
//! its parent, which answers with the age of its own contact, and first asks its parent if that is too old. So each
//! broker works only for its children, and none asks while no lease depends on it.
//!
//! The relay counts the age back from the time at which it asked. An answer that was held up on its way, as in a broker
//! that hung, therefore proves no later contact than there was.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_service::{Access, Caller, Context, Methods, Timer};
use ferroflux_wire::proto::shell::{Action, Order, StepId};
use ferroflux_wire::{json_body, rpc};
use serde::{Deserialize, Serialize};

use super::Relay;

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// How often a lease is renewed.
pub(crate) fn renewal_period(lease: Duration) -> Duration {
    (lease / 20).max(SHORTEST_PERIOD)
}

/// Asks the parent for the age of its contact with rank 0.
#[derive(Serialize, Deserialize)]
pub(super) struct GetContact {
    /// An older contact is to be renewed first.
    pub max_age: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Contact {
    pub age: Duration,
}

json_body!(GetContact, Contact);
rpc!(GetContact => Contact, "shell-relay.contact");

pub(super) fn methods(methods: &mut Methods<Relay>) {
    methods.defer(
        Access::Owner,
        |relay: &mut Relay, GetContact { max_age }, caller, cx| {
            let age = relay.leases.contact_age(cx.now());
            if age <= max_age {
                cx.reply(caller, Contact { age });
            } else {
                relay.leases.children.push(caller.clone());
                relay.leases.ask_parent(max_age, cx);
            }
            Ok(())
        },
    );
}

pub(super) struct RenewedLeases {
    rank: Rank,
    parent: Option<Rank>,
    /// The steps that run here with a lease, and its length.
    steps: BTreeMap<StepId, Duration>,
    /// The last sure contact with rank 0, on the steady clock.
    contact: Timestamp,
    is_asking: bool,
    /// The children that wait for the parent's answer.
    children: Vec<Caller<GetContact>>,
    next_renewal: Option<(Timestamp, Timer)>,
    is_renewal_due: bool,
}

impl RenewedLeases {
    pub fn new(rank: Rank, parent: Option<Rank>) -> RenewedLeases {
        RenewedLeases {
            rank,
            parent,
            steps: BTreeMap::new(),
            contact: Timestamp::ZERO,
            is_asking: false,
            children: Vec::new(),
            next_renewal: None,
            is_renewal_due: false,
        }
    }

    fn contact_age(&self, now: Timestamp) -> Duration {
        if self.parent.is_some() {
            now.since(self.contact)
        } else {
            Duration::ZERO
        }
    }

    /// Prepares orders for the host, and tells whether they may be sent now. Each lease among them becomes the time until
    /// which its step may run, and the renewals that are due are added.
    ///
    /// Orders with a lease wait for a recent contact. Without one, a launch that was long on its way could start tasks
    /// of an attempt that rank 0 has given up.
    pub fn prepare(&mut self, orders: &mut Vec<Order>, cx: &mut Context<Relay>) -> bool {
        let age = self.contact_age(cx.now());
        for order in orders.iter() {
            if let Action::Lease(lease) = order.action
                && age > lease / 2
            {
                self.ask_parent(renewal_period(lease), cx);
                return false;
            }
        }
        let contact = cx.now() - age;
        for order in orders.iter_mut() {
            match order.action {
                Action::Lease(lease) => {
                    order.action = Action::RunUntil(cx.to_wall(contact + lease));
                    self.steps.insert(order.step, lease);
                    self.renew_at(contact + renewal_period(lease), cx);
                }
                Action::Abandon | Action::Forget => self.end(order.step),
                // Each job gets its lease again when it is resumed.
                Action::Welcome(_) => self.end_all(),
                _ => {}
            }
        }
        if mem::take(&mut self.is_renewal_due) {
            for (&step, &lease) in &self.steps {
                let action = Action::RunUntil(cx.to_wall(contact + lease));
                orders.push(Order {
                    step,
                    ranks: Idset::single(self.rank.0),
                    query: None,
                    action,
                });
            }
        }
        true
    }

    /// Stops renewing the lease of a step.
    pub fn end(&mut self, step: StepId) {
        self.steps.remove(&step);
    }

    pub fn end_all(&mut self) {
        self.steps.clear();
    }

    /// Sets the timer, unless it is set for an earlier time.
    fn renew_at(&mut self, time: Timestamp, cx: &mut Context<Relay>) {
        if let Some((_, timer)) = self.next_renewal.take_if(|(planned, _)| *planned > time) {
            cx.cancel(timer);
        }
        self.next_renewal
            .get_or_insert_with(|| (time, cx.at(time, |relay, cx| relay.leases.renew(cx))));
    }

    fn renew(&mut self, cx: &mut Context<Relay>) {
        self.next_renewal = None;
        let Some(period) = self.steps.values().min().copied().map(renewal_period) else {
            return;
        };
        self.renew_at(cx.now() + period, cx);
        if self.parent.is_some() {
            self.ask_parent(period, cx);
        } else {
            self.is_renewal_due = true;
        }
    }

    fn ask_parent(&mut self, max_age: Duration, cx: &mut Context<Relay>) {
        let Some(parent) = self.parent.filter(|_| !self.is_asking) else {
            return;
        };
        self.is_asking = true;
        let asked_at = cx.now();
        cx.to(parent).call(GetContact { max_age }, move |relay, result, cx| {
            let leases = &mut relay.leases;
            if let Ok(Contact { age }) = result {
                leases.contact = leases.contact.max(asked_at - age);
                leases.is_renewal_due = true;
                leases.is_asking = false;
            } else {
                // The parent is lost or stopping. Orders that wait must not make this ask again at once.
                cx.after(SHORTEST_PERIOD, |relay, _| relay.leases.is_asking = false);
            }
            for child in mem::take(&mut leases.children) {
                let contact = Contact {
                    age: leases.contact_age(cx.now()),
                };
                cx.respond(&child, result.as_ref().map(|_| contact).map_err(Clone::clone));
            }
        });
    }
}
