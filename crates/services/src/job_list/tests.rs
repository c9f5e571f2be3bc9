// SPDX-License-Identifier: MPL-2.0
//! job-list alone. The test plays the job manager and a client, so that it can choose the order of their messages.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Detail, Event, Exception, Flags, JobEvent, Priority, State, Urgency, Usage, WaitStatus};
use ferroflux_service::testkit::{OWNER, Request, Rig};
use ferroflux_store::index::MemoryIndex;
use ferroflux_wire::proto::broker::Drained;
use ferroflux_wire::proto::job_list::{
    Fetch, GetJobStats, JobFilter, JobInfo, JobStats, ListId, ListPage, OneJob, Wanted,
};
use ferroflux_wire::proto::job_manager::{Follow, GetHolds, Journal, JournalBacklog, JournalChange};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::proto::sched::GetReasons;
use ferroflux_wire::{Cred, Empty, Errno, Matchtag, Roles, Rpc};

use super::*;

struct Bench {
    rig: Rig<JobList>,
    journal: Request<Follow>,
}

impl Bench {
    /// A service that has asked for the journal, and has had no answer.
    fn starting() -> Bench {
        let mut rig = Rig::started(JobList::new(Archive::new(Box::new(MemoryIndex::default()))));
        Bench {
            journal: rig.take_request(),
            rig,
        }
    }

    fn running() -> Bench {
        let mut bench = Bench::starting();
        bench.send_backlog(&[], &[]);
        bench
    }

    fn publish(&mut self, response: Result<Journal, Error>) {
        self.rig.respond(&self.journal, response);
    }

    fn send_backlog(&mut self, active: &[u64], finished: &[u64]) {
        let [active, finished] = [active, finished].map(|ids| ids.iter().copied().map(JobId).collect());
        self.publish(Ok(Journal::Backlog(JournalBacklog {
            active,
            finished,
            annotations: Vec::new(),
        })));
    }

    /// Writes events to the eventlogs of jobs, and returns the changes for the journal.
    fn record(&mut self, ids: Range<u64>, events: &[Event]) -> Vec<JournalChange> {
        let mut changes = Vec::new();
        for (id, event) in ids.flat_map(|id| events.iter().map(move |event| (JobId(id), event.clone()))) {
            self.rig.now += Duration::from_micros(1);
            let event = JobEvent {
                timestamp: self.rig.now,
                event,
            };
            let eventlog = self.rig.kvs.values.entry(id.kvs_key("eventlog")).or_default();
            let index = memchr::memchr_iter(b'\n', eventlog).count() as u32;
            event.write(eventlog);
            changes.push(JournalChange::Event {
                id,
                index,
                event,
                detail: Detail::None,
            });
        }
        changes
    }

    fn commit(&mut self, ids: Range<u64>, events: &[Event]) {
        let changes = self.record(ids, events);
        self.publish(Ok(Journal::Changes(changes)));
    }

    fn ask_for_all(&mut self, reasons: bool) -> Matchtag {
        self.rig.send(Fetch {
            wanted: Wanted::Filter(JobFilter::default()),
            reasons,
            version: JobInfo::RECORD_VERSION,
        })
    }

    /// Takes the pages of a listing, which must have ended.
    fn pages(&mut self, tag: Matchtag) -> Vec<JobInfo> {
        let mut pages = self.rig.responses::<ListPage>(tag);
        assert!(pages.pop().unwrap().unwrap_err().is_end());
        pages.into_iter().flat_map(|page| page.unwrap().0).collect()
    }

    fn listing(&mut self) -> Vec<JobInfo> {
        let tag = self.ask_for_all(false);
        self.pages(tag)
    }
}

fn queued() -> [Event; 4] {
    let submit = Event::Submit {
        userid: OWNER,
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
        membership: None,
    };
    [submit, Event::Validate, Event::Depend, Event::Priority(Priority(16))]
}

const ALLOC: Event = Event::Alloc { annotations: None };

fn canceled() -> [Event; 2] {
    [
        Event::Exception(Exception::fatal(Exception::CANCEL, "").into()),
        Event::Clean,
    ]
}

fn ids(jobs: &[JobInfo]) -> Vec<u64> {
    jobs.iter().map(|job| job.id.0).collect()
}

fn one(id: u64, state: Option<State>) -> ListId {
    ListId {
        id: JobId(id),
        attrs: vec!["state".into()],
        state,
    }
}

#[test]
fn jobs_are_listed_in_the_order_of_rfc_43() {
    let mut bench = Bench::running();
    bench.commit(1..8, &queued());
    bench.commit(3..4, &[Event::Priority(Priority(20))]);
    bench.commit(4..6, &[ALLOC]);
    bench.commit(7..8, &canceled());
    bench.commit(6..7, &canceled());
    bench.commit(8..9, &queued()[..1]);
    assert_eq!(ids(&bench.listing()), [3, 1, 2, 5, 4, 6, 7]);
}

#[test]
fn a_job_that_moves_on_during_a_listing_is_listed_once() {
    let mut bench = Bench::running();
    bench.commit(0..3000, &queued());
    bench.rig.intercept(Drained::TOPIC);
    let tag = bench.ask_for_all(false);
    bench.commit(0..100, &[ALLOC]);
    bench.commit(2900..3000, &[Event::Priority(Priority::MAX)]);
    bench.commit(500..2500, &canceled());
    bench.rig.stop_intercepting(Drained::TOPIC);
    bench.rig.serve(|_: Drained| Ok(Empty));
    let mut listed = ids(&bench.pages(tag));
    listed.sort_unstable();
    assert_eq!(listed, Vec::from_iter(0..3000));
}

#[test]
fn requests_wait_for_the_backlog_and_no_event_counts_twice() {
    let mut bench = Bench::starting();
    bench.rig.intercept(ReadMany::TOPIC);
    bench.record(1..4, &queued());
    bench.record(1..2, &canceled());
    let tag = bench.rig.send(GetJobStats);
    bench.send_backlog(&[2, 3], &[1]);
    bench.commit(2..3, &canceled());
    bench.commit(3..4, &[ALLOC]);
    bench.commit(4..5, &queued());
    assert!(bench.rig.responses::<JobStats>(tag).is_empty());

    bench.rig.serve_from_kvs::<ReadMany>();
    let counts = bench.rig.response::<JobStats>(tag).unwrap().all;
    assert_eq!(
        (
            counts.pending(),
            counts.running(),
            counts.canceled,
            counts.job_states.total
        ),
        (1, 1, 2, 4)
    );
}

#[test]
fn events_that_came_while_the_journal_was_closed_are_read_later() {
    let mut bench = Bench::running();
    bench.commit(1..4, &queued());
    bench.commit(1..2, &canceled());
    let tag = bench.rig.send(one(2, Some(State::Run)));
    bench.publish(Err(Errno::ENOSYS.into()));
    bench.record(2..3, &canceled());
    bench.rig.assert_idle();

    bench.rig.publish(Started);
    bench.journal = bench.rig.take_request();
    bench.send_backlog(&[3], &[2]);
    assert_eq!(bench.rig.response::<OneJob>(tag).unwrap().job.state, State::Inactive);
    assert_eq!(ids(&bench.listing()), [3, 2]);
}

#[test]
fn with_no_job_manager_a_listing_fails_and_is_not_empty() {
    let mut bench = Bench::starting();
    let tag = bench.ask_for_all(false);
    bench.publish(Err(Errno::ENOSYS.into()));
    assert!(
        bench
            .rig
            .response::<ListPage>(tag)
            .is_err_and(|error| error.text.contains("cannot learn of the jobs"))
    );
}

#[test]
fn a_silent_scheduler_delays_a_listing_only_for_a_while() {
    let mut bench = Bench::running();
    bench.commit(1..2, &queued());
    let tag = bench.ask_for_all(true);
    bench.rig.take_request::<GetReasons>();
    bench.rig.take_request::<GetHolds>();
    bench.rig.assert_idle();
    bench.rig.advance(Duration::from_secs(1));
    assert_eq!(ids(&bench.pages(tag)), [1]);
}

#[test]
fn in_private_mode_a_guest_learns_nothing_of_other_users() {
    let mut bench = Bench::running();
    let guest = UserId(7);
    bench.commit(1..2, &queued());
    bench.commit(
        2..3,
        &[
            Event::Submit {
                userid: guest,
                urgency: Urgency::DEFAULT,
                flags: Flags::NONE,
                membership: None,
            },
            Event::Validate,
        ],
    );
    bench.rig.cred = Cred {
        userid: guest,
        roles: Roles::USER.with(Roles::CONFINED),
    };
    assert_eq!(ids(&bench.listing()), [2]);
    assert_eq!(bench.rig.call(one(1, None)).unwrap_err().errno, Errno::ENOENT);
    assert_eq!(bench.rig.call(GetJobStats).unwrap_err().errno, Errno::EPERM);
}

#[test]
fn a_requeued_job_is_pending_again_and_a_load_gives_the_same_attempts() {
    let requeue = r#"{"attempt":0,"cause":"failure","status":256,"nodelist":"n1","ranks":"1","ncores":2,
        "usage":{"cpu_time":0.5,"max_rss":100}}"#;
    let requeue = Event::Requeue(Arc::new(serde_json::from_str(requeue).unwrap()));
    let mut live = Bench::running();
    live.commit(1..3, &queued());
    live.commit(
        1..2,
        &[ALLOC, Event::Start, requeue, Event::Free, Event::Priority(Priority(16))],
    );
    let jobs = live.listing();
    assert_eq!(ids(&jobs), [1, 2]);
    assert_eq!(
        (jobs[0].attempts, jobs[0].t_run, jobs[0].waitstatus, jobs[0].max_rss),
        (Some(1), None, None, Some(100))
    );
    assert_eq!(live.rig.call(GetJobStats).unwrap().all.pending(), 2);

    let usage = Usage {
        cpu_time: Duration::from_nanos(1_234_567_891),
        max_rss: 200,
    };
    let mut changes = live.record(1..2, &[ALLOC, Event::Start, Event::Finish(WaitStatus::SUCCESS)]);
    if let Some(JournalChange::Event { detail, .. }) = changes.last_mut() {
        *detail = Detail::Usage(usage);
    }
    live.publish(Ok(Journal::Changes(changes)));
    live.commit(1..2, &[Event::Free, Event::Clean]);
    let jobs = live.listing();
    assert_eq!(
        (jobs[1].attempts, jobs[1].cpu_time, jobs[1].past_attempts[0].ncores),
        (Some(2), Some(1.234567), 2)
    );

    let mut loaded = Bench::starting();
    loaded.rig.kvs.values = live.rig.kvs.values.clone();
    let tasks = json!({"tasks": [], "usage": usage}).to_string();
    loaded
        .rig
        .kvs
        .values
        .insert(JobId(1).kvs_key("guest.exec.tasks"), tasks.into());
    loaded.send_backlog(&[2], &[1]);
    assert_eq!(loaded.listing(), jobs);
}
