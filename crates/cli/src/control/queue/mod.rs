// SPDX-License-Identifier: MPL-2.0
//! `flux queue`: the state of the queues (RFC 33), their switches, and waiting for them.

mod list;
mod switch;
mod wait;

pub use list::List;
pub use switch::{Disable, Enable, Start, Status, Stop};
pub use wait::{Drain, Idle};
