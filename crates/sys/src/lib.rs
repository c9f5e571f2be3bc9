// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: processes, signals and hardware on Linux.

pub mod affinity;
pub mod ageing;
pub mod heap;
pub mod inherited;
pub mod input;
pub mod inventory;
pub mod limits;
pub mod local;
pub mod mounts;
mod proc_stat;
pub mod process;
pub mod pty;
pub mod reap;
pub mod signal;
pub mod spawn;
pub mod topology;
pub mod usage;
pub mod user;

/// The name of this host.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
