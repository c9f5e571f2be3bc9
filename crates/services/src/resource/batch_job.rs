// SPDX-License-Identifier: MPL-2.0
//! Asks Slurm or PBS when the job that this instance runs in ends.

use std::io::{self, Read};
use std::process::{ChildStdout, Command, Stdio};
use std::str::FromStr;
use std::time::{Duration, Instant};

use ferroflux_format::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use rustix::event::{PollFd, PollFlags, poll};

/// How long the batch system has to answer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A job of a batch system, with its id there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BatchJob {
    Slurm(String),
    Pbs(String),
}

impl FromStr for BatchJob {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<BatchJob, Self::Err> {
        // An id begins with a digit, so no command takes it for an option.
        let is_id = |id: &str| id.starts_with(|first: char| first.is_ascii_digit());
        match text.split_once(':') {
            Some(("slurm", id)) if is_id(id) => Ok(BatchJob::Slurm(id.into())),
            Some(("pbs", id)) if is_id(id) => Ok(BatchJob::Pbs(id.into())),
            _ => Err("expected slurm:ID, pbs:ID or none"),
        }
    }
}

impl BatchJob {
    /// When the job ends. It is `None` if the job has no limit or does not run. This blocks for up to [`TIMEOUT`].
    pub fn ask_for_end(&self) -> Result<Option<Timestamp>, String> {
        let (program, answer) = match self {
            BatchJob::Slurm(id) => ("squeue", output_of(squeue(id)).map(|text| slurm_end(&text, id))),
            BatchJob::Pbs(id) => ("qstat", output_of(qstat(id)).map(|text| pbs_end(&text))),
        };
        answer
            .and_then(|end| end)
            .map_err(|error| format!("{program}: {error}"))
    }
}

fn squeue(id: &str) -> Command {
    let mut command = Command::new("squeue");
    command.args([
        "--noheader",
        "--all",
        "--states=all",
        "--format=%A %T %l %e",
        "--jobs",
        id,
    ]);
    command.env("SLURM_TIME_FORMAT", "%s");
    // These are a user's default options, and may hide the job.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"SQUEUE_") {
            command.env_remove(name);
        }
    }
    command
}

fn qstat(id: &str) -> Command {
    let mut command = Command::new("qstat");
    command.args(["-f", id]).env("TZ", "UTC").env("LC_ALL", "C");
    command
}

/// Reads the output of [`squeue`]. The id of an array's last task is also that of the array, and lists all its tasks.
fn slurm_end(output: &str, id: &str) -> io::Result<Option<Timestamp>> {
    for line in output.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [job, state, limit, _] if job == id && (state != "RUNNING" || limit == "UNLIMITED") => return Ok(None),
            [job, _, _, end] if job == id => {
                let seconds = end.parse().map_err(|_| unreadable("end time", end))?;
                return Ok(Some(Timestamp::from_secs(seconds)));
            }
            _ => {}
        }
    }
    Err(io::Error::other(format!("job {id} is not listed")))
}

/// Reads the output of [`qstat`]. PBS states no end, so it is the start plus the limit.
fn pbs_end(output: &str) -> io::Result<Option<Timestamp>> {
    let attribute = |name: &str| {
        let mut pairs = output.lines().filter_map(|line| line.trim().split_once(" = "));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    };
    let state = attribute("job_state").ok_or_else(|| io::Error::other("the job is not listed"))?;
    let Some(limit) = attribute("Resource_List.walltime").filter(|_| state == "R") else {
        return Ok(None);
    };
    let seconds = limit
        .split(':')
        .try_fold(0u64, |sum, part| sum.checked_mul(60)?.checked_add(part.parse().ok()?))
        .ok_or_else(|| unreadable("walltime", limit))?;
    // The second name is Torque's.
    let start = attribute("stime")
        .or_else(|| attribute("start_time"))
        .unwrap_or_default();
    let start = pbs_time(start).ok_or_else(|| unreadable("start time", start))?;
    Ok(Some(start + Duration::from_secs(seconds)))
}

/// Reads `Thu Apr  7 16:23:59 2022` in UTC, or the `1649348639 (…)` that some sites print.
fn pbs_time(text: &str) -> Option<Timestamp> {
    if let Ok(seconds) = text.split(' ').next()?.parse() {
        return Some(Timestamp::from_secs(seconds));
    }
    let time = DateTime::strptime("%a %b %e %H:%M:%S %Y", text).ok()?;
    let seconds = Offset::UTC.to_timestamp(time).ok()?.as_second();
    Some(Timestamp::from_secs(seconds.try_into().ok()?))
}

fn unreadable(what: &str, text: &str) -> io::Error {
    io::Error::other(format!("can't read the {what} {text:?}"))
}

/// Runs a command, and kills it if it takes longer than [`TIMEOUT`]. One that fails lists no job.
fn output_of(mut command: Command) -> io::Result<String> {
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let output = read_until(child.stdout.take().expect("it is piped"), Instant::now() + TIMEOUT);
    let _ = child.kill();
    child.wait()?;
    Ok(String::from_utf8_lossy(&output?).into_owned())
}

fn read_until(mut pipe: ChildStdout, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut output, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let timeout = left.try_into().map_err(io::Error::other)?;
        if left.is_zero() || poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&timeout))? == 0 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        match pipe.read(&mut buffer)? {
            0 => return Ok(output),
            count => output.extend_from_slice(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(end: io::Result<Option<Timestamp>>) -> Result<Option<u64>, String> {
        end.map(|end| end.map(Timestamp::as_secs))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_running_slurm_job_with_a_limit_has_an_end() {
        let listing = "8 RUNNING 10:00 900\n7 RUNNING 1-00:00:00 2000\n9 TIMEOUT 1:00 50\n10 RUNNING UNLIMITED NONE\n";
        let end = |id| seconds(slurm_end(listing, id));
        assert_eq!([end("7"), end("9"), end("10")], [Ok(Some(2000)), Ok(None), Ok(None)]);
        assert_eq!(end("1"), Err("job 1 is not listed".into()));
        assert!(slurm_end("7 RUNNING 1:00 Unknown", "7").is_err());
    }

    #[test]
    fn a_pbs_job_ends_one_walltime_after_its_start() {
        let end = |state: &str, more: &str| seconds(pbs_end(&format!("Job Id: 7.a\n    job_state = {state}\n{more}")));
        let limit = "    resources_used.walltime = 00:00:05\n    Resource_List.walltime = 100:01:02\n";
        for start in [
            "stime = Thu Apr  7 16:23:59 2022",
            "start_time = Thu Apr 07 16:23:59 2022",
            "stime = 1649348639 (Thu Apr 07 12:23:59 EDT 2022)",
        ] {
            assert_eq!(end("R", &format!("{limit}    {start}")), Ok(Some(1649348639 + 360_062)));
        }
        assert_eq!([end("F", limit), end("R", "")], [Ok(None), Ok(None)]);
        assert!(end("R", limit).is_err() && pbs_end("").is_err());
    }
}
