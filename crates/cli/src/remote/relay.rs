// SPDX-License-Identifier: MPL-2.0
//! `flux relay`: the far end of an `ssh://` connection, and the near end of the Python package's.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use ferroflux_client::Uri;

use crate::command::Run;

/// Join standard input and output to the socket of a broker
#[derive(clap::Parser)]
#[command(hide = true)]
pub struct RelayArgs {
    /// The socket, or its address
    socket: PathBuf,
}

impl Run for RelayArgs {
    fn run(self) -> Result<ExitCode> {
        let address = self
            .socket
            .to_str()
            .filter(|text| text.starts_with("local://") || text.starts_with("ssh://"));
        let uri = address
            .map(str::parse::<Uri>)
            .transpose()?
            .map_or(Uri::Local(self.socket), |uri| uri.nearest());
        if let Some(mut ssh) = uri.carrier()? {
            return Err(ssh.exec()).with_context(|| format!("cannot run {}", ssh.get_program().display()));
        }
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let broker = match UnixStream::connect(uri.path()) {
            Ok(broker) => broker,
            // A client reads an error number in place of the broker's greeting, and reports it.
            Err(error) => {
                output.write_all(&[error.raw_os_error().unwrap_or(libc::EINVAL) as u8])?;
                return Ok(ExitCode::FAILURE);
            }
        };
        let to_broker = broker.try_clone()?;
        thread::spawn(move || {
            copy(io::stdin(), &to_broker);
            let _ = to_broker.shutdown(Shutdown::Write);
        });
        copy(&broker, output);
        Ok(ExitCode::SUCCESS)
    }
}

/// Copies until either side ends. `io::copy` is no use here: its `splice` holds a pipe's lock while it waits.
fn copy(mut from: impl Read, mut to: impl Write) {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(count) if count > 0 && to.write_all(&buffer[..count]).is_ok() => {}
            _ => return,
        }
    }
}
