// SPDX-License-Identifier: MPL-2.0
//! The first start after a restore, when the records may be older than what has happened on the nodes.
//!
//! A job that was running at the dump may have ended since, so it is reported as lost and is never started again. A job
//! that was waiting may have run since, if the instance went on after the dump. Only its administrator can tell, so the
//! queues are stopped. All of this is one transaction with the removal of the key that tells of the restore.

use ferroflux_format::{Hostlist, Idset, JobId};
use ferroflux_job::{Event, Exception, State};
use ferroflux_store::archive::{RESTORED_KEY, Source};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::proto::log::Level;

use super::{Cx, JobManager, record};
use crate::exec::saved;

const LOST: &str = "the job was lost: it was running when the dump was taken that this instance was restored from";
const STOP_REASON: &str = "restored from a dump of a running instance, so the waiting jobs may have run since";

impl JobManager {
    /// Deals with the jobs of a dump, once they are read and before any is advanced. `hosts` has each broker's host.
    pub(super) fn finish_restore(&mut self, source: Source, hosts: &Hostlist, cx: &mut Cx) {
        let running = self.select(|job| job.fold.state == State::Run);
        let exception = Exception { userid: Some(self.owner), ..Exception::fatal("exec", LOST) };
        for &id in &running {
            // The execution service reads the cause before it would launch or resume the job.
            self.commits.next.ops.push(Op::put(saved::cause_key(id), record::to_json(&exception)));
            self.post(id, Event::Exception(exception.clone().into()), cx);
        }
        for id in self.leases.0.keys().copied().collect::<Vec<_>>() {
            self.release_moved_ranks(id, hosts);
        }
        if !running.is_empty() {
            let count = running.len();
            cx.log(Level::Error, format_args!("jobs that were running at the dump are reported as lost: {count}"));
        }
        if source == Source::Running || (source == Source::Unknown && !running.is_empty()) {
            self.stop_all_queues(STOP_REASON);
            let advice = "Cancel those that have, and then run `flux queue start --all`";
            cx.log(Level::Error, format_args!("the queues are stopped: {STOP_REASON}. {advice}"));
        }
        self.commits.next.ops.push(Op::unlink(RESTORED_KEY));
    }

    /// Takes from a lease the ranks that now belong to other hosts, or to none, so that no epilog or housekeeping runs
    /// on a node that the job never had.
    fn release_moved_ranks(&mut self, id: JobId, hosts: &Hostlist) {
        let Some(lease) = self.leases.0.get(&id) else { return };
        let moved = lease.held.targets().filter(|target| target.host != hosts.get(target.rank.index()));
        let moved: Idset = moved.map(|target| target.rank).collect();
        if moved.is_empty() {
            return;
        }
        self.free(id, &moved);
        if let Some(chore) = self.hooks.chores.get_mut(&id) {
            chore.ranks.remove_all(&moved);
            if chore.ranks.is_empty() {
                self.hooks.chores.remove(&id);
            }
            self.commits.next.chores.insert(id);
        }
        // Without this key the execution service does not wait for the job's nodes to report.
        self.commits.next.ops.push(Op::unlink(saved::key(id)));
    }
}
