// SPDX-License-Identifier: MPL-2.0
//! Watches, waiting reads and guests, through the client library.

use ferroflux_client::kvs::{LookupFlags as Flags, PRIMARY, Transaction, TreeObject, Watch};
use ferroflux_client::{Client, Errno, Error, Message, Target};
use ferroflux_format::UserId;
use ferroflux_wire::proto::kvs::{self, Apply, Key, Op, Read, ReadCancel};
use ferroflux_wire::proto::{content, module};
use ferroflux_wire::{Cred, Matchtag, Roles, Rpc};

use crate::harness::Instance;

fn apply(flux: &mut Client, ops: impl IntoIterator<Item = Op>) {
    flux.call(&Apply {
        ops: ops.into_iter().collect(),
    })
    .unwrap();
}

/// The values that a watch yields, and the error that ends it.
fn drain(flux: &mut Client, mut watch: Watch) -> (Vec<String>, Errno) {
    let mut values = Vec::new();
    loop {
        match watch.next(flux) {
            Ok(Some(bytes)) => values.push(String::from_utf8(bytes.into()).unwrap()),
            Ok(None) => return (values, Errno::ENODATA),
            Err(error) => return (values, error.errno),
        }
    }
}

#[test]
fn each_flag_of_a_watch_picks_its_versions() {
    let instance = Instance::start("-Sstatedir=state");
    let flux = &mut instance.client();
    let watch = Flags::WATCH | Flags::WAITCREATE;
    let cases = [
        (watch, "1 1 12 3", Errno::ENOENT),
        (watch | Flags::UNIQ, "1 12 3", Errno::ENOENT),
        (watch | Flags::FULL, "1 12 3", Errno::ENOENT),
        (watch | Flags::APPEND, "1", Errno::EINVAL),
        (Flags::WAITCREATE, "1", Errno::ENODATA),
        (Flags::WATCH, "", Errno::ENOENT),
        (watch | Flags::STREAM, "", Errno::EINVAL),
    ];
    let watches = cases.map(|(flags, ..)| flux.kvs().watch("dir.k", flags).unwrap());
    // These are sent at once, so that several share a sync.
    let changes = [
        Op::put("dir.k", "1"),
        Op::put("dir.k", "1"),
        Op::append("dir.k", "2"),
        Op::put("other.k", "3"),
        Op::put("dir.kk", "beside"),
        Op::Copy("other".into(), "dir".into()),
        Op::unlink("dir"),
    ];
    for op in changes {
        _ = flux.queue(&Apply { ops: vec![op] }).unwrap();
    }
    flux.flush().unwrap();
    for (watch, (flags, values, errno)) in watches.into_iter().zip(cases) {
        let (seen, end) = drain(flux, watch);
        assert_eq!((&*seen.join(" "), end), (values, errno), "{flags:?}");
    }
}

#[test]
fn a_slow_watcher_gets_every_append_even_after_the_namespace_is_frozen() {
    let instance = Instance::start("");
    let (flux, slow) = (&mut instance.client(), &mut instance.client());
    let line = |number: usize| format!("{number:05000}");
    let append = |number| Op::append(Key::new("job-1", "output"), line(number));
    apply(
        flux,
        [
            Op::CreateNamespace("job-1".into(), UserId(7)),
            Op::link_namespace("j.guest", "job-1"),
            append(0),
        ],
    );
    let mut watch = slow
        .kvs()
        .watch("j.guest.output", Flags::WATCH | Flags::APPEND | Flags::INITIAL_SENTINEL)
        .unwrap();
    assert_eq!(
        [watch.next(slow).unwrap().unwrap(), watch.next(slow).unwrap().unwrap()],
        [line(0), String::new()]
    );
    for hundreds in 0..10 {
        apply(flux, (1..=100).map(|rest| append(hundreds * 100 + rest)));
    }
    apply(flux, [append(1001), Op::Freeze("job-1".into(), "j.guest".into())]);
    flux.call(&kvs::Collect).unwrap();
    assert!(drain(slow, watch) == ((1..=1001).map(line).collect(), Errno::ENOTSUP));
}

#[test]
fn a_directory_can_be_watched() {
    let instance = Instance::start("");
    let flux = &mut instance.client();
    let mut watch = flux
        .kvs()
        .watch("dir", Flags::WATCH | Flags::WAITCREATE | Flags::READDIR)
        .unwrap();
    for (key, size) in [("dir.a", 1), ("dir.b.c", 2), ("dir.b.d", 2)] {
        flux.kvs().put(key, "v").unwrap();
        assert!(matches!(watch.next_object(flux, None), Ok(Some(TreeObject::Dir(entries))) if entries.len() == size));
    }
    watch.cancel(flux).unwrap();
}

#[test]
fn a_waiting_read_follows_a_link_that_is_made_later_and_ends_with_its_key() {
    let instance = Instance::start("");
    let flux = &mut instance.client();
    let wait = |flux: &mut Client, key: &str, offset| flux.send(&Read::range(key, offset, 2).waiting()).unwrap();
    let [first, purged, canceled] = ["j.guest.output", "k.missing", "never"].map(|key| wait(flux, key, 0));
    apply(
        flux,
        [
            Op::CreateNamespace("job-1".into(), UserId(7)),
            Op::link_namespace("j.guest", "job-1"),
        ],
    );
    apply(flux, [Op::append(Key::new("job-1", "output"), "abc")]);
    assert_eq!(
        flux.wait(&first),
        Ok(kvs::KvsData {
            bytes: "ab".into(),
            size: 3
        })
    );
    let frozen = wait(flux, "j.guest.output", 3);
    apply(
        flux,
        [Op::Freeze("job-1".into(), "j.guest".into()), Op::Prune("k".into())],
    );
    flux.send(&ReadCancel {
        matchtag: canceled.tag(),
    })
    .unwrap();
    let ends = [frozen, purged, canceled].map(|read| flux.wait(&read).unwrap_err().errno);
    assert_eq!(ends, [Errno::ENOTSUP, Errno::ENOENT, Errno::ECANCELED]);
}

#[test]
fn the_watches_of_a_client_go_with_it() {
    let instance = Instance::start("");
    let watchers = |flux: &mut Client| {
        let stats = flux.send_to_service(Target::Any, "kvs", &module::StatsGet).unwrap();
        flux.wait(&stats).unwrap()["watchers"].clone()
    };
    let mut leaver = instance.client();
    leaver.kvs().watch("never", Flags::WAITCREATE).unwrap();
    assert_eq!(watchers(&mut leaver), 1);
    drop(leaver);
    let stayer = &mut instance.client();
    while watchers(stayer) != 0 {}
}

/// The owner may send a request in another's name.
fn as_guest<R: Rpc>(flux: &mut Client, request: R) -> Result<R::Reply, Error> {
    let mut message = Message::request(request, Target::Any, Matchtag(9999));
    message.cred = Cred {
        userid: UserId(54321),
        roles: Roles::USER,
    };
    flux.send_message(&message)?;
    flux.recv()?.into_result()
}

#[test]
fn a_guest_reaches_only_their_own_namespace() {
    let instance = Instance::start("");
    let flux = &mut instance.client();
    flux.create_namespace("mine", Some(UserId(54321)), None).unwrap();
    let rootref = flux
        .kvs()
        .commit_and_hash(Transaction::new().put("secret", "s"))
        .unwrap()
        .rootref;
    let commit = |dirent| {
        let ops = vec![kvs::CommitOp {
            key: "k".into(),
            flags: 0,
            dirent: Some(dirent),
        }];
        kvs::ClassicCommit {
            namespace: "mine".into(),
            flags: 0,
            ops,
        }
    };
    assert_eq!(as_guest(flux, commit(TreeObject::Val("v".into()))).unwrap().rootseq, 1);
    assert_eq!(as_guest(flux, Read::all(Key::new("mine", "k"))).unwrap().bytes, "v");
    let rootdir = Some(TreeObject::Dirref(rootref));
    let refusals = [
        as_guest(flux, commit(TreeObject::Dirref(rootref))).err(),
        as_guest(
            flux,
            kvs::ClassicLookup {
                key: "secret".into(),
                namespace: None,
                flags: Flags::VALUE,
                rootdir,
            },
        )
        .err(),
        as_guest(
            flux,
            kvs::ClassicWatch {
                key: "secret".into(),
                namespace: PRIMARY.into(),
                flags: Flags::WAITCREATE,
            },
        )
        .err(),
        as_guest(
            flux,
            kvs::GetRoot {
                namespace: PRIMARY.into(),
            },
        )
        .err(),
        as_guest(
            flux,
            kvs::Version {
                namespace: PRIMARY.into(),
                at_least: 0,
            },
        )
        .err(),
        as_guest(flux, kvs::ListDirectory { key: ".".into() }).err(),
        as_guest(flux, kvs::Export).err(),
        as_guest(flux, content::Load(rootref)).err(),
        as_guest(flux, content::BackingLoad(rootref)).err(),
    ];
    assert_eq!(
        refusals.map(|error| error.map(|error| error.errno)),
        [Some(Errno::EPERM); 9]
    );
}
