// SPDX-License-Identifier: MPL-2.0
//! Requests that act on active jobs: exceptions, signals, urgency (RFC 30) and memos. A guest reaches only their own.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Event, Exception, Severity, State, StateSet, Urgency};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::broker::Signalled;
use ferroflux_wire::proto::exec;
use ferroflux_wire::proto::job_manager::{Kill, KillAll, Matched, Memo, OldUrgency, Raise, RaiseAll, SetUrgency};
use ferroflux_wire::{Cred, Empty, Error, Target};

use super::exec::Launch;
use super::{Cx, JobManager, Topics, job};

const SIGNALS: RangeInclusive<i32> = 1..=64;

pub(super) fn serve(topics: &mut Topics) {
    topics.cancellation(Access::Anyone, JobManager::raise_one);
    topics.cancellation(Access::Anyone, JobManager::raise_all);
    topics.defer(Access::Anyone, JobManager::kill_one);
    topics.query(Access::Anyone, JobManager::kill_all);
    topics.command(Access::Anyone, JobManager::set_urgency);
    topics.command(Access::Anyone, JobManager::memo);
    topics.0.event(|manager, Signalled { signum }, cx| {
        manager.signal_each(&manager.select(|job| job.launch == Launch::Open), signum, cx);
    });
}

impl JobManager {
    fn raise_one(&mut self, request: Raise, caller: &Caller<Raise>, cx: &mut Cx) -> Result<Empty, Error> {
        check_type(&request.exception.kind)?;
        self.active_job(request.id, caller.cred())?;
        self.check_recordable(request.exception.severity, 1)?;
        self.charge(&[request.id], caller, request.exception.is_fatal())?;
        self.raise(request.id, Exception { userid: Some(caller.cred().userid), ..request.exception }, cx);
        Ok(Empty)
    }

    fn raise_all(&mut self, request: RaiseAll, caller: &Caller<RaiseAll>, cx: &mut Cx) -> Result<Matched, Error> {
        let RaiseAll { dry_run, userid, states, kind, severity, note } = request;
        check_type(&kind)?;
        let ids = self.jobs_of(userid, states, caller.cred())?;
        if !dry_run {
            self.check_recordable(severity, ids.len())?;
            self.charge(&ids, caller, severity == Severity::FATAL)?;
            let userid = Some(caller.cred().userid);
            self.raise_on_each(
                &ids,
                Exception { severity, userid, ..Exception::fatal(kind, note.unwrap_or_default()) },
                cx,
            );
        }
        Ok(Matched { count: ids.len(), errors: 0 })
    }

    /// Fails unless an exception on `count` jobs can be recorded.
    fn check_recordable(&self, severity: Severity, count: usize) -> Result<(), Error> {
        if severity == Severity::FATAL { self.commits.check_cancelable(count) } else { self.commits.check_writable() }
    }

    /// Each job gets the exception before any of them ends, so that none is failed by its dependency on another.
    pub(super) fn raise_on_each(&mut self, ids: &[JobId], exception: Exception, cx: &mut Cx) {
        let exception = Arc::new(exception);
        ids.iter().for_each(|&id| self.post(id, Event::Exception(exception.clone()), cx));
        ids.iter().for_each(|&id| self.advance(id, cx));
    }

    fn kill_one(&mut self, Kill { id, signum }: Kill, caller: &Caller<Kill>, cx: &mut Cx) -> Result<(), Error> {
        check_signal(signum)?;
        let has_tasks = self.active_job(id, caller.cred())?.launch == Launch::Open;
        let service = self.executor.service().filter(|_| has_tasks);
        let service = service.ok_or_else(|| Error::invalid(format_args!("job {id} is not running")))?;
        let caller = caller.clone();
        cx.to(Target::Any)
            .service(service)
            .call(exec::Kill { id, signum }, move |_, done, cx| cx.respond(&caller, done));
        Ok(())
    }

    fn kill_all(&mut self, request: KillAll, caller: &Caller<KillAll>, cx: &mut Cx) -> Result<Matched, Error> {
        check_signal(request.signum)?;
        let mut ids = self.jobs_of(request.userid, StateSet::RUNNING, caller.cred())?;
        ids.retain(|id| self.jobs[id].launch == Launch::Open);
        if !request.dry_run {
            self.signal_each(&ids, request.signum, cx);
        }
        Ok(Matched { count: ids.len(), errors: 0 })
    }

    /// A job that has ended before the signal reaches it is no error.
    fn signal_each(&self, ids: &[JobId], signum: i32, cx: &mut Cx) {
        let Some(service) = self.executor.service() else { return };
        for &id in ids {
            cx.to(Target::Any).service(service).call(exec::Kill { id, signum }, |_, _, _| {});
        }
    }

    /// The active jobs of a user, or of all users, that are in one of `states`.
    fn jobs_of(&self, user: UserId, states: StateSet, cred: Cred) -> Result<Vec<JobId>, Error> {
        if !cred.acts_for(user) {
            return Err(Error::denied("only the instance owner may act on the jobs of other users"));
        }
        let states = StateSet(states.0 & StateSet::ACTIVE.0);
        Ok(self.select(|job| states.contains(job.fold.state) && [UserId::UNKNOWN, job.fold.userid].contains(&user)))
    }

    fn set_urgency(&mut self, set: SetUrgency, caller: &Caller<SetUrgency>, cx: &mut Cx) -> Result<OldUrgency, Error> {
        let (SetUrgency { id, urgency }, cred) = (set, caller.cred());
        let fold = &self.active_job(id, cred)?.fold;
        let (old_urgency, ceiling) = (fold.urgency, fold.urgency.max(Urgency::DEFAULT));
        if !cred.is_owner() && urgency > ceiling {
            return Err(Error::denied(format_args!("only the instance owner may raise an urgency above {ceiling}")));
        }
        if fold.state >= State::Run {
            return Err(Error::invalid(format_args!("job {id} is no longer pending, so its urgency has no effect")));
        }
        if urgency != old_urgency {
            self.charge(&[id], caller, false)?;
            self.post(id, Event::Urgency { urgency, userid: cred.userid }, cx);
            self.advance(id, cx);
        }
        Ok(OldUrgency { old_urgency })
    }

    fn memo(&mut self, Memo { id, volatile, memo }: Memo, caller: &Caller<Memo>, cx: &mut Cx) -> Result<Empty, Error> {
        self.active_job(id, caller.cred())?;
        self.charge(&[id], caller, false)?;
        let changed = self.active_job(id, caller.cred())?.annotate(&job::as_annotations(&memo));
        if !volatile {
            self.post(id, Event::Memo(Arc::new(memo)), cx);
        }
        if changed {
            self.announce_annotations(id);
        }
        Ok(Empty)
    }
}

fn check_type(kind: &str) -> Result<(), Error> {
    if kind.is_empty() || kind.contains(|c: char| c == '=' || c.is_whitespace() || c.is_control()) {
        return Err(Error::invalid(format_args!("invalid exception type {kind:?}: expected one word with no '='")));
    }
    Ok(())
}

pub(super) fn check_signal(signum: i32) -> Result<(), Error> {
    if SIGNALS.contains(&signum) { Ok(()) } else { Err(Error::invalid(format_args!("{signum} is not a signal"))) }
}
