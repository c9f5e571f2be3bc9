// SPDX-License-Identifier: MPL-2.0
//! Attempts in random order with the features that the simulation does not reach: a site's hooks, updates, resizing,
//! launch faults, an outside scheduler and execution service, a disk that fails, and crashes.

use ferroflux_job::WaitStatus;
use ferroflux_service::Input;
use ferroflux_wire::proto::exec::TaskList;
use ferroflux_wire::proto::job_manager::{Grow, RequeueJob, Shrink, Update};
use ferroflux_wire::proto::kvs::ApplyFromReserve;
use ferroflux_wire::proto::rexec::RexecProgress;
use ferroflux_wire::proto::sched::{Elsewhere, Grown};
use ferroflux_wire::{Body, Empty, Payload};
use proptest::prelude::*;

use super::*;

const JOBS: u64 = 3;

/// Jobs can be resized only where no hook runs on each of their nodes before or after them.
const CONFIGS: &[&str] = &[
    "",
    "job-manager.housekeeping = {command = ['sweep'], release-after = '0'}",
    "[job-manager]\nprolog.command = ['before']\nepilog.command = ['after']",
    "[job-manager]\nprolog = {command = ['before'], per-rank = true}\n\
     epilog = {command = ['after'], per-rank = true}\nhousekeeping.command = ['sweep']",
];

/// A peer of the job manager. Each takes its own messages in order, and any may fall behind the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Scheduler,
    Executor,
    Hooks,
    Others,
}

const PEERS: [Peer; 4] = [Peer::Scheduler, Peer::Executor, Peer::Hooks, Peer::Others];

#[derive(Clone, Debug)]
enum Move {
    /// A peer takes a step. The number decides how a hook or an attempt ends.
    Serve(Peer, u8),
    Cancel(u64),
    Raise(u64),
    Requeue(u64),
    Update(u64, u8),
    Grow(u64),
    Shrink(u64),
    Sync,
    FailOnce,
    Pass,
    Crash,
}

fn any_move() -> impl Strategy<Value = Move> {
    prop_oneof![
        120 => (proptest::sample::select(&PEERS[..]), any::<u8>()).prop_map(|(peer, dice)| Move::Serve(peer, dice)),
        1 => (1..=JOBS).prop_map(Move::Cancel),
        2 => (1..=JOBS).prop_map(Move::Raise),
        6 => (1..=JOBS).prop_map(Move::Requeue),
        5 => (1..=JOBS, any::<u8>()).prop_map(|(id, dice)| Move::Update(id, dice)),
        5 => (1..=JOBS).prop_map(Move::Grow),
        5 => (1..=JOBS).prop_map(Move::Shrink),
        40 => Just(Move::Sync),
        3 => Just(Move::FailOnce),
        15 => Just(Move::Pass),
        2 => Just(Move::Crash),
    ]
}

/// The reports of the execution service on an attempt.
fn reports(dice: u8) -> Vec<(&'static str, Json)> {
    let fault = json!({"ranks": "1", "is_certain": dice % 16 < 8, "no_task_started": true});
    let mut reports = vec![("start", json!({}))];
    match dice % 8 {
        1 | 2 => reports.push(("exception", json!({"type": "exec", "severity": 0, "fault": fault}))),
        3 => reports.extend([
            (
                "exception",
                json!({"type": "node-failure", "severity": 0, "cut": "node-lost"}),
            ),
            ("release", json!({"ranks": "0", "final": false})),
        ]),
        4 => reports = vec![("exception", json!({"type": "exec", "severity": 0}))],
        _ => {}
    }
    if dice % 8 != 4 {
        reports.push(("finish", json!({"status": i32::from(dice % 8) << 8})));
    }
    reports.push(("release", json!({"ranks": "all", "final": true})));
    reports
}

fn answer(rig: &mut Rig, request: Message, reply: impl Body) {
    rig.give(request.answer(Ok(Payload::of(reply))).map(Input::Message));
}

#[derive(Default)]
struct Peers {
    /// The jobs to which the scheduler has given resources.
    holders: BTreeSet<u64>,
    started: BTreeSet<(u64, u64)>,
    reports: VecDeque<(u64, &'static str, Json)>,
    grown: u32,
}

impl Peers {
    /// Has a peer take one step, and tells whether it had one to take.
    fn serve(&mut self, rig: &mut Rig, peer: Peer, dice: u8) -> bool {
        if peer == Peer::Executor
            && let Some((id, kind, data)) = self.reports.pop_front()
        {
            rig.progress(id, kind, data);
            return true;
        }
        let peer_of = |message: &Message| match message.topic.split('.').next() {
            _ if matches!(message.kind, Kind::Response { .. }) || message.topic == Apply::TOPIC => None,
            Some("sched") => Some(Peer::Scheduler),
            Some("runner") => Some(Peer::Executor),
            Some("rexec") => Some(Peer::Hooks),
            _ => Some(Peer::Others),
        };
        let Some(request) = rig.take(|message| peer_of(message) == Some(peer)) else {
            return false;
        };
        let body: Json = request.body().unwrap_or_default();
        let id = body["id"].as_u64().unwrap_or_default();
        match &*request.topic.clone() {
            "sched.alloc" => {
                assert!(self.holders.insert(id), "job {id} asks while it holds resources");
                rig.grant(id, "0-1");
            }
            "sched.free" if body["final"] == true => assert!(self.holders.remove(&id), "job {id} holds nothing"),
            "sched.grow" => {
                self.grown += 1;
                let added = json!({"R": resources(&(1 + self.grown).to_string())});
                answer(rig, request, from_value::<Grown>(added).unwrap());
            }
            "sched.can-run-elsewhere" => answer(
                rig,
                request,
                Elsewhere {
                    can_run: !dice.is_multiple_of(4),
                },
            ),
            "runner.start" => {
                let attempt = body["attempt"].as_u64().unwrap_or_default();
                assert_eq!(
                    rig.record(id).attempt_count() as u64,
                    attempt + 1,
                    "job {id} is started too early"
                );
                assert!(
                    self.started.insert((id, attempt)) || body["reattach"] == true,
                    "job {id} was started twice"
                );
                self.reports
                    .extend(reports(dice).into_iter().map(|(kind, data)| (id, kind, data)));
            }
            "rexec.exec" => {
                let status = WaitStatus::exited(u8::from(dice % 5 == 1));
                answer(rig, request, RexecProgress::Finished { status });
            }
            "job-exec.tasks" => answer(rig, request, TaskList::default()),
            _ if matches!(request.kind, Kind::Request { .. }) => answer(rig, request, Empty),
            _ => {}
        }
        true
    }

    fn make(&mut self, rig: &mut Rig, next: Move) {
        match next {
            Move::Serve(peer, dice) => _ = self.serve(rig, peer, dice),
            Move::Cancel(id) => _ = rig.send_as(CLIENT, cancel(id)),
            Move::Raise(id) => {
                rig.send_as(
                    CLIENT,
                    from_value::<Raise>(json!({"id": id, "type": "test", "severity": 0})).unwrap(),
                );
            }
            Move::Requeue(id) => {
                _ = rig.send_as(
                    CLIENT,
                    RequeueJob {
                        id: JobId(id),
                        hold: false,
                    },
                )
            }
            Move::Update(id, dice) => {
                let updates =
                    json!({"attributes.system.duration": 1000 + u32::from(dice), "attributes.system.retry": dice % 8});
                rig.send_as(
                    CLIENT,
                    from_value::<Update>(json!({"id": id, "updates": updates})).unwrap(),
                );
            }
            Move::Grow(id) => {
                _ = rig.send_as(
                    CLIENT,
                    Grow {
                        id: JobId(id),
                        nnodes: 1,
                    },
                )
            }
            Move::Shrink(id) => {
                _ = rig.send_as(
                    CLIENT,
                    Shrink {
                        id: JobId(id),
                        ranks: "1".parse().unwrap(),
                    },
                )
            }
            Move::Sync => rig.sync(),
            Move::FailOnce => {
                rig.kvs.is_full = true;
                rig.sync();
                if rig.has_request::<ApplyFromReserve>() {
                    rig.serve::<ApplyFromReserve>(|_| Err(Errno::ENOSPC.into()));
                }
                rig.kvs.is_full = false;
            }
            Move::Pass => rig.pass(1),
            Move::Crash => {
                self.reports.clear();
                rig.crash();
                let held = rig.connect(json!({"mode": "limited", "limit": 2}));
                self.holders = held
                    .iter()
                    .map(|allocation| allocation["id"].as_u64().unwrap())
                    .collect();
                assert_eq!(self.holders.len(), held.len(), "a job has two allocations");
                rig.slow_disk();
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(32),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_job_ends_and_gives_everything_back(
        config in proptest::sample::select(CONFIGS),
        moves in proptest::collection::vec(any_move(), 0..500),
    ) {
        let (mut rig, mut peers) = (Rig::new(config), Peers::default());
        rig.submit((1..=JOBS).map(|id| job(id, json!({"duration": 0, "retry": 3 * (id - 1), "retry-delay": id % 2}))));
        rig.intercept(ApplyFromReserve::TOPIC);
        rig.slow_disk();
        for next in moves {
            peers.make(&mut rig, next);
        }
        rig.fast_disk();
        let mut idle_seconds = 0;
        while idle_seconds < 3 {
            idle_seconds += 1;
            rig.pass(1);
            while PEERS.into_iter().any(|peer| peers.serve(&mut rig, peer, 0)) {
                idle_seconds = 0;
            }
        }
        rig.take_all(|message| matches!(message.kind, Kind::Response { .. }));
        for id in 1..=JOBS {
            let (events, record) = (rig.events(id), rig.record(id));
            let count = |name| events.split(' ').filter(|event| *event == name).count();
            prop_assert!(events.ends_with("clean") && count("finish") <= 1, "job {}: {}", id, events);
            prop_assert_eq!([count("alloc"), count("free")], [record.attempt_count(); 2], "job {}: {}", id, events);
            prop_assert_eq!(count("prolog-start"), count("prolog-finish"), "job {}: {}", id, events);
            let epilogs = if config.contains("epilog") { count("alloc") } else { 0 };
            prop_assert_eq!([count("epilog-start"), count("epilog-finish")], [epilogs; 2], "job {}: {}", id, events);
        }
        prop_assert_eq!((peers.holders, rig.service().allocations.attempts()), (BTreeSet::new(), Vec::new()));
        prop_assert_eq!(rig.crash_and_connect(), Vec::<Json>::new());
    }
}
