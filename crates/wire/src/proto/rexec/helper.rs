// SPDX-License-Identifier: MPL-2.0
//! The messages between the subprocess server and the helper that holds its processes.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::body::binary_body;
use crate::{empty_body, rpc};
use ferroflux_job::WaitStatus;

/// Internal: the service's number for a process. It is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial(pub u64);

/// Internal: one of a process's streams: standard input, output and error, and then its channels in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HelperStream(pub usize);

impl HelperStream {
    /// Standard input.
    pub const STDIN: HelperStream = HelperStream(0);
    /// Standard output.
    pub const STDOUT: HelperStream = HelperStream(1);
    /// Standard error.
    pub const STDERR: HelperStream = HelperStream(2);
    /// The names of those three.
    pub const STANDARD: [&str; 3] = ["stdin", "stdout", "stderr"];
}

/// Internal: something for the helper to do to a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperOrder(pub Serial, pub HelperAction);

/// Internal: what an [`HelperOrder`] asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HelperAction {
    /// Start it.
    Spawn(Spawn),
    /// Write to one of its streams.
    Write(HelperStream, Bytes),
    /// End the input of a stream, after what was written.
    Close(HelperStream),
    /// Signal it.
    Signal(i32),
    /// Read this many more bytes of its output. It starts with [`OUTPUT_WINDOW`].
    Credit(usize),
    /// Kill it and say no more of it.
    Abandon,
}

/// Internal: how much of a process's output may be on its way to the caller.
pub const OUTPUT_WINDOW: usize = 256 << 10;

/// Internal: the parts of a [`super::RexecCommand`] that the helper needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spawn {
    /// The working directory.
    pub cwd: Option<String>,
    /// The program and its arguments.
    pub arguments: Vec<String>,
    /// The environment.
    pub environment: BTreeMap<String, String>,
    /// The names of the channels.
    pub channels: Vec<String>,
    /// Whether the process leads a group.
    pub own_group: bool,
    /// Whether anything will be written to it. If not, its input is at an end from the start.
    pub has_input: bool,
}

/// Internal: something that the helper saw of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperReport(pub Serial, pub HelperEvent);

/// Internal: what a [`HelperReport`] says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HelperEvent {
    /// It runs, with this id.
    Started(u32),
    /// It could not be started: an error number and the cause.
    Failed(u32, String),
    /// It wrote these bytes. None mean that the stream has ended.
    Output(HelperStream, Bytes),
    /// This many bytes of its input were written, or dropped because it had closed the stream.
    Taken(HelperStream, usize),
    /// A signal has stopped it.
    Stopped,
    /// It has ended.
    Exited(WaitStatus),
}

/// Internal: the subcommand of `flux` that is the helper.
pub const HELPER_COMMAND: &str = "rexec-host";

empty_body! {
    /// Internal: the helper asks for orders. It ends its processes and exits when the stream does.
    FollowOrders,
}

binary_body!(HelperOrder, HelperReport);
rpc!(FollowOrders => stream HelperOrder, "rexec.follow");
rpc!(HelperReport => none, "rexec.report");
