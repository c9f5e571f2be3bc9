// SPDX-License-Identifier: MPL-2.0
//! The PMIx server of a step on this node, which is started on first use.
//!
//! Starting libpmix takes many times as long as a short job, and nothing says beforehand whether a job needs it. So a
//! launch only opens a [`PmixListener`], and gives the tasks its address. When a task connects, a worker starts a
//! server process, which takes over the listener, loads libpmix, and relays each connection to it. That process sends
//! its step a [`ServerReport`] for whatever concerns the rest of the job. The step sends back the data of each fence.

mod listener;
mod process;
mod relay;
mod socket_owner;
mod start;

use std::path::PathBuf;

use ferroflux_pmix::server::Job;
use serde::{Deserialize, Serialize};

pub use listener::PmixListener;
pub use process::run;
pub use start::{ServerProcess, ServerStart, StartOutcome};

/// The hidden subcommand of `flux` that calls [`run`].
pub const COMMAND: &str = "pmix-server";

/// The descriptors that a server process inherits. Its standard input has its [`ServerSettings`].
const STEP_FD: i32 = 3;
const LISTENER_FD: i32 = 4;
const FIRST_CLIENT_FD: i32 = 5;

#[derive(Serialize, Deserialize)]
struct ServerSettings {
    job: Job,
    /// The paths of libpmix to try, in order.
    libraries: Vec<PathBuf>,
}

/// A message from a server process to its step.
#[derive(Debug, Serialize, Deserialize)]
pub enum ServerReport {
    /// The task with this rank has started to use PMIx. A script does so once for each MPI program that it runs.
    Connected(u32),
    /// The task with this rank has finalized. This is sent before the task can exit.
    Finalized(u32),
    Abort {
        rank: u32,
        exit_code: i32,
        message: String,
    },
    /// Text for the standard error of a task.
    Log {
        rank: u32,
        text: Vec<u8>,
    },
    /// All tasks of this node are in a fence, with this data.
    Fence(Vec<u8>),
    /// A process of the user with this id has connected, and was turned away.
    RefusedUser(u32),
    /// The tasks can't be served.
    Failed(String),
}
