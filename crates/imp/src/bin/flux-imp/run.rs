// SPDX-License-Identifier: MPL-2.0
//! `flux-imp run`: runs a script of the site's, or a directory of them, as root, with no arguments and no input.

use std::ffi::OsString;
use std::io::{self, PipeReader, Write};
use std::process::Stdio;

use ferroflux_format::UserId;
use ferroflux_imp::SCRIPT_BEGINS;
use ferroflux_sign::site;

use crate::audit::Audit;
use crate::config::ImpConfig;
use crate::monitor::{self, ProgramKind};
use crate::system::Account;
use crate::{Result, scripts};

/// The variables that every script gets from the caller, and their keys in the audit record.
const ALWAYS: [(&str, &str); 2] = [("FLUX_JOB_ID", "job"), ("FLUX_JOB_USERID", "user")];

pub fn run(
    config: &ImpConfig,
    name: &str,
    caller: UserId,
    environment: Vec<(OsString, OsString)>,
    frontend: PipeReader,
    audit: &mut Audit,
) -> Result<u8> {
    audit.note("name", name);
    let script = config
        .run
        .get(name)
        .ok_or(format!("the configuration has no table run.{name}"))?;
    let account = Account::of(caller)?;
    if !script.allowed_users.include(&account) {
        return Err(format!("the user {:?} is not in run.{name}.allowed-users", account.name).into());
    }
    let paths = match (&script.path, &script.directory) {
        (Some(path), None) => site::check_path(path).map(|()| vec![path.clone()])?,
        (None, Some(directory)) => scripts::list(directory)?,
        _ => return Err(format!("the table run.{name} needs either a path or a directory").into()),
    };
    let mut variables = Vec::new();
    for (name, value) in environment
        .iter()
        .filter_map(|(name, value)| Some((name.to_str()?, value)))
    {
        let fits = |pattern: &String| {
            pattern
                .strip_suffix('*')
                .map_or(pattern == name, |start| name.starts_with(start))
        };
        let key = ALWAYS.iter().find(|(always, _)| *always == name).map(|(_, key)| key);
        if let Some(key) = key {
            audit.note(key, value.display());
        }
        if key.is_some() || script.allowed_environment.iter().any(fits) {
            variables.push((name, value));
        }
    }
    let root = Account::of(UserId(0))?;
    audit.grant()?;
    for path in paths {
        if script.directory.is_some() {
            let _ = io::stderr().write_all(format!("{SCRIPT_BEGINS}{}\n", path.display()).as_bytes());
        }
        let mut command = root.command(&path);
        command
            .envs(variables.iter().copied())
            .env("FLUX_OWNER_USERID", caller.to_string())
            .stdin(Stdio::null());
        // Nothing is printed after a failure, so that the last line is the script's own error.
        match monitor::run(
            &mut command,
            || root.assume(&[]),
            frontend.try_clone()?,
            ProgramKind::Script,
        )? {
            0 => {}
            code => return Ok(code),
        }
    }
    Ok(0)
}
