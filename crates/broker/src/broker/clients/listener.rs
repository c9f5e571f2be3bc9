// SPDX-License-Identifier: MPL-2.0
//! The local socket, and the one byte with which a broker answers a new connection.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferroflux_wire::{Errno, Error};
use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry, Token};

use crate::Level;
use crate::broker::{Broker, Cx};

/// How soon to accept again when the process is out of descriptors.
const RETRY: Duration = Duration::from_millis(100);
const ACCEPTS_IN_A_TURN: usize = 128;

/// A listening socket. Dropping it removes its file. The default one listens nowhere.
#[derive(Default)]
pub struct Listener {
    socket: Option<UnixListener>,
    path: PathBuf,
    failing: bool,
}

impl Listener {
    /// Listens at `path`, in place of any socket that a dead broker left there.
    pub fn bind(path: &Path, registry: &Registry, token: Token) -> Result<Listener, Error> {
        let bind = || {
            let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
            if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                fs::remove_file(path)?;
            }
            let mut listener = Listener {
                socket: Some(UnixListener::bind(path)?),
                path: path.into(),
                failing: false,
            };
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
            if let Some(socket) = &mut listener.socket {
                registry.register(socket, token, Interest::READABLE)?;
            }
            Ok(listener)
        };
        bind().map_err(|error: Error| error.context(format_args!("cannot listen at {}", path.display())))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.socket.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Connects to another broker as a client, and waits at most `timeout` for it to accept.
pub fn connect(path: &Path, timeout: Option<Duration>) -> Result<UnixStream, Error> {
    let mut socket = std::os::unix::net::UnixStream::connect(path)?;
    let mut verdict = [0];
    socket.set_read_timeout(timeout)?;
    socket.read_exact(&mut verdict)?;
    if verdict != [0] {
        return Err(Errno(verdict[0].into()).into());
    }
    socket.set_nonblocking(true)?;
    Ok(UnixStream::from_std(socket))
}

impl Broker {
    /// Takes the connections that wait, some in each turn of the loop.
    pub(in crate::broker) fn accept(&mut self, cx: &mut Cx) {
        for _ in 0..ACCEPTS_IN_A_TURN {
            let Some(listener) = &self.clients.listener.socket else {
                return;
            };
            match listener.accept().map(|(socket, _)| self.on_connection(socket, cx)) {
                Ok(Ok(())) => self.clients.listener.failing = false,
                Ok(Err(error)) => cx.log(Level::Warning, format_args!("refused a connection: {error}")),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    if !std::mem::replace(&mut self.clients.listener.failing, true) {
                        cx.log(Level::Error, format_args!("cannot accept connections for now: {error}"));
                    }
                    cx.after(RETRY, Broker::accept);
                    return;
                }
            }
        }
        cx.soon(Broker::accept);
    }
}
