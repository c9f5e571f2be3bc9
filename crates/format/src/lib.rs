// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the small text formats of the Flux RFCs.
//!
//! Every parser here takes untrusted text: it returns an error that names the cause, never panics, and bounds what it
//! allocates. Nothing here does I/O, and only [`Timestamp::now`] and [`clock`] read a clock.

pub mod clock;
pub mod count;
pub mod duration;
pub mod eventlog;
pub mod hostlist;
pub mod idset;
pub mod jobid;
pub mod json;
pub mod peer_settings;
pub mod size;
pub mod taskmap;
pub mod text;

mod decimal;
mod identity;
mod string_serde;
mod timestamp;

pub use count::Count;
pub use hostlist::Hostlist;
pub use identity::{Rank, UserId};
pub use idset::Idset;
pub use jobid::{ArrayId, JobId, JobSelector};
pub use string_serde::deserialize_from_str;
pub use taskmap::Taskmap;
pub use timestamp::Timestamp;
