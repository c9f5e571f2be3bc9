// SPDX-License-Identifier: MPL-2.0
//! The output of tasks: its streams, where they go, and its pieces.

use std::collections::HashSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// One of a task's output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    /// Both, in the order of their numbers as `usize`.
    pub const BOTH: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

    /// Its name in RFC 24.
    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

/// Where a stream goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sink {
    /// To the job's output in the KVS.
    #[default]
    Kvs,
    /// To one file, which the first of several nodes writes.
    SharedFile,
    /// To files that each node writes for itself.
    LocalFiles,
    /// To the execution eventlog, since it is the output of a job shell.
    ExecLog,
}

/// A piece of a task's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// The stream.
    pub stream: Stream,
    /// The task's rank.
    pub task: u32,
    /// The bytes.
    pub data: Bytes,
}

/// Puts the rank of its task in front of each line of output.
#[derive(Debug, Default)]
pub struct Labeller {
    /// The streams of tasks that are in the middle of a line.
    in_line: HashSet<(u32, Stream)>,
}

impl Labeller {
    /// The next piece of output, with its labels.
    pub fn label(&mut self, output: &Output) -> Bytes {
        let writer = (output.task, output.stream);
        let label = format!("{}: ", output.task);
        let mut labelled = Vec::with_capacity(output.data.len() + label.len());
        let mut in_line = self.in_line.remove(&writer);
        for line in output.data.split_inclusive(|&byte| byte == b'\n') {
            labelled.extend_from_slice(if in_line { b"" } else { label.as_bytes() });
            labelled.extend_from_slice(line);
            in_line = !line.ends_with(b"\n");
        }
        if in_line {
            self.in_line.insert(writer);
        }
        labelled.into()
    }
}
