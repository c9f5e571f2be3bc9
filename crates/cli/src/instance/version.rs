// SPDX-License-Identifier: MPL-2.0
//! `flux version`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_broker::COMPATIBLE_VERSION;
use ferroflux_client::{Client, Uri};

use crate::command::Run;

/// Print the version of Ferroflux, and that of flux-core whose commands it has
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux version")]
pub struct VersionArgs;

impl Run for VersionArgs {
    fn run(self) -> Result<ExitCode> {
        let mut out = io::stdout().lock();
        let mut line = |name: &str, value: &str| writeln!(out, "{name:<15} {value}");
        // Tools look for flux-core's two lines, to learn which commands and options there are.
        line("commands:", COMPATIBLE_VERSION)?;
        line("libflux-core:", COMPATIBLE_VERSION)?;
        line("ferroflux:", env!("CARGO_PKG_VERSION"))?;
        if let Some(uri) = Uri::from_env()? {
            let version = Client::connect_to(&uri).and_then(|mut flux| flux.attr("version"));
            line("broker:", &version.unwrap_or_else(|error| error.to_string()))?;
            line("FLUX_URI:", &uri.to_string())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
