// SPDX-License-Identifier: MPL-2.0
//! The prolog and the epilog, which hold up a job's start and the return of its resources (RFC 21).
//!
//! Each is run once its start event is committed, and again if the job manager restarts before its finish event is.

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{Event, Exception, Severity, State, WaitStatus};

use super::{Hook, Kind, Place, Run, Stop};
use crate::job_manager::{Cx, JobManager};

impl Kind {
    /// The description in its events.
    pub fn description(self) -> Arc<str> {
        format!("job-manager.{self}").into()
    }
}

impl JobManager {
    fn perilog(&self, kind: Kind) -> Option<&Hook> {
        if kind == Kind::Prolog { self.settings.prolog.as_ref() } else { self.settings.epilog.as_ref() }
    }

    /// Whether a node must pass through a prolog or an epilog of its own.
    pub(in crate::job_manager) fn has_perilog_per_rank(&self) -> bool {
        [Kind::Prolog, Kind::Epilog].into_iter().any(|kind| self.perilog(kind).is_some_and(|hook| hook.per_rank))
    }

    /// Runs the prolog or the epilog whose start event is in a job's eventlog.
    pub(in crate::job_manager) fn run_perilog(&mut self, id: JobId, kind: Kind, cx: &mut Cx) {
        let Some(job) = self.jobs.get(&id).filter(|_| !self.hooks.is_in_recovery) else { return };
        let wanted = kind == Kind::Epilog || job.fold.state == State::Run;
        let (Some(hook), Some(resources)) = (self.perilog(kind).filter(|_| wanted).cloned(), &job.resources) else {
            return self.post_finish(id, kind, WaitStatus::SUCCESS, cx);
        };
        let mut ranks = resources.ranks().clone();
        if hook.per_rank {
            // After a restore, the job no longer holds the ranks that have gone to other hosts.
            ranks = self.leases.0.get(&id).map(|lease| lease.in_use().intersection(&ranks)).unwrap_or_default();
        }
        if ranks.is_empty() {
            self.post_finish(id, kind, WaitStatus::SUCCESS, cx);
        } else {
            self.run_hook((id, kind), hook, job.fold.userid, &ranks, cx);
        }
    }

    /// Tells the hooks of a job that has had a fatal exception to end, if they are configured to.
    pub(in crate::job_manager) fn cancel_perilog(&mut self, id: JobId, cx: &mut Cx) {
        for kind in [Kind::Prolog, Kind::Epilog] {
            let run = self.hooks.runs.get(&(id, kind)).filter(|run| run.hook.cancel_on_exception);
            let ranks = run.map(|run| run.pending.clone()).unwrap_or_default();
            ranks.ranks().for_each(|rank| self.stop_attempt(Place(id, kind, rank), Stop::Canceled, cx));
        }
    }

    /// A prolog that failed ends its job. An epilog that failed leaves the job's result as it is.
    pub(super) fn end_perilog(&mut self, id: JobId, kind: Kind, run: Run, cx: &mut Cx) {
        if let Some((failure, ranks)) = run.failure {
            let resources = self.jobs.get(&id).and_then(|job| job.resources.as_ref()).filter(|_| run.hook.per_rank);
            let hosts = resources.map(|resources| format!(" on {}", resources.hosts_of(&ranks))).unwrap_or_default();
            let severity = if kind == Kind::Prolog { Severity::FATAL } else { Severity::CRITICAL };
            let note = format!("{kind}{hosts} {failure}");
            self.raise(id, Exception { severity, ..Exception::fatal(kind.to_string(), note) }, cx);
        }
        self.post_finish(id, kind, run.status, cx);
    }

    fn post_finish(&mut self, id: JobId, kind: Kind, status: WaitStatus, cx: &mut Cx) {
        let event = if kind == Kind::Prolog { Event::PrologFinish } else { Event::EpilogFinish };
        self.post(id, event(kind.description(), status), cx);
        self.advance(id, cx);
    }
}
