// SPDX-License-Identifier: MPL-2.0
//! Submitting jobs and attaching to them.

mod arrays;
mod attach;
mod conversions;
mod failure_reports;
mod instances;
mod library;
mod mistakes;
mod options;
mod rerun;
mod resume;
mod retry;
mod shared_output;
mod sweeps;
mod tables;

use crate::harness::configured;

/// Runs a script in an instance of two nodes that have four cores each, whatever this machine has.
#[track_caller]
fn on_two_nodes(script: &str) -> String {
    let config = "[resource]\nnoverify = true\n[[resource.config]]\nhosts = 'n[0-1]'\ncores = '0-3'\nmemory = '8G'";
    configured("-s2 --test-hosts='n[0-1]'", config, script)
}
