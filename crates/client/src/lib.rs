// SPDX-License-Identifier: MPL-2.0
//! A client library for Ferroflux and other Flux instances.
//!
//! A [`Client`] is one blocking connection to a broker. Any number of requests may be open on it at once.
//!
//! ```no_run
//! let mut flux = ferroflux_client::Client::connect()?;
//! println!("{} brokers", flux.attr("size")?);
//! # Ok::<(), ferroflux_client::Error>(())
//! ```

mod connection;
mod instance;
pub mod job;
mod job_control;
mod job_info;
mod job_list;
mod job_log;
mod resolve;
mod rpc;
mod submit;
mod uri;

pub use connection::Client;
pub use ferroflux_jobspec as jobspec;
pub use ferroflux_wire::{Errno, Error, Message, Target, proto};
pub use resolve::{Form, Locator, PROXY_REMOTE};
pub use rpc::Pending;
pub use submit::{Batch, SentBatch, SubmitOptions};
pub use uri::Uri;
