// SPDX-License-Identifier: MPL-2.0
//! The `flux resource` commands that change the inventory: `property add`, `property remove`, `reload`; and
//! `acquire-mute`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::Rank;
use ferroflux_wire::Rpc;
use ferroflux_wire::proto::resource::{AcquireMute, PropertyAdd, PropertyRemove, ReloadResources};

use crate::command::Run;

fn call(request: &impl Rpc) -> Result<ExitCode> {
    Client::connect()?.call_to(Rank::LEADER, request)?;
    Ok(ExitCode::SUCCESS)
}

/// Give nodes a property, which holds over a restart
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource property add burnt-in 'node[0-7]'")]
pub struct AddProperty {
    /// The property
    name: String,
    /// Ranks, hosts, or a vertex of the graph such as a rack
    targets: String,
}

impl Run for AddProperty {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        call(&PropertyAdd {
            name: self.name,
            targets: self.targets,
        })
    }
}

/// Take a property from nodes, even one that the configuration gives them
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource property remove ssd node3")]
pub struct RemoveProperty {
    /// The property
    name: String,
    /// Ranks, hosts, or a vertex of the graph such as a rack
    targets: String,
}

impl Run for RemoveProperty {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        call(&PropertyRemove(PropertyAdd {
            name: self.name,
            targets: self.targets,
        }))
    }
}

/// Replace the inventory until the next restart; no scheduler may be loaded
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource reload R.json")]
pub struct ReloadInventory {
    /// Read a directory of hwloc files named RANK.xml
    #[arg(short, long)]
    xml: bool,
    /// Allow ranks that have no broker
    #[arg(short, long)]
    force: bool,
    /// An R file, which rank 0 must be able to read
    path: PathBuf,
}

impl Run for ReloadInventory {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        call(&ReloadResources {
            path: std::path::absolute(self.path)?,
            xml: self.xml,
            force: self.force,
        })
    }
}

/// Stop telling the scheduler of nodes that go up or down
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource acquire-mute")]
pub struct Mute {}

impl Run for Mute {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        call(&AcquireMute)
    }
}
