// SPDX-License-Identifier: MPL-2.0
//! `flux python-executor`: submits and follows the jobs of one thread of Python's `FluxExecutor`.
//!
//! Standard input and output are one socket. Python writes an [`ExecutorOrder`] as a line of JSON, and no other until it has had
//! [`ExecutorNotice::Submitted`]. We write a line for each [`ExecutorNotice`]. We never block on writing, since Python does block.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use ferroflux_client::job::{Flags, JobId, Urgency};
use ferroflux_client::{Client, Errno, Error, JobInterest, JobSet, JobUpdate, SubmitOptions, Submitter};
use ferroflux_wire::proto::ingest::SubmitResult;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, SendFlags, Shutdown};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::command::Run;

/// While the instance is away its descriptor cannot be polled, so the client is given a turn this often.
const OUTAGE_TICK: Duration = Duration::from_millis(20);

/// Internal: submit and follow jobs for the Python package
#[derive(clap::Parser)]
#[command(hide = true)]
pub struct PythonExecutor;

/// Python's number for a future. Several futures may follow one job.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct FutureKey(u64);

#[derive(Deserialize)]
struct ExecutorOrder {
    /// Jobs to follow.
    attach: Vec<(JobId, FutureKey)>,
    /// Jobs to submit and follow.
    submit: Vec<(JobToSubmit, FutureKey)>,
}

#[derive(Deserialize)]
struct JobToSubmit {
    /// The jobspec, or J if it is signed.
    text: String,
    urgency: Urgency,
    flags: Flags,
    is_signed: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum ExecutorNotice<'a> {
    /// The first notice, unless the connection cannot be made.
    Connected(()),
    /// The id or the refusal of each job that an order submitted. It comes before their events.
    Submitted(Vec<SubmitResult>),
    /// An event of a job. `clean` is the last.
    Event(FutureKey, &'a RawValue),
    /// A job cannot be followed, with an error number and the cause.
    Failed(FutureKey, u32, String),
    /// The last notice: no job can be followed any more.
    Ended(u32, String),
}

/// The notices that have not been written yet.
#[derive(Default)]
struct NoticeBuffer(Vec<u8>);

impl NoticeBuffer {
    fn push(&mut self, notice: &ExecutorNotice) {
        serde_json::to_writer(&mut self.0, notice).expect("a notice has no map, so it is always JSON");
        self.0.push(b'\n');
    }

    fn push_update(&mut self, key: FutureKey, update: JobUpdate) -> Result<(), Error> {
        match update {
            JobUpdate::Event(line) => self.push(&ExecutorNotice::Event(
                key,
                serde_json::from_slice(line).map_err(Error::protocol)?,
            )),
            JobUpdate::Failed(error) => self.push(&ExecutorNotice::Failed(key, error.errno.0, error.to_string())),
            JobUpdate::Missed(..) => {
                self.push(&ExecutorNotice::Failed(
                    key,
                    Errno::ENODATA.0,
                    "the eventlog ended before the job did".to_owned(),
                ));
            }
            JobUpdate::Done(_) | JobUpdate::Output(_) => {}
        }
        Ok(())
    }

    /// Writes as much as the socket takes at once.
    fn send(&mut self) -> io::Result<()> {
        if !self.0.is_empty() {
            match net::send(io::stdout(), &self.0, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => drop(self.0.drain(..count)),
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Run for PythonExecutor {
    fn run(self) -> Result<ExitCode> {
        let mut notices = NoticeBuffer::default();
        if let Err(error) = serve(&mut notices) {
            let errno = error.downcast_ref::<Error>().map_or(Errno::EINVAL, |error| error.errno);
            notices.push(&ExecutorNotice::Ended(errno.0, format!("{error:#}")));
            // Python may be blocked in writing an order. This ends that, so that it reads the notices.
            net::shutdown(io::stdin(), Shutdown::Read)?;
            io::stdout().write_all(&notices.0)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs until Python closes the socket.
fn serve(notices: &mut NoticeBuffer) -> Result<()> {
    let mut flux = crate::reconnecting::connect()?;
    let mut jobs = JobSet::default();
    notices.push(&ExecutorNotice::Connected(()));
    loop {
        // Only the messages of one read are taken, so that a steady stream of them cannot keep an order waiting.
        while let Some(message) = flux.try_recv()? {
            jobs.accept(&mut flux, message, |_, key, update| notices.push_update(*key, update))?;
            if !flux.has_buffered() {
                break;
            }
        }
        flux.flush()?;
        notices.send()?;
        if wait_for_order(&flux, jobs.gathering_time(), !notices.0.is_empty()) {
            let mut line = Vec::new();
            // A line that is cut short means that Python has gone.
            if io::stdin().lock().read_until(b'\n', &mut line).is_err() || !line.ends_with(b"\n") {
                return Ok(());
            }
            carry_out(serde_json::from_slice(&line)?, &mut flux, &mut jobs, notices)?;
        }
    }
}

/// Waits until there is something to do, and tells whether that is to read an order. For the length of `pause` it does
/// not wake for the instance's messages.
fn wait_for_order(flux: &Client, pause: Option<Duration>, has_notices: bool) -> bool {
    let stdin = io::stdin();
    let wanted = if has_notices {
        PollFlags::IN | PollFlags::OUT
    } else {
        PollFlags::IN
    };
    let mut polled = [PollFd::new(&stdin, wanted), PollFd::new(flux, PollFlags::IN)];
    let wait = |polled: &mut [PollFd], timeout: Option<Duration>| {
        // If it is interrupted, the caller comes back.
        let _ = poll(
            polled,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        );
    };
    if flux.has_buffered() {
        wait(&mut polled[..1], Some(Duration::ZERO));
    } else if flux.is_away() {
        wait(&mut polled[..1], Some(OUTAGE_TICK));
    } else {
        if pause.is_some() {
            wait(&mut polled[..1], pause);
        }
        wait(&mut polled, None);
    }
    !polled[0].revents().difference(PollFlags::OUT).is_empty()
}

fn carry_out(
    order: ExecutorOrder,
    flux: &mut Client,
    jobs: &mut JobSet<FutureKey>,
    notices: &mut NoticeBuffer,
) -> Result<()> {
    jobs.add(flux, &JobInterest::EventsUntil("clean".to_owned()), order.attach)?;
    if !order.submit.is_empty() {
        jobs.expect_new(flux, order.submit.len())?;
    }
    let (mut submitter, mut keys) = (Submitter::default(), Vec::new());
    for (job, key) in order.submit {
        let options = SubmitOptions {
            urgency: job.urgency,
            flags: job.flags,
        };
        if job.is_signed {
            submitter.add_signed(flux, job.text, options);
        } else {
            submitter.add_json(flux, job.text.as_bytes(), options);
        }
        keys.push(key);
    }
    submitter.flush(flux);
    let results: Vec<_> = submitter
        .take_answers()
        .into_iter()
        .map(|answer| answer.into_result())
        .collect();
    notices.push(&ExecutorNotice::Submitted(
        results.iter().cloned().map(SubmitResult::from).collect(),
    ));
    for (result, key) in results.into_iter().zip(keys) {
        if let Ok(id) = result {
            jobs.add_new(flux, id, key)?;
        }
    }
    Ok(())
}
