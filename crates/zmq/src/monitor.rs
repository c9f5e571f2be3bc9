// SPDX-License-Identifier: MPL-2.0
//! Events about a socket's connections: successful and failed handshakes, and disconnections.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::retry;
use crate::socket::c_string;
use crate::{Error, Socket, ffi};

/// The receiving end of a socket's reports.
#[derive(Debug)]
pub struct SocketMonitor(Socket);

/// A change in the state of one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SocketEvent {
    pub kind: EventKind,
    /// The endpoint that the socket bound or connected to. A ROUTER's events do not say which peer they concern.
    pub endpoint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// A handshake succeeded.
    Connected,
    /// A connection ended, with or without a handshake.
    Disconnected,
    HandshakeFailed(HandshakeFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeFailure {
    /// The server's authenticator does not list the client's key. Both ends see this.
    #[error("the client's key is not authorized")]
    Unauthorized,
    /// The server sees this when a client has the wrong key for it.
    #[error("the peer's handshake could not be decrypted: it has the wrong key")]
    WrongKey,
    #[error("the peer does not use CURVE")]
    Mechanism,
    #[error("the peer broke the ZeroMQ protocol (code {0:#x})")]
    Protocol(u32),
    /// A client sees this when it has the wrong key for the server.
    #[error("the connection ended during the handshake")]
    Closed,
}

const WANTED: u16 = ffi::EVENT_DISCONNECTED
    | ffi::EVENT_HANDSHAKE_SUCCEEDED
    | ffi::EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | ffi::EVENT_HANDSHAKE_FAILED_PROTOCOL
    | ffi::EVENT_HANDSHAKE_FAILED_AUTH;

impl Socket {
    /// Starts to report this socket's connections. Call it before binding or connecting, and poll the monitor.
    pub fn start_monitor(&mut self) -> Result<&SocketMonitor, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let endpoint = format!("inproc://monitor-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let name = c_string(&endpoint)?;
        // SAFETY: the socket is live and the string outlives the call.
        retry(|| unsafe { ffi::zmq_socket_monitor(self.raw(), name.as_ptr(), c_int::from(WANTED)) })?;
        let receiver = Socket::new(self.context(), ffi::PAIR)?;
        // A full queue would block libzmq's I/O thread, and with it all traffic.
        receiver.set_recv_high_water_mark(None)?;
        receiver.connect(&endpoint)?;
        // A socket's descriptor signals only after it has once been found empty.
        receiver.events()?;
        Ok(self.monitor.insert(Box::new(SocketMonitor(receiver))))
    }

    pub fn monitor(&self) -> Option<&SocketMonitor> {
        self.monitor.as_deref()
    }

    /// The monitor's next event, if one waits. Call it until it gives `None`.
    pub fn next_event(&self) -> Result<Option<SocketEvent>, Error> {
        let Some(SocketMonitor(receiver)) = self.monitor() else {
            return Ok(None);
        };
        let mut frames = Vec::new();
        while receiver.recv(&mut frames)? {
            if let [head, endpoint] = frames.as_slice()
                && let Some(kind) = decode(head)
            {
                return Ok(Some(SocketEvent {
                    kind,
                    endpoint: String::from_utf8_lossy(endpoint).into_owned(),
                }));
            }
        }
        Ok(None)
    }
}

fn decode(head: &[u8]) -> Option<EventKind> {
    let (event, value) = head.split_first_chunk()?;
    let failure = match (u16::from_ne_bytes(*event), u32::from_ne_bytes(value.try_into().ok()?)) {
        (ffi::EVENT_HANDSHAKE_SUCCEEDED, _) => return Some(EventKind::Connected),
        (ffi::EVENT_DISCONNECTED, _) => return Some(EventKind::Disconnected),
        (ffi::EVENT_HANDSHAKE_FAILED_AUTH, _) => HandshakeFailure::Unauthorized,
        (ffi::EVENT_HANDSHAKE_FAILED_NO_DETAIL, _) => HandshakeFailure::Closed,
        (ffi::EVENT_HANDSHAKE_FAILED_PROTOCOL, ffi::PROTOCOL_ERROR_CRYPTOGRAPHIC) => HandshakeFailure::WrongKey,
        (ffi::EVENT_HANDSHAKE_FAILED_PROTOCOL, ffi::PROTOCOL_ERROR_MECHANISM_MISMATCH) => HandshakeFailure::Mechanism,
        (ffi::EVENT_HANDSHAKE_FAILED_PROTOCOL, code) => HandshakeFailure::Protocol(code),
        _ => return None,
    };
    Some(EventKind::HandshakeFailed(failure))
}

impl AsFd for SocketMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for SocketMonitor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
