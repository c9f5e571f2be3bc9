// SPDX-License-Identifier: MPL-2.0
//! Systems that are older, larger or stricter than the one that the tests run on.
//!
//! They are made with the C compiler that the build needs too: see `refuse.c` and `faults.c`.

mod directories;
mod kernels;
mod users;

use crate::harness::Sandbox;

/// Shell commands that build `refuse` in the working directory.
pub const BUILD_REFUSE: &str = concat!(
    "cc -x c -o refuse - <<'END_OF_C'\n",
    include_str!("refuse.c"),
    "END_OF_C\n"
);

/// Runs `script` under `refuse WHAT`, with no instance.
#[track_caller]
fn refusing(what: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("test.sh", script);
    sandbox.outside(&format!("{BUILD_REFUSE}exec ./refuse {what} bash -e test.sh"))
}

/// Runs `script` with the library of `faults.c`, and with no instance.
#[track_caller]
fn with_faults(script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("faults.c", include_str!("faults.c"));
    sandbox.outside(&format!(
        "cc -shared -fPIC -o faults.so faults.c -ldl; export LD_PRELOAD=$PWD/faults.so\n{script}"
    ))
}
