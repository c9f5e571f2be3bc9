// SPDX-License-Identifier: MPL-2.0
//! The names of arrays: `@ID` is the array that has the job `ID`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{JobId, JobIdError};

/// An array's id. It is the id of the array's first job, and stays so after that job is replaced or purged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ArrayId(pub JobId);

/// The form that commands take: `@` and the job id.
impl fmt::Display for ArrayId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("@{}", self.0))
    }
}

/// An argument that names one job, or a whole array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobSelector {
    /// `ID`: this job.
    Job(JobId),
    /// `@ID`: the array that has or had this job. For a job in no array, it is that one job.
    ArrayOf(JobId),
}

impl JobSelector {
    /// The id that was written.
    pub fn id(self) -> JobId {
        let (JobSelector::Job(id) | JobSelector::ArrayOf(id)) = self;
        id
    }
}

impl FromStr for JobSelector {
    type Err = JobIdError;

    fn from_str(text: &str) -> Result<JobSelector, JobIdError> {
        let selector = match text.trim_start().strip_prefix('@') {
            Some(id) => id.parse().map(JobSelector::ArrayOf),
            None => text.parse().map(JobSelector::Job),
        };
        selector.map_err(|_| JobIdError::Invalid(text.to_owned()))
    }
}

impl fmt::Display for JobSelector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            JobSelector::Job(id) => id.fmt(formatter),
            JobSelector::ArrayOf(id) => ArrayId(id).fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_is_read_back_from_its_text() {
        for selector in [JobSelector::Job(JobId(99)), JobSelector::ArrayOf(JobId(99))] {
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
        for bad in ["@", "@@9", "9@"] {
            assert_eq!(bad.parse::<JobSelector>(), Err(JobIdError::Invalid(bad.into())));
        }
    }
}
