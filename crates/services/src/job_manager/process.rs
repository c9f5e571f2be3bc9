// SPDX-License-Identifier: MPL-2.0
//! Running a site's hook or plug-in on a broker, through its subprocess server (RFC 42). What it prints goes to the log.

use std::fmt::Display;
use std::time::Duration;

use ferroflux_format::{Rank, text};
use ferroflux_imp::SCRIPT_BEGINS;
use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::rexec::{Command, Exec, Io, Kill, Progress, Write};
use ferroflux_wire::{Errno, Error, Matchtag};

use super::{Cx, JobManager};

/// How long the last words of a process that has failed are waited for, if something else keeps its pipes open.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How much of those is kept.
const LONGEST_QUOTE: usize = 200;

/// A process that was asked for, and has not ended.
pub struct Process {
    rank: Rank,
    tag: Matchtag,
    pid: Option<u32>,
    /// A signal that came before it had started.
    early_signal: Option<i32>,
    status: Option<WaitStatus>,
    /// The last line of its standard error.
    last_words: String,
    /// The script that wrote that line, if the process is the IMP and runs a directory of them.
    script: Option<String>,
}

/// How a process ended.
pub struct Exit {
    pub status: WaitStatus,
    /// What went wrong, if anything did, to follow its name: `exited with exit code 1: no such file`.
    pub failure: Option<String>,
    /// Whether that was the absence of its broker.
    pub is_cut_off: bool,
}

/// Where the job manager keeps a [`Process`], and what it does when that ends.
pub trait Owner: Clone + Display + 'static {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process>;

    /// It must no longer give the process after this.
    fn ended(&self, manager: &mut JobManager, exit: Exit, cx: &mut Cx);
}

impl Process {
    /// Starts `cmdline` with the broker's environment and no input. It is killed if the job manager goes.
    pub fn start(rank: Rank, cmdline: Vec<String>, owner: impl Owner, cx: &mut Cx) -> Process {
        let cmd = Command { cmdline, ..Command::default() };
        let exec = Exec { cmd, flags: Exec::STDOUT | Exec::STDERR, local_flags: 0, signature: None };
        let tag = cx.to(rank).stream(exec, move |manager, progress, cx| take_progress(&owner, manager, progress, cx));
        Process { rank, tag, pid: None, early_signal: None, status: None, last_words: String::new(), script: None }
    }

    /// For a process that has gone with its broker. Tells whether it had started.
    pub fn forget_pid(&mut self) -> bool {
        self.pid.take().is_some()
    }

    /// Signals the process and its group.
    pub fn signal(&mut self, signum: i32, cx: &mut Cx) {
        match self.pid {
            // It may have ended meanwhile, which is no error.
            Some(pid) => _ = cx.to(self.rank).call(Kill { which: pid.into(), signum }, |_, _, _| {}),
            None => self.early_signal = Some(signum),
        }
    }

    /// Kills the process, and hears no more of it.
    pub fn abandon(mut self, cx: &mut Cx) {
        self.signal(libc::SIGKILL, cx);
        cx.forget(self.tag);
    }

    /// Takes a line of its standard error, and tells whether that belongs in the log.
    fn take_error_line(&mut self, line: &str) -> bool {
        // The script before it may have left its last line open.
        if let Some((before, path)) = line.split_once(SCRIPT_BEGINS) {
            self.script = Some(path.chars().take(LONGEST_QUOTE).collect());
            self.last_words.clear();
            return !before.is_empty();
        }
        self.last_words = line.chars().take(LONGEST_QUOTE).collect();
        true
    }

    /// How it ended, given the error that ended its stream.
    fn exit(&self, error: Option<Error>) -> Exit {
        let is_absence = |error: &Error| [Errno::EHOSTUNREACH, Errno::ENOSYS].contains(&error.errno);
        let is_cut_off = self.status.is_none() && error.as_ref().is_some_and(is_absence);
        let failure = match self.status {
            Some(WaitStatus::SUCCESS) => None,
            Some(status) => {
                let place = self.script.as_ref().map(|script| format!(" in {script}")).unwrap_or_default();
                let colon = if self.last_words.is_empty() { "" } else { ": " };
                Some(format!("{status}{place}{colon}{}", self.last_words))
            }
            None => error.map(|error| format!("could not be run: {error}")),
        };
        Exit { status: self.status.unwrap_or(WaitStatus::exited(1)), failure, is_cut_off }
    }
}

fn take_progress(owner: &impl Owner, manager: &mut JobManager, progress: Result<Progress, Error>, cx: &mut Cx) {
    let process = owner.process(manager);
    match (progress, process) {
        (Ok(Progress::Output { mut io, .. }), mut process) => {
            let bytes = io.take_bytes().unwrap_or_default();
            let output = String::from_utf8_lossy(&bytes);
            for line in output.lines().map(str::trim_end).filter(|line| !line.is_empty()) {
                let is_logged = match &mut process {
                    Some(process) if io.stream == "stderr" => process.take_error_line(line),
                    _ => true,
                };
                if is_logged {
                    cx.log(Level::Info, format_args!("{owner}: {}", text::escape(line)));
                }
            }
        }
        (Ok(Progress::Started { pid }), Some(process)) => {
            process.pid = Some(pid);
            cx.to(process.rank).send(Write { matchtag: process.tag, io: Io::new("stdin", process.rank, b"") });
            process.early_signal.take().inspect(|&signum| process.signal(signum, cx));
        }
        (Ok(Progress::Finished { status }), Some(process)) => {
            process.status = Some(status);
            let (owner, tag) = (owner.clone(), process.tag);
            let delay = if status == WaitStatus::SUCCESS { Duration::ZERO } else { LAST_WORDS };
            cx.after(delay, move |manager, cx| {
                if let Some(exit) = owner.process(manager).filter(|it| it.tag == tag).map(|it| it.exit(None)) {
                    cx.forget(tag);
                    owner.ended(manager, exit, cx);
                }
            });
        }
        (Err(error), Some(process)) => {
            let exit = process.exit(Some(error));
            owner.ended(manager, exit, cx);
        }
        _ => {}
    }
}
