// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the broker, which routes messages and hosts modules. It knows nothing of jobs.

mod config;
mod service;
mod tree;

pub use config::Config;
pub use ferroflux_wire::proto::log::Level;
pub use service::*;
pub use tree::Tree;
