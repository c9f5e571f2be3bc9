// SPDX-License-Identifier: MPL-2.0
//! The first start after a dump is restored, when the records may be out of date.
//!
//! A job that was running at the dump may have ended since, so it is reported as lost and is never started again. A job
//! that was waiting may have run since, if the instance went on after the dump. Only its administrator can tell, so the
//! queues are stopped. All of this is one transaction with the removal of the key that marks the restore.

use ferroflux_format::{Hostlist, Idset};
use ferroflux_job::{AttemptId, Event, Exception, State};
use ferroflux_store::archive::{DumpSource, RESTORED_KEY};
use ferroflux_wire::proto::exec::{CAUSE_KEY, SAVED_KEY};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::proto::log::Level;

use super::{Cx, JobManager, allocation, queue, stored};

const LOST: &str = "the job was lost: it was running when the dump was taken that this instance was restored from";
const STOP_REASON: &str = "restored from a dump of a running instance, so the waiting jobs may have run since";

/// Deals with the jobs of a dump, once they are read and before any is advanced. `hosts` has each broker's host.
pub(super) fn finish_restore(manager: &mut JobManager, source: DumpSource, hosts: &Hostlist, cx: &mut Cx) {
    let running = manager.jobs.select(|job| job.state() == State::Run);
    let exception = Exception {
        userid: Some(manager.owner),
        ..Exception::fatal("exec", LOST)
    };
    for &id in &running {
        // The execution service reads the cause before it would launch or resume the job.
        manager
            .commits
            .add_op(Op::put(id.kvs_key(CAUSE_KEY), stored::to_json(&exception)));
        manager.post(id, Event::Exception(exception.clone().into()), cx);
    }
    // The execution service must not get the jobs before those causes are committed.
    manager.exec.set_paused(true);
    manager
        .commits
        .after_commit(|manager, _| manager.exec.set_paused(false));
    for attempt in manager.allocations.attempts() {
        release_moved_ranks(manager, attempt, hosts);
    }
    if !running.is_empty() {
        let count = running.len();
        cx.log(
            Level::Error,
            format_args!("jobs that were running at the dump are reported as lost: {count}"),
        );
    }
    if source == DumpSource::Running || (source == DumpSource::Unknown && !running.is_empty()) {
        manager.queues.stop_all(STOP_REASON);
        queue::save_checkpoint(manager);
        let advice = "Cancel those that have, and then run `flux queue start --all`";
        cx.log(
            Level::Error,
            format_args!("the queues are stopped: {STOP_REASON}. {advice}"),
        );
    }
    manager.commits.add_op(Op::unlink(RESTORED_KEY));
}

/// Takes from an allocation the ranks that now belong to other hosts, or to none, so that no epilog or housekeeping
/// runs on a node that the job never had.
fn release_moved_ranks(manager: &mut JobManager, attempt: AttemptId, hosts: &Hostlist) {
    let Some(allocation) = manager.allocations.get(attempt) else {
        return;
    };
    let moved = allocation
        .held()
        .targets()
        .filter(|target| target.host != hosts.get(target.rank.index()));
    let moved: Idset = moved.map(|target| target.rank).collect();
    if moved.is_empty() {
        return;
    }
    allocation::free(manager, attempt, &moved);
    manager.hooks.drop_housekeeping(attempt, &moved);
    manager.commits.note_housekeeping(attempt);
    if manager.jobs.with_attempt(attempt).is_some() {
        // Without this key the execution service does not wait for the job's nodes to report.
        manager.commits.add_op(Op::unlink(attempt.job.kvs_key(SAVED_KEY)));
    }
}
