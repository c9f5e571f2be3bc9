// SPDX-License-Identifier: MPL-2.0
//! Dump archives, as flux-core writes and reads them: a tar file with a member for each value and each link.
//!
//! A member's path is its key with slashes for dots. A link's target is `KEY` or `NAMESPACE::KEY`. What that would
//! garble, such as a key with a slash in it, is also given exactly in a pax header that other readers pass over.

mod read;
mod write;

pub use read::{Member, Restore};
pub use write::{Dump, Progress};

const EXACT_KEY: &str = "FERROFLUX.key";
const EXACT_LINK: &str = "FERROFLUX.link";
