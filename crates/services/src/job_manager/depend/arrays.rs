// SPDX-License-Identifier: MPL-2.0
//! Dependencies on arrays.
//!
//! A job that waits for a whole array is listed once, under that array, and is judged by the array's tallies. That
//! happens only when the array is closed and all its jobs have ended, or for `afterstart` have started. Until then a
//! failed job may still be replaced.

use std::collections::{BTreeMap, VecDeque};

use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::Element;
use ferroflux_wire::Error;

use super::condition::{AwaitedStep, Condition};
use super::{Dependent, end_wait};
use crate::job_manager::array::{Array, Arrays};
use crate::job_manager::{Cx, JobManager, resume};

/// The jobs that wait for each array. Those that wait for its start are apart from those that wait for its end, so that
/// a whole list becomes due at once.
#[derive(Default)]
pub struct ArrayDependents(BTreeMap<(ArrayId, bool), VecDeque<Dependent>>);

impl ArrayDependents {
    pub fn add(&mut self, array: ArrayId, dependent: Dependent) {
        let awaits_start = dependent.trigger == AwaitedStep::Start;
        self.0.entry((array, awaits_start)).or_default().push_back(dependent);
    }
}

/// Whether an array has come so far that a dependency on its start, or else on its end, can be judged.
fn is_due(array: &Array, awaits_start: bool) -> bool {
    let counts = array.counts();
    let all_have_left_the_queue = counts.started + counts.never_started == counts.tallies.total();
    !array.is_active() || (awaits_start && !array.is_open() && all_have_left_the_queue)
}

/// Whether an array has reached the step `trigger`. An error says why it has not, now that it is over.
pub fn evaluate(arrays: &Arrays, trigger: AwaitedStep, id: ArrayId) -> Result<bool, Error> {
    let Some(array) = arrays.get(id) else {
        return Err(Error::not_found(format_args!("unknown array {id}")));
    };
    if !is_due(array, trigger == AwaitedStep::Start) {
        return Ok(false);
    }
    let counts = array.counts();
    let (total, unsuccessful) = (
        counts.tallies.total(),
        counts.tallies.ended() - counts.tallies.completed,
    );
    let cause = match trigger {
        AwaitedStep::Start | AwaitedStep::Success if !array.is_complete() => {
            format!("not all jobs of array {id} were submitted")
        }
        AwaitedStep::Start if counts.never_started > 0 => {
            format!(
                "{} of the {total} jobs of array {id} ended without starting",
                counts.never_started
            )
        }
        AwaitedStep::Success if unsuccessful > 0 => {
            format!("{unsuccessful} of the {total} jobs of array {id} did not complete successfully")
        }
        AwaitedStep::Failure if counts.ran_and_failed == 0 && array.is_complete() => {
            format!("no job of array {id} ran and failed")
        }
        _ => return Ok(true),
    };
    Err(Error::invalid(cause))
}

/// The condition for `SCHEME:@ID`, of a new job with the place `own`.
pub fn resolve_array(
    arrays: &Arrays,
    trigger: AwaitedStep,
    id: JobId,
    own: Option<Element>,
) -> Result<Condition, Error> {
    let Some((array, ..)) = arrays.locate(id) else {
        return Ok(Condition::After(trigger, id));
    };
    if trigger == AwaitedStep::Except {
        return Err(Error::invalid("afterexcept takes a job, not an array: use afternotok"));
    }
    if own.is_some_and(|own| own.array == array) {
        return Err(Error::invalid(format_args!(
            "a job cannot wait for its own array {array}"
        )));
    }
    Ok(Condition::AfterArray(trigger, array))
}

/// The job that `aftercorr:ID` waits for, of a new job with the place `own`. A job in no array stands for every index.
pub fn counterpart(arrays: &Arrays, id: JobId, own: Option<Element>) -> Result<JobId, Error> {
    let Some((array_id, array, _)) = arrays.locate(id) else {
        return Ok(id);
    };
    let cause = match own {
        None => "aftercorr is for the jobs of an array: use --cc or bulksubmit, or else afterok".to_owned(),
        Some(own) if own.array == array_id => format!("a job cannot wait for its own array {array_id}"),
        Some(own) => match array.member(own.index) {
            Some(member) => return Ok(member.id),
            None => format!("array {array_id} has no job with the index {}", own.index),
        },
    };
    Err(Error::invalid(cause))
}

/// Releases or fails the jobs that wait for an array, if it is due, and returns whether that is done. Each job is taken
/// from `budget`.
pub fn release_array_dependents(manager: &mut JobManager, id: ArrayId, budget: &mut usize, cx: &mut Cx) -> bool {
    for awaits_start in [true, false] {
        let key = (id, awaits_start);
        while let Some(dependents) = manager.dependencies.on_arrays.0.get_mut(&key)
            && manager.arrays.get(id).is_none_or(|array| is_due(array, awaits_start))
        {
            if *budget == 0 {
                return false;
            }
            let Some(dependent) = dependents.pop_front() else {
                manager.dependencies.on_arrays.0.remove(&key);
                break;
            };
            *budget -= 1;
            let verdict = evaluate(&manager.arrays, dependent.trigger, id).map(drop);
            if verdict.is_ok() && !awaits_start {
                resume::note_release(manager, dependent.id);
            }
            end_wait(manager, dependent.id, dependent.description, verdict, cx);
        }
    }
    true
}
