// SPDX-License-Identifier: MPL-2.0
//! The key-value store (RFC 11).
//!
//! Keys are names joined by dots, and values are bytes. Every method works with a flux-core broker too.
//!
//! ```
//! use ferroflux_client::Client;
//! use ferroflux_client::kvs::Transaction;
//!
//! let mut flux = Client::connect()?;
//! let mut kvs = flux.kvs();
//! kvs.commit(Transaction::new().put("run.steps", "10").append("run.log", "started\n"))?;
//! let before = kvs.root()?.rootref;
//! kvs.put("run.steps", "20")?;
//! assert_eq!(kvs.get("run.steps")?, "20");
//! assert_eq!(kvs.at(before).get("run.steps")?, "10");
//! # Ok::<(), ferroflux_client::Error>(())
//! ```

mod read;
mod watch;
mod write;

use ferroflux_format::UserId;
pub use ferroflux_wire::Bytes;
use ferroflux_wire::proto::content;
pub use ferroflux_wire::proto::content::Blobref;
pub use ferroflux_wire::proto::kvs::{
    Committed, EntryKind, ListEntry, LookupFlags, NamespaceInfo, PRIMARY, Root, Symlink, TreeObject,
};
use ferroflux_wire::proto::kvs::{CreateNamespace, Key, ListNamespaces, RemoveNamespace};
use ferroflux_wire::{Errno, Error};
pub use watch::Watch;
pub use write::Transaction;

use crate::Client;

/// The environment variable that names a job's own namespace.
pub const NAMESPACE_VARIABLE: &str = "FLUX_KVS_NAMESPACE";

/// One namespace of the key-value store.
pub struct Kvs<'a> {
    flux: &'a mut Client,
    namespace: String,
    snapshot: Option<Blobref>,
}

impl Client {
    /// The namespace that `FLUX_KVS_NAMESPACE` names, as it does within a job, or else the primary one.
    pub fn kvs(&mut self) -> Kvs<'_> {
        self.kvs_in(std::env::var(NAMESPACE_VARIABLE).unwrap_or_else(|_| PRIMARY.to_owned()))
    }

    /// A namespace by name.
    pub fn kvs_in(&mut self, namespace: impl Into<String>) -> Kvs<'_> {
        Kvs {
            flux: self,
            namespace: namespace.into(),
            snapshot: None,
        }
    }

    /// Makes a namespace, which is empty unless it has a `root`. Only the instance owner and `guest` may use it.
    pub fn create_namespace(&mut self, name: &str, guest: Option<UserId>, root: Option<Blobref>) -> Result<(), Error> {
        // flux-core requires a root.
        let root = root.map_or_else(|| self.call(&content::Store(TreeObject::EMPTY_DIRECTORY.into())), Ok)?;
        let owner = guest.unwrap_or(UserId::UNKNOWN);
        self.call(&CreateNamespace {
            namespace: name.to_owned(),
            owner,
            rootref: Some(root),
            flags: 0,
        })
        .map(drop)
    }

    /// Removes a namespace and all that it holds, if it exists.
    pub fn remove_namespace(&mut self, name: &str) -> Result<(), Error> {
        self.call(&RemoveNamespace {
            namespace: name.to_owned(),
        })
        .map(drop)
    }

    /// Every namespace.
    pub fn namespaces(&mut self) -> Result<Vec<NamespaceInfo>, Error> {
        Ok(self.call(&ListNamespaces)?.namespaces)
    }
}

impl<'a> Kvs<'a> {
    /// The name of the namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Reads from a snapshot, such as [`Kvs::root`] gives, in place of the namespace. A snapshot cannot be changed or
    /// watched, and lasts until garbage is next collected.
    pub fn at(self, root: Blobref) -> Kvs<'a> {
        Kvs {
            snapshot: Some(root),
            ..self
        }
    }

    fn key(&self, path: &str) -> Key {
        Key::new(self.namespace.clone(), path)
    }

    fn require_live(&self) -> Result<(), Error> {
        self.snapshot
            .map_or(Ok(()), |_| Err(Error::new(Errno::EROFS, "a snapshot can only be read")))
    }

    /// Tries one of our topics. `None` means that flux-core's must be used.
    fn try_ours<R: ferroflux_wire::Rpc>(&mut self, request: &R) -> Result<Option<R::Reply>, Error> {
        match self.snapshot.is_none().then(|| self.flux.call(request)).transpose() {
            Err(error) if error.errno == Errno::ENOSYS => Ok(None),
            other => other,
        }
    }
}

/// flux-core's errors have no text, so they get the key as theirs.
fn naming(key: &str) -> impl Fn(Error) -> Error {
    move |error| {
        if error.text.is_empty() && !error.is_end() {
            error.context(key)
        } else {
            error
        }
    }
}

fn unexpected() -> Error {
    Error::protocol("the answer is a tree object of another type than was asked for")
}
