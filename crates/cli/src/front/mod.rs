// SPDX-License-Identifier: MPL-2.0
//! The parts of `flux` that belong to no one command: global options, external commands, manual pages and completions.

pub mod env;
pub mod external;
mod generate;
mod manual;
mod options;

pub use options::OptionsArgs;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<env::Env>("env"),
    Command::new::<generate::Completions>("completions"),
    Command::new::<generate::Generate>("generate"),
];
