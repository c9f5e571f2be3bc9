// SPDX-License-Identifier: MPL-2.0
//! `flux relay`: the far end of an `ssh://` connection.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use anyhow::Result;

use crate::command::Run;

/// Join standard input and output to the socket of a broker
#[derive(clap::Parser)]
#[command(hide = true)]
pub struct Relay {
    /// The socket, or its local:// address
    socket: PathBuf,
}

impl Run for Relay {
    fn run(self) -> Result<ExitCode> {
        let path = self.socket.to_str().and_then(|text| text.strip_prefix("local://")).map(PathBuf::from);
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let broker = match UnixStream::connect(path.unwrap_or(self.socket)) {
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
