// SPDX-License-Identifier: MPL-2.0
//! The variables with which a user tests a connection: `FLUX_HANDLE_TRACE` shows its messages, and with
//! `FLUX_HANDLE_USERID` and `FLUX_HANDLE_ROLEMASK` the owner acts as another user. A broker ignores such a claim from a guest.

use std::borrow::Cow;
use std::env;
use std::io::{self, Write};

use ferroflux_format::{UserId, text};
use ferroflux_wire::{Cred, Error, Kind, Message, Roles};

/// A trace shows this many bytes of each payload.
const SHOWN_BYTES: usize = 400;

#[derive(Clone, Copy, Default)]
pub(crate) struct DebugSettings {
    claim: Option<Cred>,
    traces: bool,
}

impl DebugSettings {
    pub fn from_env() -> Result<DebugSettings, Error> {
        let (userid, roles) = (
            number("FLUX_HANDLE_USERID")?.map(UserId),
            number("FLUX_HANDLE_ROLEMASK")?.map(Roles),
        );
        let claim = Cred {
            userid: userid.unwrap_or(UserId::UNKNOWN),
            roles: roles.unwrap_or(Roles::NONE),
        };
        let traces = env::var_os("FLUX_HANDLE_TRACE").is_some_and(|value| !value.is_empty());
        Ok(DebugSettings {
            claim: (claim != Cred::UNKNOWN).then_some(claim),
            traces,
        })
    }

    /// The message as it is to be sent.
    pub fn outgoing<'a>(&self, message: &'a Message) -> Cow<'a, Message> {
        self.trace('>', message);
        match self.claim {
            Some(cred) => Cow::Owned(Message {
                cred,
                ..message.clone()
            }),
            None => Cow::Borrowed(message),
        }
    }

    pub fn incoming(&self, message: Message) -> Message {
        self.trace('<', &message);
        message
    }

    fn trace(&self, direction: char, message: &Message) {
        if !self.traces {
            return;
        }
        let kind = match message.kind {
            Kind::Request { tag, .. } => format!("request {}", tag.0),
            Kind::Response { tag, error: None } => format!("response {}", tag.0),
            Kind::Response {
                tag,
                error: Some(errno),
            } => format!("response {} errno={}", tag.0, errno.0),
            Kind::Event { sequence } => format!("event {sequence}"),
            Kind::Control { signal, .. } => format!("control {signal}"),
        };
        let payload = message.payload.to_bytes().unwrap_or_default();
        let payload = payload.strip_suffix(b"\0").unwrap_or(&payload);
        let shown = String::from_utf8_lossy(&payload[..payload.len().min(SHOWN_BYTES)]);
        let rest = if payload.len() > SHOWN_BYTES {
            format!("... ({} bytes)", payload.len())
        } else {
            String::new()
        };
        let line = format!("{direction} {kind} {} {shown}{rest}", message.topic);
        let _ = io::stderr().write_all(format!("{}\n", text::escape(line.trim_end())).as_bytes());
    }
}

fn number(name: &str) -> Result<Option<u32>, Error> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let value = value.to_string_lossy();
    let number = value
        .strip_prefix("0x")
        .map_or_else(|| value.parse(), |digits| u32::from_str_radix(digits, 16));
    number
        .map(Some)
        .map_err(|_| Error::invalid(format_args!("{name}: expected a number, found {value:?}")))
}
