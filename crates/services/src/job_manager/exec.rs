// SPDX-License-Identifier: MPL-2.0
//! The job manager's side of the execution protocol (RFC 32).
//!
//! A job is started only once its `alloc` event is committed. If the execution service or the job manager is replaced
//! while a job may be running, the start is sent again with `reattach`, and events that the job has had are not
//! posted twice.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{Event, Exception, Released, State};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::exec::{Finished, Progress, Raised, Start, StartResponse};
use ferroflux_wire::proto::job_manager::{ExecHello, JobException};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Empty, Error, Sender, Target};
use serde_json::value::RawValue;

use super::{Cx, JobManager, Topics, record};

/// What the execution service knows of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launch {
    NotStarted,
    /// The present service has its start request.
    Open,
    /// An earlier service may have started it.
    Detached,
    /// It has been released.
    Over,
}

impl Launch {
    pub fn may_be_running(self) -> bool {
        matches!(self, Launch::Open | Launch::Detached)
    }
}

#[derive(Default)]
pub(super) struct Executor {
    /// Who said hello, and the name of its service.
    link: Option<(Sender, String)>,
    /// Jobs to start or to reattach.
    due: VecDeque<JobId>,
    /// The jobspec that was sent last. A sweep of jobs shares it.
    last_jobspec: Option<Arc<RawValue>>,
}

impl Executor {
    pub fn is(&self, sender: &Sender) -> bool {
        self.link.as_ref().is_some_and(|(ours, _)| ours == sender)
    }

    pub fn service(&self) -> Option<&str> {
        self.link.as_ref().map(|(_, service)| service.as_str())
    }

    pub fn start_soon(&mut self, id: JobId) {
        self.due.push_back(id);
    }

    fn share(&mut self, jobspec: &[u8]) -> Result<Arc<RawValue>, Error> {
        match &self.last_jobspec {
            Some(last) if last.get().as_bytes() == jobspec => Ok(last.clone()),
            _ => Ok(self.last_jobspec.insert(record::from_json::<Box<RawValue>>(jobspec)?.into()).clone()),
        }
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Owner, JobManager::exec_hello);
    topics.0.keyed::<Start>(|manager, response, cx| match response {
        Ok(response) => manager.take_progress(response, cx),
        Err(error) if manager.executor.link.is_some() => {
            cx.log(Level::Warning, format_args!("no job starts until an execution service says hello: {error}"));
            manager.forget_executor();
        }
        Err(_) => {}
    });
}

impl JobManager {
    fn exec_hello(&mut self, hello: ExecHello, caller: &Caller<ExecHello>, _: &mut Cx) -> Result<Empty, Error> {
        if !self.executor.is(caller.sender()) && self.jobs.values().any(|job| job.launch == Launch::Open) {
            return Err(Error::invalid("another execution service has jobs that it has not released"));
        }
        self.forget_executor();
        self.executor.link = Some((caller.sender().clone(), hello.service));
        Ok(Empty)
    }

    pub(super) fn forget_executor(&mut self) {
        self.executor.link = None;
        for (id, job) in self.jobs.iter_mut().filter(|(_, job)| job.launch == Launch::Open) {
            job.launch = Launch::Detached;
            self.executor.due.push_back(*id);
        }
    }

    /// Reads the jobspecs of the jobs that are due, and then starts them.
    pub(super) fn flush_executor(&mut self, cx: &mut Cx) {
        while self.executor.link.is_some() && !self.executor.due.is_empty() {
            let count = self.executor.due.len().min(record::READ_SLICE);
            record::read_jobspecs(self.executor.due.drain(..count).collect(), cx, |manager, jobspecs, cx| {
                jobspecs.into_iter().for_each(|(id, jobspec)| manager.start_job(id, jobspec, cx));
            });
        }
    }

    fn start_job(&mut self, id: JobId, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let reattach = job.launch == Launch::Detached;
        let ready = job.launch == Launch::NotStarted && job.fold.state == State::Run && job.fold.prologs == 0;
        let Some(resources) = job.resources.clone().filter(|_| ready || reattach) else { return };
        let jobspec = jobspec.and_then(|jobspec| self.executor.share(&jobspec));
        match (self.executor.service(), jobspec) {
            (None, _) => self.executor.start_soon(id),
            (Some(service), Ok(jobspec)) => {
                job.launch = Launch::Open;
                let start = Start {
                    id,
                    userid: job.fold.userid,
                    jobspec,
                    resources,
                    reattach,
                    attempt: Default::default(),
                    may_rerun: false,
                };
                cx.to(Target::Any).service(service).send(start);
                if let Some(exception) = job.fold.outcome.exception.clone() {
                    self.pass_on_exception(id, &exception, cx);
                }
                self.post_debug(id, "start-request", cx);
            }
            (Some(_), Err(error)) => {
                job.launch = Launch::Over;
                self.raise(id, Exception::fatal("exec", error.to_string()), cx);
            }
        }
    }

    /// Tells the execution service of an exception on one of its jobs. It ends the job if that is fatal.
    pub(super) fn pass_on_exception(&self, id: JobId, exception: &Exception, cx: &mut Cx) {
        if let Some(job) = self.jobs.get(&id).filter(|job| job.launch == Launch::Open) {
            cx.publish_to(
                job.fold.userid,
                JobException {
                    id,
                    attempt: Default::default(),
                    kind: exception.kind.clone(),
                    severity: exception.severity,
                },
            );
        }
    }

    fn take_progress(&mut self, StartResponse { id, progress, .. }: StartResponse, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.launch == Launch::Open) else { return };
        let finished = job.fold.outcome.status.is_some();
        let cause = job.fold.outcome.exception.as_ref();
        match progress {
            // The service repeats why it ended a job, in case that was never recorded.
            Progress::Exception(Raised { exception: again, .. })
                if again.is_fatal() && cause.is_some_and(|cause| cause.kind == again.kind) => {}
            Progress::Start {} | Progress::Reattached {} if job.fold.has_started() => {}
            Progress::Start {} | Progress::Reattached {} => {
                self.post(id, Event::Start, cx);
                self.review_dependents(id, cx);
            }
            Progress::Exception(Raised { exception, .. }) => self.raise(id, exception, cx),
            Progress::Finish { .. } if finished => {}
            Progress::Finish(Finished { status, .. }) => {
                let chosen = job.fold.outcome.exception.as_ref().and_then(|exception| exception.wait_status);
                self.post(id, Event::Finish(chosen.unwrap_or(status)), cx);
                self.advance(id, cx);
            }
            Progress::Release { ranks, last } => self.take_release(id, &ranks, last, cx),
        }
    }

    fn take_release(&mut self, id: JobId, ranks: &str, is_final: bool, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let ranks = match ranks.parse() {
            Ok(ranks) => Released::Ranks(Arc::new(ranks)),
            Err(_) if ranks == "all" || is_final => Released::All,
            Err(error) => return cx.log(Level::Error, format_args!("release of job {id}: {error}")),
        };
        if is_final {
            job.launch = Launch::Over;
            if job.fold.state == State::Run {
                let note = "the execution service released the job without finishing it";
                self.post(id, Event::Exception(Arc::new(Exception::fatal("exec", note))), cx);
            }
        } else if let (Released::Ranks(ranks), None) = (&ranks, &self.settings.epilog) {
            // An epilog needs all of the job's nodes, so with one they go back together.
            self.give_back(id, ranks, cx);
        }
        self.post(id, Event::Release { ranks, is_final }, cx);
        self.advance(id, cx);
    }
}
