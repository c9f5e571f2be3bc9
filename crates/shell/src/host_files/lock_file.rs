// SPDX-License-Identifier: MPL-2.0
//! The content of a host's lock file: a [`LockHeader`], and then its [`Ledger`] if it has saved one.
//!
//! The header and the start of the ledger are the same in every release. That is enough for a broker to tell whether a
//! host of a protocol that it does not speak has left any work behind.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{process, thread};

use ferroflux_format::Rank;
use ferroflux_wire::proto::shell::{Incarnation, PROTOCOL, VersionRange};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::{AttachRequest, RETRY_DELAY};
use crate::{Ledger, orphans};

/// The time in which a host with no tasks exits, once its broker has gone.
const IDLE_EXIT_TIME: Duration = Duration::from_secs(2);

/// A start lets waiting jobs run, and a shutdown would cancel those, so the queues must be stopped and idle first.
const UPGRADE_STEPS: &str = "Start that release again, on all nodes, and run `flux queue stop --all`, `flux queue idle` \
    and `flux shutdown`. Then start this release, and run `flux queue start --all`.";

#[derive(Serialize, Deserialize)]
struct LockHeader {
    pid: u32,
    boot: String,
    /// The newest version that the host speaks, which is also that of its saved ledger.
    protocol: u32,
}

/// The first fields of a saved [`Ledger`].
#[derive(Deserialize)]
struct LedgerStart {
    _rank: Rank,
    incarnation: Option<Incarnation>,
    entry_count: usize,
}

impl LockHeader {
    fn is_of_this_boot(&self) -> bool {
        !self.boot.is_empty() && self.boot == boot_id()
    }

    fn is_compatible(&self) -> bool {
        PROTOCOL.overlaps(VersionRange {
            oldest: self.protocol,
            newest: self.protocol,
        })
    }
}

/// A broker does not remove a run directory that holds a file with the extension `keep`.
pub(super) fn path(rundir: &Path, rank: Rank) -> PathBuf {
    rundir.join(format!("shell-host-{rank}.keep"))
}

pub(super) fn write(file: &File, ledger: Option<&Ledger>) -> io::Result<()> {
    let header = LockHeader {
        pid: process::id(),
        boot: boot_id(),
        protocol: PROTOCOL.newest,
    };
    let bytes = postcard::to_extend(&(header, ledger), Vec::new()).map_err(io::Error::other)?;
    file.write_all_at(&bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

/// Fails, and says what to do, if a host whose protocol this release does not speak has jobs in a run directory. They
/// may be running, or have results that only the other release can read. It changes nothing, and a broker calls it
/// before it opens its store, so that the other release can still be started.
pub fn check_rundir(rundir: &Path, rank: Rank) -> io::Result<()> {
    let path = path(rundir, rank);
    let deadline = Instant::now() + IDLE_EXIT_TIME;
    loop {
        // The lock is tested first. A host that has released it has written all that it will.
        let is_running =
            File::open(&path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)));
        let bytes = fs::read(&path).unwrap_or_default();
        let Ok((header, saved)) = postcard::from_bytes::<(LockHeader, Option<LedgerStart>)>(&bytes) else {
            return Ok(());
        };
        if header.is_compatible() {
            return Ok(());
        }
        if is_running && Instant::now() < deadline {
            thread::sleep(RETRY_DELAY);
            continue;
        }
        let LockHeader { pid, protocol, .. } = header;
        let host = format!("a shell host of another release (protocol {protocol}, where this one speaks {PROTOCOL})");
        let path = path.display();
        let problem = if is_running {
            format!(
                "jobs are running on this node under {host}, and can't be taken over. They have been left alone. \
                 {UPGRADE_STEPS} To make that host (process {pid}) kill the jobs instead, remove {path}"
            )
        } else if header.is_of_this_boot() && saved.is_some_and(|ledger| ledger.entry_count > 0) {
            format!(
                "jobs have ended on this node under {host}. Their results may not all be stored, and only that release \
                 can read them. {UPGRADE_STEPS} To go on without those results, remove {path}; a job whose result was \
                 not stored then fails, and is not run again"
            )
        } else {
            return Ok(());
        };
        return Err(io::Error::other(problem));
    }
}

/// The ledger that the last host saved. If there is none, that host has died or the node has restarted, and launches
/// may have been forgotten. The new ledger then has a new incarnation, so that rank 0 repeats no launch.
pub(super) fn load_ledger(mut file: &File, request: &AttachRequest) -> io::Result<Ledger> {
    let rank = request.settings.rank;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    if let Ok((header, saved)) = postcard::take_from_bytes::<LockHeader>(&bytes)
        && header.is_of_this_boot()
    {
        if header.is_compatible()
            && let Ok(Some(ledger)) = postcard::from_bytes(saved)
        {
            return Ok(ledger);
        }
        // An empty ledger means the same in every version.
        if let Ok(Some(LedgerStart {
            incarnation: Some(incarnation),
            entry_count: 0,
            ..
        })) = postcard::from_bytes(saved)
        {
            return Ok(Ledger::new(rank, Some(incarnation)));
        }
        orphans::sweep_jobs_of(header.pid, &request.uri);
    }
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(Ledger::new(rank, Some(Incarnation(u64::from_le_bytes(random)))))
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use ferroflux_format::{Idset, JobId};
    use ferroflux_job::AttemptId;
    use ferroflux_wire::proto::shell::{Action, Order, StepId};

    use super::*;

    #[test]
    fn a_ledger_starts_as_other_releases_expect() {
        let mut ledger = Ledger::new(Rank(3), Some(Incarnation(7)));
        let step = StepId::main(AttemptId::first(JobId(1)));
        ledger.admit(Order {
            step,
            ranks: Idset::new(),
            query: None,
            action: Action::Abandon,
        });
        let bytes = postcard::to_extend(&Some(ledger), Vec::new()).unwrap();
        assert_eq!(bytes[..5], [1, 3, 1, 7, 1]);
        let start = postcard::from_bytes::<Option<LedgerStart>>(&bytes).unwrap().unwrap();
        assert_eq!((start.incarnation, start.entry_count), (Some(Incarnation(7)), 1));
    }
}
