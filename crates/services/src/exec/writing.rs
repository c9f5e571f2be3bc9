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

impl Exec {
    /// Writes what the jobs have recorded since the last time.
    pub(super) fn write_records(&mut self, cx: &mut Context<Self>) {
        while let Some(id) = self.dirty.pop_front() {
            if let Some(transaction) = self.jobs.get_mut(&id).and_then(|job| job.record.take(id)) {
                self.write(id, transaction, cx);
            }
        }
    }

    fn write(&mut self, id: JobId, transaction: Transaction, cx: &mut Context<Self>) {
        if transaction.ops.is_empty() {
            return self.written(id, transaction, cx);
        }
        cx.call(Apply { ops: transaction.ops.clone() }, move |exec, result, cx| match result {
            Ok(_) => exec.written(id, transaction, cx),
            Err(error) if PASSING.contains(&error.errno) && !exec.is_ending => {
                cx.after(RETRY_DELAY, move |exec, cx| exec.write(id, transaction, cx));
            }
            Err(error) => exec.refused(id, transaction, &error, cx),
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
        self.write(id, transaction, cx);
    }

    fn written(&mut self, id: JobId, transaction: Transaction, cx: &mut Context<Self>) {
        self.with_job(id, cx, |job, turn| {
            job.record.is_writing = false;
            for host in transaction.creditors {
                turn.order(job.step(), Idset::single(host.0), Action::Credit);
            }
            match transaction.milestone {
                Some(Milestone::Opened) => job.launch(turn),
                Some(Milestone::Closed) => job.release(turn),
                None => {}
            }
        });
    }
}
