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

use crate::Level;
use crate::broker::{Broker, Cx};

/// The warning that a signal to the broker stands for, if it is one. The job shell sends a warning of any other number as
/// the value of a `SIGUSR1`, so that a `SIGTERM` which warns can be told from one that ends the job.
pub(in crate::broker) fn warning_in(signal: Received) -> Option<i32> {
    [libc::SIGUSR1, libc::SIGUSR2].contains(&signal.signum).then(|| signal.wrapped.unwrap_or(signal.signum))
}

impl Broker {
    pub(in crate::broker) fn take_warning(&mut self, signum: i32, cx: &mut Cx) {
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
    let mut processes = reap::group_members(program);
    processes.retain(|pid| *pid != program);
    processes.insert(0, program);
    // A shell runs its trap only once the command in the foreground has ended, so then that gets the signal too.
    let program_has_handler = has_handler(program, signum);
    processes.retain(|&pid| (program_has_handler || has_handler(pid, signum)) && !is_attached_to_job(pid, signum, uri));
    processes
}

fn has_handler(pid: u32, signum: i32) -> bool {
    let Some(handlers) = Handlers::of(pid).filter(|handlers| handlers.contains(signum)) else { return false };
    // A bash with an EXIT trap catches every fatal signal, only to run that trap and die. No script traps SIGSYS.
    let is_bash = fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.ends_with("bash"));
    if is_bash && handlers.contains(libc::SIGSYS) { may_trap(&bash_script(pid), signum) } else { true }
}

/// The text that a bash runs: the file that it keeps open as descriptor 255, or else the argument of `-c`.
fn bash_script(pid: u32) -> Vec<u8> {
    let file = format!("/proc/{pid}/fd/255");
    if fs::metadata(&file).is_ok_and(|found| found.is_file()) {
        return fs::read(file).unwrap_or_default();
    }
    arguments(pid).into_iter().skip(1).find(|word| !word.starts_with(b"-")).unwrap_or_default()
}

/// Whether a script names a signal as `trap` takes it. One that can't be split into words is taken to.
fn may_trap(script: &[u8], signum: i32) -> bool {
    let Some(words) = shlex::bytes::split(script) else { return true };
    let words: Vec<_> = words.iter().map(|word| String::from_utf8_lossy(word)).collect();
    let is_named = |word: &str| {
        let word = word.trim_end_matches(';');
        signal::parse(word) == Ok(signum) && word.parse::<i32>().is_err()
    };
    // A number means a signal only in the list that follows `trap ACTION`.
    let is_numbered = |start: usize| {
        let mut signals = words.iter().skip(start + 2).map_while(|word| match word.trim_end_matches(';') {
            "0" | "EXIT" | "ERR" => Some(0),
            other => signal::parse(other).ok(),
        });
        words[start] == "trap" && signals.any(|number| number == signum)
    };
    words.iter().any(|word| is_named(word)) || (0..words.len()).any(is_numbered)
}

/// Whether a process is a command such as `flux run` in this instance, which would signal its job a second time.
fn is_attached_to_job(pid: u32, signum: i32, uri: &str) -> bool {
    let arguments = arguments(pid);
    let [program, subcommand, ..] = &arguments[..] else { return false };
    program.rsplit(|byte| *byte == b'/').next() == Some(b"flux")
        && matches!(&subcommand[..], b"run" | b"alloc" | b"job")
        && has_handler(pid, signum)
        && reap::initial_variable(pid, "FLUX_URI").is_some_and(|theirs| theirs == uri.as_bytes())
}

fn arguments(pid: u32) -> Vec<Vec<u8>> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|byte| *byte == 0).map(<[u8]>::to_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_that_names_the_signal_may_trap_it() {
        for script in ["trap save USR1", "trap 'a\nb' TERM SIGUSR1; wait", "trap save 0 15 10", "it's unclear"] {
            assert!(may_trap(script.as_bytes(), libc::SIGUSR1), "{script}");
        }
        for script in ["#flux: --signal USR1\ntrap tidy EXIT\nsleep 10", "flux run sh -c 'trap save USR1; wait'"] {
            assert!(!may_trap(script.as_bytes(), libc::SIGUSR1), "{script}");
        }
    }
}
