// SPDX-License-Identifier: MPL-2.0
//! Keeping the cleaners of `/tmp` away from a directory that is in use.
//!
//! They remove files that have not been touched for some days, and an instance or a job may last much longer.
//! systemd-tmpfiles skips a directory that is locked with flock(2), from systemd 242 on. Older versions, as in RHEL 8,
//! and tmpwatch look only at times, so the access times are also renewed now and then.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, utimensat};

use crate::signal;

/// Well below one day, the shortest age that sites commonly set.
const RENEWAL_PERIOD: Duration = Duration::from_secs(6 * 3600);

/// Protects a directory and all below it until it is dropped. Several processes may protect the same one.
#[derive(Debug)]
pub struct AgeingGuard {
    _lock: Option<File>,
    /// The thread that renews the times ends when this is dropped.
    _renewal: Sender<()>,
}

impl AgeingGuard {
    /// Does what the system allows, and never waits: a directory is of use without the protection too.
    pub fn new(directory: &Path) -> AgeingGuard {
        AgeingGuard::with_period(directory, RENEWAL_PERIOD)
    }

    fn with_period(directory: &Path, period: Duration) -> AgeingGuard {
        let lock = File::open(directory).ok();
        // A cleaner holds the lock itself while it looks through the directory. The thread then waits for it.
        let is_busy = |lock: &&File| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
        let awaited = lock.as_ref().filter(is_busy).and_then(|lock| lock.try_clone().ok());
        let (sender, receiver) = mpsc::channel();
        let directory = directory.to_owned();
        let renew = move || {
            if let Some(lock) = awaited {
                let _ = lock.lock_shared();
            }
            while receiver.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let _ = renew_access_times(&directory);
            }
        };
        let _ = signal::with_all_blocked(|| thread::Builder::new().name("ageing".into()).spawn(renew));
        AgeingGuard {
            _lock: lock,
            _renewal: sender,
        }
    }
}

/// It follows no link below `top`, and enters no other file system. Times of modification stay as they are.
fn renew_access_times(top: &Path) -> io::Result<()> {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps {
        last_access: time(UTIME_NOW),
        last_modification: time(UTIME_OMIT),
    };
    let device = top.metadata()?.dev();
    let mut pending: Vec<PathBuf> = vec![top.canonicalize()?];
    while let Some(path) = pending.pop() {
        let _ = utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW);
        if fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir() && found.dev() == device) {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(entries.map(|entry| entry.path()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::FileTimes;
    use std::os::unix::fs::symlink;
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn old_files_are_renewed_but_not_through_links() {
        let [inside, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir(inside.path().join("job")).unwrap();
        symlink(outside.path(), inside.path().join("link")).unwrap();
        let [own, foreign] = [inside.path().join("job/script"), outside.path().join("data")].map(|path| {
            let file = File::create(path).unwrap();
            let old = FileTimes::new().set_accessed(UNIX_EPOCH).set_modified(UNIX_EPOCH);
            file.set_times(old).unwrap();
            file
        });
        let _guard = AgeingGuard::with_period(inside.path(), Duration::from_millis(1));
        while own.metadata().unwrap().atime() == 0 {
            thread::yield_now();
        }
        renew_access_times(inside.path()).unwrap();
        assert_eq!(own.metadata().unwrap().mtime(), 0);
        assert_eq!(foreign.metadata().unwrap().atime(), 0);
    }

    #[test]
    fn the_lock_is_taken_once_a_cleaner_has_left() {
        let directory = tempfile::tempdir().unwrap();
        let cleaner = File::open(directory.path()).unwrap();
        cleaner.lock().unwrap();
        let _guard = AgeingGuard::new(directory.path());
        while cleaner.try_lock().is_ok() {
            cleaner.unlock().unwrap();
            thread::sleep(Duration::from_millis(1));
        }
    }
}
