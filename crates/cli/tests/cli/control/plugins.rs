// SPDX-License-Identifier: MPL-2.0
//! Plug-in programs, through the example that ships.

use std::path::Path;

use super::on_nodes;
use crate::harness::assert_mentions;

/// The configuration that runs the example, with its process id in the file `pid`.
fn site() -> String {
    let example = Path::new(env!("CARGO_BIN_EXE_flux")).with_file_name("examples/site_policy");
    assert!(example.exists(), "run `cargo build --examples` first");
    let command = format!(r#"["sh", "-c", "echo $$ >$SANDBOX/pid; exec $0", {example:?}]"#);
    format!("[[job-manager.plugins]]\nname = 'site'\ncommand = {command}\n")
}

#[test]
fn a_plugin_validates_submissions_and_updates_and_orders_jobs() {
    let script = r#"
        flux queue stop --quiet; fails flux submit true
        for minutes in 30 10 20; do flux submit -t $minutes sh -c "echo $minutes >>order"; done >ids
        fails flux update $(head -1 ids) duration=inf; flux update $(head -1 ids) duration=5m
        flux job wait-event -qc2 $(head -1 ids) priority; event $(tail -1 ids) priority
        flux queue start --quiet; flux queue drain; xargs <order"#;
    assert_mentions(
        &on_nodes(1, &site(), script),
        &["wants a time limit", "wants a time limit", "30 10 20"],
    );
}

#[test]
fn a_plugin_is_asked_before_a_job_grows() {
    let script = r#"
        sed '/job-manager.plugins/,$d' instance.toml | flux config load
        endless=$(flux submit -N1 sleep 300); timed=$(flux submit -N1 -t 5m sleep 300); event $endless start; event $timed start
        flux config load instance.toml; eventually 'flux run -t 1m true'
        fails flux job grow $endless -N1; flux job grow $timed -N1"#;
    assert_mentions(&on_nodes(3, &site(), script), &["wants a time limit: add -t\nn2"]);
}

#[test]
fn a_plugin_that_is_removed_or_replaced_has_ended_when_the_load_returns() {
    let script = r#"
        sed '/job-manager.plugins/,$d' instance.toml >without.toml
        flux config load without.toml; flux run true
        flux config load instance.toml; first=$(cat pid); sed -i 's/; exec/;  exec/' instance.toml
        flux config load instance.toml; fails flux run true
        flux config load without.toml; kill -0 $first $(cat pid) 2>/dev/null || echo ended"#;
    assert_mentions(&on_nodes(1, &site(), script), &["wants a time limit", "\nended"]);
}

#[test]
fn a_dependency_outlives_its_plugin_and_the_job_manager() {
    let script = r#"
        id=$(flux submit -t 1m --dependency=file:$PWD/input true)
        bad=$(flux submit -t 1m --dependency=file:input true); results $bad; field $bad exception.note
        first=$(cat pid); kill -9 $first; eventually "test \$(cat pid) != $first"; eventually 'flux run -t 1m true'
        flux module reload job-manager; flux run -t 1m true; field $id state
        touch input; results $id"#;
    assert_mentions(
        &on_nodes(1, &site(), script),
        &["FAILED\n", "must be absolute\nDEPEND\nCOMPLETED"],
    );
}

#[test]
fn no_job_is_taken_while_a_configured_plugin_fails() {
    let config = "[[job-manager.plugins]]\nname = 'site'\ncommand = ['sh', '-c', 'echo no database >&2; exit 3']";
    let script = r#"
        fails flux submit true
        sed '/job-manager.plugins/,$d' instance.toml | flux config load; flux run echo free"#;
    assert_mentions(
        &on_nodes(1, config, script),
        &["plug-in site exited with exit code 3: no database\nfree"],
    );
}
