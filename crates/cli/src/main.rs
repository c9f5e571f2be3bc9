// SPDX-License-Identifier: MPL-2.0
//! The `flux` command. Each folder holds the commands of one area, a file each; they parse and print, and leave the
//! work to the libraries.

mod command;
mod control;
mod dispatch;
mod front;
mod instance;
mod listing;
mod output;
mod python;
mod reconnecting;
mod remote;
mod resource;
mod running;
mod sched;
mod storage;
mod submit;

use std::process::ExitCode;

use command::Command;

/// Every command.
const AREAS: &[&[Command]] = &[
    instance::COMMANDS,
    remote::COMMANDS,
    submit::COMMANDS,
    control::COMMANDS,
    listing::COMMANDS,
    python::COMMANDS,
    running::COMMANDS,
    resource::COMMANDS,
    sched::COMMANDS,
    storage::COMMANDS,
    front::COMMANDS,
];

fn main() -> ExitCode {
    ferroflux_sys::heap::keep_buffers();
    ferroflux_client::explain_waits(reconnecting::explain_wait);
    dispatch::run(AREAS, std::env::args_os().skip(1).collect())
}
