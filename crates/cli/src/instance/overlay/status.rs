// SPDX-License-Identifier: MPL-2.0
//! `flux overlay status` and `flux overlay errors`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::duration::{self, Fsd};
use ferroflux_format::{Hostlist, Idset, Rank, text};
use ferroflux_wire::proto::overlay::{Health, HealthGet, HealthReport, OverlayTopology, TopologyGet};

use crate::command::Run;
use crate::control::targets;
use crate::instance::verbosity;
use crate::output::{Color, ColorOption};

/// One broker, as far as it can be reached.
struct BrokerNode {
    rank: Rank,
    /// Unknown for one that is behind a broker which cannot be reached.
    health: Option<(Health, f64)>,
    error: Option<String>,
    round_trip: Option<Duration>,
    children: Vec<BrokerNode>,
}

impl BrokerNode {
    fn new(rank: Rank, health: Option<(Health, f64)>, error: Option<String>) -> BrokerNode {
        BrokerNode {
            rank,
            health,
            error,
            round_trip: None,
            children: Vec::new(),
        }
    }

    fn is_up(&self) -> bool {
        self.health.is_some_and(|(health, _)| health < Health::Lost)
    }

    /// Whether it or a broker below it is one of `ranks`.
    fn leads_to(&self, ranks: &Idset) -> bool {
        ranks.contains(self.rank.0) || self.children.iter().any(|child| child.leads_to(ranks))
    }

    /// Asks it and every broker below it that is up, one at a time.
    fn time(&mut self, flux: &mut Client, timeout: Option<Duration>) {
        let began = Instant::now();
        self.round_trip = (self.is_up() && ask(flux, self.rank, timeout).is_ok()).then(|| began.elapsed());
        for child in &mut self.children {
            child.time(flux, timeout);
        }
    }
}

fn ask(flux: &mut Client, rank: Rank, timeout: Option<Duration>) -> Result<HealthReport> {
    let pending = flux.send_to(rank, &HealthGet)?;
    flux.next_within(&pending, timeout)?.context("it sent no report")
}

/// Asks only brokers that have children, and learns of the others from their parents.
fn survey(flux: &mut Client, shape: &OverlayTopology, mut node: BrokerNode, timeout: Option<Duration>) -> BrokerNode {
    let report = (node.is_up() && !shape.children.is_empty()).then(|| ask(flux, shape.rank, timeout));
    let report = report.and_then(|report| report.map_err(|error| node.error = Some(error.to_string())).ok());
    for below in &shape.children {
        let known = report
            .iter()
            .flat_map(|report| &report.children)
            .find(|child| child.rank == below.rank);
        let (health, error) = (
            known.map(|c| (c.status, c.duration)),
            known.and_then(|child| child.error.clone()),
        );
        node.children
            .push(survey(flux, below, BrokerNode::new(below.rank, health, error), timeout));
    }
    node
}

fn survey_from(flux: &mut Client, rank: Rank, timeout: Option<Duration>) -> Result<BrokerNode> {
    let report = ask(flux, rank, timeout).with_context(|| format!("rank {rank}"))?;
    let shape = flux.call_to(rank, &TopologyGet { rank })?;
    let top = BrokerNode::new(rank, Some((report.status, report.duration)), None);
    Ok(survey(flux, &shape, top, timeout))
}

fn name(hosts: &Hostlist, rank: Rank) -> String {
    text::escape(&format!("{rank} {}", hosts.get(rank.index()).unwrap_or_default())).into_owned()
}

/// Draw the tree of brokers, with the health of each subtree
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay status --down", mut_arg("color", |color| color.short('L')))]
pub struct OverlayStatusArgs {
    /// Start at this rank
    #[arg(short, long, default_value = "0")]
    rank: Rank,
    /// Show how long each has been in its state; twice, also the time that it takes to answer
    #[arg(short, long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    verbose: Vec<u8>,
    /// How long each broker has to answer; 0 for no limit
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
    /// Show only the first line
    #[arg(long)]
    summary: bool,
    /// Leave out the subtrees that are full
    #[arg(long)]
    down: bool,
    /// Draw no lines, and do not indent
    #[arg(long)]
    no_pretty: bool,
    /// Leave out the brokers behind one that cannot be reached
    #[arg(long)]
    no_ghost: bool,
    /// Pick out these ranks or hosts, and the brokers above them
    #[arg(short = 'H', long, value_name = "TARGETS")]
    highlight: Option<String>,
    /// First wait until the subtree is full, partial or degraded
    #[arg(short, long, value_name = "STATE", value_parser = |name: &str| serde_json::from_value::<Health>(name.into()))]
    wait: Option<Health>,
    #[command(flatten)]
    color: ColorOption,
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

impl Run for OverlayStatusArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        if let Some(wanted) = self.wait {
            let (stream, timeout) = (
                flux.send_streaming_to(self.rank, &HealthGet)?,
                self.timeout.and_then(Fsd::limit),
            );
            let mut next = || {
                flux.next_within(&stream, timeout)
                    .with_context(|| format!("waiting until it is {wanted}"))
            };
            while next()?.context("the broker has stopped reporting")?.status != wanted {}
        }
        let (hosts, timeout) = (
            targets::hosts(&mut flux)?,
            self.timeout.map_or(Some(DEFAULT_TIMEOUT), Fsd::limit),
        );
        let marked = self.highlight.as_ref().map_or(Ok(Idset::new()), |targets| {
            let (ranks, all_known) = targets::ranks_of(targets, &hosts)?;
            let are_brokers = all_known && ranks.last().is_none_or(|last| (last as usize) < hosts.len());
            ensure!(are_brokers, "--highlight: the instance lacks one of {targets}");
            Ok(ranks)
        })?;
        let mut top = survey_from(&mut flux, self.rank, timeout)?;
        if verbosity(&self.verbose) > 1 {
            top.time(&mut flux, timeout);
        }
        self.draw(&top, ["", ""], &hosts, &marked, &mut io::stdout().lock())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl OverlayStatusArgs {
    /// `lead` has the prefix of this line, and that of the lines below it.
    fn draw(
        &self,
        node: &BrokerNode,
        lead: [&str; 2],
        hosts: &Hostlist,
        marked: &Idset,
        out: &mut impl Write,
    ) -> Result<()> {
        let (state, color) = match node.health {
            Some((Health::Full, _)) => ("full".into(), Color::Green),
            Some((health @ (Health::Partial | Health::Offline), _)) => (health.to_string(), Color::Yellow),
            Some((health, _)) => (health.to_string(), Color::Red),
            None => ("unreachable".into(), Color::Gray),
        };
        let first = if self.no_pretty { "" } else { lead[0] };
        let name = match name(hosts, node.rank) {
            name if marked.is_empty() || !node.leads_to(marked) => name,
            name if self.color.enabled() => Color::Blue.paint(name, true).to_string(),
            name => format!("<<{name}>>"),
        };
        write!(out, "{first}{name}: {}", color.paint(state, self.color.enabled()))?;
        if let Some((_, seconds)) = node.health.filter(|_| verbosity(&self.verbose) > 0) {
            write!(out, " for {}", duration::format(seconds))?;
        }
        if let Some(time) = node.round_trip {
            write!(out, " ({:.3} ms)", time.as_secs_f64() * 1e3)?;
        }
        writeln!(
            out,
            "{}",
            node.error
                .as_ref()
                .map_or_else(String::new, |error| format!(" {}", text::escape(error)))
        )?;
        let is_shown = |child: &&BrokerNode| match child.health {
            _ if self.summary => false,
            Some((health, _)) => !self.down || health != Health::Full,
            None => !self.no_ghost,
        };
        let mut children = node.children.iter().filter(is_shown).peekable();
        while let Some(child) = children.next() {
            let branch = if children.peek().is_some() {
                ["├─ ", "│  "]
            } else {
                ["└─ ", "   "]
            };
            let [own, below] = branch.map(|part| format!("{}{part}", lead[1]));
            self.draw(child, [&own, &below], hosts, marked, out)?;
        }
        Ok(())
    }
}

/// List the hosts whose brokers were lost, a line for each cause
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay errors")]
pub struct Errors {
    /// How long each broker has to answer; 0 for no limit
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
}

impl Run for Errors {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let top = survey_from(
            &mut flux,
            Rank::LEADER,
            self.timeout.map_or(Some(DEFAULT_TIMEOUT), Fsd::limit),
        )?;
        let (mut causes, mut nodes) = (BTreeMap::<&str, Idset>::new(), vec![(&top, false)]);
        while let Some((node, is_cut_off)) = nodes.pop() {
            if let Some(cause) = node.error.as_deref().or(is_cut_off.then_some("lost parent")) {
                causes.entry(cause).or_default().insert(node.rank.0);
            }
            let is_lost = is_cut_off || node.health.is_some_and(|(health, _)| health == Health::Lost);
            nodes.extend(node.children.iter().map(|child| (child, is_lost)));
        }
        let (hosts, mut causes) = (targets::hosts(&mut flux)?, Vec::from_iter(causes));
        causes.sort_by_key(|(_, ranks)| ranks.first());
        for (cause, ranks) in causes {
            writeln!(
                io::stdout(),
                "{}",
                text::escape(&format!("{}: {cause}", targets::hosts_of(&ranks, &hosts)))
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
