// SPDX-License-Identifier: MPL-2.0
//! Reading the files that describe a machine: R, JGF and hwloc XML.
//!
//! JGF can run to hundreds of megabytes, so JSON is held in memory only if it is short.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ferroflux_format::{json, text};
use ferroflux_resource::Topology;
use serde::de::DeserializeOwned;
use serde_json::Deserializer;

/// Up to this many bytes, an error gives the path of the field beside its line and column.
const SHORT: usize = 8 << 20;

/// Why a description could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(String);

fn failure(cause: impl Display) -> ReadError {
    ReadError(cause.to_string())
}

fn at(path: &Path, cause: impl Display) -> ReadError {
    failure(format_args!("{}: {cause}", path.display()))
}

/// Reads JSON documents that follow one another.
pub fn read_documents<T: DeserializeOwned>(mut source: impl Read) -> Result<Vec<T>, ReadError> {
    let mut head = Vec::new();
    source
        .by_ref()
        .take(SHORT as u64)
        .read_to_end(&mut head)
        .map_err(failure)?;
    if head.len() == SHORT {
        let documents = Deserializer::from_reader(crate::input::text_stream(head.chain(source))).into_iter();
        return documents.collect::<Result<_, _>>().map_err(failure);
    }
    let bytes = text::normalize(&head).map_err(failure)?;
    let mut stream = Deserializer::from_slice(&bytes).into_iter();
    let mut documents = Vec::new();
    loop {
        let start = stream.byte_offset();
        match stream.next() {
            Some(Ok(document)) => documents.push(document),
            Some(Err(error)) => {
                let path = json::parse::<T>(&bytes[start..])
                    .err()
                    .map(|located| located.path)
                    .unwrap_or_default();
                let place = [
                    (!documents.is_empty()).then(|| format!("document {}", documents.len() + 1)),
                    Some(path),
                ];
                let words = place
                    .into_iter()
                    .flatten()
                    .filter(|words| !words.is_empty())
                    .chain([error.to_string()]);
                return Err(ReadError(words.collect::<Vec<_>>().join(": ")));
            }
            None => return Ok(documents),
        }
    }
}

/// Reads a file of one JSON document.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ReadError> {
    let file = File::open(path).map_err(|error| at(path, error))?;
    match <[T; 1]>::try_from(read_documents(file).map_err(|error| at(path, error))?) {
        Ok([document]) => Ok(document),
        Err(documents) => Err(at(
            path,
            format_args!("expected one JSON document, found {}", documents.len()),
        )),
    }
}

/// Reads a file of hwloc XML.
pub fn read_hwloc(path: &Path) -> Result<Topology, ReadError> {
    let bytes = crate::input::read(path).map_err(|error| at(path, error))?;
    Topology::from_hwloc(&text::decode(&bytes).map_err(|error| at(path, error))?).map_err(|error| at(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_input_reads_as_short_input_does() {
        for padding in [1, SHORT] {
            let text = format!("\u{feff}[1]\r\n{}[2]", " ".repeat(padding));
            assert_eq!(read_documents::<Vec<u8>>(text.as_bytes()).unwrap(), [[1], [2]]);
            let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert_eq!(read_documents::<Vec<u8>>(&utf16[..]).unwrap(), [[1], [2]]);
            let error = read_documents::<Vec<u8>>(format!("{text}\n[3, -4]").as_bytes())
                .unwrap_err()
                .to_string();
            assert!(error.contains("`-4`, expected u8 at line 3"), "{error}");
            assert_eq!(error.starts_with("document 3: [1]: "), padding == 1, "{error}");
        }
    }
}
