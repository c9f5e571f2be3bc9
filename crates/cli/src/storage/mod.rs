// SPDX-License-Identifier: MPL-2.0
//! Commands for the key-value store, the content store and the files that hold them.

mod content;
mod dump;
mod fsck;
mod gc;
mod kvs;
mod restore;
mod snapshot;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use ferroflux_format::{UserId, text};
use ferroflux_store::Salvage;
use ferroflux_store::disk::{DirectoryDisk, Durability};
use ferroflux_wire::{Errno, Error};

use self::kvs::{change, eventlog, get, list, namespace, version};
use crate::command::Command;
use crate::output::progress::{self, Meter};
use crate::output::warning;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<get::KvsGetArgs>("kvs get"),
    Command::new::<get::Readlink>("kvs readlink"),
    Command::new::<list::Dir>("kvs dir"),
    Command::new::<list::Ls>("kvs ls"),
    Command::new::<change::Put>("kvs put"),
    Command::new::<change::Unlink>("kvs unlink"),
    Command::new::<change::KvsLinkArgs>("kvs link"),
    Command::new::<change::Mkdir>("kvs mkdir"),
    Command::new::<change::CopyKey>("kvs copy"),
    Command::new::<change::MoveKey>("kvs move"),
    Command::new::<version::KvsGetRootArgs>("kvs getroot"),
    Command::new::<version::KvsVersionArgs>("kvs version"),
    Command::new::<version::KvsWaitArgs>("kvs wait"),
    Command::new::<version::SyncStore>("kvs sync"),
    Command::new::<version::KvsDropCacheArgs>("kvs dropcache"),
    Command::new::<namespace::Create>("kvs namespace create"),
    Command::new::<namespace::KvsNamespaceRemoveArgs>("kvs namespace remove"),
    Command::new::<namespace::KvsNamespaceListArgs>("kvs namespace list"),
    Command::new::<eventlog::KvsEventlogAppendArgs>("kvs eventlog append"),
    Command::new::<eventlog::KvsEventlogGetArgs>("kvs eventlog get"),
    Command::new::<eventlog::KvsEventlogWaitEventArgs>("kvs eventlog wait-event"),
    Command::new::<content::ContentLoadArgs>("content load"),
    Command::new::<content::Store>("content store"),
    Command::new::<content::Flush>("content flush"),
    Command::new::<content::ContentDropCacheArgs>("content dropcache"),
    Command::new::<content::ListCheckpoints>("content checkpoint list"),
    Command::new::<content::UpdateCheckpoint>("content checkpoint update"),
    Command::new::<dump::Dump>("dump"),
    Command::new::<restore::Restore>("restore"),
    Command::new::<fsck::Fsck>("fsck"),
    Command::new::<gc::Gc>("gc"),
];

/// Reads the store in a state directory that no broker is using.
fn open_offline(statedir: &Path) -> Result<Salvage> {
    let statedir = ferroflux_broker::statedir::locate(statedir, UserId(rustix::process::geteuid().as_raw()));
    ferroflux_broker::statedir::check_unused(&statedir)?;
    let path = DirectoryDisk::path_in(&statedir);
    ensure!(
        path.is_dir(),
        "{} is not the statedir of an instance: it has no store",
        statedir.display()
    );
    let disk = DirectoryDisk::lock(&path, Durability::Synced)?;
    Salvage::open(Arc::new(disk)).with_context(|| path.display().to_string())
}

/// Explains the answer of a broker that lacks one of our topics.
fn needs_ferroflux(error: Error) -> anyhow::Error {
    match error.errno {
        Errno::ENOSYS => anyhow!("{error}; this needs a Ferroflux instance whose kvs module is loaded"),
        _ => error.into(),
    }
}

/// Options that tune flux-core's walks of the tree. They are accepted and ignored, since Ferroflux always does what
/// they ask.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Tuning {
    /// Do not go through the content cache (it never does)
    #[arg(long)]
    no_cache: bool,
    /// Keep at most N requests open (it keeps one)
    #[arg(long, value_name = "N")]
    maxreqs: Option<std::num::NonZeroU32>,
}

/// The options `--verbose` and `--quiet`, and the count of keys that they are about.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct KeyCounter {
    /// List each key on standard error
    #[arg(short, long)]
    verbose: bool,
    /// Do not count the keys on standard error
    #[arg(short, long)]
    quiet: bool,
    #[arg(skip)]
    keys: u64,
}

impl KeyCounter {
    /// The progress meter that `start` makes, or none under `--quiet` or `--verbose`.
    fn meter(&self, start: impl FnOnce() -> Meter) -> Meter {
        if self.quiet || self.verbose {
            Meter::default()
        } else {
            start()
        }
    }

    fn add(&mut self, key: &str) {
        self.keys += 1;
        if self.verbose {
            warn(key);
        }
    }

    fn finish(&self, what: &str) {
        if !self.quiet && !self.verbose {
            warn(&format!("{what} {} keys", self.keys));
        }
    }
}

/// Writes a line to standard error, and ignores a failure to write it.
fn warn(line: &str) {
    progress::aside(|| warning!("{}", text::escape(line)));
}
