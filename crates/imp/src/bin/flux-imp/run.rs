// SPDX-License-Identifier: MPL-2.0
//! `flux-imp run`: runs one of the site's scripts as root, with no arguments and no input.

use std::ffi::OsString;
use std::io::PipeReader;
use std::process::Stdio;

use ferroflux_format::UserId;
use ferroflux_sign::site;

use crate::Result;
use crate::audit::Audit;
use crate::config::Config;
use crate::keeper::{self, Kind};
use crate::system::Account;

/// The variables that every script gets from the caller, and their keys in the audit record.
const ALWAYS: [(&str, &str); 2] = [("FLUX_JOB_ID", "job"), ("FLUX_JOB_USERID", "user")];

pub fn run(
    config: &Config,
    name: &str,
    caller: UserId,
    environment: Vec<(OsString, OsString)>,
    front: PipeReader,
    audit: &mut Audit,
) -> Result<u8> {
    audit.note("name", name);
    let script = config.run.get(name).ok_or(format!("the configuration has no table run.{name}"))?;
    let account = Account::of(caller)?;
    if !script.allowed_users.include(&account) {
        return Err(format!("the user {:?} is not in run.{name}.allowed-users", account.name).into());
    }
    site::check_path(&script.path)?;
    let root = Account::of(UserId(0))?;
    let mut command = root.command(&script.path);
    for (name, value) in environment.iter().filter_map(|(name, value)| Some((name.to_str()?, value))) {
        let fits =
            |pattern: &String| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start));
        let key = ALWAYS.iter().find(|(always, _)| *always == name).map(|(_, key)| key);
        key.iter().for_each(|key| audit.note(key, value.display()));
        if key.is_some() || script.allowed_environment.iter().any(fits) {
            command.env(name, value);
        }
    }
    audit.grant()?;
    command.env("FLUX_OWNER_USERID", caller.to_string()).stdin(Stdio::null());
    keeper::run(&mut command, || root.assume(&[]), front, Kind::Script)
}
