// SPDX-License-Identifier: MPL-2.0
//! `flux kvs namespace create`, `remove` and `list`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::kvs::{Blobref, NamespaceInfo, PRIMARY};
use ferroflux_format::{UserId, text};

use super::parse_root;
use crate::command::Run;

/// Make namespaces
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs namespace create scratch; flux kvs put -N scratch k=v")]
pub struct Create {
    /// The guest who may use them, beside the instance owner
    #[arg(short, long, value_name = "UID")]
    owner: Option<u32>,
    /// Start from a snapshot, as `flux kvs getroot` prints it
    #[arg(short, long, value_name = "TREEOBJ", value_parser = parse_root)]
    rootref: Option<Blobref>,
    /// Their names
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

impl Run for Create {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        for name in &self.names {
            flux.create_namespace(name, self.owner.map(UserId), self.rootref)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Remove namespaces with all that they hold
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs namespace remove scratch")]
pub struct KvsNamespaceRemoveArgs {
    /// Their names
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

impl Run for KvsNamespaceRemoveArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        for name in &self.names {
            flux.remove_namespace(name)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// List the namespaces
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs namespace list")]
pub struct KvsNamespaceListArgs {}

impl Run for KvsNamespaceListArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut namespaces, mut out) = (Client::connect()?.namespaces()?, io::stdout().lock());
        namespaces.sort_by_key(|info| info.namespace != PRIMARY);
        writeln!(out, "{:<36} {:>10} {:>10}", "NAMESPACE", "OWNER", "FLAGS")?;
        for NamespaceInfo {
            namespace,
            owner,
            flags,
        } in namespaces
        {
            writeln!(out, "{:<36} {:>10} {flags:#010x}", text::escape(&namespace), owner.0)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
