// SPDX-License-Identifier: MPL-2.0
//! Ingest alone, with the test playing its clients, the scheduler and the job manager.

use std::collections::VecDeque;

use ferroflux_format::jobid::Generator;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Flags, Urgency};
use ferroflux_jobspec::{Environment, Jobspec, Slots, redact};
use ferroflux_service::{Effect, Input, Module, Phase};
use ferroflux_sign::parts;
use ferroflux_wire::proto::ingest::{Accepted, Clock, GetClock, JobKind, Verdicts};
use ferroflux_wire::proto::job_manager::{GetInfo, Info, NewJob, Refusal, Submitted};
use ferroflux_wire::{Body, Empty, Matchtag, Message, Payload, Rpc, Target};

use super::*;

const OWNER: UserId = UserId(1000);
const HIGHEST: JobId = JobId(1 << 40);

struct Rig {
    ingest: Hosted<Ingest>,
    sent: VecDeque<Message>,
    logged: Vec<String>,
    stopped: bool,
}

impl Rig {
    fn on(rank: Rank, config: &str) -> Rig {
        let ingest = Hosted::new(Ingest::new(rank, OWNER, &Config::from_text(config).unwrap()).unwrap());
        let mut rig = Rig { ingest, sent: VecDeque::new(), logged: Vec::new(), stopped: false };
        rig.give(Input::Phase(Phase::Start));
        rig
    }

    fn leader(config: &str) -> Rig {
        let mut rig = Rig::on(Rank::LEADER, config);
        rig.serve(|GetInfo| Ok(Info { max_jobid: HIGHEST }));
        rig
    }

    fn give(&mut self, input: Input) {
        let mut effects = Vec::new();
        self.ingest.handle(input, Timestamp::from_secs(1), &mut effects);
        self.ingest.flush(Timestamp::from_secs(1), &mut effects);
        for effect in effects {
            match effect {
                Effect::Send(message) => self.sent.push_back(message),
                Effect::Done(phase) => self.stopped = phase == Phase::Stop,
                Effect::Log(_, line) => self.logged.push(line),
                _ => panic!("ingest only sends messages and logs"),
            }
        }
    }

    fn request(&mut self, request: impl Rpc) {
        let message = Message::request(request, Target::Any, Matchtag(1));
        self.give(Input::Message(Message { cred: Cred::owner(OWNER), ..message }));
    }

    /// Answers the oldest message, which must be a request of type `R`.
    fn serve<R: Rpc>(&mut self, answer: impl FnOnce(R) -> Result<R::Reply, Error>) {
        let mut request = self.sent.pop_front().unwrap();
        assert_eq!(request.topic, R::TOPIC);
        let result = answer(std::mem::take(&mut request.payload).into_body().unwrap());
        self.give(Input::Message(request.answer(result.map(Payload::of)).unwrap()));
    }

    fn judge(&mut self, verdict: Result<Empty, Error>) {
        self.serve(|_: Feasibility| verdict);
    }

    fn record(&mut self) -> Vec<NewJob> {
        let mut recorded = Vec::new();
        self.serve(|SubmitJobs { jobs, .. }| {
            recorded = jobs;
            Ok(Submitted::default())
        });
        recorded
    }

    fn response<T: Body>(&mut self) -> Result<T, Error> {
        self.sent.pop_front().unwrap().into_result()
    }

    fn verdicts(&mut self) -> Vec<Result<JobId, Error>> {
        self.response::<Verdicts>().unwrap().jobs.into_iter().map(Into::into).collect()
    }

    #[track_caller]
    fn assert_refuses(&mut self, request: Submit, cause: &str) {
        self.request(request);
        let error = self.response::<Accepted>().unwrap_err();
        assert!(error.text.contains(cause) && self.sent.is_empty(), "{error}");
    }
}

fn job(tasks: u64) -> Jobspec {
    Jobspec::from_command(["app"], Slots { count: tasks, ..Slots::default() })
}

fn variable(name: &str, value: &str) -> Environment {
    Environment::from_iter([(name.into(), value.into())])
}

fn single(jobspec: &Jobspec) -> Submit {
    Submit { envelope: ferroflux_sign::wrap(&jobspec.to_json(), OWNER), urgency: Urgency::DEFAULT, flags: Flags::NONE }
}

/// One job for each of `kinds`, with a variable in common and one of its own.
fn batch(kinds: &[Jobspec]) -> SubmitBatch {
    let closing = |jobspec: &Jobspec| parts::closing(&redact::body(&jobspec.to_json()).unwrap());
    let kind = |jobspec| JobKind { closing: closing(jobspec), urgency: Urgency::DEFAULT, flags: Flags::NONE };
    let middle = |index: usize| parts::middle(&redact::variables(&variable("N", &index.to_string()), true));
    SubmitBatch {
        opening: parts::opening(&redact::head(&variable("HOME", "/h")), OWNER),
        kinds: kinds.iter().map(kind).collect(),
        jobs: (0..kinds.len()).map(|index| (index, middle(index))).collect(),
        ticket: None,
    }
}

fn signed_jobspec(job: &NewJob) -> Jobspec {
    let envelope: Vec<u8> = job.signed.iter().flat_map(|piece| piece.bytes.to_vec()).collect();
    Jobspec::from_json(&ferroflux_sign::unwrap(&envelope).unwrap().1).unwrap()
}

#[test]
fn the_stored_jobspec_has_the_defaults_and_only_j_has_the_environment() {
    let mut rig = Rig::leader("[policy.jobspec.defaults.system]\nduration = '1h'");
    let mut jobspec = job(1);
    jobspec.attributes.system.environment = Some(variable("SECRET", "x"));
    rig.request(single(&jobspec));
    rig.judge(Ok(Empty));
    let recorded = rig.record().remove(0);
    let stored = Jobspec::from_json(&recorded.jobspec).unwrap().attributes.system;
    assert_eq!((stored.duration, stored.environment), (Some(3600.0), None));
    assert_eq!(signed_jobspec(&recorded), jobspec);
    assert_eq!(rig.response::<Accepted>().unwrap().id, recorded.id);
    assert!(recorded.id > HIGHEST && rig.sent.is_empty());
}

#[test]
fn equal_demands_are_judged_once_and_each_job_has_its_own_verdict() {
    let mut rig = Rig::leader("");
    let unnamed = Jobspec::from_command([""], Slots::default());
    rig.request(batch(&[job(1), job(99), unnamed, job(1), job(1)]));
    rig.judge(Ok(Empty));
    rig.judge(Err(Error::invalid("too big")));
    let mut recorded = Vec::new();
    rig.serve(|SubmitJobs { jobs, .. }| {
        recorded = jobs;
        Ok(Submitted { refused: vec![Refusal::new(recorded[2].id, Error::invalid("over a limit"))] })
    });
    let verdicts = rig.verdicts();
    assert_eq!([&verdicts[0], &verdicts[3]], [&Ok(recorded[0].id), &Ok(recorded[1].id)]);
    for (index, cause) in [(1, "too big"), (2, "tasks[0].command"), (4, "over a limit")] {
        assert!(verdicts[index].as_ref().unwrap_err().text.contains(cause));
    }
    let environment = signed_jobspec(&recorded[1]).attributes.system.environment.unwrap();
    assert_eq!(["HOME", "N"].map(|name| environment.value(name).unwrap().as_str()), ["/h", "3"]);
}

#[test]
fn a_submission_does_not_pass_one_that_waits_for_the_scheduler() {
    let mut rig = Rig::leader("");
    rig.request(single(&job(2)));
    rig.request(Submit { flags: Flags::NOVALIDATE, ..single(&job(1)) });
    assert_eq!(rig.sent.len(), 1);
    rig.judge(Err(Errno::ENOSYS.into()));
    let recorded = rig.record();
    assert_eq!(recorded.iter().map(|job| job.summary.ntasks).collect::<Vec<_>>(), [Some(2), Some(1)]);
    assert!(recorded[0].id < recorded[1].id);
}

#[test]
fn bad_requests_are_refused_with_the_cause() {
    let mut rig = Rig::leader("");
    let wrapped = |json: &[u8], user| Submit { envelope: ferroflux_sign::wrap(json, user), ..single(&job(1)) };
    let mut misspelt = job(1);
    misspelt.attributes.system.shell.options.insert("pmi".into(), "simpel".into());
    let mut queued = job(1);
    queued.attributes.system.queue = Some("nowhere".into());
    rig.assert_refuses(Submit { envelope: "x".into(), ..single(&job(1)) }, "invalid J");
    rig.assert_refuses(wrapped(&job(1).to_json(), UserId(7)), "signed by user 7");
    rig.assert_refuses(wrapped(br#"{"attributes":{"system":{"environment":{"A":[]}}}}"#, OWNER), "environment.A");
    rig.assert_refuses(Submit { flags: Flags(1), ..single(&job(1)) }, "bad flags");
    rig.assert_refuses(single(&misspelt), "simpel");
    rig.assert_refuses(single(&queued), "nowhere");
    assert_eq!(rig.logged, ["refused a job of user 1000: the job is signed by user 7, but was sent by user 1000"]);
}

#[test]
fn no_part_of_a_batch_can_change_what_another_means() {
    let mut rig = Rig::leader("");
    let mut with_environment = job(1);
    with_environment.attributes.system.environment = Some(variable("A", "b"));
    let mut request = batch(&[with_environment, job(1), job(1)]);
    request.jobs[1].1 = parts::middle(br#","A":"b"},"cwd":"/","x":{"y":1"#);
    request.jobs[2].0 = 9;
    rig.request(request);
    assert!(rig.verdicts().iter().all(Result::is_err) && rig.sent.is_empty());
}

#[test]
fn a_site_can_require_instances_of_large_jobs() {
    let mut rig = Rig::leader("[ingest.validator]\nplugins = ['require-instance']\nrequire-instance.mincores = 4");
    rig.assert_refuses(single(&job(4)), "4 cores or more");
    let instance = Jobspec::from_command(["flux", "broker"], Slots { count: 4, ..Slots::default() });
    rig.request(batch(&[job(3), instance]));
    assert_eq!(rig.record().len(), 2);
}

#[test]
fn another_rank_takes_its_time_from_the_leader_and_tries_again_after_a_failure() {
    let mut rig = Rig::on(Rank(3), "[ingest.validator]\ndisable = true");
    assert!(rig.sent.is_empty());
    rig.request(single(&job(1)));
    rig.serve(|GetClock| Err(Errno::EHOSTUNREACH.into()));
    assert_eq!(rig.response::<Accepted>().unwrap_err().errno, Errno::EHOSTUNREACH);
    rig.request(single(&job(1)));
    rig.serve(|GetClock| Ok(Clock { timestamp: 500 }));
    assert_eq!(Generator::millisecond_of(rig.record()[0].id), 501);
}

#[test]
fn stopping_waits_for_the_job_manager() {
    let mut rig = Rig::leader("");
    rig.request(single(&job(1)));
    rig.give(Input::Phase(Phase::Stop));
    rig.judge(Ok(Empty));
    assert!(!rig.stopped);
    rig.record();
    assert!(rig.stopped && rig.response::<Accepted>().is_ok());
}
