// SPDX-License-Identifier: MPL-2.0
//! A binding to libpmix, versions 3 to 6. The library is loaded at run time, so `flux` runs where it is missing.

pub mod abi;
pub mod client;
pub mod library;
pub mod server;

pub use library::{Library, PmixError};
