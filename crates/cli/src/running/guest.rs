// SPDX-License-Identifier: MPL-2.0
//! `flux guest-shell`, which only `flux-imp` runs.

use std::process::ExitCode;

use anyhow::{Error, Result};

use crate::command::Run;

/// Internal: run the tasks of a guest's job
#[derive(clap::Parser)]
#[command(
    hide = true,
    after_help = "flux-imp starts this as the guest, once it has checked the signed request."
)]
pub struct GuestShellArgs {}

impl Run for GuestShellArgs {
    fn run(self) -> Result<ExitCode> {
        ferroflux_shell::run_guest()
            .map(ExitCode::from)
            .map_err(Error::from_boxed)
    }
}
