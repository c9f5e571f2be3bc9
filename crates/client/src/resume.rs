// SPDX-License-Identifier: MPL-2.0
//! Submitting only those jobs of a sweep that are neither active nor completed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use ferroflux_format::{ArrayId, JobId};
use ferroflux_jobspec::Fingerprint;
use ferroflux_wire::proto::job_manager::{
    ArrayTarget, EarlierJob, EndTurn, FindJobs, MemberFilter, MemberStatus, Placement, ResumeTag, SubmissionKey,
    TakeTurn,
};
use ferroflux_wire::{Errno, Error};

use crate::Client;

const FINGERPRINTS_PER_REQUEST: usize = 4096;
/// The pause between two requests for the turn doubles from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// One job of a sweep that is resumed.
#[derive(Clone, Copy, Debug)]
pub struct WantedJob {
    /// The fingerprint of its jobspec, without the number of its copy.
    pub fingerprint: Fingerprint,
    /// The index that it would have in a new array. A single job has none.
    pub index: Option<u32>,
    /// The number of its copy.
    pub cc: Option<u32>,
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
        if is_array {
            // A job that replaced one of another array would belong to that array, and this one would lack its work.
            found.retain(|(_, job)| stands(job) || job.place.is_none_or(|(own, _)| Some(own) == array));
        }
        found.sort_by_key(|(group, job)| {
            let is_outside = job.place.map(|(own, _)| own) != array;
            (*group, !stands(job), is_outside, job.id)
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
            if let Some(earlier) = earlier.filter(stands) {
                steps.push(ResumeStep::Skip(earlier));
                continue;
            }
            if earlier.is_none_or(|earlier| earlier.place.is_none()) {
                needs_index.push(steps.len());
            }
            steps.push(ResumeStep::Submit(Placement {
                index: job.index,
                cc: job.cc,
                replaces: earlier.map(|earlier| earlier.id),
                resume: Some(ResumeTag { turn, fingerprint }),
            }));
        }
        if let Some(array) = array.filter(|_| !needs_index.is_empty()) {
            avoid_taken_indices(flux, array, &mut steps, &needs_index)?;
        }
        let target = array.map_or(ArrayTarget::New, ArrayTarget::Resume);
        Ok(Resumption { turn, target, steps })
    }

    /// Lets the user's next resumption begin. Call it once every job has its answer.
    pub fn end(self, flux: &mut Client) -> Result<(), Error> {
        flux.call(&EndTurn { turn: self.turn })?;
        Ok(())
    }
}

/// Whether a job is active or has completed, so that its work is not to be submitted again.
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
