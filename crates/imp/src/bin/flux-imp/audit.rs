// SPDX-License-Identifier: MPL-2.0
//! The audit trail: one line of JSON for each request, granted or refused. Without its line nothing is granted.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ferroflux_format::UserId;
use ferroflux_sign::site;
use serde_json::{Map, Value};

use crate::{Result, print_error};

const SYSLOG: &str = "/dev/log";
/// The facility `authpriv` at the level `notice`.
const PRIORITY: u8 = 10 << 3 | 5;
const SYSLOG_TIMEOUT: Duration = Duration::from_secs(10);
/// Some values are the caller's text.
const LONGEST_VALUE: usize = 512;

/// The record of this request, which grows as more is known.
pub struct Audit {
    pub file: Option<PathBuf>,
    fields: Map<String, Value>,
}

impl Audit {
    pub fn new(command: &str, caller: UserId) -> Audit {
        let mut audit = Audit {
            file: None,
            fields: Map::new(),
        };
        audit.note("command", command);
        audit.note("caller", caller);
        audit
    }

    pub fn note(&mut self, key: &str, value: impl Display) {
        self.fields.insert(
            key.into(),
            value.to_string().chars().take(LONGEST_VALUE).collect::<String>().into(),
        );
    }

    pub fn grant(&mut self) -> Result<()> {
        self.write("granted")
    }

    /// Records a refusal, or the failure of a request that was granted.
    pub fn refuse(&mut self, cause: impl Display) {
        self.note("cause", cause);
        let outcome = if self.fields.contains_key("outcome") {
            "failed"
        } else {
            "refused"
        };
        self.write(outcome)
            .unwrap_or_else(|error| print_error(&error.to_string()));
    }

    fn write(&mut self, outcome: &str) -> Result<()> {
        self.note("outcome", outcome);
        self.fields
            .insert("time".into(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs().into());
        let line = serde_json::to_string(&self.fields)?;
        let (place, written) = match &self.file {
            Some(path) => (path.as_path(), append(path, line)),
            None => (SYSLOG.as_ref(), send(line)),
        };
        Ok(written.map_err(|error| format!("can't write the audit record to {}: {error}", place.display()))?)
    }
}

fn append(path: &Path, line: String) -> Result<()> {
    site::check_path(path.parent().ok_or("it is not a file")?)?;
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)?;
    site::check_path(path)?;
    Ok(file.write_all((line + "\n").as_bytes())?)
}

fn send(line: String) -> Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SYSLOG_TIMEOUT))?;
    socket.send_to(
        format!("<{PRIORITY}>flux-imp[{}]: {line}", std::process::id()).as_bytes(),
        SYSLOG,
    )?;
    Ok(())
}
