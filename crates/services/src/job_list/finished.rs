// SPDX-License-Identifier: MPL-2.0
//! Lends the [`Archive`] to one piece of work after another, each on another thread, so that the disk delays nobody
//! in the broker's loop.
//!
//! A piece of work sees every job that had ended when it was asked for.

use std::collections::VecDeque;
use std::mem;

use ferroflux_service::{Level, Step};
use ferroflux_wire::proto::job_list::JobInfo;

use super::archive::{Archive, BATCH_JOBS};
use super::{Cx, JobList};

type Loan = Box<dyn FnOnce(Box<Archive>, &mut Cx)>;

pub struct FinishedJobs {
    /// Jobs that the archive has not been given yet.
    fresh: Vec<JobInfo>,
    /// `None` while it is lent.
    archive: Option<Box<Archive>>,
    waiting: VecDeque<Loan>,
    /// How many jobs the archive had when it last came back.
    archived: u64,
    closed: bool,
}

impl FinishedJobs {
    pub fn new(archive: Archive) -> Self {
        let archive = Some(Box::new(archive));
        FinishedJobs { fresh: Vec::new(), archive, waiting: VecDeque::new(), archived: 0, closed: false }
    }

    /// About how many there are: it leaves out those on their way to the archive.
    pub fn count(&self) -> u64 {
        self.archived + self.fresh.len() as u64
    }

    pub fn push(&mut self, job: JobInfo) {
        self.fresh.push(job);
    }

    pub fn store_full_batch(&mut self, cx: &mut Cx) {
        if self.fresh.len() >= BATCH_JOBS {
            self.lend(cx, |_| (), |_, (), _| ());
        }
    }

    /// Runs `work` after all that was asked for earlier, and `then` on its result. If the archive has broken, it is
    /// being mended by then, and [`JobList::when_ready`] waits for that.
    pub fn lend<T: Send + 'static>(
        &mut self,
        cx: &mut Cx,
        work: impl FnOnce(&mut Archive) -> T + Send + 'static,
        then: impl FnOnce(&mut JobList, T, &mut Cx) + 'static,
    ) {
        let fresh = mem::take(&mut self.fresh);
        self.waiting.push_back(Box::new(move |mut archive, cx| {
            let work = move || {
                archive.add(fresh);
                (work(&mut archive), archive)
            };
            cx.offload(work, |list, (result, archive), cx| {
                if list.finished.closed {
                    drop(archive);
                    return cx.done();
                }
                if archive.is_broken() {
                    list.mend(cx);
                }
                list.finished.take_back(archive, cx);
                then(list, result, cx);
            });
        }));
        self.lend_next(cx);
    }

    /// Closes the index's file, so that the next service can open it. If it is lent, that must wait.
    pub fn close(&mut self) -> Step {
        self.closed = true;
        if self.archive.take().is_some() { Step::Done } else { Step::Later }
    }

    fn take_back(&mut self, mut archive: Box<Archive>, cx: &mut Cx) {
        for complaint in archive.complaints.drain(..) {
            cx.log(Level::Warning, complaint);
        }
        self.archived = archive.tally().map_or(0, |tally| tally.all.job_states.inactive);
        self.archive = Some(archive);
        self.lend_next(cx);
    }

    fn lend_next(&mut self, cx: &mut Cx) {
        if let Some(archive) = self.archive.take() {
            match self.waiting.pop_front() {
                Some(loan) => loan(archive, cx),
                None => self.archive = Some(archive),
            }
        }
    }
}
