// SPDX-License-Identifier: MPL-2.0
//! The topics of the job manager.
//!
//! Those whose payloads say "ours" are additions to flux-core's, and are internal to Ferroflux.

mod array;
mod control;
mod hello;
mod hold;
mod journal;
mod plugin;
mod query;
mod queue;
mod resume;
mod submit;
mod wait;

pub use array::*;
pub use control::*;
pub use hello::*;
pub use hold::*;
pub use journal::*;
pub use plugin::*;
pub use query::*;
pub use queue::*;
pub use resume::*;
pub use submit::*;
pub use wait::*;
