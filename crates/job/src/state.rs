// SPDX-License-Identifier: MPL-2.0
//! Job states and results (RFC 21), with the numbers that stand for them in messages.

use std::fmt;
use std::ops::BitOr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The error for an unknown name or number of a state or result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownName {
    /// Not a state.
    #[error("unknown job state {0:?}: use depend, priority, sched, run, cleanup, inactive, pending, running or active")]
    State(String),
    /// Not a result.
    #[error("unknown job result {0:?}: use completed, failed, canceled or timeout")]
    Result(String),
}

/// Where a job is in its life. States compare in the order in which one attempt passes through them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
#[repr(u8)]
pub enum State {
    /// Submitted, and not yet validated.
    #[default]
    New = 1,
    /// Waiting for its dependencies.
    Depend = 2,
    /// Waiting to be given a priority.
    Priority = 4,
    /// Waiting for resources.
    Sched = 8,
    /// Holding resources, and starting or running.
    Run = 16,
    /// Finished or stopped by an exception, and giving back its resources.
    Cleanup = 32,
    /// Over: its record no longer changes.
    Inactive = 64,
}

impl State {
    /// Every state, in order.
    pub const ALL: [Self; 7] = [
        Self::New,
        Self::Depend,
        Self::Priority,
        Self::Sched,
        Self::Run,
        Self::Cleanup,
        Self::Inactive,
    ];

    /// The name in capitals, such as `SCHED`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::New => "NEW",
            Self::Depend => "DEPEND",
            Self::Priority => "PRIORITY",
            Self::Sched => "SCHED",
            Self::Run => "RUN",
            Self::Cleanup => "CLEANUP",
            Self::Inactive => "INACTIVE",
        }
    }

    /// The first letter of the name.
    pub fn abbreviation(self) -> &'static str {
        &self.name()[..1]
    }

    /// Whether this is DEPEND, PRIORITY or SCHED.
    pub const fn is_pending(self) -> bool {
        StateSet::PENDING.contains(self)
    }

    /// Whether this is RUN or CLEANUP.
    pub const fn is_running(self) -> bool {
        StateSet::RUNNING.contains(self)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for State {
    type Err = UnknownName;

    /// Reads a name or its first letter, in either case.
    fn from_str(text: &str) -> Result<Self, UnknownName> {
        Self::ALL
            .into_iter()
            .find(|state| text.eq_ignore_ascii_case(state.name()) || text.eq_ignore_ascii_case(state.abbreviation()))
            .ok_or_else(|| UnknownName::State(text.to_owned()))
    }
}

impl From<State> for u32 {
    fn from(state: State) -> Self {
        state as Self
    }
}

impl TryFrom<u32> for State {
    type Error = UnknownName;

    fn try_from(number: u32) -> Result<Self, UnknownName> {
        Self::ALL
            .into_iter()
            .find(|&state| state as u32 == number)
            .ok_or_else(|| UnknownName::State(number.to_string()))
    }
}

/// A set of states, which messages carry as the sum of their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StateSet(pub u32);

impl StateSet {
    /// DEPEND, PRIORITY and SCHED.
    pub const PENDING: Self = Self(State::Depend as u32 | State::Priority as u32 | State::Sched as u32);
    /// RUN and CLEANUP.
    pub const RUNNING: Self = Self(State::Run as u32 | State::Cleanup as u32);
    /// The pending and the running states.
    pub const ACTIVE: Self = Self(Self::PENDING.0 | Self::RUNNING.0);

    /// Whether `state` is in the set.
    pub const fn contains(self, state: State) -> bool {
        self.0 & state as u32 != 0
    }
}

impl From<State> for StateSet {
    fn from(state: State) -> Self {
        Self(state.into())
    }
}

impl BitOr for StateSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromStr for StateSet {
    type Err = UnknownName;

    /// Reads a comma-separated list of states and of the groups `pending`, `running` and `active`.
    fn from_str(text: &str) -> Result<Self, UnknownName> {
        text.split(',').try_fold(Self::default(), |set, name| {
            Ok(set
                | match name.to_ascii_lowercase().as_str() {
                    "pending" => Self::PENDING,
                    "running" => Self::RUNNING,
                    "active" => Self::ACTIVE,
                    _ => name.parse::<State>()?.into(),
                })
        })
    }
}

/// How an inactive job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
#[repr(u8)]
pub enum JobResult {
    /// Every task exited with 0, and there was no fatal exception.
    Completed = 1,
    /// A task failed, or there was a fatal exception of a type not named below.
    Failed = 2,
    /// The first fatal exception was `cancel`.
    Canceled = 4,
    /// The first fatal exception was `timeout`.
    Timeout = 8,
}

impl JobResult {
    /// Every result.
    pub const ALL: [Self; 4] = [Self::Completed, Self::Failed, Self::Canceled, Self::Timeout];

    /// The name in capitals, such as `COMPLETED`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Completed => "COMPLETED",
            Self::Failed => "FAILED",
            Self::Canceled => "CANCELED",
            Self::Timeout => "TIMEOUT",
        }
    }

    /// The short name of job listings, such as `CD`.
    pub const fn abbreviation(self) -> &'static str {
        match self {
            Self::Completed => "CD",
            Self::Failed => "F",
            Self::Canceled => "CA",
            Self::Timeout => "TO",
        }
    }
}

impl fmt::Display for JobResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for JobResult {
    type Err = UnknownName;

    /// Reads a name or its short form, in either case.
    fn from_str(text: &str) -> Result<Self, UnknownName> {
        Self::ALL
            .into_iter()
            .find(|result| text.eq_ignore_ascii_case(result.name()) || text.eq_ignore_ascii_case(result.abbreviation()))
            .ok_or_else(|| UnknownName::Result(text.to_owned()))
    }
}

impl From<JobResult> for u32 {
    fn from(result: JobResult) -> Self {
        result as Self
    }
}

impl TryFrom<u32> for JobResult {
    type Error = UnknownName;

    fn try_from(number: u32) -> Result<Self, UnknownName> {
        Self::ALL
            .into_iter()
            .find(|&result| result as u32 == number)
            .ok_or_else(|| UnknownName::Result(number.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_have_the_numbers_that_clients_send() {
        assert_eq!("active".parse(), Ok(StateSet(62)));
        assert_eq!("Pending,RUN".parse(), Ok(StateSet(30)));
        assert_eq!("run,".parse::<StateSet>(), Err(UnknownName::State(String::new())));
    }

    #[test]
    fn names_and_numbers_round_trip() {
        for state in State::ALL {
            assert_eq!(state.name().to_lowercase().parse(), Ok(state));
            assert_eq!(u32::from(state).try_into(), Ok(state));
        }
        for result in JobResult::ALL {
            assert_eq!(result.abbreviation().parse(), Ok(result));
            assert_eq!(u32::from(result).try_into(), Ok(result));
        }
        assert!(State::try_from(3).is_err());
    }
}
