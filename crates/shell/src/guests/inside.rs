// SPDX-License-Identifier: MPL-2.0
//! A guest's shell, from the inside: a host for one job, which runs as the guest and takes orders from the owner.
//!
//! It runs only what its user has signed. So it checks each J again, ignores the owner's copy of the jobspec, keeps its
//! files where the owner can't reach, and lets the owner's text into a command or an environment only in a plain form.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::SystemTime;

use ferroflux_format::{JobId, UserId, json};
use ferroflux_imp::NODE_FAULT;
use ferroflux_imp::input::ShellInput;
use ferroflux_resource::ResourceSet;
use ferroflux_sign::{Purpose, SignSettings};
use ferroflux_sys::limits::{self, LimitKind};
use ferroflux_sys::reap;
use ferroflux_wire::Body;
use ferroflux_wire::proto::shell::{Action, HostSettings, Launch, Notices, Order, Orders, PROTOCOL, StepId};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};

use super::{ShellSettings, refuse};
use crate::failure::StepFailure;
use crate::framed_socket::FramedSocket;
use crate::host::{BROKER, SIGNALS, ShellHost, wait};
use crate::node::LocalNode;
use crate::signals::Signals;

const LONGEST_ORDER: usize = 256 << 20;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Decides which launches the user has asked for.
struct LaunchVerifier {
    shell_input: ShellInput,
    settings: SignSettings,
    /// The UUIDs of the launches that have been accepted, so that none runs twice.
    admitted: BTreeSet<Option<u128>>,
}

/// Serves the owner's host, which is at the other end of standard output, until that hangs up. Standard input is the
/// IMP's [`ShellInput`]. The process must have no other thread. Returns the exit code.
pub fn run() -> Result<u8> {
    let signals = Signals::catch()?;
    reap::adopt_orphans()?;
    let shell_input: ShellInput = json::parse_payload(io::read_to_string(io::stdin())?.as_bytes())?;
    let mut poll = Poll::new()?;
    let socket = io::stdout().as_fd().try_clone_to_owned()?.into();
    let mut channel = FramedSocket::new(socket, LONGEST_ORDER, poll.registry(), BROKER)?;
    let mut events = Events::with_capacity(256);
    let mut buffer = vec![0; 64 << 10];
    let shell_settings = loop {
        match channel.receive(&mut buffer)? {
            Some(frame) => break json::parse_payload(&frame)?,
            None => wait(&mut poll, &mut events, None)?,
        }
    };
    let mut host = ShellHost::new(describe_node(shell_settings, &shell_input)?, poll.registry())?;
    poll.registry()
        .register(&mut SourceFd(&signals.as_fd().as_raw_fd()), SIGNALS, Interest::READABLE)?;
    let mut verifier = LaunchVerifier {
        shell_input,
        settings: SignSettings::of_site()?,
        admitted: BTreeSet::new(),
    };
    let mut serve = || -> Result<u8> {
        while !host.is_exiting {
            let mut orders = Vec::new();
            loop {
                let Ok(frame) = channel.receive(&mut buffer) else {
                    return Ok(0);
                };
                let Some(frame) = frame else { break };
                orders.extend(Orders::decode(Some(frame))?.0);
            }
            let mut verified = Vec::new();
            for order in orders {
                let step = order.step;
                match verifier.verify(order) {
                    Ok(order) => verified.push(order),
                    // The owner's host would not believe this shell about its node. The IMP checks MUNGE again.
                    Err(_) if verifier.lacks_munge() => return Ok(NODE_FAULT),
                    Err(cause) => refuse(step, StepFailure::new(cause), &mut host.cx),
                }
            }
            host.obey_all(verified);
            host.advance();
            for notice in host.cx.notices.drain(..) {
                channel.push(&Notices(vec![notice]).encode().unwrap_or_default());
            }
            channel.flush();
            host.end_turn();
            wait(&mut poll, &mut events, host.timeout())?;
            host.take_events(&events, &signals);
        }
        Err("it was told to end by a signal".into())
    };
    let outcome = serve();
    host.end_all(&mut poll, &signals);
    outcome
}

fn describe_node(shell_settings: ShellSettings, shell_input: &ShellInput) -> Result<LocalNode> {
    let ShellSettings {
        versions,
        settings,
        uri,
        topology,
        interface_hint,
    } = shell_settings;
    if !PROTOCOL.overlaps(versions) {
        return Err(format!("this job shell speaks protocol {PROTOCOL}, and the node's shell host {versions}").into());
    }
    // Any other kind of address would have the job's commands run ssh.
    if !uri.starts_with("local:///") {
        return Err(format!("the broker's address {uri:?} is not a local socket's").into());
    }
    if !settings
        .jobid_path
        .split('/')
        .all(|id| id.is_empty() || id.parse::<JobId>().is_ok())
    {
        return Err("the path of enclosing jobs is malformed".into());
    }
    Ok(LocalNode {
        settings: HostSettings {
            rundir: shell_input.directory.clone(),
            ..settings
        },
        uri,
        program: crate::node::own_program(),
        topology,
        open_files: limits::raise_open_files()?,
        limits: LimitKind::all().map(|kind| (kind, kind.current())).collect(),
        interface_hint,
        pmi_libraries: Default::default(),
        counters: shell_input.counters.clone(),
    })
}

impl LaunchVerifier {
    /// Passes an order, unless it is a launch that the user has not signed.
    fn verify(&mut self, mut order: Order) -> Result<Order> {
        if let Action::Launch(launch) = &mut order.action {
            *launch = Arc::new(self.admit(order.step, launch)?);
        }
        Ok(order)
    }

    /// Whether MUNGE is down and nothing has been launched.
    fn lacks_munge(&self) -> bool {
        self.admitted.is_empty() && self.settings.check_daemon().is_err()
    }

    /// Checks a launch, and returns a copy without the jobspec, limits and job shell that the owner has added.
    fn admit(
        &mut self,
        step: StepId,
        Launch {
            signed,
            resources,
            appends_output,
            port_chooser,
            ..
        }: &Launch,
    ) -> Result<Launch> {
        let ShellInput { request, owner, .. } = &self.shell_input;
        if step.job() != request.job || (step.is_main() && request.signed != *signed) {
            return Err("this shell was started for another request".into());
        }
        let purpose = if step.is_main() {
            Purpose::Job
        } else {
            Purpose::AddTo(step.job())
        };
        let verified = self.settings.verify(signed, purpose, *owner, SystemTime::now())?;
        verified.check_host(&ferroflux_sys::hostname())?;
        if verified.userid != UserId(rustix::process::getuid().as_raw()) {
            return Err("only a job's user may add tasks to it".into());
        }
        if !self.admitted.insert(verified.terms.map(|terms| terms.uuid.as_u128())) {
            return Err("this J has been used before".into());
        }
        // `{{node.name}}` puts these into paths and arguments.
        let is_plain = |host: &str| {
            host.starts_with(char::is_alphanumeric) && host.chars().all(|it| it.is_alphanumeric() || "-_.".contains(it))
        };
        if let Some(host) = ResourceSet::from_json(resources)?
            .hosts()
            .iter()
            .find(|host| !is_plain(host))
        {
            return Err(format!("R has the malformed host name {host:?}").into());
        }
        Ok(Launch {
            signed: signed.clone(),
            resources: resources.clone(),
            appends_output: *appends_output,
            port_chooser: *port_chooser,
            ..Launch::default()
        })
    }
}
