// SPDX-License-Identifier: MPL-2.0
//! Starting a program, and watching it.
//!
//! A user can stop or trace their process from the moment that it has their id. So the monitor waits neither for its
//! `exec` nor for its status where it could not hear the caller.

use std::fs;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, kill_process_group, waitid, waitpid,
};

use crate::system::ChildSignals;
use crate::{Result, node_fault, possible_node_fault, system};

/// How long a program whose caller has gone may take to end by itself.
const GRACE: Duration = Duration::from_secs(10);
/// How often it looks whether the child has exited while it was traced. The kernel tells only the tracer of that.
const CHECK_PERIOD: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// The kind of program.
#[derive(Clone, Copy, PartialEq)]
pub enum ProgramKind {
    /// It is killed when the frontend is.
    Script,
    /// It gets `SIGTERM` and some time, also when the caller closes the other end of its standard output.
    Shell,
}

/// Runs a command in a child that first does `prepare`, and returns its exit code as a shell would.
pub fn run(
    command: &mut Command,
    prepare: impl FnOnce() -> io::Result<()>,
    frontend: PipeReader,
    kind: ProgramKind,
) -> Result<u8> {
    let (failure, mut report) = io::pipe()?;
    let Some(child) = system::fork().map_err(|error| node_fault(format_args!("can't create a process: {error}")))?
    else {
        let _ = write!(report, "{}", prepare().err().unwrap_or_else(|| command.exec()));
        process::exit(1);
    };
    drop(report);
    watch(child, frontend, kind)?;
    let options = if kind == ProgramKind::Shell {
        WaitOptions::NOHANG
    } else {
        WaitOptions::empty()
    };
    let Some((_, status)) = waitpid(Some(child), options)? else {
        return Ok(128 + libc::SIGKILL as u8);
    };
    match io::read_to_string(failure)?.as_str() {
        "" => Ok(status
            .exit_status()
            .or(status.terminating_signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8),
        cause => Err(possible_node_fault(format_args!(
            "can't start {}: {cause}",
            command.get_program().display()
        ))),
    }
}

/// Passes the frontend's signals to a child's process group, until the child has exited or been killed.
fn watch(child: Pid, mut frontend: PipeReader, kind: ProgramKind) -> io::Result<()> {
    let (changes, output) = (ChildSignals::catch()?, io::stdout());
    // The child has not been collected, so its id is still its own. It may not have made its group yet.
    let send = |signal| _ = kill_process_group(child, signal).or_else(|_| kill_process(child, signal));
    while !has_exited(child, &changes)? {
        let mut events = vec![PollFd::new(&frontend, PollFlags::IN)];
        events.extend((kind == ProgramKind::Shell).then(|| PollFd::new(&output, PollFlags::empty())));
        events.push(PollFd::new(&changes, PollFlags::IN));
        retry_on_intr(|| poll(&mut events, Some(&CHECK_PERIOD)))?;
        let has_input = !events[0].revents().is_empty();
        let is_dismissed = kind == ProgramKind::Shell && !events[1].revents().is_empty();
        if !has_input && !is_dismissed {
            continue;
        }
        let mut byte = [0];
        if has_input && frontend.read(&mut byte)? == 1 {
            if let Some(signal) = Signal::from_named_raw(byte[0].into()).filter(|signal| *signal != Signal::KILL) {
                send(signal);
                continue;
            }
        } else if kind == ProgramKind::Shell {
            send(Signal::TERM);
            wait_for_exit(child, &changes, Instant::now() + GRACE)?;
        }
        send(Signal::KILL);
        break;
    }
    Ok(())
}

/// Whether the child has exited. It is not collected. If not, `changes` becomes readable when it does, unless it is
/// traced.
fn has_exited(child: Pid, changes: &ChildSignals) -> io::Result<bool> {
    changes.clear();
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Ok(waitid(WaitId::Pid(child), options)?.is_some() || is_zombie(child))
}

/// The first thread of a process is a zombie too while it waits for the others, so they are counted.
fn is_zombie(child: Pid) -> bool {
    let status = fs::read(format!("/proc/{}/status", child.as_raw_pid())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

/// Waits until the child has exited, but not beyond `deadline`.
fn wait_for_exit(child: Pid, changes: &ChildSignals, deadline: Instant) -> io::Result<()> {
    while !has_exited(child, changes)?
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        retry_on_intr(|| poll(&mut [PollFd::new(changes, PollFlags::IN)], Some(&left)))?;
    }
    Ok(())
}
