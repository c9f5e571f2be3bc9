// SPDX-License-Identifier: MPL-2.0
//! Changing keys.

use ferroflux_wire::proto::kvs::{Apply, ClassicCommit, CommitOp, Key, Op};
use ferroflux_wire::{Bytes, Error};

use super::{Committed, Kvs, LookupFlags, PRIMARY, Symlink, TreeObject};

/// Changes to one namespace that are made together or not at all. Writing a key makes the directories above it.
#[derive(Clone, Debug, Default)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    ops: Vec<CommitOp>,
    flags: u32,
}

impl Transaction {
    /// An empty transaction.
    pub fn new() -> Transaction {
        Transaction::default()
    }

    /// Sets a key to a value, whatever it was.
    pub fn put(self, key: &str, value: impl Into<Bytes>) -> Transaction {
        self.put_object(key, TreeObject::Val(value.into()))
    }

    /// Adds to a value, or makes it.
    pub fn append(self, key: &str, value: impl Into<Bytes>) -> Transaction {
        self.with(key, CommitOp::APPEND, Some(TreeObject::Val(value.into())))
    }

    /// Removes a key and all below it, if it exists.
    pub fn unlink(self, key: &str) -> Transaction {
        self.with(key, 0, None)
    }

    /// Sets a key to an empty directory.
    pub fn mkdir(self, key: &str) -> Transaction {
        self.put_object(key, TreeObject::Dir(Default::default()))
    }

    /// Sets a key to a symbolic link.
    pub fn symlink(self, key: &str, link: Symlink) -> Transaction {
        self.put_object(key, TreeObject::Symlink(link))
    }

    /// Sets a key to a tree object, whose references must be in the content store.
    pub fn put_object(self, key: &str, object: TreeObject) -> Transaction {
        self.with(key, 0, Some(object))
    }

    /// Asks flux-core to have it on disk before it answers. Ferroflux always does, if it has a `statedir`.
    pub fn synced(self) -> Transaction {
        Transaction {
            flags: self.flags | ClassicCommit::SYNC,
            ..self
        }
    }

    /// Asks flux-core not to join it with others, whose failure it would share. With Ferroflux each fails by itself.
    pub fn unmerged(self) -> Transaction {
        Transaction {
            flags: self.flags | ClassicCommit::NO_MERGE,
            ..self
        }
    }

    fn with(mut self, key: &str, flags: u32, dirent: Option<TreeObject>) -> Transaction {
        self.ops.push(CommitOp {
            key: key.to_owned(),
            flags,
            dirent,
        });
        self
    }
}

impl Kvs<'_> {
    /// Sets a key to a value.
    pub fn put(&mut self, key: &str, value: impl Into<Bytes>) -> Result<(), Error> {
        self.commit(Transaction::new().put(key, value)).map(drop)
    }

    /// Adds to a value, or makes it.
    pub fn append(&mut self, key: &str, value: impl Into<Bytes>) -> Result<(), Error> {
        self.commit(Transaction::new().append(key, value)).map(drop)
    }

    /// Removes a key and all below it, if it exists.
    pub fn unlink(&mut self, key: &str) -> Result<(), Error> {
        self.commit(Transaction::new().unlink(key)).map(drop)
    }

    /// Commits a transaction, and gives the new version of the namespace.
    pub fn commit(&mut self, transaction: Transaction) -> Result<u64, Error> {
        let ops = transaction
            .ops
            .iter()
            .map(|op| op.clone().into_op(&self.namespace))
            .collect::<Result<_, _>>()?;
        match self.try_ours(&Apply { ops })? {
            // With no key to go by, the answer is about the primary namespace.
            Some(_) if transaction.ops.is_empty() && self.namespace != PRIMARY => self.version(),
            Some(applied) => Ok(applied.rootseq),
            None => Ok(self.commit_and_hash(transaction)?.rootseq),
        }
    }

    /// Commits a transaction, and gives the root that it made. That means hashing all that has changed.
    pub fn commit_and_hash(&mut self, Transaction { ops, flags }: Transaction) -> Result<Committed, Error> {
        self.require_live()?;
        self.flux.call(&ClassicCommit {
            namespace: self.namespace.clone(),
            flags,
            ops,
        })
    }

    /// Sets `to` in a namespace to what `from` is now. It takes the same time whatever the size.
    pub fn copy(&mut self, from: &str, namespace: &str, to: &str) -> Result<(), Error> {
        self.transfer(from, Key::new(namespace.to_owned(), to), false)
    }

    /// Copies a key and unlinks it. With Ferroflux that is one transaction.
    pub fn rename(&mut self, from: &str, namespace: &str, to: &str) -> Result<(), Error> {
        if namespace == self.namespace && names(to).starts_with(&names(from)) {
            return Err(Error::invalid(format_args!("cannot move {from} into itself")));
        }
        let moved = self.transfer(from, Key::new(namespace.to_owned(), to), true);
        moved.map_err(|error| error.context(format_args!("cannot move {from} to {to}")))
    }

    fn transfer(&mut self, from: &str, to: Key, unlink: bool) -> Result<(), Error> {
        if names(&to.path).is_empty() {
            return Err(Error::invalid("the root of a namespace cannot be written or removed"));
        }
        // A key that is moved over a directory above it is gone already, and its name may be in use again.
        let unlink = unlink && !(to.namespace == self.namespace && names(from).starts_with(&names(&to.path)));
        let mut ops = vec![Op::Copy(self.key(from), to.clone())];
        if unlink {
            // The last copy fails the transaction if a link led `to` into what has just been unlinked.
            ops.extend([Op::Unlink(self.key(from)), Op::Copy(to.clone(), to.clone())]);
        }
        if self.try_ours(&Apply { ops })?.is_some() {
            return Ok(());
        }
        let object = self.lookup(from, LookupFlags::TREEOBJ)?;
        self.flux
            .kvs_in(to.namespace)
            .commit_and_hash(Transaction::new().put_object(&to.path, object))?;
        if unlink { self.unlink(from) } else { Ok(()) }
    }
}

fn names(key: &str) -> Vec<&str> {
    key.split('.').filter(|name| !name.is_empty()).collect()
}
