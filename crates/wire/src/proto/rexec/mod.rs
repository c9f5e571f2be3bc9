// SPDX-License-Identifier: MPL-2.0
//! The subprocess server of each broker (RFC 42).

mod helper;

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::Rank;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub use self::helper::*;
use crate::{Empty, Error, Json, Matchtag, empty_body, json_body, rpc};
use ferroflux_job::WaitStatus;

/// What to run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RexecCommand {
    /// The working directory, if not the broker's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The program and its arguments.
    pub cmdline: Vec<String>,
    /// The environment; if empty, the broker's. `FLUX_URI` is always set to the broker's address.
    pub env: BTreeMap<String, String>,
    /// Options: `STREAM_BUFSIZE` is how much input the server holds for a stream, and `STREAM_LINE_BUFFER=false`
    /// has output sent as it comes, not a line to a response.
    pub opts: BTreeMap<String, String>,
    /// Further streams: each is a socket, whose number is in the variable of its name.
    pub channels: Vec<String>,
    /// Channels for messages, which we don't offer. flux-core's clients insist on the key.
    #[serde(default, alias = "msgchans")]
    pub msgchan: Vec<Json>,
    /// A name by which requests can refer to the process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// Starts a process. With the streaming flag it lives as long as its caller; without, it runs in the background.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RexecStart {
    /// What to run.
    pub cmd: RexecCommand,
    /// A sum of [`RexecStart::STDOUT`] and the constants that follow it.
    pub flags: u32,
    /// A sum of [`RexecStart::SHARED_GROUP`] and [`RexecStart::FORK`].
    #[serde(default)]
    pub local_flags: u32,
    /// Set in the signed form of a request, which is only for a job shell's server.
    #[serde(default, skip_serializing)]
    pub signature: Option<IgnoredAny>,
}

impl RexecStart {
    /// Send standard output.
    pub const STDOUT: u32 = 1;
    /// Send standard error.
    pub const STDERR: u32 = 2;
    /// Send what the process writes to its channels.
    pub const CHANNELS: u32 = 4;
    /// Send [`RexecProgress::AddCredit`].
    pub const CREDIT: u32 = 8;
    /// Keep the status until a [`RexecWait`] or an [`RexecAttach`] takes it.
    pub const WAITABLE: u32 = 16;

    /// A local flag: give the process no group of its own.
    pub const SHARED_GROUP: u32 = 2;
    /// A local flag: set the process up as fork and exec would, which is the only way that we have.
    pub const FORK: u32 = 4;
}

/// A response to [`RexecStart`] or [`RexecAttach`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum RexecProgress {
    /// The process runs.
    Started {
        /// Its id.
        pid: u32,
    },
    /// The first response to [`RexecAttach`].
    Attached {
        /// The process's id.
        pid: u32,
        /// What it runs.
        cmd: Box<RexecCommand>,
    },
    /// The caller may write this many more bytes to each stream.
    AddCredit {
        /// The counts, by the name of the stream.
        channels: BTreeMap<String, usize>,
    },
    /// The process wrote something, or closed a stream.
    Output {
        /// Its id.
        #[serde(default)]
        pid: u32,
        /// The bytes.
        io: Io,
    },
    /// A signal has stopped the process.
    Stopped,
    /// The process has ended. Output may still follow.
    Finished {
        /// How.
        status: WaitStatus,
    },
}

/// A piece of a stream, as in the data events of RFC 24.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Io {
    /// The stream's name.
    pub stream: String,
    /// Where it comes from, as an idset.
    pub rank: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encoding: Option<IoEncoding>,
    /// Whether the stream ends here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub eof: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum IoEncoding {
    #[serde(rename = "UTF-8")]
    Text,
    #[serde(rename = "base64")]
    Base64,
}

impl Io {
    /// A piece that holds `bytes`, or the end of the stream if there are none.
    pub fn new(stream: &str, rank: Rank, bytes: &[u8]) -> Io {
        let (data, encoding) = match str::from_utf8(bytes) {
            Ok("") => (None, None),
            // flux-core's JSON parser refuses a NUL.
            Ok(text) if !text.contains('\0') => (Some(text.to_owned()), None),
            _ => (Some(BASE64.encode(bytes)), Some(IoEncoding::Base64)),
        };
        Io {
            stream: stream.to_owned(),
            rank: rank.to_string(),
            data,
            encoding,
            eof: bytes.is_empty(),
        }
    }

    /// Takes the bytes out.
    pub fn take_bytes(&mut self) -> Result<Vec<u8>, Error> {
        let data = self.data.take().unwrap_or_default();
        match self.encoding {
            None | Some(IoEncoding::Text) => Ok(data.into_bytes()),
            Some(IoEncoding::Base64) => BASE64
                .decode(data)
                .map_err(|_| Error::protocol("the data is not base64")),
        }
    }
}

/// Names a process: by its label if one is given, and otherwise by its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Which {
    /// The id, or -1 beside a label.
    pub pid: i64,
    /// The label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

impl From<&str> for Which {
    /// A number is an id, and anything else a label.
    fn from(text: &str) -> Which {
        text.parse::<u32>().map_or_else(
            |_| Which {
                pid: -1,
                label: Some(text.to_owned()),
            },
            Which::from,
        )
    }
}

impl From<u32> for Which {
    fn from(pid: u32) -> Which {
        Which {
            pid: pid.into(),
            label: None,
        }
    }
}

/// Follows a background process, which runs on if the caller goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RexecAttach {
    /// The process.
    #[serde(flatten)]
    pub which: Which,
    /// The streams to send, as in [`RexecStart::flags`].
    pub flags: u32,
}

/// Writes to a process that the sender started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    /// The tag of the [`RexecStart`] request.
    pub matchtag: Matchtag,
    /// The bytes.
    pub io: Io,
}

/// Signals a process and its group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RexecKill {
    /// The process.
    #[serde(flatten)]
    pub which: Which,
    /// The signal.
    pub signum: i32,
}

/// Waits for a process that was started as [`RexecStart::WAITABLE`], and collects it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RexecWait(pub Which);

/// The answer to [`RexecWait`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waited {
    /// How the process ended.
    pub status: WaitStatus,
    /// The last of what it wrote.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<Io>,
}

/// The answer to [`List`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessList {
    /// The broker.
    pub rank: Rank,
    /// Its processes, oldest first.
    pub procs: Vec<Listed>,
}

/// One process of a [`ProcessList`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    /// Its id.
    pub pid: u32,
    /// Its program.
    pub cmd: String,
    /// Its label, or nothing.
    pub label: String,
    /// `R` while it runs, and `Z` once it has ended.
    pub state: String,
}

empty_body! {
    /// Lists the processes.
    List,
}

json_body!(
    RexecStart,
    RexecProgress,
    RexecAttach,
    Write,
    RexecKill,
    RexecWait,
    Waited,
    ProcessList
);
rpc!(RexecStart => either RexecProgress, "rexec.exec");
rpc!(RexecAttach => stream RexecProgress, "rexec.attach");
rpc!(Write => none, "rexec.write");
rpc!(RexecKill => Empty, "rexec.kill");
rpc!(RexecWait => Waited, "rexec.wait");
rpc!(List => ProcessList, "rexec.list");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn responses_have_the_form_of_rfc_42() {
        let output = |bytes| RexecProgress::Output {
            pid: 9,
            io: Io::new("stdout", Rank(0), bytes),
        };
        let credit = RexecProgress::AddCredit {
            channels: [("stdin".to_owned(), 4096)].into(),
        };
        for (progress, text) in [
            (credit, r#"{"type":"add-credit","channels":{"stdin":4096}}"#),
            (
                output(b"a\n"),
                r#"{"type":"output","pid":9,"io":{"stream":"stdout","rank":"0","data":"a\n"}}"#,
            ),
            (
                output(b""),
                r#"{"type":"output","pid":9,"io":{"stream":"stdout","rank":"0","eof":true}}"#,
            ),
            (
                RexecProgress::Finished {
                    status: WaitStatus(256),
                },
                r#"{"type":"finished","status":256}"#,
            ),
        ] {
            assert_eq!(serde_json::to_string(&progress).unwrap(), text);
        }
    }

    #[test]
    fn any_bytes_survive() {
        for bytes in [&b"text"[..], b"\0", b"\xc6"] {
            let text = serde_json::to_string(&Io::new("stdin", Rank(0), bytes)).unwrap();
            assert_eq!(serde_json::from_str::<Io>(&text).unwrap().take_bytes().unwrap(), bytes);
        }
    }
}
