// SPDX-License-Identifier: MPL-2.0
//! `flux pmix-client`, which only a broker runs.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::command::Run;

/// Internal: talk to a launcher's PMIx server for a broker
#[derive(clap::Parser)]
#[command(
    hide = true,
    after_help = "A broker starts this by itself, under mpirun or srun --mpi=pmix."
)]
pub struct PmixClientArgs {}

impl Run for PmixClientArgs {
    fn run(self) -> Result<ExitCode> {
        ferroflux_broker::run_pmix_client().context("standard input is not a broker's socket")?;
        Ok(ExitCode::SUCCESS)
    }
}
