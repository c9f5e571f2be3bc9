// SPDX-License-Identifier: MPL-2.0
//! The ZAP handler (ZeroMQ RFC 27), which decides who may connect to a context's CURVE servers.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::{Context, Error, Frame, PublicKey, SendError, Socket, ffi};

pub(crate) const DOMAIN: &[u8] = b"flux";

const ENDPOINT: &str = "inproc://zeromq.zap.01";
const VERSION: &[u8] = b"1.0";

/// Admits only the clients whose public keys it was given. Handshakes wait until [`Self::next_verdict`] answers them.
#[derive(Debug)]
pub struct Authenticator {
    socket: Socket,
    allowed: HashSet<PublicKey>,
}

/// The decision to admit or refuse one client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZapDecision {
    pub admitted: bool,
    /// The key that the client proved to hold.
    pub key: Option<PublicKey>,
    /// The client's IP address; for other transports, whatever libzmq knows.
    pub address: String,
}

impl Authenticator {
    /// A handler that admits nobody yet. A context can have only one.
    pub fn new(context: &Context) -> Result<Self, Error> {
        let socket = Socket::new(context, ffi::REP)?;
        socket.bind(ENDPOINT)?;
        // A socket's descriptor signals only after it has once been found empty.
        socket.events()?;
        Ok(Self {
            socket,
            allowed: HashSet::new(),
        })
    }

    pub fn allow(&mut self, key: PublicKey) {
        self.allowed.insert(key);
    }

    /// Answers the next waiting handshake, if there is one. Call it until it gives `None`.
    pub fn next_verdict(&self) -> Result<Option<ZapDecision>, Error> {
        let mut request = Vec::new();
        if !self.socket.recv(&mut request)? {
            return Ok(None);
        }
        let field = |index: usize| request.get(index).map_or(&[][..], |frame| frame);
        let key = curve_key(&request);
        let admitted = key.is_some_and(|key| self.allowed.contains(&key));
        let (code, text) = if admitted { ("200", "OK") } else { ("400", "No access") };
        if let Err(SendError::Other(error)) =
            self.socket
                .send([VERSION, field(1), code.as_bytes(), text.as_bytes(), b"", b""])
        {
            return Err(error);
        }
        Ok(Some(ZapDecision {
            admitted,
            key,
            address: String::from_utf8_lossy(field(3)).into_owned(),
        }))
    }
}

fn curve_key(request: &[Frame]) -> Option<PublicKey> {
    let [version, _id, domain, _address, _routing_id, mechanism, key] = request else {
        return None;
    };
    let expected = **version == *VERSION && **domain == *DOMAIN && **mechanism == *b"CURVE";
    expected.then(|| key[..].try_into().ok().map(PublicKey::from_bytes))?
}

impl AsFd for Authenticator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Authenticator {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
