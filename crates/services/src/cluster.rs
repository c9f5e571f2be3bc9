// SPDX-License-Identifier: MPL-2.0
//! Keeps the state of a cluster from being opened by an instance that would fail its jobs.
//!
//! A cluster is an instance whose hosts are listed in `[bootstrap]`. Its store has that list under [`KEY`], and so do
//! its dumps. The checks read the store before any service has written to it, so a refusal changes nothing.

use ferroflux_format::Hostlist;
use ferroflux_service::Setup;
use ferroflux_store::{OWNER, View, Writer};
use ferroflux_wire::proto::kvs::{Key, Op, PRIMARY};
use ferroflux_wire::{Errno, Error};

use crate::job_manager::survey::JobSurvey;

/// The key is outside the directory `ferroflux`, so that dumps include it.
const KEY: &str = "checkpoint.cluster";

/// The hosts of the instance that is starting, if it is a cluster.
fn configured_hosts(setup: &Setup) -> Option<&Hostlist> {
    let method = setup.attributes.get("broker.boot-method")?;
    (method == "config").then_some(&setup.hosts)
}

/// The hosts of the cluster whose state a namespace holds, if it is that of a cluster.
fn recorded_hosts(view: &View, namespace: &str) -> Result<Option<String>, Error> {
    match view.get(&Key::new(namespace.to_owned(), KEY), OWNER) {
        Ok(hosts) => Ok(Some(String::from_utf8_lossy(&hosts).into_owned())),
        Err(error) if [Errno::ENOENT, Errno::EISDIR].contains(&error.errno) => Ok(None),
        Err(error) => Err(error),
    }
}

fn needs_configuration(what: &str, hosts: &str) -> Error {
    Error::invalid(format_args!(
        "this is the {what} of the cluster {hosts}, and its jobs would fail here: \
         start with that cluster's [bootstrap] configuration, or look at it with `flux start --recovery=PATH`"
    ))
}

/// Refuses the state of a cluster to an instance that is not one.
pub fn check_state(view: &View, setup: &Setup) -> Result<(), Error> {
    match recorded_hosts(view, PRIMARY)? {
        Some(hosts) if configured_hosts(setup).is_none() && !setup.is_in_recovery() => {
            Err(needs_configuration("state", &hosts))
        }
        _ => Ok(()),
    }
}

/// Does the same for a dump that has been read into `namespace`, unless its jobs have all ended.
pub fn check_dump(view: &View, namespace: &str, setup: &Setup) -> Result<(), Error> {
    if configured_hosts(setup).is_some() || setup.is_in_recovery() {
        return Ok(());
    }
    match recorded_hosts(view, namespace)? {
        Some(hosts) if JobSurvey::of(view, namespace)?.has_active_jobs() => Err(needs_configuration("dump", &hosts)),
        _ => Ok(()),
    }
}

/// Refuses a list of hosts that gives another rank, or none, to a node that a job holds. The job's tasks would run on
/// unseen, and its epilog would run on the node that now has the rank.
pub fn check_ranks(view: &View, setup: &Setup) -> Result<(), Error> {
    let Some(hosts) = configured_hosts(setup).filter(|_| !setup.is_in_recovery()) else {
        return Ok(());
    };
    let recorded = recorded_hosts(view, PRIMARY)?;
    if recorded == Some(hosts.to_string()) {
        return Ok(());
    }
    let survey = JobSurvey::of(view, PRIMARY)?;
    for (id, resources) in survey.holdings() {
        let Some(moved) = resources
            .targets()
            .find(|target| target.host != hosts.get(target.rank.index()))
        else {
            continue;
        };
        let Some(host) = moved.host else { continue };
        let change = match hosts.iter().position(|listed| listed == host) {
            Some(rank) => format!("makes that rank {rank}"),
            None => "lacks that host".to_owned(),
        };
        let former = recorded.map(|hosts| format!(" ({hosts})")).unwrap_or_default();
        return Err(Error::invalid(format_args!(
            "job {id} still holds {host} as rank {}, and bootstrap.hosts {change}: start with the former list{former}, \
             and change it once such jobs have ended. A node that is drained can stay in the list meanwhile",
            moved.rank
        )));
    }
    Ok(())
}

/// Notes in the store whether it is a cluster's, and of which hosts.
pub fn record(writer: &mut Writer, setup: &Setup) -> Result<(), Error> {
    let hosts = configured_hosts(setup).map(Hostlist::to_string);
    if setup.is_in_recovery() || hosts == recorded_hosts(writer.view(), PRIMARY)? {
        return Ok(());
    }
    let change = hosts.map_or(Op::unlink(KEY), |hosts| Op::put(KEY, hosts));
    // An instance must be able to start on a full disk. The next start tries again.
    let _ = writer.apply(vec![change]);
    Ok(())
}
