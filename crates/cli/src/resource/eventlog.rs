// SPDX-License-Identifier: MPL-2.0
//! `flux resource eventlog` (RFC 44).

use std::io;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use ferroflux_client::Client;
use ferroflux_format::duration::Fsd;
use ferroflux_format::eventlog::RawEntry;
use ferroflux_format::{Hostlist, Idset, Rank};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::resource::{Journal, StatusGet};
use serde::Deserialize;

use super::filter::Targets;
use crate::command::Run;
use crate::output::{ContextMatch, EventOptions};

const EVENTS: [&str; 12] = [
    "restart",
    "resource-define",
    "resource-update",
    "online",
    "offline",
    "torpid",
    "lively",
    "drain",
    "undrain",
    "property-add",
    "property-remove",
    "truncate",
];

/// Print what has happened to the nodes
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux resource eventlog -H -i node3\n  flux resource eventlog --wait=online -m idset=3"
)]
pub struct ResourceEventlogArgs {
    #[command(flatten)]
    options: EventOptions,
    /// Go on printing events as they happen
    #[arg(short = 'F', long)]
    follow: bool,
    /// Go on until this event has been printed
    #[arg(short, long, value_name = "EVENT", value_parser = PossibleValuesParser::new(EVENTS))]
    wait: Option<String>,
    /// Wait only for an event whose context has this; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", requires = "wait")]
    match_context: Vec<ContextMatch>,
    /// Fail if the event has not come within this time
    #[arg(short, long, value_name = "DURATION", requires = "wait")]
    timeout: Option<Fsd>,
    /// Leave out events that are only about other ranks or hosts
    #[arg(short, long, value_name = "TARGETS")]
    include: Option<Targets>,
}

impl Run for ResourceEventlogArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let only = match &self.include {
            Some(targets) => Some((targets, flux.call_to(Rank::LEADER, &StatusGet)?.resources)),
            None => None,
        };
        let deadline = self
            .timeout
            .and_then(|Fsd(timeout)| Instant::now().checked_add(timeout));
        let journal = flux.send_to(Rank::LEADER, &Journal)?;
        let (mut printer, mut out) = (self.options.printer(), io::stdout().lock());
        let mut caught_up = false;
        loop {
            let left = deadline
                .filter(|_| caught_up)
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let events = match flux.next_within(&journal, left) {
                Err(error) if error.errno == Errno::ETIMEDOUT => {
                    bail!("timed out waiting for the event {}", self.wait.unwrap_or_default())
                }
                response => response?.unwrap_or_default().events,
            };
            if events.is_empty() && (caught_up || !self.follow && self.wait.is_none()) {
                return Ok(ExitCode::SUCCESS);
            }
            caught_up |= events.is_empty();
            for event in events {
                let mut line = Vec::new();
                event.append_to(&mut line);
                let entry = RawEntry::parse(&line)?;
                if only
                    .as_ref()
                    .is_some_and(|(targets, resources)| !concerns(&entry, targets, resources))
                {
                    printer.pass_over(&entry);
                    continue;
                }
                printer.write(&line, &mut out)?;
                if self.wait == Some(event.name) && self.match_context.iter().all(|wanted| wanted.matches(&entry)) {
                    return Ok(ExitCode::SUCCESS);
                }
            }
        }
    }
}

/// Whether an event is about one of `targets`, or about the instance as a whole.
fn concerns(entry: &RawEntry, targets: &Targets, resources: &ResourceSet) -> bool {
    #[derive(Deserialize)]
    struct Subject {
        idset: Idset,
        nodelist: Option<Hostlist>,
    }

    match (entry.context_as(), targets) {
        (
            Ok(Subject {
                nodelist: Some(named), ..
            }),
            Targets::Hosts(hosts),
        ) => named.iter().any(|host| hosts.contains(&host)),
        (Ok(Subject { idset, .. }), _) => !idset.is_disjoint(&targets.among(resources)),
        (Err(_), _) => true,
    }
}
