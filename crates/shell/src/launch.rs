// SPDX-License-Identifier: MPL-2.0
//! Starting a step's tasks, on a worker thread.
//!
//! First comes all that may hang on a file system, while the main thread can still abandon the launch. Then the tasks
//! are started.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ferroflux_imp::cgroup::Counters;
use ferroflux_resource::ResourceSet;
use ferroflux_sys::limits::Limit;
use ferroflux_sys::pty::Pty;
use ferroflux_sys::spawn::{Command, Group, SpawnError, Spawner};
use ferroflux_sys::usage;
use ferroflux_wire::proto::shell::{Launch, Outline, StepId, Stream};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::thread::CpuSet;

use crate::containment::Contained;
use crate::descriptors::{Budget, Lease, Need};
use crate::failure::{Failure, FaultOf};
use crate::job_directory::JobDirectory;
use crate::launch_gate::LaunchGate;
use crate::node::Node;
use crate::plan::{Notes, PMI_FD, Plan, PlannedTask, cpu_set};
use crate::step::{Files, Inlet, Outlet, Pmi, Process};

/// The descriptors that are open only during a launch: a task's own ends of its streams, and the files of its cgroup.
const LAUNCH_DESCRIPTORS: usize = 8;

/// What a launch has made, which may be only part of what it should have.
#[derive(Default)]
pub struct Launched {
    pub outline: Option<Outline>,
    pub node_count: usize,
    pub notes: Notes,
    pub files: Option<Files>,
    pub processes: Vec<Process>,
    pub pmi: Option<Box<Pmi>>,
    pub failure: Option<Failure>,
    pub counters: Counters,
    /// The host's resident size while it started the tasks.
    pub host_rss: u64,
    /// The signal of `--signal`, if the tasks are the brokers of an instance.
    pub instance_warning: Option<i32>,
    pub lease: Option<Lease>,
    /// Set if too few descriptors were free. Nothing has been done then, and the launch is to be tried again.
    pub unmet_need: Option<Need>,
}

/// What a launch works from.
pub struct Request<'a> {
    pub node: &'a Node,
    pub step: StepId,
    pub launch: &'a Launch,
    pub directory: &'a JobDirectory,
    pub gate: &'a LaunchGate,
    pub budget: &'a Arc<Budget>,
    /// The processors of a task that is not bound, if they may not be the calling thread's.
    pub unbound: Option<CpuSet>,
}

/// The processors of a small job on this node. They are idle, so a launch on them disturbs no other job, and its task
/// need not be moved.
pub fn place(node: &Node, launch: &Launch) -> Option<CpuSet> {
    const LARGEST_R: usize = 1 << 10;
    let resources = ResourceSet::from_json(Some(&launch.resources).filter(|text| text.len() <= LARGEST_R)?).ok()?;
    let cpus = node.topology.cpus(&resources.children(node.settings.rank)?.cores)?;
    cpu_set(&cpus).ok().filter(|_| !cpus.is_empty())
}

/// Starts this node's share of a step. A launch that has waited for its descriptors brings their `lease`.
pub fn launch(request: &Request, lease: Option<Lease>, spawner: &mut Spawner) -> Launched {
    let mut launched = Launched { lease, ..Launched::default() };
    launched.failure = match Plan::new(request.node, request.step, request.launch, request.directory.path()) {
        Ok(mut plan) => {
            let failure = launched.carry_out(&mut plan, request, spawner).err();
            failure.map(|failure| Failure { note: format!("{}: {}", plan.host(), failure.note), ..failure })
        }
        Err(failure) => Some(failure),
    };
    if let Some(lease) = &mut launched.lease {
        lease.release(LAUNCH_DESCRIPTORS);
    }
    launched
}

/// The most descriptors that the host has open for a step: those of each task's streams and PMI, and of output files.
fn need_of(plan: &Plan) -> Need {
    let for_tasks = plan.ranks().count() * (3 + usize::from(plan.serves_pmi()));
    Need {
        count: for_tasks + plan.output_file_count() + LAUNCH_DESCRIPTORS,
        // An added step must not queue behind a job that waits for its own job to end.
        is_multi_node: plan.resources.node_count() > 1 && plan.step.is_main(),
    }
}

impl Launched {
    fn carry_out(&mut self, plan: &mut Plan, request: &Request, spawner: &mut Spawner) -> Result<(), Failure> {
        self.outline = Some(plan.outline());
        self.node_count = plan.resources.node_count();
        if self.lease.is_none() {
            let need = need_of(plan);
            request.budget.check(need).map_err(Failure::new)?;
            self.lease = request.budget.lease(need);
            if self.lease.is_none() {
                self.unmet_need = Some(need);
                return Ok(());
            }
        }
        self.instance_warning = plan.instance_warning();
        if let Some(directory) = &plan.directory {
            fs::metadata(directory)
                .map_err(|error| Failure::on_path(FaultOf::Either, "enter the directory", directory, &error))?;
        }
        if !plan.runs_job_shell() {
            request.directory.create(&plan.jobspec.attributes.system.files)?;
        }
        plan.prepare_tmpdir(&mut self.notes);
        let plan = &*plan;
        self.files = Files::open(plan)?;
        self.pmi = plan.pmi().map(Pmi::new);
        let inputs = (0..).zip(plan.ranks()).map(|(local_id, rank)| open_input(plan, rank, local_id));
        let inputs: Vec<Option<File>> = inputs.collect::<Result<_, _>>()?;
        let (started, host_rss) = usage::measure_spawns(|| self.start_tasks(plan, request, inputs, spawner));
        self.host_rss = host_rss;
        started
    }

    fn start_tasks(
        &mut self,
        plan: &Plan,
        request: &Request,
        inputs: Vec<Option<File>>,
        spawner: &mut Spawner,
    ) -> Result<(), Failure> {
        let limits = plan.limits(&mut self.notes).map_err(Failure::new)?;
        let cgroup = self.contain(plan, request);
        self.counters = cgroup.map_or(&request.node.counters, |cgroup| &cgroup.counters).clone();
        let entrances = cgroup.map_or(Ok(Vec::new()), |contained| contained.cgroup.entrances());
        let entrances = entrances.map_err(|error| Failure { fault: FaultOf::Either, ..Failure::new(error) })?;
        let hides_gpus = cgroup.is_some_and(|cgroup| cgroup.hides_gpus);
        for (local_id, input) in (0..).zip(inputs).take_while(|_| request.gate.pass()) {
            let mut task = plan.task(local_id, hides_gpus, &mut self.notes).map_err(Failure::new)?;
            task.processors = task.processors.or(request.unbound);
            let rank = task.rank;
            let process = start(plan, task, input, &limits, &entrances, spawner)
                .map_err(|error| Failure::of_spawn(rank, &error, local_id == 0))?;
            if plan.options.verbose.0 {
                self.notes.inform(format!("task {rank} runs on {} as process {}", plan.host(), process.pid()));
            }
            self.processes.push(process);
        }
        Ok(())
    }

    /// The cgroup of one of the owner's jobs. A job that can't have it runs all the same.
    fn contain<'a>(&mut self, plan: &Plan, request: &Request<'a>) -> Option<&'a Contained> {
        let containment = request.launch.containment.as_ref()?;
        request.directory.cgroup_or_create(|| {
            Contained::create(plan, containment).unwrap_or_else(|error| {
                self.notes.warn(format!("{} can't enforce limits: {error}", plan.host()));
                None
            })
        })
    }
}

fn open_input(plan: &Plan, rank: u32, local_id: u32) -> Result<Option<File>, Failure> {
    let path = match &plan.options.input.stdin.path {
        Some(template) => plan.resolve(&plan.tags(rank, local_id).expand(template)),
        None if plan.runs_job_shell() => "/dev/null".into(),
        None => return Ok(None),
    };
    File::open(&path).map(Some).map_err(|error| Failure::on_path(FaultOf::Either, "open the input file", &path, &error))
}

/// Both ends of a task's standard streams.
struct Plumbing {
    theirs: [OwnedFd; 3],
    inlet: Option<Inlet>,
    outlets: [Option<Outlet>; 2],
    group: Group,
}

impl Plumbing {
    fn pipes(plan: &Plan, input: Option<File>) -> io::Result<Plumbing> {
        let (stdin, inlet) = match input {
            Some(file) => (file.into(), None),
            None => pipe_with(PipeFlags::CLOEXEC).map(|(theirs, ours)| (theirs, Some(Inlet::pipe(ours))))?,
        };
        let output = |stream| {
            let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
            io::Result::Ok((theirs, Some(Outlet::pipe(ours, plan.buffers_lines(stream))?)))
        };
        let ((stdout, first), (stderr, second)) = (output(Stream::Stdout)?, output(Stream::Stderr)?);
        Ok(Plumbing { theirs: [stdin, stdout, stderr], inlet, outlets: [first, second], group: Group::Own })
    }

    fn terminal(input: Option<File>) -> io::Result<Plumbing> {
        let Pty { controller, terminal } = Pty::open()?;
        let (stdin, inlet, group) = match input {
            Some(file) => (file.into(), None, Group::Own),
            None => (terminal.try_clone()?, Some(Inlet::terminal(controller.try_clone()?)), Group::Terminal),
        };
        let outlets = [Some(Outlet::terminal(controller)?), None];
        Ok(Plumbing { theirs: [stdin, terminal.try_clone()?, terminal], inlet, outlets, group })
    }
}

fn start(
    plan: &Plan,
    task: PlannedTask,
    input: Option<File>,
    limits: &[Limit],
    cgroups: &[File],
    spawner: &mut Spawner,
) -> Result<Process, SpawnError> {
    let has_terminal = plan.options.pty.ranks.contains(task.rank);
    let plumbing = if has_terminal { Plumbing::terminal(input) } else { Plumbing::pipes(plan, input) };
    let Plumbing { theirs, inlet, outlets, group } =
        plumbing.map_err(|error| SpawnError::Setup("create its standard streams", error))?;
    let sockets = plan.serves_pmi().then(UnixStream::pair).transpose();
    let (pmi, their_pmi) = sockets.map_err(|error| SpawnError::Setup("create its PMI socket", error))?.unzip();
    let mut descriptors: Vec<_> = theirs.iter().map(AsFd::as_fd).zip(0..).collect();
    descriptors.extend(their_pmi.iter().map(|socket| (socket.as_fd(), PMI_FD)));
    let child = spawner.spawn(&Command {
        directory: plan.directory.as_deref(),
        descriptors: &descriptors,
        limits,
        cgroups,
        umask: plan.options.umask,
        affinity: task.processors.as_ref(),
        oom_adjustment: plan.options.oom.adjust,
        group,
        death_signal: Some(libc::SIGKILL),
        ..Command::new(&task.arguments, &task.environment)
    })?;
    Ok(Process::new(task.rank, child, inlet, outlets, pmi))
}
