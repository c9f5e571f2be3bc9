// SPDX-License-Identifier: MPL-2.0
//! The place of a host that outlives its broker: a locked file and a socket in the run directory.
//!
//! A broker always starts a new process for its host. If that finds the lock taken, it asks the holder through the
//! socket to serve the broker, and then only stands in for it: it exits when the host does.
//!
//! A host that has nothing to wait for writes its ledger into the file and exits, and the next one goes on with it.
//! A ledger is good only until the node restarts, since nothing here is synced.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;
use std::{process, thread};

use ferroflux_wire::proto::shell::{HostSettings, Incarnation, PROTOCOL};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::{Ledger, orphans};

/// A broker leaves a run directory in place that holds a file with this extension.
const KEEP: &str = ".keep";
/// The holder of the lock is about to listen, or to exit.
const RETRY: Duration = Duration::from_millis(10);
/// How often a stand-in sends the host SIGCONT.
const STOP_CHECK: Duration = Duration::from_secs(2);
const CALL_PATIENCE: Duration = Duration::from_secs(10);

/// What a stand-in tells the host, as a line of JSON after one with the [`PROTOCOL`].
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub uri: String,
    pub settings: HostSettings,
}

/// The content of the locked file. Its first three fields never change.
#[derive(Serialize, Deserialize)]
struct Mark {
    pid: u32,
    boot: String,
    protocol: u32,
}

/// The files of a host.
pub struct Home {
    place: Place,
    lock: File,
    listener: UnixListener,
}

struct Place {
    directory: File,
    rundir: PathBuf,
    stem: String,
}

impl Place {
    fn of(settings: &HostSettings) -> io::Result<Place> {
        let stem = format!("shell-host-{}", settings.rank);
        Ok(Place { directory: File::open(&settings.rundir)?, rundir: settings.rundir.clone(), stem })
    }

    fn file(&self) -> PathBuf {
        self.rundir.join(format!("{}{KEEP}", self.stem))
    }

    /// By way of the descriptor, since the path of a socket must be short.
    fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}.socket", self.directory.as_raw_fd(), self.stem).into()
    }

    fn holds(&self, file: &File) -> bool {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        fs::metadata(self.file()).map(identity).ok() == file.metadata().map(identity).ok()
    }

    /// Has the host serve a broker, and waits for as long as it does. Tells whether it took the call.
    fn stand_in(&self, call: &Call) -> bool {
        let Ok(mut socket) = UnixStream::connect(self.socket()) else { return false };
        let line = serde_json::to_string(call).unwrap_or_default();
        writeln!(socket, "{}\n{line}", PROTOCOL.newest).is_ok() && wait_for_host(&socket).unwrap_or(false)
    }
}

/// Waits until the host closes the socket, and tells whether it has answered. A task may stop the host meanwhile. The broker
/// is not its parent and won't hear of that, so the stand-in continues it.
fn wait_for_host(mut socket: &UnixStream) -> io::Result<bool> {
    let host = ferroflux_sys::process::peer_of(socket)?.pid;
    socket.set_read_timeout(Some(STOP_CHECK))?;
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

impl Home {
    /// Makes this process the host, and gives it its ledger. If there is a host, it stands in, and then gives nothing.
    pub fn claim(call: &Call) -> io::Result<Option<(Home, Ledger)>> {
        let place = Place::of(&call.settings)?;
        let lock = loop {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(place.file())?;
            match file.try_lock() {
                Ok(()) if place.holds(&file) => break file,
                Ok(()) => {}
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if !place.stand_in(call) => thread::sleep(RETRY),
                Err(TryLockError::WouldBlock) if place.holds(&file) => {
                    return Err(io::Error::other("the host has gone"));
                }
                Err(TryLockError::WouldBlock) => return Ok(None),
            }
        };
        let ledger = inherit(&lock, call)?;
        let _ = fs::remove_file(place.socket());
        let listener = UnixListener::bind(place.socket())?;
        fs::set_permissions(place.socket(), Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        let home = Home { place, lock, listener };
        home.write(None)?;
        Ok(Some((home, ledger)))
    }

    fn write(&self, ledger: Option<&Ledger>) -> io::Result<()> {
        let mark = Mark { pid: process::id(), boot: boot_id(), protocol: PROTOCOL.newest };
        let bytes = postcard::to_extend(&(mark, ledger), Vec::new()).map_err(io::Error::other)?;
        self.lock.write_all_at(&bytes, 0)?;
        self.lock.set_len(bytes.len() as u64)
    }

    /// The next stand-in, and its call, unless that is in another protocol.
    pub fn accept(&self) -> Option<(UnixStream, Option<Call>)> {
        let read = |socket: &UnixStream| {
            let peer = ferroflux_sys::process::peer_of(socket).ok()?;
            (peer.uid == rustix::process::geteuid().as_raw()).then_some(())?;
            socket.set_read_timeout(Some(CALL_PATIENCE)).ok()?;
            let mut lines = BufReader::new(socket).lines();
            let (protocol, call) = (lines.next()?.ok()?.parse::<u32>().ok()?, lines.next()?.ok()?);
            if protocol == PROTOCOL.newest { serde_json::from_str(&call).ok().map(Some) } else { Some(None) }
        };
        let mut sockets = std::iter::from_fn(|| self.listener.accept().ok());
        sockets.find_map(|(socket, _)| read(&socket).map(|call| (socket, call)))
    }

    /// Whether the files have been removed, so that no broker will find the host.
    pub fn is_lost(&self) -> bool {
        !self.place.holds(&self.lock)
    }

    /// Leaves a ledger to the next host. On failure the host must stay.
    pub fn bequeath(&self, ledger: &Ledger) -> io::Result<()> {
        self.write(Some(ledger)).inspect_err(|_| drop(self.write(None)))
    }

    /// Leaves nothing.
    pub fn remove(self) {
        if !self.is_lost() {
            let _ = fs::remove_file(self.place.socket());
            let _ = fs::remove_file(self.place.file());
        }
    }
}

impl AsFd for Home {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// The ledger of the last host, or a new one if that left none.
fn inherit(mut file: &File, call: &Call) -> io::Result<Ledger> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let last = postcard::take_from_bytes::<Mark>(&bytes).ok();
    if let Some((mark, rest)) = last.filter(|(mark, _)| !mark.boot.is_empty() && mark.boot == boot_id()) {
        match postcard::from_bytes(rest) {
            Ok(Some(ledger)) if mark.protocol == PROTOCOL.newest => return Ok(ledger),
            _ => orphans::sweep_jobs_of(mark.pid, &call.uri),
        }
    }
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(Ledger::new(call.settings.rank, Some(Incarnation(u64::from_le_bytes(random)))))
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}
