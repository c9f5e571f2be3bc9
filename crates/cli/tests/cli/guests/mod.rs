// SPDX-License-Identifier: MPL-2.0
//! Guests' jobs, with a real MUNGE, a setuid `flux-imp` and the kernel's cgroups. `site.sh` describes the setting.
//!
//! `flux-imp` must have been built beside `flux`, as `cargo test --workspace` does.

mod attempts;
mod containment;
mod faulty_nodes;
mod imp;
mod jobs;
mod platform;
mod privacy;
mod quota;
mod scripts;

use std::fs;
use std::os::fd::AsRawFd;

use ferroflux_format::UserId;
use ferroflux_imp::cgroup::{Cgroup, OwnCgroups};
use ferroflux_imp::input::KernelLimits;

use crate::harness::Sandbox;

/// The cgroups of one test, below ours.
struct Scope(Cgroup);

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.destroy();
    }
}

/// Runs a script as root on a site of its own.
#[track_caller]
fn on_site(script: &str) -> String {
    let sandbox = Sandbox::new();
    let name = sandbox.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let scope = Scope(
        OwnCgroups::find(UserId(0))
            .create(&name, &KernelLimits::default())
            .unwrap(),
    );
    let directory = |procs: &fs::File| {
        let path = fs::read_link(format!("/proc/self/fd/{}", procs.as_raw_fd())).unwrap();
        format!("{} ", path.parent().unwrap().display())
    };
    let cgroups: String = scope.0.procs_files().unwrap().iter().map(directory).collect();
    sandbox.write("test.sh", format!("{}\n{script}", include_str!("site.sh")));
    let variables = format!("CGROUPS='{cgroups}' SHIPPED='{}/../../etc'", env!("CARGO_MANIFEST_DIR"));
    sandbox.outside(&format!(
        "{variables} exec unshare --mount-proc --pid --kill-child bash -e test.sh"
    ))
}
