// SPDX-License-Identifier: MPL-2.0
//! `flux kvs getroot`, `version`, `wait`, `sync` and `dropcache`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_client::kvs::{PRIMARY, Transaction, TreeObject};
use ferroflux_wire::proto::kvs;

use super::{KvsNamespaceArgs, write_object};
use crate::command::Run;

/// Print the root of a namespace, which is a snapshot of it
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  root=$(flux kvs getroot); flux kvs put k=new; flux kvs get --at=\"$root\" k")]
pub struct KvsGetRootArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Print the id of the namespace's owner instead
    #[arg(short, long, conflicts_with_all = ["blobref", "sequence"])]
    owner: bool,
    /// Print it as a blobref, not as a tree object
    #[arg(short, long, conflicts_with = "sequence")]
    blobref: bool,
    /// Print its version instead
    #[arg(short, long)]
    sequence: bool,
}

impl Run for KvsGetRootArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, out) = (Client::connect()?, &mut io::stdout());
        let mut kvs = self.namespace.open(&mut flux);
        match () {
            () if self.sequence => writeln!(out, "{}", kvs.version()?)?,
            () if self.owner => writeln!(out, "{}", kvs.root()?.info.owner)?,
            () if self.blobref => writeln!(out, "{}", kvs.root()?.rootref)?,
            () => write_object(&TreeObject::Dirref(kvs.root()?.rootref), out)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Print the version of a namespace, which every change raises
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs version")]
pub struct KvsVersionArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
}

impl Run for KvsVersionArgs {
    fn run(self) -> Result<ExitCode> {
        writeln!(
            io::stdout(),
            "{}",
            self.namespace.open(&mut Client::connect()?).version()?
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait until a namespace has reached a version
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs wait $(($(flux kvs version) + 1))")]
pub struct KvsWaitArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// The version
    #[arg(value_name = "VERSION")]
    number: u64,
}

impl Run for KvsWaitArgs {
    fn run(self) -> Result<ExitCode> {
        self.namespace.open(&mut Client::connect()?).wait_version(self.number)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait until every commit that has been sent is on disk
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs sync")]
pub struct SyncStore {}

impl Run for SyncStore {
    fn run(self) -> Result<ExitCode> {
        Client::connect()?.kvs_in(PRIMARY).commit(Transaction::new().synced())?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Forget the directories that were read from disk
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs dropcache")]
pub struct KvsDropCacheArgs {}

impl Run for KvsDropCacheArgs {
    fn run(self) -> Result<ExitCode> {
        Client::connect()?.call(&kvs::DropCache)?;
        Ok(ExitCode::SUCCESS)
    }
}
