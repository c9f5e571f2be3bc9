// SPDX-License-Identifier: MPL-2.0
//! The files by which a broker finds the host of an earlier broker: a lock file and a socket in the run directory.
//!
//! A broker always starts a new process for its host. If that finds the lock taken, it asks the holder through the
//! socket to serve the broker. It is then only a stand-in: it does nothing, and exits when the real host does.
//!
//! A host with no broker and no tasks saves its ledger in the lock file and exits, and the next host loads it. Nothing
//! here is synced, so a ledger is valid only until the node restarts.

mod lock_file;

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_wire::proto::shell::HostSettings;
pub use lock_file::check_rundir;
use serde::{Deserialize, Serialize};

use crate::Ledger;

/// How long to wait for a holder of the lock that is about to listen, or to exit.
const RETRY_DELAY: Duration = Duration::from_millis(10);
/// How often a stand-in sends the host SIGCONT.
const CONTINUE_PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The broker that a host is to serve. A stand-in sends it as one line of JSON.
#[derive(Serialize, Deserialize)]
pub struct AttachRequest {
    pub uri: String,
    pub settings: HostSettings,
}

/// The files of a running host.
pub struct HostFiles {
    paths: HostPaths,
    lock: File,
    listener: UnixListener,
}

struct HostPaths {
    rundir: File,
    rank: Rank,
    lock: PathBuf,
}

impl HostPaths {
    fn of(HostSettings { rundir, rank, .. }: &HostSettings) -> io::Result<HostPaths> {
        Ok(HostPaths {
            rundir: File::open(rundir)?,
            rank: *rank,
            lock: lock_file::path(rundir, *rank),
        })
    }

    /// The path goes through the directory's descriptor, because the path of a socket must be short.
    fn socket(&self) -> PathBuf {
        format!(
            "/proc/self/fd/{}/shell-host-{}.socket",
            self.rundir.as_raw_fd(),
            self.rank
        )
        .into()
    }

    /// Whether an open file is still the lock file, and has not been removed or replaced.
    fn is_lock(&self, file: &File) -> bool {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        fs::metadata(&self.lock).map(identity).ok() == file.metadata().map(identity).ok()
    }

    /// Asks the running host to serve a broker, and waits for as long as it does. Returns whether it accepted.
    fn stand_in(&self, request: &AttachRequest) -> bool {
        let Ok(mut socket) = UnixStream::connect(self.socket()) else {
            return false;
        };
        let line = serde_json::to_string(request).unwrap_or_default();
        writeln!(socket, "{line}").is_ok() && wait_for_host(&socket).unwrap_or(false)
    }
}

/// Waits until the host closes the socket, and returns whether it has answered. A task may stop the host meanwhile. The
/// broker is not its parent and won't hear of that, so the stand-in continues it.
fn wait_for_host(mut socket: &UnixStream) -> io::Result<bool> {
    let host = ferroflux_sys::process::peer_of(socket)?.pid;
    socket.set_read_timeout(Some(CONTINUE_PERIOD))?;
    let mut has_answered = false;
    loop {
        match socket.read(&mut [0]) {
            Ok(0) => return Ok(has_answered),
            Ok(_) => has_answered = true,
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                let _ = ferroflux_sys::signal::kill(host, libc::SIGCONT);
            }
            Err(error) => return Err(error),
        }
    }
}

impl HostFiles {
    /// Makes this process the host, and returns its ledger. If there is a host already, this process stands in for it
    /// until it exits, and then returns `None`.
    pub fn claim(request: &AttachRequest) -> io::Result<Option<(HostFiles, Ledger)>> {
        check_rundir(&request.settings.rundir, request.settings.rank)?;
        let paths = HostPaths::of(&request.settings)?;
        let lock = loop {
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&paths.lock)?;
            match file.try_lock() {
                Ok(()) if paths.is_lock(&file) => break file,
                // The last host removed the file after it was opened here.
                Ok(()) => {}
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if !paths.stand_in(request) => thread::sleep(RETRY_DELAY),
                // A host that was told to exit removes its files, so this one has died or lost its connection.
                Err(TryLockError::WouldBlock) if paths.is_lock(&file) => {
                    return Err(io::Error::other("the host has gone"));
                }
                Err(TryLockError::WouldBlock) => return Ok(None),
            }
        };
        let ledger = lock_file::load_ledger(&lock, request)?;
        let _ = fs::remove_file(paths.socket());
        let listener = UnixListener::bind(paths.socket())?;
        fs::set_permissions(paths.socket(), Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        // The saved ledger is out of date as soon as this host launches anything.
        lock_file::write(&lock, None)?;
        Ok(Some((HostFiles { paths, lock, listener }, ledger)))
    }

    /// The next stand-in and its request. A caller that sends anything else is dropped.
    pub fn accept(&self) -> Option<(UnixStream, AttachRequest)> {
        loop {
            let (socket, _) = self.listener.accept().ok()?;
            if let Some(request) = read_request(&socket) {
                return Some((socket, request));
            }
        }
    }

    /// Whether the files have been removed, so that no broker will find the host.
    pub fn are_removed(&self) -> bool {
        !self.paths.is_lock(&self.lock)
    }

    /// Saves a ledger for the next host. If that fails, this host must keep running.
    pub fn save(&self, ledger: &Ledger) -> io::Result<()> {
        let result = lock_file::write(&self.lock, Some(ledger));
        if result.is_err() {
            let _ = lock_file::write(&self.lock, None);
        }
        result
    }

    /// Removes the files, unless they are another host's by now.
    pub fn remove(self) {
        if !self.are_removed() {
            let _ = fs::remove_file(self.paths.socket());
            let _ = fs::remove_file(&self.paths.lock);
        }
    }
}

impl AsFd for HostFiles {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

fn read_request(socket: &UnixStream) -> Option<AttachRequest> {
    if ferroflux_sys::process::peer_of(socket).ok()?.uid != rustix::process::geteuid().as_raw() {
        return None;
    }
    socket.set_read_timeout(Some(REQUEST_TIMEOUT)).ok()?;
    serde_json::from_str(&BufReader::new(socket).lines().next()?.ok()?).ok()
}
