// SPDX-License-Identifier: MPL-2.0
//! Dump archives, as flux-core writes and reads them: a tar file with a member for each value and each link.
//!
//! A member's path is its key with slashes for dots. A link's target is `KEY` or `NAMESPACE::KEY`. A key or link that
//! this form can't represent, such as a key with a slash in it, is also stored exactly in a pax header. A comment at
//! the start gives the [`DumpSource`]. Other readers ignore both.

mod read;
mod write;

use ferroflux_wire::proto::kvs::Op;
pub use read::{Member, Restore};
pub use write::{Dump, DumpProgress};

const EXACT_KEY: &str = "FERROFLUX.key";
const EXACT_LINK: &str = "FERROFLUX.link";

/// The key that tells the next job manager that its records come from a dump. It holds the name of a [`DumpSource`].
pub const RESTORED_KEY: &str = "ferroflux.restored";

/// The state of the instance when a dump was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DumpSource {
    /// A running instance, whose waiting jobs may have run since.
    Running,
    /// An instance that had ended.
    Stopped,
    /// The dump does not say.
    Unknown,
}

impl DumpSource {
    fn name(self) -> &'static str {
        match self {
            DumpSource::Running => "dump of a running instance",
            DumpSource::Stopped => "dump of a stopped instance",
            DumpSource::Unknown => "dump",
        }
    }

    /// The source that has this name.
    pub fn named(name: &[u8]) -> DumpSource {
        let mut known = [DumpSource::Running, DumpSource::Stopped].into_iter();
        known
            .find(|source| source.name().as_bytes() == name)
            .unwrap_or(DumpSource::Unknown)
    }

    /// Writes [`RESTORED_KEY`]. This belongs in the transaction that replaces the primary namespace.
    pub fn note_restore(self) -> Op {
        Op::put(RESTORED_KEY, self.name())
    }
}
