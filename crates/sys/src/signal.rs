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

/// Sends a process `SIGUSR1` with another signal's number attached, which it finds in [`Received::wrapped`].
pub fn send_wrapped(pid: u32, signal: i32) -> io::Result<()> {
    let value = libc::sigval {
        sival_ptr: std::ptr::without_provenance_mut(WRAPPED + signal as usize),
    };
    // SAFETY: the kernel only copies the value, and nobody follows it as a pointer.
    if unsafe { libc::sigqueue(target(pid)?, libc::SIGUSR1, value) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Added to the number of a wrapped signal, to tell it from a value that another program attaches.
const WRAPPED: usize = 0x464c_5800;

/// The signals that a process takes itself, with a handler or by blocking them for a descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Handlers(u64);

impl Handlers {
    /// Those of a process, unless it has gone.
    pub fn of(pid: u32) -> Option<Handlers> {
        let [caught, blocked] = masks_of(pid, ["SigCgt:", "SigBlk:"])?;
        // A process that blocks even SIGSEGV has blocked everything for a moment, as shells do around a fork.
        Some(Handlers(if Handlers(blocked).contains(libc::SIGSEGV) {
            caught
        } else {
            caught | blocked
        }))
    }

    /// Whether the process takes this signal.
    pub fn contains(self, signal: i32) -> bool {
        is_in_mask(signal, self.0)
    }
}

/// Whether another process ignores a signal.
pub fn is_ignored_by(pid: u32, signal: i32) -> bool {
    masks_of(pid, ["SigIgn:"]).is_some_and(|[ignored]| is_in_mask(signal, ignored))
}

/// The sets of signals that /proc/PID/status has under these labels.
fn masks_of<const N: usize>(pid: u32, labels: [&str; N]) -> Option<[u64; N]> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mut masks = [0; N];
    for (mask, label) in masks.iter_mut().zip(labels) {
        *mask = u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(label))?.trim(), 16).ok()?;
    }
    Some(masks)
}

fn is_in_mask(signal: i32, mask: u64) -> bool {
    (1..=64).contains(&signal) && mask >> (signal - 1) & 1 == 1
}

/// The system's words for a standard signal, such as `Segmentation fault`.
pub fn description(signal: i32) -> Option<String> {
    // SAFETY: for a standard signal, strsignal returns a constant string that ends in NUL.
    let text = (1..=libc::SIGSYS)
        .contains(&signal)
        .then(|| unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) })?;
    Some(text.to_string_lossy().into_owned())
}

/// To kill(2), 0 and -1 mean whole classes of processes, which no caller wants.
fn target(pid: u32) -> io::Result<i32> {
    i32::try_from(pid)
        .ok()
        .filter(|pid| *pid > 1)
        .ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
}

fn send(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: kill takes no pointer.
    if unsafe { libc::kill(target, signal) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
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
    let named = NAMES
        .iter()
        .find(|(name, _)| *name == typed || name["SIG".len()..] == typed)
        .map(|&(_, number)| number);
    let numbered = || {
        text.parse()
            .ok()
            .filter(|number| (1..=libc::SIGRTMAX()).contains(number))
    };
    named.or_else(numbered).ok_or_else(|| UnknownSignal(text.to_owned()))
}

/// The name of a signal, such as `SIGTERM`. Real-time signals have none.
pub fn name(signal: i32) -> Option<&'static str> {
    NAMES
        .iter()
        .find(|&&(_, number)| number == signal)
        .map(|&(name, _)| name)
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

/// Calls `action` with all signals blocked in this thread. A thread that it starts therefore takes no signal that is
/// meant for a [`SignalQueue`], even if that is made later.
pub(crate) fn with_all_blocked<T>(action: impl FnOnce() -> T) -> T {
    let (mut all, mut former) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), former.as_mut_ptr());
    }
    let result = action();
    // SAFETY: the call above has written `former`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, former.as_ptr(), std::ptr::null_mut()) };
    result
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

    /// Queues every signal that can be caught, so that only SIGKILL and SIGSTOP act on the process.
    pub fn all() -> io::Result<SignalQueue> {
        disarm_reserved_signals();
        SignalQueue::new(&Vec::from_iter(1..=libc::SIGRTMAX()))
    }

    /// Takes the pending signals.
    pub fn take(&self) -> impl Iterator<Item = i32> + use<> {
        self.take_with_senders().into_iter().map(|signal| signal.signum)
    }

    /// Takes the pending signals, with what is known of each.
    pub fn take_with_senders(&self) -> Vec<Received> {
        const RECORD: usize = size_of::<libc::signalfd_siginfo>();
        let (mut received, mut records) = (Vec::new(), [0; 8 * RECORD]);
        loop {
            let length = rustix::io::read(&self.0, &mut records).unwrap_or(0);
            for at in (0..length).step_by(RECORD) {
                // SAFETY: the kernel writes whole records, and any bytes are a valid one.
                let record = unsafe { records[at..].as_ptr().cast::<libc::signalfd_siginfo>().read_unaligned() };
                let number = (record.ssi_ptr as usize)
                    .checked_sub(WRAPPED)
                    .filter(|number| (1..=64).contains(number));
                let wrapped = number
                    .filter(|_| record.ssi_code == libc::SI_QUEUE)
                    .map(|number| number as i32);
                received.push(Received {
                    signum: record.ssi_signo.cast_signed(),
                    sender: record.ssi_pid,
                    wrapped,
                });
            }
            if length < records.len() {
                return received;
            }
        }
    }
}

/// A signal that was taken from a [`SignalQueue`].
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// Its number.
    pub signum: i32,
    /// The process that sent it, or for SIGCHLD the child. It is 0 for the kernel and for another namespace's process.
    pub sender: u32,
    /// The signal that [`send_wrapped`] has attached to it.
    pub wrapped: Option<i32>,
}

/// The C library keeps a few signals below SIGRTMIN for itself, and lets no program block or catch them. Until it needs
/// one, that signal would end the process. So they get a handler that does nothing, by the system call itself.
fn disarm_reserved_signals() {
    extern "C" fn do_nothing(_: i32) {}
    const KERNEL_SET_BYTES: usize = 8;
    const NONE: usize = 0;
    // The kernel's form of an action differs by architecture, so one is made by the library, read back and copied.
    let mut action = [0usize; 16];
    // SAFETY: the handler does nothing, and `action` is larger than the structure that the kernel writes and reads.
    unsafe {
        let former = libc::signal(libc::SIGURG, do_nothing as extern "C" fn(i32) as libc::sighandler_t);
        if libc::syscall(
            libc::SYS_rt_sigaction,
            libc::SIGURG,
            NONE,
            action.as_mut_ptr(),
            KERNEL_SET_BYTES,
        ) == 0
        {
            for reserved in libc::SIGSYS + 1..libc::SIGRTMIN() {
                libc::syscall(
                    libc::SYS_rt_sigaction,
                    reserved,
                    action.as_ptr(),
                    NONE,
                    KERNEL_SET_BYTES,
                );
            }
        }
        libc::signal(libc::SIGURG, former);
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
        assert!(
            ["", "SIG", "0", "-9", "65", "SIGSIGKILL"]
                .iter()
                .all(|text| parse(text).is_err())
        );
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
