// SPDX-License-Identifier: MPL-2.0
//! `flux queue`: the state of the queues (RFC 33), their switches, and waiting for them.

mod list;
mod switch;
mod wait;

pub use list::QueueListArgs;
pub use switch::{Disable, Enable, QueueStartArgs, QueueStatusArgs, Stop};
pub use wait::{Idle, QueueWaitDrainArgs};
