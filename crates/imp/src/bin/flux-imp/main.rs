// SPDX-License-Identifier: MPL-2.0
//! `flux-imp`, which is installed setuid root so that an unprivileged instance can run the jobs of guests (RFC 15).
//!
//! It forks at once, to separate privileges. The *frontend* gives up root for good, parses the caller's input and takes
//! the caller's signals. The *monitor* becomes wholly root, so that the caller can't touch it, and trusts nothing that
//! the frontend sends. It checks the request, writes the audit record, starts the program and cleans up after it. One
//! pipe leads from the first to the second.

mod audit;
mod config;
mod exec;
mod frontend;
mod kill;
mod label;
mod limits;
mod monitor;
mod run;
mod scripts;
#[allow(unsafe_code)]
mod system;

use std::error::Error;
use std::ffi::OsString;
use std::fmt;
use std::io::{self, PipeReader, Write};
use std::process::ExitCode;

use ferroflux_format::{JobId, UserId, text};
use ferroflux_imp::{NODE_FAULT, POSSIBLE_NODE_FAULT};
use rustix::process::{getegid, geteuid, getgid, getuid};

use audit::Audit;
use config::ImpConfig;
use limits::CallersLimits;

const USAGE: &str = "usage: flux-imp exec | kill SIGNAL JOBID | run NAME | whoami | version";

/// An error is the cause of a refusal, in words.
type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// An error for which this node is, or may be, to blame. The exit code tells the caller which.
#[derive(Debug)]
struct NodeError {
    cause: String,
    exit_code: u8,
}

impl fmt::Display for NodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Error for NodeError {}

fn node_fault(cause: impl fmt::Display) -> Box<dyn Error> {
    Box::new(NodeError {
        cause: cause.to_string(),
        exit_code: NODE_FAULT,
    })
}

fn possible_node_fault(cause: impl fmt::Display) -> Box<dyn Error> {
    Box::new(NodeError {
        cause: cause.to_string(),
        exit_code: POSSIBLE_NODE_FAULT,
    })
}

enum ImpCommand {
    Exec,
    Kill(i32, JobId),
    Run(String),
}

fn main() -> ExitCode {
    ExitCode::from(start().unwrap_or_else(|error| {
        print_error(&error.to_string());
        error.downcast_ref::<NodeError>().map_or(1, |error| error.exit_code)
    }))
}

fn print_error(message: &str) {
    let _ = writeln!(io::stderr(), "flux-imp: {}", text::escape(&message.replace('\n', " ")));
}

fn start() -> Result<u8> {
    let environment: Vec<_> = std::env::vars_os().collect();
    system::forget_caller()?;
    let arguments: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into())
        .collect();
    let print = |line: String| Ok(writeln!(io::stdout(), "flux-imp{line}").map(|()| 0)?);
    let command = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["version"] => return print(format!(" v{}", env!("CARGO_PKG_VERSION"))),
        ["whoami"] => {
            let (uid, euid, gid, egid) = (
                getuid().as_raw(),
                geteuid().as_raw(),
                getgid().as_raw(),
                getegid().as_raw(),
            );
            return print(format!(": uid={uid} euid={euid} gid={gid} egid={egid}"));
        }
        ["exec"] => ImpCommand::Exec,
        ["kill", signal, job] => ImpCommand::Kill(signal.parse().or(Err("the signal must be a number"))?, job.parse()?),
        ["run", name] => ImpCommand::Run(name.to_owned()),
        _ => return Err(USAGE.into()),
    };
    if !geteuid().is_root() {
        return Err(node_fault("this program is not installed setuid root"));
    }
    let caller = UserId(getuid().as_raw());
    let (from_frontend, to_monitor) = io::pipe().map_err(node_fault)?;
    match system::fork().map_err(|error| node_fault(format_args!("can't create a process: {error}")))? {
        Some(monitor) => {
            drop(from_frontend);
            frontend::serve(monitor, to_monitor, matches!(command, ImpCommand::Exec))
        }
        None => {
            drop(to_monitor);
            run_monitor(command, caller, from_frontend, environment)
        }
    }
}

/// The monitor's main function.
fn run_monitor(
    command: ImpCommand,
    caller: UserId,
    frontend: PipeReader,
    environment: Vec<(OsString, OsString)>,
) -> Result<u8> {
    system::become_root()?;
    let mut audit = Audit::new(command.name(), caller);
    let limits =
        CallersLimits::lift().map_err(|error| format!("can't lift the caller's resource limits: {error}").into());
    let outcome = limits.and_then(|limits| {
        let config = ImpConfig::read().map_err(node_fault)?;
        audit.file.clone_from(&config.audit_log);
        match command {
            ImpCommand::Exec => exec::exec(&config.exec, caller, &limits, frontend, &mut audit),
            ImpCommand::Kill(signal, job) => kill::kill(&config.exec, caller, signal, job, &mut audit),
            ImpCommand::Run(name) => run::run(&config, &name, caller, environment, frontend, &mut audit),
        }
    });
    if let Err(cause) = &outcome {
        audit.refuse(cause);
    }
    outcome
}

impl ImpCommand {
    fn name(&self) -> &'static str {
        match self {
            ImpCommand::Exec => "exec",
            ImpCommand::Kill(..) => "kill",
            ImpCommand::Run(_) => "run",
        }
    }
}
