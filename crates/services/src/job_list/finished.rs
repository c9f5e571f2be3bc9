// SPDX-License-Identifier: MPL-2.0
//! Runs work on the [`Archive`] on other threads, one piece at a time, so that the disk does not delay the broker.
//!
//! The archive moves to the thread with the work, and comes back with its result. Each piece of work sees every job
//! that had ended when it was queued.

use std::collections::VecDeque;
use std::mem;

use ferroflux_service::{Level, PhaseStatus};
use ferroflux_wire::proto::job_list::JobInfo;

use super::archive::{Archive, BATCH_JOBS};
use super::{Cx, JobList};

type ArchiveWork = Box<dyn FnOnce(Box<Archive>, &mut Cx)>;

pub struct FinishedJobs {
    /// Jobs that the archive has not been given yet.
    fresh: Vec<JobInfo>,
    /// `None` while another thread has it.
    archive: Option<Box<Archive>>,
    waiting: VecDeque<ArchiveWork>,
    /// How many jobs the archive had when it last came back.
    archived: u64,
    closed: bool,
}

impl FinishedJobs {
    pub fn new(archive: Archive) -> Self {
        let archive = Some(Box::new(archive));
        FinishedJobs {
            fresh: Vec::new(),
            archive,
            waiting: VecDeque::new(),
            archived: 0,
            closed: false,
        }
    }

    /// The number of inactive jobs, except those on their way to the archive.
    pub fn count(&self) -> u64 {
        self.archived + self.fresh.len() as u64
    }

    pub fn push(&mut self, job: JobInfo) {
        self.fresh.push(job);
    }

    pub fn store_full_batch(&mut self, cx: &mut Cx) {
        if self.fresh.len() >= BATCH_JOBS {
            self.with_archive(cx, |_| (), |_, (), _| ());
        }
    }

    /// Runs `work` after all earlier work, and `then` on its result. If the archive has broken, its rebuilding has begun
    /// by then, and [`JobList::when_ready`] waits for that.
    pub fn with_archive<T: Send + 'static>(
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
                    list.rebuild_index(cx);
                }
                list.finished.take_back(archive, cx);
                then(list, result, cx);
            });
        }));
        self.run_next(cx);
    }

    /// Closes the index's file, so that the next service can open it. If another thread has it, that must wait.
    pub fn close(&mut self) -> PhaseStatus {
        self.closed = true;
        if self.archive.take().is_some() {
            PhaseStatus::Done
        } else {
            PhaseStatus::Later
        }
    }

    fn take_back(&mut self, mut archive: Box<Archive>, cx: &mut Cx) {
        for warning in archive.warnings.drain(..) {
            cx.log(Level::Warning, warning);
        }
        self.archived = archive.counts().map_or(0, |counts| counts.all.job_states.inactive);
        self.archive = Some(archive);
        self.run_next(cx);
    }

    fn run_next(&mut self, cx: &mut Cx) {
        if let Some(archive) = self.archive.take() {
            match self.waiting.pop_front() {
                Some(work) => work(archive, cx),
                None => self.archive = Some(archive),
            }
        }
    }
}
