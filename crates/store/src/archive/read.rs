// SPDX-License-Identifier: MPL-2.0
//! Reads a dump into a namespace.
//!
//! The caller restores into a namespace of its own and moves that into place at the end. So a damaged archive changes
//! nothing, and no link in an archive can lead a later member anywhere else.

use std::io::{self, BufRead, BufReader, Read};
use std::mem;

use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{Key, Op, Symlink};
use flate2::bufread::MultiGzDecoder;
use tar::{Archive, Entry, EntryType};

use super::{DumpSource, EXACT_KEY, EXACT_LINK};

/// A transaction is committed when it has this many bytes. Each key counts as `KEY_COST` more.
const BATCH_SIZE: usize = 1 << 22;
const KEY_COST: usize = 512;

/// A longer global header is not ours, and is not read into memory.
const MAX_COMMENT: u64 = 512;

/// A longer value is written as several appends.
const WRITE_SIZE: u64 = 1 << 26;

/// The most zeros that may follow an archive. `tar` pads one to a whole record, which is far smaller.
const MAX_PADDING: u64 = 16 << 20;

/// The first bytes of formats that flux-core may write, and we do not read.
const FOREIGN_FORMATS: [(&[u8], &str); 5] = [
    (b"BZh9", "bzip2"),
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"PK\x03\x04", "zip"),
    (b"07070", "cpio"),
];

/// The result of restoring one member of an archive.
#[derive(Clone, Copy, Debug)]
pub enum Member<'a> {
    /// It is restored to this key.
    Restored(&'a str),
    /// It has this key and size, and is over the limit.
    Skipped(&'a str, u64),
}

/// A restore that is about to be made.
pub struct Restore<'a> {
    /// The namespace that takes the keys. It must exist.
    pub namespace: &'a str,
    /// Larger values are left out.
    pub size_limit: u64,
    /// Commits a transaction.
    pub commit: &'a mut dyn FnMut(Vec<Op>) -> Result<(), Error>,
    /// Called for each member.
    pub progress: &'a mut dyn FnMut(Member),
}

#[derive(Default)]
struct PendingOps {
    ops: Vec<Op>,
    size: usize,
}

impl Restore<'_> {
    /// Reads a tar stream to its end, with or without gzip, and gives what it was taken from.
    pub fn read(mut self, input: impl Read) -> Result<DumpSource, Error> {
        let mut archive = Archive::new(EofTracker {
            input: decompress(input)?,
            has_ended: false,
        });
        let mut batch = PendingOps::default();
        let (mut source, mut is_empty) = (DumpSource::Unknown, true);
        for entry in archive.entries().map_err(damaged)? {
            let mut entry = entry.map_err(damaged)?;
            is_empty = false;
            if entry.header().entry_type() != EntryType::XGlobalHeader {
                self.member(entry, &mut batch)?;
            } else if entry.size() <= MAX_COMMENT
                && let Some(comment) = extension(&mut entry, "comment")?
            {
                source = DumpSource::named(comment.as_bytes());
            }
        }
        let mut rest = archive.into_inner();
        if rest.has_ended {
            return Err(damaged("it is cut short"));
        }
        // Reading to the end makes gzip verify its checksum. It also finds members after a header that damage has
        // zeroed, which `tar` takes for the end of the archive.
        let mut padding = Vec::new();
        (&mut rest.input)
            .take(MAX_PADDING + 1)
            .read_to_end(&mut padding)
            .map_err(damaged)?;
        if padding.len() as u64 > MAX_PADDING || padding.iter().any(|&byte| byte != 0) {
            return Err(damaged("there is more after its end"));
        }
        // A crash can leave a file of zeros, and to restore that would empty the store.
        if is_empty {
            return Err(damaged("it holds only zeros"));
        }
        (self.commit)(batch.ops)?;
        Ok(source)
    }

    fn member(&mut self, mut entry: Entry<impl Read>, batch: &mut PendingOps) -> Result<(), Error> {
        let kind = entry.header().entry_type();
        if kind == EntryType::Directory {
            return Ok(());
        }
        let path = extension(&mut entry, EXACT_KEY)?.map_or_else(|| key_of(&entry.path_bytes()), Ok)?;
        let (key, size) = (Key::new(self.namespace.to_owned(), path), entry.size());
        match kind {
            EntryType::Regular if size > self.size_limit => {
                (self.progress)(Member::Skipped(&key.path, size));
                return Ok(());
            }
            EntryType::Regular => self.value(&mut entry, &key, batch)?,
            EntryType::Symlink => {
                let link = match extension(&mut entry, EXACT_LINK)? {
                    Some(exact) => serde_json::from_str(&exact).map_err(damaged)?,
                    None => parse_link(text(&entry.link_name_bytes().unwrap_or_default())?),
                };
                self.add(Op::Symlink(key.clone(), link), 0, batch)?;
            }
            _ => {
                return Err(Error::invalid(format_args!(
                    "{} is neither a file nor a symbolic link",
                    key.path
                )));
            }
        }
        (self.progress)(Member::Restored(&key.path));
        Ok(())
    }

    fn value(&mut self, entry: &mut Entry<impl Read>, key: &Key, batch: &mut PendingOps) -> Result<(), Error> {
        for offset in (0..entry.size().max(1)).step_by(WRITE_SIZE as usize) {
            let mut bytes = vec![0; (entry.size() - offset).min(WRITE_SIZE) as usize];
            entry
                .read_exact(&mut bytes)
                .map_err(|cause| damaged(format_args!("{}: {cause}", key.path)))?;
            let size = bytes.len();
            let write = if offset == 0 { Op::Put } else { Op::Append };
            self.add(write(key.clone(), bytes.into()), size, batch)?;
        }
        Ok(())
    }

    fn add(&mut self, op: Op, size: usize, batch: &mut PendingOps) -> Result<(), Error> {
        batch.ops.push(op);
        batch.size += size + KEY_COST;
        if batch.size >= BATCH_SIZE {
            (self.commit)(mem::take(batch).ops)
        } else {
            Ok(())
        }
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!(
        "the archive is damaged, or is not one: {:.200}",
        cause.to_string()
    ))
}

fn decompress<'a>(mut input: impl Read + 'a) -> Result<Box<dyn BufRead + 'a>, Error> {
    let mut start = Vec::new();
    input.by_ref().take(512).read_to_end(&mut start)?;
    let is_tar = start.get(257..262) == Some(b"ustar");
    if let Some((_, name)) = FOREIGN_FORMATS
        .iter()
        .find(|(magic, _)| !is_tar && start.starts_with(magic))
    {
        return Err(Error::invalid(format_args!(
            "the archive is in {name} format; only tar and gzip can be read"
        )));
    }
    let is_gzip = !is_tar && start.starts_with(b"\x1f\x8b");
    let input = BufReader::new(io::Cursor::new(start).chain(input));
    Ok(if is_gzip {
        Box::new(BufReader::new(MultiGzDecoder::new(input)))
    } else {
        Box::new(input)
    })
}

fn text(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(|_| Error::invalid(format_args!("the name {} is not UTF-8", bytes.escape_ascii())))
}

fn extension(entry: &mut Entry<impl Read>, name: &str) -> Result<Option<String>, Error> {
    let mut extensions = entry.pax_extensions().map_err(damaged)?.into_iter().flatten().flatten();
    let found = extensions.find(|extension| extension.key_bytes() == name.as_bytes());
    found
        .map(|extension| text(extension.value_bytes()).map(str::to_owned))
        .transpose()
}

fn key_of(path: &[u8]) -> Result<String, Error> {
    let path = text(path)?;
    if path.split('/').any(|name| name == "..") {
        return Err(Error::invalid(format_args!(
            "{path}: a name in an archive cannot lead upward"
        )));
    }
    Ok(crate::normalize(&path.replace('/', "."))?.into_owned())
}

pub(super) fn parse_link(text: &str) -> Symlink {
    let (namespace, target) = text
        .split_once("::")
        .map_or((None, text), |(name, target)| (Some(name), target));
    Symlink {
        namespace: namespace.map(str::to_owned),
        target: target.to_owned(),
    }
}

/// Records whether its input has ended. `tar` can't tell a truncated archive from a complete one by itself.
struct EofTracker<R> {
    input: R,
    has_ended: bool,
}

impl<R: Read> Read for EofTracker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.has_ended |= count == 0 && !buffer.is_empty();
        Ok(count)
    }
}
