// SPDX-License-Identifier: MPL-2.0
//! Lists the jobs that are named as `ID` or `@ID`.

use std::collections::BTreeSet;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::job::{JobFilter, JobResult, MemberStatus, State};

use super::nested::ListingQuery;
use super::row::JobRow;
use crate::control::selection::{ANY_STATUS, JobSelection, list_in_pages};
use crate::output::warning;

/// A little more than a plain table shows, so that it needs only one page.
const IDS_PER_PAGE: usize = 2048;

/// Hands the jobs of `selection` to `take`, a page at a time, and returns whether `filter` left no room for some.
///
/// `filter` applies only to the jobs of arrays. Each id that no job has is reported.
pub fn list_named(
    flux: &mut Client,
    selection: &JobSelection,
    filter: &JobFilter,
    query: &ListingQuery,
    mut take: impl FnMut(Vec<JobRow>) -> Result<()>,
) -> Result<bool> {
    let statuses: Vec<_> = ANY_STATUS.into_iter().filter(|&it| may_pass(filter, it)).collect();
    let ids = selection.resolve(flux, &statuses)?;
    let plain: BTreeSet<_> = selection.plain_ids().collect();
    let mut unknown = plain.clone();
    let mut room = if filter.max_entries == 0 {
        usize::MAX
    } else {
        filter.max_entries
    };
    let mut is_truncated = false;
    for ids in ids.chunks(IDS_PER_PAGE) {
        // Once the count is reached, only the jobs that are named by id are still wanted.
        let ids: Vec<_> = ids
            .iter()
            .copied()
            .filter(|id| !is_truncated || plain.contains(id))
            .collect();
        list_in_pages(flux, &ids, query.reasons, |mut jobs| {
            jobs.retain(|job| {
                if plain.contains(&job.id) {
                    unknown.remove(&job.id);
                    return true;
                }
                if !filter.constraint.matches(job) || job.t_inactive.is_some_and(|end| end <= filter.since) {
                    return false;
                }
                is_truncated = room == 0;
                room = room.saturating_sub(1);
                !is_truncated
            });
            take(query.visit_instances(jobs))
        })?;
    }
    for id in selection.plain_ids().filter(|id| unknown.contains(id)) {
        warning!("JobID {id} unknown");
    }
    Ok(is_truncated)
}

/// Like [`list_named`], but returns the jobs.
pub fn named_jobs(
    flux: &mut Client,
    selection: &JobSelection,
    filter: &JobFilter,
    query: &ListingQuery,
) -> Result<(Vec<JobRow>, bool)> {
    let mut rows = Vec::new();
    let is_truncated = list_named(flux, selection, filter, query, |page| {
        rows.extend(page);
        Ok(())
    })?;
    Ok((rows, is_truncated))
}

/// Whether a job of an array with this status could pass the filter. The job manager leaves out the others, so that the
/// few failures of a large array are found without listing all of it.
fn may_pass(filter: &JobFilter, status: MemberStatus) -> bool {
    let in_any = |states: &[State]| states.iter().any(|&state| filter.constraint.may_match(state, None));
    let with = |result| filter.constraint.may_match(State::Inactive, Some(result));
    match status {
        MemberStatus::Pending => in_any(&[State::Depend, State::Priority, State::Sched]),
        MemberStatus::Running => in_any(&[State::Run, State::Cleanup]),
        MemberStatus::Completed => with(JobResult::Completed),
        MemberStatus::Failed => with(JobResult::Failed),
        MemberStatus::Timeout => with(JobResult::Timeout),
        MemberStatus::Canceled => with(JobResult::Canceled),
    }
}
