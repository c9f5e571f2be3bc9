// SPDX-License-Identifier: MPL-2.0
//! The steps that an update, a grow and a shrink share. Each waits for other services, so a job has one at a time.

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_manager::Candidate;
use ferroflux_wire::{Errno, Error, Rpc};
use rustc_hash::FxHashSet;

use super::{Cx, JobManager, access, plugin, stored};

/// The jobs for which a change is under way.
#[derive(Default)]
pub(super) struct PendingChanges(FxHashSet<JobId>);

impl PendingChanges {
    pub fn end(&mut self, id: JobId) {
        self.0.remove(&id);
    }
}

/// Begins a change to an active job. [`PendingChanges::end`] must follow, unless this fails.
pub(super) fn begin<R: Rpc>(manager: &mut JobManager, id: JobId, caller: &Caller<R>) -> Result<(), Error> {
    manager.limits.charge(&[id], caller)?;
    if !manager.changes.0.insert(id) {
        return Err(Error::new(
            Errno::EBUSY,
            format_args!("another change to job {id} is under way"),
        ));
    }
    Ok(())
}

/// Looks up the user's account for the checks of a change, and gives `then` the job's present jobspec. `queue` is the one that the job
/// moves to, if it does.
pub(super) fn prepare(
    manager: &mut JobManager,
    id: JobId,
    queue: Option<&str>,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Result<Bytes, Error>, &mut Cx) + 'static,
) {
    let job = &manager.jobs[id];
    let request = (job.userid(), queue.or(job.queue()));
    let users = manager
        .accounts
        .uncached_users(&manager.settings.policies, [request], cx.now());
    access::look_up(manager, users, cx, move |_, cx| {
        stored::read_jobspecs(vec![id], cx, |manager, mut found, cx| {
            let jobspec = manager.plugins.check_ready().and(found.swap_remove(0).1);
            then(manager, jobspec, cx);
        });
    });
}

/// Asks the site's plug-ins to validate the changed job, and passes their answer to `then`.
pub(super) fn validate(
    manager: &mut JobManager,
    changed: Candidate,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Result<(), Error>, &mut Cx) + 'static,
) {
    let id = changed.id;
    plugin::validate(manager, vec![changed], cx, move |manager, mut refusals, cx| {
        then(manager, refusals.remove(&id).map_or(Ok(()), Err), cx);
    });
}
