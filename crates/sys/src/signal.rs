// SPDX-License-Identifier: MPL-2.0
//! Sending signals by number, and receiving them through a descriptor.
#![allow(unsafe_code)]

use std::io;
use std::mem::{MaybeUninit, size_of};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

/// Sends `signal` to one process. Signal 0 only checks that it exists.
pub fn kill(pid: u32, signal: i32) -> io::Result<()> {
    send(target(pid)?, signal)
}

/// Sends `signal` to every process of a process group. Signal 0 only checks that the group has a member.
pub fn kill_group(group: u32, signal: i32) -> io::Result<()> {
    send(-target(group)?, signal)
}

/// The system's words for a standard signal, such as `Segmentation fault`.
pub fn description(signal: i32) -> Option<String> {
    // SAFETY: for a standard signal, strsignal returns a constant string that ends in NUL.
    let text =
        (1..=libc::SIGSYS).contains(&signal).then(|| unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) })?;
    Some(text.to_string_lossy().into_owned())
}

/// To kill(2), 0 and -1 mean whole classes of processes, which no caller wants.
fn target(pid: u32) -> io::Result<i32> {
    i32::try_from(pid).ok().filter(|pid| *pid > 1).ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
}

fn send(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: kill takes no pointer.
    if unsafe { libc::kill(target, signal) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

macro_rules! named {
    ($($signal:ident)*) => { [$((stringify!($signal), libc::$signal)),*] };
}

const NAMES: [(&str, i32); 30] = named!(
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM
    SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS
);

/// Text that names no signal.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown signal {0:?}: expected a name such as SIGTERM or USR1, or a number from 1 to 64")]
pub struct UnknownSignal(String);

/// Reads `SIGUSR1`, `USR1`, `usr1` or `10`.
pub fn parse(text: &str) -> Result<i32, UnknownSignal> {
    let typed = text.to_ascii_uppercase();
    let named =
        NAMES.iter().find(|(name, _)| *name == typed || name["SIG".len()..] == typed).map(|&(_, number)| number);
    let numbered = || text.parse().ok().filter(|number| (1..=libc::SIGRTMAX()).contains(number));
    named.or_else(numbered).ok_or_else(|| UnknownSignal(text.to_owned()))
}

/// The name of a signal, such as `SIGTERM`. Real-time signals have none.
pub fn name(signal: i32) -> Option<&'static str> {
    NAMES.iter().find(|&&(_, number)| number == signal).map(|&(name, _)| name)
}

/// Whether this process ignores a signal, as one that `nohup` started ignores SIGHUP.
pub fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, sigaction only writes the old one. Zeros are a valid value if it fails.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// A descriptor that is readable while one of a set of signals is pending. It never blocks.
#[derive(Debug)]
pub struct SignalQueue(OwnedFd);

impl SignalQueue {
    /// Blocks `signals` in this thread and queues them here. Call it before starting threads, which inherit the mask.
    pub fn new(signals: &[i32]) -> io::Result<SignalQueue> {
        let mut set = MaybeUninit::uninit();
        // SAFETY: sigemptyset initialises the set before the other calls read it, and the new descriptor is ours alone.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for &signal in signals {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
            // An ignored SIGCHLD, which exec preserves, would make the kernel discard exit statuses.
            if signals.contains(&libc::SIGCHLD) {
                libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            }
            match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(SignalQueue(OwnedFd::from_raw_fd(descriptor))),
            }
        }
    }

    /// Takes the pending signals, up to eight of them.
    pub fn take(&self) -> impl Iterator<Item = i32> + use<> {
        const RECORD: usize = size_of::<libc::signalfd_siginfo>();
        let mut records = [0; 8 * RECORD];
        let length = rustix::io::read(&self.0, &mut records).unwrap_or(0);
        // A record opens with the signal's number.
        (0..length).step_by(RECORD).map(move |at| i32::from_ne_bytes(std::array::from_fn(|byte| records[at + byte])))
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_a_name_or_a_number() {
        for text in ["SIGKILL", "KILL", "kill", "9"] {
            assert_eq!(parse(text).map(name), Ok(Some("SIGKILL")));
        }
        assert!(["", "SIG", "0", "-9", "65", "SIGSIGKILL"].iter().all(|text| parse(text).is_err()));
    }

    #[test]
    fn ids_that_mean_many_processes_are_refused() {
        for pid in [0, 1, u32::MAX] {
            assert_eq!(kill(pid, 0).unwrap_err().raw_os_error(), Some(libc::ESRCH));
            assert_eq!(kill_group(pid, 0).unwrap_err().raw_os_error(), Some(libc::ESRCH));
        }
        kill(std::process::id(), 0).unwrap();
    }
}
