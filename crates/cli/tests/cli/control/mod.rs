// SPDX-License-Identifier: MPL-2.0
//! The job manager, through the commands that act on jobs and queues.

mod arrays;
mod dependencies;
mod hooks;
mod inspect;
mod jobs;
mod lifetime;
mod planning;
mod plugins;
mod queue_changes;
mod queues;
mod resize;
mod size_limits;

use crate::harness::configured;

/// Shell functions for these tests, besides the harness's own.
const FUNCTIONS: &str = r#"
events() { flux job eventlog "$1" | cut -d' ' -f2 | xargs; }
results() { for id; do event "$id" clean; field "$id" result; done | xargs; }
gate='while test ! -e "$0"; do sleep 0.02; done'
"#;

/// Runs a script on `count` nodes of one core each, named n0, n1 and so on.
#[track_caller]
fn on_nodes(count: usize, config: &str, script: &str) -> String {
    let hosts = format!("n[0-{}]", count - 1);
    let resources = format!("[resource]\nnoverify = true\n[[resource.config]]\nhosts = '{hosts}'\ncores = '0'\n");
    configured(
        &format!("-s{count} --test-hosts={hosts}"),
        &format!("{resources}{config}"),
        &format!("{FUNCTIONS}{script}"),
    )
}
