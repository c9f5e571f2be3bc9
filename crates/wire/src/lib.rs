// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: messages (RFC 3), remote procedure calls (RFC 6) and the payload of each topic.
//!
//! Nothing here does I/O.

pub mod binary;
mod body;
pub mod codec;
mod cred;
mod error;
pub mod job_updates;
mod message;
pub mod proto;
mod route;

pub use body::{Body, Empty, Event, Json, Mode, Payload, Raw, Rpc, decode_json, encode_json};
pub use bytes::Bytes;
pub use cred::{Cred, Roles};
pub use error::{Errno, Error};
pub use message::{Flags, Kind, Matchtag, Message, Target, Topic};
pub use route::{Hop, Route, Sender};
