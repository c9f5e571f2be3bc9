// SPDX-License-Identifier: MPL-2.0
//! A launcher's responses.

use std::fmt;

use crate::line::PmiLine;
use crate::{Code, ProtocolError};

/// The longest strings that a server takes, each counting a final NUL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PmiLimits {
    pub kvs_name: usize,
    pub key: usize,
    pub value: usize,
}

impl PmiLimits {
    /// Those of our server, which are flux-core's.
    pub const SERVED: Self = Self {
        kvs_name: 64,
        key: 64,
        value: 1024,
    };
}

/// A response. `Display` gives its line, without the newline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// The outcome of `init`. Whatever it is, the line names version 1.1.
    Init(Result<(), Code>),
    Maxes(Result<PmiLimits, Code>),
    UniverseSize(Result<u32, Code>),
    /// Slurm answers -1.
    Appnum(Result<i32, Code>),
    KvsName(Result<String, Code>),
    Put(Result<(), Code>),
    Get(Result<String, Code>),
    Barrier(Result<(), Code>),
    Publish(Result<(), Code>),
    Unpublish(Result<(), Code>),
    Lookup(Result<String, Code>),
    Spawn(Result<(), Code>),
    Finalize(Result<(), Code>),
}

impl Response {
    pub fn parse(text: &str) -> Result<Self, ProtocolError> {
        // Hydra, from MPICH 4.1 on, adds a tuple after the value.
        let (line, value) = PmiLine(text.strip_suffix(" found=TRUE").unwrap_or(text)).take_string("value", &["cmd"]);
        let status = match line.optional_number("rc")? {
            None | Some(0) => Ok(()),
            Some(code) => Err(Code(code)),
        };
        let word = |key| line.word(key).map(str::to_owned);
        Ok(match line.word("cmd")? {
            "response_to_init" => Self::Init(status.and(accepts_version(line)?)),
            "maxes" => Self::Maxes(unless_failed(status, || limits(line))?),
            "universe_size" => Self::UniverseSize(unless_failed(status, || line.number("size"))?),
            "appnum" => Self::Appnum(unless_failed(status, || line.number("appnum"))?),
            "my_kvsname" => Self::KvsName(unless_failed(status, || word("kvsname"))?),
            "put_result" => Self::Put(status),
            "get_result" => Self::Get(unless_failed(status, || {
                value.map(str::to_owned).ok_or_else(|| line.missing("value"))
            })?),
            "barrier_out" => Self::Barrier(status),
            "publish_result" => Self::Publish(status),
            "unpublish_result" => Self::Unpublish(status),
            "lookup_result" => Self::Lookup(status.and_then(|()| word("port").map_err(|_| Code::FAIL))),
            "spawn_result" => Self::Spawn(status),
            "finalize_ack" => Self::Finalize(status),
            _ => return Err(line.error("an unknown response")),
        })
    }
}

/// Reads the fields that only a successful response has.
fn unless_failed<T>(
    status: Result<(), Code>,
    read: impl FnOnce() -> Result<T, ProtocolError>,
) -> Result<Result<T, Code>, ProtocolError> {
    match status {
        Ok(()) => read().map(Ok),
        Err(code) => Ok(Err(code)),
    }
}

fn accepts_version(line: PmiLine) -> Result<Result<(), Code>, ProtocolError> {
    Ok(if line.optional_number("pmi_version")?.unwrap_or(1) == 1 {
        Ok(())
    } else {
        Err(Code::FAIL)
    })
}

fn limits(line: PmiLine) -> Result<PmiLimits, ProtocolError> {
    Ok(PmiLimits {
        kvs_name: line.number("kvsname_max")?,
        key: line.number("keylen_max")?,
        value: line.number("vallen_max")?,
    })
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (command, failure) = match self {
            Self::Init(result) => ("response_to_init", result.err()),
            Self::Maxes(result) => ("maxes", result.err()),
            Self::UniverseSize(result) => ("universe_size", result.err()),
            Self::Appnum(result) => ("appnum", result.err()),
            Self::KvsName(result) => ("my_kvsname", result.as_ref().err().copied()),
            Self::Put(result) => ("put_result", result.err()),
            Self::Get(result) => ("get_result", result.as_ref().err().copied()),
            Self::Barrier(result) => ("barrier_out", result.err()),
            Self::Publish(result) => ("publish_result", result.err()),
            Self::Unpublish(result) => ("unpublish_result", result.err()),
            Self::Lookup(result) => ("lookup_result", result.as_ref().err().copied()),
            Self::Spawn(result) => ("spawn_result", result.err()),
            Self::Finalize(result) => ("finalize_ack", result.err()),
        };
        write!(f, "cmd={command} rc={}", failure.map_or(0, |code| code.0))?;
        // MPICH reads a `msg` after these failures, and can't parse one with blanks.
        match self {
            Self::Init(_) => f.write_str(" pmi_version=1 pmi_subversion=1"),
            Self::Maxes(Ok(PmiLimits { kvs_name, key, value })) => {
                write!(f, " kvsname_max={kvs_name} keylen_max={key} vallen_max={value}")
            }
            Self::UniverseSize(Ok(size)) => write!(f, " size={size}"),
            Self::Appnum(Ok(appnum)) => write!(f, " appnum={appnum}"),
            Self::KvsName(Ok(name)) => write!(f, " kvsname={name}"),
            Self::Get(Ok(value)) => write!(f, " value={value}"),
            Self::Lookup(Ok(port)) => write!(f, " port={port}"),
            Self::Publish(Err(_)) => f.write_str(" msg=cannot_publish_service"),
            Self::Unpublish(Err(_)) | Self::Lookup(Err(_)) => f.write_str(" msg=service_not_found"),
            _ => Ok(()),
        }
    }
}
