// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the shell host, which runs the tasks of jobs.
pub mod rexec;
