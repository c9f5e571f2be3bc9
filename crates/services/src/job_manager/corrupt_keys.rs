// SPDX-License-Identifier: MPL-2.0
//! Repairs keys that someone has replaced by an entry that cannot be appended to.
//!
//! One such key would fail every transaction, and with that every job. So it is removed, and only the job that it
//! belonged to fails.

use std::collections::BTreeSet;

use ferroflux_format::JobId;
use ferroflux_job::Exception;
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{EntryKind, Key, Op, Stat};
use ferroflux_wire::proto::log::Level;

use super::commit::{self, CommitBatch};
use super::{Cx, array, ledger};

/// The keys that a transaction appends to, each with the kind of entry that it must be, and its job.
fn expected_keys(batch: &CommitBatch) -> Vec<(Key, EntryKind, Option<JobId>)> {
    let mut keys = Vec::from([ledger::KEY, array::KEY].map(|key| (key.into(), EntryKind::Value, None)));
    for op in &batch.ops {
        if let Op::Append(key, _) = op {
            keys.push((key.clone(), EntryKind::Value, None));
        }
    }
    for id in batch.jobs().collect::<BTreeSet<_>>() {
        keys.push((id.kvs_dir().into(), EntryKind::Directory, Some(id)));
        keys.push((id.kvs_key("eventlog").into(), EntryKind::Value, Some(id)));
    }
    keys
}

/// Looks for the keys that made the KVS refuse a transaction with `error`, and tries it again without them.
pub(super) fn repair(batch: CommitBatch, error: Error, cx: &mut Cx) {
    let keys = expected_keys(&batch);
    let requests: Vec<_> = keys.iter().map(|(key, ..)| Stat { key: key.clone() }).collect();
    cx.call_all(requests, move |manager, kinds, cx| {
        let mut corrupt = Vec::new();
        for ((key, wanted, id), kind) in keys.into_iter().zip(kinds) {
            if kind.is_ok_and(|kind| kind != wanted) {
                corrupt.push((key, id));
            }
        }
        if corrupt.is_empty() {
            return commit::on_failed(manager, batch, error, cx);
        }
        manager
            .commits
            .put_back(batch, corrupt.iter().map(|(key, _)| Op::Unlink(key.clone())).collect());
        for (key, id) in corrupt {
            let note = format!("{key} was replaced by something that cannot be written to");
            cx.log(Level::Error, format_args!("{note}, which is removed"));
            match id {
                Some(id) => manager.raise(id, Exception::fatal("record", note), cx),
                None if key.path == ledger::KEY || key.path == array::KEY => manager.ledger.invalidate(),
                None => {}
            }
        }
    });
}
