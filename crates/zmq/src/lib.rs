// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: a safe binding to libzmq with CURVE, as much of it as the overlay network needs.
//!
//! Nothing here blocks, except dropping the last handle of a [`Context`], which waits for its sockets' linger time.
//!
//! # Polling
//! The descriptor of a [`Socket`], [`SocketMonitor`] or [`Authenticator`] becomes readable when the socket's state *may* have
//! changed, and any call on the socket can consume that signal. So before sleeping, after any send or receive, either
//! receive until there is nothing left, or check [`Socket::events`].
#![allow(unsafe_code)]

mod certificate;
mod context;
mod error;
mod ffi;
mod frame;
mod key;
mod monitor;
mod options;
mod socket;
pub mod z85;
mod zap;

pub use certificate::{Certificate, CertificateError};
pub use context::{Context, version};
pub use error::{Error, SendError};
pub use frame::Frame;
pub use key::{KeyError, KeyPair, PublicKey, SecretKey};
pub use monitor::{EventKind, HandshakeFailure, SocketEvent, SocketMonitor};
pub use socket::{Readiness, Socket};
pub use zap::{Authenticator, ZapDecision};
