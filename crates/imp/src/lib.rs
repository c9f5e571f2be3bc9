// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the code that `flux-imp` (RFC 15) shares with the shell host, which calls it and also
//! contains the instance owner's jobs without it.

pub mod cgroup;
pub mod directory;
pub mod gpus;
pub mod input;

/// Before each script of a directory, `flux-imp run` writes this and the script's path to its standard error. The lines
/// that follow are the script's own, and the caller can say whose they are.
pub const SCRIPT_BEGINS: &str = "flux-imp: running ";

/// The exit code of a `flux-imp exec` that would refuse the job of any guest, so that the node must be drained. No
/// guest can bring it about: if their shell exits with this code, the IMP passes it on only if MUNGE is really down.
pub const NODE_FAULT: u8 = 78;

/// The exit code of a `flux-imp exec` that could not start this job here, but might start it on another node.
pub const POSSIBLE_NODE_FAULT: u8 = 75;
