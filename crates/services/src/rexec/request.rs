// SPDX-License-Identifier: MPL-2.0
//! Checks an `exec` request, and works out the streams of its process.

use std::collections::BTreeSet;
use std::mem;

use bytes::Bytes;
use ferroflux_format::size;
use ferroflux_wire::Error;
use ferroflux_wire::proto::rexec::{HelperStream, RexecCommand, RexecStart, Spawn};

/// How much input is held for a stream unless `STREAM_BUFSIZE` says otherwise. It is flux-core's default too.
const DEFAULT_BUFFER: usize = 4 << 20;
/// RFC 42 lets a client send this much before it has any credit.
const SMALLEST_BUFFER: usize = 4096;
const LARGEST_BUFFER: usize = 1 << 30;
/// A longer line is sent in pieces.
const LONGEST_LINE: usize = 64 << 10;
const MAX_CHANNELS: usize = 64;

const FLAGS: u32 =
    RexecStart::STDOUT | RexecStart::STDERR | RexecStart::CHANNELS | RexecStart::CREDIT | RexecStart::WAITABLE;
const LOCAL_FLAGS: u32 = RexecStart::SHARED_GROUP | RexecStart::FORK;

/// A request that can be carried out.
pub(super) struct ExecPlan {
    pub command: RexecCommand,
    pub flags: u32,
    pub own_group: bool,
    pub background: bool,
    /// By the number of their [`HelperStream`].
    pub streams: Vec<StreamPlan>,
}

pub(super) struct StreamPlan {
    pub name: String,
    /// How many bytes the caller may still write, if the process reads this stream.
    pub room: Option<usize>,
    /// Whether the process writes this stream and has not closed it.
    pub is_open: bool,
    /// The line that the process has begun, if its output is sent by the line.
    pub partial_line: Option<Vec<u8>>,
}

pub(super) fn check(request: RexecStart, streaming: bool) -> Result<ExecPlan, Error> {
    let RexecStart {
        cmd: command,
        flags,
        local_flags,
        signature,
    } = request;
    if signature.is_some() {
        return Err(Error::denied("the broker's subprocess server takes no signed requests"));
    }
    let names: Vec<&str> = HelperStream::STANDARD
        .into_iter()
        .chain(command.channels.iter().map(String::as_str))
        .collect();
    let is_variable = |name: &str| !name.is_empty() && !name.contains('=');
    for (holds, problem) in [
        (flags & !FLAGS == 0, "unknown flags"),
        (
            local_flags & !LOCAL_FLAGS == 0,
            "of the local flags, only no-setpgrp and fork-exec are supported",
        ),
        (
            streaming || flags & RexecStart::CREDIT == 0,
            "a background process has no input, and so no write-credit",
        ),
        (!command.cmdline.is_empty(), "the command is empty"),
        (command.label.as_deref() != Some(""), "the label is empty"),
        (command.msgchan.is_empty(), "message channels are not supported"),
        (command.channels.len() <= MAX_CHANNELS, "too many channels"),
        (
            names.iter().collect::<BTreeSet<_>>().len() == names.len(),
            "two streams have the same name",
        ),
        (
            names.iter().all(|name| is_variable(name)),
            "the name of a channel is empty or holds =",
        ),
        (
            command.env.keys().all(|name| is_variable(name)),
            "the name of a variable is empty or holds =",
        ),
    ] {
        if !holds {
            return Err(Error::invalid(problem));
        }
    }
    let stream = |(number, name): (usize, &&str)| StreamPlan {
        name: (*name).to_owned(),
        room: (![HelperStream::STDOUT, HelperStream::STDERR].contains(&HelperStream(number))).then_some(DEFAULT_BUFFER),
        is_open: HelperStream(number) != HelperStream::STDIN,
        partial_line: Some(Vec::new()),
    };
    let mut streams: Vec<_> = names.iter().enumerate().map(stream).collect();
    for (option, value) in &command.opts {
        apply(&mut streams, option, value).map_err(|error| error.context(format_args!("option {option}")))?;
    }
    Ok(ExecPlan {
        command,
        flags,
        own_group: local_flags & RexecStart::SHARED_GROUP == 0,
        background: !streaming,
        streams,
    })
}

/// Output needs no buffer of a chosen size, since the process is held back for a slow reader.
fn apply(streams: &mut [StreamPlan], option: &str, value: &str) -> Result<(), Error> {
    let mut named = streams
        .iter_mut()
        .filter_map(|stream| Some((option.strip_prefix(&stream.name)?, stream)));
    match named.find(|(rest, _)| ["_BUFSIZE", "_LINE_BUFFER"].contains(rest)) {
        Some(("_BUFSIZE", StreamPlan { room: Some(room), .. })) => {
            let bytes = usize::try_from(size::parse(value).map_err(Error::invalid)?).unwrap_or(usize::MAX);
            *room = bytes.clamp(SMALLEST_BUFFER, LARGEST_BUFFER);
            Ok(())
        }
        Some(("_LINE_BUFFER", stream)) => {
            let by_line: bool = value.parse().map_err(|_| Error::invalid("expected true or false"))?;
            stream.partial_line = by_line.then(Vec::new);
            Ok(())
        }
        Some(_) => Ok(()),
        None => Err(Error::invalid("expected STREAM_BUFSIZE or STREAM_LINE_BUFFER")),
    }
}

impl StreamPlan {
    /// Cuts the process's output into the pieces to send. Empty `bytes` end the stream, and the last piece is then
    /// empty too.
    pub fn pieces(&mut self, bytes: Bytes) -> Vec<Bytes> {
        let Some(partial) = &mut self.partial_line else {
            return vec![bytes];
        };
        let mut pieces = Vec::new();
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            partial.extend_from_slice(part);
            if part.ends_with(b"\n") || partial.len() >= LONGEST_LINE {
                pieces.push(mem::take(partial).into());
            }
        }
        if bytes.is_empty() {
            pieces.extend((!partial.is_empty()).then(|| mem::take(partial).into()));
            pieces.push(bytes);
        }
        pieces
    }
}

impl ExecPlan {
    pub fn spawn(&self) -> Spawn {
        let RexecCommand {
            cwd,
            cmdline: arguments,
            env: environment,
            channels,
            ..
        } = self.command.clone();
        Spawn {
            cwd,
            arguments,
            environment,
            channels,
            own_group: self.own_group,
            has_input: !self.background,
        }
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::Json;
    use serde_json::json;

    use super::*;

    fn plan(change: impl FnOnce(&mut Json)) -> Result<ExecPlan, Error> {
        let mut request = json!({"cmd": {"cmdline": ["true"], "env": {}, "opts": {}, "channels": ["X"]}, "flags": 11});
        change(&mut request);
        check(serde_json::from_value(request).unwrap(), true)
    }

    #[test]
    fn options_size_the_input_of_a_stream() {
        let plan = plan(|request| request["cmd"]["opts"] = json!({"X_BUFSIZE": "8K", "stdout_LINE_BUFFER": "false"}));
        let rooms: Vec<_> = plan.unwrap().streams.iter().map(|stream| stream.room).collect();
        assert_eq!(rooms, [Some(DEFAULT_BUFFER), None, None, Some(8192)]);
    }

    #[test]
    fn what_we_lack_is_refused_by_name() {
        for (pointer, value, problem) in [
            ("/flags", json!(32), "unknown flags"),
            ("/cmd/cmdline", json!([]), "the command is empty"),
            ("/cmd/channels", json!(["stdin"]), "two streams have the same name"),
            (
                "/cmd/env",
                json!({"A=B": ""}),
                "the name of a variable is empty or holds =",
            ),
            (
                "/cmd/opts",
                json!({"Y_BUFSIZE": "1"}),
                "option Y_BUFSIZE: expected STREAM_BUFSIZE or STREAM_LINE_BUFFER",
            ),
        ] {
            let refusal = plan(|request| *request.pointer_mut(pointer).unwrap() = value)
                .err()
                .unwrap();
            assert_eq!(refusal.text, problem);
        }
    }
}
