// SPDX-License-Identifier: MPL-2.0
//! Ingest alone, with the test playing its clients, the scheduler and the job manager.

use ferroflux_format::JobId;
use ferroflux_format::jobid::Generator;
use ferroflux_job::{Flags, Urgency};
use ferroflux_jobspec::{Environment, Jobspec, Slots, redact};
use ferroflux_service::Phase;
use ferroflux_service::testkit::{OWNER, Rig};
use ferroflux_sign::parts;
use ferroflux_wire::proto::ingest::{Accepted, Clock, GetClock, JobKind, Verdicts};
use ferroflux_wire::proto::job_manager::{GetInfo, Info, NewJob, Refusal, Submitted};
use ferroflux_wire::{Empty, Matchtag};

use super::*;

const HIGHEST: JobId = JobId(1 << 40);

fn on_rank(rank: Rank, config: &str) -> Rig<Ingest> {
    Rig::started(Ingest::new(rank, OWNER, &Config::from_text(config).unwrap()).unwrap())
}

fn on_leader(config: &str) -> Rig<Ingest> {
    let mut rig = on_rank(Rank::LEADER, config);
    rig.serve(|GetInfo| Ok(Info { max_jobid: HIGHEST }));
    rig
}

/// Answers the oldest feasibility check, as the scheduler.
fn judge(rig: &mut Rig<Ingest>, verdict: Result<Empty, Error>) {
    rig.serve(|_: Feasibility| verdict);
}

/// Accepts the jobs that are handed over, as the job manager.
fn record(rig: &mut Rig<Ingest>) -> Vec<NewJob> {
    let request = rig.take_request::<SubmitJobs>();
    rig.respond(&request, Ok(Submitted::default()));
    request.body.jobs
}

fn verdicts(rig: &mut Rig<Ingest>, tag: Matchtag) -> Vec<Result<JobId, Error>> {
    rig.response::<Verdicts>(tag)
        .unwrap()
        .jobs
        .into_iter()
        .map(Into::into)
        .collect()
}

#[track_caller]
fn assert_refuses(rig: &mut Rig<Ingest>, request: Submit, cause: &str) {
    let error = rig.call(request).unwrap_err();
    assert!(error.text.contains(cause), "{error}");
    rig.assert_idle();
}

fn job(tasks: u64) -> Jobspec {
    let slots = Slots {
        count: tasks,
        ..Slots::default()
    };
    Jobspec::from_command(["app"], slots)
}

fn variable(name: &str, value: &str) -> Environment {
    Environment::from_iter([(name.into(), value.into())])
}

fn single(jobspec: &Jobspec) -> Submit {
    Submit {
        envelope: ferroflux_sign::wrap(&jobspec.to_json(), OWNER),
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
    }
}

/// One job for each of `kinds`, with a variable in common and one of its own.
fn batch(kinds: &[Jobspec]) -> SubmitBatch {
    let closing = |jobspec: &Jobspec| parts::closing(&redact::body(&jobspec.to_json()).unwrap());
    let kind = |jobspec| JobKind {
        closing: closing(jobspec),
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
    };
    let middle = |index: usize| parts::middle(&redact::variables(&variable("N", &index.to_string()), true));
    SubmitBatch {
        opening: parts::opening(&redact::head(&variable("HOME", "/h")), OWNER),
        kinds: kinds.iter().map(kind).collect(),
        jobs: (0..kinds.len()).map(|index| (index, middle(index))).collect(),
        ..Default::default()
    }
}

fn signed_jobspec(job: &NewJob) -> Jobspec {
    let envelope: Vec<u8> = job.signed.iter().flat_map(|piece| piece.bytes.to_vec()).collect();
    Jobspec::from_json(&ferroflux_sign::unwrap(&envelope).unwrap().1).unwrap()
}

#[test]
fn the_stored_jobspec_has_the_defaults_and_only_j_has_the_environment() {
    let mut rig = on_leader("[policy.jobspec.defaults.system]\nduration = '1h'");
    let mut jobspec = job(1);
    jobspec.attributes.system.environment = Some(variable("SECRET", "x"));
    let tag = rig.send(single(&jobspec));
    judge(&mut rig, Ok(Empty));
    let recorded = record(&mut rig).remove(0);
    let stored = Jobspec::from_json(&recorded.jobspec).unwrap().attributes.system;
    assert_eq!((stored.duration, stored.environment), (Some(3600.0), None));
    assert_eq!(signed_jobspec(&recorded), jobspec);
    assert_eq!(rig.response::<Accepted>(tag).unwrap().id, recorded.id);
    assert!(recorded.id > HIGHEST);
}

#[test]
fn equal_demands_are_judged_once_and_each_job_has_its_own_verdict() {
    let mut rig = on_leader("");
    let unnamed = Jobspec::from_command([""], Slots::default());
    let tag = rig.send(batch(&[job(1), job(99), unnamed, job(1), job(1)]));
    judge(&mut rig, Ok(Empty));
    judge(&mut rig, Err(Error::invalid("too big")));
    let mut recorded = Vec::new();
    rig.serve(|SubmitJobs { jobs, .. }| {
        recorded = jobs;
        Ok(Submitted {
            refused: vec![Refusal::new(recorded[2].id, Error::invalid("over a limit"))],
        })
    });
    let verdicts = verdicts(&mut rig, tag);
    assert_eq!([&verdicts[0], &verdicts[3]], [&Ok(recorded[0].id), &Ok(recorded[1].id)]);
    for (index, cause) in [(1, "too big"), (2, "tasks[0].command"), (4, "over a limit")] {
        assert!(verdicts[index].as_ref().unwrap_err().text.contains(cause));
    }
    let environment = signed_jobspec(&recorded[1]).attributes.system.environment.unwrap();
    assert_eq!(
        ["HOME", "N"].map(|name| environment.value(name).unwrap().as_str()),
        ["/h", "3"]
    );
}

#[test]
fn a_submission_does_not_pass_one_that_waits_for_the_scheduler() {
    let mut rig = on_leader("");
    let tags = [
        rig.send(single(&job(2))),
        rig.send(Submit {
            flags: Flags::NOVALIDATE,
            ..single(&job(1))
        }),
    ];
    assert!(!rig.has_request::<SubmitJobs>());
    judge(&mut rig, Err(Errno::ENOSYS.into()));
    let recorded = record(&mut rig);
    assert_eq!(
        recorded.iter().map(|job| job.summary.ntasks).collect::<Vec<_>>(),
        [Some(2), Some(1)]
    );
    assert!(recorded[0].id < recorded[1].id);
    assert_eq!(
        tags.map(|tag| rig.response::<Accepted>(tag).unwrap().id),
        [recorded[0].id, recorded[1].id]
    );
}

#[test]
fn bad_requests_are_refused_with_the_cause() {
    let mut rig = on_leader("");
    let wrapped = |json: &[u8], user| Submit {
        envelope: ferroflux_sign::wrap(json, user),
        ..single(&job(1))
    };
    let mut misspelt = job(1);
    misspelt
        .attributes
        .system
        .shell
        .options
        .insert("pmi".into(), "simpel".into());
    let mut queued = job(1);
    queued.attributes.system.queue = Some("nowhere".into());
    let request = Submit {
        envelope: "x".into(),
        ..single(&job(1))
    };
    assert_refuses(&mut rig, request, "invalid J");
    assert_refuses(&mut rig, wrapped(&job(1).to_json(), UserId(7)), "signed by user 7");
    assert_refuses(
        &mut rig,
        wrapped(br#"{"attributes":{"system":{"environment":{"A":[]}}}}"#, OWNER),
        "environment.A",
    );
    let request = Submit {
        flags: Flags(1),
        ..single(&job(1))
    };
    assert_refuses(&mut rig, request, "bad flags");
    assert_refuses(&mut rig, single(&misspelt), "simpel");
    assert_refuses(&mut rig, single(&queued), "nowhere");
    assert_eq!(
        rig.log,
        ["refused a job of user 1000: the job is signed by user 7, but was sent by user 1000"]
    );
}

#[test]
fn no_part_of_a_batch_can_change_what_another_means() {
    let mut rig = on_leader("");
    let mut with_environment = job(1);
    with_environment.attributes.system.environment = Some(variable("A", "b"));
    let mut request = batch(&[with_environment, job(1), job(1)]);
    request.jobs[1].1 = parts::middle(br#","A":"b"},"cwd":"/","x":{"y":1"#);
    request.jobs[2].0 = 9;
    let tag = rig.send(request);
    assert!(verdicts(&mut rig, tag).iter().all(Result::is_err));
}

#[test]
fn a_site_can_require_instances_of_large_jobs() {
    let mut rig = on_leader("[ingest.validator]\nplugins = ['require-instance']\nrequire-instance.mincores = 4");
    assert_refuses(&mut rig, single(&job(4)), "4 cores or more");
    let slots = Slots {
        count: 4,
        ..Slots::default()
    };
    let instance = Jobspec::from_command(["flux", "broker"], slots);
    let tag = rig.send(batch(&[job(3), instance]));
    assert_eq!(record(&mut rig).len(), 2);
    assert!(verdicts(&mut rig, tag).iter().all(Result::is_ok));
}

#[test]
fn another_rank_takes_its_time_from_the_leader_and_tries_again_after_a_failure() {
    let mut rig = on_rank(Rank(3), "[ingest.validator]\ndisable = true");
    rig.assert_idle();
    let tag = rig.send(single(&job(1)));
    rig.serve(|GetClock| Err(Errno::EHOSTUNREACH.into()));
    assert_eq!(rig.response::<Accepted>(tag).unwrap_err().errno, Errno::EHOSTUNREACH);
    let tag = rig.send(single(&job(1)));
    rig.serve(|GetClock| Ok(Clock { timestamp: 500 }));
    record(&mut rig);
    assert_eq!(
        Generator::millisecond_of(rig.response::<Accepted>(tag).unwrap().id),
        501
    );
}

#[test]
fn stopping_waits_for_the_job_manager() {
    let mut rig = on_leader("");
    let tag = rig.send(single(&job(1)));
    rig.enter(Phase::Stop);
    judge(&mut rig, Ok(Empty));
    assert!(!rig.has_finished(Phase::Stop));
    record(&mut rig);
    assert!(rig.has_finished(Phase::Stop) && rig.response::<Accepted>(tag).is_ok());
}
