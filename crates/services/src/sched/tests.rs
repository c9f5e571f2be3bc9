// SPDX-License-Identifier: MPL-2.0
//! The scheduler service alone, with the test playing the resource service and the job manager.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::{AttemptId, AttemptNumber, Priority};
use ferroflux_jobspec::{Demand, shape};
use ferroflux_resource::{Children, ResourceSet};
use ferroflux_service::testkit::{self, OWNER, Request, Rig};
use ferroflux_wire::proto::job_manager::{HeldResources, QueueDepth, SchedHello, SchedReady};
use ferroflux_wire::proto::resource::{Acquire, Acquired};
use ferroflux_wire::proto::sched::{
    Alloc, AllocResult, Answers, CanRunElsewhere, Elsewhere, Feasibility, Free, GetReasons, Restriction, SchedBatch,
    SchedChange,
};
use ferroflux_wire::{Empty, Errno};

use super::Sched;

fn nodes(ranks: &str) -> Arc<ResourceSet> {
    let one_core = Children {
        cores: Idset::single(0),
        gpus: Idset::new(),
    };
    let hosts = format!("n[{ranks}]").parse().unwrap();
    Arc::new(ResourceSet::uniform(ranks.parse().unwrap(), hosts, one_core).unwrap())
}

fn demand(resources: &str) -> Arc<Demand> {
    Arc::new(Demand {
        duration: Some(Duration::from_secs(100)),
        ..Demand::new(shape::parse(resources).unwrap())
    })
}

fn attempt(job: u64, number: u16) -> AttemptId {
    AttemptId {
        job: JobId(job),
        number: AttemptNumber(number),
    }
}

fn alloc(id: AttemptId, resources: &str) -> Alloc {
    Alloc {
        id,
        priority: Priority(16),
        userid: OWNER,
        t_submit: Timestamp::ZERO,
        jobspec: demand(resources),
        readmit: false,
        bank: None,
        estimate: None,
        avoid: Idset::new(),
        last_resort: Idset::new(),
    }
}

fn start() -> (Rig<Sched>, Request<Acquire>) {
    let mut rig = Rig::started(Sched::new(&testkit::setup("n[0-1]", "")).unwrap());
    let acquire = rig.take_request();
    (rig, acquire)
}

/// Gives the scheduler two nodes, and answers its hello with the attempts that hold some of them.
fn get_ready(rig: &mut Rig<Sched>, acquire: &Request<Acquire>, held: &[(AttemptId, &str)]) {
    let resources = Some(nodes("0-1"));
    rig.respond(
        acquire,
        Ok(Acquired {
            resources,
            up: Some(Idset::below(2)),
            ..Acquired::default()
        }),
    );
    let hello = rig.take_request::<SchedHello>();
    for &(id, ranks) in held {
        let (priority, t_submit, resources) = (Priority(16), Timestamp::ZERO, Some(nodes(ranks)));
        rig.respond(
            &hello,
            Ok(HeldResources {
                id,
                priority,
                userid: OWNER,
                t_submit,
                free: None,
                resources,
            }),
        );
    }
    rig.respond(&hello, Err(Errno::ENODATA.into()));
    rig.serve(|_: SchedReady| Ok(QueueDepth { count: 0 }));
}

/// Takes the answers so far, each with the ranks that were given or the cause of the denial.
fn answers(rig: &mut Rig<Sched>) -> Vec<(AttemptId, String)> {
    let batches = rig
        .take_all(|_| true)
        .into_iter()
        .map(|message| message.into_result::<Answers>().unwrap());
    let describe = |verdict| match verdict {
        AllocResult::Success {
            resources: Some(resources),
            ..
        } => resources.ranks().to_string(),
        AllocResult::Deny(Some(cause)) => cause,
        other => panic!("unexpected {other:?}"),
    };
    batches
        .flat_map(|batch| batch.answers)
        .map(|answer| (answer.id, describe(answer.verdict)))
        .collect()
}

#[test]
fn two_attempts_of_a_job_are_restored_and_freed_apart() {
    let (mut rig, acquire) = start();
    get_ready(&mut rig, &acquire, &[(attempt(1, 0), "0"), (attempt(1, 1), "1")]);
    rig.send(SchedBatch {
        changes: vec![SchedChange::Alloc(alloc(attempt(1, 2), "slot/core"))],
    });
    assert_eq!(answers(&mut rig), []);
    rig.send(SchedBatch {
        changes: vec![SchedChange::Free(Free {
            id: attempt(1, 1),
            resources: None,
            last: true,
        })],
    });
    assert_eq!(answers(&mut rig), [(attempt(1, 2), "1".into())]);
}

#[test]
fn avoided_and_restricted_ranks_get_no_job() {
    let (mut rig, acquire) = start();
    get_ready(&mut rig, &acquire, &[]);
    let restrict = |jobs| {
        SchedChange::Restrict(Restriction {
            userid: OWNER,
            rank: Rank(0),
            jobs,
        })
    };
    let avoiding = Alloc {
        avoid: Idset::single(0),
        ..alloc(attempt(1, 1), "slot/core")
    };
    rig.send(SchedBatch {
        changes: vec![SchedChange::Alloc(avoiding)],
    });
    rig.send(SchedBatch {
        changes: vec![restrict(Some(0)), SchedChange::Alloc(alloc(attempt(2, 0), "slot/core"))],
    });
    assert_eq!(answers(&mut rig), [(attempt(1, 1), "1".into())]);
    rig.send(SchedBatch {
        changes: vec![restrict(None)],
    });
    assert_eq!(answers(&mut rig), [(attempt(2, 0), "0".into())]);
}

#[test]
fn a_waiting_job_is_expected_to_start_by_an_estimate_and_is_denied_when_its_nodes_leave() {
    let (mut rig, acquire) = start();
    get_ready(&mut rig, &acquire, &[]);
    let first = Alloc {
        estimate: Some(Duration::from_secs(10)),
        ..alloc(attempt(1, 0), "slot/node")
    };
    rig.send(SchedBatch {
        changes: vec![
            SchedChange::Alloc(first),
            SchedChange::Alloc(alloc(attempt(2, 3), "slot=2/node")),
        ],
    });
    assert_eq!(answers(&mut rig).len(), 1);
    let reasons = rig.call(GetReasons { ids: vec![JobId(2)] }).unwrap();
    assert_eq!(reasons.jobs[0].t_estimate, Some(rig.now + Duration::from_secs(10)));
    rig.respond(
        &acquire,
        Ok(Acquired {
            shrink: Some(Idset::single(1)),
            ..Acquired::default()
        }),
    );
    assert_eq!(
        answers(&mut rig),
        [(
            attempt(2, 3),
            "the job asks for 2 nodes, but the instance has 1 node".into()
        )]
    );
}

#[test]
fn questions_wait_for_the_scheduler_but_a_feasibility_check_only_for_a_while() {
    let (mut rig, acquire) = start();
    let elsewhere = || CanRunElsewhere {
        jobspec: demand("slot/core"),
        avoid: Idset::single(0),
    };
    let (question, check) = (
        rig.send(elsewhere()),
        rig.send(Feasibility {
            jobspec: demand("slot=3/node"),
        }),
    );
    rig.assert_idle();
    rig.advance(Duration::from_secs(3));
    rig.response::<Empty>(check).unwrap();
    get_ready(&mut rig, &acquire, &[]);
    assert!(rig.response::<Elsewhere>(question).unwrap().can_run);
    assert_eq!(
        rig.call(Feasibility {
            jobspec: demand("slot=3/node")
        })
        .unwrap_err()
        .errno,
        Errno::EINVAL
    );
    rig.respond(
        &acquire,
        Ok(Acquired {
            down: Some(Idset::single(1)),
            ..Acquired::default()
        }),
    );
    assert!(!rig.call(elsewhere()).unwrap().can_run);
}
