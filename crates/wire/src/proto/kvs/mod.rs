// SPDX-License-Identifier: MPL-2.0
//! The key-value store's topics (RFC 11).
//!
//! There are two families. flux-core's ([`ClassicCommit`], [`ClassicLookup`], [`ClassicWatch`] and the rest) carry tree objects in JSON.
//! Ours ([`Apply`], [`Read`], [`ReadMany`], [`ListDirectory`], [`Export`]) carry plain bytes and hash nothing; services use
//! these.
//!
//! | Error | Meaning |
//! |---|---|
//! | `ENOENT` | The key does not exist |
//! | `ENOTSUP` | The namespace does not exist |
//! | `EISDIR`, `ENOTDIR` | The key is of the other kind |
//! | `EPERM` | The namespace belongs to another user |
//! | `EDQUOT` | A guest, or the namespace of a guest's job, has reached a quota |
//! | `ENOSPC`, `EIO` | The disk refused; the transaction changed nothing |

mod admin;
mod apply;
mod classic;
mod key;
mod read;
mod treeobj;

pub use admin::{
    Check, CheckReport, Collect, Collected, CreateScratch, Export, Exported, ExportedItem, Identify, Scratch,
    StoreIdentity,
};
pub use apply::{Applied, Apply, ApplyFromReserve, Op, Piece, Value};
pub use classic::{
    ClassicCommit, ClassicLookup, ClassicWatch, CommitOp, Committed, CreateNamespace, DropCache, Found, GetRoot,
    ListNamespaces, LookupFlags, NamespaceInfo, Namespaces, RemoveNamespace, Root, WaitVersion, WatchCancel,
};
pub use key::{Key, PRIMARY, PRIVATE_DIRECTORY};
pub use read::{
    DirectoryListing, EntryKind, KvsData, KvsValues, ListDirectory, ListEntry, Read, ReadCancel, ReadMany, Stat,
    Version,
};
pub use treeobj::{Hdir, Symlink, TreeObject};
