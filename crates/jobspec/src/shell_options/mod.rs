// SPDX-License-Identifier: MPL-2.0
//! The options of the built-in job shell: `attributes.system.shell.options`, which `-o` sets.
//!
//! An option that the shell does not have is refused, so that a misspelling can't pass for a setting. Those of
//! flux-core's shell and its plug-ins that change no result are left out; see [`peer_settings`].

mod exec;
mod placement;
mod stdio;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;

use ferroflux_format::json::{self, JsonError};
use ferroflux_format::peer_settings::{self, PeerSetting, SettingKind, Treatment};
use serde::Deserialize;
use serde_json::Value;

pub use exec::{ExecOptions, MockOptions, MockPhase};
pub use placement::{Affinity, Binding, PerResource, ResourceKind, TaskmapScheme};
pub use stdio::{BufferKind, InputOptions, OpenMode, OutputOptions, PtyOptions, StdinOptions, StreamOptions};
pub use values::{ByteCount, Seconds, Switch};

use crate::Jobspec;

/// Checks the settings of a jobspec that the execution service and the built-in shell will read.
pub fn check(jobspec: &Jobspec) -> Result<(), ShellOptionError> {
    if ExecOptions::parse(&jobspec.attributes.system.exec)?.job_shell.is_some() {
        return Ok(());
    }
    let options = ShellOptions::of(jobspec)?;
    let whole_job_map = matches!(
        options.taskmap,
        Some(TaskmapScheme::Manual(_) | TaskmapScheme::Hostfile(_))
    );
    if jobspec.tasks.len() > 1 && (options.per_resource.is_some() || whole_job_map) {
        let option = if whole_job_map { "taskmap" } else { "per-resource" };
        return Err(ShellOptionError::Value(
            option,
            "this needs a jobspec with one entry in `tasks`",
        ));
    }
    for text in jobspec.tasks.iter().filter_map(|task| task.distribution.as_deref()) {
        text.parse::<TaskmapScheme>().map_err(ShellOptionError::Distribution)?;
    }
    Ok(())
}

/// Every option of the shell.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ShellOptions {
    /// Whether to log what the shell does.
    pub verbose: Switch,
    /// Soft resource limits by name. A negative one is unlimited.
    pub rlimit: BTreeMap<String, i64>,
    /// The file creation mask of the tasks.
    pub umask: Option<u32>,
    /// How willing the kernel should be to kill the tasks when memory runs out.
    pub oom: OomOptions,
    /// Variables whose values are templates.
    pub env_expand: BTreeMap<String, String>,
    /// How long other tasks may run on after the first has exited. Without it they have [`Self::DEFAULT_EXIT_TIMEOUT`],
    /// and only after a task fails or leaves MPI without finalizing.
    pub exit_timeout: Option<Seconds>,
    /// Whether a task's failure ends the job.
    pub exit_on_error: Switch,
    /// A warning before the time limit.
    pub signal: Option<WarningSignal>,
    /// How tasks are bound to processors.
    pub cpu_affinity: Affinity,
    /// Which GPUs each task sees.
    pub gpu_affinity: Affinity,
    /// A number of tasks for each node or core, in place of the count in the jobspec.
    pub per_resource: Option<PerResource>,
    /// Which task ranks run on which node.
    pub taskmap: Option<TaskmapScheme>,
    /// Where standard input comes from.
    pub input: InputOptions,
    /// Where output goes.
    pub output: OutputOptions,
    /// Which tasks have a terminal.
    pub pty: PtyOptions,
    /// Whether the tasks are served PMI.
    pub pmi: Pmi,
    /// Settings of the PMI server.
    pub pmi_simple: PmiSettings,
    /// Settings of the PMIx server.
    pub pmix: PmixSettings,
    /// `none` leaves out the variables that are set for MPI libraries.
    pub mpi: Option<Mpi>,
}

/// The `oom` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OomOptions {
    /// The tasks' `oom_score_adj`, from -1000 to 1000.
    pub adjust: Option<i16>,
}

/// The `signal` option.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WarningSignal {
    /// The signal.
    pub signum: u8,
    /// How long before the time limit it is sent.
    pub timeleft: Seconds,
}

impl Default for WarningSignal {
    /// SIGUSR1, a minute ahead.
    fn default() -> WarningSignal {
        WarningSignal {
            signum: 10,
            timeleft: Seconds(60.0),
        }
    }
}

/// The `pmi` option.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Pmi {
    /// The option is not given. Tasks are offered PMI-1 and PMIx, and an MPI that has both uses PMI-1.
    #[default]
    Auto,
    /// PMI-1, the wire protocol of RFC 13, even for a job of one task. PMIx is offered as for `Auto`, since Open MPI 5
    /// would otherwise run as separate copies.
    Simple,
    /// PMIx. PMI-1 is offered too, since an MPI that has nothing else would run as separate copies.
    Pmix,
    /// No PMI.
    Off,
}

impl TryFrom<String> for Pmi {
    type Error = String;

    fn try_from(list: String) -> Result<Pmi, String> {
        if list == "off" || list == "none" {
            return Ok(Pmi::Off);
        }
        let mut pmi = Pmi::Simple;
        for name in list.split(',') {
            match name {
                "simple" | "pmi1" | "pmi2" => {}
                "pmix" => pmi = Pmi::Pmix,
                _ => {
                    return Err(format!(
                        "unknown PMI {name:?}: expected simple, pmi1, pmi2, pmix or off"
                    ));
                }
            }
        }
        Ok(pmi)
    }
}

/// The `pmi-simple` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PmiSettings {
    /// Whether to leave out the keys that hold the task map.
    pub nomap: Switch,
}

/// The `pmix` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PmixSettings {
    /// The libpmix that the server loads, in place of the one that the tasks use.
    pub library: Option<String>,
}

/// The `mpi` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mpi {
    /// The tasks are not an MPI program.
    None,
}

/// The options are not those of the shell.
#[derive(Debug, thiserror::Error)]
pub enum ShellOptionError {
    /// An option is unknown, or its value has the wrong form.
    #[error("shell option {0}")]
    Form(#[from] JsonError),
    /// A value is out of range, or does not go with another.
    #[error("shell option {0}: {1}")]
    Value(&'static str, &'static str),
    /// An option of flux-core's shell that a result depends on.
    #[error("shell option {0}")]
    Unsupported(&'static PeerSetting),
    /// `attributes.system.exec` is wrong.
    #[error("attributes.system.exec: {0}")]
    Exec(JsonError),
    /// A task's `distribution` is no task map scheme.
    #[error("distribution: {0}")]
    Distribution(String),
}

impl ShellOptions {
    /// The exit timeout of a job that names none, in seconds.
    pub const DEFAULT_EXIT_TIMEOUT: f64 = 30.0;

    /// Reads and checks the options of a jobspec.
    pub fn of(jobspec: &Jobspec) -> Result<ShellOptions, ShellOptionError> {
        ShellOptions::parse(&jobspec.attributes.system.shell.options.clone().into())
    }

    /// Reads and checks the options. Null stands for none.
    pub fn parse(options: &Value) -> Result<ShellOptions, ShellOptionError> {
        let separated = options
            .as_object()
            .and_then(|all| peer_settings::separate(SettingKind::ShellOption, all));
        let options: ShellOptions = match separated {
            Some(separated) => {
                if let Some(setting) = separated.with(Treatment::Refuse).next() {
                    return Err(ShellOptionError::Unsupported(setting));
                }
                json::from_value(&separated.rest.into())?
            }
            None if options.is_null() => ShellOptions::default(),
            None => json::from_value(options)?,
        };
        let require = |holds, option, expected| {
            if holds {
                Ok(())
            } else {
                Err(ShellOptionError::Value(option, expected))
            }
        };
        require(
            options.umask.is_none_or(|mask| mask <= 0o777),
            "umask",
            "expected a mask from 0 to 511 (octal 777)",
        )?;
        let adjustment = options.oom.adjust.unwrap_or(0);
        require(
            (-1000..=1000).contains(&adjustment),
            "oom.adjust",
            "expected a number from -1000 to 1000",
        )?;
        let signum = options.signal.unwrap_or_default().signum;
        require(
            (1..=64).contains(&signum),
            "signal.signum",
            "expected a signal number from 1 to 64",
        )?;
        let file_needs_path = "the type `file` and a path go together";
        require(options.input.stdin.is_consistent(), "input.stdin", file_needs_path)?;
        require(options.output.stdout.is_consistent(), "output.stdout", file_needs_path)?;
        require(options.output.stderr.is_consistent(), "output.stderr", file_needs_path)?;
        let mut names = options.env_expand.keys();
        require(
            names.all(|name| !name.is_empty() && !name.contains('=')),
            "env-expand",
            "bad variable name",
        )?;
        Ok(options)
    }
}
