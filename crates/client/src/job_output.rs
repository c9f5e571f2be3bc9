// SPDX-License-Identifier: MPL-2.0
//! Turns a job's output log (RFC 24) back into the bytes that its tasks wrote.

use std::borrow::Cow;
use std::fmt::Display;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::JobId;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_info::{OUTPUT_LOG, RequeueNotice};
use serde::Deserialize;
use serde_json::Value;

use crate::Client;

const LEVELS: [&str; 8] = ["FATAL", "FATAL", "FATAL", "ERROR", "WARN", "NOTICE", "INFO", "DEBUG"];

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow, default)]
    context: Fields<'a>,
}

/// The fields of every kind of event, so that a large one is parsed in a single pass.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    #[serde(borrow)]
    stream: Cow<'a, str>,
    #[serde(borrow)]
    data: Cow<'a, str>,
    /// Task ranks as text, or in a `log` event the number of a shell.
    rank: Value,
    /// A name, or in the header one for each stream.
    encoding: Value,
    repeat: Option<u64>,
    path: String,
    level: usize,
    component: Option<String>,
    message: String,
}

/// Bytes that a task wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskOutput {
    /// Whether they went to standard error.
    pub is_stderr: bool,
    /// The task's rank, or an idset of several.
    pub rank: String,
    /// The bytes, which may be many lines or a part of one.
    pub bytes: Vec<u8>,
}

/// The content of one event of the output log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutputItem {
    /// Output, and how many times in a row it was written.
    Data(TaskOutput, u64),
    /// Where a stream went instead.
    Redirect(String),
    /// A message of the job shell.
    Log(String),
    /// The attempt whose output this was has ended, and the job has gone back to the queue.
    Requeued(Box<RequeueNotice>),
}

/// Decodes the lines of one job's output log, which must be given in order.
#[derive(Debug, Default)]
pub struct OutputDecoder {
    /// The header's default encodings.
    encodings: Value,
}

impl OutputDecoder {
    /// Decodes one line of the log.
    pub fn read(&mut self, line: &[u8]) -> Result<Option<OutputItem>, Error> {
        let Entry { name, context } = serde_json::from_slice(line).map_err(damaged)?;
        let rank = context
            .rank
            .as_str()
            .map_or_else(|| context.rank.to_string(), str::to_owned);
        Ok(match &*name {
            "header" => {
                self.encodings = context.encoding;
                None
            }
            "data" if !context.data.is_empty() => {
                let bytes = match context
                    .encoding
                    .as_str()
                    .or_else(|| self.encodings[&*context.stream].as_str())
                {
                    Some("base64") => BASE64.decode(&*context.data).map_err(damaged)?,
                    _ => context.data.into_owned().into_bytes(),
                };
                Some(OutputItem::Data(
                    TaskOutput {
                        is_stderr: context.stream == "stderr",
                        rank,
                        bytes,
                    },
                    context.repeat.unwrap_or(1),
                ))
            }
            "requeue" => {
                let notice = RawEntry::parse(line)
                    .and_then(|entry| entry.context_as())
                    .map_err(damaged)?;
                Some(OutputItem::Requeued(notice))
            }
            "redirect" => Some(OutputItem::Redirect(format!(
                "{rank}: {} redirected to {}",
                context.stream, context.path
            ))),
            "log" => {
                let shell = if context.rank.is_null() {
                    String::new()
                } else {
                    format!("[{rank}]")
                };
                let component = context.component.map(|name| name + ": ").unwrap_or_default();
                let level = LEVELS.get(context.level).unwrap_or(&"TRACE");
                Some(OutputItem::Log(format!(
                    "flux-shell{shell}: {level}: {component}{}",
                    context.message.trim_end()
                )))
            }
            _ => None,
        })
    }
}

fn damaged(cause: impl Display) -> Error {
    Error::protocol(format_args!("the job's output log is damaged: {cause}"))
}

/// The output of a job's tasks, in the order in which it was stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobOutput {
    /// Their standard output.
    pub stdout: Vec<u8>,
    /// Their standard error.
    pub stderr: Vec<u8>,
}

impl Client {
    /// Waits until a job has ended, and gives the output of its last attempt, except that which went to files. For output
    /// as it comes, or too much to hold, use [`Client::follow_log`] with an [`OutputDecoder`].
    pub fn job_output(&mut self, id: JobId) -> Result<JobOutput, Error> {
        let (mut log, mut decoder) = (self.follow_log(id, OUTPUT_LOG)?, OutputDecoder::default());
        let mut output = JobOutput::default();
        while let Some(lines) = log.next(self)? {
            for line in eventlog::lines(&lines) {
                match decoder.read(line)? {
                    Some(OutputItem::Data(data, times)) => {
                        let stream = if data.is_stderr {
                            &mut output.stderr
                        } else {
                            &mut output.stdout
                        };
                        for _ in 0..times {
                            stream.extend_from_slice(&data.bytes);
                        }
                    }
                    Some(OutputItem::Requeued(notice)) if !notice.is_last => output = JobOutput::default(),
                    _ => {}
                }
            }
        }
        Ok(output)
    }
}
