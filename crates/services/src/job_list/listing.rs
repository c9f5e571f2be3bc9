// SPDX-License-Identifier: MPL-2.0
//! `job-list.list` and `job-list.fetch`: many jobs, a page at a time.
//!
//! A listing notes the ids of the active jobs when it begins, goes through them, and then through the archive. So a job
//! that moves on meanwhile is listed once, and a caller who reads slowly delays nobody.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{mem, vec};

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{JobResult, State};
use ferroflux_service::{CallKey, Caller};
use ferroflux_store::index::{IndexPosition, IndexQuery};
use ferroflux_wire::proto::job_list::{
    AttributeSet, Fetch, JobConstraint, JobFilter, JobInfo, ListJobs, ListPage, ListedJobs, ResultSet, Wanted,
};
use ferroflux_wire::{Cred, Errno, Error};

use super::archive::SearchPage;
use super::{Cx, JobList, privacy, reasons};

/// The most jobs that one step looks at.
const PAGE_JOBS: usize = 1024;
/// The fewest jobs that one step looks at, so that a search for a few rare jobs still makes progress.
const MIN_SEARCHED: usize = 128;
/// The most jobs for a caller who does not ask for a stream.
const MAX_RESPONSE_JOBS: usize = 100_000;

pub fn list(list: &mut JobList, request: ListJobs, caller: &Caller<ListJobs>, cx: &mut Cx) -> Result<(), Error> {
    let attributes = AttributeSet::named(&request.attrs)?;
    let max_held = if request.filter.max_entries == 0 {
        usize::MAX
    } else {
        request.filter.max_entries
    };
    let held = if caller.is_streaming() {
        0
    } else {
        max_held.min(MAX_RESPONSE_JOBS)
    };
    caller.hold(|| bytes_held(list, held))?;
    let sink = Sink::Classic {
        caller: caller.clone(),
        attributes,
        held: Vec::new(),
    };
    ListingScan::begin(
        list,
        sink,
        caller.cred(),
        Wanted::Filter(request.filter),
        attributes.has("annotations"),
        cx,
    );
    Ok(())
}

pub fn fetch(list: &mut JobList, request: Fetch, caller: &Caller<Fetch>, cx: &mut Cx) -> Result<(), Error> {
    if request.version != JobInfo::RECORD_VERSION {
        return Err(Error::new(
            Errno::ENOSYS,
            format_args!("job records of version {} are unknown", request.version),
        ));
    }
    caller.hold(|| bytes_held(list, 0))?;
    ListingScan::begin(
        list,
        Sink::Compact(caller.clone()),
        caller.cred(),
        request.wanted,
        request.reasons,
        cx,
    );
    Ok(())
}

/// Estimates the memory that a listing holds while its caller does not read: two lists of ids, a page, and up to `held` whole jobs.
fn bytes_held(list: &JobList, held: usize) -> usize {
    let active = list.active.counts().all;
    let active = (active.pending() + active.running()) as usize;
    let all = active + list.finished.count() as usize;
    2 * active * size_of::<JobId>() + all.min(held + PAGE_JOBS) * size_of::<JobInfo>()
}

/// Where the pages go.
enum Sink {
    Classic {
        caller: Caller<ListJobs>,
        attributes: AttributeSet,
        held: Vec<JobInfo>,
    },
    Compact(Caller<Fetch>),
}

impl Sink {
    fn key(&self) -> &CallKey {
        match self {
            Sink::Classic { caller, .. } => caller.key(),
            Sink::Compact(caller) => caller.key(),
        }
    }

    fn send(&mut self, mut jobs: Vec<JobInfo>, cx: &mut Cx) -> Result<(), Error> {
        match self {
            _ if jobs.is_empty() => {}
            Sink::Compact(caller) => cx.reply(caller, ListPage(jobs)),
            Sink::Classic { caller, attributes, .. } if caller.is_streaming() => {
                let reply = ListedJobs {
                    jobs,
                    version: 1,
                    attributes: *attributes,
                };
                cx.reply(caller, reply);
            }
            Sink::Classic { held, .. } if held.len() + jobs.len() > MAX_RESPONSE_JOBS => {
                return Err(Error::new(
                    Errno::EOVERFLOW,
                    "too many jobs match for one response: ask for a stream",
                ));
            }
            Sink::Classic { held, .. } => held.append(&mut jobs),
        }
        Ok(())
    }

    fn close(self, result: Result<(), Error>, cx: &mut Cx) {
        match self {
            Sink::Classic {
                caller,
                attributes,
                held,
            } if !caller.is_streaming() => {
                cx.respond(
                    &caller,
                    result.map(|()| ListedJobs {
                        jobs: held,
                        version: 0,
                        attributes,
                    }),
                );
            }
            Sink::Classic { caller, .. } => cx.respond(&caller, result.and(Err(Errno::ENODATA.into()))),
            Sink::Compact(caller) => cx.respond(&caller, result.and(Err(Errno::ENODATA.into()))),
        }
    }
}

/// Where a listing goes on.
enum Cursor {
    /// The ids that were asked for, and how many of them are done.
    Named(Vec<JobId>, usize),
    /// It has not looked at the active jobs yet.
    Fresh,
    Active(vec::IntoIter<JobId>),
    Inactive(IndexPosition),
    Over,
}

struct ListingScan {
    sink: Sink,
    cred: Cred,
    constraint: Arc<JobConstraint>,
    since: Timestamp,
    with_reasons: bool,
    /// How many more jobs it may send.
    room: usize,
    cursor: Cursor,
    /// The jobs that it has sent as active ones; sorted once it has reached the archive.
    sent: Vec<JobId>,
}

impl ListingScan {
    fn begin(list: &mut JobList, sink: Sink, cred: Cred, wanted: Wanted, with_reasons: bool, cx: &mut Cx) {
        let (
            JobFilter {
                max_entries,
                since,
                mut constraint,
            },
            cursor,
        ) = match wanted {
            Wanted::Ids(ids) => (JobFilter::default(), Cursor::Named(ids, 0)),
            Wanted::Filter(filter) => (filter, Cursor::Fresh),
        };
        if cred.is_confined() {
            constraint = JobConstraint::And(vec![JobConstraint::Users(BTreeSet::from([cred.userid])), constraint]);
        }
        let room = if max_entries == 0 { usize::MAX } else { max_entries };
        list.listings.insert(sink.key().clone());
        ListingScan {
            sink,
            cred,
            constraint: constraint.into(),
            since,
            with_reasons,
            room,
            cursor,
            sent: Vec::new(),
        }
        .proceed(list, cx);
    }

    fn proceed(self, list: &mut JobList, cx: &mut Cx) {
        list.when_ready(cx, |list, ready, cx| match ready {
            _ if !list.listings.contains(self.sink.key()) => {}
            Ok(()) => self.step(list, cx),
            Err(error) => self.close(Err(error), list, cx),
        });
    }

    fn step(mut self, list: &mut JobList, cx: &mut Cx) {
        match mem::replace(&mut self.cursor, Cursor::Over) {
            Cursor::Named(ids, done) => self.read_named(ids, done, list, cx),
            Cursor::Fresh => self.begin_active(list, cx),
            Cursor::Active(ids) => self.read_active(ids, list, cx),
            Cursor::Inactive(before) => self.read_inactive(before, list, cx),
            Cursor::Over => self.close(Ok(()), list, cx),
        }
    }

    fn read_named(mut self, ids: Vec<JobId>, done: usize, list: &mut JobList, cx: &mut Cx) {
        let page = ids[done..].iter().take(PAGE_JOBS).copied().collect();
        list.find(page, cx, move |list, found, cx| {
            let Ok(found) = found else {
                self.cursor = Cursor::Named(ids, done);
                return self.proceed(list, cx);
            };
            if done + found.len() < ids.len() {
                self.cursor = Cursor::Named(ids, done + found.len());
            }
            let visible = |job: &JobInfo| job.state != State::New && self.constraint.matches(job);
            let jobs = found.into_iter().flatten().filter(visible).collect();
            self.send(jobs, list, cx);
        });
    }

    /// Most listings are full with their first page, and need not note the ids of a million jobs behind it.
    fn begin_active(self, list: &mut JobList, cx: &mut Cx) {
        let mut ids = list.active.candidates(&self.constraint);
        let jobs = self.matching(&mut ids, list);
        let rest: Vec<_> = ids.take(if jobs.len() < self.room { usize::MAX } else { 0 }).collect();
        self.send_active(jobs, rest.into_iter(), list, cx);
    }

    /// The jobs to send among the next page of `ids`.
    fn matching(&self, ids: impl Iterator<Item = JobId>, list: &JobList) -> Vec<JobInfo> {
        let infos = ids.take(PAGE_JOBS).filter_map(|id| list.active.info(id));
        infos
            .filter(|job| self.constraint.matches(job))
            .take(self.room)
            .collect()
    }

    fn read_active(self, mut ids: vec::IntoIter<JobId>, list: &mut JobList, cx: &mut Cx) {
        let jobs = self.matching(&mut ids, list);
        self.send_active(jobs, ids, list, cx);
    }

    fn send_active(mut self, jobs: Vec<JobInfo>, ids: vec::IntoIter<JobId>, list: &mut JobList, cx: &mut Cx) {
        let reaches_archive = self.results() != ResultSet::default();
        if reaches_archive {
            self.sent.extend(jobs.iter().map(|job| job.id));
        }
        if ids.len() > 0 {
            self.cursor = Cursor::Active(ids);
        } else if reaches_archive {
            self.sent.sort_unstable();
            self.cursor = Cursor::Inactive(IndexPosition::END);
        }
        self.send(jobs, list, cx);
    }

    fn read_inactive(mut self, before: IndexPosition, list: &mut JobList, cx: &mut Cx) {
        let (constraint, limit) = (self.constraint.clone(), self.room.clamp(MIN_SEARCHED, PAGE_JOBS));
        let query = IndexQuery {
            before,
            since: self.since,
            userid: constraint.sole_user(),
            results: self.results(),
            limit,
        };
        let then = move |list: &mut JobList, found, cx: &mut Cx| {
            let Ok(SearchPage { mut jobs, next }) = found else {
                self.cursor = Cursor::Inactive(before);
                return self.proceed(list, cx);
            };
            jobs.retain(|job| self.sent.binary_search(&job.id).is_err());
            jobs.truncate(self.room);
            self.cursor = next.map_or(Cursor::Over, Cursor::Inactive);
            self.send(jobs, list, cx);
        };
        list.finished
            .with_archive(cx, move |archive| archive.search(&query, &constraint), then);
    }

    /// The results that a matching job can have.
    fn results(&self) -> ResultSet {
        JobResult::ALL
            .into_iter()
            .filter(|&result| self.constraint.may_match(State::Inactive, Some(result)))
            .collect()
    }

    fn send(self, jobs: Vec<JobInfo>, list: &mut JobList, cx: &mut Cx) {
        if self.with_reasons {
            reasons::add(jobs, list, cx, |list, jobs, cx| self.deliver(jobs, list, cx));
        } else {
            self.deliver(jobs, list, cx);
        }
    }

    fn deliver(mut self, mut jobs: Vec<JobInfo>, list: &mut JobList, cx: &mut Cx) {
        self.room -= jobs.len();
        if !self.cred.sees_all() {
            jobs = jobs
                .into_iter()
                .map(|job| privacy::as_seen_by(self.cred, job))
                .collect();
        }
        let sent = self.sink.send(jobs, cx);
        if sent.is_err() || self.room == 0 || matches!(self.cursor, Cursor::Over) {
            return self.close(sent, list, cx);
        }
        match &self.sink {
            Sink::Classic { caller, .. } => cx.when_drained(&caller.clone(), |list, cx| self.proceed(list, cx)),
            Sink::Compact(caller) => cx.when_drained(&caller.clone(), |list, cx| self.proceed(list, cx)),
        }
    }

    fn close(self, result: Result<(), Error>, list: &mut JobList, cx: &mut Cx) {
        list.listings.remove(self.sink.key());
        self.sink.close(result, cx);
    }
}
