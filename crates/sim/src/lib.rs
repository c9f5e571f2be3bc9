// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: a seeded simulation of a whole instance, in one thread.
//!
//! The brokers and their modules are the product's. The clock, the network, the disk, the shell hosts, their tasks and
//! the users are models. A seed picks the instance, its jobs, its faults and every delay, so it always gives the same
//! run. The checkers know only what the models saw and what a user can read.

mod audit;
mod batch;
mod campaign;
mod check;
mod clients;
mod dice;
mod faults;
mod history;
mod machine;
mod plan;
#[cfg(test)]
mod scenes;
mod traffic;
mod users;
mod world;

pub use batch::{Defect, Failure, Run, SeedResults, run, run_batch};
pub use check::{Promise, Violation};
pub use history::Marks;
pub use traffic::{Traffic, count_messages};
