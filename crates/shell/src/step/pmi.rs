// SPDX-License-Identifier: MPL-2.0
//! Serves PMI to a step's tasks on this node. Barriers and published names go along the tree if there are other nodes.
//!
//! Whatever a task sends, the worst outcome is the failure of its own step.

use std::os::fd::AsRawFd;

use bytes::Bytes;
use ferroflux_job::WaitStatus;
use ferroflux_pmi::{Action, Code, Entry, Request, Server};
use ferroflux_wire::proto::shell::{News, Phase, Tally};
use mio::Interest;
use mio::unix::SourceFd;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{Channel, Source, Step};
use crate::failure::Failure;
use crate::host::World;
use crate::plan::PmiPlan;

/// More than any one request, and little enough that a task that floods its socket delays no other.
const READ_BYTES: usize = 4096;

/// A step's PMI server.
pub struct Pmi {
    plan: PmiPlan,
    server: Option<Server>,
    has_reported_unfinalized: bool,
}

impl Pmi {
    pub fn new(plan: PmiPlan) -> Box<Pmi> {
        Box::new(Pmi { plan, server: None, has_reported_unfinalized: false })
    }
}

impl Step {
    /// Reads what a task has sent.
    pub(super) fn serve_pmi(&mut self, task: usize, world: &mut World) {
        let (Some(pmi), Some(socket)) = (&mut self.pmi, &self.processes[task].pmi) else { return };
        let mut buffer = [0; READ_BYTES];
        match recv(socket, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {}
            Ok((0, _)) | Err(_) => self.processes[task].pmi = None,
            Ok((count, _)) => {
                if count == READ_BYTES {
                    // This brings another event if more is waiting.
                    let token = Source { step: self.serial, task, channel: Channel::Pmi }.into();
                    let _ = world.registry.reregister(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE);
                }
                pmi.server.get_or_insert_with(|| pmi.plan.server()).receive(task, &buffer[..count]);
                self.act_for_pmi(world);
            }
        }
    }

    /// Ends a barrier. `data` has the list of entries of each node, one after another.
    pub(super) fn leave_barrier(&mut self, mut data: &[u8], world: &mut World) {
        let mut entries = Vec::new();
        while !data.is_empty() {
            let Ok((of_node, rest)) = postcard::take_from_bytes::<Vec<Entry>>(data) else {
                return self.fail(Failure::new("another node has sent malformed PMI data"), world);
            };
            entries.extend(of_node);
            data = rest;
        }
        if let Some(server) = self.pmi_server() {
            server.finish_barrier(entries);
            self.act_for_pmi(world);
        }
    }

    pub(super) fn answer_name(&mut self, task: u32, result: Result<String, i32>, world: &mut World) {
        if let Some(server) = self.pmi_server() {
            server.finish_name(task as usize, result.map_err(Code));
            self.act_for_pmi(world);
        }
    }

    /// Reports a task whose exit leaves the others without their peer: the one that has just `exited`, if it had not
    /// finalized, or any that a barrier here waits for. Rank 0 hears of a task that fails in any case.
    pub(super) fn check_finalized(&mut self, exited: Option<usize>, world: &mut World) {
        let Some(pmi) = self.pmi.as_mut().filter(|pmi| !pmi.has_reported_unfinalized) else { return };
        let Some(server) = pmi.server.as_ref().filter(|_| self.running_tasks < self.processes.len()) else { return };
        let culprit = match exited.filter(|task| server.is_initialized(*task)) {
            Some(task) => self.processes.get(task),
            None if server.has_partial_barrier() => self.processes.iter().find(|process| process.status.is_some()),
            None => None,
        };
        let Some(process) = culprit else { return };
        pmi.has_reported_unfinalized = true;
        if process.status == Some(WaitStatus::SUCCESS) {
            world.tell(self.id, News::Unfinalized(process.describe(world.rank)));
        }
    }

    /// The server, while there are tasks for it to answer.
    fn pmi_server(&mut self) -> Option<&mut Server> {
        self.pmi.as_mut().filter(|_| !self.processes.is_empty())?.server.as_mut()
    }

    fn act_for_pmi(&mut self, world: &mut World) {
        self.check_finalized(None, world);
        while let Some(action) = self.pmi_server().and_then(Server::poll) {
            match action {
                Action::Send { process, line } => self.send_pmi(process, &line, world),
                Action::Barrier { entries } => {
                    let data = postcard::to_extend(&entries, Vec::new()).expect("a list has a known length");
                    let tally = Tally { data: Bytes::from(data).into(), ..Tally::of(world.rank) };
                    world.tell(self.id, News::Reached(Phase::Barrier, tally));
                }
                Action::Name { process, request } => {
                    let (local_id, request) = (process as u32, Request::Name(request).to_string());
                    world.tell(self.id, News::Name { rank: world.rank, local_id, request });
                }
                Action::Abort { process, exit_code, message } => {
                    let message = message.map(|text| format!(": {text}")).unwrap_or_default();
                    let note = format!("task {} aborted with code {exit_code}{message}", self.processes[process].rank);
                    // As with `exit`, only the low byte counts. But an abort is never a success.
                    self.fail(Failure { exit_code: (exit_code as u8).max(1), ..Failure::new(note) }, world);
                }
                Action::Broken { process, error } => self.break_pmi(process, &error.to_string(), world),
            }
        }
    }

    fn send_pmi(&mut self, task: usize, line: &str, world: &mut World) {
        let Some(socket) = &self.processes[task].pmi else { return };
        match send(socket, line.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) if count == line.len() => {}
            Ok(_) | Err(Errno::AGAIN) => self.break_pmi(task, "it does not read its responses", world),
            // The task has closed its end, and its exit will tell the rest.
            Err(_) => {}
        }
    }

    fn break_pmi(&mut self, task: usize, problem: &str, world: &mut World) {
        let process = &mut self.processes[task];
        process.pmi = None;
        let failure = Failure::new(format_args!("task {} broke the PMI protocol: {problem}", process.rank));
        self.fail(failure, world);
    }
}
