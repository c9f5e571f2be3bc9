// SPDX-License-Identifier: MPL-2.0
//! The requests about arrays. Anyone may see an array's tallies and jobs, as in listings, unless private mode hides
//! them. Only its user may add to it, and only that user or the instance owner may change its bounds.

use std::collections::BTreeSet;

use ferroflux_format::{ArrayId, JobId};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{
    ArrayList, ArrayMember, CloseArray, ClosedArray, GetMembers, GetReplacements, LeaveOut, ListArrays, MemberFilter,
    MemberPage, OpenArray, Replacements, SetArrayBounds,
};
use ferroflux_wire::{Cred, Empty, Errno, Error};

use super::members::{Member, Progress};
use super::rows;
use super::single::Array;
use crate::common::check_job_access;
use crate::job_manager::{Cx, JobManager, Topics, jobs};

/// How many jobs one page looks at.
const PAGE_JOBS: usize = if cfg!(test) { 4 } else { 16_384 };
/// How many submissions a guest may have open. One that was never closed counts for a minute longer.
const MOST_GUEST_SUBMISSIONS: usize = 1024;

pub fn methods(topics: &mut Topics) {
    topics.query(Access::Anyone, open);
    topics.cancellation(Access::Anyone, close);
    topics.command(Access::Anyone, set_bounds);
    topics.command(Access::Anyone, leave_out);
    topics.query(Access::Anyone, list);
    topics.query(Access::Anyone, members);
    topics.query(Access::Anyone, replacements);
}

/// It is answered at once, since its changes are committed no later than the submission's first job.
fn open(manager: &mut JobManager, request: OpenArray, caller: &Caller<OpenArray>, _: &mut Cx) -> Result<Empty, Error> {
    let (OpenArray(submission), cred) = (request, caller.cred());
    let submissions = &manager.arrays.submissions;
    if !cred.is_owner()
        && !submissions.contains((cred.userid, submission.key))
        && submissions.count_of(cred.userid) >= MOST_GUEST_SUBMISSIONS
    {
        let cause = format_args!("a guest may be submitting {MOST_GUEST_SUBMISSIONS} arrays at once");
        return Err(Error::new(Errno::EDQUOT, cause));
    }
    manager.arrays.open(cred.userid, &submission, caller.sender().clone())?;
    Ok(Empty)
}

/// A failing disk does not refuse it, since the array would then stay open while its submitter waits for the jobs.
fn close(
    manager: &mut JobManager,
    request: CloseArray,
    caller: &Caller<CloseArray>,
    _: &mut Cx,
) -> Result<ClosedArray, Error> {
    let id = manager
        .arrays
        .close(caller.cred().userid, &request.submission, request.is_complete)?;
    Ok(ClosedArray { id })
}

fn set_bounds(
    manager: &mut JobManager,
    SetArrayBounds { id, bounds }: SetArrayBounds,
    caller: &Caller<SetArrayBounds>,
    _: &mut Cx,
) -> Result<Empty, Error> {
    check_job_access(caller.cred(), id, manager.user_of_purged_too(id)?, jobs::unknown)?;
    let located = manager.arrays.locate(id).map(|(array, ..)| array);
    let Some(array) = located.and_then(|array| manager.arrays.change(array)) else {
        return Err(Error::invalid(format_args!("job {id} is not in an array")));
    };
    array.set_bounds(array.header.bounds.changed_by(bounds));
    Ok(Empty)
}

fn leave_out(
    manager: &mut JobManager,
    LeaveOut { mut ids }: LeaveOut,
    caller: &Caller<LeaveOut>,
    _: &mut Cx,
) -> Result<Empty, Error> {
    ids.retain(|&id| manager.arrays.leave_out(id, caller.cred().userid));
    if !ids.is_empty() {
        manager.commits.add_op(rows::write_left_out(ids));
    }
    Ok(Empty)
}

fn list(
    manager: &mut JobManager,
    request: ListArrays,
    caller: &Caller<ListArrays>,
    cx: &mut Cx,
) -> Result<ArrayList, Error> {
    let arrays = &manager.arrays;
    let mut found: Vec<(ArrayId, &Array)> = Vec::new();
    if let Some(ids) = &request.ids {
        let mut seen = BTreeSet::new();
        for (id, array, _) in ids.iter().filter_map(|&id| arrays.locate(id)) {
            if seen.insert(id) {
                found.push((id, array));
            }
        }
    } else {
        found.extend(arrays.by_id.iter().rev().map(|(&id, array)| (id, array)));
        found.retain(|(_, array)| array.records > 0);
        found.sort_by_key(|(_, array)| !array.is_active());
    }
    found.retain(|(_, array)| {
        !caller.cred().is_blind_to(array.userid())
            && request.userid.is_none_or(|user| user == array.userid())
            && (array.is_active() || !request.only_active)
    });
    found.truncate(request.max_entries.unwrap_or(usize::MAX));
    let arrays = found
        .iter()
        .map(|(id, array)| array.info(*id, cx.wall_time()))
        .collect();
    Ok(ArrayList { arrays })
}

/// Checks that the caller may know of a job.
fn check_visible(manager: &JobManager, id: JobId, cred: Cred) -> Result<(), Error> {
    if cred.is_blind_to(manager.user_of_purged_too(id)?) {
        return Err(jobs::unknown(id));
    }
    Ok(())
}

fn members(
    manager: &mut JobManager,
    GetMembers { id, filter, from }: GetMembers,
    caller: &Caller<GetMembers>,
    _: &mut Cx,
) -> Result<MemberPage, Error> {
    check_visible(manager, id, caller.cred())?;
    let Some((array_id, array, _)) = manager.arrays.locate(id) else {
        let progress = match (manager.jobs.get(id), manager.history.get(id)) {
            (Some(job), _) => Progress::of(job),
            (_, Some(end)) => Progress::ended(end.reach, &end.outcome),
            _ => return Err(jobs::unknown(id)),
        };
        let members = Vec::from_iter(choose(manager, Member::new(id, 0, progress), &filter));
        return Ok(MemberPage {
            array: None,
            members,
            next: None,
        });
    };
    let (lowest, highest) = match &filter.indices {
        Some(indices) => (indices.first().unwrap_or(0), indices.last().unwrap_or(0)),
        None => (0, u32::MAX),
    };
    let mut candidates = array
        .members
        .iter_from(from.max(lowest))
        .take_while(|member| member.index <= highest);
    let page = candidates.by_ref().take(PAGE_JOBS);
    Ok(MemberPage {
        array: Some(array_id),
        members: page.filter_map(|member| choose(manager, member, &filter)).collect(),
        next: candidates.next().map(|member| member.index),
    })
}

/// A job as a page has it, if it passes the filter. A job that is not committed yet is left out, since no other service
/// knows of it.
fn choose(manager: &JobManager, member: Member, filter: &MemberFilter) -> Option<ArrayMember> {
    let (Member { id, index, .. }, status) = (member, member.status());
    if (member.is_left_out && !filter.with_left_out)
        || filter.indices.as_ref().is_some_and(|indices| !indices.contains(index))
        || filter
            .statuses
            .as_ref()
            .is_some_and(|statuses| !statuses.contains(&status))
    {
        return None;
    }
    let is_purged = match manager.jobs.get(id) {
        Some(job) if !job.is_recorded() => return None,
        Some(_) => false,
        None => manager.history.get(id).is_none(),
    };
    (filter.with_purged || !is_purged).then_some(ArrayMember {
        index,
        id,
        status,
        is_purged,
    })
}

fn replacements(
    manager: &mut JobManager,
    GetReplacements { ids }: GetReplacements,
    caller: &Caller<GetReplacements>,
    _: &mut Cx,
) -> Result<Replacements, Error> {
    let mut found = Replacements::default();
    for id in ids {
        if check_visible(manager, id, caller.cred()).is_err() {
            continue;
        }
        let latest = manager.arrays.latest(id);
        if latest != id {
            found.jobs.push((id, latest));
        } else if manager.arrays.locate(id).is_some_and(|(.., member)| member.is_left_out) {
            found.left_out.push(id);
        }
    }
    Ok(found)
}
