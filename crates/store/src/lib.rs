// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: content, the KVS tree, the commit log and the job index.
//!
//! A store has one [`Writer`], which may move between threads, and any number of [`View`]s. The writer applies
//! transactions to a copy-on-write tree and appends them to a checksummed log; a view is given each [`Commit`] once it
//! is durable. Values stay in the log. Changed nodes of the tree are regularly written there too and dropped from
//! memory, which is called a *spill*, so memory does not grow with the number of keys. Tree objects are built and
//! hashed only when someone asks for a reference.
//!
//! | File | Holds |
//! |---|---|
//! | `manifest.json` | The format version, the hash and the current generation |
//! | `GENERATION-ADDRESS.log` | A segment of the log |
//! | `GENERATION-catalog.sqlite` | The last checkpoint, and the index of blobs |
//! | `reserve` | Nothing; it holds room back for a full disk |
//! | `damaged` | Nothing; the next start is to verify the whole log |
//! | `lock` | Nothing; whoever uses the store locks it |

pub mod archive;
mod audit;
mod catalog;
mod check;
mod collect;
pub mod disk;
mod draft;
mod edit;
mod export;
pub mod index;
mod log;
mod manifest;
mod objects;
mod open;
mod path;
mod room;
mod stage;
#[cfg(test)]
mod tests;
mod tree;
mod view;
mod writer;

pub use audit::Audit;
pub use check::{DamagedJobs, LiveCheck, Salvage};
pub use collect::Collection;
pub use draft::{Commit, Touch};
pub use export::Export;
use ferroflux_format::UserId;
use ferroflux_wire::{Cred, Roles};
pub use manifest::FORMAT_VERSION;
pub use objects::{ObjectKind, ObjectQuery};
pub use open::StoreOptions;
pub use path::{MAX_KEY_DEPTH, MAX_KEY_SIZE, normalize};
pub use tree::{Directory, StoredValue, TreeEntry};
pub use view::{LastLink, Namespace, ValueReader, View, no_namespace};
pub use writer::{StoreTransaction, Versions, Writer};

/// The credentials of the instance owner, whoever that is.
pub const OWNER: Cred = Cred {
    userid: UserId::UNKNOWN,
    roles: Roles::OWNER,
};
