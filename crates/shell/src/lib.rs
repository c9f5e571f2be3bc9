// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the shell host, one small process for each broker that runs the tasks of its jobs.
//!
//! What flux-core does with a job shell process for each job and node is here a step: an object in the host. The main
//! thread takes orders from the broker, moves standard I/O and collects exits. All that may block, from opening a file
//! to starting a task, is done by a worker thread, so one job's hung directory delays no other job.

mod containment;
mod descriptors;
mod exits;
mod guests;
mod home;
mod host;
mod job_directory;
mod launch;
mod ledger;
mod node;
mod orphans;
mod plan;
pub mod rexec;
mod signals;
mod step;
mod uplink;
mod workers;

pub use guests::inside::run as run_guest;
pub use host::run;
pub use ledger::Ledger;
pub use orphans::sweep_session;
