// SPDX-License-Identifier: MPL-2.0
//! Commands that submit jobs and attach to them, and those that convert job ids, task maps and lists of hosts.

mod alloc;
pub mod attach;
mod batch;
mod bulksubmit;
pub mod console;
pub mod describe;
mod hostlist;
mod job_id;
mod job_sign;
mod job_submit;
mod output;
pub mod report;
mod rerun;
mod result_counts;
mod run;
mod submit_command;
pub mod sweep;
mod taskmap;
pub mod watcher;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<run::RunJob>("run"),
    Command::new::<submit_command::SubmitCommand>("submit"),
    Command::new::<bulksubmit::BulkSubmit>("bulksubmit"),
    Command::new::<batch::SubmitScript>("batch"),
    Command::new::<alloc::AllocCommand>("alloc"),
    Command::new::<attach::Attach>("job attach"),
    Command::new::<rerun::RerunJobs>("job rerun"),
    Command::new::<job_submit::JobSubmit>("job submit"),
    Command::new::<job_sign::JobSign>("job sign"),
    Command::new::<job_id::ConvertIds>("job id"),
    Command::new::<job_id::ShowNamespaces>("job namespace"),
    Command::new::<taskmap::ShowTaskmap>("job taskmap"),
    Command::new::<hostlist::Hosts>("hostlist"),
];
