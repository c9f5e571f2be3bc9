// SPDX-License-Identifier: MPL-2.0
//! Commands that list jobs and read their records.

mod arrays;
mod columns;
mod eventlog;
mod filter;
mod info;
mod job_usage;
mod jobs;
mod json;
mod named;
mod nested;
mod pgrep;
mod pstree;
mod records;
mod row;
mod stats;
mod status;
mod timeline;
mod top;
mod usage;
mod watch;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<jobs::JobsArgs>("jobs"),
    Command::new::<pgrep::Pgrep>("pgrep"),
    Command::new::<pgrep::Pkill>("pkill"),
    Command::new::<pstree::Pstree>("pstree"),
    Command::new::<top::Top>("top"),
    Command::new::<usage::SumUsage>("usage"),
    Command::new::<watch::WatchArgs>("watch"),
    Command::new::<eventlog::EventlogArgs>("job eventlog"),
    Command::new::<eventlog::EventlogWaitEventArgs>("job wait-event"),
    Command::new::<info::InfoArgs>("job info"),
    Command::new::<records::ListArgs>("job list"),
    Command::new::<stats::StatsArgs>("job stats"),
    Command::new::<status::StatusArgs>("job status"),
    Command::new::<job_usage::JobUsage>("job usage"),
];
