// SPDX-License-Identifier: MPL-2.0
//! Arrays over a long time: across the ends of an instance, and within the bounds on what is remembered of them.

use std::ops::RangeInclusive;

use ferroflux_format::ArrayId;
use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArraySubmission, ArrayTarget, CloseArray, LeaveOut, ListArrays, OpenArray, Purge, SubmissionKey,
};

use super::time_left::ending_in;
use super::*;

const FAILURE: i32 = 256;

fn submission(key: u64, bounds: Json) -> ArraySubmission {
    ArraySubmission {
        key: SubmissionKey(key),
        target: ArrayTarget::New,
        bounds: from_value(bounds).unwrap(),
    }
}

fn add(rig: &mut Rig, submission: ArraySubmission, jobs: impl IntoIterator<Item = NewJob>) {
    let jobs = jobs.into_iter().map(|job| NewJob {
        array: Some(submission.into()),
        ..job
    });
    assert_eq!(rig.submit(jobs), [""; 0]);
}

fn close(rig: &mut Rig, submission: ArraySubmission) {
    let request = CloseArray {
        submission,
        is_complete: true,
    };
    rig.kit.call(request).unwrap();
}

/// Submits a whole array of plain jobs.
fn sweep(rig: &mut Rig, ids: RangeInclusive<u64>, bounds: Json) {
    let submission = submission(*ids.start(), bounds);
    add(rig, submission, ids.map(plain));
    close(rig, submission);
}

fn find(rig: &mut Rig, id: u64) -> Option<ArrayInfo> {
    let request = ListArrays {
        ids: Some(vec![JobId(id)]),
        ..Default::default()
    };
    rig.kit.call(request).unwrap().arrays.pop()
}

fn purge_all(rig: &mut Rig) {
    let purge = json!({"age_limit": -1, "num_limit": 0, "batch": 1000, "force": true});
    rig.call(from_value::<Purge>(purge).unwrap()).unwrap();
}

#[test]
fn a_job_that_the_instances_end_cuts_off_does_not_count_towards_max_fails() {
    for (seconds, states) in [(99, "II"), (101, "IS")] {
        let (mut rig, _journal) = ending_in(100, setup(""));
        sweep(&mut rig, 1..=2, json!({"max_running": 1, "max_fails": "0"}));
        rig.grant(1, "0");
        rig.pass(seconds);
        rig.finish(1, FAILURE);
        assert_eq!(rig.states(1..=2), states);
        assert_eq!(find(&mut rig, 1).unwrap().tallies.failed, 1);
    }
}

#[test]
fn a_purged_array_is_forgotten_by_the_time_of_its_end_and_a_huge_one_displaces_none() {
    let mut rig = Rig::new("").ignoring_protocols();
    for id in 1..=4 {
        sweep(&mut rig, id..=id, json!({}));
    }
    for id in [2, 3, 4, 1] {
        rig.pass(1);
        rig.complete(id);
    }
    purge_all(&mut rig);
    let known = |rig: &mut Rig| [1, 2, 3, 4, 10].map(|id| find(rig, id).is_some());
    assert_eq!(known(&mut rig), [true, false, true, true, false]);
    rig.pass(1);
    sweep(&mut rig, 10..=149, json!({}));
    for id in 10..=149 {
        rig.complete(id);
    }
    purge_all(&mut rig);
    assert_eq!(known(&mut rig), [true, false, true, true, false]);
}

#[test]
fn an_array_keeps_only_the_start_of_a_long_name() {
    let mut rig = Rig::new("").ignoring_protocols();
    let named = job(1, json!({"job": {"name": "€".repeat(1000)}}));
    add(&mut rig, submission(1, json!({})), [named]);
    assert_eq!(find(&mut rig, 1).unwrap().name, "€".repeat(85));
}

#[test]
fn a_key_that_is_used_for_another_array_leaves_none_open() {
    let mut rig = Rig::new("").ignoring_protocols();
    for id in 1..=4 {
        sweep(&mut rig, id..=id, json!({}));
    }
    let resume = |id| ArraySubmission {
        target: ArrayTarget::Resume(ArrayId(JobId(id))),
        ..submission(9, json!({}))
    };
    let open = |rig: &mut Rig| [1, 2, 3, 4].map(|id| find(rig, id).unwrap().is_open);
    for id in [1, 2, 2] {
        rig.kit.call(OpenArray(resume(id))).unwrap();
    }
    assert_eq!(open(&mut rig), [false, true, false, false]);
    add(&mut rig, resume(3), [plain(5)]);
    assert_eq!(open(&mut rig), [false, false, true, false]);
    close(&mut rig, resume(4));
    assert_eq!(open(&mut rig), [false; 4]);
}

#[test]
fn a_guest_cannot_keep_any_number_of_purged_jobs_in_memory() {
    let mut rig = Rig::new("").ignoring_protocols();
    let submission = submission(1, json!({}));
    let of_guest = |id| NewJob {
        userid: UserId(2000),
        array: Some(submission.into()),
        ..plain(id)
    };
    assert_eq!(rig.submit((1..=226).map(of_guest)), [""; 0]);
    for id in 2..=225 {
        rig.complete(id);
    }
    purge_all(&mut rig);
    assert_eq!(rig.submit([of_guest(227)]), [""; 0]);
    rig.complete(226);
    purge_all(&mut rig);
    assert!(rig.submit([of_guest(228)])[0].contains("may have 224 purged jobs"));
    sweep(&mut rig, 229..=229, json!({}));
}

#[test]
fn only_its_user_can_leave_a_job_out_and_only_if_it_has_failed() {
    let mut rig = Rig::new("").ignoring_protocols();
    sweep(&mut rig, 1..=3, json!({}));
    let of_guest = NewJob {
        userid: UserId(2000),
        ..plain(4)
    };
    add(&mut rig, submission(4, json!({})), [of_guest]);
    rig.complete(1);
    for id in [2, 4] {
        rig.grant(id, "0");
        rig.finish(id, FAILURE);
    }
    rig.call(LeaveOut {
        ids: (1..=5).map(JobId).collect(),
    })
    .unwrap();
    let [own, other] = [1, 4].map(|id| find(&mut rig, id).unwrap().tallies);
    assert_eq!([own.completed, own.failed, own.pending, other.failed], [1, 0, 1, 1]);
}
