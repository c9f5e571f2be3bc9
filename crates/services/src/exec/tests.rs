// SPDX-License-Identifier: MPL-2.0
//! Attempts, with the test in the places of the job manager and the relay.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_job::{AttemptId, AttemptNumber, NodeFault, RequeueCause, Severity, Usage, WaitStatus, attempt_key};
use ferroflux_resource::ResourceSet;
use ferroflux_service::testkit::{OWNER, Request, Rig, setup};
use ferroflux_wire::proto::broker::AttrGet;
use ferroflux_wire::proto::exec::{
    ExecProgress, Finished, GetUsage, KEYS_TO_MOVE, LiveUsage, NoRerun, Start, StartResponse,
};
use ferroflux_wire::proto::job_manager::{ExecHello, JobException};
use ferroflux_wire::proto::kvs::{Apply, Op, ReadMany};
use ferroflux_wire::proto::shell::{
    Action, Blame, Contribution, FollowNotices, Loss, Notice, Notices, Orders, StartedTask, StepEvent, StepId,
    StepPhase, TakeExecState,
};
use ferroflux_wire::{Empty, Errno, Matchtag, Raw, Rpc};
use serde_json::value::RawValue;

use super::Exec;

const JOB: JobId = JobId(1);

/// The service of an instance that is not resumable, with one job on ranks 1 and 2.
struct Bench {
    rig: Rig<Exec>,
    notices: Request<FollowNotices>,
    start: Matchtag,
}

impl Bench {
    fn new() -> Bench {
        let mut rig = Rig::started(Exec::new(&setup("node[0-2]", "")).unwrap());
        rig.serve(|TakeExecState| Ok(Raw::default()));
        rig.serve(|_: ExecHello| Ok(Empty));
        rig.kvs.values.insert(JOB.kvs_key("J"), b"signed".into());
        Bench {
            notices: rig.take_request(),
            rig,
            start: Matchtag::NONE,
        }
    }

    fn send_start(&mut self, attempt: u16, may_rerun: bool, reattach: bool) {
        let resources =
            r#"{"version":1,"execution":{"R_lite":[{"rank":"1-2","children":{"core":"0"}}],"nodelist":["node[1-2]"]}}"#;
        self.start = self.rig.send(Start {
            id: JOB,
            attempt: AttemptNumber(attempt),
            userid: OWNER,
            jobspec: RawValue::from_string("{}".into()).unwrap().into(),
            resources: Arc::new(ResourceSet::from_json(resources.as_bytes()).unwrap()),
            reattach,
            may_rerun,
        });
    }

    /// Launches an attempt, and tells whether it appends to its output files.
    fn launch(&mut self, attempt: u16, may_rerun: bool) -> bool {
        self.send_start(attempt, may_rerun, false);
        assert_eq!(self.progress(), [ExecProgress::Start {}]);
        match &self.actions()[..] {
            [Action::Launch(launch)] if !may_rerun => launch.appends_output,
            [Action::Launch(launch), Action::Lease(_)] if may_rerun => launch.appends_output,
            other => panic!("expected a launch, not {other:?}"),
        }
    }

    /// Moves the keys of an attempt, as the job manager does when it requeues the job.
    fn requeue(&mut self, attempt: u16) {
        let moved = |key| JOB.kvs_key(&attempt_key(AttemptNumber(attempt), key)).into();
        let ops = KEYS_TO_MOVE
            .map(|key| Op::Move(JOB.kvs_key(key).into(), moved(key)))
            .into();
        self.rig
            .with(|_, cx| cx.call(Apply { ops }, |_, result, _| assert!(result.is_ok())));
    }

    fn tell(&mut self, attempt: u16, news: impl IntoIterator<Item = StepEvent>) {
        let step = StepId::main(AttemptId {
            job: JOB,
            number: AttemptNumber(attempt),
        });
        self.rig.respond(
            &self.notices,
            Ok(Notices(news.into_iter().map(|news| Notice { step, news }).collect())),
        );
    }

    fn progress(&mut self) -> Vec<ExecProgress> {
        self.rig
            .responses::<StartResponse>(self.start)
            .into_iter()
            .map(|response| response.unwrap().progress)
            .collect()
    }

    fn actions(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        while self.rig.has_request::<Orders>() {
            actions.extend(
                self.rig
                    .take_request::<Orders>()
                    .body
                    .0
                    .into_iter()
                    .map(|order| order.action),
            );
        }
        actions
    }

    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.actions();
        match self.progress()[..] {
            [
                ..,
                ExecProgress::Finish(finished),
                ExecProgress::Release { last: true, .. },
            ] => finished,
            ref other => panic!("expected the end, not {other:?}"),
        }
    }
}

/// The contribution of a rank whose one task has used a second and `rank` bytes.
fn with_task(rank: u32, exit_code: Option<u8>) -> Contribution {
    let usage = Some(Usage {
        cpu_time: Duration::from_secs(1),
        max_rss: rank.into(),
    });
    let task = StartedTask {
        rank,
        broker: Rank(rank),
        pid: 2,
        status: exit_code.map(WaitStatus::exited),
        usage,
    };
    Contribution {
        tasks: vec![task],
        ..Contribution::of(Rank(rank))
    }
}

fn runs(rank: u32, exit_code: u8) -> [StepEvent; 2] {
    let finished = StepEvent::Reached(StepPhase::Finished, with_task(rank, Some(exit_code)));
    [
        StepEvent::Reached(StepPhase::Started, Contribution::of(Rank(rank))),
        finished,
    ]
}

fn fails_to_launch(rank: u32) -> [StepEvent; 3] {
    [
        StepEvent::Failed {
            note: "the disk is full".into(),
            exit_code: 1,
            blame: Blame::Node(Rank(rank)),
        },
        StepEvent::Reached(
            StepPhase::Started,
            Contribution {
                idle: Idset::single(rank),
                ..Contribution::of(Rank(rank))
            },
        ),
        StepEvent::Reached(StepPhase::Finished, Contribution::of(Rank(rank))),
    ]
}

#[test]
fn nothing_of_an_attempt_reaches_the_next() {
    let mut bench = Bench::new();
    bench.launch(0, false);
    bench.tell(0, [runs(1, 3), runs(2, 3)].concat());
    assert_eq!(bench.finish().status, WaitStatus::exited(3));
    bench.requeue(0);

    assert!(bench.launch(1, false));
    bench.tell(0, [runs(1, 3), runs(2, 3)].concat());
    bench.tell(
        0,
        [
            StepEvent::Expired,
            StepEvent::Lost {
                ranks: Idset::single(1),
                cause: Loss::Node,
            },
        ],
    );
    let (attempt, severity) = (AttemptNumber::FIRST, Severity::FATAL);
    bench.rig.publish(JobException {
        id: JOB,
        attempt,
        kind: "timeout".into(),
        severity,
    });
    bench.rig.assert_idle();
    bench.tell(1, [runs(1, 0), runs(2, 0)].concat());
    assert_eq!(bench.finish().status, WaitStatus::SUCCESS);
}

#[test]
fn an_attempt_does_not_start_beside_another_or_a_second_time() {
    let mut bench = Bench::new();
    bench.launch(0, false);
    let first = bench.start;
    bench.send_start(1, false, false);
    assert!(matches!(
        bench.progress()[..],
        [ExecProgress::Exception(_), ExecProgress::Release { last: true, .. }]
    ));
    bench.rig.assert_idle();

    bench.start = first;
    bench.tell(0, [runs(1, 0), runs(2, 5)].concat());
    let finished = bench.finish();
    bench.send_start(0, false, true);
    assert!(bench.actions().is_empty());
    assert_eq!(bench.finish(), finished);
}

#[test]
fn a_fault_is_kept_and_output_files_are_emptied_until_a_task_has_run() {
    let mut bench = Bench::new();
    let fault_in = |progress: Vec<ExecProgress>| match &progress[0] {
        ExecProgress::Exception(raised) => raised.fault.clone().unwrap(),
        other => panic!("expected an exception, not {other:?}"),
    };
    // Attempt 0 has failed in its prolog.
    assert!(!bench.launch(1, false));
    bench.tell(1, fails_to_launch(1));
    assert!(matches!(bench.actions()[..], [Action::Remark(_), Action::Terminate(_)]));
    assert_eq!(bench.progress(), []);
    bench.tell(1, fails_to_launch(2));
    let fault = NodeFault {
        ranks: "1-2".parse().unwrap(),
        is_certain: true,
        no_task_started: true,
    };
    assert_eq!(fault_in(bench.progress()), fault);
    bench.send_start(1, false, true);
    assert_eq!(fault_in(bench.progress()), fault);
    bench.requeue(1);

    assert!(!bench.launch(2, false));
    bench.tell(2, fails_to_launch(1).into_iter().chain(runs(2, 0)));
    assert!(!fault_in(bench.progress()).no_task_started);
    bench.actions();
    bench.requeue(2);
    assert!(bench.launch(4, false));
}

#[test]
fn an_attempt_reads_only_the_record_of_the_last_one() {
    let mut bench = Bench::new();
    for attempt in 0..8 {
        bench.rig.intercept(ReadMany::TOPIC);
        bench.send_start(attempt, false, false);
        let mut reads = 0;
        while bench.rig.has_request::<ReadMany>() {
            bench.rig.serve_from_kvs::<ReadMany>();
            reads += 1;
        }
        assert!(reads <= 2, "attempt {attempt} has made {reads} reads");

        // Only attempt 4 starts any task.
        assert!(matches!(&bench.actions()[..], [Action::Launch(launch)] if launch.appends_output == (attempt > 4)));
        if attempt == 4 {
            bench.tell(attempt, runs(1, 1).into_iter().chain(runs(2, 1)));
        } else {
            bench.tell(attempt, fails_to_launch(1).into_iter().chain(fails_to_launch(2)));
        }
        bench.finish();
        bench.requeue(attempt);
    }
}

#[test]
fn the_finish_waits_for_the_lease_of_a_lost_node() {
    let lose_node = |may_rerun| {
        let mut bench = Bench::new();
        bench.launch(0, may_rerun);
        bench.tell(
            0,
            [StepEvent::Lost {
                ranks: Idset::single(1),
                cause: Loss::Node,
            }],
        );
        assert!(
            matches!(&bench.progress()[..], [ExecProgress::Exception(it)] if it.cut == Some(RequeueCause::NodeLost))
        );
        bench.tell(0, runs(2, 0));
        bench
    };
    let mut bench = lose_node(true);
    bench.rig.advance(super::lease::SHORTEST);
    assert_eq!(bench.progress(), []);
    bench.rig.advance(Duration::from_secs(1));
    assert_eq!(bench.finish().no_rerun, None);

    let mut bench = lose_node(false);
    assert_eq!(bench.finish().no_rerun, Some(NoRerun::TasksMayRun));
    bench.send_start(0, false, true);
    assert_eq!(bench.finish().no_rerun, Some(NoRerun::TasksMayRun));
}

#[test]
fn tasks_that_die_with_the_allocation_have_not_failed_by_themselves() {
    for is_terminated in [false, true] {
        let mut bench = Bench::new();
        bench.launch(0, true);
        bench.tell(0, [runs(1, 143), runs(2, 143)].concat());
        bench.rig.assert_idle();
        bench.rig.advance(Duration::from_secs(1));
        let attribute = serde_json::from_str(r#"{"value":"1000.5","flags":0}"#).unwrap();
        bench.rig.serve(|_: AttrGet| {
            if is_terminated {
                Ok(attribute)
            } else {
                Err(Errno::ENOENT.into())
            }
        });
        let is_truncated =
            matches!(&bench.progress()[0], ExecProgress::Exception(it) if it.cut == Some(RequeueCause::Shutdown));
        assert_eq!(is_truncated, is_terminated);
        bench.actions();
    }
}

#[test]
fn each_task_counts_once_toward_the_usage() {
    let mut bench = Bench::new();
    bench.launch(0, false);
    bench.tell(0, [runs(1, 0), runs(1, 0)].concat());
    let query = bench.rig.send(GetUsage { id: JOB });
    assert!(matches!(bench.actions()[..], [Action::ListTasks]));
    bench.tell(0, [StepEvent::Reached(StepPhase::Answer(1), with_task(2, None))]);
    let total = Usage {
        cpu_time: Duration::from_secs(2),
        max_rss: 2,
    };
    assert_eq!(bench.rig.response::<LiveUsage>(query).unwrap().usage, total);
    bench.tell(0, runs(2, 0));
    assert_eq!(bench.finish().usage, Some(total));
    assert_eq!(bench.rig.call(GetUsage { id: JOB }).unwrap_err().errno, Errno::ENOENT);
}
