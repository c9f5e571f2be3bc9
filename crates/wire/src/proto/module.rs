// SPDX-License-Identifier: MPL-2.0
//! Loading modules, and the methods that every module has (RFC 5). In a topic, `*` stands for a service's name.

use std::collections::BTreeMap;

use ferroflux_format::{Rank, UserId};
use serde::{Deserialize, Serialize};

use crate::{Cred, Empty, Json, Roles, Sender, empty_body, json_body, rpc};

/// Asks a service to send the payload back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ping {
    /// Any keys.
    #[serde(flatten)]
    pub echo: serde_json::Map<String, Json>,
}

/// The answer to [`Ping`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pong {
    /// The hops that the request took, joined by `!`.
    pub route: String,
    /// The user that the service saw.
    pub userid: UserId,
    /// The roles that the service saw.
    pub rolemask: u32,
    /// The rank that answered.
    pub rank: Rank,
    /// The keys of the request.
    #[serde(flatten)]
    pub echo: serde_json::Map<String, Json>,
}

impl Pong {
    /// The answer of `rank` to a ping.
    pub fn new(Ping { mut echo }: Ping, sender: &Sender, cred: Cred, rank: Rank) -> Pong {
        echo.retain(|key, _| !["route", "userid", "rolemask", "rank"].contains(&key.as_str()));
        let rolemask = cred.roles.without(Roles::CONFINED).0;
        Pong {
            route: sender.to_string(),
            userid: cred.userid,
            rolemask,
            rank,
            echo,
        }
    }
}

/// Loads a module, and is answered once it has started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadModule {
    /// The name of a built-in module, the path of a program, or a name in `FLUX_MODULE_PATH`.
    pub path: String,
    /// The name that it goes by, if not that of its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Its arguments.
    pub args: Vec<String>,
    /// Whether it must run as a process.
    #[serde(default)]
    pub exec: bool,
}

/// Ours: stops a module and loads it again. Requests for it wait meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReloadModule(pub LoadModule);

/// Stops a module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remove {
    /// Its name.
    pub name: String,
    /// Whether its process is killed rather than asked.
    #[serde(default)]
    pub cancel: bool,
}

/// The state of a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub enum ModuleStatus {
    /// It is starting.
    Init,
    /// It has started.
    Running,
    /// It is stopping, and takes no more requests.
    Finalizing,
    /// It has stopped.
    Exited,
}

impl From<ModuleStatus> for u8 {
    fn from(status: ModuleStatus) -> u8 {
        status as u8
    }
}

impl TryFrom<u8> for ModuleStatus {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<ModuleStatus, Self::Error> {
        let all = [
            ModuleStatus::Init,
            ModuleStatus::Running,
            ModuleStatus::Finalizing,
            ModuleStatus::Exited,
        ];
        all.get(usize::from(number))
            .copied()
            .ok_or("expected a module's status, from 0 to 3")
    }
}

/// An outside module tells its broker of its state.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ModuleReport {
    /// The state that it has entered.
    pub status: ModuleStatus,
    /// With [`ModuleStatus::Exited`], why it failed, or zero.
    #[serde(default)]
    pub errnum: u32,
}

/// The first message that an outside module gets. Its topic is `welcome`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// Its arguments.
    pub args: Vec<String>,
    /// The broker's attributes that never change.
    pub attrs: BTreeMap<String, String>,
    /// The configuration.
    pub conf: Json,
    /// Its name, which is also its service.
    pub name: String,
    /// Its hop in routes.
    pub uuid: String,
}

/// The answer to [`List`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleList {
    /// The modules.
    pub mods: Vec<ModuleEntry>,
}

/// A loaded module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleEntry {
    /// Its name.
    pub name: String,
    /// Its program, or `builtin`.
    pub path: String,
    /// Seconds since it was last active.
    pub idle: u64,
    /// Its state.
    pub status: ModuleStatus,
    /// Its services, other than its name.
    pub services: Vec<String>,
    /// Its messages that wait for the broker.
    pub sendqueue: usize,
    /// The requests that wait for it.
    pub recvqueue: usize,
}

/// Changes and reads a module's debug flags, whose meaning is the module's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Debug {
    /// The module.
    pub name: String,
    /// The operation.
    pub op: DebugOp,
    /// Its operand.
    pub flags: i32,
}

/// A change of debug flags.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DebugOp {
    /// Set these too.
    Setbit,
    /// Clear these.
    Clrbit,
    /// Set exactly these.
    Set,
    /// Clear all.
    Clr,
}

/// The answer to [`struct@Debug`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DebugFlags {
    /// The flags as they now are.
    pub flags: i32,
}

/// Reads the resource usage of a module, as getrusage(2) gives it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rusage {
    /// Whose usage is read.
    #[serde(default)]
    pub who: Who,
}

/// Whose resource usage is meant.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Who {
    /// The process that the module runs in.
    #[default]
    #[serde(rename = "self")]
    Process,
    /// The children that this process has collected.
    Children,
    /// The thread that the module runs on.
    Thread,
}

/// The answer to [`ListTopics`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topics {
    /// Each topic of each module, `broker` among them. One that begins with `*` stands under the module's name.
    pub modules: BTreeMap<String, Vec<String>>,
}

empty_body! {
    /// Lists the modules of a broker.
    List,
    /// Ours: lists the topics of a broker and of its built-in modules.
    ListTopics,
    /// Reads a module's statistics.
    StatsGet,
    /// Resets a module's counters.
    StatsClear,
    /// Tells a service that the sender has gone (RFC 6).
    Disconnect,
}

/// Ours: asks a built-in module whether it can apply a new configuration while it runs. It changes nothing, and its
/// error names the key. Only a module that has such keys offers the topic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfigCheck {
    /// The whole configuration.
    pub config: Json,
    /// Whether the files that the configuration names are read again, even if their keys have not changed.
    pub reread: bool,
}

/// The answer to [`ConfigCheck`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ConfigVerdict {
    /// Whether the broker must reload the module to apply the change.
    pub needs_reload: bool,
}

empty_body! {
    /// Ours: answered once a built-in module has acted on all changes so far to the configuration and to the other
    /// modules. Only a module that needs further messages for that offers the topic.
    CatchUp
}

json_body!(ConfigCheck, ConfigVerdict);
rpc!(ConfigCheck => ConfigVerdict, "*.config-check");
rpc!(CatchUp => Empty, "*.catch-up");

json_body!(
    Ping,
    Pong,
    LoadModule,
    ReloadModule,
    Remove,
    ModuleReport,
    Welcome,
    ModuleList,
    Topics,
    Debug,
    DebugFlags,
    Rusage
);
rpc!(LoadModule => Empty, "module.load");
rpc!(ReloadModule => Empty, "module.reload");
rpc!(Remove => Empty, "module.remove");
rpc!(ModuleReport => Empty, "module.status");
rpc!(List => ModuleList, "module.list");
rpc!(ListTopics => Topics, "module.topics");
rpc!(Debug => DebugFlags, "module.debug");
rpc!(Rusage => Json, "*.rusage");
rpc!(Ping => Pong, "*.ping");
rpc!(StatsGet => Json, "*.stats-get");
rpc!(StatsClear => Empty, "*.stats-clear");
rpc!(Disconnect => none, "*.disconnect");
