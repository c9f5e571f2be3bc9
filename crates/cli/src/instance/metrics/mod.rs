// SPDX-License-Identifier: MPL-2.0
//! `flux metrics`: the state of an instance as OpenMetrics.

mod gather;
mod serve;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::command::Run;

/// Print counts of jobs, resources and queues as OpenMetrics, or serve them to Prometheus
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux metrics\n  flux metrics --listen=9464")]
pub struct Metrics {
    /// Serve /metrics over HTTP on loopback, and print its URL. Port 0 is any that is free
    #[arg(short, long, value_name = "[ADDRESS:]PORT", value_parser = loopback_address)]
    listen: Option<SocketAddr>,
}

fn loopback_address(text: &str) -> Result<SocketAddr> {
    let port_alone = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>().ok();
    let address = port_alone.map_or_else(
        || text.parse::<SocketAddr>(),
        |port| Ok((Ipv4Addr::LOCALHOST, port).into()),
    );
    let address = address
        .ok()
        .context("expected a port, or an address such as 127.0.0.1:9464")?;
    ensure!(
        address.ip().is_loopback(),
        "the server asks for no password, so it listens only on loopback"
    );
    Ok(address)
}

impl Run for Metrics {
    fn run(self) -> Result<ExitCode> {
        let page = gather::page()?;
        let Some(address) = self.listen else {
            io::stdout().write_all(page.as_bytes())?;
            return Ok(ExitCode::SUCCESS);
        };
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        writeln!(io::stdout(), "http://{}/metrics", listener.local_addr()?)?;
        Err(serve::serve(&listener)).context("cannot accept connections")
    }
}

#[cfg(test)]
mod tests {
    use super::loopback_address;

    #[test]
    fn only_loopback_is_listened_on() {
        for (text, address) in [
            ("80", "127.0.0.1:80"),
            ("localhost:0", "127.0.0.1:0"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(loopback_address(text).unwrap().to_string(), address);
        }
        for text in ["0.0.0.0:80", "[::]:80", "192.0.2.1:80", "example.org:80", "65536", ""] {
            assert!(loopback_address(text).is_err(), "{text}");
        }
    }
}
