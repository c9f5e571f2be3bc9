// SPDX-License-Identifier: MPL-2.0
//! Commands about scheduling.

mod explain;
mod plot;
mod simulate;

use crate::command::Command;

pub const COMMANDS: &[Command] = &[
    Command::new::<explain::ExplainArgs>("job explain"),
    Command::new::<simulate::Simulate>("simulate"),
];
