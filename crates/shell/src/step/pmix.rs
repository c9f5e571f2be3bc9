// SPDX-License-Identifier: MPL-2.0
//! A step's side of its PMIx server: starting it for the first client, and acting on its reports.

use std::fmt::Display;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{io, mem};

use ferroflux_job::WaitStatus;
use ferroflux_wire::proto::shell::{Contribution, StepEvent, Stream};
use mio::unix::SourceFd;

use super::barrier::BarrierData;
use super::{EventSource, Step, TaskChannel, watch};
use crate::failure::StepFailure;
use crate::framed_socket::FramedSocket;
use crate::host::{HostContext, WorkResult};
use crate::plan::PmixPlan;
use crate::pmix::{PmixListener, ServerProcess, ServerReport, ServerStart, StartOutcome};

/// The PMIx service of a step.
pub struct StepPmix {
    plan: Arc<PmixPlan>,
    /// It stays open even if the server dies. A client that finds no listener would run as a job of its own.
    listener: Arc<PmixListener>,
    state: ServerState,
    process: Option<ServerProcess>,
    /// For each task, once there is a server.
    sessions: Vec<Sessions>,
    /// Text for a task's standard error that waits for room. No later report is read until it is sent.
    held_log: Option<(usize, Vec<u8>)>,
    has_reported_unfinalized: bool,
    has_reported_refusal: bool,
}

enum ServerState {
    /// The step waits for a connection.
    Listening,
    /// A worker is starting the server.
    Starting,
    Running(FramedSocket),
    /// There is no server, and the step has failed. The connection is only kept open.
    Failed {
        _client: Option<TcpStream>,
    },
}

/// How often a task has called `PMIx_Init` and `PMIx_Finalize`.
#[derive(Clone, Copy, Default)]
struct Sessions {
    begun: u64,
    finalized: u64,
}

impl StepPmix {
    /// The listener, and the socket to the server. Those for starting it are brief, and come out of the host's reserve.
    pub const DESCRIPTORS: usize = 2;

    pub fn new((plan, listener): (PmixPlan, PmixListener)) -> Box<StepPmix> {
        Box::new(StepPmix {
            plan: Arc::new(plan),
            listener: Arc::new(listener),
            state: ServerState::Listening,
            process: None,
            sessions: Vec::new(),
            held_log: None,
            has_reported_unfinalized: false,
            has_reported_refusal: false,
        })
    }

    /// Whether the step must not finish yet: a worker is using its directory, or output waits.
    pub(super) fn is_busy(&self) -> bool {
        matches!(self.state, ServerState::Starting) || self.held_log.is_some()
    }

    /// Kills the server, if there is one. A worker must drop the result.
    pub(super) fn end(self) -> Option<ServerProcess> {
        if let Some(process) = &self.process {
            process.kill();
        }
        self.process
    }
}

impl Step {
    fn pmix_source(&self) -> EventSource {
        EventSource {
            step: self.serial,
            task: 0,
            channel: TaskChannel::Pmix,
        }
    }

    /// Asks for an event when a client connects, or at once if one has.
    pub(super) fn watch_pmix_listener(&self, cx: &HostContext) -> io::Result<()> {
        match &self.pmix {
            Some(pmix) => watch(cx, pmix.listener.as_fd(), self.pmix_source()),
            None => Ok(()),
        }
    }

    /// Takes an event of the listener or of the server's socket.
    pub(super) fn serve_pmix(&mut self, cx: &mut HostContext) {
        match self.pmix.as_ref().map(|pmix| &pmix.state) {
            Some(ServerState::Listening) => self.start_pmix(cx),
            _ => self.read_pmix_reports(cx),
        }
    }

    fn start_pmix(&mut self, cx: &mut HostContext) {
        let (tasks, serial) = (self.pids().collect(), self.serial);
        let Some(pmix) = &mut self.pmix else { return };
        let _ = cx
            .registry
            .deregister(&mut SourceFd(&pmix.listener.as_fd().as_raw_fd()));
        let cgroup = self.directory.as_ref().and_then(|directory| directory.cgroup());
        let cgroups = match cgroup.map_or(Ok(Vec::new()), |cgroup| cgroup.procs_files()) {
            Ok(files) => files,
            Err(error) => return self.pmix_started(StartOutcome::Failed(error, None), cx),
        };
        pmix.state = ServerState::Starting;
        let start = ServerStart {
            plan: pmix.plan.clone(),
            listener: pmix.listener.clone(),
            tasks,
            cgroups,
        };
        cx.workers
            .submit(move |spawner| WorkResult::Pmix(serial, start.run(spawner)));
    }

    /// Takes the result of the worker that was to start the server.
    pub fn pmix_started(&mut self, outcome: StartOutcome, cx: &mut HostContext) {
        let token = self.pmix_source().into();
        let Some(pmix) = &mut self.pmix else { return };
        pmix.state = ServerState::Failed { _client: None };
        let result = match outcome {
            StartOutcome::NoClient(refused_user) => {
                pmix.state = ServerState::Listening;
                if let Some(user) = refused_user {
                    self.report_refusal(user, cx);
                }
                self.watch_pmix_listener(cx)
            }
            StartOutcome::Started(process, socket) => {
                pmix.process = Some(process);
                pmix.sessions = vec![Sessions::default(); self.processes.len()];
                FramedSocket::new(socket, Contribution::MAX_DATA_SIZE as usize, &cx.registry, token)
                    .map(|socket| pmix.state = ServerState::Running(socket))
            }
            StartOutcome::Failed(error, client) => {
                pmix.state = ServerState::Failed { _client: client };
                Err(error)
            }
        };
        if let Err(error) = result {
            self.fail_pmix(format_args!("can't be started: {error}"), cx);
        }
    }

    /// Acts on all reports that have come, as far as there is room for their output.
    pub(super) fn read_pmix_reports(&mut self, cx: &mut HostContext) {
        loop {
            let has_room = self.has_room_for_output();
            let Some(pmix) = &mut self.pmix else { return };
            let ServerState::Running(socket) = &mut pmix.state else {
                return;
            };
            socket.flush();
            if let Some((task, text)) = pmix.held_log.take_if(|_| has_room) {
                self.pass_on(task, Stream::Stderr, text.into(), cx);
                continue;
            } else if pmix.held_log.is_some() {
                return;
            }
            let report = match socket.receive(&mut cx.buffer) {
                Ok(None) => return self.check_pmix_finalized(cx),
                Ok(Some(frame)) => postcard::from_bytes(&frame).map_err(|_| "has sent a malformed report"),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => Err("has too much data for a fence"),
                Err(_) => Err("has died"),
            };
            match report {
                Ok(report) => self.take_pmix_report(report, cx),
                Err(problem) => {
                    pmix.state = ServerState::Failed { _client: None };
                    self.fail_pmix(problem, cx);
                }
            }
        }
    }

    /// Goes on with the reports if they were held up for lack of room.
    pub(super) fn resume_pmix(&mut self, cx: &mut HostContext) {
        if self.pmix.as_ref().is_some_and(|pmix| pmix.held_log.is_some()) {
            self.read_pmix_reports(cx);
        }
    }

    fn take_pmix_report(&mut self, report: ServerReport, cx: &mut HostContext) {
        let Some(pmix) = &mut self.pmix else { return };
        let task_of = |rank| self.processes.binary_search_by_key(&rank, |process| process.rank).ok();
        match report {
            ServerReport::Connected(rank) => {
                let Some(task) = task_of(rank) else { return };
                let sessions = &mut pmix.sessions[task];
                sessions.begun += 1;
                // libpmix knows a process only by its rank. It would mix up two programs that run at once, and after
                // one that has died its fences never end.
                if sessions.begun > sessions.finalized + 1 {
                    let note = format!(
                        "task {rank} has started an MPI program, but its previous one still runs or has ended without \
                         MPI_Finalize. Run each program as a job of its own"
                    );
                    self.fail(StepFailure::new(note), cx);
                }
            }
            ServerReport::Finalized(rank) => {
                if let Some(task) = task_of(rank) {
                    pmix.sessions[task].finalized += 1;
                }
            }
            ServerReport::Log { rank, text } => pmix.held_log = Some((task_of(rank).unwrap_or(0), text)),
            ServerReport::Abort {
                rank,
                exit_code,
                message,
            } => self.fail(StepFailure::of_abort(rank, exit_code, &message), cx),
            ServerReport::Fence(data) if pmix.plan.is_whole() => self.finish_fence(&data),
            ServerReport::Fence(data) => self.enter_barrier(BarrierData::Pmix(data), cx),
            ServerReport::RefusedUser(user) => self.report_refusal(user, cx),
            ServerReport::Failed(cause) => self.fail_pmix(format_args!("has failed: {cause}"), cx),
        }
    }

    /// Ends the server's oldest fence with the data of all nodes.
    pub(super) fn finish_fence(&mut self, data: &[u8]) {
        if let Some(ServerState::Running(socket)) = self.pmix.as_mut().map(|pmix| &mut pmix.state) {
            socket.push(data);
            socket.flush();
        }
    }

    /// Reports a task that has exited with 0 and left the others without their peer. It has not finalized the last MPI
    /// program that it began, or one that another task is still in. Rank 0 hears of a task that fails in any case.
    fn check_pmix_finalized(&mut self, cx: &mut HostContext) {
        let Some(pmix) = self.pmix.as_mut().filter(|pmix| !pmix.has_reported_unfinalized) else {
            return;
        };
        if self.running_tasks == self.processes.len() {
            return;
        }
        let open = pmix.sessions.iter().filter(|task| task.begun > task.finalized);
        let Some(latest) = open.map(|task| task.begun).max() else {
            return;
        };
        let mut tasks = self.processes.iter().zip(&pmix.sessions);
        let deserter = tasks
            .find(|(process, sessions)| process.status == Some(WaitStatus::SUCCESS) && sessions.finalized < latest);
        if let Some((process, _)) = deserter {
            pmix.has_reported_unfinalized = true;
            cx.tell(self.id, StepEvent::Unfinalized(process.describe(cx.rank)));
        }
    }

    /// Warns once. The process may be one of the job's own that has changed its user.
    fn report_refusal(&mut self, user: u32, cx: &mut HostContext) {
        if let Some(pmix) = &mut self.pmix
            && !mem::replace(&mut pmix.has_reported_refusal, true)
        {
            let host = ferroflux_sys::hostname();
            let message = format!("pmix: {host} has refused a process of user {user}, who does not own the job");
            self.warn(message, cx);
        }
    }

    fn fail_pmix(&mut self, problem: impl Display, cx: &mut HostContext) {
        let note = format!("the PMIx server on {} {problem}", ferroflux_sys::hostname());
        self.fail(StepFailure::new(note), cx);
    }
}
