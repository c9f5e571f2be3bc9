// SPDX-License-Identifier: MPL-2.0
//! A process's side, over any blocking stream. It works with Ferroflux, flux-core, Hydra and Slurm's `pmi2` plugin.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::RawFd;
use std::{env, fmt};

use crate::line::{self, MAX_LINE};
use crate::{Code, NameRequest, PmiLimits, PmiRequest, ProtocolError, Response};

/// The facts that a launcher puts in the environment of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchEnvironment {
    /// The inherited socket.
    pub fd: RawFd,
    pub rank: u32,
    pub size: u32,
    /// Whether `PMI_Spawn_multiple` started the program.
    pub spawned: bool,
}

impl LaunchEnvironment {
    /// Reads the environment. `None` means that no launcher offers PMI.
    pub fn from_env() -> Result<Option<Self>, ClientError> {
        if env::var_os("PMI_FD").is_none() {
            return Ok(None);
        }
        let number = |name| {
            let number = env::var(name).ok().and_then(|text| text.parse::<i32>().ok());
            number
                .filter(|number| *number >= 0)
                .ok_or(ClientError::Environment(name))
        };
        let (fd, rank, size) = (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?);
        if rank >= size {
            return Err(ClientError::Environment("PMI_RANK"));
        }
        let spawned = number("PMI_SPAWNED").is_ok_and(|flag| flag != 0);
        Ok(Some(Self {
            fd,
            rank: rank.unsigned_abs(),
            size: size.unsigned_abs(),
            spawned,
        }))
    }
}

#[derive(Debug)]
pub enum ClientError {
    /// `PMI_FD` is set, but this variable is missing or out of range.
    Environment(&'static str),
    Io(io::Error),
    /// The launcher closed the connection.
    Closed,
    Protocol(ProtocolError),
    /// The launcher refused an operation, or its arguments can't be sent.
    Failed {
        operation: &'static str,
        code: Code,
    },
}

/// The code that the C interface returns for an error.
impl From<ClientError> for Code {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Failed { code, .. } => code,
            _ => Self::FAIL,
        }
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment(name) => write!(f, "PMI_FD is set, but {name} is missing or not a valid number"),
            Self::Io(error) => write!(f, "the PMI connection failed: {error}"),
            Self::Closed => f.write_str("the launcher closed the PMI connection"),
            Self::Protocol(error) => write!(f, "the launcher broke the PMI protocol: {error}"),
            Self::Failed { operation, code } => write!(f, "PMI {operation}: {code}"),
        }
    }
}

impl std::error::Error for ClientError {}

/// Sends a request and gives the result inside the one kind of response that may answer it.
macro_rules! call {
    ($client:expr, $operation:literal, $request:expr => $variant:ident) => {
        match $client.exchange(&$request)? {
            Response::$variant(result) => result.map_err(|code| ClientError::Failed {
                operation: $operation,
                code,
            }),
            other => Err(ClientError::Protocol(ProtocolError::in_line(
                "the wrong response",
                &other.to_string(),
            ))),
        }
    };
}

/// An initialized connection.
#[derive(Debug)]
pub struct Client<S> {
    stream: BufReader<S>,
    limits: PmiLimits,
    kvs_name: String,
}

impl<S: Read + Write> Client<S> {
    /// Agrees on version 1.1, and learns the launcher's limits and the name of the key-value space.
    pub fn init(stream: S) -> Result<Self, ClientError> {
        let mut client = Self {
            stream: BufReader::new(stream),
            limits: PmiLimits::SERVED,
            kvs_name: String::new(),
        };
        call!(client, "init", PmiRequest::Init { version: 1, subversion: 1 } => Init)?;
        client.limits = call!(client, "get_maxes", PmiRequest::GetMaxes => Maxes)?;
        client.kvs_name = call!(client, "get_my_kvsname", PmiRequest::GetKvsName => KvsName)?;
        Ok(client)
    }

    pub fn limits(&self) -> PmiLimits {
        self.limits
    }

    pub fn kvs_name(&self) -> &str {
        &self.kvs_name
    }

    pub fn universe_size(&mut self) -> Result<u32, ClientError> {
        call!(self, "get_universe_size", PmiRequest::GetUniverseSize => UniverseSize)
    }

    pub fn appnum(&mut self) -> Result<i32, ClientError> {
        call!(self, "get_appnum", PmiRequest::GetAppnum => Appnum)
    }

    /// Sets a key, which all can get after the next barrier. Hydra and Slurm cut a value at its first blank.
    pub fn put(&mut self, key: &str, value: &str) -> Result<(), ClientError> {
        self.check_key("put", key)?;
        require(line::is_string(value), "put", Code::INVALID_VALUE)?;
        require(value.len() < self.limits.value, "put", Code::INVALID_VALUE_LENGTH)?;
        let request = PmiRequest::Put {
            kvs: self.kvs_name.clone(),
            key: key.to_owned(),
            value: value.to_owned(),
        };
        call!(self, "put", request => Put)
    }

    /// Gets a key, if it is set. Launchers differ in the code for a missing key, so any refusal is taken to mean that.
    pub fn get(&mut self, key: &str) -> Result<Option<String>, ClientError> {
        self.check_key("get", key)?;
        match call!(self, "get", PmiRequest::Get { kvs: self.kvs_name.clone(), key: key.to_owned() } => Get) {
            Err(ClientError::Failed { .. }) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Waits until every process of the program has called this.
    pub fn barrier(&mut self) -> Result<(), ClientError> {
        call!(self, "barrier", PmiRequest::Barrier => Barrier)
    }

    pub fn publish(&mut self, service: &str, port: &str) -> Result<(), ClientError> {
        require(
            line::is_word(service) && line::is_word(port),
            "publish",
            Code::INVALID_ARG,
        )?;
        let request = NameRequest::Publish {
            service: service.to_owned(),
            port: port.to_owned(),
        };
        call!(self, "publish", PmiRequest::Name(request) => Publish)
    }

    pub fn unpublish(&mut self, service: &str) -> Result<(), ClientError> {
        require(line::is_word(service), "unpublish", Code::INVALID_ARG)?;
        call!(self, "unpublish", PmiRequest::Name(NameRequest::Unpublish { service: service.to_owned() }) => Unpublish)
    }

    /// The port that was published for `service`.
    pub fn lookup(&mut self, service: &str) -> Result<String, ClientError> {
        require(line::is_word(service), "lookup", Code::INVALID_ARG)?;
        call!(self, "lookup", PmiRequest::Name(NameRequest::Lookup { service: service.to_owned() }) => Lookup)
    }

    /// Asks the launcher to end the whole program. It does not wait; the caller should exit.
    pub fn abort(&mut self, exit_code: i32, message: &str) -> Result<(), ClientError> {
        let message = message[..message.floor_char_boundary(PmiLimits::SERVED.value / 2)].replace(['\n', '\0'], " ");
        self.send(&PmiRequest::Abort {
            exit_code,
            message: Some(message).filter(|text| !text.is_empty()),
        })
    }

    pub fn finalize(mut self) -> Result<(), ClientError> {
        call!(self, "finalize", PmiRequest::Finalize => Finalize)
    }

    fn check_key(&self, operation: &'static str, key: &str) -> Result<(), ClientError> {
        require(line::is_word(key), operation, Code::INVALID_KEY)?;
        require(key.len() < self.limits.key, operation, Code::INVALID_KEY_LENGTH)
    }

    /// One write for each request: Slurm takes whatever one read returns to be a whole line.
    fn send(&mut self, request: &PmiRequest) -> Result<(), ClientError> {
        let stream = self.stream.get_mut();
        stream
            .write_all(format!("{request}\n").as_bytes())
            .and_then(|()| stream.flush())
            .map_err(ClientError::Io)
    }

    fn exchange(&mut self, request: &PmiRequest) -> Result<Response, ClientError> {
        self.send(request)?;
        let mut bytes = Vec::new();
        self.stream
            .by_ref()
            .take(MAX_LINE as u64)
            .read_until(b'\n', &mut bytes)
            .map_err(ClientError::Io)?;
        match bytes.strip_suffix(b"\n") {
            Some(bytes) => line::text(bytes)
                .and_then(Response::parse)
                .map_err(ClientError::Protocol),
            None if bytes.len() < MAX_LINE => Err(ClientError::Closed),
            None => Err(ClientError::Protocol(ProtocolError::new(format!(
                "a response of over {MAX_LINE} bytes"
            )))),
        }
    }
}

fn require(holds: bool, operation: &'static str, code: Code) -> Result<(), ClientError> {
    if holds {
        Ok(())
    } else {
        Err(ClientError::Failed { operation, code })
    }
}
