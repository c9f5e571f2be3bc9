// SPDX-License-Identifier: MPL-2.0
//! The small file that says what a store is, and which generation of its files is current.
//!
//! Garbage collection writes a new generation beside the old. Replacing the manifest switches to it atomically.

use std::fmt::Display;
use std::io;

use ferroflux_format::json;
use ferroflux_wire::proto::content::HashAlgorithm;
use ferroflux_wire::{Errno, Error};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::disk::Disk;
use crate::log;

/// The version of the files that this build reads and writes.
pub const FORMAT_VERSION: u32 = 1;

pub(crate) const NAME: &str = "manifest.json";
const DRAFT: &str = "manifest.new";
const MAX_SIZE: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u32,
    /// Salts the log's checksums, so that no value can pass for a record.
    pub id: Uuid,
    pub hash: HashAlgorithm,
    generation: u32,
    /// The address of the first record. Before it the log has holes, and only what the tree refers to is sure to be there.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub start: u64,
}

/// The error for a manifest that cannot be read. Without its id, no record can be verified.
pub(crate) fn lost(how: impl Display) -> Error {
    log::damaged(format_args!(
        "{NAME} {how}; no repair can rebuild it, so put back a copy or restore a dump"
    ))
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Manifest {
    pub fn new(hash: HashAlgorithm) -> Manifest {
        Manifest {
            format: FORMAT_VERSION,
            id: Uuid::new_v4(),
            hash,
            generation: 0,
            start: 0,
        }
    }

    pub fn read(disk: &dyn Disk) -> Result<Manifest, Error> {
        /// The one field that the manifest has in every format version.
        #[derive(Deserialize)]
        struct FormatOnly {
            format: u32,
        }

        let file = disk.open(NAME)?;
        let mut text = vec![0; file.size()?.min(MAX_SIZE) as usize];
        file.read_at(&mut text, 0)?;
        let damaged = |cause| lost(format_args!("is damaged: {cause}"));
        match json::parse(&text).map_err(damaged)? {
            FormatOnly { format: FORMAT_VERSION } => json::parse(&text).map_err(damaged),
            FormatOnly { format } => Err(Error::new(
                Errno::ENOTSUP,
                format_args!("the store has format {format}, and this version of flux reads only {FORMAT_VERSION}"),
            )),
        }
    }

    pub fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        let file = disk.create(DRAFT)?;
        file.write_at((serde_json::to_string(self)? + "\n").as_bytes(), 0)?;
        file.sync()?;
        disk.rename(DRAFT, NAME)
    }

    /// Whether garbage has ever been collected.
    pub fn is_collected(&self) -> bool {
        self.generation > 0 || self.start > 0
    }

    pub fn next_generation(&self) -> Manifest {
        Manifest {
            generation: self.generation.wrapping_add(1),
            start: 0,
            ..*self
        }
    }

    pub fn starting_at(&self, start: u64) -> Manifest {
        Manifest { start, ..*self }
    }

    pub fn catalog_name(&self) -> String {
        format!("{:06}-catalog.sqlite", self.generation)
    }

    /// The name of the segment of the log that begins at `base`.
    pub fn segment_name(&self, base: u64) -> String {
        format!("{:06}-{base:012x}.log", self.generation)
    }

    /// Where a file begins in the log, if it is a segment of this generation.
    pub fn segment_base(&self, name: &str) -> Option<u64> {
        let base = name.split_once('-')?.1.strip_suffix(".log")?;
        u64::from_str_radix(base, 16)
            .ok()
            .filter(|&base| self.segment_name(base) == name)
    }

    /// Removes the files of every other generation.
    pub fn remove_other_generations(&self, disk: &dyn Disk) -> io::Result<()> {
        let is_stale = |name: &str| generation_of(name).is_some_and(|generation| generation != self.generation);
        disk.list()?
            .iter()
            .filter(|(name, _)| is_stale(name))
            .try_for_each(|(name, _)| disk.remove(name))
    }
}

/// The generation of a segment or a catalog.
pub(crate) fn generation_of(name: &str) -> Option<u32> {
    let (generation, rest) = name.split_once('-')?;
    generation
        .parse()
        .ok()
        .filter(|_| rest.ends_with(".log") || rest.starts_with("catalog.sqlite"))
}
