// SPDX-License-Identifier: MPL-2.0
//! The route stack of a request, which its responses unwind (RFC 3).
//!
//! On the wire a hop is an opaque string. Ours are numbers, written out only when a message leaves the process.

use std::fmt;
use std::sync::Arc;

use ferroflux_format::Rank;
use smallvec::SmallVec;

/// One step on the way back to the sender of a request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Hop {
    /// A connection to a broker's socket. A broker never reuses the number.
    Client(Rank, u64),
    /// One load of a module in a broker. A broker never reuses the number.
    Module(Rank, u64),
    /// A neighbour in the tree of brokers.
    Broker(Rank),
    /// A hop that another program pushed.
    Foreign(Arc<[u8]>),
}

impl Hop {
    /// Reads a route frame.
    pub fn parse(frame: &[u8]) -> Hop {
        let ours = str::from_utf8(frame).ok().and_then(|text| {
            let mut parts = text.split('-');
            let (kind, rank) = (parts.next()?, Rank(parts.next()?.parse().ok()?));
            let hop = match (kind, parts.next()) {
                ("client", Some(number)) => Hop::Client(rank, number.parse().ok()?),
                ("module", Some(number)) => Hop::Module(rank, number.parse().ok()?),
                ("broker", None) => Hop::Broker(rank),
                _ => return None,
            };
            // Another spelling of the same numbers is somebody else's hop, and must go back as it came.
            (hop.to_string() == text).then_some(hop)
        });
        ours.unwrap_or_else(|| Hop::Foreign(frame.into()))
    }

    /// The route frame.
    pub fn to_frame(&self) -> Vec<u8> {
        match self {
            Hop::Foreign(frame) => frame.to_vec(),
            ours => ours.to_string().into_bytes(),
        }
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Hop::Client(rank, number) => write!(f, "client-{}-{number}", rank.0),
            Hop::Module(rank, number) => write!(f, "module-{}-{number}", rank.0),
            Hop::Broker(rank) => write!(f, "broker-{}", rank.0),
            Hop::Foreign(frame) => write!(f, "{}", frame.escape_ascii()),
        }
    }
}

/// The hops that a request has taken, oldest first.
pub type Route = SmallVec<[Hop; 2]>;

/// The identity of the sender of a request: a key for its state in a service.
///
/// It is the whole route, since a client may write the first hops but never the ones that brokers push.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sender(pub Route);

impl Sender {
    /// The client or module at which the request entered the instance.
    pub fn entry(&self) -> Option<&Hop> {
        self.0.iter().rev().find(|hop| !matches!(hop, Hop::Broker(_)))
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, hop) in self.0.iter().enumerate() {
            write!(f, "{}{hop}", if index > 0 { "!" } else { "" })?;
        }
        Ok(())
    }
}
