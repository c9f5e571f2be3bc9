// SPDX-License-Identifier: MPL-2.0
//! One guest's shell, as the owner's host sees it: the IMP's process and a socket.
//!
//! Closing the socket ends the job whatever the guest does, since the IMP then empties its cgroup. The last finish is
//! reported only after the IMP has exited, so no process of the job is left when its resources are given to the next.

use std::error::Error;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::mem;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use ferroflux_imp::input::ExecRequest;
use ferroflux_imp::{NODE_FAULT, POSSIBLE_NODE_FAULT};
use ferroflux_job::WaitStatus;
use ferroflux_resource::ResourceSet;
use ferroflux_sys::signal;
use ferroflux_sys::spawn::{Child, Command, ProcessGroup, SpawnEnvironment, SpawnError, Spawner, Strings};
use ferroflux_wire::Body;
use ferroflux_wire::proto::shell::{Containment, Launch, Notice, Notices, Order, Orders, PROTOCOL, StepId};
use mio::Token;
use rustix::fs::{MemfdFlags, memfd_create};

use super::ShellSettings;
use super::filter::{Escalation, NoticeFilter};
use crate::containment;
use crate::failure::{FaultOf, StepFailure};
use crate::framed_socket::FramedSocket;
use crate::host::{HostContext, WorkResult};
use crate::node::LocalNode;

const LONGEST_NOTICE: usize = 16 << 20;
/// Input and the output of other nodes wait for answers, so only a shell that has stopped reading lets this much wait.
const MAX_BACKLOG: usize = 256 << 20;
/// How much of the end of its standard error is read.
const LAST_BYTES: u64 = 1024;

/// The IMP, or why it did not start.
pub type StartedImp = Result<Child, StepFailure>;

pub struct GuestShell {
    host: String,
    /// False if the IMP has left the configuration, which is no fault of this node.
    has_imp_path: bool,
    /// `None` until a worker has started it.
    imp: Option<StartedImp>,
    /// `None` once the shell has been told to exit.
    channel: Option<FramedSocket>,
    errors: File,
    filter: NoticeFilter,
    /// The notices that are sent only once the IMP has exited.
    held: Vec<Notice>,
    /// The orders that came after the shell was told to exit.
    late: Vec<Order>,
    /// How the shell broke the protocol.
    violation: Option<&'static str>,
}

impl GuestShell {
    pub fn start(
        imp: &str,
        step: StepId,
        launch: &Launch,
        containment: &Containment,
        token: Token,
        node: &LocalNode,
        cx: &mut HostContext,
    ) -> Result<GuestShell, Box<dyn Error>> {
        let resources = ResourceSet::from_json(&launch.resources)?;
        let (signed, limits) = (
            str::from_utf8(&launch.signed)?.into(),
            containment::limits(node, &resources, containment),
        );
        let request = serde_json::to_vec(&ExecRequest {
            signed,
            job: step.job(),
            adds_tasks: !step.is_main(),
            limits,
        })?;
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = FramedSocket::new(ours, LONGEST_NOTICE, &cx.registry, token)?;
        let LocalNode {
            settings,
            uri,
            topology,
            interface_hint,
            ..
        } = node;
        let (settings, uri, topology) = (settings.clone(), uri.clone(), topology.clone());
        channel.push(&serde_json::to_vec(&ShellSettings {
            versions: PROTOCOL,
            settings,
            uri,
            topology,
            interface_hint: interface_hint.clone(),
        })?);
        let errors = File::from(memfd_create("errors", MemfdFlags::CLOEXEC)?);
        let (arguments, their_errors, open_files) =
            (Strings::from_iter([imp, "exec"]), errors.try_clone()?, node.open_files);
        let spawn = move |spawner: &mut Spawner| -> Result<_, Box<dyn Error>> {
            let mut input = File::from(memfd_create("request", MemfdFlags::CLOEXEC)?);
            input.write_all(&request).and_then(|()| input.rewind())?;
            let child = spawner.spawn(&Command {
                descriptors: &[(input.as_fd(), 0), (theirs.as_fd(), 1), (their_errors.as_fd(), 2)],
                limits: &[open_files],
                group: ProcessGroup::Own,
                ..Command::new(&arguments, &SpawnEnvironment::default())
            })?;
            Ok(child)
        };
        cx.workers.submit(move |spawner| {
            let started = spawn(spawner).map_err(|error| {
                // Nothing of the guest's goes into this command, so it would fail for any job.
                let fault = if error.is::<SpawnError>() {
                    FaultOf::Node
                } else {
                    FaultOf::Either
                };
                StepFailure {
                    fault,
                    ..StepFailure::new(format_args!("can't run the IMP: {error}"))
                }
            });
            WorkResult::Guest(step.attempt, started)
        });
        let rank = cx.rank;
        let leads_others = resources.node_count() > 1 && resources.ranks().first() == Some(rank.0);
        Ok(GuestShell {
            host: resources.host(rank).unwrap_or_else(|| format!("rank {rank}")),
            has_imp_path: !imp.is_empty(),
            imp: None,
            channel: Some(channel),
            errors,
            filter: NoticeFilter::new(step.attempt, rank, leads_others),
            held: Vec::new(),
            late: Vec::new(),
            violation: None,
        })
    }

    pub fn started(&mut self, started: StartedImp) {
        self.imp = Some(started);
    }

    /// Whether the IMP has exited. It is not collected.
    pub fn has_exited(&self) -> bool {
        matches!(&self.imp, Some(Ok(imp)) if imp.peek().is_ok_and(|exit| exit.is_some()))
    }

    pub fn obey(&mut self, order: Order) {
        let escalation = self.filter.escalation_for(&order);
        match &mut self.channel {
            Some(channel) => {
                self.filter.note(&order);
                channel.push(&Orders(vec![order]).encode().unwrap_or_default());
            }
            None => self.late.push(order),
        }
        if let (Escalation::Kill, Some(Ok(imp))) = (escalation, &self.imp) {
            // The IMP takes this for `SIGKILL`.
            let _ = signal::kill(imp.id(), libc::SIGUSR1);
        }
        if escalation != Escalation::Wait {
            self.dismiss();
        }
    }

    pub fn dismiss(&mut self) {
        self.channel = None;
    }

    /// Exchanges messages with the shell. Once the shell is gone, it returns the orders that came too late for it.
    pub fn advance(&mut self, cx: &mut HostContext) -> Option<Vec<Order>> {
        // This comes before the last read, which must find every notice that the shell sent.
        let ending = match &self.imp {
            Some(Ok(imp)) => imp
                .try_wait()
                .ok()
                .flatten()
                .map(|status| Ok(WaitStatus(status.into_raw()))),
            Some(Err(why)) => Some(Err(why.clone())),
            None => None,
        };
        match self.exchange(cx) {
            Ok(()) if !self.filter.is_done() => {}
            outcome => {
                self.violation = self.violation.or(outcome.err().flatten());
                self.dismiss();
            }
        }
        let failure = self.explain(ending?);
        let rest = self.filter.missing_notices(&failure);
        for Notice { step, news } in self.held.drain(..).chain(rest) {
            cx.tell(step, news);
        }
        Some(mem::take(&mut self.late))
    }

    /// The failure of the steps that the shell left unfinished, given the IMP's status or why that did not start.
    fn explain(&self, ending: Result<WaitStatus, StepFailure>) -> StepFailure {
        let mut failure = match ending {
            Ok(status) => {
                let note = match self.violation {
                    Some(violation) => format!("the guest's shell {violation}"),
                    None => self
                        .last_error_line()
                        .unwrap_or_else(|| format!("the guest's shell {status}")),
                };
                let fault = match status.exit_code() {
                    NODE_FAULT => FaultOf::Node,
                    POSSIBLE_NODE_FAULT => FaultOf::Either,
                    _ => FaultOf::Job,
                };
                StepFailure {
                    note,
                    exit_code: status.exit_code().max(1),
                    fault,
                }
            }
            Err(failure) if self.has_imp_path => failure,
            Err(failure) => StepFailure {
                fault: FaultOf::Job,
                ..failure
            },
        };
        let context = if failure.fault == FaultOf::Node {
            "can't run the jobs of guests: "
        } else {
            ""
        };
        failure.note = format!("{}: {context}{}", self.host, failure.note);
        failure
    }

    /// An error is the end of the channel, with the shell's violation if it had one.
    fn exchange(&mut self, cx: &mut HostContext) -> Result<(), Option<&'static str>> {
        let channel = self.channel.as_mut().ok_or(None)?;
        channel.flush();
        if channel.backlog() > MAX_BACKLOG {
            return Err(Some("takes no orders"));
        }
        let violation = |error: io::Error| (error.kind() == ErrorKind::InvalidData).then_some("sent too long a notice");
        while !self.filter.is_done()
            && let Some(frame) = channel.receive(&mut cx.buffer).map_err(violation)?
        {
            let size = frame.len();
            let notices = Notices::decode(Some(frame))
                .ok()
                .and_then(|Notices(all)| all.try_into().ok());
            let [notice]: [Notice; 1] = notices.ok_or(Some("sent a malformed notice"))?;
            match self.filter.check(notice, size)? {
                Some(notice) if self.filter.is_done() => self.held.push(notice),
                Some(Notice { step, news }) => cx.tell(step, news),
                None => {}
            }
        }
        Ok(())
    }

    /// The last line that the IMP or the shell wrote to its standard error.
    fn last_error_line(&self) -> Option<String> {
        let mut end = [0; LAST_BYTES as usize];
        let count = self
            .errors
            .read_at(&mut end, self.errors.metadata().ok()?.len().saturating_sub(LAST_BYTES))
            .ok()?;
        String::from_utf8_lossy(&end[..count]).lines().last().map(str::to_owned)
    }
}
