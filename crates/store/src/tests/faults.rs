// SPDX-License-Identifier: MPL-2.0
//! Disks that fill up, fail and rot, and stores that must not be opened.

use ferroflux_wire::Errno;
use ferroflux_wire::proto::kvs::{Op, Piece, Value};

use super::*;
use crate::disk::{DirectoryDisk, Disk, Durability};
use crate::{DamagedJobs, Salvage};

fn read(disk: &MemoryDisk, name: &str) -> Vec<u8> {
    let file = disk.open(name).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_at(&mut bytes, 0).map(|()| bytes).unwrap()
}

fn files(disk: &MemoryDisk) -> BTreeMap<String, Vec<u8>> {
    let names = disk
        .list()
        .unwrap()
        .into_iter()
        .filter(|(name, _)| !name.ends_with(".sqlite"));
    names.map(|(name, _)| (name.clone(), read(disk, &name))).collect()
}

fn flip(disk: &MemoryDisk, name: &str, offset: usize) {
    disk.open(name)
        .unwrap()
        .write_at(&[read(disk, name)[offset] ^ 0x40], offset as u64)
        .unwrap();
}

/// Why a store cannot be opened. The attempt must leave it untouched.
#[track_caller]
fn refusal(disk: &MemoryDisk) -> String {
    let before = files(disk);
    let error = Writer::open(Arc::new(disk.clone()), StoreOptions::default())
        .err()
        .expect("the store was opened");
    assert_eq!(files(disk), before);
    error.to_string()
}

const FIRST_SEGMENT: &str = "000000-000000000000.log";

#[test]
fn a_full_disk_refuses_changes_and_recovers() {
    let (disk, mut writer) = new_store();
    let put = |key| vec![Op::put(key, Value::from_iter([Piece::shared(vec![b'x'; 200])]))];
    writer.apply(vec![Op::put("before", "1")]).unwrap();
    disk.set_room(Some(50));
    let error = writer.apply(put("refused")).unwrap_err();
    assert!(
        error.errno == Errno::ENOSPC && error.text.contains("No space left"),
        "{error}"
    );
    assert_eq!(writer.store_blob(&[0; 200]).unwrap_err().errno, Errno::ENOSPC);
    assert_eq!(writer.collect().unwrap_err().errno, Errno::ENOSPC);
    let unhashed = writer.view().namespace(PRIMARY, OWNER).unwrap().root.clone();
    assert_eq!(
        finish(|| writer.hash_directory(&unhashed)).unwrap_err().errno,
        Errno::ENOSPC
    );
    assert!(writer.failure().is_some() && get(&writer, "before") == "1");
    drop(writer);
    disk.set_room(Some(0));
    let mut writer = open(&disk);
    writer.apply(put("refused")).unwrap_err();
    disk.set_room(None);
    writer.apply(put("after")).unwrap();
    let rootref = root(&mut writer);
    assert!(writer.failure().is_none() && finish(|| writer.load_blob(rootref)).is_ok());
    drop(writer);
    let expected =
        [("after", vec![b'x'; 200]), ("before", b"1".into())].map(|(key, value)| (key.into(), Plain::Value(value)));
    assert_eq!(contents(open(&disk).view(), PRIMARY), expected.into());
}

#[test]
fn a_disk_may_fail_at_any_point_and_come_back() {
    let commit: fn(&mut Writer) -> bool = |writer| writer.apply(vec![Op::put("maybe", vec![2; 900])]).is_ok();
    let collect: fn(&mut Writer) -> bool = |writer| {
        let _ = writer.collect();
        false
    };
    for work in [commit, collect] {
        for life in 0..16 {
            let (disk, mut writer) = new_store();
            writer.apply(vec![Op::put("before", vec![1; 17_000])]).unwrap();
            disk.fail_after(Some(life));
            let is_committed = work(&mut writer);
            disk.fail_after(None);
            writer.apply(vec![Op::put("after", "3")]).unwrap();
            drop(writer);
            disk.cut_power(|| false);
            let keys: Vec<_> = contents(open(&disk).view(), PRIMARY).into_keys().collect();
            assert_eq!(
                keys,
                ["after", "before", "maybe"][..2 + usize::from(is_committed)],
                "after {life} changes"
            );
        }
    }
}

#[test]
fn a_store_whose_making_was_cut_short_is_made_again() {
    for life in 0..9 {
        let disk = MemoryDisk::default();
        disk.fail_after(Some(life));
        let _ = Writer::open(Arc::new(disk.clone()), StoreOptions::default());
        disk.fail_after(None);
        disk.cut_power(|| life % 2 == 0);
        assert_eq!(open(&disk).apply(vec![Op::put("k", "v")]).unwrap().version, 1);
    }
}

/// A store of three commits, and where the last one's record begins.
fn three_commits() -> (MemoryDisk, usize) {
    let (disk, mut writer) = new_store();
    writer.apply(vec![Op::put("a", "1")]).unwrap();
    writer.apply(vec![Op::put("b", "2")]).unwrap();
    let last = writer.log_size() as usize;
    // A value that holds the records before it must not pass for them.
    writer.apply(vec![Op::put("c", read(&disk, FIRST_SEGMENT))]).unwrap();
    (disk, last)
}

#[test]
fn a_torn_end_is_dropped() {
    let (disk, last) = three_commits();
    for size in last..read(&disk, FIRST_SEGMENT).len() {
        let (disk, _) = three_commits();
        disk.open(FIRST_SEGMENT).unwrap().truncate(size as u64).unwrap();
        open(&disk).apply(vec![Op::put("d", "4")]).unwrap();
        assert_eq!(
            contents(open(&disk).view(), PRIMARY).into_keys().collect::<Vec<_>>(),
            ["a", "b", "d"]
        );
    }
}

#[test]
fn damage_anywhere_else_stops_the_start_and_names_fsck() {
    let (disk, last) = three_commits();
    for offset in 0..last {
        flip(&disk, FIRST_SEGMENT, offset);
        let error = refusal(&disk);
        assert!(
            error.contains("flux fsck") && error.contains(FIRST_SEGMENT),
            "byte {offset}: {error}"
        );
        flip(&disk, FIRST_SEGMENT, offset);
    }
    for offset in 0..read(&disk, "manifest.json").len() {
        flip(&disk, "manifest.json", offset);
        assert!(refusal(&disk).contains("flux fsck"), "byte {offset} of the manifest");
        flip(&disk, "manifest.json", offset);
    }
    // Once a checkpoint covers it, the end is not taken for torn either.
    open(&disk).checkpoint().unwrap();
    disk.open(FIRST_SEGMENT).unwrap().truncate(last as u64).unwrap();
    assert!(refusal(&disk).contains("flux fsck"));
}

#[test]
fn a_missing_file_stops_the_start_unless_it_can_be_rebuilt() {
    for lost in 0..4 {
        let (disk, mut writer) = new_store();
        for key in 0..3 {
            writer.apply(vec![Op::put(format!("k{key}"), vec![0; 17_000])]).unwrap();
        }
        drop(writer);
        disk.remove(
            files(&disk)
                .keys()
                .filter(|name| name.ends_with(".log"))
                .nth(lost)
                .unwrap(),
        )
        .unwrap();
        assert!(refusal(&disk).contains("flux fsck"), "segment {lost}");
    }
    let (disk, _) = three_commits();
    open(&disk).checkpoint().unwrap();
    disk.remove("000000-catalog.sqlite").unwrap();
    assert_eq!(get(&open(&disk), "b"), "2");
    disk.remove("manifest.json").unwrap();
    assert!(refusal(&disk).contains("flux fsck): manifest.json is missing"));
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (disk, _) = three_commits();
    disk.create("manifest.json")
        .unwrap()
        .write_at(br#"{"format": 2, "all else": "has changed"}"#, 0)
        .unwrap();
    assert!(refusal(&disk).contains("format 2"));
    assert_eq!(Salvage::open(Arc::new(disk)).err().unwrap().errno, Errno::ENOTSUP);
}

#[test]
fn fsck_names_the_damaged_key_and_a_repair_keeps_the_rest() {
    let (disk, mut writer) = new_store();
    writer
        .apply(vec![
            Op::put("dir.rotten", vec![b'R'; 80]),
            Op::put("dir.sound", vec![b'S'; 80]),
        ])
        .unwrap();
    writer.checkpoint().unwrap();
    writer.apply(vec![Op::put("later", "kept")]).unwrap();
    flip(
        &disk,
        FIRST_SEGMENT,
        read(&disk, FIRST_SEGMENT)
            .windows(8)
            .position(|run| run == b"RRRRRRRR")
            .unwrap(),
    );
    let error = writer.view().get(&"dir.rotten".into(), OWNER).unwrap_err();
    assert!(error.errno == Errno::EIO && error.text.contains("flux fsck"), "{error}");
    assert_eq!(writer.collect().unwrap_err().errno, Errno::EIO);
    let live = writer.start_check().run().unwrap();
    assert!(
        matches!(&live.damage[..], [file, key] if file.starts_with(FIRST_SEGMENT) && key.starts_with("key dir.rotten:"))
    );
    drop(writer);
    let salvage = || Salvage::open(Arc::new(disk.clone())).unwrap();
    assert_eq!(salvage().check(), live);
    assert_eq!(salvage().repair(DamagedJobs::Stay).unwrap(), live);
    assert_eq!(
        contents(open(&disk).view(), PRIMARY).into_keys().collect::<Vec<_>>(),
        ["dir", "dir.sound", "later"]
    );
    assert!(salvage().check().damage.is_empty());
}

#[test]
fn a_repair_can_set_a_damaged_job_aside() {
    let (disk, mut writer) = new_store();
    let keys = ["job.0.0.0.1.J", "job.0.0.0.1.eventlog", "job.0.0.0.2.J"];
    writer
        .apply(
            keys.iter()
                .zip(b"RST")
                .map(|(key, &byte)| Op::put(*key, vec![byte; 80]))
                .collect(),
        )
        .unwrap();
    let rotten = read(&disk, FIRST_SEGMENT)
        .windows(8)
        .position(|run| run == b"RRRRRRRR")
        .unwrap();
    writer.checkpoint().unwrap();
    drop(writer);
    flip(&disk, FIRST_SEGMENT, rotten);
    Salvage::open(Arc::new(disk.clone()))
        .unwrap()
        .repair(DamagedJobs::SetAside)
        .unwrap();
    let mut left = contents(open(&disk).view(), PRIMARY);
    left.retain(|path, plain| *plain != Plain::Directory || path.ends_with(".1"));
    let expected = [
        "job.0.0.0.2.J",
        "lost+found.job.0.0.0.1",
        "lost+found.job.0.0.0.1.eventlog",
    ];
    assert_eq!(left.into_keys().collect::<Vec<_>>(), expected);
}

#[test]
fn damage_early_in_a_long_log_is_found_by_the_audit_and_stops_the_next_start() {
    let (disk, mut writer) = new_store();
    for key in 0..12 {
        writer.apply(vec![Op::put(format!("k{key}"), vec![0; 17_000])]).unwrap();
    }
    drop(writer);
    let audit = || {
        let mut left = Some(open(&disk).take_audit().expect("the start read the whole log"));
        while let Some(audit) = left {
            left = audit.step()?;
        }
        Ok::<_, ferroflux_wire::Error>(())
    };
    audit().unwrap();
    let segments: Vec<_> = files(&disk).into_keys().filter(|name| name.ends_with(".log")).collect();
    // The last write could pass for a torn one.
    for (number, segment) in segments.iter().enumerate().take(segments.len() - 1) {
        flip(&disk, segment, 20);
        let starts = Writer::open(Arc::new(disk.clone()), StoreOptions::default()).is_ok();
        assert!(starts || number >= 8, "{segment} was read at the start");
        assert!(
            !starts || number < segments.len() - 3,
            "{segment} was not read at the start"
        );
        if starts {
            assert!(audit().unwrap_err().text.contains(segment));
        }
        assert!(refusal(&disk).contains("flux fsck"));
        flip(&disk, segment, 20);
        open(&disk);
    }
    disk.remove(&segments[1]).unwrap();
    assert!(refusal(&disk).contains("flux fsck"));
}

#[test]
fn hollowing_keeps_every_key_wherever_it_is_cut_short() {
    for life in (0..24).map(Some).chain([None]) {
        let (disk, mut writer) = new_store();
        for round in 0..40 {
            let junk = Op::put("junk", vec![b'J'; 999]);
            writer
                .apply(vec![
                    junk,
                    Op::put(format!("dir.k{round}"), vec![round; 70]),
                    Op::append("log", vec![round; 60]),
                ])
                .unwrap();
        }
        writer
            .apply(vec![Op::unlink("junk"), Op::Copy("dir".into(), "copy".into())])
            .unwrap();
        let rootref = root(&mut writer);
        disk.fail_after(life);
        let is_hollow = writer.collect_in_place().is_ok();
        disk.fail_after(None);
        assert!(is_hollow || life.is_some());
        assert!(finish(|| writer.load_blob(rootref)).is_ok());
        writer.apply(vec![Op::put("after", "1")]).unwrap();
        let expected = contents(writer.view(), PRIMARY);
        drop(writer);
        disk.cut_power(|| false);
        assert_eq!(
            Salvage::open(Arc::new(disk.clone())).unwrap().check().damage,
            [""; 0],
            "after {life:?} changes"
        );
        let junk = files(&disk)
            .into_values()
            .flatten()
            .filter(|&byte| byte == b'J')
            .count();
        assert!(!is_hollow || junk < 8000, "{junk} bytes of garbage are left");
        let mut writer = open(&disk);
        assert_eq!(contents(writer.view(), PRIMARY), expected);
        writer.collect().unwrap();
        assert_eq!(contents(open(&disk).view(), PRIMARY), expected);
    }
}

#[test]
fn a_check_reads_what_copies_share_once() {
    let (disk, mut writer) = new_store();
    writer
        .apply(vec![Op::put("tree.k", vec![b'R'; 80]), Op::put("tree.sound", "1")])
        .unwrap();
    for _ in 0..50 {
        let copy = |from: &str, to: &str| Op::Copy(from.into(), to.into());
        writer
            .apply(vec![
                copy("tree", "next.a"),
                copy("tree", "next.b"),
                copy("next", "tree"),
                Op::unlink("next"),
            ])
            .unwrap();
    }
    let report = writer.start_check().run().unwrap();
    assert_eq!((report.keys, report.bytes, report.damage.len()), (2 << 50, 81 << 50, 0));
    writer.checkpoint().unwrap();
    drop(writer);
    flip(
        &disk,
        FIRST_SEGMENT,
        read(&disk, FIRST_SEGMENT)
            .windows(8)
            .position(|run| run == b"RRRRRRRR")
            .unwrap(),
    );
    Salvage::open(Arc::new(disk.clone()))
        .unwrap()
        .repair(DamagedJobs::Stay)
        .unwrap();
    let report = open(&disk).start_check().run().unwrap();
    assert_eq!((report.keys, report.damage.len()), (1 << 50, 0));
}

#[test]
fn a_directory_has_one_user_at_a_time() {
    let scratch = tempfile::tempdir().unwrap();
    let path = DirectoryDisk::path_in(scratch.path());
    let open = || {
        Writer::open(
            Arc::new(DirectoryDisk::lock(&path, Durability::Synced)?),
            StoreOptions::default(),
        )
    };
    let mut writer = open().unwrap();
    writer.apply(vec![Op::put("k", "v")]).unwrap();
    writer.collect().unwrap();
    assert_eq!(open().err().unwrap().errno, Errno::EBUSY);
    drop(writer);
    assert_eq!(get(&open().unwrap(), "k"), "v");
    std::fs::write(path.join("000001-catalog.sqlite"), [7; 4096]).unwrap();
    assert!(open().err().unwrap().text.contains("flux fsck"));
    let disk = DirectoryDisk::lock(&path, Durability::Synced).unwrap();
    assert_eq!(
        Salvage::open(Arc::new(disk))
            .unwrap()
            .repair(DamagedJobs::Stay)
            .unwrap()
            .keys,
        1
    );
    assert_eq!(get(&open().unwrap(), "k"), "v");
}
