// SPDX-License-Identifier: MPL-2.0
//! The main loop of a server process.
//!
//! A client whose connection is closed during its greeting concludes that it has no launcher, and Open MPI then runs
//! it as rank 0 of 1. So after a failure this process keeps its connections open, and waits to be killed with the job.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::io::{self, PipeReader, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::mpsc::{self, Receiver};
use std::{env, mem};

use ferroflux_pmix::Library;
use ferroflux_pmix::server::{Acknowledgement, Fence, Request, Server};
use ferroflux_sys::inherited;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustc_hash::FxHashMap;

use super::listener::Caller;
use super::relay::{Relay, RelayState};
use super::{FIRST_CLIENT_FD, LISTENER_FD, PmixListener, STEP_FD, ServerReport, ServerSettings};
use crate::framed_socket::FramedSocket;
use crate::host::wait;

const LISTENER: Token = Token(0);
/// The step's socket, the requests of libpmix and its messages are all read in every turn.
const OTHER: Token = Token(1);
const FIRST_RELAY: usize = 2;

/// The most text in one report. A step can always send that much output at once.
const LOG_BYTES: usize = 16 << 10;

type Failure = Box<dyn Error + Send + Sync>;

/// The parts that outlast a failure.
struct ServerLoop {
    poll: Poll,
    step: FramedSocket,
    buffer: Vec<u8>,
    /// The clients that have sent nothing yet.
    silent: FxHashMap<Token, TcpStream>,
    relays: FxHashMap<Token, Relay>,
    next_token: usize,
    /// The fences that were reported to the step, which ends them in the same order.
    fences: VecDeque<Fence>,
    /// They are sent once their reports are, so that the step has a task's last report before the task exits.
    acknowledgements: Vec<Acknowledgement>,
}

/// Serves the step that has started this process, until it is killed or the step's socket is closed.
pub fn run() -> Result<(), Failure> {
    let poll = Poll::new()?;
    let step = FramedSocket::new(inherited::claim(STEP_FD)?.into(), usize::MAX, poll.registry(), OTHER)?;
    let mut server = ServerLoop {
        poll,
        step,
        buffer: vec![0; 64 << 10],
        silent: FxHashMap::default(),
        relays: FxHashMap::default(),
        next_token: FIRST_RELAY,
        fences: VecDeque::new(),
        acknowledgements: Vec::new(),
    };
    let Err(failure) = server.serve() else { return Ok(()) };
    server.report(&ServerReport::Failed(failure.to_string()));
    let mut events = Events::with_capacity(64);
    while server.step.receive(&mut server.buffer).is_ok() {
        server.step.flush();
        wait(&mut server.poll, &mut events, None)?;
    }
    Ok(())
}

impl ServerLoop {
    fn serve(&mut self) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        let settings: ServerSettings = postcard::from_bytes(&bytes)?;
        let first_rank = settings.job.nodes[settings.job.own_index].ranks[0];
        let listener = PmixListener::from(inherited::claim(LISTENER_FD)?);
        self.watch(&listener, LISTENER)?;
        let mut messages = self.capture_messages()?;
        let started = self.start_library(&settings);
        self.report_messages(&mut messages, first_rank);
        let (server, requests) = started?;
        self.add_client(inherited::claim(FIRST_CLIENT_FD)?.into())?;
        let mut events = Events::with_capacity(256);
        loop {
            wait(&mut self.poll, &mut events, None)?;
            self.report_messages(&mut messages, first_rank);
            for event in &events {
                match event.token() {
                    LISTENER => self.accept(&listener)?,
                    OTHER => {}
                    token => self.serve_client(token, &server)?,
                }
            }
            for request in requests.try_iter() {
                self.take_request(request);
            }
            self.step.flush();
            if self.step.backlog() == 0 {
                for acknowledgement in mem::take(&mut self.acknowledgements) {
                    acknowledgement.send();
                }
            }
            loop {
                match self.step.receive(&mut self.buffer) {
                    Ok(Some(data)) => self.fences.pop_front().ok_or("no fence is open")?.finish(data.into()),
                    Ok(None) => break,
                    Err(_) => return Ok(()),
                }
            }
        }
    }

    fn watch(&self, source: impl AsFd, token: Token) -> io::Result<()> {
        let mut source = SourceFd(&source.as_fd().as_raw_fd());
        self.poll.registry().register(&mut source, token, Interest::READABLE)
    }

    fn start_library(&self, settings: &ServerSettings) -> Result<(Server, Receiver<Request>), Failure> {
        let library = Library::open(&settings.libraries).map_err(|error| {
            format!(
                "{error}. Install it (libpmix2 on Debian, pmix on RHEL, libpmix on conda-forge), or give its path \
                 with -o pmix.library=PATH"
            )
        })?;
        let (sender, requests) = mpsc::channel();
        let waker = Waker::new(self.poll.registry(), OTHER)?;
        let server = Server::start(&library, &settings.job, &env::current_dir()?, move |request| {
            let _ = sender.send(request);
            let _ = waker.wake();
        });
        let server = server.map_err(|error| format!("{:?}: {error}", library.path()))?;
        Ok((server, requests))
    }

    /// Redirects what libpmix prints into a pipe, so that it can reach the user.
    fn capture_messages(&self) -> io::Result<PipeReader> {
        let (reader, writer) = io::pipe()?;
        // This thread reads the pipe, and may be waiting for libpmix. So libpmix must never wait for room in it.
        rustix::io::ioctl_fionbio(&writer, true)?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::stdio::dup2_stdout(&writer)?;
        rustix::stdio::dup2_stderr(&writer)?;
        self.watch(&reader, OTHER)?;
        Ok(reader)
    }

    fn report_messages(&mut self, messages: &mut PipeReader, rank: u32) {
        let mut text = Vec::new();
        // This ends with `WouldBlock`.
        let _ = messages.read_to_end(&mut text);
        self.report_text(rank, &text);
    }

    fn accept(&mut self, listener: &PmixListener) -> io::Result<()> {
        for caller in listener.accept(usize::MAX)? {
            match caller {
                Caller::Own(client, _) => self.add_client(client)?,
                Caller::Other(user) => self.report(&ServerReport::RefusedUser(user)),
            }
        }
        Ok(())
    }

    fn add_client(&mut self, client: TcpStream) -> io::Result<()> {
        let token = Token(self.next_token);
        self.next_token += 1;
        client.set_nonblocking(true)?;
        client.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll
            .registry()
            .register(&mut SourceFd(&client.as_raw_fd()), token, interest)?;
        self.silent.insert(token, client);
        Ok(())
    }

    fn serve_client(&mut self, token: Token, server: &Server) -> Result<(), Failure> {
        let registry = self.poll.registry();
        if let Entry::Occupied(client) = self.silent.entry(token) {
            match client.get().peek(&mut [0]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => _ = client.remove(),
                Ok(_) => {
                    let library = server.connect().map_err(|error| {
                        format!("can't reach libpmix through its socket in FLUX_JOB_TMPDIR: {error}")
                    })?;
                    self.relays
                        .insert(token, Relay::new(client.remove(), library, registry, token)?);
                }
            }
        }
        let Entry::Occupied(mut relay) = self.relays.entry(token) else {
            return Ok(());
        };
        match relay.get_mut().advance(&mut self.buffer) {
            RelayState::Open => {}
            RelayState::Closed => relay.remove().close(registry),
            RelayState::Refused => {
                return Err(
                    "libpmix has refused a task. The task's PMIX_* variables, or its user or group id, may have \
                    been changed, or its own libpmix may be too different from the server's"
                        .into(),
                );
            }
        }
        Ok(())
    }

    fn take_request(&mut self, request: Request) {
        match request {
            Request::Connected(rank) => self.report(&ServerReport::Connected(rank)),
            Request::Finalized(rank, done) => {
                self.report(&ServerReport::Finalized(rank));
                self.acknowledgements.push(done);
            }
            Request::Abort {
                rank,
                exit_code,
                message,
            } => self.report(&ServerReport::Abort {
                rank,
                exit_code,
                message,
            }),
            Request::Group(refusal) => refusal.send(),
            Request::Log { rank, text, done } => {
                self.report_text(rank, &text);
                self.acknowledgements.push(done);
            }
            Request::Fence(data, fence) => {
                self.report(&ServerReport::Fence(data));
                self.fences.push_back(fence);
            }
        }
    }

    fn report_text(&mut self, rank: u32, text: &[u8]) {
        for piece in text.chunks(LOG_BYTES) {
            let text = piece.to_vec();
            self.report(&ServerReport::Log { rank, text });
        }
    }

    fn report(&mut self, report: &ServerReport) {
        let frame = postcard::to_extend(report, Vec::new()).expect("a report has a known length");
        self.step.push(&frame);
    }
}
