// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: job specifications and their validation.
//!
//! The types cover all of RFC 14, of which version 1 (RFC 25) is a subset. Keys that the RFCs leave open are kept, so a
//! jobspec survives being read and written. Nothing here does I/O.

pub mod directives;
pub mod files;
pub mod policy;
pub mod redact;
pub mod shape;
pub mod shell_options;

mod attributes;
mod byte_string;
mod demand;
mod dependency;
mod environment;
mod error;
mod fingerprint;
mod jobspec;
mod request;
mod resource;
mod retry;
mod size_change;
mod slots;
mod summary;
mod task;
mod validate;

pub use attributes::{Attributes, JobAttributes, Object, ShellAttributes, System};
pub use byte_string::ByteString;
pub use demand::Demand;
pub use dependency::{Dependency, DependencyError};
pub use environment::Environment;
pub use error::JobspecError;
pub use ferroflux_resource::GpuFraction;
pub use files::{File, Files};
pub use fingerprint::Fingerprint;
pub use jobspec::Jobspec;
pub use request::{Destination, JobRequest, JobSize, NestedInstance, RequestError, ShellRequest};
pub use resource::{Resource, Totals};
pub use retry::{BadRetryCause, BadRetryGrowth, GrowthFactor, RetryCauses, RetryGrowth, RetryPolicy};
pub use shell_options::ShellOptions;
pub use size_change::SizeChange;
pub use slots::Slots;
pub use summary::Summary;
pub use task::{Task, TaskAttributes, TaskCount};
