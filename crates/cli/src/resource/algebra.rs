// SPDX-License-Identifier: MPL-2.0
//! The `flux R` commands that make one resource set of those on standard input. Graphs are kept in step.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::Hostlist;

use super::stream::{assign_properties, fold_sets, print_json, read_union};
use crate::command::Run;

/// Join the resource sets on standard input, which may share no core or GPU
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  cat compute.json gpu.json | flux R append")]
pub struct ResourceAppendArgs {}

impl Run for ResourceAppendArgs {
    fn run(self) -> Result<ExitCode> {
        print_json(&fold_sets(1, |left, right| Ok(left.append(right)?))?)
    }
}

/// Print what is in the first resource set on standard input and in none of the others
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  (flux resource R; flux job info $(flux job last) R) | flux R diff")]
pub struct Diff {}

impl Run for Diff {
    fn run(self) -> Result<ExitCode> {
        print_json(&fold_sets(2, |left, right| Ok(left.difference(right)))?)
    }
}

/// Print what all the resource sets on standard input have
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  (flux resource R -s down; flux resource R -s allocated) | flux R intersect")]
pub struct Intersect {}

impl Run for Intersect {
    fn run(self) -> Result<ExitCode> {
        print_json(&fold_sets(2, |left, right| Ok(left.intersection(right)))?)
    }
}

/// Number the ranks of the resource set on standard input from 0, and the cores of each
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job info $(flux job last) R | flux R remap")]
pub struct Remap {}

impl Run for Remap {
    fn run(self) -> Result<ExitCode> {
        print_json(&read_union()?.remap())
    }
}

/// Give each host of the resource set on standard input its position in a list as its rank
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux R rerank 'login,node[0-15]' <R.json")]
pub struct Rerank {
    /// The hosts, in their new order
    #[arg(value_name = "HOSTLIST")]
    hosts: Hostlist,
}

impl Run for Rerank {
    fn run(self) -> Result<ExitCode> {
        print_json(&read_union()?.rerank(&self.hosts)?)
    }
}

/// Give properties to the resource set on standard input
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux R set-property batch:0-13 debug:14-15 <R.json")]
pub struct SetProperty {
    /// A property, for all ranks or for some
    #[arg(value_name = "NAME[:RANKS]", required = true)]
    properties: Vec<String>,
}

impl Run for SetProperty {
    fn run(self) -> Result<ExitCode> {
        let mut resources = read_union()?;
        assign_properties(&mut resources, &self.properties)?;
        print_json(&resources)
    }
}
