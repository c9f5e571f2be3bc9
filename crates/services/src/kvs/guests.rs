// SPDX-License-Identifier: MPL-2.0
//! How much a guest may write to a job's namespace, and read at once.

use ferroflux_format::size;
use ferroflux_service::{AccessPolicy, Config};
use ferroflux_store::{MAX_KEY_DEPTH, StoreTransaction, View};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Cred, Errno, Error};
use rustc_hash::FxHashMap;

use super::plain::MAX_ANSWER;

/// A namespace ends up below its job's key, and one that did not fit there would outlive its job.
const MAX_DEPTH: usize = MAX_KEY_DEPTH - 16;

/// The bytes that are charged for each name in a key, besides its length, since it may make a directory.
const NAME_BYTES: usize = 32;

/// The most bytes of values in one answer. The loop waits while they are read, so a guest gets fewer.
pub(super) fn max_answer_for(cred: Cred) -> u64 {
    if cred.is_owner() { MAX_ANSWER } else { 64 << 20 }
}

/// The bytes that guests have written to each namespace since the start. Overwritten bytes count, as the log keeps them.
pub(super) struct WriteQuotas {
    limit: u64,
    written: FxHashMap<String, u64>,
}

impl Default for WriteQuotas {
    fn default() -> WriteQuotas {
        WriteQuotas {
            limit: AccessPolicy::default().limits.namespace_writes,
            written: FxHashMap::default(),
        }
    }
}

impl WriteQuotas {
    pub fn configure(&mut self, config: &Config) {
        self.limit = AccessPolicy::read(config).unwrap_or_default().limits.namespace_writes;
    }

    /// Counts a transaction against the namespaces that it writes, if it is a guest's.
    pub fn charge(&mut self, StoreTransaction { ops, cred, .. }: &StoreTransaction, view: &View) -> Result<(), Error> {
        if cred.is_owner() {
            return Ok(());
        }
        let mut totals = FxHashMap::<&str, u64>::default();
        for op in ops {
            let (key, bytes) = match op {
                Op::Put(key, value) | Op::Append(key, value) => (key, value.size() + value.0.len() * NAME_BYTES),
                Op::Unlink(key) | Op::Prune(key) | Op::Mkdir(key) => (key, 0),
                // The store refuses the whole transaction.
                _ => return Ok(()),
            };
            view.namespace(&key.namespace, *cred)?;
            let names = key.path.split('.').filter(|name| !name.is_empty()).count();
            if names > MAX_DEPTH {
                let cause = format_args!("a guest's directories may nest only {MAX_DEPTH} deep");
                return Err(Error::new(Errno::ENAMETOOLONG, cause));
            }
            let total = totals
                .entry(&key.namespace)
                .or_insert(self.written.get(&*key.namespace).map_or(0, |sum| *sum));
            *total += (bytes + key.path.len() + names * NAME_BYTES) as u64;
            if *total > self.limit {
                let (name, most) = (&key.namespace, size::format(self.limit));
                let cause = format_args!("a guest may write {most} to {name} in all (access.limits.namespace-writes)");
                return Err(Error::new(Errno::EDQUOT, cause));
            }
        }
        self.written
            .extend(totals.into_iter().map(|(name, total)| (name.to_owned(), total)));
        Ok(())
    }

    pub fn forget(&mut self, namespace: &str) {
        if !self.written.is_empty() {
            self.written.remove(namespace);
        }
    }
}
