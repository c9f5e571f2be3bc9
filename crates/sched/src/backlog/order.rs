// SPDX-License-Identifier: MPL-2.0
//! The order of waiting jobs. In both types here, the least value goes first.

use std::cmp::Reverse;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::Priority;

use crate::AccountShare;

/// Orders the jobs of one account. It leaves out the share, so that a new share changes nothing in each job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobOrder {
    pub priority: Reverse<u32>,
    pub t_submit: Timestamp,
    pub job: JobId,
}

/// Orders the jobs of all accounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueuePosition {
    share: Reverse<AccountShare>,
    pub(super) order: JobOrder,
}

impl QueuePosition {
    /// The position of a job whose account has `share`. Whatever that is, a held job goes last and an expedited one
    /// first.
    pub(super) fn new(share: AccountShare, order: JobOrder) -> QueuePosition {
        let share = match Priority(order.priority.0) {
            Priority::HELD => AccountShare::MIN,
            Priority::MAX => AccountShare::MAX,
            _ => share,
        };
        QueuePosition {
            share: Reverse(share),
            order,
        }
    }

    pub fn job(&self) -> JobId {
        self.order.job
    }

    /// Whether the job is to get no resources for now.
    pub fn is_held(&self) -> bool {
        Priority(self.order.priority.0) == Priority::HELD
    }
}
