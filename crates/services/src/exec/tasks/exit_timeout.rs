// SPDX-License-Identifier: MPL-2.0
//! When the `exit-timeout` of a job starts, and which task is to blame.
//!
//! By default it starts only if the tasks that are left may wait forever: one has failed, or has left MPI without
//! finalizing. Where the jobspec sets the option, it starts with the first exit of any kind.

use ferroflux_format::Timestamp;
use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::shell::StartedTask;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const OPTION: &str = "exit-timeout";

/// The exits of one job, as far as they matter to its timeout.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ExitTimeout {
    is_explicit: bool,
    first_exit: Option<StartedTask>,
    first_failure: Option<StartedTask>,
    started: Option<FirstExit>,
    /// Since when some tasks have waited in a PMI barrier after another exited. It is cleared if the barrier completes,
    /// as it can when the task left a process behind.
    blocked_since: Option<Timestamp>,
}

/// The exit that has started the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FirstExit {
    pub since: Timestamp,
    pub task: StartedTask,
    pub left_mpi: bool,
}

impl ExitTimeout {
    pub fn new(jobspec: &RawValue) -> ExitTimeout {
        let has_option =
            |jobspec: serde_json::Value| !jobspec["attributes"]["system"]["shell"]["options"][OPTION].is_null();
        // A text search avoids parsing the many jobspecs that lack the option.
        let is_explicit = jobspec.get().contains(OPTION) && serde_json::from_str(jobspec.get()).is_ok_and(has_option);
        ExitTimeout {
            is_explicit,
            ..ExitTimeout::default()
        }
    }

    pub fn on_exit(&mut self, task: StartedTask, now: Timestamp) {
        let has_failed = task.status != Some(WaitStatus::SUCCESS);
        self.first_exit.get_or_insert(task);
        if has_failed {
            self.first_failure.get_or_insert(task);
        }
        if has_failed || self.is_explicit {
            self.started.get_or_insert(FirstExit {
                since: now,
                task,
                left_mpi: false,
            });
        }
    }

    pub fn on_unfinalized_exit(&mut self, task: StartedTask, now: Timestamp) {
        self.started.get_or_insert(FirstExit {
            since: now,
            task,
            left_mpi: true,
        });
    }

    /// Notes whether some nodes are in a PMI barrier that others have not entered.
    pub fn set_in_barrier(&mut self, is_in_barrier: bool, now: Timestamp) {
        let is_blocked = is_in_barrier && self.first_exit.is_some();
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(now));
    }

    /// The exit that started the timeout, if it is running. If any task has failed, the first of those is named
    /// instead.
    pub fn trigger(&self) -> Option<FirstExit> {
        let blocked = || {
            Some(FirstExit {
                since: self.blocked_since?,
                task: self.first_exit?,
                left_mpi: true,
            })
        };
        let trigger = self.started.or_else(blocked)?;
        Some(self.first_failure.map_or(trigger, |task| FirstExit {
            task,
            left_mpi: false,
            ..trigger
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ferroflux_format::Rank;

    use super::*;

    fn with_options(options: &str) -> ExitTimeout {
        let jobspec =
            format!(r#"{{"tasks":["exit-timeout"],"attributes":{{"system":{{"shell":{{"options":{options}}}}}}}}}"#);
        ExitTimeout::new(&RawValue::from_string(jobspec).unwrap())
    }

    fn task(rank: u32, exit_code: u8) -> StartedTask {
        StartedTask {
            rank,
            broker: Rank(0),
            pid: 2,
            status: Some(WaitStatus::exited(exit_code)),
            usage: None,
        }
    }

    fn at(seconds: u64) -> Timestamp {
        Timestamp::ZERO + Duration::from_secs(seconds)
    }

    #[test]
    fn by_default_a_failure_starts_it_and_a_success_does_not() {
        let mut timeout = with_options("{}");
        timeout.on_exit(task(0, 0), at(1));
        assert_eq!(timeout.trigger(), None);
        timeout.on_exit(task(1, 3), at(2));
        assert_eq!(
            timeout.trigger(),
            Some(FirstExit {
                since: at(2),
                task: task(1, 3),
                left_mpi: false
            })
        );
    }

    #[test]
    fn given_explicitly_any_exit_starts_it_and_a_later_failure_takes_the_blame() {
        let mut timeout = with_options(r#"{"exit-timeout":"30s"}"#);
        timeout.on_exit(task(0, 0), at(1));
        timeout.on_exit(task(1, 3), at(2));
        assert_eq!(
            timeout.trigger(),
            Some(FirstExit {
                since: at(1),
                task: task(1, 3),
                left_mpi: false
            })
        );
    }

    #[test]
    fn it_runs_while_a_barrier_waits_after_an_exit() {
        let mut timeout = with_options("{}");
        timeout.set_in_barrier(true, at(1));
        assert_eq!(timeout.trigger(), None);
        timeout.on_exit(task(0, 0), at(2));
        timeout.set_in_barrier(true, at(2));
        timeout.set_in_barrier(true, at(3));
        assert_eq!(
            timeout.trigger(),
            Some(FirstExit {
                since: at(2),
                task: task(0, 0),
                left_mpi: true
            })
        );
        timeout.set_in_barrier(false, at(4));
        assert_eq!(timeout.trigger(), None);
    }
}
