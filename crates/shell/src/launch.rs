// SPDX-License-Identifier: MPL-2.0
//! Starting a step's tasks, on a worker thread.
//!
//! The operations that may hang on a file system come first, while the main thread can still abandon the launch. Then
//! the tasks are started.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ferroflux_imp::cgroup::CgroupCounters;
use ferroflux_resource::ResourceSet;
use ferroflux_sys::affinity::CpuMask;
use ferroflux_sys::limits::Limit;
use ferroflux_sys::pty::Pty;
use ferroflux_sys::spawn::{Command, ProcessGroup, SpawnError, Spawner};
use ferroflux_sys::usage;
use ferroflux_wire::proto::shell::{Launch, StepId, StepInfo, Stream};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::containment::JobCgroup;
use crate::descriptors::{DescriptorBudget, DescriptorLease, DescriptorNeed};
use crate::failure::{FaultOf, StepFailure};
use crate::job_directory::JobDirectory;
use crate::launch_gate::LaunchGate;
use crate::node::LocalNode;
use crate::plan::{PMI_FD, PlannedTask, StepPlan, UserMessages};
use crate::step::{OutputFiles, StepPmi, StepPmix, TaskInput, TaskOutput, TaskProcess};

/// The descriptors that are open only during a launch: a task's own ends of its streams, and the files of its cgroup.
const LAUNCH_DESCRIPTORS: usize = 8;

/// The result of a launch. After a failure it has the parts that were made until then.
#[derive(Default)]
pub struct LaunchResult {
    pub outline: Option<StepInfo>,
    pub node_count: usize,
    pub notes: UserMessages,
    pub files: Option<OutputFiles>,
    pub processes: Vec<TaskProcess>,
    pub pmi: Option<Box<StepPmi>>,
    pub pmix: Option<Box<StepPmix>>,
    pub failure: Option<StepFailure>,
    pub counters: CgroupCounters,
    /// The host's resident size while it started the tasks.
    pub host_rss: u64,
    /// The signal of `--signal`, if the tasks are the brokers of an instance.
    pub instance_warning: Option<i32>,
    pub lease: Option<DescriptorLease>,
    /// Set if too few descriptors were free. Nothing has been done then, and the launch is to be tried again.
    pub unmet_need: Option<DescriptorNeed>,
}

/// The inputs of a launch.
pub struct LaunchInputs<'a> {
    pub node: &'a LocalNode,
    pub step: StepId,
    pub launch: &'a Launch,
    pub directory: &'a JobDirectory,
    pub gate: &'a LaunchGate,
    pub budget: &'a Arc<DescriptorBudget>,
    /// The processors of a task that is not bound, if they may not be the calling thread's.
    pub unbound: Option<CpuMask>,
}

/// The processors of a small job on this node. They are idle, so a launch on them disturbs no other job, and its task
/// need not be moved.
pub fn idle_processors(node: &LocalNode, launch: &Launch) -> Option<CpuMask> {
    const LARGEST_R: usize = 1 << 10;
    let resources = ResourceSet::from_json(Some(&launch.resources).filter(|text| text.len() <= LARGEST_R)?).ok()?;
    let cpus = node.topology.cpus(&resources.children(node.settings.rank)?.cores)?;
    CpuMask::of(&cpus).ok().filter(|_| !cpus.is_empty())
}

/// Starts this node's share of a step. A launch that has waited for its descriptors brings their `lease`.
pub fn launch(request: &LaunchInputs, lease: Option<DescriptorLease>, spawner: &mut Spawner) -> LaunchResult {
    let mut launched = LaunchResult {
        lease,
        ..LaunchResult::default()
    };
    launched.failure = match StepPlan::new(request.node, request.step, request.launch, request.directory.path()) {
        Ok(mut plan) => {
            let failure = launched.run(&mut plan, request, spawner).err();
            failure.map(|failure| StepFailure {
                note: format!("{}: {}", plan.host(), failure.note),
                ..failure
            })
        }
        Err(failure) => Some(failure),
    };
    if let Some(lease) = &mut launched.lease {
        lease.release(LAUNCH_DESCRIPTORS);
    }
    launched
}

/// The most descriptors that the host has open for a step: those of each task's streams and PMI, of output files, and
/// the one that reserves the job's port.
fn need_of(plan: &StepPlan) -> DescriptorNeed {
    let for_tasks = plan.ranks().count() * (3 + usize::from(plan.serves_pmi()));
    let for_pmix = if plan.serves_pmix() { StepPmix::DESCRIPTORS } else { 0 };
    DescriptorNeed {
        count: for_tasks + for_pmix + plan.output_file_count() + 1 + LAUNCH_DESCRIPTORS,
        // An added step must not queue behind a job that waits for its own job to end.
        is_multi_node: plan.resources.node_count() > 1 && plan.step.is_main(),
    }
}

impl LaunchResult {
    fn run(&mut self, plan: &mut StepPlan, request: &LaunchInputs, spawner: &mut Spawner) -> Result<(), StepFailure> {
        self.outline = Some(plan.outline());
        self.node_count = plan.resources.node_count();
        if self.lease.is_none() {
            let need = need_of(plan);
            request.budget.check(need).map_err(StepFailure::new)?;
            self.lease = request.budget.lease(need);
            if self.lease.is_none() {
                self.unmet_need = Some(need);
                return Ok(());
            }
        }
        self.instance_warning = plan.instance_warning();
        if let Some(directory) = &plan.directory {
            fs::metadata(directory)
                .map_err(|error| StepFailure::on_path(FaultOf::Either, "enter the directory", directory, &error))?;
        }
        if !plan.runs_job_shell() {
            let files = &plan.jobspec.attributes.system.files;
            request.directory.create(files)?;
            // The job's script would get only "Permission denied". One node's warning is enough.
            if plan.position == 0
                && let Some(name) = request.directory.unusable_binary(files)
            {
                self.notes.warn(format!(
                    "{name:?} can't be run or loaded from FLUX_JOB_TMPDIR, whose file system is mounted noexec"
                ));
            }
        }
        plan.prepare_tmpdir(&mut self.notes);
        plan.take_address(&request.directory.address, &mut self.notes);
        self.pmix = plan.offer_pmix(&mut self.notes).map(StepPmix::new);
        let plan = &*plan;
        self.files = OutputFiles::open(plan)?;
        self.pmi = plan.pmi().map(StepPmi::new);
        let inputs = (0..)
            .zip(plan.ranks())
            .map(|(local_id, rank)| open_input(plan, rank, local_id));
        let inputs: Vec<Option<File>> = inputs.collect::<Result<_, _>>()?;
        let (started, host_rss) = usage::measure_spawns(|| self.start_tasks(plan, request, inputs, spawner));
        self.host_rss = host_rss;
        started
    }

    fn start_tasks(
        &mut self,
        plan: &StepPlan,
        request: &LaunchInputs,
        inputs: Vec<Option<File>>,
        spawner: &mut Spawner,
    ) -> Result<(), StepFailure> {
        let limits = plan.limits(&mut self.notes).map_err(StepFailure::new)?;
        let cgroup = self.contain(plan, request);
        self.counters = cgroup.map_or(&request.node.counters, |cgroup| &cgroup.counters).clone();
        let procs_files = cgroup.map_or(Ok(Vec::new()), |contained| contained.cgroup.procs_files());
        let procs_files = procs_files.map_err(|error| StepFailure {
            fault: FaultOf::Either,
            ..StepFailure::new(error)
        })?;
        let hides_gpus = cgroup.is_some_and(|cgroup| cgroup.hides_gpus);
        for (local_id, input) in (0..).zip(inputs).take_while(|_| request.gate.pass()) {
            let mut task = plan
                .task(local_id, hides_gpus, &mut self.notes)
                .map_err(StepFailure::new)?;
            task.processors = task.processors.or_else(|| request.unbound.clone());
            let rank = task.rank;
            let process = start(plan, task, input, &limits, &procs_files, spawner)
                .map_err(|error| StepFailure::of_spawn(rank, &error, local_id == 0))?;
            if plan.options.verbose.0 {
                self.notes.inform(format!(
                    "task {rank} runs on {} as process {}",
                    plan.host(),
                    process.pid()
                ));
            }
            self.processes.push(process);
        }
        Ok(())
    }

    /// The cgroup of one of the owner's jobs. A job that can't have it runs all the same.
    fn contain<'a>(&mut self, plan: &StepPlan, request: &LaunchInputs<'a>) -> Option<&'a JobCgroup> {
        let containment = request.launch.containment.as_ref()?;
        request.directory.cgroup_or_create(|| {
            JobCgroup::create(plan, containment).unwrap_or_else(|error| {
                self.notes
                    .warn(format!("{} can't enforce limits: {error}", plan.host()));
                None
            })
        })
    }
}

fn open_input(plan: &StepPlan, rank: u32, local_id: u32) -> Result<Option<File>, StepFailure> {
    let path = match &plan.options.input.stdin.path {
        Some(template) => plan.resolve(&plan.tags(rank, local_id).expand(template)),
        None if plan.runs_job_shell() => "/dev/null".into(),
        None => return Ok(None),
    };
    File::open(&path)
        .map(Some)
        .map_err(|error| StepFailure::on_path(FaultOf::Either, "open the input file", &path, &error))
}

/// Both ends of a task's standard streams.
struct TaskStreams {
    theirs: [OwnedFd; 3],
    input: Option<TaskInput>,
    outputs: [Option<TaskOutput>; 2],
    group: ProcessGroup,
}

impl TaskStreams {
    fn pipes(plan: &StepPlan, input: Option<File>) -> io::Result<TaskStreams> {
        let (stdin, input) = match input {
            Some(file) => (file.into(), None),
            None => pipe_with(PipeFlags::CLOEXEC).map(|(theirs, ours)| (theirs, Some(TaskInput::pipe(ours))))?,
        };
        let output = |stream| {
            let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
            io::Result::Ok((theirs, Some(TaskOutput::pipe(ours, plan.buffers_lines(stream))?)))
        };
        let ((stdout, first), (stderr, second)) = (output(Stream::Stdout)?, output(Stream::Stderr)?);
        Ok(TaskStreams {
            theirs: [stdin, stdout, stderr],
            input,
            outputs: [first, second],
            group: ProcessGroup::Own,
        })
    }

    fn terminal(input: Option<File>) -> io::Result<TaskStreams> {
        let Pty { controller, terminal } = Pty::open()?;
        let (stdin, input, group) = match input {
            Some(file) => (file.into(), None, ProcessGroup::Own),
            None => (
                terminal.try_clone()?,
                Some(TaskInput::terminal(controller.try_clone()?)),
                ProcessGroup::Terminal,
            ),
        };
        let outputs = [Some(TaskOutput::terminal(controller)?), None];
        Ok(TaskStreams {
            theirs: [stdin, terminal.try_clone()?, terminal],
            input,
            outputs,
            group,
        })
    }
}

fn start(
    plan: &StepPlan,
    task: PlannedTask,
    input: Option<File>,
    limits: &[Limit],
    cgroups: &[File],
    spawner: &mut Spawner,
) -> Result<TaskProcess, SpawnError> {
    let has_terminal = plan.options.pty.ranks.contains(task.rank);
    let streams = if has_terminal {
        TaskStreams::terminal(input)
    } else {
        TaskStreams::pipes(plan, input)
    };
    let TaskStreams {
        theirs,
        input,
        outputs,
        group,
    } = streams.map_err(|error| SpawnError::Setup("create its standard streams", error))?;
    let sockets = plan.serves_pmi().then(UnixStream::pair).transpose();
    let (pmi, their_pmi) = sockets
        .map_err(|error| SpawnError::Setup("create its PMI socket", error))?
        .unzip();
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
        own_scripts: Some(plan.tmpdir),
        ..Command::new(&task.arguments, &task.environment)
    })?;
    Ok(TaskProcess::new(task.rank, child, input, outputs, pmi))
}
