// SPDX-License-Identifier: MPL-2.0
//! Listing arrays and their jobs, resolving `@ID`, and changing an array's bounds.

use std::collections::{BTreeMap, HashSet};

use ferroflux_format::{JobId, JobSelector};
use ferroflux_job::ArrayBounds;
use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArrayMember, GetMembers, GetReplacements, ListArrays, MemberFilter, Replacements, SetArrayBounds,
};
use ferroflux_wire::{Errno, Error};

use crate::Client;

/// The most jobs that one request asks about, so that it does not delay the broker's other clients.
pub(crate) const IDS_PER_REQUEST: usize = 16_384;

impl Client {
    /// The jobs that `selectors` name, in that order and each once.
    ///
    /// `@ID` gives those jobs of the array that pass `filter`, by index. A plain id is passed on as it is, without
    /// asking the instance.
    pub fn resolve_jobs(&mut self, selectors: &[JobSelector], filter: &MemberFilter) -> Result<Vec<JobId>, Error> {
        let mut ids = Vec::new();
        for &selector in selectors {
            match selector {
                JobSelector::Job(id) => ids.push(id),
                JobSelector::ArrayOf(id) => ids.extend(self.array_members(id, filter)?.iter().map(|member| member.id)),
            }
        }
        if selectors.len() > 1 {
            let mut seen = HashSet::new();
            ids.retain(|&id| seen.insert(id));
        }
        Ok(ids)
    }

    /// The jobs that pass `filter` of the array that has or had the job `id`, by index. A job in no array counts as an
    /// array of one.
    pub fn array_members(&mut self, id: JobId, filter: &MemberFilter) -> Result<Vec<ArrayMember>, Error> {
        let filter = filter.clone();
        let mut request = GetMembers { id, filter, from: 0 };
        let mut members = Vec::new();
        loop {
            let page = self.call(&request).map_err(explain_no_arrays)?;
            members.extend(page.members);
            match page.next {
                Some(next) => request.from = next,
                None => return Ok(members),
            }
        }
    }

    /// The arrays that `request` chooses, with their tallies.
    pub fn arrays(&mut self, request: &ListArrays) -> Result<Vec<ArrayInfo>, Error> {
        Ok(self.call(request).map_err(explain_no_arrays)?.arrays)
    }

    /// The array that has or had the job `id`, if there is one.
    pub fn array_of(&mut self, id: JobId) -> Result<Option<ArrayInfo>, Error> {
        let request = ListArrays {
            ids: Some(vec![id]),
            ..ListArrays::default()
        };
        Ok(self.arrays(&request)?.pop())
    }

    /// Changes the bounds of the array that has or had the job `id`. Jobs that run already go on.
    pub fn set_array_bounds(&mut self, id: JobId, bounds: ArrayBounds) -> Result<(), Error> {
        self.call(&SetArrayBounds { id, bounds }).map_err(explain_no_arrays)?;
        Ok(())
    }

    /// For each of `ids` that has been replaced, the latest job in its place. flux-core replaces none.
    pub fn replacements(&mut self, ids: &[JobId]) -> Result<BTreeMap<JobId, JobId>, Error> {
        Ok(self.ask_for_replacements(ids)?.jobs.into_iter().collect())
    }

    /// Those of `ids` whose failure no longer counts: they have been replaced, or their sweep has left them out.
    pub(crate) fn superseded(&mut self, ids: &[JobId]) -> Result<HashSet<JobId>, Error> {
        let Replacements { jobs, left_out } = self.ask_for_replacements(ids)?;
        Ok(jobs.into_iter().map(|(old, _)| old).chain(left_out).collect())
    }

    fn ask_for_replacements(&mut self, ids: &[JobId]) -> Result<Replacements, Error> {
        let mut replacements = Replacements::default();
        for ids in ids.chunks(IDS_PER_REQUEST) {
            match self.call(&GetReplacements { ids: ids.to_vec() }) {
                Ok(found) => {
                    replacements.jobs.extend(found.jobs);
                    replacements.left_out.extend(found.left_out);
                }
                Err(error) if error.errno == Errno::ENOSYS => break,
                Err(error) => return Err(error),
            }
        }
        Ok(replacements)
    }
}

fn explain_no_arrays(error: Error) -> Error {
    if error.errno == Errno::ENOSYS {
        error.context("this instance has no arrays")
    } else {
        error
    }
}
