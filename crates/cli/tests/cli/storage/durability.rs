// SPDX-License-Identifier: MPL-2.0
//! Restarts, dumps, garbage collection and damage.

use crate::harness::{Sandbox, assert_mentions, inside, outside};

#[test]
fn an_answered_commit_survives_a_killed_broker() {
    let output = outside(
        "start() { flux start -Sstatedir=state \"$@\"; }
        start sh -c 'flux kvs namespace create n; flux kvs put -N n k=kept; flux kvs getroot -N n >root
            kill -9 $(flux getattr broker.pid)' || true
        start flux kvs get -N n k; start flux kvs get --at=\"$(cat root)\" k
        start bash -c 'fails flux fsck --statedir=state'",
    );
    assert_mentions(&output, &["kept\nkept\n", "another broker is using"]);
}

#[test]
fn a_dump_carries_keys_and_jobs_to_a_new_instance() {
    let output = outside(
        "flux start -Scontent.dump=all.tgz sh -c 'flux kvs put a.b=dumped; flux run --job-name=old echo out >/dev/null'
        flux start -Scontent.restore=all.tgz sh -c 'flux kvs get a.b; flux jobs -ano {name}; flux job attach $(flux job last)'
        tar xOf all.tgz a/b; echo
        flux start -Sstatedir=state -Scontent.restore=auto -Scontent.dump=auto flux kvs put k=auto
        rm -r state/store; flux start -Sstatedir=state -Scontent.restore=auto flux kvs get k; ls state/dump | grep -c RESTORE || true
        fails flux start -Scontent.dump=all.zip true; fails flux start -Scontent.restore=missing.tgz true",
    );
    assert_mentions(
        &output,
        &["dumped\nold\nout\ndumped\nauto\n0\n", "must end in .tar", "missing.tgz"],
    );
}

#[test]
fn a_restore_is_whole_or_nothing() {
    let output = inside(
        "flux kvs put a.small=1 a.large=$(printf %0999d 0); flux kvs link a l; flux dump -q all.tar
        flux dump -q - | flux restore --key=copy --size-limit=900 - 2>&1 | grep a.large; flux kvs get copy.a.small
        head -c 2000 all.tar | fails flux restore --key=copy -; flux kvs readlink copy.l
        eventually '! flux kvs namespace list | grep scratch'
        fails flux restore --checkpoint all.tar; fails flux restore --key=. all.tar",
    );
    assert_mentions(
        &output,
        &["999 bytes\n1\n", "damaged", "\na\n", "job manager", "names the root"],
    );
}

#[test]
fn space_comes_back_with_gc_and_at_a_restart() {
    let script = r#"size() { du -sb state/store | cut -f1; }
        litter() { head -c 3000000 /dev/urandom | flux kvs put --raw big=-; flux kvs put big=small; test $(size) -gt 3000000; }
        flux kvs get --watch --waitcreate --append --count=2 log >seen & watcher=$!
        flux kvs put --append log=before; eventually 'test -s seen'
        litter; flux gc >/dev/null; test $(size) -lt 500000
        flux kvs put --append log=after; wait $watcher; xargs <seen; flux fsck -q; litter"#;
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.inside("-Sstatedir=state", script), "before after");
    assert_eq!(
        sandbox.inside(
            "-Sstatedir=state",
            "test $(du -sb state/store | cut -f1) -lt 500000; flux kvs get big"
        ),
        "small"
    );
}

#[test]
fn a_damaged_store_is_named_dumped_and_repaired() {
    let output = outside(
        r#"flux start -Sstatedir=state flux kvs put rotten=$(printf 'R%.0s' $(seq 99)) sound=kept
        sed -i s/RRRRRRRR/RRRRxRRR/ state/store/*.log; sum=$(cat state/store/* | cksum)
        fails flux start -Sstatedir=state true; fails flux fsck --statedir=state; fails flux dump --statedir=state d.tar
        flux dump -q --statedir=state --ignore-failed-read - | tar t | grep -E 'sound|rotten'
        test "$sum" = "$(cat state/store/* | cksum)"; test ! -e d.tar
        fails flux fsck --statedir=state --repair; flux start -Sstatedir=state sh -c 'flux fsck -q && flux kvs get sound'"#,
    );
    assert_mentions(
        &output,
        &[
            "flux fsck",
            "key rotten:",
            "--ignore-failed-read",
            "\nsound\n",
            "used again\nkept",
        ],
    );
}

#[test]
fn fsck_walks_a_snapshot_and_names_what_dangles() {
    let output = inside(
        r#"flux kvs namespace create n; flux fsck --verbose --rootref=$(flux kvs put -N n --blobref a.b=1 empty=) 2>&1
        dangling='{"ver":1,"type":"valref","data":["sha1-'$(printf %040d 0)'"]}'
        fails flux fsck --rootref=$(echo '{"ver":1,"type":"dir","data":{"lost":'$dangling'}}' | flux content store)"#,
    );
    assert_mentions(
        &output,
        &["a.b\nempty\n2 keys", "key lost:", "not in the content store"],
    );
}

#[test]
fn the_state_of_flux_core_is_not_mistaken_for_none() {
    let output = outside("mkdir state; touch state/content.sqlite; fails flux start -Sstatedir=state true");
    assert_mentions(&output, &["state of flux-core", "content.restore"]);
}

#[test]
#[ignore = "needs flux-core, with the path of its flux in FERROFLUX_PEER"]
fn our_commands_and_brokers_work_with_the_peers() {
    let peer = std::env::var("FERROFLUX_PEER").unwrap();
    let script = r#"kvs() { "$command" kvs "$@"; }; command=$1
        kvs namespace create n; export FLUX_KVS_NAMESPACE=n
        kvs put a.b=1; kvs put --append a.b=2; kvs link a l; kvs copy a z; kvs move z.b z.c; kvs mkdir m
        kvs dir -R; kvs get --watch --append --count=2 l.b; kvs getroot; kvs wait 1; kvs namespace remove n"#;
    let sandbox = Sandbox::new();
    sandbox.write("script", script);
    let run = |broker: &str, command: &str| {
        sandbox.outside(&format!(
            "FLUX_URI_RESOLVE_LOCAL=t {broker} start bash -e script {command}"
        ))
    };
    let output = run("flux", &peer);
    assert_mentions(&output, &["a.b = 12\nl -> a\nm.\nz.c = 12\n1\n2\n", "dirref"]);
    assert_eq!(run(&peer, env!("CARGO_BIN_EXE_flux")), output);
}

#[test]
#[ignore = "needs flux-core, with the path of its flux in FERROFLUX_PEER"]
fn dumps_go_both_ways_with_the_peer() {
    let peer = std::env::var("FERROFLUX_PEER").unwrap();
    let output = outside(&format!(
        r#"ours=$(command -v flux); theirs() {{ FLUX_URI_RESOLVE_LOCAL=t {peer} "$@"; }}
        theirs start -Scontent.dump=$PWD/theirs.tgz sh -c 'flux run --job-name=first echo one; flux kvs link -T n a.b l' >/dev/null
        show='flux jobs -ano "{{name}} {{status}}"; flux job attach $(flux jobs -ano {{id}} | head -1); flux kvs readlink l'
        $ours start -Scontent.restore=theirs.tgz -Scontent.dump=ours.tgz sh -c "$show; flux run --job-name=second echo two >/dev/null"
        theirs start -Scontent.restore=$PWD/ours.tgz sh -c "$show; $ours dump -q - | tar t | grep -x l""#
    ));
    assert_mentions(
        &output,
        &[
            "first COMPLETED\none\nn::a.b",
            "second COMPLETED\nfirst COMPLETED\ntwo\nn::a.b\nl",
        ],
    );
}

#[test]
fn the_store_cannot_be_taken_from_under_a_running_instance() {
    let script = r#"
        flux start flux dump -q old.tar
        flux start -Scontent.restore=old.tar bash -ec '
            flux kvs put new=kept; fails flux module reload kvs; fails flux module remove kvs; flux kvs get new'"#;
    assert_mentions(&outside(script), &["kvs stays loaded", "kvs stays loaded", "kept"]);
}

#[test]
fn a_key_that_no_restore_would_take_is_kept_out_of_a_dump() {
    let script = r#"
        flux run flux kvs put $(printf 'x%.0s' $(seq 4090))=1; flux kvs put short=kept
        fails flux dump all.tar; flux dump -q --ignore-failed-read all.tar
        flux restore -q --key=old all.tar; flux kvs get old.short"#;
    assert_mentions(&inside(script), &[".guest.xxx", "over 4096 bytes", "kept"]);
}

#[test]
fn a_catalog_that_a_full_disk_left_empty_is_not_written_by_a_reader() {
    let script = r#"
        flux start -Sstatedir=state flux kvs put k=kept; catalog=$(echo state/store/*catalog.sqlite); : >$catalog
        flux fsck -q --statedir=state; flux dump -q --statedir=state all.tar; wc -c <$catalog
        flux start -Sstatedir=state flux kvs get k"#;
    assert_eq!(outside(script), "0\nkept");
}

#[test]
fn a_record_that_is_replaced_by_a_directory_fails_only_its_job() {
    let script = r#"
        id=$(flux submit --urgency=hold true); flux kvs mkdir $(flux job id --to=kvs $id).eventlog ferroflux.job-manager.ledger
        flux job urgency $id 1 >/dev/null; flux run echo others run; flux queue drain; field $id exception.note"#;
    let sandbox = Sandbox::new();
    assert_mentions(
        &sandbox.inside("-Sstatedir=state", script),
        &["others run", "eventlog was replaced"],
    );
    assert_eq!(
        sandbox.inside("-Sstatedir=state", "flux job attach $(flux job last)"),
        "others run"
    );
}

#[test]
fn a_job_may_write_only_keys_that_fit_in_its_record() {
    let script = r#"deep() { seq -s. $1; }
        flux run bash -ec "flux kvs put $(deep 120)=kept; fails flux kvs put $(deep 121)=1; fails flux kvs copy 1 a.1"
        event $(flux job last) clean; flux job info $(flux job last) guest.$(deep 120)"#;
    assert_mentions(&inside(script), &["only 120 deep", "only 120 deep", "kept"]);
}

#[test]
fn a_torn_end_is_dropped_and_what_is_refused_is_untouched() {
    let output = outside(
        r#"start() { flux start -Sstatedir=$PWD/state "$@"; }; sum() { cat state/store/* | cksum; }
        start sh -c 'flux kvs put k=kept; flux kvs put torn=$(printf %0999d 0); kill -9 $(flux getattr broker.pid)' || true
        truncate -s -500 state/store/*.log; start bash -ec 'flux kvs get k; fails flux kvs get torn'
        start bash -ec 'before=$(cat state/store/* | cksum); fails env -u FLUX_URI flux start -Sstatedir=$PWD/state true
            fails env -u FLUX_URI flux start -Sstatedir=$PWD/state -Srundir=$PWD/other true
            test "$before" = "$(cat state/store/* | cksum)"; flux run echo first'
        sed -i 's/"format":1/"format":2/' state/store/manifest.json; before=$(sum)
        fails flux start -Sstatedir=state true; fails flux fsck --statedir=state --repair; test "$before" = "$(sum)""#,
    );
    assert_mentions(
        &output,
        &[
            "kept\n",
            "no such key",
            "another broker",
            "another broker",
            "first",
            "format 2",
            "format 2",
        ],
    );
}

#[test]
fn damage_early_in_a_long_log_ends_the_instance_and_spares_its_jobs() {
    // The empty file begins a second segment, and a start verifies only that one if it has 256 MiB.
    let script = r#"start() { flux start -Sstatedir=state "$@"; }
        start flux kvs put rotten=$(printf 'R%.0s' $(seq 99)) sound=kept
        first=$(echo state/store/*.log); touch state/store/000000-$(printf %012x $(wc -c <$first)).log
        start bash -ec 'for n in $(seq 9); do head -c 30M /dev/zero | flux kvs put --raw big$n=-; done'
        at=$(grep -abom1 RRRRRRRR $first | head -1 | cut -d: -f1); printf x | dd of=$first bs=1 seek=$at conv=notrunc status=none
        start bash -ec 'flux submit sh -c "until test -e go; do sleep 0.02; done; echo spared" >job; sleep inf' 2>&1 || echo ended $?
        fails flux start -Sstatedir=state true; fails flux fsck --statedir=state --repair; touch go
        start sh -c 'flux kvs get sound; test ! -s job || flux job attach $(cat job)'; test ! -e state/store/damaged"#;
    assert_mentions(
        &outside(script),
        &["flux fsck", "ended 1", "flux fsck", "key rotten:", "\nkept"],
    );
}
