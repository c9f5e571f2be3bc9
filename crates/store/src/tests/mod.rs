// SPDX-License-Identifier: MPL-2.0
//! Tests of the store as a whole. Leaves, runs, parts and segments are all tiny here, so that little data reaches
//! every path.

mod archive;
mod faults;
mod model;
mod objects;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::proto::kvs::{EntryKind, Key, PRIMARY};

use crate::disk::MemoryDisk;
use crate::{OWNER, StoreOptions, View, Writer, path};

/// An entry of the reference model, which is a plain map from keys.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Plain {
    Value(Vec<u8>),
    Directory,
    Link(String),
}

type Map = BTreeMap<String, Plain>;

fn open(disk: &MemoryDisk) -> Writer {
    Writer::open(Arc::new(disk.clone()), StoreOptions::default()).unwrap()
}

fn new_store() -> (MemoryDisk, Writer) {
    let disk = MemoryDisk::default();
    let writer = open(&disk);
    (disk, writer)
}

/// Calls a method of the writer until it is done.
fn finish<T>(mut share: impl FnMut() -> Poll<T>) -> T {
    loop {
        if let Poll::Ready(result) = share() {
            return result;
        }
    }
}

fn root(writer: &mut Writer) -> Blobref {
    let root = writer.view().namespace(PRIMARY, OWNER).unwrap().root.clone();
    finish(|| writer.hash_directory(&root)).unwrap()
}

fn get(writer: &Writer, key: impl Into<Key>) -> String {
    String::from_utf8(writer.view().get(&key.into(), OWNER).unwrap().into()).unwrap()
}

/// Every entry of a namespace.
fn contents(view: &View, namespace: &str) -> Map {
    let (mut map, mut directories) = (Map::new(), vec![String::new()]);
    let key = |path: &str| Key::new(namespace.to_owned(), path);
    while let Some(directory) = directories.pop() {
        for entry in view.list(&key(&directory), OWNER).unwrap() {
            let path = path::join(&directory, &entry.name);
            let plain = match entry.kind {
                EntryKind::Value => Plain::Value(view.get(&key(&path), OWNER).unwrap().into()),
                EntryKind::Symlink(link) => Plain::Link(link.to_string()),
                EntryKind::Directory => {
                    directories.push(path.clone());
                    Plain::Directory
                }
            };
            map.insert(path, plain);
        }
    }
    map
}
