// SPDX-License-Identifier: MPL-2.0
//! The description of a process to start, and the ways in which starting it fails.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Child, SpawnEnvironment, Spawner, Strings};
use crate::affinity::CpuMask;
use crate::limits::{Limit, LimitKind};

/// The process group and session of a new process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProcessGroup {
    /// The caller's.
    #[default]
    Inherit,
    /// A group of its own.
    Own,
    /// A group of its own, in the foreground of the caller's terminal, which must be its standard input.
    Foreground,
    /// A session of its own, without a terminal.
    Session,
    /// A session of its own, controlled by the terminal that is its standard input.
    Terminal,
}

/// A process to start. It begins with default signal actions and no signal blocked.
///
/// ```
/// use ferroflux_sys::spawn::{Command, SpawnEnvironment, ProcessGroup, Strings};
///
/// let arguments = Strings::from_iter(["sh", "-c", "exit 3"]);
/// let environment = SpawnEnvironment::inherited();
/// let child = Command { group: ProcessGroup::Own, ..Command::new(&arguments, &environment) }.spawn()?;
/// assert_eq!(child.wait()?.code(), Some(3));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Command<'a> {
    /// The program and its arguments. A program without a slash is looked for in the `PATH` of `environment`.
    pub arguments: &'a Strings,
    /// The whole environment.
    pub environment: &'a SpawnEnvironment,
    /// The working directory, if not the caller's.
    pub directory: Option<&'a Path>,
    /// Descriptors of the caller, each with the number that it gets. Of the others, only 0, 1 and 2 are inherited.
    pub descriptors: &'a [(BorrowedFd<'a>, RawFd)],
    /// The limits that differ from the caller's.
    pub limits: &'a [Limit],
    /// The `cgroup.procs` files of the cgroups that it enters.
    pub cgroups: &'a [File],
    /// The file creation mask, if not the caller's.
    pub umask: Option<u32>,
    /// The processors that it may run on, if not the calling thread's.
    pub affinity: Option<&'a CpuMask>,
    /// Its `oom_score_adj`, if not the caller's.
    pub oom_adjustment: Option<i16>,
    /// Its process group and session.
    pub group: ProcessGroup,
    /// A signal that it gets when the calling thread ends.
    pub death_signal: Option<i32>,
    /// The directory to which a job's own files were written. The user did not choose it, so a script there runs even
    /// if it is mounted `noexec`.
    pub own_scripts: Option<&'a Path>,
}

impl<'a> Command<'a> {
    /// A command that inherits everything that is not given here.
    pub fn new(arguments: &'a Strings, environment: &'a SpawnEnvironment) -> Command<'a> {
        Command {
            arguments,
            environment,
            directory: None,
            descriptors: &[],
            limits: &[],
            cgroups: &[],
            umask: None,
            affinity: None,
            oom_adjustment: None,
            group: ProcessGroup::Inherit,
            death_signal: None,
            own_scripts: None,
        }
    }

    /// Starts the process. To start many, keep a [`Spawner`].
    pub fn spawn(&self) -> Result<Child, SpawnError> {
        Spawner::new().spawn(self)
    }

    /// The first file that has the program's name, of those that would be tried.
    pub fn find_program(&self) -> Option<PathBuf> {
        let directory = self.directory.unwrap_or(Path::new(""));
        let candidates = self.candidates(self.arguments.iter().next()?);
        candidates
            .iter()
            .map(|path| directory.join(OsStr::from_bytes(path)))
            .find(|path| path.is_file())
    }

    /// The paths at which the program may be, in the order to try them.
    pub(super) fn candidates(&self, program: &[u8]) -> Strings {
        if program.is_empty() || program.contains(&b'/') {
            return Strings::from_iter([program]);
        }
        let mut candidates = Strings::default();
        let search_path = self.environment.get("PATH").unwrap_or(b"/usr/local/bin:/usr/bin:/bin");
        for directory in search_path.split(|byte| *byte == b':') {
            candidates.push_joined(&[if directory.is_empty() { b"." } else { directory }, b"/", program]);
        }
        candidates
    }
}

/// Why a process did not start.
#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    /// The argument list is empty.
    #[error("the command is empty")]
    NoCommand,
    /// An argument, a variable or the directory holds a NUL.
    #[error("{0:?} holds a NUL byte, which no process can be given")]
    Nul(String),
    /// The program can't be run. The last field has the cause in words.
    #[error("{}: {}", .0.escape_debug(), .2)]
    Program(String, io::Error, String),
    /// The working directory can't be entered.
    #[error("can't enter the directory {:?}: {}", .0, describe(.1))]
    Directory(PathBuf, io::Error),
    /// A resource limit can't be set.
    #[error("can't set the limit {}: {}", .0, describe(.1))]
    Limit(LimitKind, io::Error),
    /// Another step failed.
    #[error("can't {}: {}", .0, describe(.1))]
    Setup(&'static str, io::Error),
}

impl SpawnError {
    /// The step of [`SpawnError::Setup`] that can fail because of the limits of the cgroup.
    pub const ENTER_CGROUP: &str = "enter the cgroup";

    /// The exit code that a shell would give: 127 for a missing program, 126 for one that can't be run, otherwise 1.
    pub fn exit_code(&self) -> u8 {
        match self {
            SpawnError::Program(_, error, _) if error.kind() == io::ErrorKind::NotFound => 127,
            SpawnError::Program(..) => 126,
            _ => 1,
        }
    }

    /// The error number of the system call that failed, or EINVAL.
    pub fn errno(&self) -> i32 {
        match self {
            SpawnError::NoCommand | SpawnError::Nul(_) => libc::EINVAL,
            SpawnError::Program(_, error, _)
            | SpawnError::Directory(_, error)
            | SpawnError::Limit(_, error)
            | SpawnError::Setup(_, error) => error.raw_os_error().unwrap_or(libc::EINVAL),
        }
    }
}

/// The system's text for an error, without the "(os error N)" that std adds.
pub fn describe(error: &io::Error) -> String {
    let mut text = error.to_string();
    text.truncate(text.rfind(" (os error ").unwrap_or(text.len()));
    text
}
