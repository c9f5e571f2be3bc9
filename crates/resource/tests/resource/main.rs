// SPDX-License-Identifier: MPL-2.0
//! Tests of the crate through its public interface, a module for each part.

mod configured;
mod constraint;
mod fixture;
mod graph;
mod jgf;
mod set;
mod topology;
