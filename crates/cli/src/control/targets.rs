// SPDX-License-Identifier: MPL-2.0
//! The targets of commands: users and nodes. `selection` has the jobs.

use anyhow::{Context, Result, anyhow};
use ferroflux_client::Client;
use ferroflux_format::{Hostlist, Idset, UserId};
use ferroflux_sys::user;
use ferroflux_wire::Json;

/// Reads the value of `--user`: a name, a number, or `all`.
pub fn parse_user(text: &str) -> Result<UserId> {
    if text == "all" {
        return Ok(UserId::UNKNOWN);
    }
    find_user(text)?.ok_or_else(|| anyhow!("no such user"))
}

/// The user with this name, or else with this number. A number serves while the user database is away too.
pub fn find_user(text: &str) -> Result<Option<UserId>> {
    match (user::id_of(text), text.parse().ok()) {
        (Ok(named), numbered) => Ok(named.or(numbered)),
        (Err(_), Some(numbered)) => Ok(Some(numbered)),
        (Err(error), None) => Err(anyhow!("can't look up '{text}' in the user database: {error}")),
    }
}

/// The user who runs the command.
pub fn myself() -> UserId {
    UserId(rustix::process::getuid().as_raw())
}

/// Reads `KEY=VALUE`. A value that is not JSON is a string.
pub fn parse_assignment(text: &str) -> Result<(String, Json)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .context("expected KEY=VALUE")?;
    Ok((
        key.to_owned(),
        serde_json::from_str(value).unwrap_or_else(|_| value.into()),
    ))
}

/// The host of each rank of the instance.
pub fn hosts(flux: &mut Client) -> Result<Hostlist> {
    Ok(flux.attr("hostlist")?.parse()?)
}

/// The hosts of some ranks.
pub fn hosts_of(ranks: &Idset, hosts: &Hostlist) -> Hostlist {
    (0..)
        .zip(hosts.iter())
        .filter(|(rank, _)| ranks.contains(*rank))
        .map(|(_, host)| host)
        .collect()
}

/// The ranks that `targets` names, as an idset or as a list of hosts. The flag says whether every host is known.
pub fn ranks_of(targets: &str, hosts: &Hostlist) -> Result<(Idset, bool)> {
    if let Ok(ranks) = targets.parse() {
        return Ok((ranks, true));
    }
    let wanted: Hostlist = targets
        .parse()
        .with_context(|| format!("{targets:?} names neither ranks nor hosts"))?;
    let ranks = (0..)
        .zip(hosts.iter())
        .filter(|(_, host)| wanted.contains(host))
        .map(|(rank, _)| rank)
        .collect();
    Ok((ranks, wanted.iter().all(|host| hosts.contains(&host))))
}
