// SPDX-License-Identifier: MPL-2.0
//! The requests of a process to its launcher. The lines of a spawn request are left to the server, which refuses it.

use std::fmt;

use crate::line::PmiLine;
use crate::{NameRequest, ProtocolError};

/// A request. `Display` gives its line, without the newline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PmiRequest {
    Init { version: u32, subversion: u32 },
    GetMaxes,
    GetUniverseSize,
    GetAppnum,
    GetKvsName,
    Put { kvs: String, key: String, value: String },
    Get { kvs: String, key: String },
    Barrier,
    Name(NameRequest),
    Abort { exit_code: i32, message: Option<String> },
    Finalize,
}

impl PmiRequest {
    pub fn parse(text: &str) -> Result<Self, ProtocolError> {
        let line = PmiLine(text);
        let word = |key| line.word(key).map(str::to_owned);
        Ok(match line.word("cmd")? {
            "init" => Self::Init {
                version: line.number("pmi_version")?,
                subversion: line.number("pmi_subversion")?,
            },
            "get_maxes" => Self::GetMaxes,
            "get_universe_size" => Self::GetUniverseSize,
            "get_appnum" => Self::GetAppnum,
            "get_my_kvsname" => Self::GetKvsName,
            "put" => Self::parse_put(line)?,
            "get" => Self::Get {
                kvs: word("kvsname")?,
                key: word("key")?,
            },
            "barrier_in" => Self::Barrier,
            "publish_name" => Self::Name(NameRequest::Publish {
                service: word("service")?,
                port: word("port")?,
            }),
            "unpublish_name" => Self::Name(NameRequest::Unpublish {
                service: word("service")?,
            }),
            "lookup_name" => Self::Name(NameRequest::Lookup {
                service: word("service")?,
            }),
            "abort" => Self::parse_abort(line)?,
            "finalize" => Self::Finalize,
            _ => return Err(line.error("an unknown command")),
        })
    }

    fn parse_put(whole: PmiLine) -> Result<Self, ProtocolError> {
        let (line, value) = whole.take_string("value", &["kvsname", "key"]);
        let value = value.ok_or_else(|| whole.missing("value"))?.to_owned();
        Ok(Self::Put {
            kvs: line.word("kvsname")?.to_owned(),
            key: line.word("key")?.to_owned(),
            value,
        })
    }

    /// RFC 13 gives `abort` no arguments. Libraries add them, under several names.
    fn parse_abort(whole: PmiLine) -> Result<Self, ProtocolError> {
        let key = if whole.get("error_msg").is_some() {
            "error_msg"
        } else {
            "message"
        };
        let code = if whole.get("exitcode").is_some() {
            "exitcode"
        } else {
            "exit_code"
        };
        let required: &[&str] = if whole.get(code).is_some() { &[code] } else { &[] };
        let (line, message) = whole.take_string(key, required);
        let message = message.filter(|text| !text.is_empty()).map(str::to_owned);
        Ok(Self::Abort {
            exit_code: line.optional_number(code)?.unwrap_or(1),
            message,
        })
    }
}

impl fmt::Display for PmiRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Init { version, subversion } => {
                write!(f, "cmd=init pmi_version={version} pmi_subversion={subversion}")
            }
            Self::GetMaxes => f.write_str("cmd=get_maxes"),
            Self::GetUniverseSize => f.write_str("cmd=get_universe_size"),
            Self::GetAppnum => f.write_str("cmd=get_appnum"),
            Self::GetKvsName => f.write_str("cmd=get_my_kvsname"),
            Self::Put { kvs, key, value } => write!(f, "cmd=put kvsname={kvs} key={key} value={value}"),
            Self::Get { kvs, key } => write!(f, "cmd=get kvsname={kvs} key={key}"),
            Self::Barrier => f.write_str("cmd=barrier_in"),
            Self::Name(NameRequest::Publish { service, port }) => {
                write!(f, "cmd=publish_name service={service} port={port}")
            }
            Self::Name(NameRequest::Unpublish { service }) => write!(f, "cmd=unpublish_name service={service}"),
            Self::Name(NameRequest::Lookup { service }) => write!(f, "cmd=lookup_name service={service}"),
            Self::Abort {
                exit_code,
                message: None,
            } => write!(f, "cmd=abort exitcode={exit_code}"),
            Self::Abort {
                exit_code,
                message: Some(text),
            } => {
                write!(f, "cmd=abort exitcode={exit_code} error_msg={text}")
            }
            Self::Finalize => f.write_str("cmd=finalize"),
        }
    }
}
