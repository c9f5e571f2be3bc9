// SPDX-License-Identifier: MPL-2.0
//! The store's log, and dump archives.

use std::sync::Arc;

use ferroflux_format::Timestamp;
use ferroflux_store::archive::{Dump, DumpSource, Restore};
use ferroflux_store::disk::{Disk, File, MemoryDisk};
use ferroflux_store::{Export, StoreOptions, Writer};
use ferroflux_wire::proto::kvs::{Op, PRIMARY, Symlink};

use crate::Target;

/// The size of a record's header: its magic number, its length and its checksum.
const HEADER_SIZE: usize = 16;

fn new_store() -> (MemoryDisk, Writer) {
    let disk = MemoryDisk::default();
    (
        disk.clone(),
        Writer::open(Arc::new(disk), StoreOptions::default()).unwrap(),
    )
}

fn sample() -> Vec<Op> {
    let link = Symlink {
        namespace: None,
        target: "a.b".into(),
    };
    vec![
        Op::put("a.b", "value"),
        Op::Append("a.b".into(), vec![7; 300].into()),
        Op::put("x/y", ""),
        Op::Mkdir("d".into()),
        Op::Symlink("link".into(), link),
    ]
}

fn contents(file: &dyn File) -> Vec<u8> {
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_at(&mut bytes, 0).unwrap();
    bytes
}

fn segment(disk: &MemoryDisk) -> Arc<dyn File> {
    disk.open(
        &disk
            .list()
            .unwrap()
            .into_iter()
            .find(|(name, _)| name.ends_with(".log"))
            .unwrap()
            .0,
    )
    .unwrap()
}

fn dump(writer: &Writer) -> Option<Vec<u8>> {
    let (mut archive, items) = (Vec::new(), &mut Export::new(writer.view()).ok()?);
    Dump {
        items,
        source: DumpSource::Stopped,
        time: Timestamp::ZERO,
        progress: &mut |_| Ok(()),
    }
    .write(&mut archive)
    .ok()
    .map(|()| archive)
}

pub const LOG: Target = Target {
    name: "log",
    run: log,
    seeds: records,
};

fn records() -> Vec<Vec<u8>> {
    let (disk, mut writer) = new_store();
    let start = segment(&disk).size().unwrap() as usize;
    let first = contents(&*segment(&disk))[HEADER_SIZE..].to_vec();
    writer.apply(sample()).unwrap();
    let second = contents(&*segment(&disk))[start + HEADER_SIZE..].to_vec();
    vec![[&second[..], &first, &second].concat(), second]
}

/// The input becomes the body of a record with the right checksum, which a fuzzer would never find, and then the torn
/// end of the log as well. It is valid if the store then holds a key.
fn log(input: &[u8]) -> bool {
    let (disk, _) = new_store();
    let (file, manifest) = (segment(&disk), contents(&*disk.open("manifest.json").unwrap()));
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let id = u128::from_str_radix(&manifest["id"].as_str().unwrap().replace('-', ""), 16).unwrap();
    let (address, magic) = (file.size().unwrap(), &contents(&*file)[..4]);
    let checksum = crc32fast::hash(&[&id.to_be_bytes()[..], &address.to_le_bytes(), input].concat());
    let record = [
        magic,
        &(input.len() as u64).to_le_bytes(),
        &checksum.to_le_bytes(),
        input,
        input,
    ]
    .concat();
    file.write_at(&record, address).unwrap();
    let Ok(mut writer) = Writer::open(Arc::new(disk), StoreOptions::default()) else {
        return false;
    };
    let has_key = Export::new(writer.view()).is_ok_and(|items| items.take(1000).flatten().count() > 0);
    let _ = writer.apply(sample());
    has_key
}

pub const ARCHIVE: Target = Target {
    name: "archive",
    run: archive,
    seeds: archives,
};

fn archives() -> Vec<Vec<u8>> {
    let (_, mut writer) = new_store();
    writer.apply(sample()).unwrap();
    vec![dump(&writer).unwrap()]
}

/// Each block that looks like a header gets the right checksum first.
fn archive(input: &[u8]) -> bool {
    let mut archive = input.to_vec();
    for header in archive
        .chunks_exact_mut(512)
        .filter(|block| block[257..].starts_with(b"ustar"))
    {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    let (_, mut writer) = new_store();
    let commit = &mut |ops| writer.apply(ops).map(drop);
    let restored = Restore {
        namespace: PRIMARY,
        size_limit: u64::MAX,
        commit,
        progress: &mut |_| {},
    }
    .read(&archive[..]);
    assert!(dump(&writer).is_some());
    restored.is_ok()
}
