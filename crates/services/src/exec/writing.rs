// SPDX-License-Identifier: MPL-2.0
//! Storing the records of jobs. Hosts get credit, and jobs go on, only when a write has succeeded.

use std::time::Duration;

use ferroflux_broker::Context;
use ferroflux_format::{Idset, JobId};
use ferroflux_wire::job::Exception;
use ferroflux_wire::proto::kvs::{Apply, Op};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::Action;
use ferroflux_wire::{Errno, Error};

use super::Exec;
use super::job::EXEC;
use super::record::{Milestone, Transaction};

/// The errors of a disk, which may pass.
const PASSING: [Errno; 2] = [Errno::ENOSPC, Errno::EIO];
const RETRY_DELAY: Duration = Duration::from_secs(1);

type Batch = Vec<(JobId, Transaction)>;

impl Exec {
    /// Writes what the jobs have recorded since the last time.
    pub(super) fn write_records(&mut self, cx: &mut Context<Self>) {
        let take = |id: JobId| Some((id, self.jobs.get_mut(&id)?.record.take(id)?));
        let batch: Batch = self.dirty.drain(..).filter_map(take).collect();
        if !batch.is_empty() {
            self.write(batch, cx);
        }
    }

    fn write(&mut self, batch: Batch, cx: &mut Context<Self>) {
        let ops: Vec<Op> = batch.iter().flat_map(|(_, transaction)| &transaction.ops).cloned().collect();
        if ops.is_empty() {
            cx.at(cx.now(), |exec, cx| exec.written(batch, cx));
            return;
        }
        cx.call(Apply { ops }, move |exec, result, cx| match result {
            Ok(_) => exec.written(batch, cx),
            Err(error) if PASSING.contains(&error.errno) && !exec.is_ending => {
                cx.after(RETRY_DELAY, |exec, cx| exec.write(batch, cx));
            }
            Err(error) => match <[_; 1]>::try_from(batch) {
                Ok([(id, transaction)]) => exec.refused(id, transaction, &error, cx),
                // One job's fault must fail no other.
                Err(batch) => batch.into_iter().for_each(|alone| exec.write(vec![alone], cx)),
            },
        });
    }

    /// Fails a job whose record can't be written, as when its tasks have put something else under its keys.
    fn refused(&mut self, id: JobId, mut transaction: Transaction, error: &Error, cx: &mut Context<Self>) {
        let note = format!("can't write the job's record: {error}");
        cx.log(Level::Warning, format_args!("job {id}: {note}"));
        self.with_job(id, cx, |job, turn| job.raise(Exception::fatal(EXEC, note), turn));
        // The namespace must not outlive the job, whatever it holds.
        let was_alone = transaction.ops.len() == 1;
        transaction.ops.retain(|op| matches!(op, Op::Freeze(..)) && !was_alone);
        self.write(vec![(id, transaction)], cx);
    }

    fn written(&mut self, batch: Batch, cx: &mut Context<Self>) {
        for (id, Transaction { creditors, milestone, .. }) in batch {
            self.with_job(id, cx, |job, turn| {
                job.record.is_writing = false;
                creditors.iter().for_each(|host| turn.order(job.step(), Idset::single(host.0), Action::Credit));
                match milestone {
                    Some(Milestone::Opened) => job.launch(turn),
                    Some(Milestone::Closed) => job.release(turn),
                    None => {}
                }
            });
        }
    }
}
