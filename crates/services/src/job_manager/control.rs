// SPDX-License-Identifier: MPL-2.0
//! Requests that act on active jobs: exceptions, signals, urgency (RFC 30) and memos. A guest may act only on their own
//! jobs.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Event, Exception, Object, RequeueCause, StateSet, Urgency};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::broker::Signalled;
use ferroflux_wire::proto::exec;
use ferroflux_wire::proto::job_manager::{
    JournalChange, Kill, KillAll, Matched, Memo, OldUrgency, Raise, RaiseAll, SetUrgency,
};
use ferroflux_wire::{Cred, Empty, Error, Rpc, Target};

use super::{Cx, JobManager, Topics, attempts};

const SIGNALS: RangeInclusive<i32> = 1..=64;

pub(super) fn methods(topics: &mut Topics) {
    topics.cancellation(Access::Anyone, raise_one);
    topics.cancellation(Access::Anyone, raise_all);
    topics.defer(Access::Anyone, kill_one);
    topics.query(Access::Anyone, kill_all);
    topics.command(Access::Anyone, set_urgency);
    topics.command(Access::Anyone, memo);
    topics.0.event(|manager, Signalled { signum }, cx| {
        manager.exec.signal(
            &manager.jobs.select(|job| manager.exec.is_attached(job.id())),
            signum,
            cx,
        );
    });
}

fn raise_one(manager: &mut JobManager, request: Raise, caller: &Caller<Raise>, cx: &mut Cx) -> Result<Empty, Error> {
    check_type(&request.exception.kind)?;
    manager.active_job(request.id, caller.cred())?;
    raise_for_caller(manager, &[request.id], request.exception, caller, cx)?;
    Ok(Empty)
}

fn raise_all(
    manager: &mut JobManager,
    request: RaiseAll,
    caller: &Caller<RaiseAll>,
    cx: &mut Cx,
) -> Result<Matched, Error> {
    let RaiseAll {
        dry_run,
        userid,
        states,
        kind,
        severity,
        note,
    } = request;
    check_type(&kind)?;
    let ids = jobs_of(manager, userid, states, caller.cred())?;
    if !dry_run {
        let exception = Exception {
            severity,
            ..Exception::fatal(kind, note.unwrap_or_default())
        };
        raise_for_caller(manager, &ids, exception, caller, cx)?;
    }
    Ok(Matched {
        count: ids.len(),
        errors: 0,
    })
}

fn raise_for_caller<R: Rpc>(
    manager: &mut JobManager,
    ids: &[JobId],
    exception: Exception,
    caller: &Caller<R>,
    cx: &mut Cx,
) -> Result<(), Error> {
    // Only the job manager decides that a job runs again, or that a node is at fault.
    let exception = Exception {
        userid: Some(caller.cred().userid),
        requeue: None,
        node_fault: None,
        ..exception
    };
    if exception.is_fatal() {
        manager.commits.check_cancelable(ids.len())?;
        manager.limits.charge_fatal(ids, caller, &manager.jobs)?;
    } else {
        manager.commits.check_writable()?;
        manager.limits.charge(ids, caller)?;
    }
    // A job that is already being stopped for a retry is ended by a second fatal exception. That bounds the number of
    // exceptions.
    let (retried, others): (Vec<JobId>, Vec<JobId>) = ids.iter().partition(|&&id| {
        let job = &manager.jobs[id];
        exception.is_fatal()
            && attempts::interruption(job).is_none()
            && attempts::runs_again_after(manager, job, &exception, RequeueCause::Failure)
    });
    for id in retried {
        attempts::interrupt(manager, id, exception.clone(), RequeueCause::Failure, cx);
    }
    raise_on_each(manager, &others, exception, cx);
    Ok(())
}

/// Raises an exception on several jobs. All get it before any is advanced, so that none fails for its dependency on
/// another.
pub(super) fn raise_on_each(manager: &mut JobManager, ids: &[JobId], exception: Exception, cx: &mut Cx) {
    let exception = Arc::new(exception);
    for &id in ids {
        manager.post(id, Event::Exception(exception.clone()), cx);
    }
    for &id in ids {
        manager.advance(id, cx);
    }
}

fn kill_one(manager: &mut JobManager, kill: Kill, caller: &Caller<Kill>, cx: &mut Cx) -> Result<(), Error> {
    let Kill { id, signum } = kill;
    check_signal(signum)?;
    manager.active_job(id, caller.cred())?;
    let service = manager
        .exec
        .service_of(id)
        .ok_or_else(|| Error::invalid(format_args!("job {id} is not running")))?;
    let caller = caller.clone();
    cx.to(Target::Any)
        .service(service)
        .call(exec::ExecKill { id, signum }, move |_, done, cx| {
            cx.respond(&caller, done)
        });
    Ok(())
}

fn kill_all(manager: &mut JobManager, kill: KillAll, caller: &Caller<KillAll>, cx: &mut Cx) -> Result<Matched, Error> {
    check_signal(kill.signum)?;
    let mut ids = jobs_of(manager, kill.userid, StateSet::RUNNING, caller.cred())?;
    ids.retain(|&id| manager.exec.is_attached(id));
    if !kill.dry_run {
        manager.exec.signal(&ids, kill.signum, cx);
    }
    Ok(Matched {
        count: ids.len(),
        errors: 0,
    })
}

/// The active jobs of a user, or of all users, that are in one of `states`.
fn jobs_of(manager: &JobManager, user: UserId, states: StateSet, cred: Cred) -> Result<Vec<JobId>, Error> {
    if !cred.acts_for(user) {
        return Err(Error::denied(
            "only the instance owner may act on the jobs of other users",
        ));
    }
    let states = StateSet(states.0 & StateSet::ACTIVE.0);
    Ok(manager
        .jobs
        .select(|job| states.contains(job.state()) && [UserId::UNKNOWN, job.userid()].contains(&user)))
}

fn set_urgency(
    manager: &mut JobManager,
    SetUrgency { id, urgency }: SetUrgency,
    caller: &Caller<SetUrgency>,
    cx: &mut Cx,
) -> Result<OldUrgency, Error> {
    let cred = caller.cred();
    let job = manager.active_job(id, cred)?;
    let old_urgency = job.urgency();
    let ceiling = old_urgency.max(Urgency::DEFAULT);
    if !cred.is_owner() && urgency > ceiling {
        return Err(Error::denied(format_args!(
            "only the instance owner may raise an urgency above {ceiling}"
        )));
    }
    let will_wait_again =
        job.will_run_again() || (attempts::interruption(job).is_some() && job.fatal_exception().is_none());
    if job.state().is_running() && !will_wait_again {
        return Err(Error::invalid(format_args!(
            "job {id} is no longer pending, so its urgency has no effect"
        )));
    }
    if urgency != old_urgency {
        manager.limits.charge(&[id], caller)?;
        let event = Event::Urgency {
            urgency,
            userid: cred.userid,
        };
        manager.post(id, event, cx);
        manager.advance(id, cx);
    }
    Ok(OldUrgency { old_urgency })
}

fn memo(manager: &mut JobManager, request: Memo, caller: &Caller<Memo>, cx: &mut Cx) -> Result<Empty, Error> {
    let Memo { id, volatile, memo } = request;
    manager.active_job(id, caller.cred())?;
    manager.limits.charge(&[id], caller)?;
    if volatile {
        manager.annotate(id, &as_annotations(memo));
    } else {
        post_memo(manager, id, memo, cx);
    }
    Ok(Empty)
}

pub(super) fn post_memo(manager: &mut JobManager, id: JobId, memo: Object, cx: &mut Cx) {
    // The event changes the annotations too, but followers of flux-core's journal expect to be sent them.
    let announced = manager.jobs.annotate(id, &as_annotations(memo.clone()));
    manager.post(id, Event::Memo(Arc::new(memo)), cx);
    if let Some(annotations) = announced {
        manager.commits.add(JournalChange::Annotations { id, annotations });
    }
}

/// The change to a job's annotations that a memo makes.
fn as_annotations(memo: Object) -> Object {
    Object::from_iter([("user".to_owned(), memo.into())])
}

fn check_type(kind: &str) -> Result<(), Error> {
    if kind.is_empty() || kind.contains(|c: char| c == '=' || c.is_whitespace() || c.is_control()) {
        return Err(Error::invalid(format_args!(
            "invalid exception type {kind:?}: expected one word with no '='"
        )));
    }
    Ok(())
}

pub(super) fn check_signal(signum: i32) -> Result<(), Error> {
    if SIGNALS.contains(&signum) {
        Ok(())
    } else {
        Err(Error::invalid(format_args!("{signum} is not a signal")))
    }
}
