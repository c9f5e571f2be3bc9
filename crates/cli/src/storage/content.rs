// SPDX-License-Identifier: MPL-2.0
//! `flux content` (RFC 10).

use std::io::{self, Read, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::{Timestamp, size, text};
use ferroflux_wire::proto::content::{self, Blobref, Checkpoint, GetCheckpoints, MAX_BLOB_SIZE, PutCheckpoint};
use ferroflux_wire::{Error, Rpc, Target};

use crate::command::Run;

/// The option `--bypass-cache`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct ContentRouteArgs {
    /// Go straight to the store on rank 0
    #[arg(short, long)]
    bypass_cache: bool,
}

impl ContentRouteArgs {
    fn call<R: Rpc>(&self, flux: &mut Client, request: &R) -> Result<R::Reply, Error> {
        let service = if self.bypass_cache {
            "content-backing"
        } else {
            "content"
        };
        let pending = flux.send_to_service(Target::Any, service, request)?;
        flux.wait(&pending)
    }
}

/// Print blobs, one after another
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux content load $(flux kvs getroot --blobref)")]
pub struct ContentLoadArgs {
    #[command(flatten)]
    route: ContentRouteArgs,
    /// Their addresses [default: those on standard input, one on each line]
    #[arg(value_name = "BLOBREF")]
    blobrefs: Vec<Blobref>,
}

impl Run for ContentLoadArgs {
    fn run(mut self) -> Result<ExitCode> {
        if self.blobrefs.is_empty() {
            let input = ferroflux_sys::input::read_from(io::stdin())?;
            self.blobrefs = text::decode(&input)?
                .split_whitespace()
                .map(str::parse)
                .collect::<Result<_, _>>()?;
            ensure!(
                !self.blobrefs.is_empty(),
                "expected blobrefs, as arguments or on standard input"
            );
        }
        let (mut flux, mut out) = (Client::connect()?, io::stdout().lock());
        for blobref in self.blobrefs {
            out.write_all(&self.route.call(&mut flux, &content::Load(blobref))?.0)?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Keep standard input as a blob, and print its address
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux content store --chunksize=1M <mesh.bin >mesh.refs")]
pub struct Store {
    #[command(flatten)]
    route: ContentRouteArgs,
    /// Cut the input into blobs of this many bytes; 0 makes one blob
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size::parse)]
    chunksize: u64,
}

impl Run for Store {
    fn run(self) -> Result<ExitCode> {
        // One byte over the limit is enough for the store to refuse it.
        let over_limit = MAX_BLOB_SIZE as u64 + 1;
        let chunk_size = if self.chunksize == 0 {
            over_limit
        } else {
            self.chunksize.min(over_limit)
        };
        let (mut flux, mut out) = (Client::connect()?, io::stdout().lock());
        for number in 0.. {
            let mut chunk = Vec::new();
            if io::stdin().take(chunk_size).read_to_end(&mut chunk)? == 0 && number > 0u64 {
                break;
            }
            writeln!(out, "{}", self.route.call(&mut flux, &content::Store(chunk.into()))?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait until the store has every blob that this broker was given
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux content flush")]
pub struct Flush {}

impl Run for Flush {
    fn run(self) -> Result<ExitCode> {
        Client::connect()?.call(&content::Flush)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Empty this broker's cache of blobs
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux exec flux content dropcache")]
pub struct ContentDropCacheArgs {}

impl Run for ContentDropCacheArgs {
    fn run(self) -> Result<ExitCode> {
        Client::connect()?.call(&content::DropCache)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Print the root that a restart would find: with Ferroflux, the current one
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux content checkpoint list --json")]
pub struct ListCheckpoints {
    /// Leave out the header
    #[arg(short, long)]
    no_header: bool,
    /// Print each as a line of JSON
    #[arg(short, long)]
    json: bool,
}

impl Run for ListCheckpoints {
    fn run(self) -> Result<ExitCode> {
        let (checkpoints, mut out) = (Client::connect()?.call(&GetCheckpoints)?.value, io::stdout().lock());
        if !self.json && !self.no_header {
            writeln!(out, "{:<10} {:<10} {:<20} Rootref", "Index", "Sequence", "Time")?;
        }
        for (index, checkpoint) in checkpoints.iter().enumerate() {
            if self.json {
                writeln!(out, "{}", serde_json::to_string(checkpoint)?)?;
            } else {
                let time = jiff::Timestamp::from_second(checkpoint.timestamp.as_secs().try_into()?)?;
                writeln!(
                    out,
                    "{index:<10} {:<10} {time} {}",
                    checkpoint.sequence, checkpoint.rootref
                )?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Replace the primary namespace by a snapshot; the job manager must not be loaded
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux content checkpoint update $earlier_root")]
pub struct UpdateCheckpoint {
    /// The address of the directory that becomes the root
    blobref: Blobref,
}

impl Run for UpdateCheckpoint {
    fn run(self) -> Result<ExitCode> {
        let value = Checkpoint {
            version: 1,
            rootref: self.blobref,
            sequence: 0,
            timestamp: Timestamp::now(),
        };
        Client::connect()?.call(&PutCheckpoint { value })?;
        Ok(ExitCode::SUCCESS)
    }
}
