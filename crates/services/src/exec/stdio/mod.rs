// SPDX-License-Identifier: MPL-2.0
//! A job's standard I/O at rank 0: where its output goes, its input on the way to the tasks, and the logs of both.

mod input;
mod logs;
mod output;
mod quoting;
#[cfg(test)]
mod tests;

pub(super) use input::{InheritedInput, InputWriter, JobInput};
pub(super) use logs::Logs;
pub(super) use output::OutputState;
