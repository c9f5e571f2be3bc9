// SPDX-License-Identifier: MPL-2.0
//! Submitting only those jobs of a sweep that are neither active nor completed, or that are out of date.

mod outdated;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use ferroflux_format::{ArrayId, JobId, JobSelector};
use ferroflux_jobspec::{Fingerprint, Jobspec};
use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArrayTarget, EarlierJob, EndTurn, FindJobs, LeaveOut, MemberFilter, MemberStatus, Placement, ResumeTag,
    SubmissionKey, TakeTurn,
};
use ferroflux_wire::{Errno, Error};

use self::outdated::{Prerequisite, Prerequisites};
use crate::Client;
use crate::array::IDS_PER_REQUEST;

const FINGERPRINTS_PER_REQUEST: usize = 4096;
/// The pause between two requests for the turn doubles from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// One job of a sweep that is resumed.
#[derive(Clone, Debug)]
pub struct WantedJob {
    /// The fingerprint of its jobspec, without the number of its copy.
    fingerprint: Fingerprint,
    prerequisites: Vec<Prerequisite>,
    /// The index that it would have in a new array. A single job has none.
    pub index: Option<u32>,
    /// The number of its copy.
    pub cc: Option<u32>,
}

impl WantedJob {
    /// A job that has no index and is no copy.
    pub fn new(jobspec: &Jobspec) -> WantedJob {
        WantedJob {
            fingerprint: Fingerprint::of(jobspec),
            prerequisites: Prerequisite::all_of(jobspec),
            index: None,
            cc: None,
        }
    }

    /// The same job, with this index and number.
    pub fn at(self, index: Option<u32>, cc: Option<u32>) -> WantedJob {
        WantedJob { index, cc, ..self }
    }
}

/// What an earlier job means for a wanted one that does the same work. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// It is active or has completed, so the work is not submitted again.
    Valid,
    /// It has ended, and the new job takes its place.
    Replaceable,
    /// The new job is submitted as if there were none.
    Unrelated,
}

/// What to do about one job of the sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResumeStep {
    /// Nothing: this job does its work, or has done it.
    Skip(EarlierJob),
    /// Submit it, after giving this to [`Submitter::place_next`](crate::Submitter::place_next).
    Submit(Placement),
}

/// The plan for resuming a sweep. The user's other resumptions wait until [`Resumption::end`], or until the
/// connection closes.
#[derive(Debug)]
pub struct Resumption {
    turn: SubmissionKey,
    /// The array to open, if the jobs have indices.
    pub target: ArrayTarget,
    /// The step for each wanted job, in their order.
    pub steps: Vec<ResumeStep>,
    /// What the user should be told about the array.
    pub warnings: Vec<String>,
}

impl Resumption {
    /// Waits for this user's turn, and looks for earlier jobs that do the work of `wanted`.
    pub fn begin(flux: &mut Client, wanted: &[WantedJob]) -> Result<Resumption, Error> {
        let tagged = wanted.iter().map(|job| job.fingerprint.with_copy(job.cc));
        let fingerprints: Vec<_> = tagged.collect();
        let mut order: Vec<_> = (0..wanted.len()).collect();
        order.sort_by_key(|&position| fingerprints[position]);
        // Each group has the positions of equal jobs.
        let groups: Vec<_> = order.chunk_by(|&a, &b| fingerprints[a] == fingerprints[b]).collect();
        let distinct: Vec<_> = groups.iter().map(|group| fingerprints[group[0]]).collect();

        let turn = take_turn(flux)?;
        let mut found = find(flux, turn, &distinct)?;
        let is_array = wanted.iter().any(|job| job.index.is_some());
        let array = most_alike_array(&found).filter(|_| is_array);
        let mut prerequisites = Prerequisites::default();
        if found.iter().any(|(_, job)| stands(job)) {
            let all = wanted.iter().flat_map(|job| job.prerequisites.iter().copied());
            prerequisites = Prerequisites::look_up(flux, all.collect())?;
        }
        let standing = |job: &WantedJob, earlier: &EarlierJob| {
            let is_outdated = job.prerequisites.iter().any(|&it| prerequisites.outdates(it, earlier));
            let is_own = earlier.place.is_some_and(|(own, _)| Some(own) == array);
            match earlier.status {
                _ if stands(earlier) && !is_outdated => Standing::Valid,
                MemberStatus::Completed if is_own => Standing::Replaceable,
                _ if stands(earlier) => Standing::Unrelated,
                // A job that replaced one of another array would belong to that array, and this one would lack its work.
                _ if is_array && earlier.place.is_some() && !is_own => Standing::Unrelated,
                _ => Standing::Replaceable,
            }
        };
        found.sort_by_cached_key(|(group, job)| {
            let is_outside = job.place.map(|(own, _)| own) != array;
            (*group, standing(&wanted[groups[*group][0]], job), is_outside, job.id)
        });
        // Equal jobs of one sweep are each a job, so each earlier one stands for only one of them.
        let mut earlier = vec![None; wanted.len()];
        for equal in found.chunk_by(|a, b| a.0 == b.0) {
            for (&position, &(_, job)) in groups[equal[0].0].iter().zip(equal) {
                earlier[position] = Some(job);
            }
        }

        let mut steps = Vec::with_capacity(wanted.len());
        let mut needs_index = Vec::new();
        for ((job, earlier), fingerprint) in wanted.iter().zip(earlier).zip(fingerprints) {
            let old = match earlier.map(|earlier| (standing(job, &earlier), earlier)) {
                Some((Standing::Valid, earlier)) => {
                    steps.push(ResumeStep::Skip(earlier));
                    continue;
                }
                Some((Standing::Replaceable, earlier)) => Some(earlier),
                Some((Standing::Unrelated, _)) | None => None,
            };
            if old.is_none_or(|old| old.place.is_none()) {
                needs_index.push(steps.len());
            }
            steps.push(ResumeStep::Submit(Placement {
                index: job.index,
                cc: job.cc,
                replaces: old.map(|old| old.id),
                resume: Some(ResumeTag { turn, fingerprint }),
            }));
        }
        let mut warnings = Vec::new();
        if is_array {
            warnings.extend(warn_of_other_arrays(array, &steps));
        }
        if let Some(array) = array {
            if !needs_index.is_empty() {
                avoid_taken_indices(flux, array, &mut steps, &needs_index)?;
            }
            warnings.extend(leave_out_unwanted(flux, array, &steps)?);
        }
        let target = array.map_or(ArrayTarget::New, ArrayTarget::Resume);
        Ok(Resumption {
            turn,
            target,
            steps,
            warnings,
        })
    }

    /// Lets the user's next resumption begin. Call it once every job has its answer.
    pub fn end(self, flux: &mut Client) -> Result<(), Error> {
        flux.call(&EndTurn { turn: self.turn })?;
        Ok(())
    }
}

/// Whether a job is active or has completed.
fn stands(job: &EarlierJob) -> bool {
    !MemberStatus::UNSUCCESSFUL.contains(&job.status)
}

fn take_turn(flux: &mut Client) -> Result<SubmissionKey, Error> {
    let turn = SubmissionKey(RandomState::new().hash_one(std::process::id()));
    let mut pause = SHORTEST_PAUSE;
    loop {
        match flux.call(&TakeTurn { turn }) {
            Ok(status) if status.is_granted => return Ok(turn),
            Ok(_) => std::thread::sleep(pause),
            Err(error) if error.errno == Errno::ENOSYS => {
                return Err(error.context("this instance cannot resume jobs"));
            }
            Err(error) => return Err(error),
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// The user's jobs that have these fingerprints, each after the position of its own.
fn find(flux: &mut Client, turn: SubmissionKey, all: &[Fingerprint]) -> Result<Vec<(usize, EarlierJob)>, Error> {
    let (mut jobs, mut first, mut from) = (Vec::new(), 0, JobId(0));
    while first < all.len() {
        let fingerprints = all[first..all.len().min(first + FINGERPRINTS_PER_REQUEST)].to_vec();
        let count = fingerprints.len();
        let page = flux.call(&FindJobs {
            turn,
            fingerprints,
            from,
        })?;
        for (position, job) in page.jobs {
            if position >= count {
                return Err(Error::protocol("the instance has found a job that was not asked for"));
            }
            jobs.push((first + position, job));
        }
        let (done, next) = page.next.unwrap_or((count, JobId(0)));
        (first, from) = (first + done, next);
    }
    Ok(jobs)
}

/// The array in which most of the found jobs stand, then the one that has most of them, and then the latest.
fn most_alike_array(found: &[(usize, EarlierJob)]) -> Option<ArrayId> {
    let mut counts = BTreeMap::<ArrayId, (usize, usize)>::new();
    for (_, job) in found {
        if let Some((array, _)) = job.place {
            let (standing, all) = counts.entry(array).or_default();
            *standing += usize::from(stands(job));
            *all += 1;
        }
    }
    let best = counts
        .into_iter()
        .min_by_key(|&(array, counts)| Reverse((counts, array)));
    best.map(|(array, _)| array)
}

/// Moves those of the new jobs at `positions` whose index the array has already to the indices after all others.
fn avoid_taken_indices(
    flux: &mut Client,
    array: ArrayId,
    steps: &mut [ResumeStep],
    positions: &[usize],
) -> Result<(), Error> {
    let filter = MemberFilter {
        with_purged: true,
        with_left_out: true,
        ..MemberFilter::default()
    };
    let members = flux.array_members(array.0, &filter)?;
    let taken: HashSet<_> = members.iter().map(|member| member.index).collect();
    let mut highest = members.last().map_or(0, |member| member.index);
    for &position in positions {
        if let ResumeStep::Submit(placement) = steps[position] {
            highest = highest.max(placement.index.unwrap_or(0));
        }
    }
    for &position in positions {
        if let ResumeStep::Submit(Placement { index: Some(index), .. }) = &mut steps[position]
            && taken.contains(index)
        {
            let full = || Error::new(Errno::EOVERFLOW, format_args!("array {array} has run out of indices"));
            highest = highest.checked_add(1).ok_or_else(full)?;
            *index = highest;
        }
    }
    Ok(())
}

/// A warning if the jobs are not all of one array, since `@ID` then names only a part.
fn warn_of_other_arrays(array: Option<ArrayId>, steps: &[ResumeStep]) -> Option<String> {
    let is_outside = |step: &&ResumeStep| match step {
        ResumeStep::Skip(job) => job.place.is_none_or(|(own, _)| Some(own) != array),
        ResumeStep::Submit(_) => false,
    };
    let (outside, total) = (steps.iter().filter(is_outside).count(), steps.len());
    let array = array.map_or("the new array".to_owned(), |array| array.to_string());
    (0 < outside && outside < total)
        .then(|| format!("{outside} of the {total} jobs were found outside {array}, and are no part of it"))
}

/// Takes the unsuccessful jobs that no step names out of an array. Their inputs were removed or corrected, and they
/// would fail `afterok:@ID` for ever. Returns a warning if there are any.
fn leave_out_unwanted(flux: &mut Client, array: ArrayId, steps: &[ResumeStep]) -> Result<Option<String>, Error> {
    // A much smaller sweep is a trial of some inputs, which says nothing about the others.
    let is_whole = |array: ArrayInfo| 2 * steps.len() as u64 >= array.tallies.total();
    if !flux.array_of(array.0)?.is_some_and(is_whole) {
        return Ok(None);
    }
    let filter = MemberFilter {
        statuses: Some(MemberStatus::UNSUCCESSFUL.to_vec()),
        with_purged: true,
        ..MemberFilter::default()
    };
    let mut unwanted = flux.resolve_jobs(&[JobSelector::ArrayOf(array.0)], &filter)?;
    // A job that was active at the search may have failed since, and it is still wanted.
    let matched = steps.iter().filter_map(|step| match step {
        ResumeStep::Skip(job) => Some(job.id),
        ResumeStep::Submit(placement) => placement.replaces,
    });
    if !unwanted.is_empty() {
        let matched: HashSet<_> = matched.collect();
        unwanted.retain(|id| !matched.contains(id));
    }
    for ids in unwanted.chunks(IDS_PER_REQUEST) {
        flux.call(&LeaveOut { ids: ids.to_vec() })?;
    }
    Ok(match unwanted[..] {
        [] => None,
        [id] => Some(format!(
            "job {id} did not complete and is not in this sweep, so it has left {array}"
        )),
        [id, ..] => Some(format!(
            "{} jobs, such as {id}, did not complete and are not in this sweep, so they have left {array}",
            unwanted.len()
        )),
    })
}
