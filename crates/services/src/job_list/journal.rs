// SPDX-License-Identifier: MPL-2.0
//! Following the job manager's journal, and holding requests until the jobs of its backlog are loaded.

use std::mem;

use ferroflux_format::JobId;
use ferroflux_job::{Event, State};
use ferroflux_service::Level;
use ferroflux_wire::proto::job_manager::{CancelJournal, Change, Follow, Journal};
use ferroflux_wire::{Error, Matchtag};

use super::{Cx, JobList, load};

type Parked = Box<dyn FnOnce(&mut JobList, Result<(), Error>, &mut Cx)>;

#[derive(Default)]
enum Phase {
    /// The jobs are not known.
    #[default]
    Lost,
    /// The backlog has been asked for.
    Opening,
    /// The backlog's jobs are being read, and these changes have come meanwhile.
    Loading(Vec<Change>),
    /// The jobs are known. That stays so while the job manager is away, since nothing happens to them without it.
    Current,
}

/// One attempt to follow the journal. Work for an earlier one is dropped.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Attempt(u64);

#[derive(Default)]
pub struct Follower {
    phase: Phase,
    stream: Option<Matchtag>,
    attempt: Attempt,
    parked: Vec<Parked>,
}

impl Follower {
    pub fn is_following(&self) -> bool {
        self.stream.is_some()
    }

    pub fn is_latest(&self, attempt: Attempt) -> bool {
        attempt == self.attempt
    }

    /// Gives up the stream, and the loading that it began.
    pub fn close(&mut self, cx: &mut Cx) {
        self.attempt.0 += 1;
        if let Some(tag) = self.stream.take() {
            cx.forget(tag);
            cx.send(CancelJournal { matchtag: tag.0 });
        }
    }
}

impl JobList {
    /// Opens the journal anew.
    pub fn follow(&mut self, cx: &mut Cx) {
        self.follower.close(cx);
        self.follower.phase = Phase::Opening;
        self.follower.stream = Some(cx.stream(Follow, Self::read_journal));
    }

    /// Has a broken archive filled again.
    pub fn mend(&mut self, cx: &mut Cx) {
        if matches!(self.follower.phase, Phase::Current) {
            self.follow(cx);
        }
    }

    /// Runs `then` once every job is known, or with the reason why they can't be.
    pub fn when_ready(&mut self, cx: &mut Cx, then: impl FnOnce(&mut Self, Result<(), Error>, &mut Cx) + 'static) {
        match self.follower.phase {
            Phase::Current => return then(self, Ok(()), cx),
            Phase::Lost => self.follow(cx),
            Phase::Opening | Phase::Loading(_) => {}
        }
        self.follower.parked.push(Box::new(then));
    }

    /// Ends the loading of the backlog.
    pub fn loaded(&mut self, result: Result<(), Error>, cx: &mut Cx) {
        let result = result.map_err(|error| error.context("cannot learn of the jobs"));
        let next = if result.is_ok() { Phase::Current } else { Phase::Lost };
        match (mem::replace(&mut self.follower.phase, next), &result) {
            (Phase::Loading(changes), Ok(())) => {
                self.apply(changes, cx);
                self.recheck_waiters(cx);
            }
            (_, Ok(())) => {}
            (_, Err(error)) => {
                cx.log(Level::Warning, error);
                self.follower.close(cx);
            }
        }
        for then in mem::take(&mut self.follower.parked) {
            then(self, result.clone(), cx);
        }
    }

    fn read_journal(&mut self, response: Result<Journal, Error>, cx: &mut Cx) {
        match (response, &mut self.follower.phase) {
            (Ok(Journal::Backlog(backlog)), phase) => {
                *phase = Phase::Loading(Vec::new());
                load::begin(self, self.follower.attempt, backlog, cx);
            }
            (Ok(Journal::Changes(changes)), Phase::Loading(held)) => held.extend(changes),
            (Ok(Journal::Changes(changes)), _) => self.apply(changes, cx),
            (Err(error), phase) => {
                self.follower.stream = None;
                if matches!(phase, Phase::Opening) {
                    self.loaded(Err(error), cx);
                }
            }
        }
    }

    fn apply(&mut self, changes: Vec<Change>, cx: &mut Cx) {
        for change in changes {
            match change {
                Change::Event { id, event, .. } if matches!(event.event, Event::Invalidate) => {
                    self.active.remove(id);
                    self.recheck_waiters_of(id, cx);
                }
                Change::Event { id, index, event, detail } => {
                    if let Some(state) = self.active.apply(id, index, &event, detail) {
                        self.entered(id, state, cx);
                    }
                }
                Change::Annotations { id, annotations } => {
                    if let Some(job) = self.active.get_mut(id) {
                        job.annotate(annotations);
                    }
                }
                Change::Purged(ids) => self.finished.lend(cx, move |archive| archive.purge(&ids), |_, (), _| ()),
            }
        }
        self.stats_watchers.notice_change(cx);
    }

    fn entered(&mut self, id: JobId, state: State, cx: &mut Cx) {
        if state == State::Inactive
            && let Some(job) = self.active.remove(id)
        {
            self.finished.push(job.info(id));
        }
        self.recheck_waiters_of(id, cx);
    }
}
