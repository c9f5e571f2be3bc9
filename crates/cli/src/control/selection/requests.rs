// SPDX-License-Identifier: MPL-2.0
//! Sends a request for each of many jobs, and reports those that fail.
//!
//! Requests go out in windows, so that a window costs one round trip and one commit, and other clients get their turn
//! between two windows.

use std::collections::HashSet;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::job::MemberStatus;
use ferroflux_client::{Client, Error};
use ferroflux_format::{JobId, text};
use ferroflux_wire::Rpc;

use super::JobSelection;
use crate::output::progress::Meter;
use crate::output::{counted, warning};

/// How many requests are open at a time.
const WINDOW: usize = 256;
/// How many failures are shown for arrays. The rest are counted.
const FAILURES_SHOWN: usize = 10;

/// Sends the request of each job, and gives each answer to `on_answer`, in the order of `ids`.
pub fn send_each<R: Rpc>(
    flux: &mut Client,
    ids: &[JobId],
    request: impl Fn(JobId) -> R,
    mut on_answer: impl FnMut(JobId, Result<R::Reply, Error>),
) -> Result<(), Error> {
    for ids in ids.chunks(WINDOW) {
        let pending = ids.iter().map(|&id| flux.queue(&request(id)));
        let pending: Vec<_> = pending.collect::<Result<_, _>>()?;
        for (&id, pending) in ids.iter().zip(&pending) {
            on_answer(id, flux.wait(pending));
        }
    }
    Ok(())
}

/// All that a command does which sends the same request for each job, and prints nothing but failures.
pub fn request_each<R: Rpc>(
    program: &str,
    selection: &JobSelection,
    statuses: &[MemberStatus],
    request: impl Fn(JobId) -> R,
) -> Result<ExitCode> {
    let mut flux = Client::connect()?;
    let jobs = ChosenJobs::new(program, &mut flux, selection, statuses)?;
    jobs.warn_if_none();
    let failures = jobs.request(&mut flux, request, |_, _| {})?;
    Ok(u8::from(failures > 0).into())
}

/// The jobs of a selection that a command acts on.
pub struct ChosenJobs<'a> {
    /// The name with which messages begin.
    program: &'a str,
    selection: &'a JobSelection,
    /// The statuses to which the command applies.
    statuses: &'a [MemberStatus],
    /// The jobs, in the order in which they get their requests.
    pub ids: Vec<JobId>,
}

impl<'a> ChosenJobs<'a> {
    /// Chooses the jobs that are named by id, and those of the arrays that have one of `statuses`.
    pub fn new(
        program: &'a str,
        flux: &mut Client,
        selection: &'a JobSelection,
        statuses: &'a [MemberStatus],
    ) -> Result<Self> {
        for array in selection.arrays(flux)?.iter().filter(|array| array.is_open) {
            let id = array.id;
            warning!("{program}: warning: {id} is still being submitted, and its later jobs are left out");
        }
        Ok(ChosenJobs {
            program,
            selection,
            statuses,
            ids: selection.resolve(flux, statuses)?,
        })
    }

    /// Says so if the command applies to no job of the arrays.
    pub fn warn_if_none(&self) {
        if self.ids.is_empty() {
            let status = match self.statuses {
                [MemberStatus::Pending] => "pending",
                [MemberStatus::Running] => "running",
                _ => "active",
            };
            warning!("{}: Matched 0 jobs: none is {status}", self.program);
        }
    }

    /// Sends the request of each job, and gives each reply to `on_reply`. A failure is reported, and does not stop the
    /// others. Returns the number of failures.
    pub fn request<R: Rpc>(
        &self,
        flux: &mut Client,
        request: impl Fn(JobId) -> R,
        mut on_reply: impl FnMut(JobId, R::Reply),
    ) -> Result<usize> {
        let mut failures = Vec::new();
        let meter = if self.ids.len() > WINDOW {
            Meter::counting("handled", "jobs", Some(self.ids.len() as u64))
        } else {
            Meter::default()
        };
        send_each(flux, &self.ids, request, |id, answer| {
            meter.step();
            match answer {
                Ok(reply) => on_reply(id, reply),
                Err(error) => failures.push((id, error)),
            }
        })?;
        drop(meter);
        let mut shown = usize::MAX;
        if self.selection.has_arrays() && !failures.is_empty() {
            // A job of an array that has started or ended since it was chosen would not be chosen now, so that is no failure.
            let still_chosen = HashSet::<JobId>::from_iter(self.selection.resolve(flux, self.statuses)?);
            failures.retain(|(id, _)| still_chosen.contains(id));
            shown = FAILURES_SHOWN;
        }
        for (id, error) in failures.iter().take(shown) {
            let subject = if self.selection.is_one_job() {
                String::new()
            } else {
                format!("{id}: ")
            };
            warning!("{}: {subject}{}", self.program, text::escape(&error.to_string()));
        }
        if failures.len() > shown {
            let more = counted(failures.len() - shown, "more job");
            warning!("{}: the request has failed for {more}", self.program);
        }
        Ok(failures.len())
    }
}
