// SPDX-License-Identifier: MPL-2.0
//! Exchanging strings with the other brokers through their launcher, by PMI-1 or by PMIx.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;

use ferroflux_format::Rank;
use ferroflux_pmi::{Client, LaunchEnvironment, mapping};
use ferroflux_sys::inherited;
use ferroflux_wire::{Errno, Error};

use super::pmix::PmixProcess;

/// A connection to the launcher.
pub struct Exchange {
    pub rank: Rank,
    pub size: u32,
    protocol: Protocol,
}

enum Protocol {
    Pmi(Client<File>),
    Pmix(PmixProcess),
}

pub fn failure(error: impl Display) -> Error {
    Error::new(Errno::EIO, format_args!("bootstrap by PMI: {error}"))
}

fn pmix_failure(error: impl Display) -> Error {
    Error::new(Errno::EIO, format_args!("bootstrap by PMIx: {error}"))
}

impl Exchange {
    pub fn by_pmi() -> Result<Exchange, Error> {
        let Some(LaunchEnvironment { fd, rank, size, .. }) = LaunchEnvironment::from_env().map_err(failure)? else {
            return Err(Error::invalid("broker.boot-method is simple, but PMI_FD is not set"));
        };
        let socket = inherited::claim(fd).map_err(|error| failure(format_args!("PMI_FD={fd}: {error}")))?;
        Ok(Exchange {
            rank: Rank(rank),
            size,
            protocol: Protocol::Pmi(Client::init(File::from(socket)).map_err(failure)?),
        })
    }

    pub fn by_pmix() -> Result<Exchange, Error> {
        let (process, rank, size) = PmixProcess::connect().map_err(|error| {
            pmix_failure(format_args!(
                "{error}. To do without PMIx, use MPICH's mpiexec or `srun --mpi=pmi2`, or -Sbroker.boot-method=single \
                 for an instance in each process"
            ))
        })?;
        Ok(Exchange {
            rank,
            size,
            protocol: Protocol::Pmix(process),
        })
    }

    /// The value of `broker.boot-method`.
    pub fn method(&self) -> &'static str {
        match self.protocol {
            Protocol::Pmi(_) => "simple",
            Protocol::Pmix(_) => "pmix",
        }
    }

    /// Publishes a value, and waits until all brokers have.
    pub fn publish(&mut self, name: &str, value: String) -> Result<(), Error> {
        match &mut self.protocol {
            Protocol::Pmi(pmi) => {
                pmi.put(&format!("{name}.{}", self.rank), &value).map_err(failure)?;
                pmi.barrier().map_err(failure)
            }
            Protocol::Pmix(pmix) => pmix.exchange(name, value).map_err(pmix_failure),
        }
    }

    /// The value that `rank` has published, if it has.
    pub fn get(&mut self, name: &str, rank: Rank) -> Result<Option<String>, Error> {
        match &mut self.protocol {
            Protocol::Pmi(pmi) => pmi.get(&format!("{name}.{rank}")).map_err(failure),
            Protocol::Pmix(pmix) => pmix.get(rank, name).map_err(pmix_failure),
        }
    }

    /// The number of each broker's node, if that is known. `hosts` are their host names.
    pub fn nodes(&mut self, hosts: impl Iterator<Item = String>) -> Result<Option<Vec<u32>>, Error> {
        match &mut self.protocol {
            Protocol::Pmi(pmi) => {
                let text = pmi.get(mapping::KEY).map_err(failure)?;
                Ok(text.and_then(|text| mapping::nodes(&text, self.size)))
            }
            // Not every PMIx server has a key for this.
            Protocol::Pmix(_) => {
                let mut numbers = BTreeMap::new();
                let mut nodes = Vec::new();
                for host in hosts {
                    let next = numbers.len() as u32;
                    nodes.push(*numbers.entry(host).or_insert(next));
                }
                Ok(Some(nodes))
            }
        }
    }

    pub fn finalize(self) -> Result<(), Error> {
        match self.protocol {
            Protocol::Pmi(pmi) => pmi.finalize().map_err(failure),
            Protocol::Pmix(pmix) => pmix.finalize().map_err(pmix_failure),
        }
    }
}
