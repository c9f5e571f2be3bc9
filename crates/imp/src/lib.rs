// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: what `flux-imp` (RFC 15) shares with the shell host, which calls it and also contains the
//! instance owner's jobs without it.

pub mod cgroup;
pub mod directory;
pub mod gpus;
pub mod input;
