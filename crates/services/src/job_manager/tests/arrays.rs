// SPDX-License-Identifier: MPL-2.0
//! Arrays: their members, bounds, dependents and replacements, through restarts, purges and a full disk.

use ferroflux_format::ArrayId;
use ferroflux_job::{ArrayBounds, JobResult};
use ferroflux_wire::Roles;
use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArraySubmission, ArrayTarget, CloseArray, GetMembers, GetReplacements, ListArrays, MemberFilter,
    MemberStatus, OpenArray, Placement, Purge, SetArrayBounds, SetUrgency, SubmissionKey,
};

use super::*;

const SUBMITTER: u64 = 7;
const FAILURE: i32 = 256;

/// A submission of a new array, with bounds in their JSON form.
fn sweep(key: u64, bounds: Json) -> ArraySubmission {
    ArraySubmission {
        key: SubmissionKey(key),
        target: ArrayTarget::New,
        bounds: from_value(bounds).unwrap(),
    }
}

fn within(submission: ArraySubmission, job: NewJob) -> NewJob {
    NewJob {
        array: Some(submission.into()),
        ..job
    }
}

fn replacement(id: u64, old: u64) -> NewJob {
    let mut job = plain(id);
    job.placement.replaces = Some(JobId(old));
    job
}

impl Rig {
    /// Opens a submission and adds jobs to it. Returns the refusals.
    fn add_to(&mut self, submission: ArraySubmission, jobs: impl IntoIterator<Item = NewJob>) -> Vec<String> {
        self.client = SUBMITTER;
        self.kit.call(OpenArray(submission)).unwrap();
        self.submit(jobs.into_iter().map(|job| within(submission, job)))
    }

    fn close(&mut self, submission: ArraySubmission) {
        let is_complete = true;
        self.kit
            .call(CloseArray {
                submission,
                is_complete,
            })
            .unwrap();
    }

    /// Submits a whole array of plain jobs.
    fn sweep(&mut self, ids: std::ops::RangeInclusive<u64>, bounds: Json) {
        let submission = sweep(*ids.start(), bounds);
        assert_eq!(self.add_to(submission, ids.map(plain)), [""; 0]);
        self.close(submission);
    }

    fn fail(&mut self, id: u64) {
        self.grant(id, "0");
        self.finish(id, FAILURE);
    }

    fn array(&mut self, id: u64) -> Option<ArrayInfo> {
        let ids = Some(vec![JobId(id)]);
        self.kit
            .call(ListArrays {
                ids,
                ..Default::default()
            })
            .unwrap()
            .arrays
            .pop()
    }

    /// How many of an array's jobs are pending, running, completed, failed and canceled.
    fn tallies(&mut self, id: u64) -> [u64; 5] {
        let tallies = self.array(id).unwrap().tallies;
        [
            tallies.pending,
            tallies.running,
            tallies.completed,
            tallies.failed,
            tallies.canceled,
        ]
    }

    /// The index and the id of each job that passes a filter, from all pages.
    fn members(&mut self, id: u64, filter: Json) -> Vec<(u32, u64)> {
        let filter: MemberFilter = from_value(filter).unwrap();
        let (mut members, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let (id, filter) = (JobId(id), filter.clone());
            let page = self.kit.call(GetMembers { id, filter, from }).unwrap();
            members.extend(page.members.iter().map(|member| (member.index, member.id.0)));
            next = page.next;
        }
        members
    }

    /// The jobs that have a request for resources.
    fn asking(&self) -> Vec<u64> {
        let manager = self.service();
        let ids = manager.jobs.select(|job| manager.scheduler.is_open(job.id()));
        ids.into_iter().map(|id| id.0).collect()
    }

    /// Has the scheduler answer the withdrawal of requests.
    fn confirm_withdrawals(&mut self, ids: impl IntoIterator<Item = u64>) {
        for id in ids {
            self.answer_alloc(json!({"id": id, "type": 3}));
        }
    }

    fn set_max_running(&mut self, id: u64, most: u32) -> Result<Json, Error> {
        let bounds = ArrayBounds {
            max_running: Some(most),
            max_fails: None,
        };
        self.call(SetArrayBounds { id: JobId(id), bounds })
    }

    fn purge_all(&mut self) {
        let purge = json!({"age_limit": -1, "num_limit": 0, "batch": 1000, "force": true});
        self.call(from_value::<Purge>(purge).unwrap()).unwrap();
    }

    fn rewrite_ledger(&mut self) {
        self.with(|manager, _| {
            manager.ledger.invalidate();
            manager.commits.after_commit(|_, _| {});
        });
    }

    fn note(&self, id: u64) -> String {
        self.record(id).fatal_exception().unwrap().note.clone()
    }
}

#[test]
fn members_are_found_by_index_and_status_from_any_of_them() {
    let mut rig = Rig::new("").ignoring_protocols();
    let submission = sweep(1, json!({}));
    let copy = |(id, number)| NewJob {
        placement: Placement {
            index: number,
            cc: number,
            ..Placement::default()
        },
        ..plain(id)
    };
    let numbers = [Some(9), Some(1), Some(5), Some(5), None, Some(3), Some(7)];
    let refusals = rig.add_to(submission, (1..).zip(numbers).map(copy));
    assert!(
        refusals.len() == 1 && refusals[0].contains("has the index 5"),
        "{refusals:?}"
    );
    rig.submit([plain(8)]);
    rig.complete(2);
    rig.fail(3);
    rig.grant(6, "0");
    assert_eq!(
        rig.members(7, json!({})),
        [(1, 2), (3, 6), (5, 3), (7, 7), (9, 1), (10, 5)]
    );
    assert_eq!(rig.members(1, json!({"indices": "2-5,10"})), [(3, 6), (5, 3), (10, 5)]);
    assert_eq!(
        rig.members(1, json!({"statuses": MemberStatus::UNSUCCESSFUL})),
        [(5, 3)]
    );
    assert_eq!((rig.members(8, json!({})), rig.array(8)), (vec![(0, 8)], None));
    assert_eq!(rig.tallies(5), [3, 1, 1, 1, 0]);
    let element = rig.record(3).element().unwrap();
    assert_eq!(
        (element.array, element.index, element.cc),
        (ArrayId(JobId(1)), 5, Some(5))
    );
}

#[test]
fn jobs_take_their_turns_by_priority_and_id() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=7, json!({"max_running": 2}));
    assert_eq!(
        (rig.asking(), rig.hold(3)),
        (vec![1, 2], "array limited to 2 running".into())
    );
    let urgency = |id, urgency| SetUrgency { id: JobId(id), urgency };
    rig.call(urgency(6, Urgency::EXPEDITE)).unwrap();
    rig.grant(1, "0");
    assert_eq!(rig.asking(), [2]);
    rig.finish(1, 0);
    assert_eq!(rig.asking(), [2, 6]);
    // A job that is held or canceled gives up its turn.
    rig.call(urgency(2, Urgency::HOLD)).unwrap();
    rig.call(cancel(6)).unwrap();
    rig.confirm_withdrawals([2, 6]);
    assert_eq!(rig.asking(), [3, 4]);
    rig.grant(4, "0");
    rig.crash_and_connect();
    assert_eq!(rig.asking(), [3]);
}

#[test]
fn a_changed_limit_applies_at_once_and_is_kept() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=10, json!({}));
    rig.grant(5, "0");
    rig.set_max_running(9, 2).unwrap();
    rig.confirm_withdrawals((1..=10).filter(|&id| id != 5));
    assert_eq!(rig.asking(), [1]);
    rig.set_max_running(9, 7).unwrap();
    assert_eq!(rig.asking(), [1, 2, 3, 4, 6, 7]);
    rig.set_max_running(9, 1).unwrap();
    rig.rewrite_ledger();
    rig.finish(5, 0);
    rig.crash_and_connect();
    assert_eq!(rig.asking(), [1]);
    rig.set_max_running(9, 0).unwrap();
    assert_eq!(
        (rig.asking().len(), rig.array(1).unwrap().bounds.max_running),
        (9, None)
    );
}

#[test]
fn too_many_failures_cancel_the_rest_but_not_a_rerun() {
    let mut rig = Rig::new("").ignoring_protocols();
    let submission = sweep(1, json!({"max_running": 1, "max_fails": "1"}));
    rig.add_to(submission, (1..=12).map(plain));
    rig.fail(1);
    rig.crash_and_connect();
    rig.complete(2);
    rig.fail(3);
    assert_eq!((rig.tallies(1), rig.asking()), ([0, 0, 1, 2, 9], vec![]));
    assert!(rig.note(12).contains("max-fails=1"));
    rig.submit([within(submission, plain(13))]);
    assert_eq!(rig.record(13).outcome().result(), JobResult::Canceled);
    rig.close(submission);
    rig.submit([replacement(14, 4), replacement(15, 5)]);
    rig.fail(14);
    assert_eq!((rig.tallies(1), rig.asking()), ([1, 0, 1, 3, 8], vec![15]));
}

#[test]
fn a_percentage_is_judged_on_the_whole_array() {
    for (last, is_given_up) in [(10, false), (9, true)] {
        let mut rig = Rig::new("").ignoring_protocols();
        let submission = sweep(1, json!({"max_running": 1, "max_fails": "10%"}));
        rig.add_to(submission, [plain(1), plain(2)]);
        rig.fail(1);
        rig.submit((3..=last).map(|id| within(submission, plain(id))));
        assert_eq!(rig.tallies(1)[4], 0);
        rig.close(submission);
        assert_eq!(rig.states([last]) == "I", is_given_up);
    }
}

#[test]
fn a_dependency_on_an_array_is_one_edge_judged_at_its_end() {
    let mut rig = Rig::new("").ignoring_protocols();
    let submission = sweep(1, json!({}));
    rig.add_to(submission, [plain(1)]);
    rig.complete(1);
    let schemes = ["afterok:@1", "afterany:@1", "afternotok:@1", "afterstart:@1"];
    rig.submit((11..).zip(schemes).map(|(id, scheme)| dependent(id, &[scheme])));
    assert_eq!(rig.states(11..=14), "DDDD");
    rig.submit([2, 3].map(|id| within(submission, plain(id))));
    rig.close(submission);
    rig.fail(2);
    rig.crash_and_connect();
    assert_eq!(rig.record(11).dependencies().len(), 1);
    rig.grant(3, "0");
    rig.progress(3, "start", json!({}));
    assert_eq!(rig.states(11..=14), "DDDS");
    rig.finish(3, 0);
    assert_eq!(rig.states(11..=14), "ISSS");
    assert!(rig.note(11).contains("1 of the 3 jobs"));
    assert!(rig.submit([dependent(15, &["afterok:@3"])])[0].contains("1 of the 3 jobs"));
    // Once the failure is mended the array has succeeded, for any number of dependents.
    rig.submit([replacement(16, 2)]);
    rig.submit((20..30).map(|id| dependent(id, &["afterok:@2"])));
    rig.submit([dependent(30, &["afternotok:@16"])]);
    rig.complete(16);
    assert_eq!(rig.states(20..=30), "SSSSSSSSSSI");
}

#[test]
fn lists_and_counterparts_name_single_jobs() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=3, json!({}));
    rig.fail(2);
    let refusals = rig.add_to(sweep(4, json!({})), (4..=7).map(|id| dependent(id, &["aftercorr:@3"])));
    assert!(
        refusals.len() == 1 && refusals[0].contains("no job with the index 3"),
        "{refusals:?}"
    );
    rig.submit([plain(8), dependent(9, &["afterok:1:3:@8"])]);
    assert!(rig.submit([dependent(10, &["aftercorr:@1"])])[0].contains("jobs of an array"));
    assert!(rig.submit([within(sweep(4, json!({})), dependent(11, &["afterany:@4"]))])[0].contains("its own array"));
    rig.complete(3);
    rig.complete(8);
    assert_eq!(rig.states([4, 5, 6, 9]), "DISD");
    rig.complete(1);
    assert_eq!(rig.states([4, 9]), "SS");
}

#[test]
fn an_array_whose_submitter_has_gone_is_closed_and_incomplete() {
    for is_restarted in [false, true] {
        let mut rig = Rig::new("").ignoring_protocols();
        let submission = sweep(1, json!({}));
        rig.add_to(submission, [plain(1)]);
        rig.submit([dependent(8, &["afterok:@1"]), dependent(9, &["afterany:@1"])]);
        if is_restarted {
            rig.crash_and_connect();
        } else {
            rig.client = SUBMITTER;
            rig.disconnect();
        }
        // This batch was on its way.
        rig.submit([within(submission, plain(2))]);
        rig.complete(1);
        rig.complete(2);
        if is_restarted {
            rig.pass(45);
            assert_eq!(rig.states(8..=9), "DD");
            rig.pass(45);
        }
        assert_eq!(rig.states(8..=9), "IS");
        assert!(rig.note(8).contains("not all jobs"));
        for (target, is_complete) in [(ArrayTarget::Rerun as fn(_) -> _, false), (ArrayTarget::Resume, true)] {
            let again = ArraySubmission {
                target: target(ArrayId(JobId(1))),
                ..sweep(2, json!({}))
            };
            rig.add_to(again, []);
            rig.close(again);
            assert_eq!(rig.array(1).unwrap().is_complete, is_complete);
        }
    }
}

/// An array of the jobs 1 to 6, and the jobs 7 to 9 in none. Of each, the first has completed, the second has been
/// replaced twice, and the third is pending.
fn with_replacements() -> Rig {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=6, json!({"max_running": 9}));
    rig.submit((7..=9).map(plain));
    for first in [1, 7] {
        rig.complete(first);
        rig.fail(first + 1);
        rig.submit([replacement(first + 10, first + 1)]);
        rig.fail(first + 10);
        rig.submit([replacement(first + 20, first + 10)]);
    }
    rig
}

#[test]
fn nothing_is_replaced_twice_however_the_state_is_read_back() {
    let restarts: [fn(&mut Rig); 5] = [
        |_| {},
        |rig| rig.crash(),
        |rig| {
            rig.rewrite_ledger();
            rig.crash();
        },
        |rig| {
            let rows = rig.kvs.values.get_mut(array::KEY).unwrap();
            rows.splice(..0, *b"damaged\n");
            rig.crash();
        },
        // A dump has no ledger.
        |rig| {
            rig.kvs.values.remove(ledger::KEY);
            rig.crash();
            rig.crash();
        },
    ];
    for restart in restarts {
        let mut rig = with_replacements();
        restart(&mut rig);
        for first in [1, 7] {
            let causes = [
                (0, "has completed"),
                (1, "been replaced"),
                (10, "been replaced"),
                (2, "still active"),
            ];
            for (offset, cause) in causes {
                let refusals = rig.submit([replacement(99, first + offset)]);
                assert!(refusals[0].contains(cause), "{refusals:?}");
            }
        }
        let replaced = rig
            .kit
            .call(GetReplacements {
                ids: [1, 2, 8, 11, 27].map(JobId).into(),
            })
            .unwrap();
        assert_eq!(
            replaced.jobs,
            [(2, 21), (8, 27), (11, 21)].map(|(old, new)| (JobId(old), JobId(new)))
        );
        assert_eq!(rig.members(2, json!({"indices": "0-2"})), [(0, 1), (1, 21), (2, 3)]);
        assert_eq!(
            (rig.tallies(11), rig.array(1).unwrap().name),
            ([5, 0, 1, 0, 0], "app".into())
        );
    }
}

#[test]
fn jobs_that_cannot_be_recorded_leave_no_trace() {
    let mut rig = with_replacements();
    rig.fail(21);
    rig.fail(27);
    let before = rig.array(1);
    rig.kvs.is_full = true;
    let mut jobs = vec![replacement(31, 21), replacement(32, 27)];
    jobs.extend([33, 34].map(|id| within(sweep(33, json!({"max_running": 1})), plain(id))));
    jobs.push(dependent(35, &["afterok:@33"]));
    assert_eq!(
        rig.call(SubmitJobs {
            jobs,
            ..Default::default()
        })
        .unwrap_err()
        .errno,
        Errno::ENOSPC
    );
    assert_eq!((rig.array(1), rig.array(33)), (before, None));
    rig.kvs.is_full = false;
    assert_eq!(rig.submit([replacement(41, 21), replacement(42, 27)]), [""; 0]);
    rig.crash();
    assert_eq!(rig.members(1, json!({"indices": "1"})), [(1, 41)]);
}

#[test]
fn an_array_outlasts_the_purge_of_its_jobs_until_later_ones_displace_it() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=2, json!({}));
    rig.complete(1);
    rig.fail(2);
    rig.purge_all();
    rig.kvs.values.remove(ledger::KEY);
    rig.crash();
    rig.rewrite_ledger();
    rig.crash_and_connect();
    assert!(rig.kit.call(ListArrays::default()).unwrap().arrays.is_empty());
    assert_eq!((rig.tallies(1), rig.members(1, json!({}))), ([0, 0, 1, 1, 0], vec![]));
    assert_eq!(rig.members(1, json!({"with_purged": true})), [(0, 1), (1, 2)]);
    assert!(rig.submit([replacement(3, 1)])[0].contains("has completed"));
    assert_eq!(
        rig.submit([replacement(3, 2), dependent(4, &["afterok:@1:1"])]),
        [""; 0]
    );
    rig.complete(3);
    rig.complete(4);
    for id in 5..=7 {
        rig.sweep(id..=id, json!({}));
        rig.complete(id);
    }
    rig.purge_all();
    for _ in 0..2 {
        assert_eq!(
            [1, 3, 5, 7].map(|id| rig.array(id).is_some()),
            [false, false, true, true]
        );
        rig.crash();
    }
}

#[test]
fn a_guest_cannot_change_the_arrays_of_others_and_in_private_mode_cannot_see_them() {
    for is_private in [false, true] {
        let mut rig = with_replacements();
        rig.fail(3);
        let roles = if is_private {
            Roles::USER.with(Roles::CONFINED)
        } else {
            Roles::USER
        };
        let guest = Cred {
            userid: UserId(2000),
            roles,
        };
        let of_guest = |job| NewJob {
            userid: guest.userid,
            is_confined: is_private,
            ..job
        };
        let joining = ArraySubmission {
            target: ArrayTarget::Resume(ArrayId(JobId(1))),
            ..sweep(1, json!({}))
        };
        let refusals = rig.submit([replacement(31, 3), within(joining, plain(32))].map(of_guest));
        assert_eq!(refusals.len(), 2);
        assert_eq!(refusals[0].contains("unknown job"), is_private);
        for scheme in ["afterany:@1", "aftercorr:@1"] {
            let id = rig.service().jobs.max_id().0 + 1;
            // The guest's key is the same as the owner's, and still names another array.
            let refusals = rig.submit([of_guest(within(sweep(1, json!({})), dependent(id, &[scheme])))]);
            assert_eq!(refusals.len(), usize::from(is_private), "{scheme}");
        }
        assert_eq!(rig.array(1).unwrap().tallies.total(), 6);
        rig.cred = guest;
        let denial = if is_private { Errno::ENOENT } else { Errno::EPERM };
        assert_eq!(rig.set_max_running(1, 1).unwrap_err().errno, denial);
        assert!(rig.call(OpenArray(joining)).is_err());
        assert!(
            rig.call(CloseArray {
                submission: joining,
                is_complete: false
            })
            .is_err()
        );
        let members = GetMembers {
            id: JobId(1),
            filter: MemberFilter::default(),
            from: 0,
        };
        let replaced = rig.kit.call(GetReplacements { ids: vec![JobId(2)] }).unwrap();
        let is_hidden = [
            rig.array(1).is_none(),
            rig.call(members).is_err(),
            replaced.jobs.is_empty(),
        ];
        assert_eq!(is_hidden, [is_private; 3]);
    }
}

#[test]
fn the_time_left_follows_from_the_jobs_that_have_run() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.sweep(1..=6, json!({}));
    rig.grant(1, "0");
    rig.pass(10);
    assert_eq!(rig.array(1).unwrap().time_left, None);
    rig.finish(1, 0);
    rig.grant(2, "0");
    rig.grant(3, "1");
    assert_eq!(rig.array(1).unwrap().time_left.map(f64::round), Some(20.0));
}
