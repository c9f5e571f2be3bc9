// SPDX-License-Identifier: MPL-2.0
//! `job-list.job-stats`: the counts of jobs, once or whenever they have changed.

use std::time::Duration;

use ferroflux_service::{AccessPolicy, Caller};
use ferroflux_wire::proto::job_list::{GetJobStats, JobStats};
use ferroflux_wire::{Error, Sender};

use super::archive::{Archive, BrokenIndex};
use super::{Cx, JobList};

/// The least time between two responses to a watcher.
const INTERVAL: Duration = Duration::from_millis(200);

pub fn begin(list: &mut JobList, _: GetJobStats, caller: &Caller<GetJobStats>, cx: &mut Cx) -> Result<(), Error> {
    if caller.is_streaming() {
        list.stats_watchers.watchers.push(StatsWatcher {
            caller: caller.clone(),
            sent: None,
        });
        report(list, cx);
    } else {
        let caller = caller.clone();
        count(list, cx, move |_, stats, cx| cx.respond(&caller, stats));
    }
    Ok(())
}

struct StatsWatcher {
    caller: Caller<GetJobStats>,
    sent: Option<JobStats>,
}

#[derive(Default)]
pub struct Watchers {
    watchers: Vec<StatsWatcher>,
    report_is_due: bool,
}

impl Watchers {
    pub fn count(&self) -> usize {
        self.watchers.len()
    }

    pub fn drop_all_of(&mut self, sender: &Sender) {
        self.watchers.retain(|watcher| watcher.caller.sender() != sender);
    }

    /// Ends the streams of the guests to whom private mode has begun to apply.
    pub fn reject_confined(&mut self, policy: &AccessPolicy, cx: &mut Cx) {
        for watcher in self
            .watchers
            .extract_if(.., |watcher| policy.confine(watcher.caller.cred()).is_confined())
        {
            cx.reject(&watcher.caller, Error::denied("the instance is now in private mode"));
        }
    }

    pub fn notice_change(&mut self, cx: &mut Cx) {
        if !self.watchers.is_empty() && !self.report_is_due {
            self.report_is_due = true;
            cx.after(INTERVAL, report);
        }
    }
}

fn report(list: &mut JobList, cx: &mut Cx) {
    list.stats_watchers.report_is_due = false;
    count(list, cx, |list, stats, cx| {
        list.stats_watchers.watchers.retain_mut(|watcher| {
            if stats.is_err() || watcher.sent.as_ref() != stats.as_ref().ok() {
                cx.respond(&watcher.caller, stats.clone());
                watcher.sent = stats.clone().ok();
            }
            stats.is_ok()
        });
    });
}

fn count(list: &mut JobList, cx: &mut Cx, then: impl FnOnce(&mut JobList, Result<JobStats, Error>, &mut Cx) + 'static) {
    list.when_ready(cx, |list, ready, cx| {
        if let Err(error) = ready {
            return then(list, Err(error), cx);
        }
        let active = list.active.counts().clone();
        let add_inactive = |archive: &mut Archive| Ok(active.stats_with(archive.counts()?));
        list.finished
            .with_archive(cx, add_inactive, |list, stats, cx| match stats {
                Ok(stats) => then(list, Ok(stats), cx),
                Err(BrokenIndex) => count(list, cx, then),
            });
    });
}
