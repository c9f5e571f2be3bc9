// SPDX-License-Identifier: MPL-2.0
//! `flux R decode` and `flux R verify`: reading a resource set.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use ferroflux_format::{Idset, text};
use ferroflux_resource::verify::{NodeHardware, Policy, VerifyMode};
use ferroflux_resource::{Constraint, ResourceSet};

use super::stream::{print_json, read_sets, read_union};
use crate::command::Run;
use crate::output::warning;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Counted {
    #[value(aliases = ["nodes", "rank", "ranks"])]
    Node,
    #[value(alias = "cores")]
    Core,
    #[value(alias = "gpus")]
    Gpu,
}

/// Print the union of the resource sets on standard input, or facts about it
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource R | flux R decode --count=core")]
pub struct Decode {
    /// Print the short form, such as rank[0-1]/core[0-3]
    #[arg(short, long)]
    short: bool,
    /// Print the hosts
    #[arg(short, long)]
    nodelist: bool,
    /// Print the ranks
    #[arg(short, long)]
    ranks: bool,
    /// Print how many there are of one type
    #[arg(short, long, value_name = "TYPE")]
    count: Option<Counted>,
    /// Keep only these ranks
    #[arg(short, long, value_name = "RANKS")]
    include: Option<Idset>,
    /// Leave out these ranks
    #[arg(short = 'x', long, value_name = "RANKS")]
    exclude: Option<Idset>,
    /// Keep only ranks that have these properties, and lack those that start with ^
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    properties: Vec<String>,
}

impl Run for Decode {
    fn run(self) -> Result<ExitCode> {
        let all = read_union()?;
        let mut ranks = Constraint::properties(self.properties)?.matching(&all);
        ranks = self
            .include
            .map_or(ranks.clone(), |included| included.intersection(&ranks));
        let resources = all.restrict(&ranks.difference(&self.exclude.unwrap_or_default()));
        let count = |counted| match counted {
            Counted::Node => resources.node_count(),
            Counted::Core => resources.core_count(),
            Counted::Gpu => resources.gpu_count(),
        };
        let facts = [
            self.short.then(|| resources.to_string()),
            self.nodelist.then(|| resources.hosts().to_string()),
            self.ranks.then(|| resources.ranks().to_string()),
            self.count.map(|counted| count(counted).to_string()),
        ];
        if facts.iter().all(Option::is_none) {
            return print_json(&resources);
        }
        for fact in facts.iter().flatten() {
            writeln!(io::stdout(), "{}", text::escape(fact))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Check that each rank of the second set on standard input has at least what the first gives it
///
/// Extra resources are reported, but are no failure.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  (cat /etc/flux/system/R; flux R encode --local -r 3) | flux R verify")]
pub struct ResourceVerifyArgs {}

impl Run for ResourceVerifyArgs {
    fn run(self) -> Result<ExitCode> {
        let Ok([expected, found]) = <[ResourceSet; 2]>::try_from(read_sets(2)?) else {
            bail!("expected exactly 2 R objects on standard input");
        };
        let mut sound = true;
        for target in found.targets() {
            let (rank, host) = (target.rank, expected.host(target.rank));
            let Some(children) = expected.children(rank) else {
                bail!("the first set has no rank {rank}")
            };
            let wanted = NodeHardware {
                host: host.as_deref(),
                children,
                memory: 0,
            };
            let actual = NodeHardware {
                host: target.host.as_deref(),
                children: target.children,
                memory: 0,
            };
            if let Some(differences) = Policy::all(VerifyMode::Strict).compare(wanted, actual) {
                warning!("flux-R: rank {rank}: {}", text::escape(&differences));
                sound &= Policy::all(VerifyMode::AllowExtra).compare(wanted, actual).is_none();
            }
        }
        Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
