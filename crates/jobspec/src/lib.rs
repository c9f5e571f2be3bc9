// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: job specifications and their validation.

pub mod shell_options;

pub use shell_options::ShellOptions;
