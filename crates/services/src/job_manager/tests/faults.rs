// SPDX-License-Identifier: MPL-2.0
//! Attempts that fail because of a node, and the site's hooks around an attempt that another follows.

use std::sync::Arc;

use ferroflux_job::{RequeueCause, WaitStatus};
use ferroflux_wire::Empty;
use ferroflux_wire::proto::broker::{RESUMABLE, StateWait};
use ferroflux_wire::proto::exec::{ListTasks, TaskList};
use ferroflux_wire::proto::job_manager::RequeueJob;
use ferroflux_wire::proto::resource::Drain;
use ferroflux_wire::proto::rexec::{RexecProgress, RexecStart};
use ferroflux_wire::proto::sched::{CanRunElsewhere, Elsewhere, SchedBatch};

use super::*;

const PROLOG: &str = "[job-manager.prolog]\nper-rank = true\ncommand = ['prolog']";

impl Rig {
    /// Reports that a job could not be launched on `ranks`, and that it has ended.
    fn fail_launch(&mut self, id: u64, ranks: &str, is_certain: bool) {
        let fault = json!({"ranks": ranks, "is_certain": is_certain, "no_task_started": true});
        self.progress(id, "start", json!({}));
        self.progress(
            id,
            "exception",
            json!({"type": "exec", "severity": 0, "note": "broken", "fault": fault}),
        );
        self.finish(id, 1 << 8);
        if self.has_request::<ListTasks>() {
            self.answer_tasks();
        }
    }

    fn answer_tasks(&mut self) {
        self.serve::<ListTasks>(|_| Ok(TaskList::default()));
    }

    /// Answers the oldest drain, and returns its ranks.
    fn answer_drain(&mut self) -> String {
        let drain = self.take_request::<Drain>();
        self.respond(&drain, Ok(Empty));
        drain.body.targets
    }

    /// Ends the oldest process of a hook.
    fn end_hook(&mut self, code: u8) {
        let process = self.take_request::<RexecStart>();
        self.respond(
            &process,
            Ok(RexecProgress::Finished {
                status: WaitStatus::exited(code),
            }),
        );
        self.pass(1);
    }
}

#[test]
fn a_faulty_node_is_drained_before_it_is_freed() {
    let mut rig = Rig::new("");
    rig.submit([plain(1)]);
    rig.grant(1, "2");
    rig.take_sent();
    rig.fail_launch(1, "2", true);
    assert_eq!(rig.take_sent(), ["resource.drain null"]);

    // The drain is lost in a crash, and the execution service repeats its reports.
    rig.crash_and_connect();
    assert_eq!(rig.take_sent(), ["runner.start 1"]);
    rig.fail_launch(1, "2", true);
    assert_eq!(rig.answer_drain(), "2");
    assert_eq!(rig.take_sent(), ["sched.free 1", "sched.alloc 1"]);
    assert_eq!(rig.causes(1), [RequeueCause::NodeFault]);
}

#[test]
fn a_doubtful_fault_drains_its_node_only_once_the_job_has_started_elsewhere() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.fail_launch(1, "0", false);
    rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: true }));
    rig.crash_and_connect();
    rig.grant(1, "1");
    rig.progress(1, "start", json!({}));
    assert!(!rig.has_request::<Drain>());
    rig.answer_tasks();
    assert_eq!(rig.answer_drain(), "0");
    rig.finish(1, 0);
    assert!(rig.record(1).outcome().is_success());
}

#[test]
fn a_job_that_starts_nowhere_fails_and_drains_nothing() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([plain(1), plain(2)]);
    for rank in ["0", "1", "2"] {
        rig.grant(1, rank);
        rig.fail_launch(1, rank, false);
        if rank != "2" {
            rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: true }));
        }
    }
    assert_eq!((rig.states([1]), rig.record(1).attempt_count()), ("I".into(), 3));

    rig.grant(2, "0");
    rig.fail_launch(2, "0", false);
    rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: false }));
    assert_eq!(
        rig.events(2),
        "submit validate depend priority alloc start exception finish release free clean"
    );
    assert_eq!(rig.record(2).fatal_exception().unwrap().node_fault, None);
}

#[test]
fn a_job_waits_when_no_node_can_launch_anything() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.fail_launch(1, "0", true);
    assert_eq!(rig.answer_drain(), "0");
    rig.grant(1, "1");
    rig.fail_launch(1, "1", true);
    rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: false }));
    assert_eq!(rig.answer_drain(), "1");
    assert_eq!(rig.causes(1), [RequeueCause::NodeFault; 2]);
    assert_eq!(rig.states([1]), "S");
}

#[test]
fn a_prolog_that_fails_for_one_job_everywhere_drains_only_the_first_node() {
    let mut rig = Rig::new(PROLOG).ignoring_protocols();
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.end_hook(1);
    assert_eq!(rig.answer_drain(), "0");
    assert!(
        rig.events(1)
            .ends_with("alloc prolog-start requeue prolog-finish free priority"),
        "{}",
        rig.events(1)
    );
    rig.grant(1, "1");
    rig.end_hook(1);
    rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: false }));
    assert_eq!(rig.record(1).outcome().exception.unwrap().kind, "prolog");
    assert_eq!(rig.states([1]), "I");
}

#[test]
fn an_attempt_that_is_requeued_in_its_prolog_is_never_started() {
    let mut rig = Rig::new(PROLOG);
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.call(RequeueJob {
        id: JobId(1),
        hold: false,
    })
    .unwrap();
    rig.crash_and_connect();
    rig.serve::<StateWait>(|_| Ok(Empty));
    assert_eq!(rig.take_sent(), ["sched.free 1", "sched.alloc 1"]);
    assert_eq!(rig.causes(1), [RequeueCause::Request]);
}

#[test]
fn with_an_outside_scheduler_the_next_attempt_waits_for_the_housekeeping_of_the_last() {
    let mut rig = Rig::new("job-manager.housekeeping.command = ['sweep']");
    rig.submit([job(1, json!({"duration": 0, "retry": 2}))]);
    for rank in ["0", "1"] {
        rig.grant(1, rank);
        rig.finish(1, 1 << 8);
        let held = rig.crash_and_connect();
        assert_eq!(
            (held.len(), rig.hold(1).as_str()),
            (1, "housekeeping after the last attempt")
        );
        assert!(
            rig.kvs.get(JobId(1).kvs_key("R")).is_ok(),
            "the scheduler reads R after its hello"
        );
        rig.serve::<StateWait>(|_| Ok(Empty));
        rig.end_hook(0);
        assert_eq!(rig.take_sent(), ["sched.free 1", "sched.alloc 1"]);
    }
}

#[test]
fn the_next_attempt_waits_for_housekeeping_except_on_a_node_that_is_away() {
    let mut rig = Rig::bare("job-manager.housekeeping.command = ['sweep']\nexec.node-timeout = '1h'");
    rig.setup.attributes = Arc::new([(RESUMABLE.into(), "1".into())].into_iter().collect());
    rig.crash();
    let mut rig = rig.ignoring_protocols();
    rig.ignore(SchedBatch::TOPIC);
    rig.connect(json!({"mode": "unlimited", "demand-only": true}));
    rig.submit([job(1, json!({"duration": 0, "retry": 2}))]);
    let asks = |rig: &Rig| rig.service().scheduler.has_request(JobId(1));

    rig.grant(1, "0");
    rig.finish(1, 1 << 8);
    assert_eq!(
        (asks(&rig), rig.hold(1).as_str()),
        (false, "housekeeping after the last attempt")
    );
    rig.end_hook(0);
    assert!(asks(&rig));

    rig.grant(1, "1-2");
    rig.finish(1, 1 << 8);
    rig.end_hook(0);
    assert!(!asks(&rig));
    rig.serve::<RexecStart>(|start| {
        assert!(start.cmd.cmdline.contains(&"FLUX_JOB_ATTEMPT=1".to_owned()));
        Err(Errno::EHOSTUNREACH.into())
    });
    assert!(asks(&rig) && !rig.has_request::<Drain>());
}

#[test]
fn retries_let_a_job_neither_drain_nor_try_more_nodes() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([job(1, json!({"duration": 0, "retry": 3}))]);
    for (attempt, rank) in ["0", "1", "2", "3", "1", "2"].into_iter().enumerate() {
        rig.grant(1, rank);
        rig.fail_launch(1, rank, true);
        match attempt {
            0 => assert_eq!(rig.answer_drain(), "0"),
            1 | 2 => rig.serve::<CanRunElsewhere>(|_| Ok(Elsewhere { can_run: true })),
            _ => {}
        }
    }
    assert_eq!(
        rig.causes(1),
        [[RequeueCause::NodeFault; 3], [RequeueCause::Failure; 3]].concat()
    );
    rig.grant(1, "3");
    rig.finish(1, 0);
    assert!(rig.record(1).outcome().is_success() && !rig.has_request::<Drain>());
}
