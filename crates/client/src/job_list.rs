// SPDX-License-Identifier: MPL-2.0
//! Listing and counting jobs (RFC 43), through Ferroflux's compact topic or else flux-core's.

use ferroflux_format::JobId;
use ferroflux_wire::proto::job_info::no_such_job;
use ferroflux_wire::proto::job_list::{Fetch, GetJobStats, JobFilter, JobInfo, JobStats, List, ListId, Wanted};
use ferroflux_wire::{Errno, Error};

use crate::Client;

impl Client {
    /// What is known of one job. It fails with `ENOENT` if there is none.
    pub fn job(&mut self, id: JobId) -> Result<JobInfo, Error> {
        self.fetch_jobs(Wanted::Ids(vec![id]), true)?.pop().ok_or_else(|| no_such_job(id))
    }

    /// The jobs that pass `filter`: the pending ones in the order of the queue, then the running ones, then the
    /// inactive ones, each latest first.
    pub fn jobs(&mut self, filter: JobFilter) -> Result<Vec<JobInfo>, Error> {
        self.fetch_jobs(Wanted::Filter(filter), true)
    }

    /// Jobs by their ids or by a filter. With `reasons`, the annotations of those that wait for resources say why,
    /// which takes the scheduler a little time.
    pub fn fetch_jobs(&mut self, wanted: Wanted, reasons: bool) -> Result<Vec<JobInfo>, Error> {
        let request = Fetch { wanted, reasons, version: JobInfo::RECORD_VERSION };
        let pending = self.send(&request)?;
        let jobs = self.responses(pending).try_fold(Vec::new(), |jobs, page| Ok::<_, Error>(joined(jobs, page?.0)));
        match (jobs, request.wanted) {
            (Err(error), Wanted::Ids(ids)) if error.errno == Errno::ENOSYS => self.list_by_id(&ids),
            (Err(error), Wanted::Filter(filter)) if error.errno == Errno::ENOSYS => self.list_by_filter(filter),
            (jobs, _) => jobs,
        }
    }

    /// How many jobs are in each state, in the instance and in each queue.
    pub fn job_stats(&mut self) -> Result<JobStats, Error> {
        self.call(&GetJobStats)
    }

    fn list_by_filter(&mut self, filter: JobFilter) -> Result<Vec<JobInfo>, Error> {
        let pending = self.send_streaming(&List { filter, attrs: vec!["all".into()] })?;
        self.responses(pending).try_fold(Vec::new(), |jobs, part| Ok(joined(jobs, part?.jobs)))
    }

    fn list_by_id(&mut self, ids: &[JobId]) -> Result<Vec<JobInfo>, Error> {
        let ask = |&id| self.queue(&ListId { id, attrs: vec!["all".into()], state: None });
        let requests = ids.iter().map(ask).collect::<Result<Vec<_>, _>>()?;
        let answers: Vec<_> = requests.iter().map(|pending| self.wait(pending).map(|found| found.job)).collect();
        answers.into_iter().filter(|answer| !matches!(answer, Err(error) if error.errno == Errno::ENOENT)).collect()
    }
}

fn joined(mut jobs: Vec<JobInfo>, mut more: Vec<JobInfo>) -> Vec<JobInfo> {
    jobs.append(&mut more);
    jobs
}
