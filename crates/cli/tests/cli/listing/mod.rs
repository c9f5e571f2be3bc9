// SPDX-License-Identifier: MPL-2.0
//! Listing jobs and reading their records.

mod history;
mod jobs;
mod peer;
mod records;
mod search;
mod top;
mod topics;
mod views;

/// Shell functions for these tests: `held` submits a job that waits, and `ended` one that is then waited for.
const HELPERS: &str = r#"
held() { flux submit --urgency=hold "$@"; }
ended() { local id; id=$(flux submit "$@"); event $id clean; echo $id; }
"#;

#[track_caller]
fn inside(script: &str) -> String {
    crate::harness::inside(&format!("{HELPERS}{script}"))
}

/// Runs a script on four hosts, `n0` to `n3`, with one core each and this further configuration.
#[track_caller]
fn on_four_hosts(config: &str, script: &str) -> String {
    let hosts = "[resource]\nnoverify = true\n[[resource.config]]\nhosts = \"n[0-3]\"\ncores = \"0\"\n";
    crate::harness::configured(
        "-s4 --test-hosts=n[0-3]",
        &format!("{hosts}{config}"),
        &format!("{HELPERS}{script}"),
    )
}
