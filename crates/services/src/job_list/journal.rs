// SPDX-License-Identifier: MPL-2.0
//! Following the job manager's journal, and holding requests until the jobs of its backlog are loaded.

use std::mem;

use ferroflux_format::JobId;
use ferroflux_job::{Event, State};
use ferroflux_service::{Gate, Level};
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::{CancelJournal, Follow, Journal, JournalChange};
use ferroflux_wire::{Error, Matchtag};

use super::{Cx, JobList, load};

#[derive(Default)]
enum JournalPhase {
    /// The jobs are not known.
    #[default]
    Lost,
    /// The backlog has been asked for.
    Opening,
    /// The backlog's jobs are being read, and these changes have come meanwhile.
    Loading(Vec<JournalChange>),
    /// The jobs are known. That stays so while the job manager is away, since nothing happens to them without it.
    Current,
}

/// Counts the times that the journal was opened. Loading that began for an earlier generation is dropped.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Generation(u64);

#[derive(Default)]
pub struct JournalLink {
    phase: JournalPhase,
    stream: Option<Matchtag>,
    generation: Generation,
    gate: Gate<JobList>,
}

impl JournalLink {
    pub fn is_following(&self) -> bool {
        self.stream.is_some()
    }

    pub fn is_latest(&self, generation: Generation) -> bool {
        generation == self.generation
    }

    /// Gives up the stream, and the loading that it began.
    pub fn close(&mut self, cx: &mut Cx) {
        self.generation.0 += 1;
        if let Some(tag) = self.stream.take() {
            cx.forget(tag);
            cx.send(CancelJournal { matchtag: tag.0 });
        }
    }
}

impl JobList {
    /// Opens the journal anew.
    pub fn follow(&mut self, cx: &mut Cx) {
        self.journal.close(cx);
        self.journal.phase = JournalPhase::Opening;
        self.journal.stream = Some(cx.stream(Follow, Self::read_journal));
    }

    /// Fills a broken archive again, by loading the backlog anew.
    pub fn rebuild_index(&mut self, cx: &mut Cx) {
        if matches!(self.journal.phase, JournalPhase::Current) {
            self.follow(cx);
        }
    }

    /// Runs `then` once every job is known, or with the reason why they can't be.
    pub fn when_ready(&mut self, cx: &mut Cx, then: impl FnOnce(&mut Self, Result<(), Error>, &mut Cx) + 'static) {
        match self.journal.phase {
            JournalPhase::Current => return then(self, Ok(()), cx),
            JournalPhase::Lost => self.follow(cx),
            JournalPhase::Opening | JournalPhase::Loading(_) => {}
        }
        self.journal.gate.wait(then);
    }

    /// Ends the loading of the backlog.
    pub fn loaded(&mut self, result: Result<(), Error>, cx: &mut Cx) {
        let result = result.map_err(|error| error.context("cannot learn of the jobs"));
        let next = if result.is_ok() {
            JournalPhase::Current
        } else {
            JournalPhase::Lost
        };
        match (mem::replace(&mut self.journal.phase, next), &result) {
            (JournalPhase::Loading(changes), Ok(())) => {
                self.apply(changes, cx);
                self.recheck_waiters(cx);
            }
            (_, Ok(())) => {}
            (_, Err(error)) => {
                cx.log(Level::Warning, error);
                self.journal.close(cx);
            }
        }
        let gate = mem::take(&mut self.journal.gate);
        match result {
            Ok(()) => gate.release(self, cx),
            Err(error) => gate.fail(&error, self, cx),
        }
    }

    fn read_journal(&mut self, response: Result<Journal, Error>, cx: &mut Cx) {
        match (response, &mut self.journal.phase) {
            (Ok(Journal::Backlog(backlog)), phase) => {
                *phase = JournalPhase::Loading(Vec::new());
                load::begin(self, self.journal.generation, backlog, cx);
            }
            (Ok(Journal::Changes(changes)), JournalPhase::Loading(held)) => held.extend(changes),
            (Ok(Journal::Changes(changes)), _) => self.apply(changes, cx),
            (Err(error), phase) => {
                self.journal.stream = None;
                if matches!(phase, JournalPhase::Opening) {
                    self.loaded(Err(error), cx);
                }
            }
        }
    }

    fn apply(&mut self, changes: Vec<JournalChange>, cx: &mut Cx) {
        for change in changes {
            match change {
                JournalChange::Event { id, event, .. } if matches!(event.event, Event::Invalidate) => {
                    self.active.remove(id);
                    self.recheck_waiters_of(id, cx);
                }
                JournalChange::Event {
                    id,
                    index,
                    event,
                    detail,
                } => {
                    if let Some(state) = self.active.apply(id, index, &event, detail) {
                        self.entered(id, state, cx);
                    }
                }
                JournalChange::Annotations { id, annotations } => self.active.annotate(id, annotations),
                JournalChange::Purged(ids) => {
                    self.finished
                        .with_archive(cx, move |archive| archive.purge(&ids), |_, (), _| ())
                }
            }
        }
        self.stats_watchers.notice_change(cx);
    }

    fn entered(&mut self, id: JobId, state: State, cx: &mut Cx) {
        if state == State::Inactive
            && let Some(job) = self.active.remove(id)
        {
            self.finished.push(JobInfo::of(id, &job));
        }
        self.recheck_waiters_of(id, cx);
    }
}
