// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the PMI-1 wire protocol (RFC 13), its server and its client.
//!
//! A launcher gives each process a socket, named by `PMI_FD`. Over it, in lock-step, the process puts keys, enters a
//! barrier, and gets the keys of the others. The [`Server`] does no I/O; the [`Client`] blocks on any stream.

mod client;
mod code;
mod line;
pub mod mapping;
mod names;
mod request;
mod response;
mod server;
mod singleton;

pub use client::{Client, ClientError, LaunchEnvironment};
pub use code::Code;
pub use line::ProtocolError;
pub use names::{NameRequest, NameResult, Names};
pub use request::PmiRequest;
pub use response::{PmiLimits, Response};
pub use server::{Entry, KeyScope, NODE_KEY_PREFIX, PmiAction, Server, ServerConfig};
pub use singleton::Singleton;
