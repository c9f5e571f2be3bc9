// SPDX-License-Identifier: MPL-2.0
//! Finds out that a pending job can't start before the instance ends, so that a script does not wait for it in vain.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ferroflux_client::{Client, Message};
use ferroflux_format::JobId;
use ferroflux_job::{JobRecord, State};
use ferroflux_wire::proto::job_manager::WaitOutcomes;
use ferroflux_wire::{Errno, Matchtag};

/// Nothing is asked about a job that starts sooner than this.
const DELAY: Duration = Duration::from_secs(1);

/// A wait for the job's outcome, which the job manager fails if it keeps the job for the instance's next start.
pub struct KeptJobWatch {
    ask_at: Instant,
    request: Option<Matchtag>,
}

impl KeptJobWatch {
    pub fn new() -> KeptJobWatch {
        KeptJobWatch {
            ask_at: Instant::now() + DELAY,
            request: None,
        }
    }

    /// Whether [`KeptJobWatch::ask_if_due`] must be called again as time passes.
    pub fn is_active(&self, job: &JobRecord) -> bool {
        self.request.is_none() && job.state() < State::Run
    }

    pub fn ask_if_due(&mut self, flux: &mut Client, id: JobId, job: &JobRecord) -> Result<()> {
        if self.is_active(job) && !flux.is_away() && self.ask_at <= Instant::now() {
            self.request = Some(flux.send(&WaitOutcomes { ids: vec![id] })?.tag());
        }
        Ok(())
    }

    pub fn matches(&self, message: &Message) -> bool {
        self.request == Some(message.tag())
    }

    /// Fails if the job is kept. The eventlog has everything else that the answer may say.
    pub fn accept(&self, id: JobId, message: Message) -> Result<()> {
        match message.into_result::<ferroflux_wire::Json>() {
            Err(error) if error.errno == Errno::EAGAIN => bail!("job {id} still waits, and {error}"),
            _ => Ok(()),
        }
    }
}
