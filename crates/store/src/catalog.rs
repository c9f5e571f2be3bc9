// SPDX-License-Identifier: MPL-2.0
//! The SQLite database beside the log: the last checkpoint, and where each blob is.
//!
//! It holds nothing that the log does not. New rows wait in memory for the next checkpoint, and the database is not
//! even made before the first, so a short-lived instance never pays for it.

use std::sync::Arc;

use ferroflux_wire::binary::Unpacker;
use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::{Errno, Error};
use rusqlite::{Connection, ErrorCode, OptionalExtension};
use rustc_hash::FxHashMap;

use crate::disk::Disk;
use crate::edit::Edit;
use crate::tree::{Encoder, StoredValue, Verbatim};
use crate::{log, path};

const SETUP: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_size_limit = 0;
    PRAGMA cache_size = -1024;
    BEGIN;
    CREATE TABLE IF NOT EXISTS checkpoint (id INTEGER PRIMARY KEY, position INTEGER, namespaces BLOB, checksum INTEGER);
    CREATE TABLE IF NOT EXISTS blob (digest BLOB PRIMARY KEY, parts BLOB) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS hashed (subject BLOB PRIMARY KEY, digest BLOB) WITHOUT ROWID;
    COMMIT;";

/// The state of a store at one place in its log.
pub(crate) struct Checkpoint {
    /// The address of the first record that it does not cover.
    pub position: u64,
    /// Every namespace, encoded.
    pub namespaces: Vec<u8>,
}

impl Checkpoint {
    /// SQLite has no checksums of its own.
    fn checksum(&self) -> u32 {
        crc32fast::hash(&[&self.position.to_le_bytes()[..], &self.namespaces].concat())
    }
}

/// The key of a cached digest, which would be slow to compute again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DigestKey {
    /// The directory or bucket at this address.
    Node(u64),
    /// The write whose encoded parts have this digest.
    Write(Blobref),
}

impl DigestKey {
    fn to_bytes(self) -> Vec<u8> {
        match self {
            DigestKey::Node(address) => address.to_be_bytes().to_vec(),
            DigestKey::Write(parts) => parts.digest().to_vec(),
        }
    }
}

pub(crate) struct Catalog {
    disk: Arc<dyn Disk>,
    name: String,
    connection: Option<Connection>,
    /// The blobs since the last checkpoint. Their values have no [`Part::Run`](crate::tree::Part::Run).
    pub blobs: FxHashMap<Blobref, StoredValue>,
    /// The digests since the last checkpoint. The blob of each, and all that it refers to, is in the store.
    pub digests: FxHashMap<DigestKey, Blobref>,
    /// About how many keys have been removed since the garbage was measured. It is the database's `user_version`.
    pub removals: i32,
}

impl Catalog {
    /// An empty catalog. Its database is not opened yet.
    pub fn new(disk: Arc<dyn Disk>, name: String) -> Catalog {
        Catalog {
            disk,
            name,
            connection: None,
            blobs: FxHashMap::default(),
            digests: FxHashMap::default(),
            removals: 0,
        }
    }

    pub fn count_removal(&mut self, edit: &Edit) {
        if matches!(edit, Edit::Unlink(key) | Edit::Prune(key) if path::may_hold_much(key)) {
            self.removals = self.removals.saturating_add(1);
        }
    }

    /// Opens the database, and reads its checkpoint.
    pub fn load(&mut self) -> Result<Option<Checkpoint>, Error> {
        let read = |row: &rusqlite::Row| {
            Ok((
                Checkpoint {
                    position: row.get::<_, i64>(0)?.cast_unsigned(),
                    namespaces: row.get(1)?,
                },
                row.get::<_, u32>(2)?,
            ))
        };
        let removals = self
            .connect()
            .and_then(|connection| connection.pragma_query_value(None, "user_version", |row| row.get(0)));
        self.removals = removals.map_err(|error| self.error(error))?;
        let query = "SELECT position, namespaces, checksum FROM checkpoint";
        let row = self
            .connect()
            .and_then(|connection| connection.query_row(query, [], read).optional());
        match row.map_err(|error| self.error(error))? {
            Some((checkpoint, checksum)) if checkpoint.checksum() == checksum => Ok(Some(checkpoint)),
            Some(_) => Err(self.damaged("the checkpoint fails its checksum")),
            None => Ok(None),
        }
    }

    /// Records a checkpoint, with the rows that wait for it.
    pub fn save(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let blob = |(blobref, value): (&Blobref, &StoredValue)| Ok((blobref.digest().to_vec(), encode_parts(value)?));
        let blobs = self.blobs.iter().map(blob).collect::<Result<_, Error>>()?;
        let digests = self
            .digests
            .iter()
            .map(|(subject, blobref)| (subject.to_bytes(), blobref.digest().to_vec()));
        let tables = [("blob", blobs), ("hashed", digests.collect())];
        let removals = self.removals;
        let saved = self
            .connect()
            .and_then(|connection| write(connection, checkpoint, removals, tables));
        saved.map_err(|error| self.error(error))?;
        self.blobs = FxHashMap::default();
        self.digests = FxHashMap::default();
        Ok(())
    }

    pub fn waiting_rows(&self) -> usize {
        self.blobs.len() + self.digests.len()
    }

    pub fn blob(&self, blobref: Blobref) -> Result<Option<StoredValue>, Error> {
        if let Some(value) = self.blobs.get(&blobref) {
            return Ok(Some(value.clone()));
        }
        let parts = self.select("SELECT parts FROM blob WHERE digest = ?", blobref.digest())?;
        parts
            .map(|parts| StoredValue::unpack(&mut Unpacker::new(&parts)).map_err(|cause| self.damaged(cause)))
            .transpose()
    }

    pub fn digest(&self, subject: DigestKey) -> Result<Option<Blobref>, Error> {
        if let Some(blobref) = self.digests.get(&subject) {
            return Ok(Some(*blobref));
        }
        let digest = self.select("SELECT digest FROM hashed WHERE subject = ?", &subject.to_bytes())?;
        Ok(digest.and_then(|digest| Blobref::from_digest(&digest)))
    }

    /// Has SQLite check the structure of the database.
    pub fn check(&self) -> Result<(), Error> {
        let Some(connection) = &self.connection else {
            return Ok(());
        };
        let verdict = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0));
        match verdict.map_err(|error| self.error(error))?.as_str() {
            "ok" => Ok(()),
            fault => Err(self.damaged(fault.replace('\n', " "))),
        }
    }

    fn connect(&mut self) -> rusqlite::Result<&mut Connection> {
        let open = || {
            self.disk
                .database(&self.name)
                .and_then(|new| new.execute_batch(SETUP).map(|()| new))
        };
        let connection = self.connection.take().map_or_else(open, Ok)?;
        Ok(self.connection.insert(connection))
    }

    fn select(&self, query: &str, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let Some(connection) = &self.connection else {
            return Ok(None);
        };
        let row = connection
            .prepare_cached(query)
            .and_then(|mut query| query.query_row([key], |row| row.get(0)));
        row.optional().map_err(|error| self.error(error))
    }

    fn error(&self, error: rusqlite::Error) -> Error {
        match error.sqlite_error_code() {
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => self.damaged(error),
            Some(ErrorCode::DiskFull) => Error::from(Errno::ENOSPC).context(&self.name),
            Some(_) => Error::new(Errno::EIO, error).context(&self.name),
        }
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        log::damaged(format_args!("{}: {cause}", self.name))
    }
}

/// The encoding of a value that holds no runs.
pub(crate) fn encode_parts(value: &StoredValue) -> Result<Vec<u8>, Error> {
    let mut out = Vec::new();
    Encoder {
        placer: &mut Verbatim,
        out: &mut out,
    }
    .parts(&value.0)
    .map(|()| out)
}

type Rows = Vec<(Vec<u8>, Vec<u8>)>;

fn write(
    connection: &mut Connection,
    checkpoint: &Checkpoint,
    removals: i32,
    tables: [(&str, Rows); 2],
) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    for (table, mut rows) in tables {
        rows.sort_unstable();
        let mut insert = transaction.prepare(&format!("REPLACE INTO {table} VALUES (?, ?)"))?;
        for row in rows {
            insert.execute(row)?;
        }
    }
    let row = (
        checkpoint.position.cast_signed(),
        &checkpoint.namespaces,
        checkpoint.checksum(),
    );
    transaction.execute("REPLACE INTO checkpoint VALUES (0, ?, ?, ?)", row)?;
    transaction.pragma_update(None, "user_version", removals)?;
    transaction.commit()
}
