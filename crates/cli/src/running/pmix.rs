// SPDX-License-Identifier: MPL-2.0
//! `flux pmix-server`, which only a job shell runs.

use std::process::ExitCode;

use anyhow::{Error, Result};

use crate::command::Run;

/// Internal: serve PMIx to the tasks of one job on this node
#[derive(clap::Parser)]
#[command(
    hide = true,
    after_help = "The job shell starts this when the first task calls PMIx_Init."
)]
pub struct PmixServerArgs {}

impl Run for PmixServerArgs {
    fn run(self) -> Result<ExitCode> {
        ferroflux_shell::run_pmix_server().map_err(Error::from_boxed)?;
        Ok(ExitCode::SUCCESS)
    }
}
