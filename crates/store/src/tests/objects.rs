// SPDX-License-Identifier: MPL-2.0
//! Blobs and tree objects.

use ferroflux_wire::proto::content::HashAlgorithm;
use ferroflux_wire::proto::kvs::{Hdir, Op, Symlink, TreeObject};
use ferroflux_wire::{Errno, Error};

use super::*;
use crate::{ObjectKind, ObjectQuery};

fn look_up(writer: &mut Writer, root: Option<Blobref>, key: &str, wanted: ObjectKind) -> Result<TreeObject, Error> {
    let mut query = ObjectQuery::new(key.into(), root.map(TreeObject::Dirref), wanted, OWNER);
    finish(|| writer.look_up(&mut query))
}

fn load(writer: &mut Writer, blobref: Blobref) -> Result<TreeObject, Error> {
    finish(|| writer.load_blob(blobref)).map(|bytes| serde_json::from_slice(&bytes).unwrap())
}

fn val(text: &'static str) -> TreeObject {
    TreeObject::Val(text.into())
}

/// The blobrefs are those that flux-core 0.88 gives after the same commits.
#[test]
fn small_trees_hash_as_in_flux_core() {
    let (_, mut writer) = new_store();
    let empty = "sha1-c0a9faf907dda6216fd73bf81d0b3b21a1a8cb91".parse().unwrap();
    assert_eq!(load(&mut writer, empty), Ok(TreeObject::Dir(BTreeMap::new())));
    assert_eq!(root(&mut writer), empty);
    let puts = [("a.b", "1"), ("a.c.d", "two"), ("e", ""), ("nl", "a\nb")].map(|(key, value)| Op::put(key, value));
    writer.apply(puts.into()).unwrap();
    writer
        .apply(vec![Op::put("long", "x".repeat(100)), Op::append("a.b", "23")])
        .unwrap();
    assert_eq!(
        root(&mut writer).to_string(),
        "sha1-987d26c489a38cf579bb6b3f329da0a0c6711501"
    );
    let link = |namespace: Option<&str>, target: &str| Symlink {
        namespace: namespace.map(Into::into),
        target: target.into(),
    };
    let links = [
        Op::Symlink("l".into(), link(None, "a.c")),
        Op::Symlink("l2".into(), link(Some(PRIMARY), "x.y")),
    ];
    writer
        .apply(links.into_iter().chain([Op::Mkdir("m".into())]).collect())
        .unwrap();
    assert_eq!(
        root(&mut writer).to_string(),
        "sha1-e7f6f687cf1ed7e4629948ba19b335a3c9e1b23c"
    );
}

#[test]
fn a_value_becomes_a_valref_past_72_characters_of_base64() {
    let (_, mut writer) = new_store();
    writer
        .apply(vec![Op::put("short", vec![0; 54]), Op::put("long", vec![0; 55])])
        .unwrap();
    assert!(matches!(
        look_up(&mut writer, None, "short", ObjectKind::Reference),
        Ok(TreeObject::Val(_))
    ));
    assert!(matches!(
        look_up(&mut writer, None, "long", ObjectKind::Reference),
        Ok(TreeObject::Valref(_))
    ));
}

#[test]
fn a_large_directory_is_an_hdir_whose_buckets_nest() {
    for maxdirent in [1, 10] {
        let (_, mut writer) = new_store();
        writer.set_maxdirent(maxdirent);
        writer
            .apply((0..400).map(|number| Op::put(format!("k{number}"), "v")).collect())
            .unwrap();
        let rootref = root(&mut writer);
        let Ok(TreeObject::Hdir(Hdir { bucket, func, size: 16 })) = load(&mut writer, rootref) else {
            panic!()
        };
        let Some(TreeObject::Dirref(first)) = bucket[0] else {
            panic!()
        };
        assert!(func == "city32" && matches!(load(&mut writer, first), Ok(TreeObject::Hdir(_))));
        for root in [None, Some(rootref)] {
            assert!(
                matches!(look_up(&mut writer, root, ".", ObjectKind::Directory), Ok(TreeObject::Dir(all)) if all.len() == 400)
            );
            assert_eq!(look_up(&mut writer, root, "k399", ObjectKind::Value), Ok(val("v")));
            assert_eq!(
                look_up(&mut writer, root, "k400", ObjectKind::Value).unwrap_err().errno,
                Errno::ENOENT
            );
        }
        // The hash depends on what a directory holds, not on its history, and a change costs only its own path.
        writer.checkpoint().unwrap();
        let before = writer.log_size();
        writer.apply(vec![Op::put("new", "v")]).unwrap();
        assert_ne!(root(&mut writer), rootref);
        assert!(writer.log_size() - before < 6000);
        writer.apply(vec![Op::unlink("new")]).unwrap();
        assert_eq!(root(&mut writer), rootref);
    }
}

#[test]
fn a_snapshot_is_read_like_a_namespace() {
    let (_, mut writer) = new_store();
    let link = |target: &str| Symlink {
        namespace: None,
        target: target.into(),
    };
    let links = [("l", "a"), ("loop", "loop")].map(|(key, target)| Op::Symlink(key.into(), link(target)));
    let rest = [
        Op::put("a.k", "o"),
        Op::append("a.k", "ld"),
        Op::link_namespace("live", PRIMARY),
    ];
    writer.apply(links.into_iter().chain(rest).collect()).unwrap();
    let past = Some(root(&mut writer));
    writer.apply(vec![Op::put("a.k", "new")]).unwrap();
    assert_eq!(look_up(&mut writer, past, "l.k", ObjectKind::Value), Ok(val("old")));
    assert_eq!(
        look_up(&mut writer, past, "live.a.k", ObjectKind::Value),
        Ok(val("new"))
    );
    assert_eq!(
        look_up(&mut writer, past, "l", ObjectKind::Link),
        Ok(TreeObject::Symlink(link("a")))
    );
    for (key, wanted, errno) in [
        ("l", ObjectKind::Value, Errno::EISDIR),
        ("a.k", ObjectKind::Directory, Errno::ENOTDIR),
        ("a", ObjectKind::Link, Errno::EINVAL),
        ("a.k.x", ObjectKind::Value, Errno::ENOENT),
        ("loop", ObjectKind::Value, Errno::ELOOP),
    ] {
        for root in [past, None] {
            assert_eq!(
                look_up(&mut writer, root, key, wanted).unwrap_err().errno,
                errno,
                "{key}"
            );
        }
    }
}

#[test]
fn a_malformed_or_dangling_object_is_refused() {
    let (_, mut writer) = new_store();
    let (missing, text) = (Blobref::Sha1([0; 20]), writer.store_blob(b"text").unwrap());
    let directory = |name: &str| TreeObject::Dir([(name.to_owned(), val(""))].into());
    let hdir = |bucket, size| {
        TreeObject::Hdir(Hdir {
            bucket,
            func: "city32".into(),
            size,
        })
    };
    for (object, fault) in [
        (TreeObject::Valref(vec![text, missing]), "not in the content store"),
        (TreeObject::Dirref(missing), "not in the content store"),
        (TreeObject::Dirref(text), "not a directory"),
        (directory("a.b"), "cannot be a name"),
        (directory(""), "cannot be a name"),
        (hdir(vec![None], 2), "size 2 has 1 buckets"),
        (hdir(vec![Some(val(""))], 1), "not a directory"),
    ] {
        let error = writer
            .apply(vec![Op::PutObject("k".into(), object)])
            .unwrap_err()
            .to_string();
        assert!(error.contains(fault), "{error}");
    }
    assert_eq!(contents(writer.view(), PRIMARY), Map::new());
}

#[test]
fn collection_keeps_the_blobs_that_keys_refer_to() {
    let (disk, mut writer) = new_store();
    let [linked, loose] = [b"linked", b"loose!"].map(|bytes| writer.store_blob(bytes).unwrap());
    writer
        .apply(vec![Op::PutObject("k".into(), TreeObject::Valref(vec![linked]))])
        .unwrap();
    let rootref = root(&mut writer);
    writer.collect().unwrap();
    drop(writer);
    let mut writer = open(&disk);
    assert_eq!(finish(|| writer.load_blob(linked)).unwrap(), "linked");
    assert_eq!(finish(|| writer.load_blob(loose)).unwrap_err().errno, Errno::ENOENT);
    writer.collect().unwrap();
    writer
        .apply(vec![Op::PutObject("copy".into(), TreeObject::Dirref(rootref))])
        .unwrap();
    assert_eq!(get(&writer, "copy.k"), "linked");
}

#[test]
fn the_hash_is_fixed_for_the_life_of_a_store() {
    let disk = MemoryDisk::default();
    let open_with = |hash| {
        let options = StoreOptions {
            hash: Some(hash),
            ..StoreOptions::default()
        };
        Writer::open(Arc::new(disk.clone()), options)
    };
    let empty = open_with(HashAlgorithm::Sha256).unwrap().store_blob(b"").unwrap();
    assert_eq!(
        empty.to_string(),
        "sha256-e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    );
    assert!(
        open_with(HashAlgorithm::Sha1)
            .err()
            .unwrap()
            .text
            .contains("uses sha256")
    );
    let mut writer = open(&disk);
    assert_eq!(finish(|| writer.load_blob(empty)).unwrap(), "");
}
