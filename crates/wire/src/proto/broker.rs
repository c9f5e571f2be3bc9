// SPDX-License-Identifier: MPL-2.0
//! The broker's own services: attributes, configuration, events, groups, services and its life cycle.

use std::fmt;
use std::path::PathBuf;

use ferroflux_format::Idset;
use serde::{Deserialize, Serialize};

use crate::{Empty, Event, Json, Matchtag, empty_body, json_body, rpc};

/// Ours: a module's request whose topic has this in front goes, without it, to the enclosing instance.
pub const ENCLOSING_SERVICE: &str = "enclosing";

/// Reads an attribute of a broker. `ENOENT` if it is not set.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttrGet {
    /// Its name.
    pub name: String,
}

/// The value of an attribute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttrValue {
    /// The value.
    pub value: String,
    /// 1 if it never changes.
    #[serde(default)]
    pub flags: u32,
}

/// Sets an attribute of a broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttrSet {
    /// Its name.
    pub name: String,
    /// Its new value.
    pub value: String,
    /// Whether a name that the broker does not know may be set.
    #[serde(default)]
    pub force: bool,
}

/// The names of the attributes that are set.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttrNames {
    /// In order.
    pub names: Vec<String>,
}

/// Replaces the configuration with this table, on every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfigLoad(pub Json);

/// Asks for the events whose topics begin with `topic`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscribe {
    /// The prefix.
    pub topic: String,
}

/// Cancels one [`Subscribe`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unsubscribe {
    /// The prefix.
    pub topic: String,
}

/// Publishes an event, and is answered once it has its sequence number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publish {
    /// The event's topic.
    pub topic: String,
    /// 32 makes the event private.
    #[serde(default)]
    pub flags: u8,
    /// The event's payload, in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
}

/// The answer to [`Publish`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Published {
    /// The event's sequence number.
    pub seq: u32,
}

/// Has the requests for a service sent to the caller, until it disconnects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceAdd {
    /// The first word of its topics.
    pub service: String,
}

/// Cancels a [`ServiceAdd`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceRemove {
    /// The first word of its topics.
    pub service: String,
}

/// Asks rank 0 for the members of a group; as a stream, for all of them again at each change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupGet {
    /// [`GroupGet::ONLINE`] or [`GroupGet::TORPID`].
    pub name: String,
}

impl GroupGet {
    /// The brokers that have started all their modules and are connected.
    pub const ONLINE: &str = "broker.online";
    /// The brokers that are connected but have not been heard from for `tbon.torpid_max`.
    pub const TORPID: &str = "broker.torpid";
}

/// The answer to [`GroupGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupMembers {
    /// Their ranks.
    pub members: Idset,
}

/// Ours: answered once a client has read nearly all that was sent to it, or has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drained {
    /// The number of its connection.
    pub client: u64,
}

/// Ours: starts a helper process in a session of its own, with the broker's environment, `FLUX_URI`, and no standard
/// I/O. The stream has [`Helper::Started`] and [`Helper::Exited`]. The broker does not end it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperStart {
    /// The program, or `None` for this `flux`.
    pub program: Option<PathBuf>,
    /// Its arguments, after its name.
    pub arguments: Vec<String>,
}

/// The start or the exit of a helper process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Helper {
    /// It runs.
    Started {
        /// Its process id.
        pid: u32,
    },
    /// It has ended.
    Exited {
        /// Its wait status.
        status: i32,
    },
}

/// Ours: signals a process or a process group on the broker's host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperSignal {
    /// The process, or the leader of the group.
    pub pid: u32,
    /// Whether the whole group is meant.
    pub group: bool,
    /// The signal.
    pub signum: i32,
}

/// Ours: the event that rank 0 publishes when it gets a signal that is meant for the instance's jobs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Signalled {
    /// The signal.
    pub signum: i32,
}

impl Event for Signalled {
    const TOPIC: &'static str = "broker.signal";
}

/// Ours: the attribute that rank 0 sets when its initial program has exited by itself, with no signal.
pub const PROGRAM_FINISHED: &str = "broker.program-finished";

/// Ours: the attribute that rank 0 sets when it gets `SIGTERM`, or when a shutdown hangs up its initial program.
pub const TERMINATED: &str = "broker.terminated";

/// Ours: the attribute that has the time limit of `flux start -t`.
pub const TIME_LIMIT: &str = "allocation.time-limit";

/// Ours: the attribute that names the job of a batch system that the instance runs in: `slurm:ID`, `pbs:ID` or `none`.
pub const BATCH_JOB: &str = "allocation.job";

/// Ours: the attribute that has the end of that job by the broker's environment, in seconds since the epoch.
pub const BATCH_JOB_END: &str = "allocation.job-end";

/// How far apart in time processes may get a signal that their launcher sends to all.
pub const SIGNAL_SPREAD: std::time::Duration = std::time::Duration::from_secs(1);

/// Ours: the attribute that is set if the instance's jobs outlive its brokers.
pub const RESUMABLE: &str = "broker.resumable";

/// The attribute of an instance that is started only to inspect its state. Its nodes are down, and its jobs are left as they are.
pub const RECOVERY_MODE: &str = "broker.recovery-mode";

impl Event for KeepJobs {
    const TOPIC: &'static str = "broker.keep-jobs";
}

/// The stages of a broker's life, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// It waits for its parent.
    #[serde(alias = "none", alias = "load-builtins", alias = "config-sync")]
    Join,
    /// Its modules start.
    Init,
    /// It waits until enough brokers are online.
    Quorum,
    /// The instance runs.
    Run,
    /// Its modules quiesce: they finish or save their work.
    Cleanup,
    /// It waits for its children to leave.
    Shutdown,
    /// Its modules stop.
    Finalize,
    /// It leaves.
    #[serde(alias = "goodbye", alias = "unload-builtins")]
    Exit,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The state of a broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokerStatus {
    /// Its stage.
    pub state: Stage,
    /// Seconds since it began.
    pub duration: f64,
}

/// Shuts the instance down. The stream carries its log up to a level, until the connection closes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shutdown {
    /// The least severe level to send, as a number.
    #[serde(default)]
    pub loglevel: Option<i32>,
}

/// The payload of every `…-cancel` request (RFC 6), for a service to wrap in a type with its own topic.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CancelRequest {
    /// The tag of the request to end.
    pub matchtag: Matchtag,
}

empty_body! {
    /// Lists a broker's attributes.
    AttrList,
    /// Reads the configuration.
    ConfigGet,
    /// Reads the configuration again from its files.
    ConfigReload,
    /// Reads the state of a broker.
    StateGet,
    /// Answered once the broker is in its `run` state.
    StateWait,
    /// Ours: the event that a broker's modules get before they quiesce, if its jobs are to run on without it.
    KeepJobs,
    /// Ours: makes the caller's next [`Shutdown`] leave the running jobs to the next start.
    ShutdownKeepsJobs,
}

json_body!(
    AttrGet,
    AttrValue,
    AttrSet,
    AttrNames,
    ConfigLoad,
    Subscribe,
    Unsubscribe,
    Publish,
    Published
);
json_body!(
    ServiceAdd,
    ServiceRemove,
    GroupGet,
    GroupMembers,
    Drained,
    HelperStart,
    Helper,
    HelperSignal
);
json_body!(Signalled, BrokerStatus, Shutdown, CancelRequest);

rpc!(AttrGet => AttrValue, "attr.get");
rpc!(AttrSet => Empty, "attr.set");
rpc!(AttrList => AttrNames, "attr.list");
rpc!(ConfigGet => Json, "config.get");
rpc!(ConfigLoad => Empty, "config.load");
rpc!(ConfigReload => Empty, "config.reload");
rpc!(Subscribe => Empty, "event.subscribe");
rpc!(Unsubscribe => Empty, "event.unsubscribe");
rpc!(Publish => Published, "event.publish");
rpc!(ServiceAdd => Empty, "service.add");
rpc!(ServiceRemove => Empty, "service.remove");
rpc!(GroupGet => either GroupMembers, "groups.get");
rpc!(Drained => Empty, "broker.drained");
rpc!(HelperStart => stream Helper, "broker.helper-start");
rpc!(HelperSignal => Empty, "broker.helper-signal");
rpc!(StateGet => BrokerStatus, "state-machine.get");
rpc!(StateWait => Empty, "state-machine.wait");
rpc!(ShutdownKeepsJobs => Empty, "shutdown.keep-jobs");
rpc!(Shutdown => stream super::log::LogRecord, "shutdown.start");
