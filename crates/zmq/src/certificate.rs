// SPDX-License-Identifier: MPL-2.0
//! The certificate file of `flux keygen`: a key pair and notes on it, in the subset of ZPL that flux-core reads.
//!
//! ```text
//! metadata
//!     name = "cluster"
//! curve
//!     public-key = "..."
//!     secret-key = "..."
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::{KeyError, KeyPair, PublicKey};

/// Far more than any certificate holds.
const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Certificate {
    keys: KeyPair,
    metadata: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("certificate {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error("certificate {} is open to other users (mode {mode:04o}); close it with `chmod 600`", path.display())]
    Exposed { path: PathBuf, mode: u32 },
    #[error("certificate {}: {reason}; `flux keygen` makes a new one", path.display())]
    Malformed { path: PathBuf, reason: String },
    #[error("certificate metadata {0:?}: a name takes letters, digits and $-_@.&+/, and a value no quote or newline")]
    Metadata(String),
}

impl Certificate {
    pub fn new(keys: KeyPair) -> Self {
        Self {
            keys,
            metadata: BTreeMap::new(),
        }
    }

    pub fn keys(&self) -> &KeyPair {
        &self.keys
    }

    pub fn metadata(&self, name: &str) -> Option<&str> {
        self.metadata.get(name).map(String::as_str)
    }

    pub fn set_metadata(&mut self, name: &str, value: &str) -> Result<(), CertificateError> {
        if !is_name(name) || value.contains(|c: char| c == '"' || c.is_control()) {
            return Err(CertificateError::Metadata(format!("{name}={value}")));
        }
        self.metadata.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    /// Reads a certificate, and refuses one that its group or others may read or write.
    pub fn load(path: &Path) -> Result<Self, CertificateError> {
        let io = |error| CertificateError::Io {
            path: path.to_owned(),
            error,
        };
        let malformed = |reason| CertificateError::Malformed {
            path: path.to_owned(),
            reason,
        };
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(io)?;
        let status = file.metadata().map_err(io)?;
        if !status.is_file() {
            return Err(io(io::Error::other("not a regular file")));
        }
        let mode = status.permissions().mode() & 0o7777;
        if mode & 0o066 != 0 {
            return Err(CertificateError::Exposed {
                path: path.to_owned(),
                mode,
            });
        }
        let mut bytes = Vec::new();
        file.take(MAX_FILE_SIZE).read_to_end(&mut bytes).map_err(io)?;
        parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(malformed)
    }

    /// Writes the certificate to a new file that only its owner can read. An existing file is an error, and is kept.
    pub fn create(&self, path: &Path) -> Result<(), CertificateError> {
        let io = |error| CertificateError::Io {
            path: path.to_owned(),
            error,
        };
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
            .map_err(io)?;
        file.write_all(self.to_text().as_bytes())
            .and_then(|()| file.sync_all())
            .map_err(|error| {
                let _ = fs::remove_file(path);
                io(error)
            })
    }

    fn to_text(&self) -> String {
        let entry = |name: &str, value: &str| format!("    {name} = \"{value}\"\n");
        let mut text = "# A ZeroMQ CURVE certificate with its secret key. Keep it private.\n\nmetadata\n".to_owned();
        text.extend(self.metadata.iter().map(|(name, value)| entry(name, value)));
        text += "curve\n";
        text += &entry("public-key", &self.keys.public().to_string());
        text += &entry("secret-key", &self.keys.secret().to_z85());
        text
    }
}

fn is_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "$-_@.&+/".contains(c))
}

/// Errors name a line but never quote it, since it may hold the secret key.
fn parse(text: &str) -> Result<Certificate, String> {
    let (mut metadata, mut curve) = (BTreeMap::new(), BTreeMap::new());
    let mut section = None;
    for (number, line) in (1..).zip(text.lines()) {
        match line.trim() {
            line if line.is_empty() || line.starts_with('#') => {}
            "metadata" => section = Some(&mut metadata),
            "curve" => section = Some(&mut curve),
            line => {
                let (name, value) = entry(line).ok_or(format!("line {number} is not a section or NAME = \"VALUE\""))?;
                let section = section
                    .as_mut()
                    .ok_or(format!("line {number} comes before any section"))?;
                if section.insert(name.to_owned(), value.to_owned()).is_some() {
                    return Err(format!("line {number} sets {name} again"));
                }
            }
        }
    }
    let public: PublicKey = key(&curve, "public-key")?;
    let keys = KeyPair::from_secret(key(&curve, "secret-key")?).map_err(|error| format!("secret-key: {error}"))?;
    if keys.public() != public {
        return Err("public-key does not belong to secret-key".to_owned());
    }
    Ok(Certificate { keys, metadata })
}

fn entry(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let value = value.trim_start().strip_prefix('"')?.strip_suffix('"')?;
    Some((name.trim_end(), value)).filter(|(name, _)| !name.is_empty())
}

fn key<K: FromStr<Err = KeyError>>(curve: &BTreeMap<String, String>, name: &str) -> Result<K, String> {
    let text = curve.get(name).ok_or(format!("it has no {name} in a curve section"))?;
    text.parse().map_err(|error| format!("{name}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The client's test keys from zmq_curve(7).
    const PUBLIC: &str = "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID";
    const SECRET: &str = "D:)Q[IlAW!ahhC2ac:9*A}h:p?([4%wOTJ%JR%cs";

    fn text(public: &str, secret: &str) -> String {
        format!(
            "# note\n\nmetadata\n    name = \"a b\"\ncurve\n    public-key = \"{public}\"\n    secret-key = \"{secret}\"\n"
        )
    }

    #[test]
    fn reads_the_form_that_flux_core_writes() {
        for text in [text(PUBLIC, SECRET), text(PUBLIC, SECRET).replace('\n', "\r\n")] {
            let certificate = parse(&text).unwrap();
            assert_eq!(certificate.keys().public().to_string(), PUBLIC);
            assert_eq!(certificate.metadata("name"), Some("a b"));
            assert!(!format!("{certificate:?}").contains(SECRET));
        }
    }

    #[test]
    fn says_what_is_wrong_without_showing_the_secret() {
        let good = text(PUBLIC, SECRET);
        for (text, reason) in [
            (String::new(), "it has no public-key in a curve section"),
            (
                text(PUBLIC, &SECRET[1..]),
                "secret-key: a key must be 40 characters of Z85",
            ),
            (text(SECRET, PUBLIC), "public-key does not belong to secret-key"),
            (
                good[..good.len() - 2].to_owned(),
                "line 7 is not a section or NAME = \"VALUE\"",
            ),
            (good.replace("metadata\n", ""), "line 3 comes before any section"),
            (good.repeat(2), "line 11 sets name again"),
        ] {
            assert_eq!(parse(&text).unwrap_err(), reason);
        }
    }

    #[test]
    fn a_file_is_private_and_never_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("cert");
        let mut certificate = Certificate::new(KeyPair::generate().unwrap());
        certificate.set_metadata("keygen.time", "now = #1").unwrap();
        assert!(certificate.set_metadata("name", "a\"\ncurve").is_err());
        certificate.create(&path).unwrap();
        assert!(Certificate::new(KeyPair::generate().unwrap()).create(&path).is_err());

        let loaded = Certificate::load(&path).unwrap();
        assert_eq!(loaded.keys().public(), certificate.keys().public());
        assert_eq!(loaded.metadata, certificate.metadata);

        for mode in [0o640, 0o604, 0o620] {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            assert!(matches!(
                Certificate::load(&path),
                Err(CertificateError::Exposed { .. })
            ));
        }
    }
}
