// SPDX-License-Identifier: MPL-2.0
//! Works out the command, environment, limits and processors of each task on this node, from a jobspec and R.

mod binding;
mod environment;
mod layout;
mod output;
mod parsed;
mod pmi;
mod pmix;
mod share;
mod slots;
mod template;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ferroflux_format::{Hostlist, text};
use ferroflux_jobspec::shell_options::{Binding, BufferKind};
use ferroflux_jobspec::{ByteString, Jobspec, ShellOptions, redact};
use ferroflux_resource::{Children, ResourceSet};
use ferroflux_sys::affinity::CpuMask;
use ferroflux_sys::limits::{Limit, LimitKind};
use ferroflux_sys::spawn::{Command, SpawnEnvironment, Strings, describe};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Launch, StepId, StepInfo, Stream};

use crate::failure::{FaultOf, StepFailure};
use crate::node::LocalNode;
use layout::{LayoutInputs, TaskLayout, TaskPlacement};
pub use output::OutputFile;
use parsed::ParsedJobspec;
pub use pmi::{PMI_FD, PmiPlan};
pub use pmix::PmixPlan;
use template::Tags;

/// This node's share of a step.
pub struct StepPlan<'a> {
    pub node: &'a LocalNode,
    pub step: StepId,
    /// Without its environment.
    pub jobspec: Rc<Jobspec>,
    pub options: Rc<ShellOptions>,
    pub resources: ResourceSet,
    /// This node's position among the step's.
    pub position: usize,
    pub layout: TaskLayout,
    /// The tasks' working directory, if not the host's.
    pub directory: Option<PathBuf>,
    job_shell: Option<&'a str>,
    /// Whether an earlier attempt may have written to the output files.
    appends_output: bool,
    /// The job's directory on this node, `FLUX_JOB_TMPDIR`.
    pub tmpdir: &'a Path,
    host: String,
    /// The job's first host and its port there. A node that the job has grown by has neither.
    first_host: Option<String>,
    port: Option<u16>,
    children: Children,
    environment: SpawnEnvironment,
}

/// Messages for the user.
#[derive(Default)]
pub struct UserMessages(pub Vec<(Level, String)>);

/// One task to start.
pub struct PlannedTask {
    pub rank: u32,
    pub arguments: Strings,
    pub environment: SpawnEnvironment,
    pub processors: Option<CpuMask>,
}

impl<'a> StepPlan<'a> {
    pub fn new(node: &'a LocalNode, step: StepId, launch: &'a Launch, tmpdir: &'a Path) -> Result<Self, StepFailure> {
        let signed = ferroflux_sign::payload(&launch.signed).map_err(StepFailure::new)?;
        let split = redact::split(&signed).map_err(StepFailure::new)?;
        let parsed =
            ParsedJobspec::of(launch.jobspec.as_deref().unwrap_or(&split.redacted)).map_err(StepFailure::new)?;
        let jobspec = parsed.jobspec.clone();
        let resources = ResourceSet::from_json(&launch.resources).map_err(StepFailure::new)?;
        let rank = node.settings.rank;
        let position = resources
            .ranks()
            .position(rank.0)
            .ok_or_else(|| StepFailure::new("R does not have this rank"))?;
        let job_shell = launch.job_shell.as_deref();
        let cwd = jobspec.attributes.system.cwd.as_ref().filter(|_| job_shell.is_none());
        let directory = cwd.map(|cwd| PathBuf::from(cwd.to_os_string()));
        let (options, layout) = if job_shell.is_some() {
            (Rc::default(), TaskLayout::one_on_each(resources.node_count(), position))
        } else {
            let options = parsed.options().map_err(StepFailure::new)?;
            let fault = Cell::new(FaultOf::Job);
            let read_hosts = |path: &str| read_hosts(&resolve(directory.as_deref(), &ByteString::decode(path)), &fault);
            let request = LayoutInputs {
                jobspec: &jobspec,
                options: &options,
                resources: &resources,
                read_hosts: &read_hosts,
            };
            let layout = TaskLayout::new(&request, position).map_err(|why| StepFailure {
                fault: fault.get(),
                ..StepFailure::new(why)
            })?;
            (options, layout)
        };
        let mut plan = StepPlan {
            host: resources.host(rank).unwrap_or_else(|| format!("rank {rank}")),
            first_host: None,
            port: None,
            children: resources.children(rank).cloned().unwrap_or_default(),
            environment: SpawnEnvironment::default(),
            node,
            step,
            jobspec,
            options,
            resources,
            position,
            layout,
            directory,
            job_shell,
            appends_output: launch.appends_output,
            tmpdir,
        };
        let submitted = split
            .environment
            .map(|object| redact::parse_environment(object.get().as_bytes()));
        plan.environment = match job_shell {
            Some(_) => plan.job_shell_environment(),
            None => plan.common_environment(&submitted.transpose().map_err(StepFailure::new)?.unwrap_or_default()),
        };
        Ok(plan)
    }

    /// The name of this node.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Whether another job shell runs in place of the built-in one.
    pub fn runs_job_shell(&self) -> bool {
        self.job_shell.is_some()
    }

    /// The ranks of this node's tasks, in order.
    pub fn ranks(&self) -> impl Iterator<Item = u32> {
        self.layout.placements.iter().map(|placement| placement.rank)
    }

    /// Plans this node's task number `local_id`. A cgroup that `hides_gpus` shows it only the job's.
    pub fn task(&self, local_id: u32, hides_gpus: bool, notes: &mut UserMessages) -> Result<PlannedTask, String> {
        let placement = &self.layout.placements[local_id as usize];
        let rank = placement.rank;
        if let Some(shell) = self.job_shell {
            let arguments = Strings::from_iter([
                ByteString::decode(shell),
                self.step.job().0.to_string().into_bytes().into(),
            ]);
            return Ok(PlannedTask {
                rank,
                arguments,
                environment: self.environment.clone(),
                processors: None,
            });
        }
        let tags = self.tags(rank, local_id);
        let program = &self.jobspec.tasks[placement.program];
        let mut arguments = program.command.iter().map(|word| tags.expand(word.as_str())).collect();
        let processors = self
            .processors(placement, local_id, notes)
            .map_err(|why| format!("cpu-affinity: {why}"))?;
        let environment = self.task_environment(placement, local_id, hides_gpus, notes)?;
        if program.is_broker() {
            arguments = self.broker_arguments(arguments, &environment);
        }
        Ok(PlannedTask {
            rank,
            arguments,
            environment,
            processors,
        })
    }

    /// A nested instance runs this node's own `flux` if the one that it names is missing, or it has no `PATH` to
    /// search.
    fn broker_arguments(&self, arguments: Strings, environment: &SpawnEnvironment) -> Strings {
        let command = Command {
            directory: self.directory.as_deref(),
            ..Command::new(&arguments, environment)
        };
        let is_chosen = environment.get("PATH").is_some() || arguments.iter().next() != Some(b"flux");
        if is_chosen && command.find_program().is_some() {
            return arguments;
        }
        [self.node.program.as_os_str().as_bytes()]
            .into_iter()
            .chain(arguments.iter().skip(1))
            .collect()
    }

    /// The signal of `--signal`, if the tasks are brokers, which pass it on. No process can pass on the two that it
    /// can't catch.
    pub fn instance_warning(&self) -> Option<i32> {
        let signum = i32::from(self.options.signal?.signum);
        let runs_brokers = self.jobspec.tasks.iter().all(|task| task.is_broker());
        (runs_brokers && ![libc::SIGKILL, libc::SIGSTOP].contains(&signum)).then_some(signum)
    }

    fn processors(
        &self,
        placement: &TaskPlacement,
        local_id: u32,
        notes: &mut UserMessages,
    ) -> Result<Option<CpuMask>, String> {
        let affinity = &self.options.cpu_affinity;
        let cpus = match self.assigned(affinity, |children| &children.cores, placement, local_id)? {
            Some(cpus) if matches!(affinity.binding, Binding::Map(_)) => cpus,
            Some(cores) if !cores.is_empty() => match self.node.topology.cpus(&cores) {
                Some(cpus) => cpus,
                None => {
                    notes.warn(format!(
                        "cpu-affinity: {} lacks some of the job's cores, so tasks are not bound",
                        self.host
                    ));
                    return Ok(None);
                }
            },
            _ => return Ok(None),
        };
        if affinity.verbose {
            notes.inform(format!("cpu-affinity: task {}: cpus: {cpus}", placement.rank));
        }
        if affinity.dry_run {
            Ok(None)
        } else {
            CpuMask::of(&cpus).map(Some).map_err(|error| error.to_string())
        }
    }

    /// The limits in which the tasks differ from the host.
    pub fn limits(&self, notes: &mut UserMessages) -> Result<Vec<Limit>, String> {
        let mut limits = vec![self.node.open_files];
        for (name, &value) in &self.options.rlimit {
            let kind: LimitKind = name.parse().map_err(|error| format!("{error}"))?;
            let wanted = u64::try_from(value).ok();
            let limit = self.node.limits[&kind].with_soft(wanted);
            if let Some(hard) = limit.hard.filter(|_| limit.soft != wanted) {
                notes.warn(format!(
                    "rlimit: {kind} is held to {hard}, the hard limit on {}",
                    self.host
                ));
            }
            limits.retain(|earlier| earlier.kind != kind);
            limits.push(limit);
        }
        limits.retain(|limit| *limit != self.node.limits[&limit.kind]);
        Ok(limits)
    }

    /// The values of template tags for a task.
    pub fn tags(&self, rank: u32, local_id: u32) -> Tags<'_> {
        Tags {
            job: self.step.job(),
            attempt: self.step.attempt.number,
            name: self.jobspec.name(),
            node_count: self.resources.node_count(),
            task_count: self.layout.taskmap.task_count(),
            node: self.position as u32,
            host: &self.host,
            broker: self.node.settings.rank,
            children: &self.children,
            tmpdir: self.tmpdir,
            first_host: self.first_host.as_deref(),
            port: self.port,
            task: (rank, local_id),
            task_cores: self
                .layout
                .placements
                .get(local_id as usize)
                .map_or(1, TaskPlacement::core_count),
        }
    }

    /// Resolves a path against the tasks' working directory.
    pub fn resolve(&self, path: &[u8]) -> PathBuf {
        resolve(self.directory.as_deref(), path)
    }

    /// Whether a stream's unfinished lines are held back.
    pub fn buffers_lines(&self, stream: Stream) -> bool {
        match stream {
            Stream::Stdout => self.options.output.stdout.buffering() != Some(BufferKind::None),
            Stream::Stderr => self.options.output.stderr.buffering() == Some(BufferKind::Line),
        }
    }

    /// The facts that rank 0 needs about the step.
    pub fn outline(&self) -> StepInfo {
        let options = &self.options;
        let exit_timeout = options
            .exit_timeout
            .map_or(ShellOptions::DEFAULT_EXIT_TIMEOUT, |seconds| seconds.0);
        StepInfo {
            task_count: self.layout.taskmap.task_count(),
            taskmap: self.layout.taskmap.to_string(),
            sinks: Stream::BOTH.map(|stream| self.sink_of(stream)),
            input_path: options.input.stdin.path.clone(),
            interactive: options.pty.interactive,
            output_limit: options.output.limit.map(|size| size.0),
            input_limit: options.input.limit.map(|size| size.0),
            exit_timeout: Some(exit_timeout).filter(|seconds| seconds.is_finite() && !self.runs_job_shell()),
            exit_on_error: options.exit_on_error.0 || self.runs_job_shell(),
            warning: options.signal.map(|signal| (signal.signum.into(), signal.timeleft.0)),
        }
    }
}

impl UserMessages {
    pub fn inform(&mut self, message: String) {
        self.0.push((Level::Info, message));
    }

    /// Adds a warning, unless it was given before.
    pub fn warn(&mut self, message: String) {
        if self.0.iter().all(|(_, earlier)| *earlier != message) {
            self.0.push((Level::Warning, message));
        }
    }
}

fn resolve(directory: Option<&Path>, path: &[u8]) -> PathBuf {
    directory.unwrap_or(Path::new("")).join(OsStr::from_bytes(path))
}

/// Reads a file that has hostlists on its lines. It sets `whose` if the file can't be read, since another node may have
/// it.
fn read_hosts(path: &Path, whose: &Cell<FaultOf>) -> Result<Hostlist, String> {
    let fault = |why: &dyn std::fmt::Display| format!("the host file {path:?}: {why}");
    let bytes = ferroflux_sys::input::read(path).map_err(|error| {
        whose.set(FaultOf::Either);
        fault(&describe(&error))
    })?;
    let mut hosts = Hostlist::new();
    for line in text::decode(&bytes)
        .map_err(|error| fault(&error))?
        .lines()
        .map(str::trim)
    {
        if !line.is_empty() && !line.starts_with('#') {
            hosts.append(&line.parse().map_err(|error| fault(&error))?);
        }
    }
    if hosts.is_empty() {
        Err(fault(&"it names no host"))
    } else {
        Ok(hosts)
    }
}
