// SPDX-License-Identifier: MPL-2.0
//! Bootstrap from the `[bootstrap]` table: every broker has the list of hosts, and the same certificate.

use std::path::{Path, PathBuf};

use ferroflux_format::{Hostlist, Rank};
use ferroflux_wire::Error;
use ferroflux_zmq::Certificate;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::Tree;
use crate::attributes::Attributes;
use crate::settings::Timing;
use crate::sockets::Sockets;

/// `[bootstrap]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bootstrap {
    #[serde(default)]
    enable_ipv6: bool,
    curve_cert: Option<PathBuf>,
    default_port: Option<u16>,
    default_bind: Option<String>,
    default_connect: Option<String>,
    #[serde(default)]
    hosts: Vec<HostEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostEntry {
    host: Hostlist,
    bind: Option<String>,
    connect: Option<String>,
    parent: Option<String>,
}

/// The table, with its hosts in order of rank.
pub struct ConfiguredHosts {
    table: Bootstrap,
    /// Each host with the entries that name it. The first gives its rank, and the later ones add to it.
    hosts: Vec<(String, Vec<usize>)>,
    ranks: FxHashMap<String, Rank>,
}

fn invalid(text: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("configuration: bootstrap.{text}"))
}

impl Bootstrap {
    /// The hosts, unless there are none.
    pub fn hosts(self) -> Result<Option<ConfiguredHosts>, Error> {
        let (mut hosts, mut ranks) = (Vec::new(), FxHashMap::default());
        for (index, entry) in self.hosts.iter().enumerate() {
            if entry.host.is_empty() {
                return Err(invalid(format_args!("hosts[{index}].host is empty")));
            }
            for name in entry.host.iter() {
                let rank = *ranks.entry(name.clone()).or_insert_with(|| {
                    hosts.push((name, Vec::new()));
                    Rank(hosts.len() as u32 - 1)
                });
                hosts[rank.index()].1.push(index);
            }
        }
        Ok((!hosts.is_empty()).then_some(ConfiguredHosts {
            table: self,
            hosts,
            ranks,
        }))
    }
}

impl ConfiguredHosts {
    pub fn size(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub fn certificate(&self) -> Option<&Path> {
        self.table.curve_cert.as_deref()
    }

    pub fn names(&self) -> Hostlist {
        self.hosts.iter().map(|(name, _)| name).collect()
    }

    pub fn rank_of(&self, host: &str) -> Result<Rank, Error> {
        let missing = || invalid(format_args!("hosts lists {}, but not {host}", self.names()));
        self.ranks.get(host).copied().ok_or_else(missing)
    }

    /// The last value that a rank's entries give a key.
    fn value(&self, rank: Rank, key: impl Fn(&HostEntry) -> &Option<String>) -> Option<&str> {
        self.hosts[rank.index()]
            .1
            .iter()
            .rev()
            .find_map(|&index| key(&self.table.hosts[index]).as_deref())
    }

    pub fn has_parents(&self) -> bool {
        self.table.hosts.iter().any(|entry| entry.parent.is_some())
    }

    pub fn parents(&self) -> Result<Vec<Rank>, Error> {
        let parent = |rank| {
            self.value(Rank(rank), |entry| &entry.parent)
                .map_or(Ok(Rank::LEADER), |h| self.rank_of(h))
        };
        (0..self.size()).map(parent).collect()
    }

    /// An endpoint of a rank, with `%h` and `%p` filled in.
    fn endpoint(&self, rank: Rank, key: &str, own: Option<&str>, default: &Option<String>) -> Result<String, Error> {
        let host = &self.hosts[rank.index()].0;
        let missing = || {
            invalid(format_args!(
                "hosts: {host} has children, so it needs {key} or default_{key}"
            ))
        };
        let pattern = own.or(default.as_deref()).ok_or_else(missing)?;
        let port = match self.table.default_port {
            None if pattern.contains("%p") => return Err(invalid(format_args!("default_port: {pattern} needs it"))),
            port => port.unwrap_or_default().to_string(),
        };
        let fill = |part: &str| part.replace("%p", &port).replace("%h", host);
        Ok(pattern.split("%%").map(fill).collect::<Vec<_>>().join("%"))
    }

    pub fn connect(
        self,
        rank: Rank,
        tree: &Tree,
        timing: Timing,
        attributes: &mut Attributes,
    ) -> Result<Option<Sockets>, Error> {
        let certificate = match &self.table.curve_cert {
            Some(path) => Certificate::load(path).map_err(|error| invalid(format_args!("curve_cert: {error}")))?,
            None if self.size() == 1 => return Ok(None),
            None => {
                return Err(invalid(
                    "curve_cert is needed for several hosts; `flux keygen` makes one",
                ));
            }
        };
        if self.size() == 1 {
            return Ok(None);
        }
        let mut sockets = Sockets::new(certificate.keys().clone(), timing, self.table.enable_ipv6)?;
        let (key, table) = (sockets.public_key(), &self.table);
        let address_of = |rank| {
            self.endpoint(
                rank,
                "connect",
                self.value(rank, |e| &e.connect),
                &table.default_connect,
            )
        };
        if !tree.children(rank).is_empty() {
            attributes.set("tbon.endpoint", address_of(rank)?);
            sockets.listen(&self.endpoint(
                rank,
                "bind",
                self.value(rank, |entry| &entry.bind),
                &table.default_bind,
            )?)?;
            sockets.allow(key);
        }
        if let Some(parent) = tree.parent(rank) {
            sockets.connect(&address_of(parent)?, &key, attributes)?;
        }
        Ok(Some(sockets))
    }
}
