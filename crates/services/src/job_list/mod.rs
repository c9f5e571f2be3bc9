// SPDX-License-Identifier: MPL-2.0
//! The `job-list` service (RFC 43): a summary of every job, for every user.
//!
//! It follows the job manager's journal. Active jobs are in memory; a job that ends moves to the job index, which is
//! used only from other threads. Both can be rebuilt from the jobs' records, and are checked against the job manager's
//! list of jobs whenever the journal is opened. Requests wait for that, so that no listing is partial.

mod active;
mod archive;
mod counts;
mod finished;
mod journal;
mod listing;
mod load;
mod one;
mod privacy;
mod reasons;
mod stats;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use active::ActiveJobs;
use archive::Archive;
use ferroflux_service::{
    Access, AccessPolicy, CallKey, Config, Context, Hosted, Methods, Module, ModuleSpec, PhaseStatus, Service, Setup,
};
use ferroflux_store::index::{JobIndex, SqliteIndex};
use ferroflux_wire::proto::job_list::{AttributeNames, AttributeSet, ListAttributes};
use ferroflux_wire::proto::job_manager::Started;
use ferroflux_wire::{Error, Json, Sender};
use finished::FinishedJobs;
use journal::JournalLink;
use serde_json::json;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec::new("job-list", build);

const INDEX_FILE: &str = "job-index.sqlite";

type Cx = Context<JobList>;

struct JobList {
    active: ActiveJobs,
    finished: FinishedJobs,
    journal: JournalLink,
    /// The listings whose callers are still there.
    listings: BTreeSet<CallKey>,
    waiters: one::StateWaiters,
    stats_watchers: stats::Watchers,
}

fn build(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    let path = setup.statedir.as_ref().unwrap_or(&setup.rundir).join(INDEX_FILE);
    Ok(build_on(Box::new(SqliteIndex::new(path, setup.statedir.is_some()))))
}

/// Builds the module `job-list` on an index that stands in for its file.
pub fn build_on(index: Box<dyn JobIndex + Send>) -> Box<dyn Module> {
    Hosted::boxed(JobList::new(Archive::new(index)))
}

impl JobList {
    fn new(archive: Archive) -> Self {
        JobList {
            active: ActiveJobs::default(),
            finished: FinishedJobs::new(archive),
            journal: JournalLink::default(),
            listings: BTreeSet::new(),
            waiters: one::StateWaiters::default(),
            stats_watchers: stats::Watchers::default(),
        }
    }
}

impl Service for JobList {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Anyone, listing::list);
        methods.defer(Access::Anyone, listing::fetch);
        methods.defer(Access::Anyone, one::begin);
        methods.defer(Access::Unconfined, stats::begin);
        methods.answer(Access::Anyone, |_, ListAttributes, _, _| {
            Ok(AttributeNames {
                attrs: AttributeSet::names().chain(["all"]).map(str::to_owned).collect(),
            })
        });
        methods.event(|list: &mut Self, Started, cx| {
            if !list.journal.is_following() {
                list.follow(cx);
            }
        });
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.follow(cx);
        PhaseStatus::Done
    }

    /// Jobs that have not reached the index's file are dropped: the next start reads their records.
    fn stop(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.journal.close(cx);
        self.finished.close()
    }

    fn flush(&mut self, cx: &mut Cx) {
        self.finished.store_full_batch(cx);
    }

    fn disconnect(&mut self, sender: &Sender, _: &mut Cx) {
        self.listings.retain(|call| call.sender != *sender);
        self.waiters.drop_all_of(sender);
        self.stats_watchers.drop_all_of(sender);
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Cx) {
        self.stats_watchers
            .reject_confined(&AccessPolicy::read(config).unwrap_or_default(), cx);
    }

    fn check_invariants(&self) -> Result<(), String> {
        self.active.check_invariants()
    }

    fn stats(&self) -> Json {
        let active = self.active.counts().all;
        json!({
            "jobs": { "pending": active.pending(), "running": active.running(), "inactive": self.finished.count() },
            "listings": self.listings.len(),
            "stats_watchers": self.stats_watchers.count(),
        })
    }
}
