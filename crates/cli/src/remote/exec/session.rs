// SPDX-License-Identifier: MPL-2.0
//! Follows the processes of one `flux exec`: receives their output and exit statuses, and sends them input and signals.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::job::WaitStatus;
use ferroflux_client::{Client, Errno, Error, Message};
use ferroflux_format::{Idset, Rank, text};
use ferroflux_sys::signal::SignalQueue;
use ferroflux_wire::proto::rexec::{self, Io, RexecAttach, RexecKill, RexecProgress, RexecStart, Which};
use ferroflux_wire::{Kind, Matchtag};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno as Os;

use super::lines::Lines;
use crate::output::warning;

/// `EX_NOHOST` of sysexits.h.
const NO_HOST: u8 = 68;
/// A second SIGINT within this time of the first gives up on the processes.
const SECOND_INTERRUPT_WINDOW: Duration = Duration::from_secs(1);
const INPUT_BYTES: usize = 64 << 10;
/// The most messages to handle before signals and input get a turn.
const BATCH: usize = 64;

pub enum SessionStart {
    Exec(RexecStart),
    Attach(Which),
}

#[derive(Clone, Copy)]
pub struct SessionOptions {
    /// Whether lines get their rank in front.
    pub label: bool,
    /// Whether standard input is passed on.
    pub input: bool,
}

#[derive(Default)]
pub struct Endings {
    /// The ranks on which the process ended with each status.
    pub statuses: BTreeMap<WaitStatus, Idset>,
    pub exit_code: u8,
}

pub struct ExecSession {
    flux: Client,
    signals: SignalQueue,
    /// The processes whose response streams are open, by the tag of their request.
    processes: BTreeMap<Matchtag, RemoteProcess>,
    is_attached: bool,
    has_input: bool,
    interrupted_at: Option<Instant>,
    endings: Endings,
}

struct RemoteProcess {
    rank: Rank,
    pid: Option<u32>,
    /// A signal that came before the process had an id.
    pending_signal: Option<i32>,
    credit: usize,
    /// For standard output and error, unless they pass unchanged.
    lines: Option<[Lines; 2]>,
}

impl ExecSession {
    pub fn open(mut flux: Client, ranks: &Idset, start: &SessionStart, options: SessionOptions) -> Result<ExecSession> {
        let signals = SignalQueue::new(&[libc::SIGINT, libc::SIGTERM])?;
        let mut processes = BTreeMap::new();
        for rank in ranks.ranks() {
            let tag = match start {
                SessionStart::Exec(request) => flux.send_streaming_to(rank, request)?.tag(),
                SessionStart::Attach(which) => flux
                    .send_to(
                        rank,
                        &RexecAttach {
                            which: which.clone(),
                            flags: RexecStart::STDOUT | RexecStart::STDERR,
                        },
                    )?
                    .tag(),
            };
            let lines = |_| Lines::new(options.label.then(|| format!("{rank}: ")));
            let lines = (options.label || ranks.len() > 1).then(|| std::array::from_fn(lines));
            let process = RemoteProcess {
                rank,
                pid: None,
                pending_signal: None,
                credit: 0,
                lines,
            };
            processes.insert(tag, process);
        }
        let (is_attached, has_input) = (matches!(start, SessionStart::Attach(_)), options.input);
        let (interrupted_at, endings) = Default::default();
        let mut session = ExecSession {
            flux,
            signals,
            processes,
            is_attached,
            has_input,
            interrupted_at,
            endings,
        };
        if !has_input && !is_attached {
            session.send_input(&[])?;
        }
        Ok(session)
    }

    pub fn run(mut self) -> Result<Endings> {
        while !self.processes.is_empty() {
            let [has_signals, has_input] = self.wait();
            if has_signals {
                for signal in self.signals.take() {
                    self.pass_on(signal)?;
                }
            }
            if has_input {
                self.read_input()?;
            }
            for _ in 0..BATCH {
                let Some(message) = (if self.processes.is_empty() {
                    None
                } else {
                    self.flux.try_recv()?
                }) else {
                    break;
                };
                self.receive(message)?;
            }
            io::stdout().flush()?;
        }
        Ok(self.endings)
    }

    /// Sleeps until there is something to do, and says whether signals and standard input are ready.
    fn wait(&self) -> [bool; 2] {
        let stdin = io::stdin();
        let mut descriptors = vec![
            PollFd::new(&self.flux, PollFlags::IN),
            PollFd::new(&self.signals, PollFlags::IN),
        ];
        if self.has_input && self.credit() > 0 {
            descriptors.push(PollFd::new(&stdin, PollFlags::IN));
        }
        let _ = poll(
            &mut descriptors,
            self.flux.has_buffered().then(Default::default).as_ref(),
        );
        [1, 2].map(|index| {
            descriptors
                .get(index)
                .is_some_and(|descriptor| !descriptor.revents().is_empty())
        })
    }

    /// Input goes at the pace of the slowest process.
    fn credit(&self) -> usize {
        self.processes.values().map(|process| process.credit).min().unwrap_or(0)
    }

    fn read_input(&mut self) -> Result<()> {
        let mut buffer = vec![0; self.credit().min(INPUT_BYTES)];
        let count = match rustix::io::read(io::stdin(), &mut buffer) {
            Ok(count) => count,
            Err(Os::AGAIN | Os::INTR) => return Ok(()),
            // nohup leaves a standard input that can't be read. That counts as its end.
            Err(Os::BADF) => 0,
            Err(error) => return Err(Error::from(io::Error::from(error)).context("standard input").into()),
        };
        self.has_input = count > 0;
        self.send_input(&buffer[..count])
    }

    /// Sends input to every process. An empty slice means the end of the input.
    fn send_input(&mut self, bytes: &[u8]) -> Result<()> {
        let mut request = rexec::Write {
            matchtag: Matchtag::NONE,
            io: Io::new("stdin", Rank(0), bytes),
        };
        for (tag, process) in &mut self.processes {
            request.matchtag = *tag;
            request.io.rank = process.rank.to_string();
            process.credit -= bytes.len();
            self.flux.send_to(process.rank, &request)?;
        }
        Ok(())
    }

    fn pass_on(&mut self, signal: i32) -> Result<()> {
        if signal == libc::SIGINT {
            let is_impatient = self
                .interrupted_at
                .replace(Instant::now())
                .is_some_and(|at| at.elapsed() < SECOND_INTERRUPT_WINDOW);
            if self.is_attached || is_impatient {
                // Our disconnection detaches from background processes, and kills the others.
                self.endings.exit_code = if self.is_attached {
                    0
                } else {
                    WaitStatus(signal).exit_code()
                };
                self.processes.clear();
            }
        }
        for process in self.processes.values_mut() {
            process.pending_signal = Some(signal);
            process.send_signal(&mut self.flux)?;
        }
        Ok(())
    }

    fn receive(&mut self, message: Message) -> Result<()> {
        let Kind::Response { tag, .. } = message.kind else {
            return Ok(());
        };
        let Some(process) = self.processes.get_mut(&tag) else {
            return Ok(());
        };
        match message.into_result() {
            Ok(RexecProgress::Started { pid } | RexecProgress::Attached { pid, .. }) => {
                process.pid = Some(pid);
                process.send_signal(&mut self.flux)?;
            }
            Ok(RexecProgress::AddCredit { channels }) => {
                process.credit = process
                    .credit
                    .saturating_add(channels.get("stdin").copied().unwrap_or(0));
            }
            Ok(RexecProgress::Output { mut io, .. }) => {
                process.print(io.stream == "stderr", &io.take_bytes()?, io.eof)?
            }
            Ok(RexecProgress::Stopped) => {}
            Ok(RexecProgress::Finished { status }) => {
                self.endings.statuses.entry(status).or_default().insert(process.rank.0);
                self.endings.exit_code = self.endings.exit_code.max(status.exit_code());
            }
            Err(error) => {
                for is_stderr in [false, true] {
                    process.print(is_stderr, &[], true)?;
                }
                if !error.is_end() {
                    self.endings.exit_code = self.endings.exit_code.max(report_failure(process.rank, &error));
                }
                self.processes.remove(&tag);
            }
        }
        Ok(())
    }
}

impl RemoteProcess {
    /// The answer is not waited for: a process that has ended meanwhile needs no signal.
    fn send_signal(&mut self, flux: &mut Client) -> Result<()> {
        if let Some(pid) = self.pid
            && let Some(signum) = self.pending_signal.take()
        {
            let kill = RexecKill {
                which: pid.into(),
                signum,
            };
            flux.send_to(self.rank, &kill)?;
        }
        Ok(())
    }

    fn print(&mut self, is_stderr: bool, bytes: &[u8], is_last: bool) -> io::Result<()> {
        let lines = self
            .lines
            .as_mut()
            .map(|lines| lines[usize::from(is_stderr)].push(bytes, is_last));
        let bytes = lines.as_deref().unwrap_or(bytes);
        if is_stderr {
            io::stderr().write_all(bytes)
        } else {
            io::stdout().write_all(bytes)
        }
    }
}

/// Says why a rank could not run the command, and gives the exit code for that.
pub fn report_failure(rank: Rank, error: &Error) -> u8 {
    warning!("flux-exec: rank {rank}: {}", text::escape(&error.to_string()));
    match error.errno {
        Errno::ENOENT => 127,
        Errno::EACCES | Errno::EPERM => 126,
        Errno::EHOSTUNREACH => NO_HOST,
        _ => 1,
    }
}
