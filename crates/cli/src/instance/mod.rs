// SPDX-License-Identifier: MPL-2.0
//! Commands that start instances, and that talk to the brokers themselves.

mod attr;
mod broker;
mod start;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<start::Start>("start"),
    Command::new::<broker::Broker>("broker"),
    Command::new::<attr::Get>("getattr"),
    Command::new::<attr::List>("lsattr"),
    Command::new::<attr::Set>("setattr"),
];
