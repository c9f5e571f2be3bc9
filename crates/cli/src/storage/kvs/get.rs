// SPDX-License-Identifier: MPL-2.0
//! `flux kvs get` and `flux kvs readlink`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::kvs::{EntryKind, LookupFlags, TreeObject};

use super::{KvsSourceArgs, write_object};
use crate::command::Run;

/// Print the values of keys
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux kvs get run.steps\n  flux kvs get --waitcreate --watch --append run.log")]
pub struct KvsGetArgs {
    #[command(flatten)]
    source: KvsSourceArgs,
    /// Print the bytes as they are, with no newline after them
    #[arg(short, long)]
    raw: bool,
    /// Print the key's tree object (RFC 11)
    #[arg(short, long)]
    treeobj: bool,
    /// Put KEY= before each value
    #[arg(short, long)]
    label: bool,
    /// Wait for a key or namespace that does not exist
    #[arg(short = 'W', long, conflicts_with = "at")]
    waitcreate: bool,
    /// Print the value again each time that it is written
    #[arg(short, long, conflicts_with = "at")]
    watch: bool,
    /// Stop watching after N values
    #[arg(short, long, value_name = "N", requires = "watch")]
    count: Option<NonZeroUsize>,
    /// Leave out a value that is the same as the last
    #[arg(short, long, requires = "watch")]
    uniq: bool,
    /// Print each append by itself
    #[arg(short = 'A', long, requires = "watch", conflicts_with = "treeobj")]
    append: bool,
    /// Print the value when it changes in any way, and only then
    #[arg(short, long, requires = "watch")]
    full: bool,
    /// Fetch a large value in parts
    #[arg(short = 'S', long, conflicts_with_all = ["watch", "at", "treeobj"])]
    stream: bool,
    /// The keys
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
}

impl Run for KvsGetArgs {
    fn run(self) -> Result<ExitCode> {
        ensure!(
            !self.watch || self.count.is_some() || self.keys.len() == 1,
            "--watch takes one key, or needs --count"
        );
        let (mut flux, mut out) = (Client::connect()?, io::stdout().lock());
        for key in &self.keys {
            if self.stream {
                self.print_parts(&mut flux, key, &mut out)?;
            } else if self.watch || self.waitcreate {
                self.print_versions(&mut flux, key, &mut out)?;
            } else if self.treeobj {
                self.print(
                    key,
                    &self.source.open(&mut flux).lookup(key, LookupFlags::TREEOBJ)?,
                    &mut out,
                )?;
            } else {
                self.print(key, &TreeObject::Val(self.source.open(&mut flux).get(key)?), &mut out)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl KvsGetArgs {
    fn flags(&self) -> LookupFlags {
        LookupFlags::VALUE
            .with(LookupFlags::TREEOBJ, self.treeobj)
            .with(LookupFlags::WAITCREATE, self.waitcreate)
            .with(LookupFlags::WATCH, self.watch)
            .with(LookupFlags::UNIQ, self.uniq)
            .with(LookupFlags::APPEND, self.append)
            .with(LookupFlags::FULL, self.full)
            .with(LookupFlags::STREAM, self.stream)
    }

    fn print_versions(&self, flux: &mut Client, key: &str, out: &mut impl Write) -> Result<()> {
        let mut watch = self.source.open(flux).watch(key, self.flags())?;
        for _ in 0..self.count.map_or(usize::MAX, NonZeroUsize::get) {
            let Some(object) = watch.next_object(flux, None)? else {
                break;
            };
            self.print(key, &object, out)?;
        }
        Ok(watch.cancel(flux)?)
    }

    fn print_parts(&self, flux: &mut Client, key: &str, out: &mut impl Write) -> Result<()> {
        let mut watch = self.source.open(flux).watch(key, self.flags())?;
        let (mut next, mut size) = (watch.next(flux)?, 0);
        self.start_value(key, out)?;
        while let Some(part) = next {
            out.write_all(&part)?;
            size += part.len();
            next = watch.next(flux)?;
        }
        self.end_value(size, out)
    }

    fn print(&self, key: &str, object: &TreeObject, out: &mut impl Write) -> Result<()> {
        self.start_value(key, out)?;
        match object {
            TreeObject::Val(bytes) if !self.treeobj => {
                out.write_all(bytes)?;
                self.end_value(bytes.len(), out)
            }
            object => write_object(object, out),
        }
    }

    fn start_value(&self, key: &str, out: &mut impl Write) -> io::Result<()> {
        if self.label { write!(out, "{key}=") } else { Ok(()) }
    }

    fn end_value(&self, size: usize, out: &mut impl Write) -> Result<()> {
        if !self.raw && size > 0 {
            writeln!(out)?;
        }
        Ok(out.flush()?)
    }
}

/// Print where symbolic links point
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs readlink latest")]
pub struct Readlink {
    #[command(flatten)]
    source: KvsSourceArgs,
    /// Of a target in another namespace, print only the namespace
    #[arg(short = 'o', long, conflicts_with = "key_only")]
    namespace_only: bool,
    /// Of a target in another namespace, print only the key
    #[arg(short, long)]
    key_only: bool,
    /// The links
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
}

impl Run for Readlink {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut out) = (Client::connect()?, io::stdout().lock());
        for key in &self.keys {
            let EntryKind::Symlink(link) = self.source.open(&mut flux).kind(key)? else {
                bail!("{key} is not a symbolic link");
            };
            let line = match &link.namespace {
                Some(namespace) if self.namespace_only => format!("{namespace}\n"),
                Some(_) if self.key_only => format!("{}\n", link.target),
                _ => format!("{link}\n"),
            };
            out.write_all(&crate::output::safe::stored(line.as_bytes()))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
