// SPDX-License-Identifier: MPL-2.0
//! From the options of the submission commands to a jobspec.
//!
//! The options are read into a [`JobRequest`](ferroflux_jobspec::JobRequest). The options of size begin it, and a
//! [`Builder`] adds the others and builds the jobspec.

mod builder;
mod environment;
mod files;
mod inputs;
mod instance;
mod limits;
mod options;
mod resize;
mod script;
mod setting;
mod size;
pub mod slurm;
mod template;

pub use builder::{Builder, PreparedJob};
pub use files::{path_of, read_file};
pub use inputs::{Definitions, InputList, InputRow, Inputs};
pub use instance::InstanceOptions;
pub use options::JobOptions;
pub use resize::ResizeOptions;
pub use script::DirectiveCheck;
pub use size::TaskOptions;
pub use template::{Fill, NumberLayout, Template};
