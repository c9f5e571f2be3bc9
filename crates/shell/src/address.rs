// SPDX-License-Identifier: MPL-2.0
//! A job's first host, and a TCP port that no other job on that host has. Tasks use them to find each other.
//!
//! No instance knows all jobs of a host: instances are nested, several may run side by side, and their jobs may share
//! cores. So the kernel keeps the list. A port is reserved by binding a Unix socket to an abstract name that has its
//! number. Those names have the same scope as ports, the network namespace, whatever the user or the instance. And a
//! name is free again when its socket is closed, even by a crash. The port itself stays unbound, for the tasks.
//!
//! A job on one node reserves its port during its launch. For a job on several, the first node reserves it and tells
//! rank 0, and every node starts its tasks when rank 0 has passed it on.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};

/// The ranges that ports may come from, the best first. They leave out PyTorch's default ports, 29400 and 29500, and
/// Kubernetes' node ports, from 30000.
const RANGES: [RangeInclusive<u16>; 3] = [20000..=28999, 61001..=65535, 2048..=8999];

static PORTS: LazyLock<RangeInclusive<u16>> =
    LazyLock::new(|| range_outside(&fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default()));

/// The position of the next port to try. Ports are taken in turn, so a late task of a job that has ended does not
/// reach the next job. The factor keeps hosts with neighbouring process ids from trying the same ports.
static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| AtomicUsize::new(std::process::id() as usize * 613));

/// An attempt's address, as one node knows it. The main step sets it, and the steps that are added later read it.
#[derive(Debug, Default)]
pub struct JobAddress {
    first_host: OnceLock<String>,
    /// `None` if no port was free.
    port: OnceLock<Option<u16>>,
    /// On the first host, the socket that reserves the port.
    reservation: OnceLock<OwnedFd>,
}

impl JobAddress {
    pub fn first_host(&self) -> Option<&str> {
        self.first_host.get().map(String::as_str)
    }

    pub fn set_first_host(&self, host: String) {
        let _ = self.first_host.set(host);
    }

    pub fn port(&self) -> Option<u16> {
        *self.port.get()?
    }

    /// Takes the port that the first host has reserved.
    pub fn set_port(&self, port: Option<u16>) {
        let _ = self.port.set(port);
    }

    /// Reserves a port on this host until the address is dropped, unless the port has been decided.
    pub fn port_or_reserve(&self) -> Option<u16> {
        *self.port.get_or_init(|| {
            let start = NEXT.fetch_add(1, Ordering::Relaxed);
            let candidates = PORTS.clone().skip(start % PORTS.len()).chain(PORTS.clone());
            let (port, reservation) = reserve(candidates.take(PORTS.len())).ok()?;
            let _ = self.reservation.set(reservation);
            Some(port)
        })
    }
}

/// The first of [`RANGES`] that the kernel does not give to outgoing connections. `ephemeral` has the first and the
/// last port that it does give them.
fn range_outside(ephemeral: &str) -> RangeInclusive<u16> {
    let bounds: Vec<u16> = ephemeral.split_whitespace().flat_map(str::parse).collect();
    let is_outside = |range: &RangeInclusive<u16>| match bounds[..] {
        [first, last] => *range.end() < first || last < *range.start(),
        _ => true,
    };
    let [best, ..] = RANGES;
    RANGES.into_iter().find(is_outside).unwrap_or(best)
}

/// Reserves the first of `candidates` that no job has reserved and no other program uses.
fn reserve(candidates: impl Iterator<Item = u16>) -> Result<(u16, OwnedFd), Errno> {
    for port in candidates {
        match try_reserve(port) {
            Err(Errno::ADDRINUSE) => {}
            result => return result.map(|reservation| (port, reservation)),
        }
    }
    Err(Errno::ADDRINUSE)
}

fn try_reserve(port: u16) -> Result<OwnedFd, Errno> {
    let socket = |family| socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let reservation = socket(AddressFamily::UNIX)?;
    let name = SocketAddrUnix::new_abstract_name(format!("flux-job-port-{port}").as_bytes())?;
    bind(&reservation, &name)?;
    // This test comes second, so that it never holds a port at the moment when another job's task binds it.
    bind(
        socket(AddressFamily::INET)?,
        &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port),
    )?;
    Ok(reservation)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn ports_are_outside_the_ephemeral_range_if_there_is_room() {
        assert_eq!(range_outside("32768\t60999\n"), 20000..=28999);
        assert_eq!(range_outside("15000 61000"), 61001..=65535);
        assert_eq!(range_outside("9000 65500"), 2048..=8999);
        assert_eq!(range_outside("1024 65535"), 20000..=28999);
        assert_eq!(range_outside(""), 20000..=28999);
    }

    #[test]
    fn a_port_that_is_reserved_or_in_use_is_passed_over() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let in_use = listener.local_addr().unwrap().port();
        let address = JobAddress::default();
        let reserved = address.port_or_reserve().unwrap();
        assert_eq!(address.port_or_reserve(), Some(reserved));
        assert_eq!(reserve([in_use, reserved].into_iter()).err(), Some(Errno::ADDRINUSE));
        let (next, _reservation) = reserve([in_use, reserved].into_iter().chain(PORTS.clone())).unwrap();
        assert!(next != in_use && next != reserved);
    }
}
