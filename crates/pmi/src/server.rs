// SPDX-License-Identifier: MPL-2.0
//! The launcher's side, for the processes of one program on one node.
//!
//! The driver hands the bytes that it reads from a process to [`Server::receive`], then carries out each [`PmiAction`]
//! from [`Server::poll`]. Processes are numbered from zero, in the order of [`ServerConfig::appnums`].

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use crate::line::{self, MAX_LINE, PmiLine};
use crate::{Code, NameRequest, NameResult, Names, PmiLimits, PmiRequest, ProtocolError, Response};

/// The most bytes that one node's processes may put together, counting [`ENTRY_OVERHEAD`] for each key.
const MAX_PUT_BYTES: usize = 64 << 20;
const ENTRY_OVERHEAD: usize = 64;

/// A key that begins with this is not passed to other nodes. PMI-2's node attributes are kept so.
pub const NODE_KEY_PREFIX: &str = "local::";

/// A key and its value.
pub type Entry = (String, String);

#[derive(Clone, Debug)]
pub struct ServerConfig {
    /// The name of the program's key-value space: a word, such as the job id.
    pub kvs_name: String,
    /// The number of processes on all nodes.
    pub universe_size: u32,
    /// For each process served here, which of the program's commands it runs.
    pub appnums: Vec<u32>,
    pub scope: KeyScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyScope {
    /// This server has every process. It completes barriers and keeps published names by itself.
    Whole,
    /// Other servers have processes too. Barriers and names are left to the driver, as actions.
    Part,
}

/// An action that the driver must carry out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PmiAction {
    /// Write `line`, which ends in a newline. A client waits for each response, so a full socket means a broken client.
    Send { process: usize, line: String },
    /// Every process here is in a barrier. Gather these new entries with those of all other nodes, and then call
    /// [`Server::finish_barrier`].
    Barrier { entries: Vec<Entry> },
    /// Apply the request to the program's one [`Names`], and then call [`Server::finish_name`].
    Name { process: usize, request: NameRequest },
    /// End the program. The process gets no response.
    Abort {
        process: usize,
        exit_code: i32,
        message: Option<String>,
    },
    /// The process broke the protocol: close its connection and end the program.
    Broken { process: usize, error: ProtocolError },
}

#[derive(Debug)]
pub struct Server {
    config: ServerConfig,
    processes: Vec<PmiProcess>,
    store: BTreeMap<String, String>,
    /// The entries that were put here since the last barrier, if other nodes need them.
    fresh: Vec<Entry>,
    put_bytes: usize,
    in_barrier: usize,
    names: Names,
    actions: VecDeque<PmiAction>,
}

#[derive(Debug, Default)]
struct PmiProcess {
    state: ClientState,
    has_finalized: bool,
    /// Bytes that are not yet a whole line, or that came while the process should have been waiting.
    input: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ClientState {
    /// Before `init`, or after `finalize`: a script may run several MPI programs, one after another.
    #[default]
    Uninitialized,
    Ready,
    InBarrier,
    /// Waiting for the name service; this is the shape of the response.
    Naming(NameKind),
    /// Within the lines of one command of a spawn request.
    Spawning {
        total: u32,
        so_far: u32,
    },
    /// Aborted or broken. Anything further is discarded.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NameKind {
    Publish,
    Unpublish,
    Lookup,
}

impl Server {
    pub fn new(config: ServerConfig) -> Self {
        Self {
            processes: config.appnums.iter().map(|_| PmiProcess::default()).collect(),
            config,
            store: BTreeMap::new(),
            fresh: Vec::new(),
            put_bytes: 0,
            in_barrier: 0,
            names: Names::default(),
            actions: VecDeque::new(),
        }
    }

    /// Sets a key that processes can get from the start. A value that PMI can't carry is left out, which clients read
    /// as unknown.
    pub fn preset(&mut self, key: &str, value: &str) {
        if value.len() < PmiLimits::SERVED.value && line::is_string(value) {
            self.store.insert(key.to_owned(), value.to_owned());
        }
    }

    /// Takes bytes that `process` wrote.
    ///
    /// # Panics
    /// If there is no such process.
    pub fn receive(&mut self, process: usize, bytes: &[u8]) {
        if self.processes[process].state != ClientState::Ended {
            self.processes[process].input.extend_from_slice(bytes);
            self.advance(process);
            self.release_whole_barriers();
        }
    }

    /// Ends the barrier that an [`PmiAction::Barrier`] began, with the entries of all nodes.
    pub fn finish_barrier(&mut self, entries: impl IntoIterator<Item = Entry>) {
        if self.barrier_is_full() {
            self.store.extend(entries);
            self.release_barrier();
        }
    }

    /// Answers an [`PmiAction::Name`]. An answer that nobody waits for is dropped.
    pub fn finish_name(&mut self, process: usize, result: NameResult) {
        if let Some(&PmiProcess {
            state: ClientState::Naming(kind),
            ..
        }) = self.processes.get(process)
        {
            self.answer_name(process, kind, result);
            self.advance(process);
        }
    }

    /// Whether a process has initialized, and not finalized since.
    pub fn is_initialized(&self, process: usize) -> bool {
        self.processes
            .get(process)
            .is_some_and(|process| process.state != ClientState::Uninitialized)
    }

    /// Whether a process has finalized at least once.
    pub fn has_finalized(&self, process: usize) -> bool {
        self.processes.get(process).is_some_and(|process| process.has_finalized)
    }

    /// Whether some processes here are in a barrier that others here have not entered.
    pub fn has_partial_barrier(&self) -> bool {
        self.in_barrier > 0 && !self.barrier_is_full()
    }

    /// The next thing to do. Call it until it gives `None`.
    pub fn poll(&mut self) -> Option<PmiAction> {
        self.actions.pop_front()
    }

    /// Handles whole lines until the process has to wait.
    fn advance(&mut self, process: usize) {
        let mut input = mem::take(&mut self.processes[process].input);
        let mut used = 0;
        while matches!(
            self.processes[process].state,
            ClientState::Uninitialized | ClientState::Ready | ClientState::Spawning { .. }
        ) && let Some(length) = input[used..].iter().position(|&byte| byte == b'\n')
        {
            let handled = line::text(&input[used..used + length]).and_then(|text| self.handle_line(process, text));
            used += length + 1;
            if let Err(error) = handled {
                self.end(process, PmiAction::Broken { process, error });
            }
        }
        input.drain(..used);
        match self.processes[process].state {
            ClientState::Ended => {}
            _ if input.len() > MAX_LINE => {
                let error = ProtocolError::new(format!("a request of over {MAX_LINE} bytes"));
                self.end(process, PmiAction::Broken { process, error });
            }
            _ => self.processes[process].input = input,
        }
    }

    fn handle_line(&mut self, process: usize, text: &str) -> Result<(), ProtocolError> {
        let state = self.processes[process].state;
        if let ClientState::Spawning { total, so_far } = state {
            return self.skip_spawn_line(process, PmiLine(text), total, so_far);
        }
        if state == ClientState::Ready && text.trim() == "mcmd=spawn" {
            self.processes[process].state = ClientState::Spawning { total: 0, so_far: 0 };
            return Ok(());
        }
        match PmiRequest::parse(text)? {
            request @ (PmiRequest::Init { .. } | PmiRequest::Abort { .. }) => self.handle(process, request),
            request if state == ClientState::Ready => self.handle(process, request),
            _ => return Err(PmiLine(text).error("a command before init")),
        }
        Ok(())
    }

    fn handle(&mut self, process: usize, request: PmiRequest) {
        let response = match request {
            PmiRequest::Init {
                version: 1,
                subversion: 1..,
            } => {
                self.processes[process].state = ClientState::Ready;
                Response::Init(Ok(()))
            }
            PmiRequest::Init { .. } => Response::Init(Err(Code::FAIL)),
            PmiRequest::GetMaxes => Response::Maxes(Ok(PmiLimits::SERVED)),
            PmiRequest::GetUniverseSize => Response::UniverseSize(Ok(self.config.universe_size)),
            PmiRequest::GetAppnum => Response::Appnum(self.config.appnums[process].try_into().map_err(|_| Code::FAIL)),
            PmiRequest::GetKvsName => Response::KvsName(Ok(self.config.kvs_name.clone())),
            // A program has one space, so the name that a client gives is ignored.
            PmiRequest::Put { key, value, .. } => Response::Put(self.put(key, value)),
            PmiRequest::Get { key, .. } => Response::Get(self.store.get(&key).cloned().ok_or(Code::INVALID_KEY)),
            PmiRequest::Finalize => {
                self.processes[process].state = ClientState::Uninitialized;
                self.processes[process].has_finalized = true;
                Response::Finalize(Ok(()))
            }
            PmiRequest::Barrier => return self.enter_barrier(process),
            PmiRequest::Name(request) => return self.begin_name(process, request),
            PmiRequest::Abort { exit_code, message } => {
                let abort = PmiAction::Abort {
                    process,
                    exit_code,
                    message,
                };
                return self.end(process, abort);
            }
        };
        self.send(process, &response);
    }

    /// A later put replaces an earlier one. RFC 13 forbids clients to rely on that, but programs run in turn do.
    fn put(&mut self, key: String, value: String) -> Result<(), Code> {
        let size = key.len() + value.len() + ENTRY_OVERHEAD;
        if key.len() >= PmiLimits::SERVED.key {
            return Err(Code::INVALID_KEY_LENGTH);
        } else if value.len() >= PmiLimits::SERVED.value {
            return Err(Code::INVALID_VALUE_LENGTH);
        } else if self.put_bytes + size > MAX_PUT_BYTES {
            return Err(Code::NO_MEMORY);
        }
        self.put_bytes += size;
        if self.config.scope == KeyScope::Part && !key.starts_with(NODE_KEY_PREFIX) {
            self.fresh.push((key.clone(), value.clone()));
        }
        self.store.insert(key, value);
        Ok(())
    }

    fn enter_barrier(&mut self, process: usize) {
        self.processes[process].state = ClientState::InBarrier;
        self.in_barrier += 1;
        if self.barrier_is_full() && self.config.scope == KeyScope::Part {
            self.actions.push_back(PmiAction::Barrier {
                entries: mem::take(&mut self.fresh),
            });
        }
    }

    fn barrier_is_full(&self) -> bool {
        self.in_barrier == self.processes.len()
    }

    /// A loop, since processes that wrote ahead may fill the next barrier as soon as one is released.
    fn release_whole_barriers(&mut self) {
        while self.config.scope == KeyScope::Whole && self.barrier_is_full() {
            self.release_barrier();
        }
    }

    fn release_barrier(&mut self) {
        self.in_barrier = 0;
        for process in 0..self.processes.len() {
            if self.processes[process].state == ClientState::InBarrier {
                self.processes[process].state = ClientState::Ready;
                self.send(process, &Response::Barrier(Ok(())));
                self.advance(process);
            }
        }
    }

    fn begin_name(&mut self, process: usize, request: NameRequest) {
        let kind = match request {
            NameRequest::Publish { .. } => NameKind::Publish,
            NameRequest::Unpublish { .. } => NameKind::Unpublish,
            NameRequest::Lookup { .. } => NameKind::Lookup,
        };
        if self.config.scope == KeyScope::Whole {
            let result = self.names.apply(request);
            self.answer_name(process, kind, result);
        } else {
            self.processes[process].state = ClientState::Naming(kind);
            self.actions.push_back(PmiAction::Name { process, request });
        }
    }

    fn answer_name(&mut self, process: usize, kind: NameKind, result: NameResult) {
        let response = match kind {
            NameKind::Publish => Response::Publish(result.map(drop)),
            NameKind::Unpublish => Response::Unpublish(result.map(drop)),
            NameKind::Lookup => Response::Lookup(result),
        };
        self.processes[process].state = ClientState::Ready;
        self.send(process, &response);
    }

    /// Spawning is refused, as RFC 13 allows, but only after the last command of the request has been read.
    fn skip_spawn_line(&mut self, process: usize, line: PmiLine, total: u32, so_far: u32) -> Result<(), ProtocolError> {
        self.processes[process].state = match line.0.trim().split_once('=') {
            Some(("totspawns", _)) => ClientState::Spawning {
                total: line.number("totspawns")?,
                so_far,
            },
            Some(("spawnssofar", _)) => ClientState::Spawning {
                total,
                so_far: line.number("spawnssofar")?,
            },
            Some(_) => return Ok(()),
            None if line.0.trim() != "endcmd" => return Err(line.error("a spawn request without its endcmd")),
            None => {
                if so_far >= total {
                    self.send(process, &Response::Spawn(Err(Code::FAIL)));
                }
                ClientState::Ready
            }
        };
        Ok(())
    }

    fn send(&mut self, process: usize, response: &Response) {
        self.actions.push_back(PmiAction::Send {
            process,
            line: format!("{response}\n"),
        });
    }

    fn end(&mut self, process: usize, action: PmiAction) {
        self.processes[process].state = ClientState::Ended;
        self.actions.push_back(action);
    }
}
