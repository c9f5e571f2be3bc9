// SPDX-License-Identifier: MPL-2.0
//! The unprivileged process, and the messages that it sends to the monitor.
//!
//! For `exec` that is first the request: its length, and then plain fields with a NUL between them. After that each
//! byte is a signal to pass on. When the pipe closes, because the frontend was killed, the monitor ends the program.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::path::PathBuf;
use std::process::Command;

use ferroflux_format::{JobId, json};
use ferroflux_imp::input::{ExecRequest, KernelLimits};
use rustix::process::{Pid, WaitOptions, getgid, getuid, waitpid};

use crate::Result;
use crate::system::{self, Blocked};

const LONGEST_INPUT: u64 = 128 << 20;
/// Stands for a part of R that is absent.
const ABSENT: &str = "-";

/// Returns the monitor's exit code.
pub fn serve(monitor: Pid, mut pipe: PipeWriter, has_input: bool) -> Result<u8> {
    system::take_ids(getuid(), getgid())?;
    let mut job = None;
    if has_input {
        let request = read_input();
        job = request.as_ref().ok().map(|request| request.job);
        let text = request.map_or_else(
            |error| error.to_string().replace('\0', " "),
            |request| flatten(&request),
        );
        // A monitor that has refused already does not listen.
        let _ = pipe
            .write_all(&(text.len() as u64).to_ne_bytes())
            .and_then(|()| pipe.write_all(text.as_bytes()));
    }
    use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};
    let signals = Blocked::only(&[SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2]);
    loop {
        if let Some((_, status)) = waitpid(Some(monitor), WaitOptions::NOHANG)? {
            if let Some(job) = job
                && status.signaled()
            {
                clean_up(job);
            }
            return Ok(status.exit_status().ok_or("the privileged process was killed")? as u8);
        }
        let _ = match signals.wait() {
            SIGCHLD => Ok(()),
            SIGUSR1 => pipe.write_all(&[SIGKILL as u8]),
            other => pipe.write_all(&[other as u8]),
        };
    }
}

/// Asks a new IMP, as the caller could, to end the job of a monitor that was killed.
fn clean_up(job: JobId) {
    let arguments = ["kill".into(), libc::SIGKILL.to_string(), job.0.to_string()];
    let _ = Command::new("/proc/self/exe").args(arguments).status();
}

fn read_input() -> Result<ExecRequest> {
    let mut input = Vec::new();
    if io::stdin().take(LONGEST_INPUT).read_to_end(&mut input)? as u64 == LONGEST_INPUT {
        return Err("it is too long".into());
    }
    Ok(json::parse(&input)?)
}

fn flatten(
    ExecRequest {
        signed,
        job,
        adds_tasks,
        limits,
    }: &ExecRequest,
) -> String {
    let list = |paths: &Vec<PathBuf>| {
        paths
            .iter()
            .map(|path| format!("{} ", path.display()))
            .collect::<String>()
    };
    let KernelLimits { cpus, memory, gpus } = limits;
    let [cpus, memory, gpus] = [
        cpus.as_ref().map(ToString::to_string),
        memory.map(|bytes| bytes.to_string()),
        gpus.as_ref().map(list),
    ]
    .map(|part| part.unwrap_or_else(|| ABSENT.into()));
    format!("{}\0{adds_tasks}\0{cpus}\0{memory}\0{gpus}\0{signed}", job.0)
}

/// The monitor's side: takes the request.
pub fn receive(pipe: &mut PipeReader) -> Result<ExecRequest> {
    let (mut length, mut text) = ([0; 8], String::new());
    pipe.read_exact(&mut length).or(Err("the caller gave no input"))?;
    pipe.take(u64::from_ne_bytes(length).min(2 * LONGEST_INPUT))
        .read_to_string(&mut text)?;
    unflatten(&text).map_err(|error| format!("invalid input: {error}").into())
}

fn unflatten(text: &str) -> Result<ExecRequest> {
    let [job, adds_tasks, cpus, memory, gpus, signed] = text.splitn(7, '\0').collect::<Vec<_>>()[..] else {
        return Err(if text.contains('\0') { "it has a NUL" } else { text }.into());
    };
    let [cpus, memory, gpus] = [cpus, memory, gpus].map(|part| Some(part).filter(|part| *part != ABSENT));
    let limits = KernelLimits {
        cpus: cpus.map(str::parse).transpose()?,
        memory: memory.map(str::parse).transpose()?,
        gpus: gpus.map(|list| list.split_whitespace().map(PathBuf::from).collect()),
    };
    Ok(ExecRequest {
        signed: signed.into(),
        job: JobId(job.parse()?),
        adds_tasks: adds_tasks.parse()?,
        limits,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_crosses_the_pipe_unchanged_or_not_at_all() {
        let parse = |text: &str| json::parse::<ExecRequest>(text.as_bytes()).unwrap();
        for limits in [
            "{}",
            r#"{"gpus":[]}"#,
            r#"{"cpus":"0-3,8","memory":5,"gpus":["/dev/a","/dev/b"]}"#,
        ] {
            let request = parse(&format!(r#"{{"J":"a.b.c","job":7,"adds-tasks":true,"R":{limits}}}"#));
            assert_eq!(unflatten(&flatten(&request)).unwrap(), request);
        }
        let with_nul = parse(r#"{"J":"a.b.c","job":7,"R":{"gpus":["\u0000"]}}"#);
        assert_eq!(unflatten(&flatten(&with_nul)).unwrap_err().to_string(), "it has a NUL");
    }
}
