// SPDX-License-Identifier: MPL-2.0
//! Which address a launched broker listens on for children on other machines.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs, UdpSocket};
use std::{env, fs};

use ferroflux_client::Client;
use ferroflux_wire::Error;

use crate::attributes::Attributes;

const HINT: &str = "tbon.interface-hint";

/// An address or the name of an interface, from this broker's hint or else that of the enclosing instance.
pub fn choose(attributes: &mut Attributes) -> Result<String, Error> {
    let inherited = || {
        attributes
            .get("parent-uri")
            .and_then(|_| Client::connect().ok()?.attr(HINT).ok())
    };
    let hint = (attributes.get(HINT).map(str::to_owned))
        .or_else(|| env::var("FLUX_IPADDR_INTERFACE").ok())
        .or_else(|| env::var_os("FLUX_IPADDR_HOSTNAME").map(|_| "hostname".into()))
        .or_else(inherited)
        .unwrap_or_else(|| "default-route".into());
    attributes.set(HINT, &hint);
    let routes = || fs::read_to_string("/proc/net/route").unwrap_or_default();
    let chosen = match hint.as_str() {
        "default-route" => default_interface(&routes()).or_else(address_of_host),
        "hostname" => address_of_host(),
        network if network.contains('/') => address_in(network),
        interface => Some(interface.into()),
    };
    chosen.ok_or_else(|| Error::invalid(format_args!("{HINT}: this host has no IPv4 address that fits {hint:?}")))
}

/// The interface of the default route with the least metric, in the text of /proc/net/route.
fn default_interface(routes: &str) -> Option<String> {
    let default = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, "00000000", _, _, _, _, metric, "00000000", ..] => Some((metric.parse::<u32>().ok()?, name.to_owned())),
        _ => None,
    };
    routes.lines().filter_map(default).min().map(|(_, name)| name)
}

fn address_of_host() -> Option<String> {
    let host = ferroflux_sys::hostname();
    let addresses = (host, 0)
        .to_socket_addrs()
        .ok()?
        .map(|address| address.ip())
        .filter(IpAddr::is_ipv4);
    addresses
        .min_by_key(IpAddr::is_loopback)
        .map(|address| address.to_string())
}

/// Our address in a network such as `10.0.2.0/24`. Connecting a UDP socket picks it, and sends nothing.
fn address_in(network: &str) -> Option<String> {
    let (base, bits) = network.split_once('/')?;
    let mask = u32::MAX
        .checked_shl(32_u32.checked_sub(bits.parse().ok()?)?)
        .unwrap_or(0);
    let base = base.parse::<Ipv4Addr>().ok()?.to_bits();
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect((Ipv4Addr::from_bits(base & mask | 1 & !mask), 1)).ok()?;
    let IpAddr::V4(own) = socket.local_addr().ok()?.ip() else {
        return None;
    };
    (own.to_bits() & mask == base & mask).then(|| own.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_with_the_least_metric_is_taken() {
        let routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask\n\
                      ib0 0000A8C0 00000000 0001 0 0 0 00FFFFFF\n\
                      wlan0 00000000 0100A8C0 0003 0 0 600 00000000\n\
                      eth0 00000000 0100A8C0 0003 0 0 100 00000000\n";
        assert_eq!(default_interface(routes).as_deref(), Some("eth0"));
        assert_eq!(default_interface(""), None);
    }

    #[test]
    fn a_network_gives_our_address_in_it() {
        assert_eq!(address_in("127.0.0.0/8").as_deref(), Some("127.0.0.1"));
        assert_eq!(address_in("127.0.0.0/33"), None);
    }
}
