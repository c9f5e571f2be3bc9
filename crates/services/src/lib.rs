// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the built-in services, a folder each.
//!
//! Each is a state machine that talks to the others only in messages; see [`ferroflux_service::Service`].

mod cluster;
mod common;
mod content;
mod exec;
mod ingest;
mod job_info;
mod job_list;
pub mod job_manager;
mod kvs;
mod nest;
mod relay;
mod resource;
mod rexec;
mod sched;

use ferroflux_service::ModuleSpec;
pub use job_list::build_on as job_list_on;
pub use kvs::build_on as kvs_on;

/// The built-in modules. They start in this order, and stop in the reverse.
pub const MODULES: &[ModuleSpec] = &[
    // Commands outside jobs.
    rexec::MODULE,
    // Storage.
    kvs::MODULE,
    content::MODULE,
    // Resources.
    resource::TOPOLOGY,
    resource::MODULE,
    // The job manager.
    job_manager::MODULE,
    // Queries about jobs.
    job_info::MODULE,
    job_list::MODULE,
    // Submission.
    ingest::MODULE,
    // Execution.
    relay::MODULE,
    exec::MODULE,
    // Scheduling.
    sched::MODULE,
    // The enclosing instance is told of this one once it can be used.
    nest::MODULE,
];
