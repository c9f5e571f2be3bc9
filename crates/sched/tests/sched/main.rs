// SPDX-License-Identifier: MPL-2.0
//! Tests of the scheduler through its public interface, on machines that they build.

mod support;

mod accounts;
mod arbitrary;
mod attempts;
mod changes;
mod explaining;
mod gpus;
mod limits;
mod matching;
mod model;
mod planning;
mod policies;
