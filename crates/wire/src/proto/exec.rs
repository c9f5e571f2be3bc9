// SPDX-License-Identifier: MPL-2.0
//! The execution service, `job-exec`: its protocol with the job manager (RFC 32), and requests about running jobs.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::shell::{Output, StartedTask};
use crate::body::binary_body;
use crate::{Empty, json_body, rpc};
use ferroflux_job::{AttemptId, AttemptNumber, Exception, NodeFault, RequeueCause, Usage, WaitStatus};

/// The name under which the built-in execution service registers with the job manager.
pub const SERVICE: &str = "job-exec";

/// The keys of a job's directory, among those that the service writes, that move to [`ferroflux_job::attempt_key`] when
/// another attempt follows. Either may be absent. The service reads them there to prepare the later attempts.
pub const KEYS_TO_MOVE: [&str; 2] = ["guest", CAUSE_KEY];
/// The keys that the service writes and that are removed when another attempt follows.
pub const KEYS_TO_REMOVE: [&str; 1] = [SAVED_KEY];
/// The key of a job's directory from which a restarted service takes up the running attempt.
pub const SAVED_KEY: &str = "exec";
/// The key of a job's directory that has the exception for which the attempt's tasks were ended.
pub const CAUSE_KEY: &str = "exec-cause";

/// Runs a job that has been given resources. The last response is a final [`ExecProgress::Release`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The job.
    pub id: JobId,
    /// Ours: which of its attempts this is.
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    pub attempt: AttemptNumber,
    /// Who submitted it.
    pub userid: UserId,
    /// Its jobspec, without the environment.
    pub jobspec: Arc<RawValue>,
    /// Its resources.
    #[serde(rename = "R")]
    pub resources: Arc<ResourceSet>,
    /// Whether this attempt may have been started before.
    #[serde(default)]
    pub reattach: bool,
    /// Ours: whether the job has `--retry` or `--requeue`. Its tasks are then paused on a node that loses contact with
    /// rank 0, so that they can't overlap with those of the next attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_rerun: bool,
}

impl Start {
    /// The attempt that is to run.
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId {
            job: self.id,
            number: self.attempt,
        }
    }
}

/// A response to [`Start`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartResponse {
    /// The job.
    pub id: JobId,
    /// Ours: the attempt of the request. An outside service leaves it out.
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    pub attempt: AttemptNumber,
    /// Its progress.
    #[serde(flatten)]
    pub progress: ExecProgress,
}

/// The progress of a job that was started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "lowercase")]
pub enum ExecProgress {
    /// Its shells are starting.
    Start {},
    /// It had started before, and is being followed again.
    Reattached {},
    /// An exception should be raised on it.
    Exception(Raised),
    /// All of its shells have ended.
    Finish(Finished),
    /// It no longer uses some of its ranks.
    Release {
        /// An idset, or `all`.
        ranks: String,
        /// Whether nothing is left, which ends the responses.
        #[serde(rename = "final")]
        last: bool,
    },
}

/// An exception that the execution service raises, with what the job manager needs to decide on another attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Raised {
    /// The exception.
    #[serde(flatten)]
    pub exception: Exception,
    /// Ours: set if the launch failed, and some nodes are or may be to blame.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<NodeFault>,
    /// Ours: set if the job did not fail by itself, but lost a node or was ended along with the instance. If `fault` is
    /// set too, its nodes went away before the launch, and need no drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<RequeueCause>,
}

impl From<Exception> for Raised {
    fn from(exception: Exception) -> Raised {
        Raised {
            exception,
            fault: None,
            cut: None,
        }
    }
}

/// The end of an attempt's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    /// The greatest wait status among its shells.
    pub status: WaitStatus,
    /// Ours: the use of the tasks of all its steps, if any was measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// Ours: set if no other attempt may follow, whatever the job's options.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_rerun: Option<NoRerun>,
    /// Ours: no other attempt may begin before this time, since tasks on a lost node may run until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
}

impl From<WaitStatus> for Finished {
    fn from(status: WaitStatus) -> Finished {
        Finished {
            status,
            usage: None,
            no_rerun: None,
            not_before: None,
        }
    }
}

/// Why a job can't run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NoRerun {
    /// Some tasks could not be killed, or are on a lost node that is not known to have stopped them.
    TasksMayRun,
    /// The tasks were sent more standard input than the job's record keeps.
    InputNotKept,
}

impl fmt::Display for NoRerun {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            NoRerun::TasksMayRun => "the job can't run again, since some of its tasks may still be running",
            NoRerun::InputNotKept => {
                "the job can't run again, since its standard input was too large to keep: use --input=FILE"
            }
        })
    }
}

/// Changes the time at which a running job is ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecExpiration {
    /// The job.
    pub id: JobId,
    /// The new time; zero for none.
    pub expiration: Timestamp,
}

/// Sends a signal to every task of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecKill {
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
    /// The whole set that the job holds from now on.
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

/// The service name of a job's shell.
pub fn shell_service(id: JobId) -> String {
    format!("{SERVICE}.{}", id.0)
}

/// The job that a topic of a [`shell_service`] belongs to.
pub fn job_of_shell_topic(topic: &str) -> Option<JobId> {
    topic.split('.').nth(1)?.parse().ok().map(JobId)
}

/// Sets the size of a job's terminals.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResizeTerminal {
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
    /// The use of the tasks of all steps, once the attempt has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The tasks, by rank.
    pub tasks: Vec<StartedTask>,
}

impl TaskList {
    /// Where the record of a job's tasks is kept.
    pub const KEY: &str = "exec.tasks";
}

/// Asks what the tasks of a running job have used so far. `ENOENT` means that the job is not running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetUsage {
    /// The job.
    pub id: JobId,
}

/// The answer to [`GetUsage`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveUsage {
    /// The attempt that is running.
    pub attempt: AttemptNumber,
    /// The use of its tasks, in all steps. Nodes that can't be reached are left out.
    pub usage: Usage,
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
    /// The data. Empty data ends the input.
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

json_body!(
    Start,
    StartResponse,
    ExecExpiration,
    ExecKill,
    Reshape,
    CriticalRanks,
    ResizeTerminal,
    ListTasks,
    TaskList,
    RunTasks
);
json_body!(ShellStdin, GetUsage, LiveUsage);
binary_body!(Stdin, StdinOnce, TasksInput, TasksProgress);
rpc!(Start => keyed StartResponse, "job-exec.start");
rpc!(ExecExpiration => Empty, "job-exec.expiration");
rpc!(ExecKill => Empty, "job-exec.kill");
rpc!(Reshape => Empty, "job-exec.reshape");
rpc!(CriticalRanks => Empty, "job-exec.critical-ranks");
rpc!(Stdin => Empty, "job-exec.stdin");
rpc!(StdinOnce => Empty, "job-exec.stdin-once");
rpc!(ShellStdin => Empty, "*.stdin");
rpc!(ResizeTerminal => Empty, "job-exec.resize");
rpc!(ListTasks => TaskList, "job-exec.tasks");
rpc!(GetUsage => LiveUsage, "job-exec.usage");
rpc!(RunTasks => stream TasksProgress, "job-exec.run");
rpc!(TasksInput => Empty, "job-exec.run-input");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn responses_have_the_form_of_rfc_32() {
        for (text, progress) in [
            (r#"{"id":7,"type":"start","data":{}}"#, ExecProgress::Start {}),
            (
                r#"{"id":7,"type":"finish","data":{"status":143}}"#,
                ExecProgress::Finish(WaitStatus(143).into()),
            ),
            (
                r#"{"id":7,"type":"release","data":{"ranks":"0-2","final":true}}"#,
                ExecProgress::Release {
                    ranks: "0-2".into(),
                    last: true,
                },
            ),
            (
                r#"{"id":7,"type":"exception","data":{"type":"timeout","severity":0,"note":"late"}}"#,
                ExecProgress::Exception(Exception::fatal("timeout", "late").into()),
            ),
        ] {
            let response: StartResponse = serde_json::from_str(text).unwrap();
            assert_eq!(response.progress, progress);
            assert_eq!(serde_json::to_string(&response).unwrap(), text);
        }
    }
}
