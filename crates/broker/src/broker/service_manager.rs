// SPDX-License-Identifier: MPL-2.0
//! Tells the service manager that started a broker of its stage (`broker.sd-notify`), and whether to start it
//! again (`broker.exit-norestart`).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{env, io};

use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::Stage;

use super::{Broker, BrokerExit, Cx};
use crate::Level;

/// Asks for a day in which to start, since reading or restoring a large store can outlast the usual limit.
const LONG_START: &str = "EXTEND_TIMEOUT_USEC=86400000000";

impl Broker {
    /// Tells systemd of the stage that this broker has entered.
    pub(super) fn notify_stage(&self, cx: &mut Cx) {
        if self.attributes.get("broker.sd-notify").is_none_or(|flag| flag == "0") {
            return;
        }
        let message = match self.life.stage {
            // Nodes start in any order, so `systemctl start` must not wait for the parent.
            Stage::Join => format!("READY=1\nSTATUS=Waiting for {}", self.describe_parent()),
            Stage::Init if self.rank == Rank::LEADER => format!("{LONG_START}\nSTATUS=Reading the state"),
            Stage::Init => "STATUS=Starting".to_owned(),
            Stage::Quorum => "READY=1\nSTATUS=Waiting for the quorum".to_owned(),
            Stage::Run => format!("STATUS=Running as rank {} of {}", self.rank, self.place.tree.size()),
            // The process goes on as a new broker. systemd would kill a service that says it stops, and then does not.
            Stage::Cleanup if self.life.ending == BrokerExit::Restart => "STATUS=Restarting".to_owned(),
            Stage::Cleanup => "STOPPING=1\nSTATUS=Stopping".to_owned(),
            Stage::Shutdown | Stage::Finalize | Stage::Exit => return,
        };
        if let Err(error) = notify(&message) {
            cx.log(
                Level::Error,
                format_args!("broker.sd-notify: cannot write to NOTIFY_SOCKET: {error}"),
            );
        }
    }

    /// The ending that keeps a service manager from starting this broker again, if one is set.
    pub(super) fn ending_without_restart(&self) -> Option<BrokerExit> {
        match self.attributes.number("broker.exit-norestart") {
            0 => None,
            code => Some(BrokerExit::Exit(code)),
        }
    }
}

/// Sends a message of sd_notify(3), if a service manager listens.
fn notify(message: &str) -> io::Result<()> {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name)?,
        None => SocketAddr::from_pathname(&name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)?;
    Ok(())
}
