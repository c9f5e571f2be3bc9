// SPDX-License-Identifier: MPL-2.0
//! Keys that have been replaced by what cannot be appended to. One of them would fail every transaction, and with that
//! every job, so it is removed, and only the job whose record it was fails.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use ferroflux_format::JobId;
use ferroflux_job::Exception;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::Change;
use ferroflux_wire::proto::kvs::{EntryKind, Key, Op, Stat};
use ferroflux_wire::proto::log::Level;

use super::commit::Batch;
use super::{Cx, JobManager, ledger};

impl JobManager {
    /// Looks for what has made the KVS refuse a transaction.
    pub(super) fn clear_obstacles(&mut self, batch: Batch, error: Error, cx: &mut Cx) {
        let job = |change: &Change| if let Change::Event { id, .. } = change { Some(*id) } else { None };
        let appended = |op: &Op| if let Op::Append(key, _) = op { Some(key.clone()) } else { None };
        // Each key, what it must be, and whose it is.
        let mut keys: Vec<_> = batch.ops.iter().filter_map(appended).map(|key| (key, EntryKind::Value, None)).collect();
        for id in batch.changes.iter().filter_map(job).collect::<BTreeSet<_>>() {
            keys.push((id.kvs_dir().into(), EntryKind::Directory, Some(id)));
            keys.push((id.kvs_key("eventlog").into(), EntryKind::Value, Some(id)));
        }
        let found = Rc::new(RefCell::new(Vec::new()));
        for (key, wanted, id) in keys {
            let found = found.clone();
            cx.call(Stat { key: key.clone() }, move |_, kind, _| {
                found.borrow_mut().extend(kind.is_ok_and(|kind| kind != wanted).then_some((key, id)));
            });
        }
        // The KVS answers in order, so this is the last.
        cx.call(Stat { key: ledger::KEY.into() }, move |manager, kind, cx| {
            let mut found = found.take();
            if kind.is_ok_and(|kind| kind != EntryKind::Value) {
                manager.commits.ledger.invalidate();
                found.push((ledger::KEY.into(), None));
            }
            if found.is_empty() { manager.failed(batch, error, cx) } else { manager.remove_obstacles(batch, found, cx) }
        });
    }

    fn remove_obstacles(&mut self, batch: Batch, found: Vec<(Key, Option<JobId>)>, cx: &mut Cx) {
        self.retry(batch, found.iter().map(|(key, _)| Op::Unlink(key.clone())).collect());
        for (key, id) in found {
            let note = format!("{key} was replaced by something that cannot be written to");
            cx.log(Level::Error, format_args!("{note}, which is removed"));
            id.into_iter().for_each(|id| self.raise(id, Exception::fatal("record", note.clone()), cx));
        }
    }
}
