// SPDX-License-Identifier: MPL-2.0
//! flux-core's KVS topics, whose payloads are tree objects (RFC 11) and versions (RFC 9).

use ferroflux_format::UserId;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Key, Op, TreeObject};
use crate::proto::content::Blobref;
use crate::{Empty, Error, Matchtag, empty_body, json_body, rpc};

/// `kvs.commit`: a transaction in one namespace. Its answer needs the hash of the whole namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassicCommit {
    /// The namespace.
    pub namespace: String,
    /// No merge (1), compact (2) and sync (4). Every commit of ours stands alone and is synced.
    #[serde(default)]
    pub flags: u32,
    /// The changes.
    pub ops: Vec<CommitOp>,
}
rpc!(ClassicCommit => Committed, "kvs.commit");

impl ClassicCommit {
    /// The flag that keeps a commit apart from others.
    pub const NO_MERGE: u32 = 1;
    /// The flag that lets appends to one key be joined.
    pub const COMPACT: u32 = 2;
    /// The flag that asks for a sync.
    pub const SYNC: u32 = 4;
}

/// A change within a [`ClassicCommit`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitOp {
    /// The key.
    pub key: String,
    /// 0, or [`CommitOp::APPEND`].
    #[serde(default)]
    pub flags: u32,
    /// The key's new entry; null unlinks it. It must be given, so that a misspelling unlinks nothing.
    #[serde(deserialize_with = "Option::deserialize")]
    pub dirent: Option<TreeObject>,
}

impl CommitOp {
    /// The flag that appends.
    pub const APPEND: u32 = 32;

    /// The same change as [`super::Apply`] takes it.
    pub fn into_op(self, namespace: &str) -> Result<Op, Error> {
        let key = Key::new(namespace.to_owned(), self.key);
        Ok(match (self.flags, self.dirent) {
            (0, None) => Op::Unlink(key),
            (0, Some(TreeObject::Val(bytes))) => Op::put(key, bytes),
            (0, Some(TreeObject::Dir(entries))) if entries.is_empty() => Op::Mkdir(key),
            (0, Some(TreeObject::Symlink(link))) => Op::Symlink(key, link),
            (0, Some(object)) => Op::PutObject(key, object),
            (CommitOp::APPEND, Some(TreeObject::Val(bytes))) => Op::append(key, bytes),
            (CommitOp::APPEND, _) => return Err(Error::protocol(format_args!("{key}: only a val can be appended"))),
            (flags, _) => {
                return Err(Error::invalid(format_args!(
                    "{key}: unknown flags {flags}: expected 0 or 32"
                )));
            }
        })
    }
}

/// A version of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// The address of its root directory.
    pub rootref: Blobref,
    /// Its number.
    pub rootseq: u64,
}

/// How a key is looked up or watched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LookupFlags(pub u32);

impl LookupFlags {
    /// The key must be a value.
    pub const VALUE: Self = Self(0);
    /// The key must be a directory.
    pub const READDIR: Self = Self(1);
    /// The key must be a link, which is not followed.
    pub const READLINK: Self = Self(2);
    /// Answer again on every write to the key.
    pub const WATCH: Self = Self(4);
    /// Wait for a key or namespace that does not exist.
    pub const WAITCREATE: Self = Self(8);
    /// Answer with the directory's entry for the key, whatever it is.
    pub const TREEOBJ: Self = Self(16);
    /// Answer when the key changes in any way, such as through a directory above it.
    pub const FULL: Self = Self(64);
    /// Leave out an answer that is the same as the last.
    pub const UNIQ: Self = Self(128);
    /// Answer with each append by itself.
    pub const APPEND: Self = Self(256);
    /// Answer with a value in parts, and end.
    pub const STREAM: Self = Self(512);
    /// Mark the end of the bytes that were there at the start with an answer that has no `val`.
    pub const INITIAL_SENTINEL: Self = Self(1024);

    /// Whether any flag of `other` is set.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// These flags and, if `wanted`, those of `other`.
    pub fn with(self, other: Self, wanted: bool) -> Self {
        if wanted { Self(self.0 | other.0) } else { self }
    }
}

impl std::ops::BitOr for LookupFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// `kvs.lookup`: one key, now or in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassicLookup {
    /// The key.
    pub key: String,
    /// Its namespace. Either this or `rootdir` is given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// How the key is read.
    #[serde(default)]
    pub flags: LookupFlags,
    /// A `dirref` that stands as the root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rootdir: Option<TreeObject>,
}
rpc!(ClassicLookup => Found, "kvs.lookup");

/// The answer to [`ClassicLookup`] and [`ClassicWatch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// The key's value or entry. Absent only for [`LookupFlags::INITIAL_SENTINEL`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub val: Option<TreeObject>,
}

/// `kvs-watch.lookup`: a key as it changes, or once it exists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassicWatch {
    /// The key.
    pub key: String,
    /// Its namespace.
    pub namespace: String,
    /// How the key is read.
    #[serde(default)]
    pub flags: LookupFlags,
}
rpc!(ClassicWatch => either Found, "kvs-watch.lookup");

/// `kvs-watch.cancel`: ends a [`ClassicWatch`] with `ENODATA`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchCancel {
    /// The tag of the watch.
    pub matchtag: Matchtag,
}
rpc!(WatchCancel => none, "kvs-watch.cancel");

/// `kvs.getroot`: the current version of a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetRoot {
    /// The namespace.
    pub namespace: String,
}
rpc!(GetRoot => Root, "kvs.getroot");

/// The answer to [`GetRoot`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    /// The namespace.
    #[serde(flatten)]
    pub info: NamespaceInfo,
    /// The address of its root directory.
    pub rootref: Blobref,
    /// Its version.
    pub rootseq: u64,
}

/// `kvs.wait-version`: answered once a namespace has reached a version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitVersion {
    /// The namespace.
    pub namespace: String,
    /// The version.
    pub rootseq: u64,
}
rpc!(WaitVersion => Committed, "kvs.wait-version");

/// `kvs.namespace-create`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreateNamespace {
    /// Its name.
    pub namespace: String,
    /// The guest who may use it; [`UserId::UNKNOWN`] means the instance owner.
    #[serde(deserialize_with = "signed_userid")]
    pub owner: UserId,
    /// Its first root directory; if absent, an empty one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rootref: Option<Blobref>,
    /// None are defined.
    #[serde(default)]
    pub flags: u32,
}
rpc!(CreateNamespace => Empty, "kvs.namespace-create");

/// flux-core sends this user id as a C `int`.
fn signed_userid<'de, D: Deserializer<'de>>(deserializer: D) -> Result<UserId, D::Error> {
    let number = i64::deserialize(deserializer)?;
    let id = u32::try_from(number).or_else(|_| i32::try_from(number).map(i32::cast_unsigned));
    id.map(UserId)
        .map_err(|_| serde::de::Error::custom("expected a user id"))
}

/// `kvs.namespace-remove`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoveNamespace {
    /// Its name.
    pub namespace: String,
}
rpc!(RemoveNamespace => Empty, "kvs.namespace-remove");

empty_body! {
    /// `kvs.namespace-list`.
    ListNamespaces,
    /// `kvs.dropcache`: forgets the directories that were read from disk.
    DropCache,
}
rpc!(ListNamespaces => Namespaces, "kvs.namespace-list");
rpc!(DropCache => Empty, "kvs.dropcache");

/// The answer to [`ListNamespaces`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespaces {
    /// Every namespace.
    pub namespaces: Vec<NamespaceInfo>,
}

/// A namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceInfo {
    /// Its name.
    pub namespace: String,
    /// The user who may use it, beside the instance owner.
    pub owner: UserId,
    /// None are defined.
    pub flags: u32,
}

json_body!(
    ClassicCommit,
    Committed,
    ClassicLookup,
    Found,
    ClassicWatch,
    WatchCancel,
    GetRoot,
    Root,
    WaitVersion
);
json_body!(CreateNamespace, RemoveNamespace, Namespaces);
