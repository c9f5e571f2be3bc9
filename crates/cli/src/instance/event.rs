// SPDX-License-Identifier: MPL-2.0
//! `flux event pub` and `flux event sub`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferroflux_client::Client;
use ferroflux_format::{json, text};
use ferroflux_job::Object;
use ferroflux_wire::Kind;
use ferroflux_wire::proto::broker::Publish;

use crate::command::Run;

/// Publish an event to every rank
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux event pub demo.hello '{\"from\": \"me\"}'")]
pub struct Pub {
    /// Send the payload as it is, rather than as a JSON object
    #[arg(short, long)]
    raw: bool,
    /// Print the event's sequence number
    #[arg(short, long)]
    synchronous: bool,
    /// Wait until the event has come back to this rank
    #[arg(short, long)]
    loopback: bool,
    /// Let only the instance owner and this user see it
    #[arg(short, long)]
    private: bool,
    /// The event's topic
    topic: String,
    /// Its payload
    #[arg(trailing_var_arg = true)]
    payload: Vec<OsString>,
}

impl Run for Pub {
    fn run(self) -> Result<ExitCode> {
        let mut payload = (!self.payload.is_empty()).then(|| self.payload.join(" ".as_ref()).into_vec());
        if let Some(payload) = payload.as_mut().filter(|_| !self.raw) {
            json::parse::<Object>(payload).context("the payload must be a JSON object, unless --raw is given")?;
            payload.push(0);
        }
        let mut flux = Client::connect()?;
        if self.loopback {
            flux.subscribe(&self.topic)?;
        }
        let (flags, payload) = (
            if self.private { 32 } else { 0 },
            payload.map(|bytes| BASE64_STANDARD.encode(bytes)),
        );
        let sequence = flux
            .call(&Publish {
                topic: self.topic,
                flags,
                payload,
            })?
            .seq;
        if self.loopback {
            flux.recv_matching(|message| message.kind == Kind::Event { sequence })?;
        }
        if self.synchronous {
            writeln!(io::stdout(), "seq={sequence}")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Print events as they come: the topic, a tab and the payload
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux event sub --count=1 heartbeat")]
pub struct Sub {
    /// Stop after this many
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Beginnings of the topics that are wanted; without any, all are
    topics: Vec<String>,
}

impl Run for Sub {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let all = self.topics.is_empty().then(String::new);
        for prefix in self.topics.iter().chain(&all) {
            flux.subscribe(prefix)?;
        }
        for _ in 0..self.count.filter(|count| *count > 0).unwrap_or(u64::MAX) {
            let event = flux.next_event()?;
            let payload = event.payload.to_bytes().unwrap_or_default();
            let payload = String::from_utf8_lossy(payload.strip_suffix(b"\0").unwrap_or(&payload));
            writeln!(
                io::stdout(),
                "{}\t{}",
                text::escape(&event.topic),
                text::escape(&payload)
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
