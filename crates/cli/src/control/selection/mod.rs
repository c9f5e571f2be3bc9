// SPDX-License-Identifier: MPL-2.0
//! The jobs that a command's arguments name: `ID`, `@ID` for a whole array, and `--index` for a part of one.
//!
//! A command flattens [`IndexOption`] into its arguments, and makes a [`JobSelection`] of that and its ids. A job that
//! is named by its own id is always chosen, so that the user hears if the command does not apply to it. Of an array,
//! only those jobs are chosen to which the command applies.

mod requests;

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ferroflux_client::job::{ArrayInfo, ArrayMember, JobInfo, ListArrays, MemberFilter, MemberStatus, Wanted};
use ferroflux_client::{Client, Copies, Error};
use ferroflux_format::{ArrayId, Idset, JobId, JobSelector};

pub use self::requests::{ChosenJobs, request_each, send_each};
use crate::output::{counted, warning};

/// The statuses of a job that has ended.
pub const ENDED: [MemberStatus; 4] = [
    MemberStatus::Completed,
    MemberStatus::Failed,
    MemberStatus::Timeout,
    MemberStatus::Canceled,
];

/// Every status.
pub const ANY_STATUS: [MemberStatus; 6] = {
    let ([pending, running], [completed, failed, timeout, canceled]) = (MemberStatus::ACTIVE, ENDED);
    [pending, running, completed, failed, timeout, canceled]
};

/// How many jobs one request for a listing names. That bounds its time in the broker, and the memory of its answers.
const IDS_PER_LISTING: usize = 8192;
/// How often an array is asked whether its submission has ended.
const SUBMISSION_POLL: Duration = Duration::from_millis(100);

/// The option `--index`.
#[derive(clap::Args, Clone, Default)]
pub struct IndexOption {
    /// Of each @JOBID, take only the jobs with these indices, such as 7,1-3 or 0-90:10
    #[arg(long, value_name = "IDSET", value_parser = parse_indices)]
    index: Option<Idset>,
}

/// Reads a set as `--cc` takes it: with steps, and in any order.
fn parse_indices(text: &str) -> Result<Idset> {
    let mut copies: Copies = text.parse()?;
    ensure!(copies.max_running.is_none(), "a % has no meaning here");
    copies.numbers.sort_unstable();
    Ok(copies.numbers.into_iter().collect())
}

impl IndexOption {
    /// The selection that `selectors` make with this option.
    pub fn select(&self, selectors: &[JobSelector]) -> Result<JobSelection> {
        let selection = JobSelection {
            selectors: selectors.to_vec(),
            indices: self.index.clone(),
        };
        if self.index.is_some() {
            ensure!(!selectors.is_empty(), "--index needs an array, which is written @JOBID");
            if let Some(id) = selection.plain_ids().next() {
                bail!("--index chooses among the jobs of an array: write @{id} in place of {id}");
            }
        }
        Ok(selection)
    }
}

/// Jobs, arrays and parts of arrays, as the user has named them.
pub struct JobSelection {
    selectors: Vec<JobSelector>,
    indices: Option<Idset>,
}

impl JobSelection {
    /// Whether nothing is named.
    pub fn is_empty(&self) -> bool {
        self.selectors.is_empty()
    }

    /// Whether one job is named, by its own id, and nothing else.
    pub fn is_one_job(&self) -> bool {
        matches!(self.selectors[..], [JobSelector::Job(_)])
    }

    /// Whether any `@ID` is named.
    pub fn has_arrays(&self) -> bool {
        self.array_jobs().next().is_some()
    }

    /// Whether `--index` was given.
    pub fn is_narrowed(&self) -> bool {
        self.indices.is_some()
    }

    /// The jobs that are named by their own ids.
    pub fn plain_ids(&self) -> impl Iterator<Item = JobId> {
        self.selectors.iter().filter_map(|selector| match *selector {
            JobSelector::Job(id) => Some(id),
            JobSelector::ArrayOf(_) => None,
        })
    }

    /// The id in each `@ID`.
    pub fn array_jobs(&self) -> impl Iterator<Item = JobId> {
        self.selectors.iter().filter_map(|selector| match *selector {
            JobSelector::Job(_) => None,
            JobSelector::ArrayOf(id) => Some(id),
        })
    }

    fn filter(&self, statuses: &[MemberStatus], with_purged: bool) -> MemberFilter {
        MemberFilter {
            indices: self.indices.clone(),
            statuses: Some(statuses.to_vec()),
            with_purged,
            with_left_out: false,
        }
    }

    /// The jobs that are named by their own ids, and those of the arrays that have one of `statuses` and are not purged.
    pub fn resolve(&self, flux: &mut Client, statuses: &[MemberStatus]) -> Result<Vec<JobId>> {
        if !self.has_arrays() {
            return Ok(self.plain_ids().collect());
        }
        let ids = flux.resolve_jobs(&self.selectors, &self.filter(statuses, false))?;
        if ids.is_empty() {
            self.check_indices(flux)?;
        }
        Ok(ids)
    }

    /// The jobs of the arrays that have one of `statuses`, each once. Purged jobs are among them.
    pub fn members(&self, flux: &mut Client, statuses: &[MemberStatus]) -> Result<Vec<ArrayMember>> {
        let mut members = Vec::new();
        for id in self.array_jobs() {
            members.extend(flux.array_members(id, &self.filter(statuses, true))?);
        }
        if members.is_empty() {
            self.check_indices(flux)?;
        } else if self.selectors.len() > 1 {
            let mut seen = HashSet::new();
            members.retain(|member| seen.insert(member.id));
        }
        Ok(members)
    }

    /// Fails if `--index` names no job at all, which is a mistake and not just an empty choice.
    fn check_indices(&self, flux: &mut Client) -> Result<()> {
        let Some(indices) = &self.indices else { return Ok(()) };
        for id in self.array_jobs() {
            let members = flux.array_members(id, &self.filter(&ANY_STATUS, true))?;
            ensure!(
                !members.is_empty(),
                "{} has no job with the index {indices}",
                ArrayId(id)
            );
        }
        Ok(())
    }

    /// The arrays that are named, with their tallies.
    pub fn arrays(&self, flux: &mut Client) -> Result<Vec<ArrayInfo>, Error> {
        if !self.has_arrays() {
            return Ok(Vec::new());
        }
        flux.arrays(&ListArrays {
            ids: Some(self.array_jobs().collect()),
            ..ListArrays::default()
        })
    }

    /// Warns of the failures that no record shows: purged jobs that did not complete, and jobs that were never submitted.
    /// Returns whether there are any.
    pub fn warn_of_unrecorded_failures(&self, flux: &mut Client, program: &str) -> Result<bool> {
        let failures = self.members(flux, &MemberStatus::UNSUCCESSFUL)?;
        let purged = failures.iter().filter(|member| member.is_purged).count();
        let mut has_failures = purged > 0;
        if has_failures {
            warning!("{program}: {} did not complete", counted(purged, "purged job"));
        }
        for array in self.arrays(flux)? {
            if !array.is_complete && !self.is_narrowed() {
                warning!("{program}: not all jobs of {} were submitted", array.id);
                has_failures = true;
            }
        }
        Ok(has_failures)
    }

    /// Waits until no more jobs are being submitted to the arrays, so that a part is not taken for the whole.
    pub fn await_submission(&self, flux: &mut Client) -> Result<(), Error> {
        while self.arrays(flux)?.iter().any(|array| array.is_open) {
            thread::sleep(SUBMISSION_POLL);
        }
        Ok(())
    }
}

/// Hands the listing of any number of jobs to `take`, a page at a time. Unknown jobs are left out.
pub fn list_in_pages(
    flux: &mut Client,
    ids: &[JobId],
    reasons: bool,
    mut take: impl FnMut(Vec<JobInfo>) -> Result<()>,
) -> Result<()> {
    for ids in ids.chunks(IDS_PER_LISTING) {
        take(flux.fetch_jobs(Wanted::Ids(ids.to_vec()), reasons)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_come_in_any_order() {
        assert_eq!(parse_indices("[9,1-3, 2-6:4]").unwrap().to_string(), "1-3,6,9");
        for bad in ["", "1-3%2", "a", "-1"] {
            assert!(parse_indices(bad).is_err(), "{bad}");
        }
    }
}
