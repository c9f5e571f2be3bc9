// SPDX-License-Identifier: MPL-2.0
//! The topics of a scheduler (RFC 27) and of its feasibility check.
//!
//! Those whose payloads say "ours" are additions to flux-core's, and are internal to Ferroflux. An outside scheduler
//! answers them with `ENOSYS`.

mod alloc;
mod query;

pub use alloc::*;
pub use query::*;
