// SPDX-License-Identifier: MPL-2.0
//! Stores the records of jobs. A host may send more output, and a job may be launched or released, only once the write
//! has succeeded.

use std::time::Duration;

use ferroflux_format::{Idset, JobId};
use ferroflux_job::Exception;
use ferroflux_service::Context;
use ferroflux_wire::proto::kvs::{Apply, ApplyFromReserve, Op};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Action, Order};
use ferroflux_wire::{Errno, Error};

use super::Exec;
use super::job::EXEC;
use super::record::{CreditRequest, Milestone, RecordTransaction};

/// The errors of a disk after which a write is tried again.
const TRANSIENT_ERRORS: [Errno; 2] = [Errno::ENOSPC, Errno::EIO];
const RETRY_DELAY: Duration = Duration::from_secs(1);

type Writes = Vec<(JobId, RecordTransaction)>;

impl Exec {
    /// Writes what the jobs have recorded since the last time.
    pub(super) fn write_records(&mut self, cx: &mut Context<Self>) {
        let mut batch = Writes::new();
        for id in self.dirty.drain(..) {
            let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.record.is_writing) else {
                continue;
            };
            if let Some(op) = job.durable.take_changes(id) {
                job.record.add(op);
            }
            batch.extend(job.record.take(id).map(|transaction| (id, transaction)));
        }
        if !batch.is_empty() {
            self.write(batch, cx);
        }
    }

    fn write(&mut self, batch: Writes, cx: &mut Context<Self>) {
        let ops: Vec<Op> = batch
            .iter()
            .flat_map(|(_, transaction)| &transaction.ops)
            .cloned()
            .collect();
        if ops.is_empty() {
            cx.soon(|exec, cx| exec.written(batch, cx));
            return;
        }
        cx.call(Apply { ops }, move |exec, result, cx| match result {
            Ok(_) => exec.written(batch, cx),
            Err(error) if error.errno == Errno::ENOSPC => exec.on_disk_full(batch, &error, cx),
            Err(error) => exec.failed(batch, &error, cx),
        });
    }

    /// Lets the canceled jobs of a batch end although the disk is full. One of them may have filled it, and can be
    /// purged only after its end. The other jobs wait for room.
    fn on_disk_full(&mut self, batch: Writes, error: &Error, cx: &mut Context<Self>) {
        let was_alone = batch.len() == 1;
        let mut waiting = Writes::new();
        for (id, mut transaction) in batch {
            match self.jobs.get_mut(&id).filter(|job| job.record.is_canceled) {
                None => waiting.push((id, transaction)),
                // Its own output may still fit.
                Some(_) if !was_alone => self.write(vec![(id, transaction)], cx),
                Some(job) => {
                    job.record.truncate_logs(
                        id,
                        &mut transaction,
                        "the job was canceled while the instance's disk was full",
                    );
                    self.write_from_reserve(id, transaction, cx);
                }
            }
        }
        if !waiting.is_empty() {
            self.failed(waiting, error, cx);
        }
    }

    /// Fails a job whose output exceeds its user's quota, as a write to a file would fail. Its events are still stored.
    fn reached_quota(&mut self, id: JobId, mut transaction: RecordTransaction, error: &Error, cx: &mut Context<Self>) {
        const WHY: &str = "the user's quota of stored output is used up";
        if transaction.has_output() {
            let note = format!("{error}: send large output to a file, with --output");
            self.with_job(id, cx, |job, ctx| {
                job.record.truncate_logs(id, &mut transaction, WHY);
                job.raise(Exception::fatal(EXEC, note), ctx);
            });
        } else if transaction.milestone == Some(Milestone::Opened) {
            // The copy of the inherited input does not fit. The tasks still get it, but this attempt is the last.
            self.with_job(id, cx, |job, _| job.record.truncate_logs(id, &mut transaction, WHY));
        }
        self.write_from_reserve(id, transaction, cx);
    }

    fn write_from_reserve(&mut self, id: JobId, transaction: RecordTransaction, cx: &mut Context<Self>) {
        let request = ApplyFromReserve(Apply {
            ops: transaction.ops.clone(),
        });
        let batch = vec![(id, transaction)];
        cx.call(request, move |exec, result, cx| match result {
            Ok(_) => exec.written(batch, cx),
            Err(error) => exec.failed(batch, &error, cx),
        });
    }

    fn failed(&mut self, batch: Writes, error: &Error, cx: &mut Context<Self>) {
        let is_transient = TRANSIENT_ERRORS.contains(&error.errno);
        // Keep trying, unless the instance is ending its jobs. Jobs that outlive it lose nothing, since their hosts
        // keep the output that is not stored.
        if is_transient && (self.nodes.ending_since.is_none() || self.nodes.keeps_jobs) {
            cx.after(RETRY_DELAY, |exec, cx| exec.write(batch, cx));
            return;
        }
        match <[_; 1]>::try_from(batch) {
            // The instance is ending. The write joins the job's next one, so that the job can end and its output has no
            // gap.
            Ok([(id, transaction)]) if is_transient && transaction.milestone.is_none() => {
                cx.after(RETRY_DELAY, move |exec, cx| {
                    exec.with_job(id, cx, |job, _| job.record.put_back(transaction));
                });
            }
            Ok([(id, transaction)]) if error.errno == Errno::EDQUOT => self.reached_quota(id, transaction, error, cx),
            Ok([(id, transaction)]) => self.refused(id, transaction, error, cx),
            // Each job's write is tried alone, so that one job's error fails no other.
            Err(batch) => {
                for alone in batch {
                    self.write(vec![alone], cx);
                }
            }
        }
    }

    /// Fails a job whose record can't be written, as when its tasks have put something else under its keys.
    fn refused(&mut self, id: JobId, mut transaction: RecordTransaction, error: &Error, cx: &mut Context<Self>) {
        let note = format!("can't write the job's record: {error}");
        cx.log(Level::Warning, format_args!("job {id}: {note}"));
        self.with_job(id, cx, |job, ctx| {
            job.record.has_dropped_writes = true;
            job.raise(Exception::fatal(EXEC, note), ctx);
        });
        // Try again with only the operations that close the namespace and remove keys, so that those don't outlive the
        // job. If it was just those that failed, give up.
        let count = transaction.ops.len();
        transaction
            .ops
            .retain(|op| matches!(op, Op::Freeze(..) | Op::Unlink(_)));
        if transaction.ops.len() == count {
            transaction.ops.clear();
        }
        self.write(vec![(id, transaction)], cx);
    }

    fn written(&mut self, batch: Writes, cx: &mut Context<Self>) {
        for (
            id,
            RecordTransaction {
                ops,
                credit_requests,
                milestone,
            },
        ) in batch
        {
            // Hosts may forget the attempt only when its key `exec` is gone. Until then a restart would resume it, and a
            // host that did not know it would launch it again.
            let is_key_gone = milestone == Some(Milestone::Closed) && ops.iter().any(|op| matches!(op, Op::Unlink(_)));
            if let Some(job) = self
                .jobs
                .get(&id)
                .filter(|job| is_key_gone && !job.tasks.ranks.is_empty())
            {
                let (step, ranks) = (job.step(), job.tasks.ranks.intersection(self.nodes.present()));
                self.deferred_orders.push(Order {
                    step,
                    ranks,
                    query: None,
                    action: Action::Forget,
                });
            }
            self.with_job(id, cx, |job, ctx| {
                job.record.is_writing = false;
                for CreditRequest { rank, heard } in credit_requests {
                    if heard > 0 {
                        ctx.outbox
                            .send(job.step(), Idset::single(rank.0), Action::Stored(heard));
                    }
                    ctx.outbox.send(job.step(), Idset::single(rank.0), Action::Credit);
                }
                match milestone {
                    Some(Milestone::Opened) => job.launch(ctx),
                    Some(Milestone::Closed) => job.release(ctx),
                    None => {}
                }
            });
        }
    }
}
