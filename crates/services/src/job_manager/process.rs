// SPDX-License-Identifier: MPL-2.0
//! Runs a site's hook or plug-in on a broker, through its subprocess server (RFC 42). Its output goes to the log.

use std::fmt::Display;
use std::time::Duration;

use ferroflux_format::{Rank, text};
use ferroflux_imp::SCRIPT_BEGINS;
use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::rexec::{Io, RexecCommand, RexecKill, RexecProgress, RexecStart, Write};
use ferroflux_wire::{Errno, Error, Matchtag};

use super::{Cx, JobManager};

/// How long the standard error of a process that has failed is waited for, if something else keeps its pipes open.
const STDERR_WAIT: Duration = Duration::from_millis(500);
/// How many characters of its last line are kept.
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
    last_error_line: String,
    /// The script that wrote that line, if the process is the IMP and runs a directory of them.
    script: Option<String>,
}

/// How a process ended.
pub struct ProcessExit {
    pub status: WaitStatus,
    /// The failure, if any, as a phrase that follows its name: `exited with exit code 1: no such file`.
    pub failure: Option<String>,
    /// Whether it failed because its broker was away.
    pub is_broker_away: bool,
}

/// The owner of a [`Process`], which says where the job manager keeps it and handles its end.
pub trait ProcessOwner: Clone + Display + 'static {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process>;

    /// After this call, [`ProcessOwner::process`] must no longer return the process.
    fn ended(&self, manager: &mut JobManager, exit: ProcessExit, cx: &mut Cx);
}

impl Process {
    /// Starts `cmdline` with the broker's environment and no input. It is killed if the job manager goes.
    pub fn start(rank: Rank, cmdline: Vec<String>, owner: impl ProcessOwner, cx: &mut Cx) -> Process {
        let cmd = RexecCommand {
            cmdline,
            ..RexecCommand::default()
        };
        let exec = RexecStart {
            cmd,
            flags: RexecStart::STDOUT | RexecStart::STDERR,
            local_flags: 0,
            signature: None,
        };
        let tag = cx.to(rank).stream(exec, move |manager, progress, cx| {
            on_progress(&owner, manager, progress, cx)
        });
        Process {
            rank,
            tag,
            pid: None,
            early_signal: None,
            status: None,
            last_error_line: String::new(),
            script: None,
        }
    }

    /// Forgets the id of a process that has gone with its broker, and returns whether it had started.
    pub fn forget_pid(&mut self) -> bool {
        self.pid.take().is_some()
    }

    /// Signals the process and its group.
    pub fn signal(&mut self, signum: i32, cx: &mut Cx) {
        match self.pid {
            // It may have ended meanwhile, which is no error.
            Some(pid) => {
                _ = cx.to(self.rank).call(
                    RexecKill {
                        which: pid.into(),
                        signum,
                    },
                    |_, _, _| {},
                )
            }
            None => self.early_signal = Some(signum),
        }
    }

    /// Kills the process, and stops listening for its end.
    pub fn abandon(mut self, cx: &mut Cx) {
        self.signal(libc::SIGKILL, cx);
        cx.forget(self.tag);
    }

    /// Handles a line of its standard error, and returns whether to log it.
    fn on_error_line(&mut self, line: &str) -> bool {
        // The marker need not begin the line, since the previous script's output may lack its last newline.
        if let Some((before, path)) = line.split_once(SCRIPT_BEGINS) {
            self.script = Some(path.chars().take(LONGEST_QUOTE).collect());
            self.last_error_line.clear();
            return !before.is_empty();
        }
        self.last_error_line = line.chars().take(LONGEST_QUOTE).collect();
        true
    }

    /// How it ended, given the error that ended its stream.
    fn exit(&self, error: Option<Error>) -> ProcessExit {
        let is_absence = |error: &Error| [Errno::EHOSTUNREACH, Errno::ENOSYS].contains(&error.errno);
        let is_broker_away = self.status.is_none() && error.as_ref().is_some_and(is_absence);
        let failure = match self.status {
            Some(WaitStatus::SUCCESS) => None,
            Some(status) => {
                let place = self
                    .script
                    .as_ref()
                    .map(|script| format!(" in {script}"))
                    .unwrap_or_default();
                let colon = if self.last_error_line.is_empty() { "" } else { ": " };
                Some(format!("{status}{place}{colon}{}", self.last_error_line))
            }
            None => error.map(|error| format!("could not be run: {error}")),
        };
        ProcessExit {
            status: self.status.unwrap_or(WaitStatus::exited(1)),
            failure,
            is_broker_away,
        }
    }
}

fn on_progress(
    owner: &impl ProcessOwner,
    manager: &mut JobManager,
    progress: Result<RexecProgress, Error>,
    cx: &mut Cx,
) {
    let process = owner.process(manager);
    match (progress, process) {
        (Ok(RexecProgress::Output { mut io, .. }), mut process) => {
            let bytes = io.take_bytes().unwrap_or_default();
            let output = String::from_utf8_lossy(&bytes);
            for line in output.lines().map(str::trim_end).filter(|line| !line.is_empty()) {
                let is_logged = match &mut process {
                    Some(process) if io.stream == "stderr" => process.on_error_line(line),
                    _ => true,
                };
                if is_logged {
                    cx.log(Level::Info, format_args!("{owner}: {}", text::escape(line)));
                }
            }
        }
        (Ok(RexecProgress::Started { pid }), Some(process)) => {
            process.pid = Some(pid);
            cx.to(process.rank).send(Write {
                matchtag: process.tag,
                io: Io::new("stdin", process.rank, b""),
            });
            if let Some(signum) = process.early_signal.take() {
                process.signal(signum, cx);
            }
        }
        (Ok(RexecProgress::Finished { status }), Some(process)) => {
            process.status = Some(status);
            let (owner, tag) = (owner.clone(), process.tag);
            let delay = if status == WaitStatus::SUCCESS {
                Duration::ZERO
            } else {
                STDERR_WAIT
            };
            cx.after(delay, move |manager, cx| {
                if let Some(exit) = owner
                    .process(manager)
                    .filter(|it| it.tag == tag)
                    .map(|it| it.exit(None))
                {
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
