// SPDX-License-Identifier: MPL-2.0
//! The execution service, `job-exec`: its protocol with the job manager (RFC 32), and requests about running jobs.

use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::shell::{Output, Task};
use crate::body::binary_body;
use crate::{Empty, json_body, rpc};
use ferroflux_job::{Exception, WaitStatus};

/// The name under which the built-in execution service registers with the job manager.
pub const SERVICE: &str = "job-exec";

/// Runs a job that has been given resources. The last response is a final [`Progress::Release`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The job.
    pub id: JobId,
    /// Who submitted it.
    pub userid: UserId,
    /// Its jobspec, without the environment.
    pub jobspec: Arc<RawValue>,
    /// Its resources.
    #[serde(rename = "R")]
    pub resources: Arc<ResourceSet>,
    /// Whether the job may have been started before.
    #[serde(default)]
    pub reattach: bool,
}

/// A response to [`Start`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartResponse {
    /// The job.
    pub id: JobId,
    /// What happened to it.
    #[serde(flatten)]
    pub progress: Progress,
}

/// What happened to a job that was started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "lowercase")]
pub enum Progress {
    /// Its shells are starting.
    Start {},
    /// It had started before, and is being followed again.
    Reattached {},
    /// An exception should be raised on it.
    Exception(Exception),
    /// All of its shells have ended.
    Finish {
        /// The greatest wait status among them.
        status: WaitStatus,
    },
    /// It no longer uses some of its ranks.
    Release {
        /// An idset, or `all`.
        ranks: String,
        /// Whether nothing is left, which ends the responses.
        #[serde(rename = "final")]
        last: bool,
    },
}

/// Changes the time at which a running job is ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expiration {
    /// The job.
    pub id: JobId,
    /// The new time; zero for none.
    pub expiration: Timestamp,
}

/// Sends a signal to every task of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kill {
    /// The job.
    pub id: JobId,
    /// The signal's number.
    pub signum: i32,
}

/// Gives a running job other resources. It is answered when no task is left on the ranks that the job has lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reshape {
    /// The job.
    pub id: JobId,
    /// All that the job holds from now on.
    #[serde(rename = "R")]
    pub resources: Arc<ResourceSet>,
}

/// Names the nodes of a job whose loss ends it. Until this is sent, every node is critical.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CriticalRanks {
    /// The job.
    pub id: JobId,
    /// Positions among the job's nodes, from 0: the ranks of the instance that the job runs.
    pub ranks: Idset,
}

/// Writes to the standard input of a job's tasks. The answer comes when they have taken the data, and is the
/// writer's credit. `ENOENT` means that the job is not running, and `EROFS` that its input is a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stdin {
    /// The job.
    pub id: JobId,
    /// The task ranks that get the data, or `None` for all.
    pub ranks: Option<Idset>,
    /// The data.
    pub data: Bytes,
    /// Whether this is the end of their input.
    pub eof: bool,
}

/// [`Stdin`] from a writer who sends it again if the answer is lost, as in a restart. The tasks get it once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StdinOnce {
    /// A random number that stands for the writer.
    pub writer: u64,
    /// The number of this piece among the writer's, from 1.
    pub number: u64,
    /// The piece.
    pub input: Stdin,
}

/// [`Stdin`] as flux-core's commands send it, to the service that the job's `shell.init` event names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShellStdin(pub super::rexec::Io);

/// The name that a job's shell goes by.
pub fn shell_service(id: JobId) -> String {
    format!("{SERVICE}.{}", id.0)
}

/// The job whose [`shell_service`] has a topic.
pub fn job_of_shell_topic(topic: &str) -> Option<JobId> {
    topic.split('.').nth(1)?.parse().ok().map(JobId)
}

/// Sets the size of a job's terminals.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resize {
    /// The job.
    pub id: JobId,
    /// The height in lines.
    pub rows: u16,
    /// The width in characters.
    pub cols: u16,
}

/// Asks for the tasks of a running job. The answer waits until they have all been started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListTasks {
    /// The job.
    pub id: JobId,
}

/// The tasks of a job. A finished job keeps them under the key [`TaskList::KEY`] of its guest namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskList {
    /// The tasks, by rank.
    pub tasks: Vec<Task>,
}

impl TaskList {
    /// Where the record of a job's tasks is kept.
    pub const KEY: &str = "exec.tasks";
}

/// Starts more tasks inside the resources of a running job. They are ended if the caller goes away.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunTasks {
    /// The job.
    pub id: JobId,
    /// The broker ranks to use, or `None` for all of the job's.
    pub ranks: Option<Idset>,
    /// A signed jobspec (RFC 39) that describes the tasks.
    #[serde(rename = "J")]
    pub signed: String,
    /// Whether the caller will send [`TasksInput`]. If not, the input of the tasks is empty.
    #[serde(default)]
    pub input: bool,
}

/// Writes to the standard input of all tasks of the caller's own [`RunTasks`]. The answer comes when they have taken
/// the data or have ended, and the next piece must wait for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TasksInput {
    /// The job.
    pub id: JobId,
    /// The number from [`TasksProgress::Listening`].
    pub step: u32,
    /// The data. Nothing is the end of the input.
    pub data: Bytes,
}

/// A response to [`RunTasks`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TasksProgress {
    /// A task wrote something.
    Output(Output),
    /// A message for the user.
    Note(String),
    /// Every task has ended, and this is the greatest wait status.
    Finish(WaitStatus),
    /// The tasks take [`TasksInput`] with this number. It comes first, if input was asked for.
    Listening(u32),
}

json_body!(Start, StartResponse, Expiration, Kill, Reshape, CriticalRanks, Resize, ListTasks, TaskList, RunTasks);
json_body!(ShellStdin);
binary_body!(Stdin, StdinOnce, TasksInput, TasksProgress);
rpc!(Start => keyed StartResponse, "job-exec.start");
rpc!(Expiration => Empty, "job-exec.expiration");
rpc!(Kill => Empty, "job-exec.kill");
rpc!(Reshape => Empty, "job-exec.reshape");
rpc!(CriticalRanks => Empty, "job-exec.critical-ranks");
rpc!(Stdin => Empty, "job-exec.stdin");
rpc!(StdinOnce => Empty, "job-exec.stdin-once");
rpc!(ShellStdin => Empty, "*.stdin");
rpc!(Resize => Empty, "job-exec.resize");
rpc!(ListTasks => TaskList, "job-exec.tasks");
rpc!(RunTasks => stream TasksProgress, "job-exec.run");
rpc!(TasksInput => Empty, "job-exec.run-input");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn responses_have_the_form_of_rfc_32() {
        for (text, progress) in [
            (r#"{"id":7,"type":"start","data":{}}"#, Progress::Start {}),
            (r#"{"id":7,"type":"finish","data":{"status":143}}"#, Progress::Finish { status: WaitStatus(143) }),
            (
                r#"{"id":7,"type":"release","data":{"ranks":"0-2","final":true}}"#,
                Progress::Release { ranks: "0-2".into(), last: true },
            ),
            (
                r#"{"id":7,"type":"exception","data":{"type":"timeout","severity":0,"note":"late"}}"#,
                Progress::Exception(Exception::fatal("timeout", "late")),
            ),
        ] {
            let response: StartResponse = serde_json::from_str(text).unwrap();
            assert_eq!(response.progress, progress);
            assert_eq!(serde_json::to_string(&response).unwrap(), text);
        }
    }
}
