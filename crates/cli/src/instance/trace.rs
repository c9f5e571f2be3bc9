// SPDX-License-Identifier: MPL-2.0
//! `flux module trace` and `flux overlay trace`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{Rank, text};
use ferroflux_wire::proto::trace::{Direction, TraceFilter, TraceLinks, TraceModules, TracedMessage};
use ferroflux_wire::{Errno, Rpc};

use crate::command::Run;
use crate::output::{Color, ColorOption, when};

/// Each has the value of its bit in RFC 3.
#[derive(Clone, Copy, clap::ValueEnum)]
enum MessageType {
    Request = 1,
    Response = 2,
    Event = 4,
    Control = 8,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None, mut_arg("color", |color| color.short('L')))]
struct TraceOptions {
    /// Show JSON payloads of up to 1 MiB, and the text of errors
    #[arg(short, long)]
    full: bool,
    /// Only messages of these types
    #[arg(short = 't', long = "type", value_name = "TYPE,...", value_delimiter = ',')]
    types: Vec<MessageType>,
    /// Show local time once a minute, and seconds since then in between
    #[arg(short = 'H', long)]
    human: bool,
    /// Show the seconds since the previous message instead
    #[arg(short, long, requires = "human")]
    delta: bool,
    #[command(flatten)]
    color: ColorOption,
}

impl TraceOptions {
    fn selection(&self, topic: Option<String>) -> TraceFilter {
        let typemask = self
            .types
            .iter()
            .map(|kind| *kind as u8)
            .reduce(|all, bit| all | bit)
            .unwrap_or(0xf);
        TraceFilter {
            typemask,
            topic_glob: topic.unwrap_or_default(),
            full: self.full,
        }
    }

    fn follow(&self, request: &impl Rpc<Reply = TracedMessage>) -> Result<ExitCode> {
        let (mut flux, mut out, mut origin) = (Client::connect()?, io::stdout().lock(), None);
        let (stream, color) = (flux.send(request)?, self.color.enabled());
        while let Some(seen) = flux.next(&stream)? {
            let time = if self.human {
                when::relative(seen.timestamp, &mut origin, self.delta)
            } else {
                when::format(seen.timestamp, "%Y-%m-%dT%H:%M:%S%.3f")
            };
            let (time, summary) = (Color::Green.paint(time.unwrap_or_default(), color), summary(&seen));
            writeln!(
                out,
                "{time} {}",
                Color::Red.paint(text::escape(&summary), color && seen.errnum != 0)
            )?;
            if !seen.payload.is_null() {
                let payload = serde_json::to_string_pretty(&seen.payload)?;
                for line in payload.lines() {
                    writeln!(out, "{}", text::escape(line))?;
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn summary(seen: &TracedMessage) -> String {
    let direction = if seen.direction == Direction::Sent { "tx" } else { "rx" };
    let place = match seen.rank {
        _ if !seen.name.is_empty() => format!("{} {direction}", seen.name),
        ..0 => format!("{direction} *"),
        rank => format!("{direction} {rank}"),
    };
    let (mark, outcome) = match (seen.type_bit, seen.errnum) {
        (1, _) => ('>', String::new()),
        (2, 0) => ('<', " success".into()),
        (2, errnum) if seen.errstr.is_empty() => ('<', format!(" {}", Errno(errnum))),
        (2, errnum) => ('<', format!(" {}: {}", Errno(errnum), seen.errstr)),
        (4, _) => ('e', String::new()),
        _ => ('c', String::new()),
    };
    format!("{place} {mark} {} [{}]{outcome}", seen.topic, seen.payload_size)
}

/// Print a line for each message that modules send (tx) and receive (rx)
#[derive(clap::Parser)]
#[command(
    after_help = "A request is marked >, a response < and an event e. The size of the payload is in brackets.

Example:
  flux module trace --full --topic='sched.*' job-manager"
)]
pub struct Modules {
    #[command(flatten)]
    options: TraceOptions,
    /// Only topics that match this pattern
    #[arg(short = 'T', long, value_name = "GLOB")]
    topic: Option<String>,
    /// The modules, which need not be loaded yet [default: all]
    names: Vec<String>,
}

impl Run for Modules {
    fn run(self) -> Result<ExitCode> {
        self.options.follow(&TraceModules {
            selection: self.options.selection(self.topic),
            names: self.names,
        })
    }
}

/// Print a line for each message that the broker sends to (tx) and receives from (rx) its parent and children
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay trace --rank=1 --type=request 'kvs.*'")]
pub struct Links {
    #[command(flatten)]
    options: TraceOptions,
    /// Only the link to this neighbour
    #[arg(short, long)]
    rank: Option<Rank>,
    /// Only topics that match this pattern
    #[arg(value_name = "GLOB")]
    topic: Option<String>,
}

impl Run for Links {
    fn run(self) -> Result<ExitCode> {
        let nodeid = self.rank.map_or(-1, |rank| rank.0.into());
        self.options.follow(&TraceLinks {
            selection: self.options.selection(self.topic),
            nodeid,
        })
    }
}
