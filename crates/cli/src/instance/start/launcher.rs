// SPDX-License-Identifier: MPL-2.0
//! Starts several brokers on this machine, serves PMI to them, and waits for them.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ferroflux_format::{Taskmap, text};
use ferroflux_job::WaitStatus;
use ferroflux_pmi::{KeyScope, PmiAction, Server, ServerConfig, mapping};
use ferroflux_sys::limits;
use ferroflux_sys::signal::{self, SignalQueue};
use ferroflux_sys::spawn::{Child, Command, ProcessGroup, SpawnEnvironment, Strings};
use rustix::event::{PollFd, PollFlags, poll};

use crate::output::warning;

const PMI_FD: i32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ExitMode {
    /// Any broker's; the exit code is the greatest
    Any,
    /// Only that of rank 0
    Leader,
}

/// Which brokers are told that they share a node.
#[derive(Clone)]
pub enum Clique {
    Single,
    PerBroker,
    /// They are told nothing.
    None,
    Map(Taskmap),
}

impl FromStr for Clique {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Clique> {
        Ok(match text {
            "single" => Clique::Single,
            "per-broker" => Clique::PerBroker,
            "none" => Clique::None,
            map => Clique::Map(map.parse().context("expected single, per-broker, none or a task map")?),
        })
    }
}

pub struct TestLauncher {
    pub exit_timeout: Duration,
    pub exit_mode: ExitMode,
    pub clique: Clique,
    /// Whether each line of PMI is shown.
    pub traces: bool,
    /// The signal that the brokers get if this process is killed.
    pub death_signal: i32,
}

/// The brokers. Any that still runs when this is dropped is killed.
struct Brokers {
    processes: Vec<Option<Child>>,
    /// The PMI connection of each, until it has finished with it.
    sockets: Vec<Option<UnixStream>>,
}

impl Brokers {
    fn signal(&self, ranks: impl IntoIterator<Item = usize>, signum: i32) {
        for child in ranks.into_iter().filter_map(|rank| self.processes[rank].as_ref()) {
            let _ = signal::kill(child.id(), signum);
        }
    }

    fn signal_all(&self, signum: i32) {
        self.signal(0..self.processes.len(), signum);
    }

    fn collect(&mut self) -> Vec<(usize, ExitStatus)> {
        let collect = |(rank, slot): (usize, &mut Option<Child>)| {
            let status = slot.as_ref()?.try_wait().ok()??;
            slot.take().map(|_| (rank, status))
        };
        self.processes.iter_mut().enumerate().filter_map(collect).collect()
    }
}

impl Drop for Brokers {
    fn drop(&mut self) {
        self.signal_all(libc::SIGKILL);
        for child in self.processes.drain(..).flatten() {
            let _ = child.wait();
        }
    }
}

impl TestLauncher {
    /// Runs a broker for each command line.
    pub fn run(&self, lines: &[Vec<OsString>]) -> Result<ExitCode> {
        use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
        let signals = SignalQueue::new(&[SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        let (mut server, mut brokers) = (self.server(lines.len() as u32), spawn(lines, self.death_signal)?);
        let (mut code, mut deadline) = (0, None::<Instant>);
        while brokers.processes.iter().any(Option::is_some) {
            for rank in wait(&signals, &brokers.sockets, deadline) {
                serve(&mut server, rank, &mut brokers.sockets, self.traces)?;
            }
            for signum in signals.take().filter(|signum| *signum != SIGCHLD) {
                brokers.signal([0], signum);
            }
            for (rank, status) in brokers.collect() {
                let counts = rank == 0 || self.exit_mode == ExitMode::Any;
                if let Some(signum) = status.signal().filter(|_| brokers.processes[0].is_some() || rank == 0) {
                    warning!("flux-start: broker {rank} was killed by signal {signum}");
                }
                // A broker that is killed after rank 0 has exited was killed by us, so it does not count.
                if counts && (rank == 0 || brokers.processes[0].is_some() || status.code().is_some()) {
                    code = code.max(WaitStatus(status.into_raw()).exit_code());
                    deadline = deadline.or_else(|| Instant::now().checked_add(self.exit_timeout));
                }
                // Those that are left when rank 0 has exited never joined, and would wait for it.
                if rank == 0 && status.code().is_some() {
                    brokers.signal_all(SIGTERM);
                }
                // Brokers that are still in their bootstrap would wait for this one. Closing their PMI makes them fail.
                if !status.success() {
                    brokers.sockets.fill_with(|| None);
                }
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                warning!("flux-start: killing the brokers that are left after --test-exit-timeout");
                return Ok(ExitCode::from(code.max(WaitStatus(libc::SIGKILL).exit_code())));
            }
        }
        Ok(ExitCode::from(code))
    }

    fn server(&self, size: u32) -> Server {
        let (kvs_name, appnums) = ("-".into(), vec![0; size as usize]);
        let mut server = Server::new(ServerConfig {
            kvs_name,
            universe_size: size,
            appnums,
            scope: KeyScope::Whole,
        });
        match &self.clique {
            Clique::Single => server.preset(mapping::KEY, &format!("(vector,(0,1,{size}))")),
            Clique::PerBroker => server.preset(mapping::KEY, &format!("(vector,(0,{size},1))")),
            Clique::Map(map) => server.preset(mapping::KEY, &map.to_pmi()),
            Clique::None => {}
        }
        server
    }
}

fn spawn(lines: &[Vec<OsString>], death_signal: i32) -> Result<Brokers> {
    let (limits, null) = (
        Vec::from_iter(limits::raise_open_files().ok()),
        File::open("/dev/null")?,
    );
    let mut environment = SpawnEnvironment::inherited();
    // These brokers are not the tasks of any job that this command runs in.
    environment.remove("FLUX_JOB_ID");
    environment.set("PMI_FD", PMI_FD.to_string());
    environment.set("PMI_SIZE", lines.len().to_string());
    let mut brokers = Brokers {
        processes: Vec::new(),
        sockets: Vec::new(),
    };
    for (rank, line) in lines.iter().enumerate() {
        environment.set("PMI_RANK", rank.to_string());
        let (arguments, (ours, theirs)) = (
            Strings::from_iter(line.iter().map(|w| w.as_bytes())),
            UnixStream::pair()?,
        );
        // Only rank 0 has the terminal. The others end when it tells them to.
        let descriptors = [(theirs.as_fd(), PMI_FD), (null.as_fd(), 0)];
        let (descriptors, group) = if rank == 0 {
            (&descriptors[..1], ProcessGroup::Inherit)
        } else {
            (&descriptors[..], ProcessGroup::Session)
        };
        let (limits, death_signal) = (&limits, Some(death_signal));
        let command = Command {
            descriptors,
            limits,
            group,
            death_signal,
            ..Command::new(&arguments, &environment)
        };
        brokers.processes.push(Some(command.spawn()?));
        brokers.sockets.push(Some(ours));
    }
    Ok(brokers)
}

/// Waits for a signal, the deadline or PMI requests, and gives the ranks that have made some.
fn wait(signals: &SignalQueue, sockets: &[Option<UnixStream>], deadline: Option<Instant>) -> Vec<usize> {
    let open = sockets
        .iter()
        .enumerate()
        .filter_map(|(rank, socket)| Some((rank, socket.as_ref()?)));
    let mut polled: Vec<_> = open
        .clone()
        .map(|(_, socket)| PollFd::new(socket, PollFlags::IN))
        .collect();
    polled.push(PollFd::new(signals, PollFlags::IN));
    let timeout = deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    let _ = poll(&mut polled, timeout.as_ref());
    open.zip(&polled)
        .filter(|(_, polled)| !polled.revents().is_empty())
        .map(|((rank, _), _)| rank)
        .collect()
}

fn serve(server: &mut Server, rank: usize, sockets: &mut [Option<UnixStream>], traces: bool) -> Result<()> {
    let trace = |rank: usize, speaker: char, bytes: &[u8]| {
        if traces {
            warning!(
                "flux-start: {rank}: {speaker}: {}",
                text::escape(String::from_utf8_lossy(bytes).trim_end())
            );
        }
    };
    let mut bytes = [0; 4096];
    match sockets[rank].as_mut().map(|socket| socket.read(&mut bytes)) {
        Some(Ok(count @ 1..)) => {
            trace(rank, 'C', &bytes[..count]);
            server.receive(rank, &bytes[..count]);
        }
        _ => sockets[rank] = None,
    }
    while let Some(action) = server.poll() {
        match action {
            // A broker that has gone is noticed by its exit.
            PmiAction::Send { process, line } => {
                trace(process, 'S', line.as_bytes());
                if let Some(socket) = &mut sockets[process] {
                    let _ = socket.write_all(line.as_bytes());
                }
            }
            PmiAction::Abort { process, message, .. } => {
                bail!("broker {process} aborted: {}", message.unwrap_or_default())
            }
            PmiAction::Broken { process, error } => bail!("broker {process} broke the PMI protocol: {error}"),
            PmiAction::Barrier { .. } | PmiAction::Name { .. } => {}
        }
    }
    Ok(())
}
