// SPDX-License-Identifier: MPL-2.0
//! Groups of brokers: those that are online, and those that are torpid (connected, but silent for too long).
//!
//! Each broker knows the members in its subtree, and tells its parent of changes. It holds arrivals back until its
//! whole subtree is there or a moment has passed, so rank 0 hears of a start about once for each child.

use std::time::Duration;

use ferroflux_format::{Idset, Rank};
use ferroflux_wire::proto::broker::{GroupGet, GroupMembers};
use ferroflux_wire::proto::overlay::GroupsUpdate;
use ferroflux_wire::{Empty, Error, Sender};

use super::{Broker, Cx};
use crate::{Access, Caller, Methods, Timer};

const BATCH_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct BrokerGroup {
    members: Idset,
    watchers: Vec<Caller<GroupGet>>,
}

impl BrokerGroup {
    /// Replaces the members among `scope`, and says whether that changed anything.
    fn replace(&mut self, scope: &Idset, members: &Idset, cx: &mut Cx) -> bool {
        let members = self.members.difference(scope).union(&members.intersection(scope));
        let changed = members != self.members;
        if changed {
            for watcher in &self.watchers {
                let reply = GroupMembers {
                    members: members.clone(),
                };
                cx.reply(watcher, reply);
            }
            self.members = members;
        }
        changed
    }
}

#[derive(Default)]
pub struct Groups {
    online: BrokerGroup,
    torpid: BrokerGroup,
    report: Option<Timer>,
}

impl Groups {
    pub fn online(&self) -> &Idset {
        &self.online.members
    }

    pub fn forget(&mut self, sender: &Sender) {
        for group in [&mut self.online, &mut self.torpid] {
            group.watchers.retain(|watcher| watcher.sender() != sender);
        }
    }
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.defer(Access::Anyone, |broker, GroupGet { name }, caller, cx| {
        broker.require_leader("groups are known")?;
        let group = match name.as_str() {
            GroupGet::ONLINE => &mut broker.groups.online,
            GroupGet::TORPID => &mut broker.groups.torpid,
            _ => {
                let (online, torpid) = (GroupGet::ONLINE, GroupGet::TORPID);
                return Err(Error::not_found(format_args!(
                    "no group is named {name:?}: expected {online} or {torpid}"
                )));
            }
        };
        let reply = GroupMembers {
            members: group.members.clone(),
        };
        cx.reply(caller, reply);
        if caller.is_streaming() {
            group.watchers.push(caller.clone());
        }
        Ok(())
    });
    methods.answer(Access::Owner, |broker, GroupsUpdate { online, torpid }, caller, cx| {
        let scope = broker.overlay.note_groups(caller.sender(), &torpid)?;
        broker.update_groups(&scope, Some(&online), Some(&torpid), cx);
        Ok(Empty)
    });
}

impl Broker {
    pub(super) fn come_online(&mut self, cx: &mut Cx) {
        let own = Idset::single(self.rank.0);
        self.update_groups(&own, Some(&own), None, cx);
    }

    /// A broker that leaves a running instance takes its subtree along. When all leave, nobody needs to be told.
    pub(super) fn go_offline(&mut self, cx: &mut Cx) {
        if self.overlay.parent_is_running() {
            self.update_groups(&self.overlay.subtree.clone(), Some(&Idset::new()), None, cx);
        }
    }

    /// Sets which ranks of `scope` are online and which are torpid. `None` leaves that group as it is.
    pub(super) fn update_groups(&mut self, scope: &Idset, online: Option<&Idset>, torpid: Option<&Idset>, cx: &mut Cx) {
        let had = self.groups.online.members.clone();
        let changed = online.is_some_and(|online| self.groups.online.replace(scope, online, cx))
            | torpid.is_some_and(|torpid| self.groups.torpid.replace(scope, torpid, cx));
        let online = &self.groups.online.members;
        if !changed {
            return;
        }
        if self.rank == Rank::LEADER {
            self.check_progress(cx);
        } else if *online == self.overlay.subtree || !had.is_subset(online) {
            self.report_groups(cx);
        } else if self.groups.report.is_none() {
            self.groups.report = Some(cx.after(BATCH_DELAY, Broker::report_groups));
        }
    }

    fn report_groups(&mut self, cx: &mut Cx) {
        if let Some(timer) = self.groups.report.take() {
            cx.cancel(timer);
        }
        if let Some(parent) = self.place.tree.parent(self.rank) {
            let Groups { online, torpid, .. } = &self.groups;
            cx.to(parent).send(GroupsUpdate {
                online: online.members.clone(),
                torpid: torpid.members.clone(),
            });
        }
    }
}
