// SPDX-License-Identifier: MPL-2.0
//! `flux kvs put`, `unlink`, `link`, `mkdir`, `copy` and `move`.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use ferroflux_client::Client;
use ferroflux_client::kvs::{EntryKind, Kvs, Symlink, Transaction, TreeObject};
use ferroflux_format::json;
use ferroflux_wire::{Errno, Error};

use super::{KvsNamespaceArgs, open, write_object};
use crate::command::Run;

/// The namespace of a commit, and what is printed after it.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct KvsTargetArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Print the new root as a tree object
    #[arg(short = 'O', long, conflicts_with_all = ["blobref", "sequence"])]
    treeobj_root: bool,
    /// Print the new root as a blobref
    #[arg(short, long, conflicts_with = "sequence")]
    blobref: bool,
    /// Print the new version
    #[arg(short, long)]
    sequence: bool,
}

impl KvsTargetArgs {
    fn commit(&self, flux: &mut Client, transaction: Transaction) -> Result<ExitCode> {
        let (mut kvs, out) = (self.namespace.open(flux), &mut io::stdout());
        if self.treeobj_root {
            write_object(&TreeObject::Dirref(kvs.commit_and_hash(transaction)?.rootref), out)?;
        } else if self.blobref {
            writeln!(out, "{}", kvs.commit_and_hash(transaction)?.rootref)?;
        } else if self.sequence {
            writeln!(out, "{}", kvs.commit(transaction)?)?;
        } else {
            kvs.commit(transaction)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Set keys, all in one transaction
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux kvs put run.steps=10 run.name=test\n  flux kvs put --raw mesh=- <mesh.bin")]
pub struct Put {
    #[command(flatten)]
    target: KvsTargetArgs,
    /// Read a VALUE of - from standard input
    #[arg(short, long, conflicts_with = "treeobj")]
    raw: bool,
    /// Take each VALUE as a tree object (RFC 11), or - as one on standard input
    #[arg(short, long)]
    treeobj: bool,
    /// Add to the values that are there
    #[arg(short = 'A', long, conflicts_with = "treeobj")]
    append: bool,
    /// Do not merge this commit with others (with Ferroflux, each commit fails or succeeds by itself)
    #[arg(short, long)]
    no_merge: bool,
    /// Be on disk before the command ends (with Ferroflux and a statedir every commit is)
    #[arg(short = 'S', long)]
    sync: bool,
    /// The keys and their values
    #[arg(value_name = "KEY=VALUE", required = true)]
    pairs: Vec<OsString>,
}

impl Run for Put {
    fn run(self) -> Result<ExitCode> {
        let mut transaction = Transaction::new();
        let mut stdin = Some(io::stdin());
        for pair in &self.pairs {
            let (key, value) = split_pair(pair)?;
            let mut value = value.to_vec();
            if value == b"-" && (self.raw || self.treeobj) {
                value.clear();
                stdin
                    .take()
                    .context("only one value can come from standard input")?
                    .read_to_end(&mut value)?;
            }
            transaction = match () {
                () if self.treeobj => transaction.put_object(key, json::parse(&value).with_context(|| key.to_owned())?),
                () if self.append => transaction.append(key, value),
                () => transaction.put(key, value),
            };
        }
        let transaction = if self.sync { transaction.synced() } else { transaction };
        self.target.commit(
            &mut Client::connect()?,
            if self.no_merge {
                transaction.unmerged()
            } else {
                transaction
            },
        )
    }
}

fn split_pair(pair: &OsStr) -> Result<(&str, &[u8])> {
    let bytes = pair.as_encoded_bytes();
    let equals = memchr::memchr(b'=', bytes).with_context(|| format!("{}: expected KEY=VALUE", pair.display()))?;
    let key = str::from_utf8(&bytes[..equals])
        .ok()
        .with_context(|| format!("{}: a key must be UTF-8", pair.display()))?;
    Ok((key, &bytes[equals + 1..]))
}

/// Remove keys, all in one transaction
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs unlink -R run")]
pub struct Unlink {
    #[command(flatten)]
    target: KvsTargetArgs,
    /// Remove directories that are not empty
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Pass over keys that do not exist
    #[arg(short, long)]
    force: bool,
    /// The keys
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
}

impl Run for Unlink {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut transaction) = (Client::connect()?, Transaction::new());
        let mut kvs = self.target.namespace.open(&mut flux);
        for key in &self.keys {
            match kvs.kind(key) {
                Err(error) if error.errno == Errno::ENOENT && self.force => continue,
                Err(error) => return Err(error.into()),
                Ok(EntryKind::Directory) if !self.recursive && !kvs.list(key)?.is_empty() => {
                    bail!("{key} is a directory that is not empty; -R removes it with all that it holds")
                }
                Ok(_) => transaction = transaction.unlink(key),
            }
        }
        self.target.commit(&mut flux, transaction)
    }
}

/// Make a symbolic link
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs link runs.42 latest")]
pub struct KvsLinkArgs {
    #[command(flatten)]
    commit: KvsTargetArgs,
    /// The namespace of the target [default: that of the link]
    #[arg(short = 'T', long, value_name = "NAME")]
    target_namespace: Option<String>,
    /// The key that it points to, which need not exist
    target: String,
    /// The key that becomes the link
    linkname: String,
}

impl Run for KvsLinkArgs {
    fn run(self) -> Result<ExitCode> {
        let link = Symlink {
            namespace: self.target_namespace,
            target: self.target,
        };
        self.commit.commit(
            &mut Client::connect()?,
            Transaction::new().symlink(&self.linkname, link),
        )
    }
}

/// Set keys to empty directories, whatever they were
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs mkdir runs")]
pub struct Mkdir {
    #[command(flatten)]
    target: KvsTargetArgs,
    /// The keys
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
}

impl Run for Mkdir {
    fn run(self) -> Result<ExitCode> {
        let transaction = self
            .keys
            .iter()
            .fold(Transaction::new(), |transaction, key| transaction.mkdir(key));
        self.target.commit(&mut Client::connect()?, transaction)
    }
}

/// The two ends of a copy or a move.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Transfer {
    /// The namespace of the source [default: $FLUX_KVS_NAMESPACE, or primary]
    #[arg(short = 'S', long, value_name = "NAME")]
    src_namespace: Option<String>,
    /// The namespace of the destination [default: $FLUX_KVS_NAMESPACE, or primary]
    #[arg(short = 'D', long, value_name = "NAME")]
    dst_namespace: Option<String>,
    /// A value, a directory or a link
    source: String,
    /// The key that becomes the same, whatever it was
    destination: String,
}

impl Transfer {
    fn run(&self, transfer: impl FnOnce(&mut Kvs, &str, &str, &str) -> Result<(), Error>) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let namespace = open(&mut flux, self.dst_namespace.as_deref()).namespace().to_owned();
        transfer(
            &mut open(&mut flux, self.src_namespace.as_deref()),
            &self.source,
            &namespace,
            &self.destination,
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Copy a key with all that is below it, without copying its bytes
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs copy run runs.42")]
pub struct CopyKey {
    #[command(flatten)]
    transfer: Transfer,
}

impl Run for CopyKey {
    fn run(self) -> Result<ExitCode> {
        self.transfer
            .run(|kvs, from, namespace, to| kvs.copy(from, namespace, to))
    }
}

/// Move a key with all that is below it
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs move run runs.42")]
pub struct MoveKey {
    #[command(flatten)]
    transfer: Transfer,
}

impl Run for MoveKey {
    fn run(self) -> Result<ExitCode> {
        self.transfer
            .run(|kvs, from, namespace, to| kvs.rename(from, namespace, to))
    }
}
