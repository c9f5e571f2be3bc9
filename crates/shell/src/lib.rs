// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the shell host, one small process for each broker that runs the tasks of its jobs.
//!
//! flux-core runs a job shell process for each job and node. Here that is an object in the host, called a step. The
//! main thread takes orders from the broker, moves standard I/O and collects exits. Worker threads do everything that
//! may block, from opening a file to starting a task, so one job's hung directory delays no other job.

mod address;
mod broker_link;
mod containment;
mod descriptors;
mod exits;
mod failure;
mod framed_socket;
mod guests;
mod host;
mod host_files;
mod job_directory;
mod launch;
mod launch_gate;
mod ledger;
mod node;
mod orphans;
mod plan;
mod pmi_libraries;
mod pmix;
pub mod rexec;
mod signals;
mod step;
mod uplink;
mod workers;

pub use guests::inside::run as run_guest;
pub use host::run;
pub use host_files::check_rundir;
pub use ledger::Ledger;
pub use orphans::sweep_session;
pub use pmix::{COMMAND as PMIX_SERVER_COMMAND, run as run_pmix_server};
