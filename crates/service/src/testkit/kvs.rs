// SPDX-License-Identifier: MPL-2.0
//! A fake of the KVS's plain topics, on a flat map. It has no empty directories, and its reads never wait.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_wire::proto::kvs::{
    Applied, Apply, ApplyFromReserve, DirectoryListing, EntryKind, Key, KvsData, KvsValues, ListDirectory, ListEntry,
    Op, Read, ReadMany, Stat,
};
use ferroflux_wire::{Bytes, Errno, Error, Message, Payload, Rpc};

/// The keys that a [`super::Rig`] serves to its service.
#[derive(Clone, Debug, Default)]
pub struct FakeKvs {
    /// Each value, by its path. A key outside the primary namespace is written `NAMESPACE::PATH`.
    pub values: BTreeMap<String, Vec<u8>>,
    /// Whether transactions fail with `ENOSPC`, except those that may use the reserve.
    pub is_full: bool,
}

/// The start of the name of every key below a directory.
fn prefix_below(directory: &Key) -> String {
    match directory.path.as_str() {
        "." => Key::new(directory.namespace.clone(), "").to_string(),
        _ => format!("{directory}."),
    }
}

impl FakeKvs {
    /// The value of a key, or `ENOENT`.
    pub fn get(&self, key: impl Into<Key>) -> Result<Bytes, Error> {
        Ok(self
            .values
            .get(&key.into().to_string())
            .ok_or(Errno::ENOENT)?
            .clone()
            .into())
    }

    /// The result of a request, or `None` if the fake does not have its topic.
    pub(super) fn serve(&mut self, request: &Message) -> Option<Result<Payload, Error>> {
        Some(match &*request.topic {
            Apply::TOPIC if self.is_full => Err(Errno::ENOSPC.into()),
            Apply::TOPIC | ApplyFromReserve::TOPIC => reply(request, |apply| self.apply(apply)),
            Read::TOPIC => reply(request, |read| self.read(read)),
            ReadMany::TOPIC => reply(request, |ReadMany { keys }| {
                Ok(KvsValues {
                    values: keys.iter().map(|key| self.get(key)).collect(),
                })
            }),
            ListDirectory::TOPIC => reply(request, |ListDirectory { key }| Ok(self.list(&key))),
            Stat::TOPIC => reply(request, |Stat { key }| self.stat(&key)),
            _ => return None,
        })
    }

    fn apply(&mut self, Apply { ops }: Apply) -> Result<Applied, Error> {
        let mut next = self.clone();
        for op in ops {
            next.change(op)?;
        }
        *self = next;
        Ok(Applied { rootseq: 0 })
    }

    fn change(&mut self, op: Op) -> Result<(), Error> {
        match op {
            Op::Put(key, value) => {
                self.unlink(&key);
                self.values.insert(key.to_string(), value.to_bytes().into());
            }
            Op::Append(key, value) => self.values.entry(key.to_string()).or_default().extend(value.to_bytes()),
            Op::Unlink(key) | Op::Prune(key) | Op::Mkdir(key) | Op::Symlink(key, _) => self.unlink(&key),
            Op::Copy(from, to) => {
                self.stat(&from)?;
                self.copy(&from, &to);
            }
            Op::Move(from, to) if self.stat(&from).is_ok() => {
                self.copy(&from, &to);
                self.unlink(&from);
            }
            Op::Move(..) | Op::CreateNamespace(..) | Op::EnsureNamespace(..) => {}
            Op::RemoveNamespace(name) => self.unlink(&Key::new(name, ".")),
            Op::Freeze(name, key) => {
                let root = Key::new(name, ".");
                self.copy(&root, &key);
                self.unlink(&root);
            }
            Op::PutObject(..) => return Err(Error::new(Errno::ENOSYS, "the fake KVS has no tree objects")),
        }
        Ok(())
    }

    /// The values below a directory, each by its path within the directory.
    fn below(&self, directory: &Key) -> Vec<(&str, &Vec<u8>)> {
        let prefix = prefix_below(directory);
        self.values
            .range(prefix.clone()..)
            .map_while(|(key, value)| Some((key.strip_prefix(&prefix)?, value)))
            .collect()
    }

    fn unlink(&mut self, key: &Key) {
        let prefix = prefix_below(key);
        let names: Vec<_> = self
            .below(key)
            .iter()
            .map(|(path, _)| format!("{prefix}{path}"))
            .collect();
        for name in names {
            self.values.remove(&name);
        }
        self.values.remove(&key.to_string());
    }

    fn copy(&mut self, from: &Key, to: &Key) {
        let prefix = prefix_below(to);
        let mut copies: Vec<_> = self
            .below(from)
            .into_iter()
            .map(|(path, value)| (format!("{prefix}{path}"), value.clone()))
            .collect();
        copies.extend(self.get(from).map(|value| (to.to_string(), value.into())));
        self.unlink(to);
        self.values.extend(copies);
    }

    fn read(&self, Read { key, offset, limit, .. }: Read) -> Result<KvsData, Error> {
        let value = self.get(key)?;
        let bytes = value
            .iter()
            .copied()
            .skip(offset as usize)
            .take(limit as usize)
            .collect();
        Ok(KvsData {
            size: value.len() as u64,
            bytes,
        })
    }

    fn list(&self, directory: &Key) -> DirectoryListing {
        let paths = self.below(directory);
        let names: BTreeSet<_> = paths.iter().filter_map(|(path, _)| path.split('.').next()).collect();
        let entry = |name: &str| {
            let is_value = self.values.contains_key(&format!("{}{name}", prefix_below(directory)));
            ListEntry {
                name: name.into(),
                kind: if is_value {
                    EntryKind::Value
                } else {
                    EntryKind::Directory
                },
            }
        };
        DirectoryListing {
            entries: names.into_iter().map(entry).collect(),
        }
    }

    fn stat(&self, key: &Key) -> Result<EntryKind, Error> {
        if self.below(key).is_empty() {
            self.get(key).map(|_| EntryKind::Value)
        } else {
            Ok(EntryKind::Directory)
        }
    }
}

fn reply<R: Rpc>(request: &Message, handler: impl FnOnce(R) -> Result<R::Reply, Error>) -> Result<Payload, Error> {
    handler(request.body()?).map(Payload::of)
}
