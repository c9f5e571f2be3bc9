// SPDX-License-Identifier: MPL-2.0
//! The state that the host shares with its steps.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use ferroflux_format::Rank;
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::shell::{Notice, StepEvent, StepId};
use mio::Registry;

use crate::exits::Exits;
use crate::failure::StepFailure;
use crate::guests;
use crate::job_directory::JobDirectory;
use crate::launch::LaunchResult;
use crate::pmix::StartOutcome;
use crate::step::{SpoolSpace, StepSerial};
use crate::workers::Workers;

/// The parts of the host that its steps use.
pub(crate) struct HostContext {
    pub rank: Rank,
    pub registry: Registry,
    pub workers: Workers<WorkResult>,
    /// The buffer that output is read into.
    pub buffer: Box<[u8]>,
    pub spool_space: Rc<SpoolSpace>,
    pub exits: Exits,
    pub notices: Vec<Notice>,
    /// Directories that have been removed. The file system frees one when this is closed, which may wait for the disk.
    pub removed: Vec<OwnedFd>,
}

impl HostContext {
    pub fn tell(&mut self, step: StepId, news: StepEvent) {
        self.notices.push(Notice { step, news });
    }
}

/// The result of a worker's job for a step.
pub(crate) enum WorkResult {
    Launched(StepSerial, Box<LaunchResult>, Arc<JobDirectory>),
    Written(StepSerial, Result<(), StepFailure>),
    Cleaned(StepSerial, Result<(), StepFailure>),
    Pmix(StepSerial, StartOutcome),
    /// The worker has only dropped something that may block.
    Dropped,
    Guest(AttemptId, guests::StartedImp),
}
