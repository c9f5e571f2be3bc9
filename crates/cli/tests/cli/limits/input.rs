// SPDX-License-Identifier: MPL-2.0
//! Files and arguments that are past a limit.

use crate::harness::{Sandbox, assert_mentions, outside};

#[test]
fn a_file_without_end_is_refused() {
    let script = "
        ulimit -v 3000000
        fails flux start -c /dev/zero true
        fails flux job submit /dev/zero
        fails flux R encode --xml=/dev/zero
        fails flux simulate /dev/zero";
    assert_mentions(&outside(script), &["64 MiB", "64 MiB", "64 MiB", "512 MiB"]);
}

#[test]
fn what_would_expand_without_end_is_refused_in_little_memory() {
    let sandbox = Sandbox::new();
    let aliases = (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
    sandbox.write(
        "aliases.yaml",
        format!("a0: &a0 [x, x]\n{}", aliases.collect::<String>()),
    );
    sandbox.write("deep.json", "[".repeat(200_000));
    let script = r#"
        ulimit -v 1000000
        fails flux job submit aliases.yaml
        fails flux job submit deep.json
        fails flux hostlist -e 'n[1-99999999999]'
        fails flux submit --cc=0-4000000000 true
        fails flux submit --requires="$(printf '(%.0s' {1..5000})a" true
        fails flux submit --requires='host:a[0-999]b[0-999]c' true
        flux jobs -an | wc -l"#;
    let causes = [
        "alias",
        "invalid jobspec",
        "too many hosts",
        "10000000",
        "nested",
        "65536 ranges",
        "\n0",
    ];
    assert_mentions(&sandbox.inside("", script), &causes);
}
