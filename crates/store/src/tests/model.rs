// SPDX-License-Identifier: MPL-2.0
//! Random transactions, snapshots, collections, power cuts and reopenings, held against a plain map.

use ferroflux_format::UserId;
use ferroflux_wire::proto::kvs::{Op, Piece, Symlink, Value};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Collection, StoreTransaction, Versions};

#[derive(Clone, Debug)]
enum Step {
    /// Transactions that share one write.
    Commit(Vec<Vec<Op>>, Versions),
    /// The disk fails after some changes, during a transaction or a collection, and then the power is cut.
    Crash(Option<Vec<Op>>, u32, u64),
    Snapshot,
    Hash,
    Checkpoint,
    StartCollection,
    FinishCollection,
    Reopen,
}

fn key() -> impl Strategy<Value = String> {
    prop_oneof!["[ab]", "[ab]\\.[a-z]", "a\\.[a-z]", "[ab]\\.[ab]\\.[a-c]"]
}

fn value() -> impl Strategy<Value = Value> {
    let bytes = |(byte, size): (u8, usize)| {
        (0..size)
            .map(|index| byte.wrapping_add(index as u8))
            .collect::<Vec<_>>()
    };
    let plain = (any::<u8>(), prop_oneof![0..8usize, 0..400usize])
        .prop_map(bytes)
        .prop_map(Piece::plain);
    let shared = (0..2u8, Just(150)).prop_map(bytes).prop_map(Piece::shared);
    vec(prop_oneof![3 => plain, 1 => shared], 0..3).prop_map(Value::from_iter)
}

fn transaction() -> impl Strategy<Value = Vec<Op>> {
    let link = |target| Symlink {
        namespace: Some("elsewhere".into()),
        target,
    };
    let op = prop_oneof![
        8 => ("a\\.[a-z]", value()).prop_map(|(key, value)| Op::put(key, value)),
        3 => (key(), value()).prop_map(|(key, value)| Op::put(key, value)),
        5 => (prop_oneof![Just("log".to_owned()), key()], value()).prop_map(|(key, value)| Op::append(key, value)),
        3 => key().prop_map(Op::unlink),
        2 => key().prop_map(|key| Op::Prune(key.into())),
        1 => key().prop_map(|key| Op::Mkdir(key.into())),
        1 => (key(), key()).prop_map(move |(key, target)| Op::Symlink(key.into(), link(target))),
        1 => (key(), key()).prop_map(|(from, to)| Op::Copy(from.into(), to.into())),
    ];
    vec(op, 0..6)
}

fn step() -> impl Strategy<Value = Step> {
    let versions = prop_oneof![Just(Versions::Each), Just(Versions::Last)];
    prop_oneof![
        14 => (vec(transaction(), 1..4), versions).prop_map(|(group, versions)| Step::Commit(group, versions)),
        2 => (proptest::option::of(transaction()), 0..12u32, any::<u64>()).prop_map(|(ops, life, luck)| Step::Crash(ops, life, luck)),
        1 => Just(Step::Snapshot),
        2 => Just(Step::Hash),
        1 => Just(Step::Checkpoint),
        1 => Just(Step::StartCollection),
        1 => Just(Step::FinishCollection),
        1 => Just(Step::Reopen),
    ]
}

fn above(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot])
}

fn is_within(path: &str, top: &str) -> bool {
    path == top || above(path).any(|directory| directory == top)
}

/// Removes a key, or gives `None` if a link is on the way: every link here leads out of the namespace.
fn clear(map: &mut Map, path: &str) -> Option<()> {
    map.retain(|other, _| !is_within(other, path));
    above(path)
        .all(|directory| !matches!(map.get(directory), Some(Plain::Link(_))))
        .then_some(())
}

fn set(map: &mut Map, path: &str, plain: Plain) -> Option<()> {
    clear(map, path)?;
    map.extend(above(path).map(|directory| (directory.to_owned(), Plain::Directory)));
    map.insert(path.to_owned(), plain);
    Some(())
}

fn apply(map: &mut Map, op: &Op) -> Option<()> {
    match op {
        Op::Put(key, value) => set(map, &key.path, Plain::Value(value.to_bytes().into())),
        Op::Append(key, value) => match map.get(&key.path).cloned().unwrap_or(Plain::Value(Vec::new())) {
            Plain::Value(old) => set(map, &key.path, Plain::Value([&old[..], &value.to_bytes()].concat())),
            _ => None,
        },
        Op::Unlink(key) => clear(map, &key.path),
        Op::Prune(key) => {
            clear(map, &key.path)?;
            for directory in above(&key.path).rev() {
                let is_alone = map.keys().filter(|path| is_within(path, directory)).count() == 1;
                map.retain(|path, plain| !(is_alone && path == directory && *plain == Plain::Directory));
            }
            Some(())
        }
        Op::Mkdir(key) => set(map, &key.path, Plain::Directory),
        Op::Symlink(key, link) => set(map, &key.path, Plain::Link(link.to_string())),
        Op::Copy(from, to) => {
            let source = map.iter().filter(|(path, _)| is_within(path, &from.path));
            let copies: Map = source
                .map(|(path, plain)| (path.replacen(&from.path, &to.path, 1), plain.clone()))
                .collect();
            set(map, &to.path, copies.get(&to.path)?.clone())?;
            map.extend(copies);
            Some(())
        }
        other => unreachable!("{other:?} is not generated"),
    }
}

/// The map after a transaction, unless that must fail.
fn after(map: &Map, ops: &[Op]) -> Option<Map> {
    let mut map = map.clone();
    ops.iter().try_for_each(|op| apply(&mut map, op)).map(|()| map)
}

struct World {
    disk: MemoryDisk,
    writer: Writer,
    /// Follows the writer by its commits alone, as the service's view does.
    follower: View,
    map: Map,
    snapshots: Vec<(View, Map)>,
    /// The roots that have been hashed since garbage was collected.
    roots: Vec<(Blobref, Map)>,
    collection: Option<Collection>,
}

impl World {
    fn new() -> World {
        let (disk, writer) = new_store();
        let follower = writer.view().clone();
        World {
            disk,
            writer,
            follower,
            map: Map::new(),
            snapshots: Vec::new(),
            roots: Vec::new(),
            collection: None,
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Commit(group, versions) => self.commit(group, versions),
            Step::Crash(ops, life, luck) => self.crash(ops, life, luck),
            Step::Snapshot => self.snapshots.push((self.follower.clone(), self.map.clone())),
            Step::Hash => self.roots.push((root(&mut self.writer), self.map.clone())),
            Step::Checkpoint => self.writer.checkpoint().unwrap(),
            Step::StartCollection => self.collection = Some(self.writer.start_collection().unwrap().copy().unwrap()),
            Step::FinishCollection => {
                let Some(collection) = self.collection.take() else {
                    return;
                };
                self.check_roots();
                self.writer.finish_collection(Ok(collection)).unwrap();
                self.follower = self.writer.view().clone();
            }
            Step::Reopen => self.reopen(),
        }
        assert_eq!(contents(self.writer.view(), PRIMARY), self.map);
    }

    fn commit(&mut self, group: Vec<Vec<Op>>, versions: Versions) {
        let transactions: Vec<_> = group
            .iter()
            .map(|ops| StoreTransaction::new(ops.clone(), OWNER))
            .collect();
        let results = self.writer.commit(&transactions, versions);
        for (ops, result) in group.iter().zip(results) {
            let expected = after(&self.map, ops);
            assert_eq!(result.is_ok(), expected.is_some(), "{ops:?}: {result:?}");
            if let (Ok(commit), Some(map)) = (result, expected) {
                for (name, namespace) in commit.changed {
                    self.follower.set(name, Some(namespace));
                }
                assert!(versions == Versions::Last || contents(&self.follower, PRIMARY) == map);
                self.map = map;
            }
        }
        assert_eq!(contents(&self.follower, PRIMARY), self.map);
    }

    /// Crashes the store. Acknowledged writes must survive. Any other may survive, but only whole.
    fn crash(&mut self, ops: Option<Vec<Op>>, life: u32, mut luck: u64) {
        self.check_roots();
        self.disk.fail_after(Some(if ops.is_some() { life % 4 } else { life }));
        let changed = ops.as_ref().and_then(|ops| after(&self.map, ops));
        let is_acknowledged = match ops {
            Some(ops) => self.writer.apply(ops).is_ok(),
            None => self.writer.collect().is_ok(),
        };
        self.disk.cut_power(|| {
            luck = luck.rotate_left(1);
            luck & 3 != 0
        });
        self.disk.fail_after(None);
        self.reopen();
        if let Some(map) = changed.filter(|map| is_acknowledged || *map == contents(&self.follower, PRIMARY)) {
            self.map = map;
        }
    }

    fn reopen(&mut self) {
        self.collection = None;
        // The catalog is locked for as long as its writer lives.
        self.writer = new_store().1;
        self.writer = open(&self.disk);
        let version = |view: &View| view.namespace(PRIMARY, OWNER).unwrap().version;
        assert!(version(self.writer.view()) >= version(&self.follower));
        self.follower = self.writer.view().clone();
    }

    /// Each root still leads to what the map was, and hashes the same when it is built again from its blobs.
    fn check_roots(&mut self) {
        for (rootref, map) in self.roots.drain(..) {
            let create = Op::CreateNamespace("past".into(), UserId::UNKNOWN);
            self.writer
                .apply([create].into_iter().chain(Op::set_root("past", rootref)).collect())
                .unwrap();
            assert_eq!(contents(self.writer.view(), "past"), map);
            let past = self.writer.view().namespace("past", OWNER).unwrap().root.clone();
            assert_eq!(finish(|| self.writer.hash_directory(&past)), Ok(rootref));
            self.writer.apply(vec![Op::RemoveNamespace("past".into())]).unwrap();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_store_behaves_as_a_plain_map(steps in vec(step(), 1..70)) {
        let mut world = World::new();
        for step in steps { world.take(step); }
        world.check_roots();
        for (view, map) in &world.snapshots {
            prop_assert_eq!(&contents(view, PRIMARY), map);
        }
        prop_assert_eq!(world.writer.start_check().run().unwrap().damage, Vec::<String>::new());
    }

    #[test]
    fn any_range_of_a_value_can_be_read(writes in vec(value(), 1..30), offset in 0..3000usize, limit in 0..900usize) {
        let (_, mut writer) = new_store();
        writer.apply(writes.iter().map(|value| Op::append("log", value.clone())).collect()).unwrap();
        let (view, writes) = (writer.view(), writes.iter().map(Value::to_bytes).collect::<Vec<_>>());
        let value = view.value(&"log".into(), OWNER).unwrap();
        let expected: Vec<u8> = writes.concat().into_iter().skip(offset).take(limit).collect();
        prop_assert_eq!(view.reader.read(&value, offset as u64, limit as u64).unwrap(), expected);
        let mut start = 0;
        for write in writes.iter().filter(|write| !write.is_empty()) {
            prop_assert_eq!(&view.reader.read_write(&value, start).unwrap(), write);
            start += write.len() as u64;
        }
    }
}
