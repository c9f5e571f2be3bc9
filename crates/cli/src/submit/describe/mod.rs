// SPDX-License-Identifier: MPL-2.0
//! From the options of the submission commands to a jobspec.
//!
//! The options of size make a jobspec with resources and tasks, and a [`Builder`] adds all that the other options say.

mod builder;
mod environment;
mod files;
mod instance;
mod limits;
mod options;
mod script;
mod setting;
mod size;
pub mod slurm;
mod template;

pub use builder::{Builder, Job};
pub use files::{path_of, read_file};
pub use instance::{InitialProgram, InstanceOptions};
pub use options::JobOptions;
pub use script::DirectiveCheck;
pub use setting::set;
pub use size::TaskOptions;
pub use template::{Definitions, Fill, Row, Template};
