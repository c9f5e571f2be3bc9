// SPDX-License-Identifier: MPL-2.0
//! Starting a process with its own limits, affinity, directory and descriptors, without copying the caller.
//!
//! `posix_spawn` can't set limits or affinity, and `fork` costs time in proportion to the caller's memory. So the child
//! borrows the caller's memory (`CLONE_VM | CLONE_VFORK`) until it has set itself up and called exec. The calling thread
//! waits meanwhile; other threads run on.

mod child;
mod command;
mod diagnosis;
mod script;
mod strings;
#[cfg(test)]
mod tests;
mod trampoline;

pub use child::Child;
pub use command::{Command, ProcessGroup, SpawnError, describe};
pub use strings::{SpawnEnvironment, Strings};
pub use trampoline::Spawner;
