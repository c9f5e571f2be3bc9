// SPDX-License-Identifier: MPL-2.0
//! The clone call, and the code that the child runs before exec.
//!
//! The child shares the memory and the thread-local storage of the calling thread, which is suspended. So it may not
//! allocate, lock or panic, and no signal handler may run in it: everything it needs is laid out in a [`ChildPlan`]
//! first.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::Pid;
use rustix::thread::Timespec;

use super::diagnosis::{self, MARKED_SCRIPT};
use super::{Child, Command, ProcessGroup, SpawnError, describe, script};
use crate::limits::LimitKind;
use crate::signal;

const STACK_BYTES: usize = 64 * 1024;
const BUSY_RETRIES: u32 = 200;
const BUSY_PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 5_000_000,
};

/// Starts processes, and keeps its stack for the next one.
///
/// It notes which signals are caught or ignored when it is made, and resets only those in each child. So make it after
/// the process has installed its handlers.
#[derive(Debug)]
pub struct Spawner {
    stack: Box<[MaybeUninit<u128>]>,
    handled_signals: Vec<c_int>,
}

/// Everything that the child reads, and the one place where it writes.
struct ChildPlan<'a> {
    command: &'a Command<'a>,
    handled_signals: &'a [c_int],
    directory: Option<CString>,
    oom_adjustment: Option<String>,
    /// Each descriptor's present number and the one that it must get.
    moves: Vec<(RawFd, RawFd)>,
    candidates: Vec<*const c_char>,
    /// A spare place, then the arguments: a script without `#!` is run by putting a shell in front.
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    failure: Option<(SetupStep, c_int)>,
}

#[derive(Clone, Copy)]
enum SetupStep {
    Program,
    Directory,
    Limit(LimitKind),
    Setup(&'static str),
}

impl Default for Spawner {
    fn default() -> Spawner {
        Spawner::new()
    }
}

impl Spawner {
    /// A spawner for the signal actions that the process has now.
    pub fn new() -> Spawner {
        let is_handled = |signal: &c_int| {
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: with no new action, sigaction only writes the old one; all zeros is a valid action too.
            unsafe {
                libc::sigaction(*signal, ptr::null(), action.as_mut_ptr());
                action.assume_init().sa_sigaction != libc::SIG_DFL
            }
        };
        Spawner {
            stack: Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()),
            handled_signals: (1..=libc::SIGRTMAX()).filter(is_handled).collect(),
        }
    }

    /// Starts a process, and returns once it runs its program.
    pub fn spawn(&mut self, command: &Command<'_>) -> Result<Child, SpawnError> {
        let program = command.arguments.iter().next().ok_or(SpawnError::NoCommand)?;
        let with_nul = |text: &[u8]| SpawnError::Nul(String::from_utf8_lossy(text).into_owned());
        if let Some(text) = command
            .arguments
            .find_nul()
            .or_else(|| command.environment.0.find_nul())
        {
            return Err(with_nul(text));
        }
        let directory = command.directory.map(|path| path.as_os_str().as_bytes());
        let candidates = command.candidates(program);
        let mut plan = ChildPlan {
            command,
            handled_signals: &self.handled_signals,
            directory: directory
                .map(|path| CString::new(path).map_err(|_| with_nul(path)))
                .transpose()?,
            oom_adjustment: command.oom_adjustment.map(|adjustment| adjustment.to_string()),
            moves: command
                .descriptors
                .iter()
                .map(|(source, target)| (source.as_raw_fd(), *target))
                .collect(),
            candidates: candidates.pointers(),
            arguments: [ptr::null()].into_iter().chain(command.arguments.pointers()).collect(),
            environment: command.environment.0.pointers(),
            failure: None,
        };
        let child = clone(&mut self.stack, &mut plan).map_err(|error| SpawnError::Setup("create a process", error))?;
        let Some((step, errno)) = plan.failure else {
            return Ok(child);
        };
        // This fails only if another thread, which collects every child, was first.
        let _ = child.wait();
        let cannot_run = |cause: Option<String>, error: io::Error| {
            let cause = cause.unwrap_or_else(|| describe(&error));
            SpawnError::Program(String::from_utf8_lossy(program).into_owned(), error, cause)
        };
        if matches!((step, errno), (SetupStep::Program, libc::EACCES))
            && let Some((script, arguments)) = script::through_interpreter(command)
        {
            let interpreted = Command {
                arguments: &arguments,
                own_scripts: None,
                ..*command
            };
            return match self.spawn(&interpreted) {
                // The user named the script, so the message is about that, as it is where the kernel runs it.
                Err(SpawnError::Program(_, error, _)) => {
                    Err(cannot_run(diagnosis::explain_by_header(&script, &error), error))
                }
                outcome => outcome,
            };
        }
        let error = io::Error::from_raw_os_error(errno);
        Err(match step {
            SetupStep::Program => cannot_run(diagnosis::explain(command, &error), error),
            SetupStep::Directory => SpawnError::Directory(command.directory.map(Into::into).unwrap_or_default(), error),
            SetupStep::Limit(kind) => SpawnError::Limit(kind, error),
            SetupStep::Setup(what) => SpawnError::Setup(what, error),
        })
    }
}

fn clone(stack: &mut [MaybeUninit<u128>], plan: &mut ChildPlan<'_>) -> io::Result<Child> {
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    let (top, plan) = (stack.as_mut_ptr_range().end.cast(), ptr::from_mut(plan).cast());
    signal::with_all_blocked(|| {
        // SAFETY: CLONE_VFORK suspends this thread until the child has called exec or exited, so the child has the
        // stack and the plan to itself, and both outlive its use of them.
        let pid = unsafe { libc::clone(enter, top, flags, plan) };
        Pid::from_raw(pid.max(0))
            .map(Child)
            .ok_or_else(io::Error::last_os_error)
    })
}

extern "C" fn enter(plan: *mut c_void) -> c_int {
    // SAFETY: `clone` passes a plan that nothing else touches until this process execs or exits.
    let plan = unsafe { &mut *plan.cast::<ChildPlan<'_>>() };
    plan.failure = Some(plan.set_up().err().unwrap_or_else(|| (SetupStep::Program, plan.exec())));
    127
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL)
}

fn check(result: c_int, step: SetupStep) -> Result<c_int, (SetupStep, c_int)> {
    if result < 0 { Err((step, errno())) } else { Ok(result) }
}

fn is_marked_script(path: &CStr) -> bool {
    let mut start = [0; MARKED_SCRIPT.len()];
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start)).is_ok() && start == *MARKED_SCRIPT
}

/// Closes the descriptors from `first` on, where close_range(2) is missing (before Linux 5.9) or forbidden.
/// Close-on-exec would not do: a descriptor that the caller has inherited need not have it.
///
/// # Safety
///
/// Only the child may call it, since it has a descriptor table of its own.
unsafe fn close_listed_from(first: RawFd) {
    // SAFETY: the child uses none of these descriptors again.
    let close = |number| _ = unsafe { libc::close(number) };
    // This makes room for the listing, in case the table is full.
    close(first);
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(listing) = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty()) else {
        return;
    };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&listing, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Ok(Ok(number)) = entry.file_name().to_str().map(str::parse::<RawFd>)
            && number >= first
            && number != listing.as_raw_fd()
        {
            close(number);
        }
    }
}

impl ChildPlan<'_> {
    fn set_up(&mut self) -> Result<(), (SetupStep, c_int)> {
        for procs in self.command.cgroups {
            rustix::io::write(procs, b"0")
                .map_err(|error| (SetupStep::Setup(SpawnError::ENTER_CGROUP), error.raw_os_error()))?;
        }
        // Descriptors come next: a child that hangs in a directory must not hold the pipes of other children open.
        self.move_descriptors()?;
        self.join_group()?;
        let command = self.command;
        if let Some(adjustment) = &self.oom_adjustment {
            // The kernel keeps this from spreading to the parent, whose memory is only borrowed.
            rustix::fs::open(
                c"/proc/self/oom_score_adj",
                OFlags::WRONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .and_then(|file| rustix::io::write(file, adjustment.as_bytes()))
            .map_err(|error| (SetupStep::Setup("adjust the out-of-memory score"), error.raw_os_error()))?;
        }
        for limit in command.limits {
            limit.apply().map_err(|error| {
                (
                    SetupStep::Limit(limit.kind),
                    error.raw_os_error().unwrap_or(libc::EINVAL),
                )
            })?;
        }
        if let Some(processors) = command.affinity {
            processors
                .bind(None)
                .map_err(|_| (SetupStep::Setup("bind to the processors"), errno()))?;
        }
        // SAFETY: the directory is a C string, the signal set is emptied before use, and no other call takes a pointer.
        unsafe {
            if let Some(signal) = command.death_signal {
                check(
                    libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong),
                    SetupStep::Setup("set a death signal"),
                )?;
            }
            if let Some(mask) = command.umask {
                libc::umask(mask);
            }
            if let Some(directory) = &self.directory {
                check(libc::chdir(directory.as_ptr()), SetupStep::Directory)?;
            }
            for &signal in self.handled_signals {
                libc::signal(signal, libc::SIG_DFL);
            }
            let mut none = MaybeUninit::uninit();
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        }
        Ok(())
    }

    fn move_descriptors(&mut self) -> Result<(), (SetupStep, c_int)> {
        const STEP: SetupStep = SetupStep::Setup("pass on a descriptor");
        let first_unused = self
            .moves
            .iter()
            .map(|(_, target)| target.saturating_add(1))
            .fold(3, RawFd::max);
        // SAFETY: these calls take no pointer, and act on the child's own copy of the descriptor table.
        unsafe {
            // A source that is also a target steps aside, or an earlier move could overwrite it.
            let is_target = |number| self.command.descriptors.iter().any(|(_, target)| *target == number);
            for (source, _) in self.moves.iter_mut().filter(|(source, _)| is_target(*source)) {
                *source = check(libc::fcntl(*source, libc::F_DUPFD_CLOEXEC, first_unused), STEP)?;
            }
            for &(source, target) in &self.moves {
                check(libc::dup2(source, target), STEP)?;
            }
            let mut first: RawFd = 3;
            while let Some(kept) = self
                .moves
                .iter()
                .map(|(_, target)| *target)
                .filter(|kept| *kept >= first)
                .min()
            {
                if first < kept && libc::syscall(libc::SYS_close_range, first, kept - 1, 0) < 0 {
                    for unused in first..kept {
                        libc::close(unused);
                    }
                }
                let Some(next) = kept.checked_add(1) else { break };
                first = next;
            }
            if libc::syscall(libc::SYS_close_range, first_unused, c_int::MAX, 0) < 0 {
                close_listed_from(first_unused);
            }
        }
        Ok(())
    }

    fn join_group(&self) -> Result<(), (SetupStep, c_int)> {
        let group = self.command.group;
        // SAFETY: none of these calls takes a pointer.
        unsafe {
            match group {
                ProcessGroup::Inherit => 0,
                ProcessGroup::Own | ProcessGroup::Foreground => {
                    check(libc::setpgid(0, 0), SetupStep::Setup("create a process group"))?
                }
                ProcessGroup::Session | ProcessGroup::Terminal => {
                    check(libc::setsid(), SetupStep::Setup("create a session"))?
                }
            };
            let taken = match group {
                ProcessGroup::Foreground => libc::tcsetpgrp(0, libc::getpgrp()),
                ProcessGroup::Terminal => libc::ioctl(0, libc::TIOCSCTTY, 0),
                _ => 0,
            };
            check(taken, SetupStep::Setup("take the terminal")).map(drop)
        }
    }

    /// Tries each candidate as execvp does. It returns only on failure, with the most telling error.
    fn exec(&mut self) -> c_int {
        let mut failure = libc::ENOENT;
        let (with_shell, environment) = (self.arguments.as_mut_ptr(), self.environment.as_ptr());
        for &candidate in self.candidates.iter().take_while(|candidate| !candidate.is_null()) {
            // SAFETY: both lists hold C strings and end in null; `arguments` has the spare place and a program.
            unsafe {
                libc::execve(candidate, with_shell.add(1), environment);
                // A program that the parent has just written is busy while another child has a copy of the descriptor.
                for _ in (0..BUSY_RETRIES).take_while(|_| errno() == libc::ETXTBSY) {
                    let _ = rustix::thread::nanosleep(&BUSY_PAUSE);
                    libc::execve(candidate, with_shell.add(1), environment);
                }
                match errno() {
                    libc::ENOENT | libc::ENOTDIR | libc::ESTALE | libc::ENODEV | libc::ETIMEDOUT => {}
                    libc::EACCES => failure = libc::EACCES,
                    // It names an interpreter, so it is not for the shell to run.
                    libc::ENOEXEC if is_marked_script(CStr::from_ptr(candidate)) => return libc::ENOEXEC,
                    libc::ENOEXEC => {
                        with_shell.write(c"/bin/sh".as_ptr());
                        with_shell.add(1).write(candidate);
                        libc::execve(*with_shell, with_shell, environment);
                        return libc::ENOEXEC;
                    }
                    other => return other,
                }
            }
        }
        failure
    }
}
