// SPDX-License-Identifier: MPL-2.0
//! The Rust side of the Python package, whose source is in `python/flux`.

mod campaign;
mod executor;
mod functions;
mod helper;
mod launch;
mod package;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<launch::Python>("python"),
    Command::new::<helper::PythonHelper>("python-helper"),
    Command::new::<executor::PythonExecutor>("python-executor"),
];
