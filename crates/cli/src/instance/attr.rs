// SPDX-License-Identifier: MPL-2.0
//! `flux getattr`, `flux lsattr` and `flux setattr`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_client::Client;
use ferroflux_wire::proto::broker::{AttrList, AttrSet};

use crate::command::Run;

/// Print an attribute of the broker
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux getattr size")]
pub struct AttrGetArgs {
    /// The attribute; `flux lsattr` lists them
    name: String,
}

impl Run for AttrGetArgs {
    fn run(self) -> Result<ExitCode> {
        writeln!(io::stdout(), "{}", Client::connect()?.attr(&self.name)?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// List the attributes of the broker
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux lsattr --values")]
pub struct AttrListArgs {
    /// Show their values too
    #[arg(short, long)]
    values: bool,
}

impl Run for AttrListArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut out) = (Client::connect()?, io::stdout().lock());
        let mut names = flux.call(&AttrList)?.names;
        names.sort();
        for name in names {
            if self.values {
                writeln!(
                    out,
                    "{name:<39} {}",
                    flux.optional_attr(&name)?.as_deref().unwrap_or("-")
                )?;
            } else {
                writeln!(out, "{name}")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Set an attribute of the broker
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux setattr log-stderr-level 7")]
pub struct AttrSetArgs {
    /// Allow a name that the broker does not know
    #[arg(short, long)]
    force: bool,
    /// The attribute
    name: String,
    /// Its new value
    #[arg(allow_hyphen_values = true)]
    value: String,
}

impl Run for AttrSetArgs {
    fn run(self) -> Result<ExitCode> {
        let request = AttrSet {
            name: self.name,
            value: self.value,
            force: self.force,
        };
        Client::connect()?
            .call(&request)
            .with_context(|| format!("cannot set {}", request.name))?;
        Ok(ExitCode::SUCCESS)
    }
}
