// SPDX-License-Identifier: MPL-2.0
//! One guest's shell, as the owner's host sees it: the IMP's process and a socket.
//!
//! Closing the socket ends the job whatever the guest does, since the IMP then empties its cgroup. The last finish is
//! reported only after the IMP has exited, so no process of the job is left when its resources are given to the next.

use std::error::Error;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::mem;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use ferroflux_imp::input::Request;
use ferroflux_imp::{NODE_FAULT, POSSIBLE_NODE_FAULT};
use ferroflux_job::WaitStatus;
use ferroflux_resource::ResourceSet;
use ferroflux_sys::signal;
use ferroflux_sys::spawn::{Child, Command, Environment, Group, SpawnError, Spawner, Strings};
use ferroflux_wire::Body;
use ferroflux_wire::proto::shell::{Containment, Launch, Notice, Notices, Order, Orders, PROTOCOL, StepId};
use mio::unix::SourceFd;
use mio::{Interest, Token};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Briefing;
use super::channel::Channel;
use super::vetting::{Patience, Vetting};
use crate::containment;
use crate::failure::{Failure, FaultOf};
use crate::host::{Done, World};
use crate::node::Node;

const LONGEST_NOTICE: usize = 16 << 20;
/// Input and the output of other nodes wait for answers, so only a shell that has stopped reading lets this much wait.
const MOST_BACKLOG: usize = 256 << 20;
/// How much of the end of its standard error is looked at.
const LAST_BYTES: u64 = 1024;

/// The IMP and the descriptor that tells of its exit, or why it did not start.
pub type Started = Result<(Child, OwnedFd), Failure>;

pub struct Shell {
    token: Token,
    host: String,
    /// False if the IMP has left the configuration, which is no fault of this node.
    has_imp_path: bool,
    /// `None` until a worker has started it.
    imp: Option<Started>,
    /// `None` once the shell has been told to go.
    channel: Option<Channel>,
    errors: File,
    vetting: Vetting,
    /// What is told once the IMP has exited.
    held: Vec<Notice>,
    /// The orders that came after the shell was told to go.
    late: Vec<Order>,
    /// How the shell broke the protocol.
    offence: Option<&'static str>,
}

impl Shell {
    pub fn start(
        imp: &str,
        step: StepId,
        launch: &Launch,
        containment: &Containment,
        token: Token,
        node: &Node,
        world: &mut World,
    ) -> Result<Shell, Box<dyn Error>> {
        let resources = ResourceSet::from_json(&launch.resources)?;
        let (signed, limits) =
            (str::from_utf8(&launch.signed)?.into(), containment::limits(node, &resources, containment));
        let request = serde_json::to_vec(&Request { signed, job: step.job(), adds_tasks: !step.is_main(), limits })?;
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = Channel::new(ours, LONGEST_NOTICE, &world.registry, token)?;
        let Node { settings, uri, topology, interface_hint, .. } = node;
        let (settings, uri, topology) = (settings.clone(), uri.clone(), topology.clone());
        channel.push(&serde_json::to_vec(&Briefing {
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
                group: Group::Own,
                ..Command::new(&arguments, &Environment::default())
            })?;
            match child.pidfd() {
                Ok(pidfd) => Ok((child, pidfd)),
                Err(error) => {
                    let _ = signal::kill(child.id(), libc::SIGKILL).and_then(|()| child.wait());
                    Err(error.into())
                }
            }
        };
        world.workers.submit(move |spawner| {
            let started = spawn(spawner).map_err(|error| {
                // Nothing of the guest's goes into this command, so it would fail for any job.
                let fault = if error.is::<SpawnError>() { FaultOf::Node } else { FaultOf::Either };
                Failure { fault, ..Failure::new(format_args!("can't run the IMP: {error}")) }
            });
            Done::Guest(step.attempt, started)
        });
        let rank = world.rank;
        let leads_others = resources.node_count() > 1 && resources.ranks().first() == Some(rank.0);
        Ok(Shell {
            token,
            host: resources.host(rank).unwrap_or_else(|| format!("rank {rank}")),
            has_imp_path: !imp.is_empty(),
            imp: None,
            channel: Some(channel),
            errors,
            vetting: Vetting::new(step.attempt, rank, leads_others),
            held: Vec::new(),
            late: Vec::new(),
            offence: None,
        })
    }

    pub fn started(&mut self, started: Started, world: &World) {
        let watch = |(child, pidfd): (Child, OwnedFd)| {
            let watched = world.registry.register(&mut SourceFd(&pidfd.as_raw_fd()), self.token, Interest::READABLE);
            watched.map(|()| (child, pidfd)).map_err(|error| Failure::new(format_args!("can't watch the IMP: {error}")))
        };
        self.imp = Some(started.and_then(watch));
    }

    pub fn obey(&mut self, order: Order) {
        let patience = self.vetting.patience_after(&order);
        match &mut self.channel {
            Some(channel) => {
                self.vetting.note(&order);
                channel.push(&Orders(vec![order]).encode().unwrap_or_default());
            }
            None => self.late.push(order),
        }
        if let (Patience::None, Some(Ok((imp, _)))) = (patience, &self.imp) {
            // The IMP takes this for `SIGKILL`.
            let _ = signal::kill(imp.id(), libc::SIGUSR1);
        }
        if patience != Patience::Ample {
            self.dismiss();
        }
    }

    pub fn dismiss(&mut self) {
        self.channel = None;
    }

    /// Does all that can be done now. Once the shell is gone, it gives the orders that came too late for it.
    pub fn advance(&mut self, world: &mut World) -> Option<Vec<Order>> {
        // This comes before the last read, which must find all that the shell sent.
        let ending = match &self.imp {
            Some(Ok((imp, _))) => imp.try_wait().ok().flatten().map(|status| Ok(WaitStatus(status.into_raw()))),
            Some(Err(why)) => Some(Err(why.clone())),
            None => None,
        };
        match self.exchange(world) {
            Ok(()) if !self.vetting.is_through() => {}
            outcome => {
                self.offence = self.offence.or(outcome.err().flatten());
                self.dismiss();
            }
        }
        let failure = self.explain(ending?);
        let rest = self.vetting.write_off(&failure);
        for Notice { step, news } in self.held.drain(..).chain(rest) {
            world.tell(step, news);
        }
        Some(mem::take(&mut self.late))
    }

    /// The failure of the steps that the shell left unfinished, given the IMP's status or why that did not start.
    fn explain(&self, ending: Result<WaitStatus, Failure>) -> Failure {
        let mut failure = match ending {
            Ok(status) => {
                let note = match self.offence {
                    Some(offence) => format!("the guest's shell {offence}"),
                    None => self.last_words().unwrap_or_else(|| format!("the guest's shell {status}")),
                };
                let fault = match status.exit_code() {
                    NODE_FAULT => FaultOf::Node,
                    POSSIBLE_NODE_FAULT => FaultOf::Either,
                    _ => FaultOf::Job,
                };
                Failure { note, exit_code: status.exit_code().max(1), fault }
            }
            Err(failure) if self.has_imp_path => failure,
            Err(failure) => Failure { fault: FaultOf::Job, ..failure },
        };
        let context = if failure.fault == FaultOf::Node { "can't run the jobs of guests: " } else { "" };
        failure.note = format!("{}: {context}{}", self.host, failure.note);
        failure
    }

    /// An error is the end of the channel, with the shell's offence if it had one.
    fn exchange(&mut self, world: &mut World) -> Result<(), Option<&'static str>> {
        let channel = self.channel.as_mut().ok_or(None)?;
        channel.flush();
        if channel.backlog() > MOST_BACKLOG {
            return Err(Some("takes no orders"));
        }
        let offence = |error: io::Error| (error.kind() == ErrorKind::InvalidData).then_some("sent too long a notice");
        while !self.vetting.is_through()
            && let Some(frame) = channel.receive(&mut world.buffer).map_err(offence)?
        {
            let size = frame.len();
            let notices = Notices::decode(Some(frame)).ok().and_then(|Notices(all)| all.try_into().ok());
            let [notice]: [Notice; 1] = notices.ok_or(Some("sent a malformed notice"))?;
            match self.vetting.vet(notice, size)? {
                Some(notice) if self.vetting.is_through() => self.held.push(notice),
                Some(Notice { step, news }) => world.tell(step, news),
                None => {}
            }
        }
        Ok(())
    }

    /// The last line that the IMP or the shell wrote to its standard error.
    fn last_words(&self) -> Option<String> {
        let mut end = [0; LAST_BYTES as usize];
        let count =
            self.errors.read_at(&mut end, self.errors.metadata().ok()?.len().saturating_sub(LAST_BYTES)).ok()?;
        String::from_utf8_lossy(&end[..count]).lines().last().map(str::to_owned)
    }
}
