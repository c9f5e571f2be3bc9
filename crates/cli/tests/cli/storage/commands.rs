// SPDX-License-Identifier: MPL-2.0
//! `flux kvs` and `flux content`.

use crate::harness::{Sandbox, assert_mentions, configured, inside};

#[test]
fn keys_are_put_linked_copied_moved_and_removed() {
    let output = inside(
        r#"flux kvs put a.b=1 a.c.d=two empty=; flux kvs put --append a.b=23; flux kvs link a.c l
        flux kvs get --label a.b l.d; flux kvs readlink l
        flux kvs copy a z; flux kvs put a.c.d=changed; flux kvs move z.c z; flux kvs mkdir z.m; flux kvs dir -R z
        flux kvs get --treeobj z.d
        flux kvs put --treeobj again="$(flux kvs get --treeobj a)"; flux kvs ls -RF again
        flux kvs unlink -R a again; flux kvs unlink -f a l; fails flux kvs get a.b
        printf 'x\0y' | flux kvs put --raw raw=-; flux kvs get --raw raw | od -An -c | xargs"#,
    );
    let expected = r#"a.b=123
l.d=two
a.c
z.d = two
z.m.
{"data":"dHdv","type":"val","ver":1}
again:
b     c.

again.c:
d
flux-kvs: a.b: no such key
x 0 y"#;
    assert_eq!(output, expected);
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let output = inside(
        r#"flux kvs put a.b=1; flux kvs link loop loop; flux kvs copy . before; version=$(flux kvs version)
        fails flux kvs get a; fails flux kvs dir a.b; fails flux kvs get loop; fails flux kvs unlink a
        fails flux kvs put new=1 loop.x=2; fails flux kvs put $(printf %05000d 0)=1; fails flux kvs put novalue
        fails flux kvs put --treeobj 't={"ver":1,"type":"val"}'; fails flux kvs put -N nowhere k=v
        fails flux kvs copy a .; fails flux kvs move a a.inner; fails flux kvs get --at=nonsense a.b
        fails flux kvs eventlog append log name '[1]'; fails flux kvs eventlog get a.b
        fails flux kvs namespace create primary; fails flux content checkpoint update $(flux kvs getroot -b)
        fails flux kvs get new; flux kvs get a.b"#,
    );
    let causes = [
        "a is a directory",
        "not a directory",
        "too many levels",
        "not empty",
        "too many levels",
        "5000 bytes",
        "expected KEY=VALUE",
        "missing field `data`",
        "no namespace nowhere",
        "root of a namespace",
        "into itself",
        "not a blobref",
        "JSON object",
        "not an eventlog",
        "exists already",
        "job manager",
        "no such key\n1",
    ];
    assert_mentions(&output, &causes);
}

#[test]
fn snapshots_keep_the_past_and_seed_namespaces() {
    let output = inside(
        r#"root=$(flux kvs put -O k=old); flux kvs put k=new; flux kvs get --at="$root" k
        flux kvs namespace create --owner=1234 --rootref="$root" past; flux kvs namespace list | xargs | cut -d' ' -f4,7-
        FLUX_KVS_NAMESPACE=past flux kvs get k; flux kvs version -N past
        flux kvs wait -N past 1 & flux kvs put -N past --sequence k=next; wait $!
        flux kvs link -T past k via; flux kvs get via; flux kvs namespace remove past; fails flux kvs get via"#,
    );
    assert_eq!(
        output,
        "old\nprimary past 1234 0x00000000\nold\n0\n1\nnext\nflux-kvs: there is no namespace past"
    );
}

#[test]
fn every_rank_reads_its_own_writes_and_sees_every_append() {
    let script = r#"on() { flux exec -r $1 flux "${@:2}"; }
        on 2 kvs eventlog get --waitcreate --watch --count=10 log >seen & watcher=$!
        for i in $(seq 10); do on 1 kvs eventlog append log e$i; done; wait $watcher; cut -d' ' -f2 seen | xargs
        on 2 kvs put k=far; on 2 kvs get k; flux kvs get k
        flux kvs eventlog wait-event -u log e3 | grep -c '"name":"e3"'; fails flux kvs eventlog wait-event -t 1ms log never
        ref=$(echo foo | on 2 content store); echo $ref; on 1 content load $ref; on 2 content flush; on 2 getattr content.hash"#;
    let expected = "e1 e2 e3 e4 e5 e6 e7 e8 e9 e10\nfar\nfar\n1\nflux-kvs: timeout while waiting for the event never\n\
        sha256-b5bb9d8014a0f9b1d61e21e796d78dccdf1352f23cd32812f4850b878ae4944c\nfoo\nsha256";
    assert_eq!(
        Sandbox::new().inside("-s3 -Stbon.topo=kary:1 -Scontent.hash=sha256", script),
        expected
    );
}

#[test]
fn large_values_and_chunked_blobs_round_trip() {
    let output = inside(
        "head -c 5000000 /dev/urandom >big; flux kvs put --raw big=- <big
        flux kvs get --raw big | cmp - big; flux kvs get --raw --stream big | cmp - big
        flux content store --chunksize=2M <big >refs; wc -l <refs; flux content dropcache
        flux content load <refs | cmp - big; flux content load --bypass-cache $(cat refs) | cmp - big
        flux content load $(flux content store </dev/null) | wc -c; fails flux content load sha1-$(printf %040d 0)",
    );
    assert_mentions(&output, &["3\n0\n", "not in the content store"]);
}

#[test]
fn a_directory_past_maxdirent_is_stored_as_an_hdir_and_read_as_a_dir() {
    let script = r#"flux kvs put $(seq -f d.k%g=v 50); root=$(flux kvs getroot)
        flux content load $(flux kvs get --treeobj d | cut -d'"' -f4) | grep -o '"type":"hdir"'
        flux kvs dir --at="$root" d | wc -l"#;
    assert_eq!(
        configured("", "[kvs]\nmaxdirent = 8\n", script),
        "\"type\":\"hdir\"\n50"
    );
}

#[test]
fn a_move_into_itself_through_a_link_loses_nothing() {
    let output = inside(
        r#"flux kvs put m.x=1; flux kvs link m l
        fails flux kvs move m.x l.x; fails flux kvs move m l.inner; flux kvs dir -R m"#,
    );
    assert_mentions(&output, &["cannot move m.x to l.x", "cannot move m to l.inner"]);
    assert!(output.ends_with("\nm.x = 1"), "{output}");
}
