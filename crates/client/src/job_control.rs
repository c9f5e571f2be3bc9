// SPDX-License-Identifier: MPL-2.0
//! Acting on active jobs. Each call returns once its effect is in the job's eventlog, if it has one there.

use ferroflux_format::JobId;
use ferroflux_job::{Exception, Urgency};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{Drain, Kill, Raise, SetUrgency};

use crate::Client;

impl Client {
    /// Cancels a job. Its tasks get `SIGTERM`, and `SIGKILL` if they outlive that. The note may be empty.
    pub fn cancel_job(&mut self, id: JobId, note: &str) -> Result<(), Error> {
        self.raise(id, Exception::fatal(Exception::CANCEL, note))
    }

    /// Raises an exception on a job. One of severity 0 ends it.
    pub fn raise(&mut self, id: JobId, exception: Exception) -> Result<(), Error> {
        self.call(&Raise { id, exception }).map(drop)
    }

    /// Sends a signal to every task of a running job.
    pub fn signal_job(&mut self, id: JobId, signum: i32) -> Result<(), Error> {
        self.call(&Kill { id, signum }).map(drop)
    }

    /// Changes the urgency of a pending job, and returns the one that it had.
    pub fn set_urgency(&mut self, id: JobId, urgency: Urgency) -> Result<Urgency, Error> {
        Ok(self.call(&SetUrgency { id, urgency })?.old_urgency)
    }

    /// Waits until no job is active.
    pub fn drain_jobs(&mut self) -> Result<(), Error> {
        self.call(&Drain).map(drop)
    }
}
