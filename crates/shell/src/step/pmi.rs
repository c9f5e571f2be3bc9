// SPDX-License-Identifier: MPL-2.0
//! Serves PMI to a step's tasks on this node. Barriers and published names go along the tree if there are other nodes.
//!
//! Whatever a task sends, the worst outcome is the failure of its own step.

use std::os::fd::AsRawFd;

use ferroflux_job::WaitStatus;
use ferroflux_pmi::{Code, Entry, PmiAction, PmiRequest, Server};
use ferroflux_wire::proto::shell::StepEvent;
use mio::Interest;
use mio::unix::SourceFd;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::barrier::BarrierData;
use super::{EventSource, Step, TaskChannel};
use crate::failure::StepFailure;
use crate::host::HostContext;
use crate::plan::PmiPlan;

/// More than any one request, and little enough that a task that floods its socket delays no other.
const READ_BYTES: usize = 4096;

/// A step's PMI server.
pub struct StepPmi {
    plan: PmiPlan,
    server: Option<Server>,
    has_reported_unfinalized: bool,
}

impl StepPmi {
    pub fn new(plan: PmiPlan) -> Box<StepPmi> {
        Box::new(StepPmi {
            plan,
            server: None,
            has_reported_unfinalized: false,
        })
    }
}

impl Step {
    /// Reads a task's requests.
    pub(super) fn serve_pmi(&mut self, task: usize, cx: &mut HostContext) {
        let (Some(pmi), Some(socket)) = (&mut self.pmi, &self.processes[task].pmi) else {
            return;
        };
        let mut buffer = [0; READ_BYTES];
        match recv(socket, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {}
            Ok((0, _)) | Err(_) => self.processes[task].pmi = None,
            Ok((count, _)) => {
                if count == READ_BYTES {
                    // This brings another event if more is waiting.
                    let token = EventSource {
                        step: self.serial,
                        task,
                        channel: TaskChannel::Pmi,
                    }
                    .into();
                    let _ = cx
                        .registry
                        .reregister(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE);
                }
                pmi.server
                    .get_or_insert_with(|| pmi.plan.server())
                    .receive(task, &buffer[..count]);
                self.act_for_pmi(cx);
            }
        }
    }

    /// Ends a barrier with the entries of all nodes.
    pub(super) fn finish_pmi_barrier(&mut self, entries: Vec<Entry>, cx: &mut HostContext) {
        if let Some(server) = self.pmi_server() {
            server.finish_barrier(entries);
            self.act_for_pmi(cx);
        }
    }

    pub(super) fn answer_name(&mut self, task: u32, result: Result<String, i32>, cx: &mut HostContext) {
        if let Some(server) = self.pmi_server() {
            server.finish_name(task as usize, result.map_err(Code));
            self.act_for_pmi(cx);
        }
    }

    /// Reports a task whose exit leaves the others without their peer: the one that has just `exited`, if it had not
    /// finalized, or any that a barrier here waits for. Rank 0 hears of a task that fails in any case.
    pub(super) fn check_finalized(&mut self, exited: Option<usize>, cx: &mut HostContext) {
        let Some(pmi) = self.pmi.as_mut().filter(|pmi| !pmi.has_reported_unfinalized) else {
            return;
        };
        let Some(server) = pmi
            .server
            .as_ref()
            .filter(|_| self.running_tasks < self.processes.len())
        else {
            return;
        };
        let exited_task = match exited.filter(|task| server.is_initialized(*task)) {
            Some(task) => self.processes.get(task),
            None if server.has_partial_barrier() => self.processes.iter().find(|process| process.status.is_some()),
            None => None,
        };
        let Some(process) = exited_task else { return };
        pmi.has_reported_unfinalized = true;
        if process.status == Some(WaitStatus::SUCCESS) {
            cx.tell(self.id, StepEvent::Unfinalized(process.describe(cx.rank)));
        }
    }

    /// Names the likely cause if a task has died of SIGPIPE after it finalized. MPICH shuts the socket down then, for
    /// every process that shares it, so the first request of a script's next program kills that program. All tasks
    /// would meet the same end, so only the first is reported.
    pub(super) fn explain_broken_pipe(&self, task: usize, cx: &mut HostContext) {
        let Some(server) = self.pmi.as_ref().and_then(|pmi| pmi.server.as_ref()) else {
            return;
        };
        let Some(process) = self.processes.get(task) else {
            return;
        };
        let is_broken_pipe = |status: WaitStatus| i32::from(status.exit_code()) == 128 + libc::SIGPIPE;
        if process.rank == 0 && process.status.is_some_and(is_broken_pipe) && server.has_finalized(task) {
            let message = "pmi: task 0 got SIGPIPE after MPI_Finalize. MPICH shuts the task's PMI socket there, so a \
                second MPI program in the same script dies. Run each program as a job of its own";
            self.warn(message.to_owned(), cx);
        }
    }

    /// The server, while there are tasks for it to answer.
    fn pmi_server(&mut self) -> Option<&mut Server> {
        self.pmi
            .as_mut()
            .filter(|_| !self.processes.is_empty())?
            .server
            .as_mut()
    }

    fn act_for_pmi(&mut self, cx: &mut HostContext) {
        self.check_finalized(None, cx);
        while let Some(action) = self.pmi_server().and_then(Server::poll) {
            match action {
                PmiAction::Send { process, line } => self.send_pmi(process, &line, cx),
                PmiAction::Barrier { entries } => self.enter_barrier(BarrierData::Pmi(entries), cx),
                PmiAction::Name { process, request } => {
                    let (local_id, request) = (process as u32, PmiRequest::Name(request).to_string());
                    let event = StepEvent::Name {
                        rank: cx.rank,
                        local_id,
                        request,
                    };
                    cx.tell(self.id, event);
                }
                PmiAction::Abort {
                    process,
                    exit_code,
                    message,
                } => {
                    let rank = self.processes[process].rank;
                    let failure = StepFailure::of_abort(rank, exit_code, &message.unwrap_or_default());
                    self.fail(failure, cx);
                }
                PmiAction::Broken { process, error } => self.break_pmi(process, &error.to_string(), cx),
            }
        }
    }

    fn send_pmi(&mut self, task: usize, line: &str, cx: &mut HostContext) {
        let Some(socket) = &self.processes[task].pmi else {
            return;
        };
        match send(socket, line.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) if count == line.len() => {}
            Ok(_) | Err(Errno::AGAIN) => self.break_pmi(task, "it does not read its responses", cx),
            // The task has closed its end, and its exit will tell the rest.
            Err(_) => {}
        }
    }

    fn break_pmi(&mut self, task: usize, problem: &str, cx: &mut HostContext) {
        let process = &mut self.processes[task];
        process.pmi = None;
        let failure = StepFailure::new(format_args!("task {} broke the PMI protocol: {problem}", process.rank));
        self.fail(failure, cx);
    }
}
