// SPDX-License-Identifier: MPL-2.0
//! Decides whether an earlier job is out of date, because work that it depends on was submitted after it.
//!
//! Ids grow with the time of submission, and outlast a purge, so they serve as the times of files do for `make`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ferroflux_format::{ArrayId, JobId, JobSelector};
use ferroflux_jobspec::{Dependency, Jobspec};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{EarlierJob, MemberFilter, SelectResumed};

use crate::Client;
use crate::array::IDS_PER_REQUEST;

/// Work whose end a job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prerequisite {
    Job(JobId),
    /// All jobs of the array that has this job.
    ArrayOf(JobId),
    /// The job with the same index in the array that has this job.
    Counterpart(JobId),
}

impl Prerequisite {
    /// Those of a job. A dependency on a start is none: a server that is started again makes no result out of date.
    pub fn all_of(jobspec: &Jobspec) -> Vec<Prerequisite> {
        let mut all = Vec::new();
        for dependency in jobspec
            .attributes
            .system
            .dependencies
            .iter()
            .flat_map(Dependency::split_list)
        {
            let Ok(target) = dependency.value.parse::<JobSelector>() else {
                continue;
            };
            match (dependency.scheme.as_str(), target) {
                ("aftercorr", _) => all.push(Prerequisite::Counterpart(target.id())),
                ("afterok" | "afterany" | "afternotok" | "afterexcept", _) => all.push(match target {
                    JobSelector::Job(id) => Prerequisite::Job(id),
                    JobSelector::ArrayOf(id) => Prerequisite::ArrayOf(id),
                }),
                _ => {}
            }
        }
        all
    }
}

/// The present jobs of an array.
struct AwaitedArray {
    by_index: HashMap<u32, JobId>,
    newest: JobId,
}

/// What the instance says of some prerequisites.
#[derive(Default)]
pub struct Prerequisites {
    /// The single jobs that count. One without `--resume`, such as a step that prepares each allocation, is new every
    /// time, and would make a whole campaign run again.
    resumed: HashSet<JobId>,
    /// The array of each job that names one.
    array_of: BTreeMap<JobId, ArrayId>,
    arrays: BTreeMap<ArrayId, AwaitedArray>,
}

impl Prerequisites {
    pub fn look_up(flux: &mut Client, all: BTreeSet<Prerequisite>) -> Result<Prerequisites, Error> {
        let (mut known, mut single) = (Prerequisites::default(), Vec::new());
        for prerequisite in all {
            match prerequisite {
                Prerequisite::Job(id) => single.push(id),
                Prerequisite::ArrayOf(id) | Prerequisite::Counterpart(id) => match flux.array_of(id)? {
                    Some(array) => known.add_array(flux, id, array.id)?,
                    None => single.push(id),
                },
            }
        }
        for ids in single.chunks(IDS_PER_REQUEST) {
            known
                .resumed
                .extend(flux.call(&SelectResumed { ids: ids.to_vec() })?.ids);
        }
        Ok(known)
    }

    fn add_array(&mut self, flux: &mut Client, member: JobId, array: ArrayId) -> Result<(), Error> {
        self.array_of.insert(member, array);
        if self.arrays.contains_key(&array) {
            return Ok(());
        }
        let filter = MemberFilter {
            with_purged: true,
            ..MemberFilter::default()
        };
        let members = flux.array_members(member, &filter)?;
        let awaited = AwaitedArray {
            by_index: members.iter().map(|member| (member.index, member.id)).collect(),
            newest: members.iter().map(|member| member.id).max().unwrap_or(array.0),
        };
        self.arrays.insert(array, awaited);
        Ok(())
    }

    /// Whether `prerequisite` has a job that `job` cannot have waited for.
    pub fn outdates(&self, prerequisite: Prerequisite, job: &EarlierJob) -> bool {
        let (Prerequisite::Job(id) | Prerequisite::ArrayOf(id) | Prerequisite::Counterpart(id)) = prerequisite;
        match (prerequisite, self.array_of.get(&id)) {
            (Prerequisite::Job(_), _) | (_, None) => id > job.id && self.resumed.contains(&id),
            (Prerequisite::ArrayOf(_), Some(array)) => {
                array.0 > job.id || self.arrays[array].newest > job.awaited_up_to
            }
            (Prerequisite::Counterpart(_), Some(array)) => {
                let counterpart = job.place.and_then(|(_, index)| self.arrays[array].by_index.get(&index));
                counterpart.is_some_and(|&counterpart| counterpart > job.id)
            }
        }
    }
}
