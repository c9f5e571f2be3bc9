// SPDX-License-Identifier: MPL-2.0
//! `flux R`, and `flux resource graph` on files.

use crate::harness::{assert_mentions, outside};

#[test]
fn a_set_is_encoded_as_rfc_20_has_it() {
    let written = outside("flux R encode -r 3-4 -c 0-7 -g 0 -H 'n[1-2]' -p fast:4 | flux R set-property all");
    let expected = r#"{"version":1,"execution":{"R_lite":[{"rank":"3-4","children":{"core":"0-7","gpu":"0"}}],"#
        .to_owned()
        + r#""starttime":0.0,"expiration":0.0,"nodelist":["n[1-2]"],"properties":{"all":"3-4","fast":"4"}}}"#;
    assert_eq!(written, expected);
}

#[test]
fn sets_are_combined_and_filtered() {
    let script = "
        flux R encode -H 'n[0-3]' -c 0-7 -p ssd:1-2 >a; flux R encode -r 3-4 -H 'n[3-4]' -c 6-9 >b
        cat a b | flux R diff | flux R decode -s
        cat a b | flux R intersect | flux R decode -s
        cat a b | flux R decode -nr -c core
        flux R remap <b | flux R rerank n4,n3 | flux R decode -sn
        flux R decode -p ^ssd -x 0 -r <a
        cat a b | fails flux R append";
    let expected = "rank[0-2]/core[0-7] rank3/core[0-5]\nrank3/core[6-7]\nn[0-4]\n0-4\n38\nrank[0-1]/core[0-3]\nn[4,3]\n3\n\
                    flux-R: the sets overlap in rank3/core[6-7]";
    assert_eq!(outside(script), expected);
}

#[test]
fn verify_fails_only_on_what_is_missing() {
    let script = "
        against() { (flux R encode -H 'n[0-1]' -c 0-3; flux R encode -r 1 -H n1 -c $1) | flux R verify; }
        against 0-3; against 0-4 2>&1; fails against 0-1";
    assert_eq!(
        outside(script),
        "flux-R: rank 1: extra resources: core4\nflux-R: rank 1: missing resources: core[2-3]"
    );
}

#[test]
fn bad_input_is_refused_with_its_place() {
    let script = r#"
        fails flux R decode </dev/null
        (flux R encode; echo '{"version":1,"execution":{"R_lite":[{"rank":"x"}]}}') | fails flux R decode
        fails flux R encode -r 0-3 -H a
        fails flux R encode -r 0-4000000000
        fails flux R encode -p x:9
        fails flux R encode --xml missing.xml"#;
    let causes = [
        "found 0",
        "document 2: execution.R_lite[0].rank",
        "1 hosts for 4 ranks",
        "at most",
        "rank 9",
        "missing.xml",
    ];
    assert_mentions(&outside(script), &causes);
}

#[test]
fn a_file_as_windows_saves_it_is_read() {
    assert_eq!(
        outside(r"(printf '\xef\xbb\xbf'; flux R encode -H a | sed 's/$/\r/') | flux R decode -n"),
        "a"
    );
}

#[test]
fn a_configuration_with_memory_becomes_a_graph() {
    let script = r#"
        echo 'resource.config = [{hosts = "n[0-2]", cores = "0-3", memory = "8G"}]' >conf.toml
        flux R parse-config conf.toml >R.json
        echo 'resource.path = "R.json"' >conf.toml; flux R parse-config conf.toml | cmp - R.json
        flux resource graph --from R.json -i 'n[1-2]' -o jgf >graph.json
        flux resource graph --from graph.json"#;
    assert_eq!(
        outside(script),
        "cluster0\n└─ n[1-2]\n   ├─ core[0-3]\n   └─ memory0  (8G)"
    );
}
