// SPDX-License-Identifier: MPL-2.0
//! Passing a warning signal, such as that of `flux batch --signal`, to the initial program and to the jobs.
//!
//! The instance ends with its program, and then cancels the jobs that are writing their checkpoints. So the signal must
//! not kill a program that has no handler for it, nor the commands which that program waits for.

use std::fs;

use ferroflux_format::Rank;
use ferroflux_sys::reap;
use ferroflux_sys::signal::{self, Handlers, Received};
use ferroflux_wire::proto::broker::Signalled;

use super::bash;
use crate::Level;
use crate::broker::{Broker, Cx};

/// The warning that a signal to the broker stands for, if it is one. The job shell sends a warning of any other number as
/// the value of a `SIGUSR1`, so that a `SIGTERM` which warns can be told from one that ends the job.
pub(in crate::broker) fn warning_in(signal: Received) -> Option<i32> {
    [libc::SIGUSR1, libc::SIGUSR2]
        .contains(&signal.signum)
        .then(|| signal.wrapped.unwrap_or(signal.signum))
}

impl Broker {
    pub(in crate::broker) fn on_warning(&mut self, signum: i32, cx: &mut Cx) {
        if self.rank != Rank::LEADER {
            return;
        }
        cx.log(Level::Info, format_args!("passing on signal {signum}"));
        if let Some((program, _)) = self.program.running {
            let uri = self.attributes.get("local-uri").unwrap_or_default();
            for pid in recipients(program, signum, uri) {
                let _ = signal::kill(pid, signum);
            }
        }
        cx.publish(Signalled { signum });
    }
}

/// The program and the processes of its group that are to get a signal.
fn recipients(program: u32, signum: i32, uri: &str) -> Vec<u32> {
    let (attached, mut commands): (Vec<u32>, Vec<u32>) = reap::group_members(program)
        .into_iter()
        .filter(|pid| *pid != program)
        .partition(|pid| is_attached_to_job(*pid, signum, uri));
    let program_has_handler = has_handler(program, signum) && !is_attached_to_job(program, signum, uri);
    // A shell runs its trap only once its command in the foreground has ended, so that gets the signal too. But if it
    // waits for a job, it would go on waiting, and the signal would only break a pipeline such as `flux run | tee`.
    let is_in_foreground = |pid: u32| !is_in_background(pid, program);
    let ends_foreground = program_has_handler && is_shell(program) && !attached.into_iter().any(is_in_foreground);
    commands.retain(|&pid| has_handler(pid, signum) || (ends_foreground && is_in_foreground(pid)));
    program_has_handler
        .then_some(program)
        .into_iter()
        .chain(commands)
        .collect()
}

fn is_shell(pid: u32) -> bool {
    const SHELLS: [&str; 10] = [
        "sh", "ash", "bash", "busybox", "csh", "dash", "ksh", "ksh93", "tcsh", "zsh",
    ];
    fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| SHELLS.iter().any(|name| program.ends_with(name)))
}

/// Whether a script has started a process with `&`. POSIX has such a command ignore SIGINT, and its children inherit that.
fn is_in_background(pid: u32, script: u32) -> bool {
    signal::is_ignored_by(pid, libc::SIGINT) && !signal::is_ignored_by(script, libc::SIGINT)
}

fn has_handler(pid: u32, signum: i32) -> bool {
    let Some(handlers) = Handlers::of(pid).filter(|handlers| handlers.contains(signum)) else {
        return false;
    };
    !bash::has_exit_trap(pid, handlers) || bash::may_trap(pid, signum)
}

/// Whether a process is a command such as `flux run` in this instance, which would signal its job a second time.
fn is_attached_to_job(pid: u32, signum: i32, uri: &str) -> bool {
    let arguments = bash::arguments(pid);
    let [program, subcommand, ..] = &arguments[..] else {
        return false;
    };
    program.rsplit(|byte| *byte == b'/').next() == Some(b"flux")
        && matches!(&subcommand[..], b"run" | b"alloc" | b"job")
        && has_handler(pid, signum)
        && reap::initial_variable(pid, "FLUX_URI").is_some_and(|theirs| theirs == uri.as_bytes())
}
