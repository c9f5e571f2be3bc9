// SPDX-License-Identifier: MPL-2.0
//! The calls that need `unsafe`. Each relies on the process having one thread.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{ptr, thread};

use ferroflux_format::UserId;
use rustix::fs::Mode;
use rustix::process::{Gid, Pid, Signal, Uid, set_parent_process_death_signal, setsid, umask};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::{Result, possible_node_fault};

/// Resets the state that the caller controls: variables, descriptors, the directory, the umask and signals.
pub fn forget_caller() -> io::Result<()> {
    let open = fs::read_dir("/proc/self/fd")?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<io::Result<Vec<_>>>()?;
    // SAFETY: nothing in this process yet owns a descriptor above 2, or holds a pointer into the environment.
    unsafe {
        for number in open
            .iter()
            .filter_map(|name| name.to_str()?.parse().ok())
            .filter(|number| *number > 2)
        {
            libc::close(number);
        }
        libc::clearenv();
        for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
    Blocked::only(&[]);
    umask(Mode::from_raw_mode(0o022));
    std::env::set_current_dir("/")
}

/// The child's id, or in the child `None`.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child may go on as the parent would.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(Pid::from_raw(pid))
    }
}

/// Sets the real, effective and saved ids. For a user other than root there is no way back.
pub fn take_ids(user: Uid, group: Gid) -> io::Result<()> {
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}

/// Leaves the caller's ids, groups and terminal behind.
pub fn become_root() -> io::Result<()> {
    take_ids(Uid::ROOT, Gid::ROOT)?;
    set_thread_groups(&[])?;
    Ok(setsid().map(drop)?)
}

/// The signals that are held until they are asked for.
pub struct Blocked(libc::sigset_t);

impl Blocked {
    pub fn only(signals: &[i32]) -> Blocked {
        let mut set = MaybeUninit::uninit();
        // SAFETY: the set is emptied before it is read.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for &signal in signals {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
            Blocked(set.assume_init())
        }
    }

    pub fn wait(&self) -> i32 {
        let mut signal = 0;
        // SAFETY: both pointers are to our own variables.
        unsafe { libc::sigwait(&raw const self.0, &raw mut signal) };
        signal
    }
}

/// Readable after a child has changed its state. Unlike a pidfd, it works on every kernel.
pub struct ChildSignals(OwnedFd);

impl ChildSignals {
    pub fn catch() -> io::Result<ChildSignals> {
        let Blocked(set) = Blocked::only(&[libc::SIGCHLD]);
        // SAFETY: the set is initialised, and the new descriptor is ours alone.
        unsafe {
            match libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(ChildSignals(OwnedFd::from_raw_fd(descriptor))),
            }
        }
    }

    /// Takes the pending signal, if there is one.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }
}

impl AsFd for ChildSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for ChildSignals {
    /// The next program would inherit the blocked signal.
    fn drop(&mut self) {
        Blocked::only(&[]);
    }
}

/// Acts on files with the rights of a user and a group. Our real id stays root's, so the user can't signal us meanwhile.
pub fn acting_as<T>(user: UserId, group: u32, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    set_thread_res_gid(Gid::ROOT, Gid::from_raw(group), Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::from_raw(user.0), Uid::ROOT)?;
    let outcome = action();
    take_ids(Uid::ROOT, Gid::ROOT).and(outcome)
}

/// A user of the system's database.
pub struct Account {
    pub id: UserId,
    pub name: CString,
    pub home: PathBuf,
    group: u32,
}

impl Account {
    /// A database that is on the network may be away for a moment, so a failure is tried again before it counts.
    pub fn of(id: UserId) -> Result<Account> {
        const RETRIES: u32 = 5;
        let mut found = Account::look_up(id);
        for _ in 0..RETRIES {
            if found.is_err() {
                thread::sleep(Duration::from_secs(1));
                found = Account::look_up(id);
            }
        }
        match found {
            Ok(Some(account)) => Ok(account),
            Ok(None) => Err(format!("user {id} has no account on this node").into()),
            Err(error) => Err(possible_node_fault(format_args!("can't look up user {id}: {error}"))),
        }
    }

    fn look_up(id: UserId) -> io::Result<Option<Account>> {
        // SAFETY: errno is this thread's own. The result is null, or an entry with C strings that lasts until the next
        // such call.
        unsafe {
            *libc::__errno_location() = 0;
            let Some(entry) = libc::getpwuid(id.0).as_ref() else {
                let error = io::Error::last_os_error();
                return match error.raw_os_error() {
                    Some(0 | libc::ENOENT | libc::ESRCH) => Ok(None),
                    _ => Err(error),
                };
            };
            Ok(Some(Account {
                id,
                name: CStr::from_ptr(entry.pw_name).into(),
                home: OsStr::from_bytes(CStr::from_ptr(entry.pw_dir).to_bytes()).into(),
                group: entry.pw_gid,
            }))
        }
    }

    /// Acts on files with this user's rights.
    pub fn acting<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        acting_as(self.id, self.group, action)
    }

    /// A command whose environment has only the variables of a login as this user.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, name) = (Command::new(program), OsStr::from_bytes(self.name.to_bytes()));
        let path = if self.id.0 == 0 {
            "/usr/sbin:/usr/bin:/sbin:/bin"
        } else {
            "/usr/local/bin:/usr/bin:/bin"
        };
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", &self.home)
            .env("USER", name)
            .env("LOGNAME", name);
        command
    }

    /// Enters a cgroup, starts a session and takes this user's groups and ids for good. This process then dies with
    /// its parent.
    pub fn assume(&self, procs_files: &[File]) -> io::Result<()> {
        // SAFETY: the name is a C string.
        if unsafe { libc::initgroups(self.name.as_ptr(), self.group) } != 0 {
            return Err(io::Error::last_os_error());
        }
        for mut file in procs_files {
            file.write_all(b"0")?;
        }
        setsid()?;
        take_ids(Uid::from_raw(self.id.0), Gid::from_raw(self.group))?;
        if self.id.0 != 0 && take_ids(Uid::ROOT, Gid::from_raw(self.group)).is_ok() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    }
}
