// SPDX-License-Identifier: MPL-2.0
//! The part of a request that becomes options of the job shell. [`crate::shell_options`] reads them back.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::set;
use crate::shell_options::{PerResource, TaskmapScheme, WarningSignal};
use crate::{ByteString, Environment, Object};

/// The longest time for which flux-core's shell may hold back the output of an unbuffered job, in seconds.
const UNBUFFERED_BATCH_TIMEOUT: f64 = 0.05;

/// How the job shell runs the tasks, and where their input and output go. Paths may have tags such as `{{id}}`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShellRequest {
    /// The file that the tasks read as standard input.
    pub input: Option<ByteString>,
    /// Where standard output goes; by default, to the KVS.
    pub output: Option<Destination>,
    /// Where standard error goes; by default, with standard output.
    pub error: Option<Destination>,
    /// Whether each line in an output file begins with the rank of its task.
    pub label_io: bool,
    /// Whether output is passed on without waiting for the end of a line.
    pub unbuffered: bool,
    /// Whether task 0 has a terminal to which a user attaches.
    pub interactive: bool,
    /// Soft resource limits by name. A negative one is unlimited.
    pub rlimits: BTreeMap<String, i64>,
    /// The tasks' file creation mask.
    pub umask: Option<u32>,
    /// Variables whose values have tags for the shell to expand.
    pub env_expand: Environment,
    /// A signal to send before the time limit.
    pub signal: Option<WarningSignal>,
    /// A number of tasks for each node or core, in place of one for each slot.
    pub per_resource: Option<PerResource>,
    /// Which task ranks run on which node.
    pub taskmap: Option<TaskmapScheme>,
}

/// Where a stream of output goes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// To the job's record.
    Kvs,
    /// To this file.
    File(ByteString),
}

impl ShellRequest {
    pub(super) fn write_options(self, options: &mut Object) {
        if let Some(path) = self.input {
            set(options, "input.stdin", json!({"type": "file", "path": path}));
        }
        for (stream, destination) in [("output.stdout", self.output), ("output.stderr", self.error)] {
            match destination {
                Some(Destination::File(path)) if self.label_io => {
                    set(options, stream, json!({"type": "file", "path": path, "label": true}));
                }
                Some(Destination::File(path)) => set(options, stream, json!({"type": "file", "path": path})),
                Some(Destination::Kvs) => set(options, stream, json!({"type": "kvs"})),
                None => {}
            }
        }
        if self.unbuffered {
            set(options, "output.stdout.buffer.type", "none");
            set(options, "output.stderr.buffer.type", "none");
            set(options, "output.batch-timeout", UNBUFFERED_BATCH_TIMEOUT);
        }
        if self.interactive {
            set(options, "pty.interactive", 1);
        }
        if !self.rlimits.is_empty() {
            set(options, "rlimit", Value::from_iter(self.rlimits));
        }
        if let Some(umask) = self.umask {
            set(options, "umask", umask);
        }
        if !self.env_expand.is_empty() {
            set(options, "env-expand", json!(self.env_expand));
        }
        if let Some(WarningSignal { signum, timeleft }) = self.signal {
            set(options, "signal", json!({"signum": signum, "timeleft": timeleft.0}));
        }
        if let Some(per_resource) = self.per_resource {
            set(options, "per-resource", json!(per_resource));
        }
        if let Some(scheme) = self.taskmap {
            set(options, "taskmap", json!(scheme));
        }
    }
}
