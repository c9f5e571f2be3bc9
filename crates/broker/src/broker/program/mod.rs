// SPDX-License-Identifier: MPL-2.0
//! The initial program, whose end ends the instance, and the environment that the broker's children get.

mod bash;
mod batch_report;
mod variables;
mod warning;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;
use std::{env, iter};

use ferroflux_format::JobId;
use ferroflux_job::WaitStatus;
use ferroflux_sys::limits::Limit;
use ferroflux_sys::spawn::{Command, ProcessGroup, SpawnEnvironment, Strings};
use ferroflux_sys::{local, signal};
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::{PROGRAM_FINISHED, Stage};

use super::{Broker, Cx};
use crate::Level;
pub(super) use warning::warning_in;

/// How long the program has to end when the instance is shut down.
const GRACE: Duration = Duration::from_secs(20);

/// The initial program that rank 0 runs.
pub enum ProgramKind {
    /// Nothing: the instance lasts until it is shut down.
    Nothing,
    /// An interactive shell.
    Shell,
    /// This program, with its arguments.
    Command(Vec<OsString>),
}

impl ProgramKind {
    /// One word is a line for the shell, unless it names a file.
    pub fn new(command: Vec<OsString>, is_wanted: bool) -> Result<ProgramKind, Error> {
        match &command[..] {
            _ if !is_wanted => Ok(ProgramKind::Nothing),
            [] if io::stdin().is_terminal() => Ok(ProgramKind::Shell),
            [] => Err(Error::invalid(
                "no program was given, and an interactive shell needs a terminal",
            )),
            [line] if line.as_bytes().iter().any(is_shell_syntax) && !Path::new(line).is_file() => {
                Ok(ProgramKind::Command(vec![shell(), "-c".into(), line.clone()]))
            }
            _ => Ok(ProgramKind::Command(command)),
        }
    }
}

fn is_shell_syntax(byte: &u8) -> bool {
    b" \t\n;|&<>$`()*?~".contains(byte)
}

fn shell() -> OsString {
    env::var_os("SHELL")
        .filter(|shell| !shell.is_empty())
        .unwrap_or_else(|| "/bin/sh".into())
}

pub struct InitialProgram {
    plan: ProgramKind,
    environment: SpawnEnvironment,
    /// The limit on open files from before the broker raised its own.
    limits: Vec<Limit>,
    running: Option<(u32, ProcessGroup)>,
    /// Whether it has been sent a signal that asks it to end.
    was_interrupted: bool,
}

impl InitialProgram {
    pub fn new(
        plan: ProgramKind,
        uri: &str,
        bin: &Path,
        enclosing: Option<JobId>,
        limit: Option<Limit>,
    ) -> InitialProgram {
        let mut environment = SpawnEnvironment::inherited();
        variables::remove_job_variables(&mut environment);
        local::correct_hostname(&mut environment);
        // The broker's own files go to the same replacement, and there is no log yet.
        let _ = local::prepare_tmpdir(&mut environment, None);
        environment.set("FLUX_URI", uri);
        environment.set("PATH", path_with(bin).as_bytes());
        if let Some(job) = enclosing {
            environment.set("FLUX_ENCLOSING_ID", job.to_string());
            // A batch script needs these numbers as a task does, to choose its input or to go on from a checkpoint.
            for name in ["FLUX_JOB_CC", "FLUX_JOB_ATTEMPT"] {
                if let Ok(number) = env::var(name) {
                    environment.set(name, number);
                }
            }
        }
        InitialProgram {
            plan,
            environment,
            limits: limit.into_iter().collect(),
            running: None,
            was_interrupted: false,
        }
    }

    /// No program, for a simulated broker.
    pub fn none() -> InitialProgram {
        InitialProgram {
            plan: ProgramKind::Nothing,
            environment: SpawnEnvironment::default(),
            limits: Vec::new(),
            running: None,
            was_interrupted: false,
        }
    }

    /// A command with the environment and the limits that the broker's children get.
    pub fn command<'a>(&'a self, arguments: &'a Strings) -> Command<'a> {
        Command {
            limits: &self.limits,
            ..Command::new(arguments, &self.environment)
        }
    }

    /// Passes a signal on, and says whether the program runs.
    pub fn signal(&mut self, signum: i32) -> bool {
        self.was_interrupted = true;
        let _ = match self.running {
            None => return false,
            // It shares the broker's terminal, which has sent it these already.
            Some((_, ProcessGroup::Inherit)) if [libc::SIGINT, libc::SIGQUIT].contains(&signum) && is_foreground() => {
                Ok(())
            }
            // An interactive shell ignores these, but ends on SIGHUP.
            Some((pid, _))
                if matches!(self.plan, ProgramKind::Shell) && [libc::SIGTERM, libc::SIGALRM].contains(&signum) =>
            {
                signal::kill(pid, libc::SIGHUP)
            }
            Some((pid, ProcessGroup::Inherit)) => signal::kill(pid, signum),
            Some((pid, _)) => signal::kill_group(pid, signum),
        };
        true
    }
}

/// The search path, led by `bin` unless the `flux` that it finds is there already.
fn path_with(bin: &Path) -> OsString {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let found = env::split_paths(&path)
        .map(|directory| directory.join("flux"))
        .find(|flux| flux.exists());
    if found
        .filter(|flux| flux.is_absolute())
        .and_then(|flux| flux.canonicalize().ok())
        == bin.join("flux").canonicalize().ok()
    {
        return path;
    }
    env::join_paths(iter::once(bin.to_owned()).chain(env::split_paths(&path))).unwrap_or(path)
}

fn is_foreground() -> bool {
    let group = File::open("/dev/tty")
        .ok()
        .and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
    group == Some(rustix::process::getpgrp())
}

impl Broker {
    pub(super) fn start_program(&mut self, cx: &mut Cx) {
        let arguments = match &self.program.plan {
            ProgramKind::Nothing => return,
            ProgramKind::Shell => Strings::from_iter([shell().as_bytes()]),
            ProgramKind::Command(words) => words.iter().map(|word| word.as_bytes()).collect(),
        };
        // On a terminal it stays in the broker's group, so that job control treats the two as one.
        let group = if File::open("/dev/tty").is_ok() {
            ProcessGroup::Inherit
        } else {
            ProcessGroup::Own
        };
        // A batch script is among the files of the job that this broker runs as.
        let job_directory = env::var_os("FLUX_JOB_TMPDIR");
        match (Command {
            group,
            own_scripts: job_directory.as_ref().map(Path::new),
            ..self.program.command(&arguments)
        })
        .spawn()
        {
            Ok(child) => {
                self.program.running = Some((child.id(), group));
                self.helpers.watch(child, Broker::program_exited);
            }
            Err(error) => {
                cx.log(Level::Error, format_args!("cannot run the initial program: {error}"));
                self.end(error.exit_code(), cx);
            }
        }
    }

    fn program_exited(&mut self, status: i32, cx: &mut Cx) {
        self.program.running = None;
        if !self.program.was_interrupted && WaitStatus(status).signal().is_none() {
            self.attributes.set(PROGRAM_FINISHED, 1);
        }
        cx.log(
            Level::Info,
            format_args!("the initial program has ended ({})", ExitStatus::from_raw(status)),
        );
        let code = WaitStatus(status).exit_code();
        if self.life.stage == Stage::Run && self.runs_batch_script() {
            self.report_and_end(code, cx);
        } else {
            self.end(code, cx);
        }
    }

    /// Asks the program to end, and kills it if it does not. Returns whether it was running.
    pub(super) fn hang_up_program(&mut self, cx: &mut Cx) -> bool {
        cx.after(GRACE, |broker, _| _ = broker.program.signal(libc::SIGKILL));
        self.program.signal(libc::SIGHUP)
    }
}
