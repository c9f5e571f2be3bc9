// SPDX-License-Identifier: MPL-2.0
//! Listing and counting jobs (RFC 43), through Ferroflux's compact topic or else flux-core's, and listing queues.

use std::collections::BTreeMap;

use ferroflux_format::{JobId, json};
use ferroflux_jobspec::policy::{Policies, PolicyTable, QueueTable};
use ferroflux_wire::proto::broker::ConfigGet;
use ferroflux_wire::proto::job_info::no_such_job;
use ferroflux_wire::proto::job_list::{Fetch, GetJobStats, JobFilter, JobInfo, JobStats, ListId, ListJobs, Wanted};
use ferroflux_wire::{Errno, Error};

use crate::Client;

impl Client {
    /// One job, as a listing has it. It fails with `ENOENT` if there is none.
    pub fn job(&mut self, id: JobId) -> Result<JobInfo, Error> {
        self.fetch_jobs(Wanted::Ids(vec![id]), true)?
            .pop()
            .ok_or_else(|| no_such_job(id))
    }

    /// The jobs that pass `filter`: the pending ones in the order of the queue, then the running ones, then the
    /// inactive ones, each latest first.
    pub fn jobs(&mut self, filter: JobFilter) -> Result<Vec<JobInfo>, Error> {
        self.fetch_jobs(Wanted::Filter(filter), true)
    }

    /// Jobs by their ids or by a filter. With `reasons`, the annotations of those that wait for resources say why,
    /// which takes the scheduler a little time.
    pub fn fetch_jobs(&mut self, wanted: Wanted, reasons: bool) -> Result<Vec<JobInfo>, Error> {
        let mut jobs = Vec::new();
        let result = self.fetch_job_pages(wanted.clone(), reasons, |mut page| {
            jobs.append(&mut page);
            Ok::<_, Error>(())
        });
        match result {
            // The service was reloaded in the middle.
            Err(error) if error.errno == Errno::ENOSYS && !jobs.is_empty() => self.fetch_jobs(wanted, reasons),
            result => result.map(|()| jobs),
        }
    }

    /// Like [`Client::fetch_jobs`], but hands the jobs to `take` as they arrive, so that they need not all be held.
    /// Once `take` has failed, the rest are dropped.
    pub fn fetch_job_pages<E: From<Error>>(
        &mut self,
        wanted: Wanted,
        reasons: bool,
        mut take: impl FnMut(Vec<JobInfo>) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = Fetch {
            wanted,
            reasons,
            version: JobInfo::RECORD_VERSION,
        };
        let pending = self.send(&request)?;
        match (self.next(&pending), request.wanted) {
            (Err(error), _) if error.errno != Errno::ENOSYS => Err(error.into()),
            (Err(_), Wanted::Ids(ids)) => take(self.list_by_id(&ids)?),
            (Err(_), Wanted::Filter(filter)) => {
                let pending = self.send_streaming(&ListJobs {
                    filter,
                    attrs: vec!["all".into()],
                })?;
                take_all(self.responses(pending).map(|part| Ok(part?.jobs)), take)
            }
            (Ok(None), _) => Ok(()),
            (Ok(Some(first)), _) => take_all(
                [Ok(first)]
                    .into_iter()
                    .chain(self.responses(pending))
                    .map(|page| Ok(page?.0)),
                take,
            ),
        }
    }

    /// How many jobs are in each state, in the instance and in each queue.
    pub fn job_stats(&mut self) -> Result<JobStats, Error> {
        self.call(&GetJobStats)
    }

    /// The instance's queues, with their defaults and limits (RFC 33).
    pub fn queue_policies(&mut self) -> Result<Policies, Error> {
        #[derive(Default, serde::Deserialize)]
        #[serde(default)]
        struct Tables {
            policy: PolicyTable,
            queues: BTreeMap<String, QueueTable>,
        }
        let tables: Tables = json::from_value(&self.call(&ConfigGet)?).map_err(Error::invalid)?;
        Policies::new(tables.policy, tables.queues).map_err(Error::invalid)
    }

    fn list_by_id(&mut self, ids: &[JobId]) -> Result<Vec<JobInfo>, Error> {
        let ask = |&id| {
            self.queue(&ListId {
                id,
                attrs: vec!["all".into()],
                state: None,
            })
        };
        let requests = ids.iter().map(ask).collect::<Result<Vec<_>, _>>()?;
        let answers: Vec<_> = requests
            .iter()
            .map(|pending| self.wait(pending).map(|found| found.job))
            .collect();
        answers
            .into_iter()
            .filter(|answer| !matches!(answer, Err(error) if error.errno == Errno::ENOENT))
            .collect()
    }
}

/// Reads `pages` to their end even if `take` fails, so that no response is left to arrive.
fn take_all<E: From<Error>>(
    mut pages: impl Iterator<Item = Result<Vec<JobInfo>, Error>>,
    mut take: impl FnMut(Vec<JobInfo>) -> Result<(), E>,
) -> Result<(), E> {
    let result = pages.try_for_each(|page| take(page?));
    for _unread in pages {}
    result
}
