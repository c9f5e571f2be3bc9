// SPDX-License-Identifier: MPL-2.0
//! The relay of rank 1, with the test in the places of its host, its parent and its child.

use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_service::Setup;
use ferroflux_service::testkit::{Rig, setup};
use ferroflux_wire::proto::broker::HelperStart;
use ferroflux_wire::proto::shell::{
    Action, Blame, Contribution, FollowOrders, Notice, Notices, Order, Orders, PROTOCOL, StepEvent, StepId, StepPhase,
};
use ferroflux_wire::{Errno, Matchtag, Rpc};

use crate::relay::Relay;
use crate::relay::lease::{Contact, GetContact};

const STEP: StepId = StepId::main(AttemptId::first(JobId(1)));
const SECOND: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(5);

/// A relay that has been sent a launch with a lease, and has asked for a host.
fn launching() -> Rig<Relay> {
    let mut rig = Rig::started(
        Relay::new(&Setup {
            rank: Rank(1),
            ..setup("node[0-3]", "")
        })
        .unwrap(),
    );
    let order = |action| Order {
        step: STEP,
        ranks: Idset::single(1),
        query: None,
        action,
    };
    rig.send(Orders(
        [Action::Launch(Default::default()), Action::Lease(LEASE)]
            .map(order)
            .into(),
    ));
    rig
}

fn connect_host(rig: &mut Rig<Relay>) -> Matchtag {
    rig.ignore(HelperStart::TOPIC);
    rig.send(FollowOrders {
        versions: PROTOCOL,
        incarnation: None,
        attempts: Vec::new(),
    })
}

/// For each order that the host has been sent, the end of the lease if it has one.
fn lease_ends(rig: &mut Rig<Relay>, host: Matchtag) -> Vec<Option<Timestamp>> {
    let orders = rig
        .responses::<Orders>(host)
        .into_iter()
        .flat_map(|orders| orders.unwrap().0);
    orders
        .map(|order| {
            if let Action::RunUntil(time) = order.action {
                Some(time)
            } else {
                None
            }
        })
        .collect()
}

#[test]
fn a_lease_runs_from_the_last_sure_contact_until_the_step_ends() {
    let mut rig = launching();
    let (host, began) = (connect_host(&mut rig), rig.now);
    assert_eq!(lease_ends(&mut rig, host), []);
    rig.serve(|_: GetContact| Ok(Contact { age: Duration::ZERO }));
    assert_eq!(lease_ends(&mut rig, host)[..2], [None, Some(began + LEASE)]);

    // An answer that comes late proves only what held when it was asked for.
    rig.advance(SECOND);
    rig.advance(60 * SECOND);
    rig.serve(|_: GetContact| Ok(Contact { age: SECOND / 2 }));
    assert_eq!(lease_ends(&mut rig, host), [Some(began + SECOND / 2 + LEASE)]);

    rig.ignore(Notices::TOPIC);
    rig.send(Notices(vec![Notice {
        step: STEP,
        news: StepEvent::Reached(StepPhase::Finished, Contribution::of(Rank(1))),
    }]));
    rig.advance(60 * SECOND);
}

#[test]
fn a_launch_waits_while_there_is_no_contact_and_a_child_learns_its_age() {
    let mut rig = launching();
    let host = connect_host(&mut rig);
    let child = rig.send(GetContact { max_age: SECOND });
    rig.advance(60 * SECOND);
    rig.serve(|_: GetContact| Ok(Contact { age: SECOND }));
    assert_eq!(rig.response::<Contact>(child).unwrap().age, 61 * SECOND);
    rig.serve(|_: GetContact| Err(Errno::EHOSTUNREACH.into()));
    assert_eq!(lease_ends(&mut rig, host), []);
}

#[test]
fn a_host_that_cannot_start_is_the_fault_of_its_node() {
    let mut rig = launching();
    rig.serve(|_: HelperStart| Err(Errno::ENOENT.into()));
    let Notices(notices) = rig.take_request().body;
    let news: Vec<_> = notices.into_iter().map(|notice| notice.news).collect();
    let [
        StepEvent::Failed { blame, .. },
        StepEvent::Reached(StepPhase::Started, started),
        StepEvent::Reached(StepPhase::Finished, _),
    ] = &news[..]
    else {
        panic!("expected a failed launch, not {news:?}");
    };
    assert!(matches!(blame, Blame::Node(Rank(1))) && started.idle == Idset::single(1));
}
