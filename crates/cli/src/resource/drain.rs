// SPDX-License-Identifier: MPL-2.0
//! `flux resource drain` and `flux resource undrain`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgAction;
use ferroflux_client::Client;
use ferroflux_format::Rank;
use ferroflux_wire::proto::resource::{Drain, DrainMode, Undrain};

use super::filter::Filter;
use super::layout::ResourceLayoutArgs;
use super::status::{self, NodeState};
use crate::command::Run;
use crate::output::{Builtin, NamedFormats};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-resource",
    table: Some("drain"),
    variable: "FLUX_RESOURCE_DRAIN_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "Times, reasons and hosts",
            format: "{timestamp!d:%b%d %R::<12} {state:<8} {reason:<30.30+} {nodelist}",
        },
        Builtin {
            name: "long",
            description: "The same, with ranks and whole reasons",
            format: "{timestamp!d:%b%d %R::<12} {state:<8} {ranks:<8.8+} +:{reason:<30.30} {nodelist}",
        },
    ],
};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Insistence {
    /// Allow targets that are already so, and replace their reason; twice, their time too
    #[arg(short, long, action = ArgAction::Count, requires = "targets")]
    force: u8,
    /// Allow targets that are already so, and keep their reason
    #[arg(short, long, conflicts_with = "force", requires = "targets")]
    update: bool,
}

impl Insistence {
    fn request(&self, targets: String, reason: &[String]) -> Drain {
        let mode = match self.force {
            0 => self.update.then_some(DrainMode::Update),
            1 => Some(DrainMode::Overwrite),
            _ => Some(DrainMode::ForceOverwrite),
        };
        Drain {
            targets,
            reason: (!reason.is_empty()).then(|| reason.join(" ")),
            mode,
        }
    }
}

/// Keep new jobs off nodes, or list the nodes that are drained
///
/// Running jobs go on. A drain holds over a restart.
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux resource drain 'node[3-4]' bad fan\n  flux resource drain")]
pub struct DrainNodes {
    #[command(flatten)]
    insistence: Insistence,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    layout: ResourceLayoutArgs,
    /// Ranks, hosts, or a vertex of the graph such as a rack
    #[arg(conflicts_with_all = ["queues", "include", "format", "no_header"])]
    targets: Option<String>,
    /// Why
    reason: Vec<String>,
}

impl Run for DrainNodes {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let Some(targets) = self.targets else {
            return status::print(&FORMATS, &self.layout, &self.filter, &[NodeState::Drain], false);
        };
        Client::connect()?.call_to(Rank::LEADER, &self.insistence.request(targets, &self.reason))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Let jobs onto drained nodes again
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource undrain 'node[3-4]' fan replaced")]
pub struct UndrainNodes {
    #[command(flatten)]
    insistence: Insistence,
    /// Ranks, hosts, or a vertex of the graph such as a rack
    targets: String,
    /// Why, for the eventlog
    reason: Vec<String>,
}

impl Run for UndrainNodes {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        Client::connect()?.call_to(
            Rank::LEADER,
            &Undrain(self.insistence.request(self.targets, &self.reason)),
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
