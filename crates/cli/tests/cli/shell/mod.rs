// SPDX-License-Identifier: MPL-2.0
//! The execution service, the relays and the shell hosts, through the jobs that they run.

mod address;
mod ending;
mod exit_timeout;
mod faults;
mod foreign;
mod gpu_fractions;
mod isolation;
mod node_environment;
mod resize;
mod stdio;
mod tasks;
mod use_cases;
mod warning;

use crate::harness::configured;

/// Functions for the scripts of this area.
///
/// - `gone PID` waits until a process has ended.
/// - `written FILE…` waits until files have something in them.
/// - `exception ID` prints the type, severity and note of a job's first exception.
/// - `code COMMAND…` prints the exit code of a command.
const FUNCTIONS: &str = r#"
gone() { eventually "! grep -qs '^State:.[RSDT]' /proc/$1/status"; }
written() { for file; do eventually "test -s $file"; done; }
exception() { event "$1" exception; flux job eventlog "$1" | grep -m1 ' exception '; }
code() { "$@" >/dev/null 2>&1 && echo 0 || echo $?; }
"#;

/// Runs a script on the brokers `n0`, `n1` and so on, in a binary tree. Each offers four cores and two GPUs.
#[track_caller]
fn cluster(size: u32, script: &str) -> String {
    cluster_with(size, "", script)
}

/// Like [`cluster`], with some lines for the table `[exec]`.
#[track_caller]
fn cluster_with(size: u32, exec: &str, script: &str) -> String {
    let hosts = format!("n[0-{}]", size - 1);
    let node = format!("hosts = '{hosts}'\ncores = '0-3'\ngpus = '0-1'");
    let config = format!("[exec]\n{exec}\n[resource]\nnoverify = true\n[[resource.config]]\n{node}\n");
    let options = format!("-s{size} --test-hosts='{hosts}' --test-exit-mode=leader -Stbon.topo=kary:2");
    // The cores are made up, so there is nothing to bind to.
    let unbound = r#"run() { flux run -o cpu-affinity=off "$@"; }; submit() { flux submit -o cpu-affinity=off "$@"; }"#;
    configured(&options, &config, &format!("{FUNCTIONS}{unbound}\n{script}"))
}

/// Runs a script on one broker that has this machine's own cores.
#[track_caller]
fn machine(script: &str) -> String {
    crate::harness::inside(&format!("{FUNCTIONS}{script}"))
}
