// SPDX-License-Identifier: MPL-2.0
//! Reading a user's file whole, up to a limit, so that a device or a stray core dump is refused before it fills the
//! memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

/// The most that is read of a file that people write, or that travels with a job.
pub const MAX_BYTES: u64 = 64 << 20;

/// Reads a file of up to [`MAX_BYTES`].
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    read_from(File::open(path)?)
}

/// Reads up to [`MAX_BYTES`] to their end.
pub fn read_from(source: impl Read) -> io::Result<Vec<u8>> {
    read_within(source, MAX_BYTES)
}

/// Reads up to `limit` bytes to their end. The limit is a whole number of MiB.
pub fn read_within(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it is larger than {} MiB", limit >> 20),
        ));
    }
    Ok(bytes)
}

/// Reads text of any length as UTF-8. A byte order mark is dropped, and after that of UTF-16 the text is converted.
pub fn text_stream(source: impl Read) -> impl BufRead {
    let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(source);
    BufReader::with_capacity(1 << 16, decoded)
}
