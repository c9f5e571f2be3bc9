// SPDX-License-Identifier: MPL-2.0
//! Following the brokers as they join, fall silent and leave.
//!
//! A broker that joins is not usable until its hardware has been examined, where discovery or verification asks for
//! that. So no job lands on a node that is about to be drained.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::verify::{NodeHardware, Policy};
use ferroflux_service::{Caller, Level};
use ferroflux_wire::proto::broker::{GroupGet, GroupMembers, StateWait};
use ferroflux_wire::proto::resource::{DrainEvent, Hardware, HardwareSurvey, Surveyed, WaitUp};
use ferroflux_wire::{Empty, Error, Sender};
use serde_json::json;

use super::discovery::Discovery;
use super::{Cx, ResourceService, journal};

/// How long queries wait for a survey, and how long after a failed one the next is tried.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);

/// The state of each broker.
#[derive(Default)]
pub struct BrokerMonitor {
    brokers: Idset,
    /// Whether a broker that leaves may come back.
    brokers_return: bool,
    /// `None` until the broker has first reported the group's members.
    online: Option<Idset>,
    torpid: Idset,
    /// Those that will not come back.
    lost: Idset,
    /// Those that have been examined since they last joined.
    examined: Idset,
    /// Those that have been asked for their hardware and have not answered, or that wait to be asked again.
    surveying: Idset,
    /// Those of `surveying` that queries still wait for.
    awaited: Idset,
    waiters: Vec<(usize, Caller<WaitUp>)>,
}

impl BrokerMonitor {
    pub fn new(brokers: Idset, brokers_return: bool) -> Self {
        Self {
            brokers,
            brokers_return,
            ..Self::default()
        }
    }

    pub fn brokers(&self) -> &Idset {
        &self.brokers
    }

    pub fn online(&self) -> Idset {
        self.online.clone().unwrap_or_default()
    }

    pub fn torpid(&self) -> &Idset {
        &self.torpid
    }

    pub fn lost(&self) -> &Idset {
        &self.lost
    }

    /// The brokers that can run a job.
    pub fn usable(&self) -> Idset {
        self.online().intersection(&self.examined).difference(&self.torpid)
    }

    /// Whether it is known who is online, and no survey is worth waiting for.
    pub fn is_settled(&self) -> bool {
        self.online.is_some() && self.awaited.is_empty()
    }

    pub fn lose(&mut self, ranks: &Idset) {
        self.lost.insert_all(ranks);
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.waiters.retain(|(_, caller)| caller.sender() != sender);
    }
}

pub fn wait_up(
    service: &mut ResourceService,
    request: WaitUp,
    caller: &Caller<WaitUp>,
    cx: &mut Cx,
) -> Result<(), Error> {
    let size = service.monitor.brokers.len();
    if request.up > size {
        return Err(Error::protocol(format_args!(
            "up: {} is more than the {size} brokers",
            request.up
        )));
    }
    service.monitor.waiters.push((request.up, caller.clone()));
    service.wake_waiters(cx);
    Ok(())
}

impl ResourceService {
    /// Starts to follow the brokers. Our own is examined at once, so that one broker needs no wait for its inventory.
    pub(super) fn watch_brokers(&mut self, cx: &mut Cx) {
        watch_group(GroupGet::ONLINE, Self::on_online, cx);
        watch_group(GroupGet::TORPID, Self::on_torpid, cx);
        self.examine(&Idset::single(Rank::LEADER.0), cx);
        if self.discovery.is_some() && self.monitor.brokers.len() > 1 {
            cx.call(StateWait, |service: &mut Self, result, cx| {
                if let (Ok(Empty), Some(discovery)) = (result, &mut service.discovery) {
                    discovery.running = true;
                    service.conclude_discovery(cx);
                }
            });
        }
    }

    fn on_online(&mut self, members: Idset, cx: &mut Cx) {
        let before = self.monitor.online.replace(members.clone()).unwrap_or_default();
        let (joined, left) = (members.difference(&before), before.difference(&members));
        self.post_change("online", &joined, cx);
        self.post_change("offline", &left, cx);
        self.monitor.examined.remove_all(&left);
        if !self.monitor.brokers_return {
            self.monitor.lose(&left);
        }
        self.examine(&joined, cx);
        self.conclude_discovery(cx);
        self.announce(cx);
        self.wake_waiters(cx);
    }

    fn on_torpid(&mut self, members: Idset, cx: &mut Cx) {
        let before = std::mem::replace(&mut self.monitor.torpid, members.clone());
        self.post_change("torpid", &members.difference(&before), cx);
        self.post_change("lively", &before.difference(&members), cx);
        self.announce(cx);
    }

    fn post_change(&mut self, event: &str, ranks: &Idset, cx: &mut Cx) {
        if !ranks.is_empty() {
            self.journal
                .post(event, &json!({"idset": ranks}), &self.inventory.resources, cx);
        }
    }

    fn wake_waiters(&mut self, cx: &mut Cx) {
        let Some(online) = self.monitor.online.as_ref().map(Idset::len) else {
            return;
        };
        for (_, caller) in self.monitor.waiters.extract_if(.., |(wanted, _)| *wanted == online) {
            cx.reply(&caller, Empty);
        }
    }

    /// Verifies brokers anew, after a change to what they must match. They get no job meanwhile.
    pub(super) fn examine_again(&mut self, ranks: &Idset, cx: &mut Cx) {
        let ranks = ranks.intersection(&self.monitor.examined);
        if self.discovery.is_none() {
            self.monitor.examined.remove_all(&ranks);
            self.examine(&ranks, cx);
        }
    }

    fn examine(&mut self, ranks: &Idset, cx: &mut Cx) {
        if self.discovery.is_none() && self.settings.verification().is_none() {
            return self.monitor.examined.insert_all(ranks);
        }
        let ranks = ranks
            .difference(&self.monitor.examined)
            .difference(&self.monitor.surveying);
        if ranks.is_empty() {
            return;
        }
        self.monitor.surveying.insert_all(&ranks);
        self.monitor.awaited.insert_all(&ranks);
        let overdue = ranks.clone();
        let timer = cx.after(SURVEY_TIMEOUT, move |service: &mut Self, cx| {
            service.monitor.awaited.remove_all(&overdue);
            service.conclude_discovery(cx);
        });
        cx.call(
            HardwareSurvey { ranks: ranks.clone() },
            move |service: &mut Self, result, cx| {
                cx.cancel(timer);
                service.on_survey(&ranks, result.unwrap_or_default(), cx);
            },
        );
    }

    fn on_survey(&mut self, asked: &Idset, surveyed: Surveyed, cx: &mut Cx) {
        self.monitor.awaited.remove_all(asked);
        let mut silent = asked.clone();
        for hardware in surveyed.kinds {
            let hardware = Hardware {
                ranks: hardware.ranks.intersection(asked),
                ..hardware
            };
            silent.remove_all(&hardware.ranks);
            self.monitor.surveying.remove_all(&hardware.ranks);
            let present = self.monitor.online().union(&Idset::single(Rank::LEADER.0));
            self.monitor.examined.insert_all(&hardware.ranks.intersection(&present));
            let has_expectations = self.discovery.as_ref().is_none_or(Discovery::is_nested);
            if let Some(policy) = self.settings.verification().filter(|_| has_expectations) {
                self.verify(&hardware, policy, cx);
            }
            if let Some(discovery) = &mut self.discovery {
                discovery.add(hardware);
            }
        }
        if !silent.is_empty() {
            cx.log(
                Level::Warning,
                format_args!("rank {silent} did not report its hardware"),
            );
            cx.after(SURVEY_TIMEOUT, move |service: &mut Self, cx| {
                service.monitor.surveying.remove_all(&silent);
                service.examine(&silent.intersection(&service.monitor.online()), cx);
            });
        }
        self.conclude_discovery(cx);
        self.announce(cx);
    }

    /// Drains the ranks that differ from the inventory, with one event for each reason.
    fn verify(&mut self, hardware: &Hardware, policy: Policy, cx: &mut Cx) {
        let resources = self.inventory.resources.clone();
        let (children, memory) = (hardware.topology.children(), hardware.topology.total_memory());
        let mut faults = BTreeMap::<String, Idset>::new();
        for rank in hardware
            .ranks
            .difference(&self.excluded)
            .difference(&self.admin_state.drained())
            .ranks()
        {
            let Some(offered) = resources.children(rank) else {
                continue;
            };
            let (named, actual) = (resources.host(rank), self.hosts.get(rank.index()));
            let expected = NodeHardware {
                host: named.as_deref(),
                children: offered,
                memory: self.inventory.memory.of(rank),
            };
            if let Some(reason) = policy.compare(
                expected,
                NodeHardware {
                    host: actual.as_deref(),
                    children: &children,
                    memory,
                },
            ) {
                faults.entry(reason).or_default().insert(rank.0);
            }
        }
        for (reason, idset) in faults {
            let nodelist = resources.hosts_of(&idset);
            cx.log(Level::Error, format_args!("draining {nodelist}: {reason}"));
            let event = DrainEvent {
                idset,
                nodelist,
                reason: Some(reason),
                overwrite: 0,
            };
            self.apply_drain(&event, cx, journal::log_failure);
        }
    }
}

fn watch_group(name: &'static str, on_change: fn(&mut ResourceService, Idset, &mut Cx), cx: &mut Cx) {
    cx.stream(
        GroupGet { name: name.into() },
        move |service, result, cx| match result {
            Ok(GroupMembers { members }) => on_change(service, members, cx),
            Err(error) => cx.fail(format_args!("can't follow the group {name}: {error}")),
        },
    );
}
