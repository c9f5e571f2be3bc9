// SPDX-License-Identifier: MPL-2.0
//! The scheduler's description of a job, and of the account that the job is charged to.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Timestamp, UserId};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::Demand;

/// An attempt of a job that asks for resources.
#[derive(Clone, Debug)]
pub struct SchedJob {
    /// The job and the attempt.
    pub id: AttemptId,
    /// The account that the job is charged to.
    pub account: Account,
    /// Among accounts with equal shares, the higher priority goes first. A job of priority 0 is held.
    pub priority: u32,
    /// Jobs of equal priority are ordered by this time, and then by their ids.
    pub t_submit: Timestamp,
    /// The resources that it asks for, and its time limit.
    pub demand: Arc<Demand>,
    /// How long it is expected to run, if more is known than its time limit.
    ///
    /// It orders backfill under `easy-shortest`, and goes into the start times that users are shown. Reservations rest
    /// on time limits alone, so a wrong estimate never delays a job that has one.
    pub estimate: Option<Duration>,
    /// Ranks that it is kept off, for as long as other nodes that are up could run it.
    pub avoid: Idset,
    /// Ranks that it gets only if it can't start on others at that moment. They never make it wait, or make it smaller.
    pub last_resort: Idset,
}

/// A user within a bank.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Account {
    /// The user who submitted the job.
    pub user: UserId,
    /// The bank, if the job names one.
    pub bank: Option<String>,
}

impl Account {
    /// The account of a user's jobs that name no bank.
    pub fn of(user: UserId) -> Account {
        Account { user, bank: None }
    }
}

/// The standing of an account. The jobs of an account with a greater share go before those of one with a smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountShare(pub u32);

impl AccountShare {
    /// The least share.
    pub const MIN: AccountShare = AccountShare(0);
    /// The share of an account that has not been given another.
    pub const DEFAULT: AccountShare = AccountShare(u32::MAX / 2);
    /// The greatest share.
    pub const MAX: AccountShare = AccountShare(u32::MAX);
}
