// SPDX-License-Identifier: MPL-2.0
//! Makes a store, or opens one: verifies the log or its latest part, and replays what is past the last checkpoint.
//!
//! Nothing is written until the store has been found sound.

use std::sync::Arc;

use ferroflux_format::UserId;
use ferroflux_wire::Error;
use ferroflux_wire::binary::{Malformed, Unpacker};
use ferroflux_wire::proto::content::{Blobref, HashAlgorithm};
use ferroflux_wire::proto::kvs::PRIMARY;

use crate::catalog::Catalog;
use crate::disk::Disk;
use crate::draft::Draft;
use crate::edit::Edit;
use crate::log::{Appender, Log, RecordItem, Scan, Scanned};
use crate::manifest::{self, Manifest};
use crate::tree::{Encoder, StoredValue, Verbatim};
use crate::view::{Namespace, View};
use crate::{OWNER, Writer, audit};

/// An upper bound on the size of the first record. A store with no manifest and no larger file was interrupted while it
/// was being created, and is created again.
const FIRST_RECORD_SIZE: u64 = 40;

/// How a store is opened.
#[derive(Clone, Copy, Debug)]
pub struct StoreOptions {
    /// The hash that it must have. If absent, it keeps the one that it has, and a new store takes SHA-1.
    pub hash: Option<HashAlgorithm>,
    /// A directory with more entries than this is hashed as an `hdir` (RFC 11).
    pub maxdirent: usize,
}

impl Default for StoreOptions {
    fn default() -> StoreOptions {
        StoreOptions {
            hash: None,
            maxdirent: 1024,
        }
    }
}

/// How much of the log is verified; see [`audit`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verify {
    All,
    Latest,
}

/// Decides whether damage ends the opening of a store.
pub(crate) type OnDamage<'a> = &'a mut dyn FnMut(Error) -> Result<(), Error>;

impl Writer {
    /// Opens the store that is on a disk, or makes one. A torn end of the log is dropped. Any other damage is an
    /// error, and so is a newer format.
    pub fn open(disk: Arc<dyn Disk>, options: StoreOptions) -> Result<Writer, Error> {
        let files = disk.list()?;
        let is_from_interrupted_create = |(name, size): &(String, u64)| {
            name != manifest::NAME && (manifest::generation_of(name).is_none() || *size <= FIRST_RECORD_SIZE)
        };
        if files.iter().all(is_from_interrupted_create) {
            return Writer::create(disk, options);
        }
        let is_marked = files.iter().any(|(name, _)| name == audit::MARK);
        let mut writer = Writer::load(
            disk,
            options,
            if is_marked { Verify::All } else { Verify::Latest },
            &mut Err,
        )?;
        if let Some(wanted) = options.hash.filter(|&wanted| wanted != writer.hash()) {
            let cause = format_args!(
                "the store uses {}; to change to {wanted}, restore a dump of it into a new one",
                writer.hash()
            );
            return Err(Error::invalid(cause));
        }
        writer.appender.trim()?;
        writer
            .appender
            .log
            .manifest
            .remove_other_generations(&*writer.appender.disk)?;
        if is_marked {
            writer.appender.disk.remove(audit::MARK)?;
        }
        Ok(writer)
    }

    fn create(disk: Arc<dyn Disk>, options: StoreOptions) -> Result<Writer, Error> {
        let manifest = Manifest::new(options.hash.unwrap_or_default());
        let log = Log::open(&*disk, manifest, &[])?;
        let (mut head, mut appender) = (View::new(log.clone()), Appender::new(disk.clone(), log, 0));
        let (primary, mut encoded) = (Namespace::new(UserId::UNKNOWN), Vec::new());
        primary.encode(
            PRIMARY,
            &mut Encoder {
                placer: &mut Verbatim,
                out: &mut encoded,
            },
        )?;
        head.set(PRIMARY.into(), Some(primary));
        appender.add(RecordItem::Namespaces, &encoded);
        appender.flush()?;
        manifest.write(&*disk)?;
        Ok(Writer::new(
            options,
            head,
            appender,
            Catalog::new(disk, manifest.catalog_name()),
        ))
    }

    /// Reads a store without changing it.
    pub(crate) fn load(
        disk: Arc<dyn Disk>,
        options: StoreOptions,
        verify: Verify,
        on_damage: OnDamage,
    ) -> Result<Writer, Error> {
        let files = disk.list()?;
        if !files.iter().any(|(name, _)| name == manifest::NAME) {
            return Err(manifest::lost("is missing"));
        }
        let manifest = Manifest::read(&*disk)?;
        let log = Log::open(&*disk, manifest, &files)?;
        let (mut head, mut catalog) = (
            View::new(log.clone()),
            Catalog::new(disk.clone(), manifest.catalog_name()),
        );
        // A full disk can leave the catalog empty, and to open that would write to it.
        let has_catalog = files
            .iter()
            .any(|(name, size)| *name == manifest.catalog_name() && *size > 0);
        let checkpoint = if has_catalog { catalog.load() } else { Ok(None) };
        let checkpoint = checkpoint.or_else(|error| on_damage(error).map(|()| None))?;
        let checkpointed = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.position);
        if let Some(checkpoint) = checkpoint {
            head.namespaces.extend(Namespace::unpack_all(&checkpoint.namespaces)?);
        }
        let segments = log.spans()?;
        let ends = std::iter::once(0).chain(segments.iter().map(|segment| segment.end));
        // The scan finds the later gaps.
        if let Some((end, _)) = ends
            .zip(&segments)
            .find(|(end, next)| *end < next.start.min(manifest.start))
        {
            on_damage(log.damaged(end, "a part of the log is missing"))?;
        }
        let unverified = if verify == Verify::All {
            0
        } else {
            audit::first_verified(&segments, checkpointed)
        };
        let mut scan = Scan::new(&log, checkpointed)?.skip_to(unverified);
        while let Some(scanned) = scan.next()? {
            match scanned {
                Scanned::Record(address, _) if address < checkpointed => {}
                Scanned::Record(address, body) => {
                    replay(body, &mut head, &mut catalog, &mut |cause| {
                        on_damage(log.damaged(address, cause))
                    })?;
                }
                Scanned::Damage(error) => {
                    on_damage(error)?;
                    head.namespaces
                        .entry(PRIMARY.into())
                        .or_insert_with(|| Namespace::new(UserId::UNKNOWN));
                }
            }
        }
        let appender = Appender::new(disk, log.clone(), scan.position());
        // This count makes the first commit spill the nodes that the replay left in memory.
        let edits_since_spill = usize::MAX / 2;
        Ok(Writer {
            checkpointed,
            unverified,
            edits_since_spill,
            ..Writer::new(options, head, appender, catalog)
        })
    }
}

fn replay(body: &[u8], head: &mut View, catalog: &mut Catalog, on_damage: OnDamage) -> Result<(), Error> {
    let mut input = Unpacker::new(body);
    while !input.rest().is_empty() {
        let replayed = match RecordItem::unpack(&mut input) {
            Err(cause) => return on_damage(cause.into()),
            Ok((RecordItem::Data, _)) => Ok(()),
            Ok((RecordItem::Transaction, edits)) => replay_transaction(edits, head, catalog),
            Ok((RecordItem::Namespaces, all)) => Namespace::unpack_all(all)
                .map(|all| head.namespaces.extend(all))
                .map_err(Error::from),
            Ok((RecordItem::Blob, blob)) => replay_blob(blob, catalog).map_err(Error::from),
        };
        replayed.or_else(&mut *on_damage)?;
    }
    Ok(())
}

fn replay_transaction(edits: &[u8], head: &mut View, catalog: &mut Catalog) -> Result<(), Error> {
    let (mut input, mut draft) = (Unpacker::new(edits), Draft::default());
    while !input.rest().is_empty() {
        let applied = Edit::unpack(&mut input).map_err(Error::from).and_then(|edit| {
            catalog.count_removal(&edit);
            draft.apply(head, edit, OWNER)
        });
        if let Err(error) = applied {
            draft.abandon(head);
            return Err(error.context("a transaction cannot be replayed"));
        }
    }
    Ok(())
}

fn replay_blob(blob: &[u8], catalog: &mut Catalog) -> Result<(), Malformed> {
    let mut input = Unpacker::new(blob);
    let blobref = Blobref::from_digest(input.bytes()?).ok_or(Malformed)?;
    catalog.blobs.insert(blobref, StoredValue::unpack(&mut input)?);
    Ok(())
}
