// SPDX-License-Identifier: MPL-2.0
//! Finds the last line that a job wrote to standard error, in its output log or in the file that the log names.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use ferroflux_format::JobId;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_jobspec::ByteString;
use ferroflux_wire::proto::job_info::OUTPUT_LOG;
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::{Errno, Error};
use serde::Deserialize;

use crate::Client;
use crate::job::{LogReader, OutputDecoder, OutputItem};
use crate::sign::this_user;

/// A log is read from its start, and may be huge. One report spends no more than this on all of its logs.
const TIME_FOR_LOGS: Duration = Duration::from_secs(10);
/// How much of the end of a stream is searched for a line.
const TAIL_BYTES: usize = 4096;
/// If each task has a file, only this many are tried.
const MAX_FILES: usize = 16;
/// Paths that would name this process's own streams.
const DESCRIPTORS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];

/// The last line of a job's standard error that is not blank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastLine {
    /// The line, which may hold control characters.
    pub text: String,
    /// The file that it is from, as the job named it. Standard output may have gone there too.
    pub file: Option<String>,
    /// Whether the job appended to that file, so that the line may be another job's.
    pub is_shared: bool,
}

pub(super) struct LastLineReader {
    deadline: Instant,
}

/// What the output log of a job's last attempt has about standard error.
#[derive(Default)]
struct StandardError {
    tail: Vec<u8>,
    files: Vec<String>,
}

#[derive(Deserialize)]
struct Redirect {
    stream: String,
    path: String,
}

impl LastLineReader {
    pub fn new() -> LastLineReader {
        LastLineReader {
            deadline: Instant::now() + TIME_FOR_LOGS,
        }
    }

    pub fn read(&self, flux: &mut Client, job: &JobInfo) -> Option<LastLine> {
        if Instant::now() >= self.deadline {
            return None;
        }
        let mut log = flux.follow_log(job.id, OUTPUT_LOG).ok()?;
        let found = self.scan(flux, &mut log);
        let StandardError { tail, files } = log.close(flux).and(found).ok()?;
        if let Some(text) = last_line_of(&tail) {
            return Some(LastLine {
                text,
                file: None,
                is_shared: false,
            });
        }
        // Another user's job must not make this process read files with its own rights.
        if job.userid != this_user() {
            return None;
        }
        let directory = ByteString::from_encoded(job.cwd.clone().unwrap_or_default()).to_os_string();
        files.into_iter().find_map(|file| {
            Some(LastLine {
                text: last_line_of(&end_of_file(&Path::new(&directory).join(&file))?)?,
                file: Some(file),
                is_shared: appends_output(flux, job.id),
            })
        })
    }

    fn scan(&self, flux: &mut Client, log: &mut LogReader) -> Result<StandardError, Error> {
        let (mut found, mut decoder) = (StandardError::default(), OutputDecoder::default());
        while let Some(lines) = log.next_before(flux, Some(self.deadline))? {
            for line in eventlog::lines(&lines) {
                match decoder.read(line)? {
                    Some(OutputItem::Data(data, _)) if data.is_stderr => {
                        found.tail.extend(data.bytes);
                        found.tail.drain(..found.tail.len().saturating_sub(TAIL_BYTES));
                    }
                    Some(OutputItem::Redirect(_)) if found.files.len() < MAX_FILES => {
                        let redirect = RawEntry::parse(line).and_then(|entry| entry.context_as());
                        let Redirect { stream, path } = redirect.map_err(Error::protocol)?;
                        if stream == "stderr" {
                            found.files.push(path);
                        }
                    }
                    Some(OutputItem::Requeued(_)) => found = StandardError::default(),
                    _ => {}
                }
            }
            if Instant::now() >= self.deadline {
                return Err(Errno::ETIMEDOUT.into());
            }
        }
        Ok(found)
    }
}

fn appends_output(flux: &mut Client, id: JobId) -> bool {
    let jobspec = flux.job_key(id, "jobspec").unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&jobspec)
        .is_ok_and(|jobspec| jobspec["attributes"]["system"]["shell"]["options"]["output"]["mode"] == "append")
}

/// The last bytes of a regular file. Opening a pipe would wait for a writer.
fn end_of_file(path: &Path) -> Option<Vec<u8>> {
    if DESCRIPTORS.iter().any(|prefix| path.starts_with(prefix)) || !path.is_file() {
        return None;
    }
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len();
    let mut end = vec![0; length.min(TAIL_BYTES as u64) as usize];
    let offset = length - end.len() as u64;
    file.read_exact_at(&mut end, offset).ok()?;
    Some(end)
}

/// A carriage return ends a line too, as it does in a progress bar. The job shell's own remarks are passed over.
fn last_line_of(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.rsplit(['\n', '\r']).map(str::trim);
    let line = lines.find(|line| !line.is_empty() && !line.starts_with("flux-shell"))?;
    Some(super::shortened(line))
}
