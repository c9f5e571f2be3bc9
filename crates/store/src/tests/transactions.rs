// SPDX-License-Identifier: MPL-2.0
//! Links, namespaces, guests, limits and the space that things take.

use ferroflux_format::UserId;
use ferroflux_wire::proto::kvs::{Op, Piece, Symlink, Value};
use ferroflux_wire::{Cred, Errno, Roles};

use super::*;
use crate::{MAX_KEY_DEPTH, MAX_KEY_SIZE, StoreTransaction, Versions};

fn link(key: &str, target: &str) -> Op {
    let link = Symlink {
        namespace: None,
        target: target.into(),
    };
    Op::Symlink(key.into(), link)
}

#[test]
fn links_are_followed_by_reads_and_on_the_way_to_a_write() {
    let (_, mut writer) = new_store();
    let commit = writer
        .apply(vec![link("l", "a..b."), link("m", "l"), Op::put(".m.x", "1")])
        .unwrap();
    assert_eq!(commit.touched.last().unwrap().0, "a.b.x".into());
    assert_eq!(
        [get(&writer, "a.b.x"), get(&writer, "l.x"), get(&writer, "m.x")],
        ["1", "1", "1"]
    );
}

#[test]
fn a_bad_transaction_changes_nothing() {
    let (_, mut writer) = new_store();
    let deepest = ["d"; MAX_KEY_DEPTH].join(".");
    writer
        .apply(vec![
            link("loop", "loop"),
            Op::put(&*deepest, "x"),
            Op::link_namespace("out", "other"),
        ])
        .unwrap();
    let before = (contents(writer.view(), PRIMARY), writer.log_size());
    for (op, errno) in [
        (Op::put("loop.x", ""), Errno::ELOOP),
        (Op::put("k".repeat(MAX_KEY_SIZE + 1), ""), Errno::ENAMETOOLONG),
        (Op::put(deepest + ".d", ""), Errno::ENAMETOOLONG),
        (Op::Copy("d".into(), "e.e".into()), Errno::ENAMETOOLONG),
        (Op::put("a\0b", ""), Errno::EINVAL),
        (Op::put("..", ""), Errno::EINVAL),
        (Op::Mkdir(".".into()), Errno::EINVAL),
        (Op::put("out.x", ""), Errno::EINVAL),
        (Op::append("d", ""), Errno::EISDIR),
        (Op::append("loop", ""), Errno::ENOTSUP),
        (Op::put(Key::new("other", "x"), ""), Errno::ENOTSUP),
        (Op::RemoveNamespace(PRIMARY.into()), Errno::ENOTSUP),
        (Op::CreateNamespace(PRIMARY.into(), UserId(1)), Errno::EEXIST),
    ] {
        let error = writer
            .apply(vec![Op::put("first", vec![0; 500]), op.clone()])
            .unwrap_err();
        assert_eq!(error.errno, errno, "{op:?}: {error}");
        assert_eq!((contents(writer.view(), PRIMARY), writer.log_size()), before);
    }
    assert_eq!(
        writer.view().get(&"loop".into(), OWNER).unwrap_err().errno,
        Errno::ELOOP
    );
    // The deepest tree there can be fits the stack of every walk.
    root(&mut writer);
    writer.collect().unwrap();
    assert_eq!(writer.start_check().run().unwrap().keys, 3);
}

#[test]
fn a_guest_namespace_is_linked_and_then_frozen() {
    let (disk, mut writer) = new_store();
    let output = Key::new("job-1", "output");
    writer
        .apply(vec![
            Op::CreateNamespace("job-1".into(), UserId(7)),
            Op::link_namespace("job.guest", "job-1"),
        ])
        .unwrap();
    assert_eq!(writer.apply(vec![Op::append(&output, "a")]).unwrap().version, 1);
    drop(writer);
    let mut writer = open(&disk);
    assert_eq!(get(&writer, "job.guest.output"), "a");
    let commit = writer
        .apply(vec![
            Op::append(&output, "b"),
            Op::Freeze("job-1".into(), "job.guest".into()),
        ])
        .unwrap();
    assert_eq!((commit.removed, commit.version), (vec!["job-1".into()], 2));
    assert_eq!(get(&writer, "job.guest.output"), "ab");
    assert_eq!(writer.view().get(&output, OWNER).unwrap_err().errno, Errno::ENOTSUP);
}

#[test]
fn a_guest_has_only_plain_keys_in_their_own_namespace() {
    let (_, mut writer) = new_store();
    let (guest, mine) = (
        Cred {
            userid: UserId(7),
            roles: Roles::USER,
        },
        |path| Key::new("mine", path),
    );
    let create = |name: &str, owner| Op::CreateNamespace(name.into(), UserId(owner));
    writer
        .apply(vec![
            create("mine", 7),
            create("theirs", 8),
            Op::put("secret", "s"),
            Op::link_namespace(mine("up"), PRIMARY),
        ])
        .unwrap();
    let mut attempt = |op| {
        writer
            .commit(&[StoreTransaction::new(vec![op], guest)], Versions::Each)
            .remove(0)
            .map(drop)
    };
    assert_eq!(attempt(Op::put(mine("k"), "v")), Ok(()));
    for op in [
        Op::put("k", "v"),
        Op::unlink(Key::new("theirs", "k")),
        Op::link_namespace(mine("l"), PRIMARY),
        Op::Copy("secret".into(), mine("copy")),
        Op::RemoveNamespace("mine".into()),
        create("new", 7),
    ] {
        assert_eq!(attempt(op).unwrap_err().errno, Errno::EPERM);
    }
    assert_eq!(writer.view().get(&mine("k"), guest).unwrap(), "v");
    for key in ["secret".into(), "missing".into(), mine("up.secret")] {
        assert_eq!(writer.view().get(&key, guest).unwrap_err().errno, Errno::EPERM);
    }
    let nobody = Cred {
        userid: UserId::UNKNOWN,
        roles: Roles::USER,
    };
    assert_eq!(
        writer.view().get(&"secret".into(), nobody).unwrap_err().errno,
        Errno::EPERM
    );
}

#[test]
fn a_repeated_environment_is_written_once_and_stays_shared() {
    let (_, mut writer) = new_store();
    let environment = "E".repeat(90);
    let put = |job| {
        Op::put(
            format!("job.{job}"),
            Value::from_iter([Piece::shared(environment.clone()), Piece::plain("!")]),
        )
    };
    // The piece is first staged by a transaction that fails.
    writer.apply(vec![put(0), Op::unlink(".")]).unwrap_err();
    for job in 0..30 {
        writer.apply(vec![put(job)]).unwrap();
    }
    writer.collect().unwrap();
    assert_eq!(get(&writer, "job.29"), environment.clone() + "!");
    assert!(writer.log_size() < 30 * 60, "{}", writer.log_size());
}

#[test]
fn a_start_gives_back_the_space_of_what_was_removed() {
    let (disk, mut writer) = new_store();
    writer
        .apply(vec![Op::put("big", vec![1; 1 << 21]), Op::put("small", "kept")])
        .unwrap();
    let full = writer.log_size();
    writer.clean_up_at_start(|_| false);
    assert_eq!(writer.log_size(), full);
    writer
        .apply(vec![
            Op::unlink("big"),
            Op::CreateNamespace("leftover".into(), UserId(1)),
        ])
        .unwrap();
    drop(writer);
    let mut writer = open(&disk);
    writer.clean_up_at_start(|name| name == "leftover");
    // Most of what is left is the empty catalog.
    assert!(writer.disk_size().unwrap() < 32_000);
    assert_eq!(
        (get(&writer, "small"), writer.view().namespaces().len()),
        ("kept".into(), 1)
    );
}

#[test]
fn a_move_takes_a_key_with_all_below_it_and_passes_over_one_that_is_absent() {
    let (_, mut writer) = new_store();
    writer.apply(vec![Op::put("a.b", "1")]).unwrap();
    let moves = [("a", "x.a"), ("a", "x.a"), ("x.a.b.c", "y")];
    writer
        .apply(moves.map(|(from, to)| Op::Move(from.into(), to.into())).into())
        .unwrap();
    assert_eq!(writer.view().get(&"x.a.b".into(), OWNER).unwrap(), "1");
    for key in ["a", "y"] {
        assert_eq!(writer.view().get(&key.into(), OWNER).unwrap_err().errno, Errno::ENOENT);
    }
}

#[test]
fn a_move_of_a_link_to_a_namespace_freezes_that_namespace() {
    let (_, mut writer) = new_store();
    let create = Op::CreateNamespace("job".into(), OWNER.userid);
    writer
        .apply(vec![
            create,
            Op::put(Key::new("job", "output"), "1"),
            Op::link_namespace("guest", "job"),
        ])
        .unwrap();
    writer
        .apply(vec![Op::Move("guest".into(), "old.guest".into())])
        .unwrap();
    assert_eq!(writer.view().get(&"old.guest.output".into(), OWNER).unwrap(), "1");
    assert!(writer.view().namespace("job", OWNER).is_err());
    assert_eq!(
        writer.view().get(&"guest".into(), OWNER).unwrap_err().errno,
        Errno::ENOENT
    );
}
