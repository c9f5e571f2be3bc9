// SPDX-License-Identifier: MPL-2.0
//! A client library for Ferroflux and other Flux instances.
//!
//! A [`Client`] is one blocking connection to a broker. Any number of requests may be open on it at once.
//!
//! ```
//! let mut flux = ferroflux_client::Client::connect()?;
//! assert_eq!(flux.attr("rank")?, "0");
//! # Ok::<(), ferroflux_client::Error>(())
//! ```
//!
//! | To | Begin at |
//! |---|---|
//! | Submit, follow, list and cancel jobs | [`job`] |
//! | Submit and follow very many jobs | [`Submitter`], [`JobSet`] |
//! | Submit, list and bound arrays | [`Submitter::open_array`], [`Client::arrays`], [`Client::resolve_jobs`] |
//! | Run again what failed, or submit only what is left | [`Rerun`], [`Resumption`] |
//! | Read the parameters of many jobs, and explain their failures | [`Copies`], [`Table`], [`Failures`] |
//! | Read and write keys | [`kvs`] |
//! | Call a service | [`Client::call_json`], or with types [`Client::call`] |
//! | Read a stream of responses | [`Client::responses`] |
//! | Publish and receive events | [`Client::subscribe`] |
//! | Offer a service | [`Client::offer`] |
//! | Reach another instance | [`Locator`], [`Client::connect_to`] |
//! | Go on through a restart of the instance | [`Client::outlast_restarts`] |
//! | Share an event loop with other sources | [`Client::try_recv`] |
//!
//! The examples need an instance: `flux start cargo test --doc -p ferroflux-client` runs them.
#![warn(missing_docs)]

mod array;
mod connection;
mod copies;
mod debug;
mod event;
mod failures;
mod instance;
pub mod job;
mod job_control;
mod job_info;
mod job_list;
mod job_log;
mod job_output;
mod job_set;
pub mod kvs;
mod module;
mod parent_check;
mod reconnect;
mod rerun;
mod resolve;
mod resume;
mod rpc;
mod service;
mod sign;
mod submit;
mod submitter;
mod table;
mod uri;

pub use connection::Client;
pub use copies::Copies;
pub use failures::{FailedJob, FailureGroup, Failures, InstanceFailures, LastLine};
pub use ferroflux_format::Rank;
pub use ferroflux_jobspec as jobspec;
pub use ferroflux_wire::{Body, Bytes, Cred, Empty, Errno, Error, Json, Kind, Matchtag, Message, Raw, Rpc, Target};
pub use ferroflux_wire::{json_body, proto, rpc};
pub use job_set::{JobInterest, JobSet, JobUpdate};
pub use module::Module;
pub use parent_check::{AWAITED_PARENT, explain_waits};
pub use rerun::{Rerun, RerunAnswer, RerunJob};
pub use resolve::{Form, Locator, PROXY_REMOTE};
pub use resume::{ResumeStep, Resumption, WantedJob};
pub use rpc::{Pending, Untyped};
pub use sign::Signer;
pub use submit::{Batch, SentBatch, SubmitOptions};
pub use submitter::{SubmitAnswer, Submitter};
pub use table::Table;
pub use uri::Uri;
