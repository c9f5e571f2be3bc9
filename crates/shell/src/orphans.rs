// SPDX-License-Identifier: MPL-2.0
//! Ending the processes that jobs leave outside their tasks' process groups.
//!
//! The host adopts every descendant whose parent dies. Its environment says which job it came from. One that has
//! cleared its environment is ended when the host next has no job at all.

use ferroflux_job::AttemptId;
use ferroflux_sys::{reap, signal};
use rustc_hash::FxHashMap;

/// The adopted processes, each with its job if that can be told. Only the main thread may use it.
pub struct Orphans {
    uri: String,
    origins: FxHashMap<u32, Option<AttemptId>>,
}

impl Orphans {
    /// For the host of the broker at `uri`. The ids of jobs in nested instances mean nothing to it.
    pub fn new(uri: String) -> Orphans {
        Orphans {
            uri,
            origins: FxHashMap::default(),
        }
    }

    /// Collects those that have exited, and returns whether there were any. Their children are orphans now.
    pub fn collect(&mut self) -> bool {
        std::iter::from_fn(reap::reap_main_thread_child)
            .map(|pid| self.origins.remove(&pid))
            .count()
            > 0
    }

    /// Kills those whose origin `is_over`, and returns whether there were any.
    pub fn sweep(&mut self, is_over: impl Fn(Option<AttemptId>) -> bool) -> bool {
        let mut found = false;
        for pid in reap::main_thread_children() {
            if is_over(self.origin(pid)) {
                found |= signal::kill(pid, libc::SIGKILL).is_ok();
            }
        }
        found
    }

    /// Those that came from an attempt, or are in the process `groups` of its tasks.
    pub fn of(&mut self, attempt: AttemptId, groups: &[u32]) -> Vec<u32> {
        let mut orphans = reap::main_thread_children();
        orphans.retain(|&pid| {
            self.origin(pid) == Some(attempt) || reap::group_of(pid).is_some_and(|group| groups.contains(&group))
        });
        orphans
    }

    fn origin(&mut self, pid: u32) -> Option<AttemptId> {
        // A process that is between two programs shows no environment, so it is asked again next time.
        let origin = self.origins.entry(pid).or_default();
        *origin = origin.or_else(|| origin_of(pid, &self.uri));
        *origin
    }
}

fn origin_of(pid: u32, uri: &str) -> Option<AttemptId> {
    reap::initial_variable(pid, "FLUX_URI").filter(|theirs| theirs == uri.as_bytes())?;
    let variable = |name| String::from_utf8(reap::initial_variable(pid, name)?).ok();
    let number = variable("FLUX_JOB_ATTEMPT")
        .and_then(|text| text.parse().ok())
        .unwrap_or_default();
    Some(AttemptId {
        job: variable("FLUX_JOB_ID")?.parse().ok()?,
        number,
    })
}

/// Kills the processes that are left in the session of a host that has died.
pub fn sweep_session(host: u32) {
    sweep(host, |_| true);
}

/// The same for a host that died unseen. Its id may have gone to another process since, so this kills only processes
/// that belong to a job of the broker at `uri`.
pub fn sweep_jobs_of(host: u32, uri: &str) {
    sweep(host, |pid| origin_of(pid, uri).is_some());
}

fn sweep(session: u32, is_wanted: impl Fn(u32) -> bool) {
    // A process may start another while it is being found. Those that can't be collected stay in the list.
    const ROUNDS: usize = 8;
    for _ in 0..ROUNDS {
        let members = reap::session_members(session).into_iter().filter(|&pid| is_wanted(pid));
        if members.filter(|&pid| signal::kill(pid, libc::SIGKILL).is_ok()).count() == 0 {
            break;
        }
    }
    crate::containment::sweep(session);
}
