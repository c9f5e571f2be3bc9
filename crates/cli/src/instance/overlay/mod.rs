// SPDX-License-Identifier: MPL-2.0
//! `flux overlay`: the tree of brokers.

mod status;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_client::Client;
use ferroflux_format::{Hostlist, Idset, Rank};
use ferroflux_wire::proto::overlay::{DisconnectSubtree, OverlayTopology, TopologyGet};
pub use status::{Errors, OverlayStatusArgs};

use super::rank_of;
use crate::command::Run;
use crate::control::targets;

/// Turn ranks into hosts, or hosts into ranks
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay lookup 0-3")]
pub struct OverlayLookupArgs {
    /// A set of ranks, or a list of hosts
    target: String,
}

impl Run for OverlayLookupArgs {
    fn run(self) -> Result<ExitCode> {
        let hosts = targets::hosts(&mut Client::connect()?)?;
        let host = |rank: Rank| {
            hosts
                .get(rank.index())
                .with_context(|| format!("there is no rank {rank}"))
        };
        let rank = |host: String| {
            hosts
                .position(&host)
                .with_context(|| format!("there is no host {host}"))
        };
        let found = match self.target.parse::<Idset>() {
            Ok(ranks) => ranks.ranks().map(host).collect::<Result<Hostlist>>()?.to_string(),
            Err(_) => {
                let ranks = self
                    .target
                    .parse::<Hostlist>()?
                    .iter()
                    .map(|host| Ok(rank(host)? as u32))
                    .collect::<Result<Idset>>();
                ranks?.to_string()
            }
        };
        writeln!(io::stdout(), "{found}")?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Print the rank of a broker's parent
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay parentof 7")]
pub struct ParentOf {
    /// The broker
    rank: Rank,
}

fn parent_of(flux: &mut Client, rank: Rank) -> Result<Rank> {
    fn search(tree: &OverlayTopology, rank: Rank) -> Option<Rank> {
        tree.children.iter().find_map(|child| {
            if child.rank == rank {
                Some(tree.rank)
            } else {
                search(child, rank)
            }
        })
    }
    let tree = flux.call_to(Rank::LEADER, &TopologyGet { rank: Rank::LEADER })?;
    search(&tree, rank).with_context(|| format!("rank {rank} has no parent in this instance"))
}

impl Run for ParentOf {
    fn run(self) -> Result<ExitCode> {
        writeln!(io::stdout(), "{}", parent_of(&mut Client::connect()?, self.rank)?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Cut a broker off, with all below it, as if it had been lost
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux overlay disconnect node7")]
pub struct Disconnect {
    /// Its parent [default: found from the tree]
    #[arg(short = 'r', long, value_name = "RANK")]
    parent: Option<Rank>,
    /// Its rank or host
    target: String,
}

impl Run for Disconnect {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let rank = rank_of(&mut flux, &self.target)?;
        let parent = self.parent.map_or_else(|| parent_of(&mut flux, rank), Ok)?;
        flux.call_to(parent, &DisconnectSubtree { rank })?;
        Ok(ExitCode::SUCCESS)
    }
}
