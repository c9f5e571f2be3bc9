// SPDX-License-Identifier: MPL-2.0
//! `flux ping`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use ferroflux_client::{Client, Message, Pending, Rpc, Target};
use ferroflux_format::duration::Fsd;
use ferroflux_format::{Rank, size, text};
use ferroflux_wire::proto::module;

use super::rank_of;
use crate::command::Run;
use crate::control::targets;

const MAX_PAD_BYTES: u64 = 256 << 20;

/// Measure the round trip to a broker or a service
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux ping -c3 kvs\n  flux ping -c1 node7")]
pub struct PingArgs {
    /// Ask the service on this rank, or "any" or "upstream"
    #[arg(short, long)]
    rank: Option<String>,
    /// Add this many bytes to each request; a suffix such as K or M multiplies them
    #[arg(short, long, value_name = "SIZE", default_value = "0", value_parser = size::parse)]
    pad: u64,
    /// The time between requests
    #[arg(short, long, value_name = "DURATION", default_value = "1s")]
    interval: Fsd,
    /// Stop after this many
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Send them all before reading a response
    #[arg(short, long, requires = "count")]
    batch: bool,
    /// Show the user and the roles that the service saw
    #[arg(short, long)]
    userid: bool,
    /// A rank, a host, a service, or RANK!SERVICE
    target: String,
}

impl Run for PingArgs {
    fn run(self) -> Result<ExitCode> {
        ensure!(self.pad <= MAX_PAD_BYTES, "--pad: the most is {MAX_PAD_BYTES} bytes");
        let mut flux = Client::connect()?;
        let (place, service) = self.address(&mut flux)?;
        let target = match place {
            "any" => Target::Any,
            "upstream" => Target::Upstream(flux.attr("rank")?.parse()?),
            place => rank_of(&mut flux, place)?.into(),
        };
        let rank = match target {
            Target::Rank(rank) if place.parse::<Rank>().is_err() => format!(" (rank {rank})"),
            _ => String::new(),
        };
        writeln!(
            io::stdout(),
            "flux-ping {}{rank}",
            text::escape(&format!("{place}!{service}"))
        )?;
        self.exchange(&mut flux, target, service)
            .with_context(|| format!("{place}!{service}"))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A request that has not been answered.
struct PendingPing {
    seq: u64,
    sent: Instant,
    pending: Pending<module::Ping>,
}

impl PingArgs {
    /// Where the service is, and its name.
    fn address(&self, flux: &mut Client) -> Result<(&str, &str)> {
        let target = self.target.as_str();
        let is_place = |flux: &mut Client| {
            anyhow::Ok(
                ["any", "upstream"].contains(&target)
                    || target.parse::<Rank>().is_ok()
                    || targets::hosts(flux)?.contains(target),
            )
        };
        Ok(match (&self.rank, target.split_once('!')) {
            (Some(rank), _) => (rank, target),
            (None, Some(both)) => both,
            (None, None) if is_place(flux)? => (target, "broker"),
            (None, None) => ("any", target),
        })
    }

    /// A late answer does not hold up the next request, unless there is no interval.
    fn exchange(&self, flux: &mut Client, target: Target, service: &str) -> Result<()> {
        let mut open = VecDeque::new();
        for seq in 0..self.count.unwrap_or(u64::MAX) {
            let echo = [
                ("seq".into(), seq.into()),
                ("pad".into(), "p".repeat(self.pad as usize).into()),
            ];
            let (request, sent) = (
                module::Ping {
                    echo: echo.into_iter().collect(),
                },
                Instant::now(),
            );
            open.push_back(PendingPing {
                seq,
                sent,
                pending: flux.send_to_service(target, service, &request)?,
            });
            let is_last = Some(seq + 1) == self.count;
            if self.batch && !is_last {
                continue;
            }
            let left = || {
                self.interval
                    .limit()
                    .filter(|_| !is_last)
                    .map(|time| time.saturating_sub(sent.elapsed()))
            };
            while let Some(first) = open.front()
                && let Some(response) = flux.recv_within(left(), |message| first.pending.matches(message))?
            {
                self.report(service, first, response)?;
                open.pop_front();
            }
            thread::sleep(left().unwrap_or_default());
        }
        Ok(())
    }

    fn report(&self, service: &str, PendingPing { seq, sent, .. }: &PendingPing, response: Message) -> Result<()> {
        let milliseconds = sent.elapsed().as_secs_f64() * 1e3;
        let pong: <module::Ping as Rpc>::Reply = response.into_result().map_err(|error| {
            let (cause, class) = (error.to_string(), error.errno.to_string());
            if cause == class {
                anyhow!(cause)
            } else {
                anyhow!("{class}: {cause}")
            }
        })?;
        let user = if self.userid {
            format!(" userid={} rolemask={:#x}", pong.userid, pong.rolemask)
        } else {
            String::new()
        };
        let (rank, pad, route) = (pong.rank, self.pad, text::escape(&pong.route));
        Ok(writeln!(
            io::stdout(),
            "{rank}!{service}.ping pad={pad}{user} seq={seq} time={milliseconds:.3} ms ({route})"
        )?)
    }
}
