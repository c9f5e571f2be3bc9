// SPDX-License-Identifier: MPL-2.0
//! Sorts jobs so that each comes after those that it waits for.

use std::collections::HashMap;

use ferroflux_format::{ArrayId, JobId};

/// What a dependency names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Awaited {
    Job(JobId),
    Array(ArrayId),
}

pub struct WaitingJob {
    pub id: JobId,
    pub array: Option<ArrayId>,
    pub awaits: Vec<Awaited>,
}

/// The positions of `jobs` in stages. A job's stage follows those of all that it awaits, and it is left out if one of
/// them is in no stage. An array counts as being in a stage once as many of its jobs are as `array_sizes` says.
pub fn stages(jobs: &[WaitingJob], mut array_sizes: HashMap<ArrayId, u64>) -> Vec<Vec<usize>> {
    let mut waiters = HashMap::<Awaited, Vec<usize>>::new();
    for (position, job) in jobs.iter().enumerate() {
        for &awaited in &job.awaits {
            waiters.entry(awaited).or_default().push(position);
        }
    }
    let mut unmet: Vec<_> = jobs.iter().map(|job| job.awaits.len()).collect();
    let mut stage: Vec<_> = (0..jobs.len()).filter(|&position| unmet[position] == 0).collect();
    let mut stages = Vec::new();
    while !stage.is_empty() {
        let mut next = Vec::new();
        for &position in &stage {
            let job = &jobs[position];
            let mut released = waiters.remove(&Awaited::Job(job.id)).unwrap_or_default();
            if let Some(array) = job.array
                && let Some(left) = array_sizes.get_mut(&array)
            {
                *left = left.saturating_sub(1);
                if *left == 0 {
                    released.extend(waiters.remove(&Awaited::Array(array)).unwrap_or_default());
                }
            }
            for waiter in released {
                unmet[waiter] -= 1;
                if unmet[waiter] == 0 {
                    next.push(waiter);
                }
            }
        }
        next.sort_unstable();
        stages.push(std::mem::replace(&mut stage, next));
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_follows_all_that_it_awaits_or_is_left_out() {
        let array = ArrayId(JobId(1));
        let job = |id, array, awaits: &[Awaited]| WaitingJob {
            id: JobId(id),
            array,
            awaits: awaits.to_vec(),
        };
        let on = |id| Awaited::Job(JobId(id));
        let jobs = [
            job(10, None, &[Awaited::Array(array)]),
            job(1, Some(array), &[]),
            job(2, Some(array), &[on(5), on(5)]),
            job(5, None, &[]),
            job(11, None, &[on(5), on(99)]),
        ];
        assert_eq!(stages(&jobs, [(array, 2)].into()), [vec![1, 3], vec![2], vec![0]]);
        assert_eq!(stages(&jobs, [(array, 3)].into()), [vec![1, 3], vec![2]]);
    }
}
