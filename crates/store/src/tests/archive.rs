// SPDX-License-Identifier: MPL-2.0
//! Dumps and restores.

use ferroflux_format::Timestamp;
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{Op, PRIVATE_DIRECTORY, Symlink};

use super::*;
use crate::Export;
use crate::archive::{Dump, DumpSource, Restore};

fn with_dump<T>(writer: &Writer, write: impl FnOnce(Dump) -> T) -> T {
    write(Dump {
        items: &mut Export::new(writer.view()).unwrap(),
        source: DumpSource::Stopped,
        time: Timestamp::ZERO,
        progress: &mut |_| Ok(()),
    })
}

fn dump(writer: &Writer) -> Vec<u8> {
    let mut archive = Vec::new();
    with_dump(writer, |dump| dump.write(&mut archive)).unwrap();
    archive
}

fn restore(archive: &[u8]) -> Result<Map, Error> {
    let (_, mut writer) = new_store();
    let commit = &mut |ops| writer.apply(ops).map(drop);
    Restore {
        namespace: PRIMARY,
        size_limit: u64::MAX,
        commit,
        progress: &mut |_| {},
    }
    .read(archive)?;
    Ok(contents(writer.view(), PRIMARY))
}

#[test]
fn every_key_and_link_survives_a_dump() {
    let (_, mut writer) = new_store();
    assert_eq!(restore(&dump(&writer)), Ok(Map::new()));
    let long = "n".repeat(300);
    let keys = ["a.b", "/etc/x", "a/b.%2F", "blank and\nnewline", "ƒ", &long];
    let mut ops: Vec<_> = keys.iter().map(|key| Op::put(*key, key.repeat(3))).collect();
    let targets = [
        (None, "a.b"),
        (Some("n"), "."),
        (None, "x::y"),
        (None, ""),
        (None, "/a//b/"),
        (Some("n"), &long),
    ];
    for (number, (namespace, target)) in targets.into_iter().enumerate() {
        let link = Symlink {
            namespace: namespace.map(Into::into),
            target: target.into(),
        };
        ops.push(Op::Symlink(format!("link{number}").into(), link));
    }
    ops.extend([Op::put("empty", ""), Op::put("large", vec![5; (1 << 20) + 1])]);
    writer.apply(ops).unwrap();
    let expected = contents(writer.view(), PRIMARY);
    writer
        .apply(vec![
            Op::put(format!("{PRIVATE_DIRECTORY}.cache"), "x"),
            Op::Mkdir("hollow".into()),
        ])
        .unwrap();
    assert_eq!(restore(&dump(&writer)), Ok(expected));
}

#[test]
fn an_archive_that_is_cut_short_or_altered_is_refused() {
    let (_, mut writer) = new_store();
    writer
        .apply(vec![Op::put("a", vec![1; 600]), Op::put("b", "2")])
        .unwrap();
    let plain = dump(&writer);
    for size in (0..plain.len() - 1024 + 512).step_by(128) {
        assert!(
            restore(&plain[..size]).unwrap_err().text.contains("damaged"),
            "{size} bytes"
        );
    }
    let zeroed = [&plain[..2560], &[0; 512], &plain[3072..]].concat();
    assert!(restore(&zeroed).unwrap_err().text.contains("damaged"));
    let scratch = tempfile::tempdir().unwrap();
    with_dump(&writer, |dump| dump.save(&scratch.path().join("dump.tgz"))).unwrap();
    assert_eq!(Dump::check_path(&scratch.path().join("next.tar")), Ok(()));
    assert!(
        Dump::check_path(&scratch.path().join("missing/dump.tgz"))
            .unwrap_err()
            .text
            .contains("No such file")
    );
    let mut compressed = std::fs::read(scratch.path().join("dump.tgz")).unwrap();
    assert_eq!(restore(&compressed), restore(&plain));
    let checksum = compressed.len() - 8;
    compressed[checksum] ^= 1;
    assert!(restore(&compressed).unwrap_err().text.contains("damaged"));
    assert!(restore(b"\xfd7zXZ\0").unwrap_err().text.contains("xz"));
}

#[test]
fn a_dump_that_fails_cannot_be_taken_for_whole() {
    let (_, mut writer) = new_store();
    writer.apply(vec![Op::put("a", vec![1; 100_000])]).unwrap();
    let (mut archive, failure) = (Vec::new(), Error::invalid("the broker has gone"));
    let items = &mut Export::new(writer.view()).unwrap().chain([Err(failure.clone())]);
    assert_eq!(
        Dump {
            items,
            source: DumpSource::Stopped,
            time: Timestamp::ZERO,
            progress: &mut |_| Ok(())
        }
        .write(&mut archive),
        Err(failure)
    );
    assert!(restore(&archive).is_err());
}

#[test]
fn no_name_in_an_archive_leads_outside() {
    let archive_of = |members: &[(&str, Option<&str>)]| {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, link) in members {
            let mut header = tar::Header::new_ustar();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(if link.is_some() {
                tar::EntryType::Symlink
            } else {
                tar::EntryType::Regular
            });
            header.set_link_name_literal(link.unwrap_or_default()).unwrap();
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, &[][..]).unwrap();
        }
        builder.into_inner().unwrap()
    };
    let keys: Vec<_> = restore(&archive_of(&[("./a", None), ("/b", None)]))
        .unwrap()
        .into_keys()
        .collect();
    assert_eq!(keys, ["a", "b"]);
    assert!(
        restore(&archive_of(&[("../a", None)]))
            .unwrap_err()
            .text
            .contains("upward")
    );
    let through_link = archive_of(&[("l", Some("other::x")), ("l/y", None)]);
    assert!(
        restore(&through_link)
            .unwrap_err()
            .text
            .contains("leads into the namespace other")
    );
}
