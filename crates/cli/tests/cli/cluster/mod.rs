// SPDX-License-Identifier: MPL-2.0
//! Real MPI libraries, launchers and networks. `.ci/install-outside` installs what these need.
//!
//! Those programs listen on every interface, so each test runs in namespaces of its own, where there is only loopback
//! and what the test adds. Its processes end with its PID namespace.

mod launchers;
mod mpi;
mod network;
mod one_task;
pub mod pmix;

use crate::harness::Sandbox;

/// The second address is for `getaddrinfo` with `AI_ADDRCONFIG`, which finds nothing while there is only the first.
const SET_UP: &str = "
hostname localhost
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
ip address add 127.0.0.2/8 dev lo
export UCX_TLS=self,sm UCX_LOG_LEVEL=error OMPI_MCA_btl_tcp_if_include=lo
";

/// Runs a script in new namespaces, beside the source of an MPI program in `sum.c`.
#[track_caller]
fn isolated(script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("sum.c", include_str!("sum.c"));
    sandbox.write("isolated.sh", format!("{SET_UP}{script}"));
    sandbox.outside("exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash -e isolated.sh")
}
