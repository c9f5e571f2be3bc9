// SPDX-License-Identifier: MPL-2.0
//! The gate, the join and the test kit, on a small service.

use std::mem;
use std::time::Duration;

use ferroflux_wire::proto::kvs::{Apply, Key, Op, Read};
use ferroflux_wire::{Empty, Errno, Error, Rpc, Sender, empty_body, rpc};

use crate::testkit::Rig;
use crate::{Access, Caller, Context, Gate, Join, Methods, Service};

empty_body! { Subscribe, Count }
rpc!(Subscribe => stream Empty, "toy.subscribe");
rpc!(Count => Empty, "toy.count");

#[derive(Default)]
struct Toy {
    is_ready: bool,
    gate: Gate<Toy>,
    subscribers: Vec<Caller<Subscribe>>,
    notes: Vec<String>,
    flushes: usize,
}

impl Service for Toy {
    fn methods(methods: &mut Methods<Toy>) {
        let mut gated = methods.gated(|toy, _| (!toy.is_ready).then_some(&mut toy.gate));
        gated.defer(Access::Owner, |toy, Subscribe, caller, _| {
            toy.subscribers.push(caller.clone());
            Ok(())
        });
        gated.answer(Access::Owner, |toy, Count, _, _| {
            toy.notes.push(format!("{} subscribers", toy.subscribers.len()));
            Ok(Empty)
        });
    }

    fn flush(&mut self, _: &mut Context<Toy>) {
        self.flushes += 1;
    }

    fn disconnect(&mut self, sender: &Sender, _: &mut Context<Toy>) {
        self.subscribers.retain(|caller| caller.sender() != sender);
    }

    fn check_invariants(&self) -> Result<(), String> {
        if self.is_ready && !self.gate.is_empty() {
            return Err("a request waits although the service is ready".into());
        }
        Ok(())
    }
}

fn get_ready(toy: &mut Toy, cx: &mut Context<Toy>) {
    toy.is_ready = true;
    mem::take(&mut toy.gate).release(toy, cx);
}

#[test]
fn held_requests_are_served_in_order() {
    let mut rig = Rig::started(Toy::default());
    let first = rig.send(Count);
    rig.send(Subscribe);
    let second = rig.send(Count);
    rig.assert_idle();
    rig.with(get_ready);
    assert_eq!(
        [rig.response(first), rig.response(second), rig.call(Count)],
        [const { Ok(Empty) }; 3]
    );
    assert_eq!(rig.service().notes, ["0 subscribers", "1 subscribers", "1 subscribers"]);
}

#[test]
fn a_failed_gate_rejects_its_requests() {
    let mut rig = Rig::started(Toy::default());
    let tag = rig.send(Count);
    rig.with(|toy, cx| mem::take(&mut toy.gate).fail(&Errno::EIO.into(), toy, cx));
    assert_eq!(rig.response::<Empty>(tag).unwrap_err().errno, Errno::EIO);
    assert!(rig.service().notes.is_empty());
}

#[test]
fn a_caller_that_leaves_while_it_is_held_leaves_no_stream_behind() {
    let mut rig = Rig::started(Toy::default());
    rig.send(Subscribe);
    rig.disconnect();
    rig.client += 1;
    let staying = rig.send(Subscribe);
    rig.with(get_ready);
    assert_eq!(
        rig.service()
            .subscribers
            .iter()
            .map(|caller| caller.key().tag)
            .collect::<Vec<_>>(),
        [staying]
    );
}

#[test]
fn call_all_keeps_the_order_of_the_requests() {
    let mut rig = Rig::started(Toy::default());
    rig.with(|_, cx| {
        cx.call_all([Count, Count], |toy, results, _| {
            toy.notes.push(format!("{:?}", results[1]))
        })
    });
    let first = rig.take_request::<Count>();
    rig.serve(|Count| Ok(Empty));
    assert!(rig.service().notes.is_empty());
    rig.respond(&first, Err(Error::invalid("first")));
    assert_eq!(rig.service().notes, ["Ok(Empty)"]);

    rig.with(|_, cx| cx.call_all([Count; 0], |toy, results, _| toy.notes.push(format!("{results:?}"))));
    assert_eq!(rig.service().notes[1], "[]");
}

#[test]
fn a_join_that_times_out_runs_once_with_the_results_so_far() {
    let mut rig = Rig::started(Toy::default());
    rig.with(|_, cx| {
        let join = Join::default();
        cx.call(Count, join.branch());
        cx.call(Count, join.branch());
        join.wait_at_most(Duration::from_secs(5), cx, |toy, results, _| {
            toy.notes.push(format!("{results:?}"))
        });
    });
    let late = rig.take_request::<Count>();
    rig.serve(|Count| Ok(Empty));
    rig.advance(Duration::from_secs(5));
    rig.respond(&late, Ok(Empty));
    assert_eq!(rig.service().notes, ["[None, Some(Ok(Empty))]"]);
}

#[test]
fn a_wake_brings_one_more_flush() {
    let mut rig = Rig::new(Toy::default());
    rig.with(|_, cx| cx.soon(|_, cx| cx.wake()));
    assert_eq!(rig.service().flushes, 2);
}

#[test]
fn the_fake_kvs_moves_directories_and_applies_all_or_nothing() {
    let mut rig = Rig::started(Toy::default());
    let transactions = [
        vec![
            Op::put(Key::new("job-1", "output"), "text"),
            Op::Freeze("job-1".into(), "guest".into()),
        ],
        vec![Op::Copy("guest".into(), "old.guest".into()), Op::unlink("guest")],
        vec![Op::unlink("old"), Op::Copy("missing".into(), "other".into())],
    ];
    rig.with(|_, cx| {
        cx.call_all(transactions.map(|ops| Apply { ops }), |_, results, _| {
            assert!(results[2].is_err())
        })
    });
    assert_eq!(Vec::from_iter(rig.kvs.values.keys()), ["old.guest.output"]);

    rig.intercept(Read::TOPIC);
    rig.with(|_, cx| {
        cx.call(Read::all("old.guest.output"), |toy, data, _| {
            toy.notes.push(data.unwrap().size.to_string())
        })
    });
    assert!(rig.service().notes.is_empty());
    rig.serve_from_kvs::<Read>();
    assert_eq!(rig.service().notes, ["4"]);
}

#[test]
#[should_panic = "messages are left over"]
fn a_message_left_over_fails_the_test() {
    Rig::started(Toy::default()).with(|_, cx| cx.send(Count));
}

#[test]
#[should_panic = "a request waits although the service is ready"]
fn a_broken_invariant_fails_the_test() {
    let mut rig = Rig::started(Toy::default());
    rig.send(Count);
    rig.with(|toy, _| toy.is_ready = true);
}
