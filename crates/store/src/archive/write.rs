// SPDX-License-Identifier: MPL-2.0
//! Writes a dump.

use std::fs::{self, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bytes::{Buf, Bytes};
use ferroflux_format::Timestamp;
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{ExportedItem, Symlink};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use super::{DumpSource, EXACT_KEY, EXACT_LINK};

const BUFFER_SIZE: usize = 1 << 16;

/// The result of dumping one key.
#[derive(Clone, Copy, Debug)]
pub enum DumpProgress<'a> {
    /// It is in the archive.
    Dumped(&'a str),
    /// It cannot be read, for this reason. It is left out, unless the callback fails.
    Unreadable(&'a str, &'a str),
}

/// A dump that is about to be written.
pub struct Dump<'a> {
    /// The snapshot.
    pub items: &'a mut dyn Iterator<Item = Result<ExportedItem, Error>>,
    /// The state of the instance that the snapshot is taken from.
    pub source: DumpSource,
    /// The time that its members get.
    pub time: Timestamp,
    /// Called for each key.
    pub progress: &'a mut dyn FnMut(DumpProgress) -> Result<(), Error>,
}

impl Dump<'_> {
    /// Checks the name and the directory of a dump in advance. The dump itself is saved when the instance ends, which
    /// is too late to correct them.
    pub fn check_path(path: &Path) -> Result<(), Error> {
        Dump::is_compressed(path)?;
        let directory = std::path::absolute(path)?.with_file_name(".");
        let access = rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK);
        access.map_err(|errno| Error::from(io::Error::from(errno)).context(path.display()))
    }

    /// Whether the name of an archive asks for gzip. Any other format than tar is refused.
    fn is_compressed(path: &Path) -> Result<bool, Error> {
        let name = path.as_os_str().as_encoded_bytes();
        if name.ends_with(b".tgz") || name.ends_with(b".tar.gz") {
            Ok(true)
        } else if name.ends_with(b".tar") {
            Ok(false)
        } else {
            Err(Error::invalid(format_args!(
                "{}: the name must end in .tar, .tgz or .tar.gz",
                path.display()
            )))
        }
    }

    /// Writes a file, which appears only once it is whole and synced.
    pub fn save(self, path: &Path) -> Result<(), Error> {
        let (is_compressed, draft) = (Dump::is_compressed(path)?, path.with_added_extension("part"));
        let write = || {
            let file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            if is_compressed {
                let mut encoder = GzEncoder::new(&file, Compression::fast());
                self.write(&mut encoder)?;
                encoder.finish()?;
            } else {
                self.write(&mut &file)?;
            }
            file.sync_all()?;
            fs::rename(&draft, path)?;
            Ok(fs::File::open(std::path::absolute(path)?.with_file_name("."))?.sync_all()?)
        };
        write().map_err(|error: Error| {
            let _ = fs::remove_file(&draft);
            error.context(path.display())
        })
    }

    /// Writes a plain tar stream. After an error it lacks its end, so that no restore takes it for whole.
    pub fn write(mut self, out: &mut dyn Write) -> Result<(), Error> {
        let mut builder = Builder::new(Discardable(Some(BufWriter::with_capacity(BUFFER_SIZE, out))));
        if let Err(error) = self.write_members(&mut builder) {
            builder.get_mut().0 = None;
            return Err(error);
        }
        Ok(builder.into_inner()?.flush()?)
    }

    fn write_members(&mut self, builder: &mut Builder<impl Write>) -> Result<(), Error> {
        let mut template = Header::new_gnu();
        template.set_mode(0o644);
        template.set_mtime(self.time.as_secs_f64() as u64);
        template.set_uid(rustix::process::getuid().as_raw().into());
        template.set_gid(rustix::process::getgid().as_raw().into());
        append_comment(builder, self.source.name())?;
        while let Some(item) = self.items.next().transpose()? {
            let mut header = template.clone();
            let key = match item {
                ExportedItem::Value(key, size) => {
                    header.set_entry_type(EntryType::Regular);
                    header.set_size(size);
                    builder.append_pax_extensions(exact_key(&key))?;
                    let bytes = ValueBytes {
                        items: self.items,
                        chunk: Bytes::new(),
                    };
                    builder.append_data(&mut header, member_path(&key), bytes.take(size))?;
                    key
                }
                ExportedItem::Symlink(key, link) => append_link(builder, header, &key, &link).map(|()| key)?,
                ExportedItem::Unreadable(key, cause) => {
                    (self.progress)(DumpProgress::Unreadable(&key, &cause))?;
                    continue;
                }
                ExportedItem::Bytes(_) => return Err(Error::protocol("a value is longer than was announced")),
            };
            (self.progress)(DumpProgress::Dumped(&key))?;
        }
        Ok(())
    }
}

/// Writes a global pax header, which is no member and which `tar` does not list.
fn append_comment(builder: &mut Builder<impl Write>, text: &str) -> io::Result<()> {
    // A record begins with its own length, which has two digits here.
    let record = format!(" comment={text}\n");
    let record = format!("{}{record}", record.len() + 2);
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::XGlobalHeader);
    header.set_mode(0o644);
    header.set_size(record.len() as u64);
    builder.append_data(&mut header, "pax_global_header", record.as_bytes())
}

fn member_path(key: &str) -> String {
    key.replace('/', "%2F").replace('.', "/")
}

fn exact_key(key: &str) -> Option<(&'static str, &[u8])> {
    key.contains('/').then_some((EXACT_KEY, key.as_bytes()))
}

fn append_link(builder: &mut Builder<impl Write>, mut header: Header, key: &str, link: &Symlink) -> io::Result<()> {
    let (target, exact) = (link.to_string(), serde_json::to_vec(link)?);
    let is_plain = !target.is_empty() && !target.contains('/') && super::read::parse_link(&target) == *link;
    builder.append_pax_extensions(
        exact_key(key)
            .into_iter()
            .chain((!is_plain).then_some((EXACT_LINK, &*exact))),
    )?;
    header.set_entry_type(EntryType::Symlink);
    header.set_size(0);
    builder.append_link(
        &mut header,
        member_path(key),
        if target.is_empty() { "." } else { &target },
    )
}

/// The bytes of the value that was announced last.
struct ValueBytes<'a> {
    items: &'a mut dyn Iterator<Item = Result<ExportedItem, Error>>,
    chunk: Bytes,
}

impl Read for ValueBytes<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self.items.next().transpose().map_err(io::Error::other)? {
                Some(ExportedItem::Bytes(chunk)) => self.chunk = chunk,
                _ => return Err(io::Error::other("a value is shorter than was announced")),
            }
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

/// A writer that discards its input once it is set to `None`. A [`Builder`] writes the end of the archive when it is
/// dropped, which would make a failed dump look complete.
struct Discardable<W>(Option<W>);

impl<W: Write> Write for Discardable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().map_or(Ok(bytes.len()), |out| out.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush)
    }
}
