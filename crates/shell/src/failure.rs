// SPDX-License-Identifier: MPL-2.0
//! Why a step can't go on, and whose fault that is.
//!
//! Rank 0 drains a node for a fault that is surely the node's, so a job must not be able to cause one on a healthy
//! node. It runs a job elsewhere after a fault that may be either's, and fails the job after one of its own.

use std::fmt::Display;
use std::io;
use std::path::Path;

use ferroflux_format::Rank;
use ferroflux_sys::spawn::{SpawnError, describe};
use ferroflux_wire::proto::shell::{Blame, StepEvent};

/// Why a step can't go on.
#[derive(Clone, Debug)]
pub struct StepFailure {
    pub note: String,
    pub exit_code: u8,
    pub fault: FaultOf,
}

/// A [`Blame`] without the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultOf {
    Job,
    Node,
    Either,
}

impl StepFailure {
    /// A failure that is the job's own fault.
    pub fn new(note: impl Display) -> StepFailure {
        StepFailure {
            note: note.to_string(),
            exit_code: 1,
            fault: FaultOf::Job,
        }
    }

    /// Reads "can't ACTION PATH: ERROR".
    pub fn on_path(fault: FaultOf, action: &str, path: &Path, error: &io::Error) -> StepFailure {
        StepFailure {
            fault,
            ..StepFailure::new(format_args!("can't {action} {path:?}: {}", describe(error)))
        }
    }

    /// A task has asked to end its job, as `MPI_Abort` does.
    pub fn of_abort(task: u32, exit_code: i32, message: &str) -> StepFailure {
        let separator = if message.is_empty() { "" } else { ": " };
        StepFailure {
            // As with `exit`, only the low byte counts. But an abort is never a success.
            exit_code: (exit_code as u8).max(1),
            ..StepFailure::new(format_args!(
                "task {task} aborted with code {exit_code}{separator}{message}"
            ))
        }
    }

    /// A task could not be started. `is_first` tells whether no other task of the step has started on this node.
    pub fn of_spawn(task: u32, error: &SpawnError, is_first: bool) -> StepFailure {
        let fault = match (error, error.errno()) {
            (SpawnError::NoCommand | SpawnError::Nul(_) | SpawnError::Limit(..), _) => FaultOf::Job,
            // The arguments are too long, or an option such as `oom.adjust` asks for what the user may not have.
            (SpawnError::Program(..), libc::E2BIG) | (SpawnError::Setup(..), libc::EACCES | libc::EPERM) => {
                FaultOf::Job
            }
            // The node is out of processes, memory or files. If it had some for earlier tasks, this job may be too
            // large.
            (SpawnError::Setup(what, _), libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE)
                if is_first && *what != SpawnError::ENTER_CGROUP =>
            {
                FaultOf::Node
            }
            (SpawnError::Program(..) | SpawnError::Directory(..) | SpawnError::Setup(..), _) => FaultOf::Either,
        };
        StepFailure {
            note: format!("task {task}: {error}"),
            exit_code: error.exit_code(),
            fault,
        }
    }

    /// The event with which the host of `rank` reports it.
    pub fn into_news(self, rank: Rank) -> StepEvent {
        let blame = match self.fault {
            FaultOf::Job => Blame::Job,
            FaultOf::Node => Blame::Node(rank),
            FaultOf::Either => Blame::MaybeNode(rank),
        };
        StepEvent::Failed {
            note: self.note,
            exit_code: self.exit_code,
            blame,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_can_start_no_process_is_surely_at_fault() {
        let os = io::Error::from_raw_os_error;
        let program = |errno| SpawnError::Program("p".into(), os(errno), String::new());
        for (error, is_first, fault) in [
            (
                SpawnError::Setup("create a process", os(libc::EAGAIN)),
                true,
                FaultOf::Node,
            ),
            (
                SpawnError::Setup("create a process", os(libc::EAGAIN)),
                false,
                FaultOf::Either,
            ),
            (
                SpawnError::Setup(SpawnError::ENTER_CGROUP, os(libc::ENOMEM)),
                true,
                FaultOf::Either,
            ),
            (
                SpawnError::Setup("bind to the processors", os(libc::EINVAL)),
                true,
                FaultOf::Either,
            ),
            (
                SpawnError::Directory("d".into(), os(libc::ENOENT)),
                true,
                FaultOf::Either,
            ),
            (program(libc::ENOENT), true, FaultOf::Either),
            (program(libc::ENOMEM), true, FaultOf::Either),
            (program(libc::E2BIG), true, FaultOf::Job),
            (
                SpawnError::Setup("adjust the out-of-memory score", os(libc::EACCES)),
                true,
                FaultOf::Job,
            ),
            (SpawnError::NoCommand, true, FaultOf::Job),
        ] {
            assert_eq!(StepFailure::of_spawn(0, &error, is_first).fault, fault, "{error}");
        }
    }
}
