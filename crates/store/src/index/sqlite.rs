// SPDX-License-Identifier: MPL-2.0
//! The job index in a SQLite file, which is not made until there is a job to put in it.
//!
//! Rows are stored in the order in which they are listed, so the latest jobs cost the same however many there are.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::JobResult;
use ferroflux_wire::proto::job_list::JobInfo;
use rusqlite::{Connection, ErrorCode, Row, params};

use super::{IndexError, IndexPosition, IndexQuery, JobIndex, ResultVisitor, result_of};
use crate::disk::{Durability, open_database};

/// Raised with any change to the schema.
const SCHEMA_VERSION: u32 = 1;
/// The file's `user_version`.
const VERSION: u32 = SCHEMA_VERSION << 16 | JobInfo::RECORD_VERSION;

/// The index by user also answers a survey, which then reads no record.
const SCHEMA: &str = "
    CREATE TABLE jobs (
        ended INTEGER NOT NULL, id INTEGER NOT NULL, userid INTEGER NOT NULL, result INTEGER NOT NULL, queue TEXT,
        record BLOB NOT NULL, PRIMARY KEY (ended, id)
    ) WITHOUT ROWID;
    CREATE UNIQUE INDEX jobs_by_id ON jobs (id);
    CREATE INDEX jobs_by_user ON jobs (userid, ended, id, result, queue);";

const LATEST: &str = "SELECT record FROM jobs
    WHERE (ended, id) < (?1, ?2) AND ended > ?3 AND result & ?4 AND ?6 IS NULL ORDER BY ended DESC, id DESC LIMIT ?5";
const LATEST_OF_USER: &str = "SELECT record FROM jobs INDEXED BY jobs_by_user
    WHERE (ended, id) < (?1, ?2) AND ended > ?3 AND result & ?4 AND userid = ?6 ORDER BY ended DESC, id DESC LIMIT ?5";

/// A [`JobIndex`] on disk.
pub struct SqliteIndex {
    path: PathBuf,
    survives_power_cuts: bool,
    connection: Option<Connection>,
}

impl SqliteIndex {
    /// The index at `path`, which is not touched yet. With `survives_power_cuts` the file stays whole through one,
    /// though it may lose its latest jobs; without, it is never synced.
    pub fn new(path: PathBuf, survives_power_cuts: bool) -> Self {
        SqliteIndex {
            path,
            survives_power_cuts,
            connection: None,
        }
    }

    /// The connection, unless there is no file yet.
    fn existing(&mut self) -> Result<Option<&mut Connection>, IndexError> {
        if self.connection.is_some() || self.path.exists() {
            self.created().map(Some)
        } else {
            Ok(None)
        }
    }

    fn created(&mut self) -> Result<&mut Connection, IndexError> {
        let connection = self.connection.take().map_or_else(|| self.open(), Ok)?;
        Ok(self.connection.insert(connection))
    }

    fn open(&mut self) -> Result<Connection, IndexError> {
        // Guests may be able to enter the directory. SQLite gives its other files the mode of this one, and reports a
        // file that cannot be made.
        let file = fs::File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&self.path);
        let _ = file.and_then(|file| file.set_permissions(fs::Permissions::from_mode(0o600)));
        let (durability, journal, sync) = if self.survives_power_cuts {
            (Durability::Synced, "WAL", "NORMAL")
        } else {
            (Durability::Unsynced, "MEMORY", "OFF")
        };
        let connection = open_database(&self.path, durability)?;
        connection.execute_batch(&format!(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = {sync}; PRAGMA auto_vacuum = FULL;
             PRAGMA journal_mode = {journal}; PRAGMA journal_size_limit = 4194304;"
        ))?;
        match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            VERSION => {}
            0 => connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;"))?,
            // Another release wrote it. An empty index takes its place, and job-list fills that from the jobs' records.
            _ => {
                drop(connection);
                self.clear()?;
                return self.open();
            }
        }
        Ok(connection)
    }
}

impl JobIndex for SqliteIndex {
    fn insert(&mut self, jobs: &mut dyn Iterator<Item = &JobInfo>) -> Result<(), IndexError> {
        let transaction = self.created()?.transaction()?;
        let mut insert = transaction.prepare_cached("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)")?;
        let mut record = Vec::new();
        for job in jobs {
            record.clear();
            job.write_record(&mut record);
            let (ended, result) = (time_column(IndexPosition::of(job).ended), u32::from(result_of(job)));
            insert.execute(params![
                ended,
                id_column(job.id),
                job.userid.0,
                result,
                job.queue,
                record
            ])?;
        }
        drop(insert);
        Ok(transaction.commit()?)
    }

    fn remove(&mut self, ids: &[JobId]) -> Result<(), IndexError> {
        let Some(connection) = self.existing()? else {
            return Ok(());
        };
        let transaction = connection.transaction()?;
        let mut delete = transaction.prepare_cached("DELETE FROM jobs WHERE id = ?")?;
        for &id in ids {
            delete.execute([id_column(id)])?;
        }
        drop(delete);
        Ok(transaction.commit()?)
    }

    fn clear(&mut self) -> Result<(), IndexError> {
        self.connection = None;
        for suffix in ["-wal", "-journal", ""] {
            let mut path = self.path.clone().into_os_string();
            path.push(suffix);
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(IndexError::Unavailable(format!("{}: {error}", path.display())));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn get(&mut self, id: JobId) -> Result<Option<JobInfo>, IndexError> {
        let Some(connection) = self.existing()? else {
            return Ok(None);
        };
        let mut select = connection.prepare_cached("SELECT record FROM jobs WHERE id = ?")?;
        select.query_and_then([id_column(id)], read_job)?.next().transpose()
    }

    fn latest(&mut self, query: &IndexQuery) -> Result<Vec<JobInfo>, IndexError> {
        let Some(connection) = self.existing()? else {
            return Ok(Vec::new());
        };
        let mut select = connection.prepare_cached(if query.userid.is_some() { LATEST_OF_USER } else { LATEST })?;
        let parameters = params![
            time_column(query.before.ended),
            id_column(query.before.id),
            time_column(query.since),
            query.results.0,
            i64::try_from(query.limit).unwrap_or(i64::MAX),
            query.userid.map(|userid| userid.0),
        ];
        select.query_and_then(parameters, read_job)?.collect()
    }

    fn for_each_result(&mut self, visitor: ResultVisitor<'_>) -> Result<(), IndexError> {
        let Some(connection) = self.existing()? else {
            return Ok(());
        };
        let mut select = connection.prepare("SELECT id, queue, result FROM jobs")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let queue = row.get_ref(1)?.as_str_or_null().map_err(damaged)?;
            let result = JobResult::try_from(row.get::<_, u32>(2)?).map_err(damaged)?;
            visitor(JobId(row.get::<_, i64>(0)?.cast_unsigned() ^ SIGN_BIT), queue, result);
        }
        Ok(())
    }
}

const SIGN_BIT: u64 = 1 << 63;

/// SQLite's integers are signed. This keeps the order of ids.
fn id_column(id: JobId) -> i64 {
    (id.0 ^ SIGN_BIT).cast_signed()
}

fn time_column(time: Timestamp) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

fn read_job(row: &Row<'_>) -> Result<JobInfo, IndexError> {
    let mut record = row.get_ref(0)?.as_blob().map_err(damaged)?;
    JobInfo::read_record(&mut record).ok_or_else(|| damaged("a job's record can't be read"))
}

fn damaged(cause: impl ToString) -> IndexError {
    IndexError::Damaged(cause.to_string())
}

impl From<rusqlite::Error> for IndexError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // `Unknown` is SQLite's plain error, as for a missing table; no code at all is a value of the wrong type.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) | None => damaged(error),
            Some(_) => IndexError::Unavailable(error.to_string()),
        }
    }
}
