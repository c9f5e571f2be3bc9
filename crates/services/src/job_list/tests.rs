// SPDX-License-Identifier: MPL-2.0
//! job-list alone, with the test playing the job manager, the KVS and a client, to choose the order of their messages.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ferroflux_format::{JobId, Rank, Timestamp, UserId};
use ferroflux_job::{Event, Exception, Flags, JobEvent, Priority, State, Urgency};
use ferroflux_service::{Effect, Input, Phase};
use ferroflux_store::index::MemoryIndex;
use ferroflux_wire::proto::broker::Drained;
use ferroflux_wire::proto::job_list::{Fetch, GetJobStats, JobFilter, JobInfo, ListId, OneJob, Page, Wanted};
use ferroflux_wire::proto::job_manager::{Backlog, Change, Detail, Follow, Journal};
use ferroflux_wire::proto::kvs::{ReadMany, Values};
use ferroflux_wire::proto::sched::GetReasons;
use ferroflux_wire::{Body, Cred, Empty, Errno, Hop, Kind, Matchtag, Message, Payload, Roles, Rpc, Target};

use super::*;

const USER: UserId = UserId(1000);

struct Rig {
    list: Hosted<JobList>,
    now: Timestamp,
    cred: Cred,
    eventlogs: BTreeMap<JobId, Vec<u8>>,
    journal: Option<Message>,
    requests: VecDeque<Message>,
    responses: VecDeque<Message>,
}

impl Rig {
    /// A service that has asked for the journal, and has had no answer.
    fn starting() -> Rig {
        let list = JobList::new(Archive::new(Box::new(MemoryIndex::default())));
        let mut rig = Rig {
            list: Hosted::new(list),
            now: Timestamp::from_secs(1),
            cred: Cred::owner(USER),
            eventlogs: BTreeMap::new(),
            journal: None,
            requests: VecDeque::new(),
            responses: VecDeque::new(),
        };
        rig.give(Input::Phase(Phase::Start));
        rig
    }

    fn running() -> Rig {
        let mut rig = Rig::starting();
        rig.publish(Ok(Journal::Backlog(Backlog::default())));
        rig
    }

    fn give(&mut self, input: Input) {
        let mut effects = Vec::new();
        self.list.handle(input, self.now, &mut effects);
        self.list.flush(self.now, &mut effects);
        for effect in effects {
            match effect {
                Effect::Send(message) if matches!(message.kind, Kind::Response { .. }) => {
                    self.responses.push_back(message)
                }
                Effect::Send(message) if message.topic == Follow::TOPIC => self.journal = Some(message),
                Effect::Send(message) => self.requests.push_back(message),
                Effect::Work(work) => self.give(Input::Worked(work.run())),
                Effect::Fail(cause) | Effect::Halt(cause) => panic!("{cause}"),
                Effect::Log(..) | Effect::Done(_) => {}
            }
        }
    }

    fn publish(&mut self, response: Result<Journal, Error>) {
        self.give(Input::Message(self.journal.clone().unwrap().answer(response.map(Payload::of)).unwrap()));
    }

    /// Writes events to the eventlogs of jobs, and returns the changes for the journal.
    fn record(&mut self, ids: Range<u64>, events: &[Event]) -> Journal {
        let mut changes = Vec::new();
        for (id, event) in ids.flat_map(|id| events.iter().map(move |event| (JobId(id), event.clone()))) {
            self.now += std::time::Duration::from_micros(1);
            let (eventlog, event) = (self.eventlogs.entry(id).or_default(), JobEvent { timestamp: self.now, event });
            let index = memchr::memchr_iter(b'\n', eventlog).count() as u32;
            event.write(eventlog);
            changes.push(Change::Event { id, index, event, detail: Detail::None });
        }
        Journal::Changes(changes)
    }

    fn commit(&mut self, ids: Range<u64>, events: &[Event]) {
        let changes = self.record(ids, events);
        self.publish(Ok(changes));
    }

    /// Answers the oldest request of the service, which must be an `R`.
    fn serve<R: Rpc>(&mut self, answer: impl FnOnce(&Rig, R) -> R::Reply) {
        let mut request = self.requests.pop_front().unwrap();
        assert_eq!(request.topic, R::TOPIC);
        let reply = answer(self, std::mem::take(&mut request.payload).into_body().unwrap());
        self.give(Input::Message(request.answer(Ok(Payload::of(reply))).unwrap()));
    }

    fn serve_eventlogs(&mut self) {
        self.serve(|rig, ReadMany { keys }| {
            let eventlog = |path: &str| rig.eventlogs.iter().find(|(id, _)| id.kvs_key("eventlog") == path);
            let values = keys.iter().map(|key| Ok(eventlog(&key.path).ok_or(Errno::ENOENT)?.1.clone().into()));
            Values { values: values.collect() }
        });
    }

    fn request(&mut self, request: impl Rpc) {
        let route = [Hop::Client(Rank::LEADER, 1)].into_iter().collect();
        self.give(Input::Message(Message {
            cred: self.cred,
            route,
            ..Message::request(request, Target::Any, Matchtag(1))
        }));
    }

    fn response<T: Body>(&mut self) -> Result<T, Error> {
        self.responses.pop_front().unwrap().into_result()
    }

    fn ask_for_all(&mut self, reasons: bool) {
        self.request(Fetch { wanted: Wanted::Filter(JobFilter::default()), reasons, version: JobInfo::RECORD_VERSION });
    }

    /// Reads a listing to its end.
    fn listing(&mut self) -> Vec<JobInfo> {
        let mut jobs = Vec::new();
        loop {
            while self.responses.is_empty() {
                self.serve(|_, _: Drained| Empty);
            }
            match self.response() {
                Ok(Page(page)) => jobs.extend(page),
                Err(error) if error.is_end() => return jobs,
                Err(error) => panic!("{error}"),
            }
        }
    }
}

fn queued() -> [Event; 4] {
    let submit = Event::Submit { userid: USER, urgency: Urgency::DEFAULT, flags: Flags::NONE };
    [submit, Event::Validate, Event::Depend, Event::Priority(Priority(16))]
}

fn canceled() -> [Event; 2] {
    [Event::Exception(Exception::fatal(Exception::CANCEL, "").into()), Event::Clean]
}

fn ids(jobs: &[JobInfo]) -> Vec<u64> {
    jobs.iter().map(|job| job.id.0).collect()
}

fn one(id: u64, state: Option<State>) -> ListId {
    ListId { id: JobId(id), attrs: vec!["state".into()], state }
}

#[test]
fn jobs_are_listed_in_the_order_of_rfc_43() {
    let mut rig = Rig::running();
    rig.commit(1..8, &queued());
    rig.commit(3..4, &[Event::Priority(Priority(20))]);
    rig.commit(4..6, &[Event::Alloc { annotations: None }]);
    rig.commit(7..8, &canceled());
    rig.commit(6..7, &canceled());
    rig.commit(8..9, &queued()[..1]);
    rig.ask_for_all(false);
    assert_eq!(ids(&rig.listing()), [3, 1, 2, 5, 4, 6, 7]);
}

#[test]
fn a_job_that_moves_on_during_a_listing_is_listed_once() {
    let mut rig = Rig::running();
    rig.commit(0..3000, &queued());
    rig.ask_for_all(false);
    rig.commit(0..100, &[Event::Alloc { annotations: None }]);
    rig.commit(2900..3000, &[Event::Priority(Priority::MAX)]);
    rig.commit(500..2500, &canceled());
    let mut listed = ids(&rig.listing());
    listed.sort_unstable();
    assert_eq!(listed, Vec::from_iter(0..3000));
}

#[test]
fn requests_wait_for_the_backlog_and_no_event_counts_twice() {
    let mut rig = Rig::starting();
    rig.record(1..4, &queued());
    rig.record(1..2, &canceled());
    rig.request(GetJobStats);
    let backlog = Backlog { active: vec![JobId(2), JobId(3)], finished: vec![JobId(1)], annotations: Vec::new() };
    rig.publish(Ok(Journal::Backlog(backlog)));
    rig.commit(2..3, &canceled());
    rig.commit(3..4, &[Event::Alloc { annotations: None }]);
    rig.commit(4..5, &queued());
    assert!(rig.responses.is_empty());

    rig.serve_eventlogs();
    let counts = rig.response::<<GetJobStats as Rpc>::Reply>().unwrap().all;
    assert_eq!((counts.pending(), counts.running(), counts.canceled, counts.job_states.total), (1, 1, 2, 4));
}

#[test]
fn what_happened_while_the_journal_was_closed_is_made_up() {
    let mut rig = Rig::running();
    rig.commit(1..4, &queued());
    rig.commit(1..2, &canceled());
    rig.request(one(2, Some(State::Run)));
    rig.publish(Err(Errno::ENOSYS.into()));
    rig.record(2..3, &canceled());
    assert!(rig.responses.is_empty());

    rig.give(Input::Message(Message { cred: rig.cred, ..Message::event("job-manager.started", Payload::None) }));
    let backlog = Backlog { active: vec![JobId(3)], finished: vec![JobId(2)], annotations: Vec::new() };
    rig.publish(Ok(Journal::Backlog(backlog)));
    rig.serve_eventlogs();
    assert_eq!(rig.response::<OneJob>().unwrap().job.state, State::Inactive);
    rig.ask_for_all(false);
    assert_eq!(ids(&rig.listing()), [3, 2]);
}

#[test]
fn with_no_job_manager_a_listing_fails_and_is_not_empty() {
    let mut rig = Rig::starting();
    rig.ask_for_all(false);
    rig.publish(Err(Errno::ENOSYS.into()));
    assert!(rig.response::<Page>().is_err_and(|error| error.text.contains("cannot learn of the jobs")));
}

#[test]
fn a_silent_scheduler_delays_a_listing_only_for_a_while() {
    let mut rig = Rig::running();
    rig.commit(1..2, &queued());
    rig.ask_for_all(true);
    assert_eq!(rig.requests.pop_front().unwrap().topic, GetReasons::TOPIC);
    assert!(rig.requests.is_empty() && rig.responses.is_empty());
    rig.now = rig.list.deadline().unwrap();
    rig.commit(0..0, &[]);
    assert_eq!(ids(&rig.listing()), [1]);
}

#[test]
fn in_private_mode_a_guest_learns_nothing_of_other_users() {
    let mut rig = Rig::running();
    let guest = UserId(7);
    rig.commit(1..2, &queued());
    rig.commit(
        2..3,
        &[Event::Submit { userid: guest, urgency: Urgency::DEFAULT, flags: Flags::NONE }, Event::Validate],
    );
    rig.cred = Cred { userid: guest, roles: Roles::USER.with(Roles::CONFINED) };
    rig.ask_for_all(false);
    assert_eq!(ids(&rig.listing()), [2]);
    rig.request(one(1, None));
    assert_eq!(rig.response::<OneJob>().unwrap_err().errno, Errno::ENOENT);
    rig.request(GetJobStats);
    assert_eq!(rig.response::<Empty>().unwrap_err().errno, Errno::EPERM);
}
