// SPDX-License-Identifier: MPL-2.0
//! The options that stand before the command, as in `flux --parent jobs`.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use clap::error::ErrorKind;
use ferroflux_client::kvs::NAMESPACE_VARIABLE;
use ferroflux_client::{Client, Locator, PROXY_REMOTE};
use ferroflux_format::text;

use crate::output::warning;

/// Run jobs on a cluster, and manage the instances that schedule them
///
/// A program flux-NAME in FLUX_EXEC_PATH or PATH runs as `flux NAME`. Commands find their instance through FLUX_URI,
/// and use no colour if NO_COLOR is set.
#[derive(Default, Parser)]
#[command(
    name = "flux",
    no_binary_name = true,
    args_override_self = true,
    max_term_width = 120
)]
#[command(after_help = "Examples:\n  flux start flux run -n2 hostname\n  flux --parent jobs")]
pub struct OptionsArgs {
    /// Act on the instance that this one runs in; repeat it to go further out
    #[arg(short, long, action = clap::ArgAction::Count)]
    parent: u8,
    /// Act on the outermost instance
    #[arg(short, long)]
    root: bool,
    /// Say where the command is looked for and found
    #[arg(short, long)]
    verbose: bool,
    /// The same as `flux version`
    #[arg(short = 'V', long)]
    version: bool,
}

impl OptionsArgs {
    /// Takes the options off the front of `arguments`. With `--parent` or `--root`, the process starts over in the
    /// environment of that instance, which the command's own children then have too.
    pub fn take(arguments: &mut Vec<OsString>) -> Result<OptionsArgs> {
        let count = arguments
            .iter()
            .take_while(|word| word.as_encoded_bytes().starts_with(b"-"))
            .count();
        if count == 0 {
            return Ok(OptionsArgs::default());
        }
        let options = match OptionsArgs::try_parse_from(arguments.drain(..count)) {
            Err(error) if error.kind() == ErrorKind::DisplayHelp => {
                *arguments = vec!["--help".into()];
                return Ok(OptionsArgs::default());
            }
            options => options?,
        };
        if options.version {
            *arguments = vec!["version".into()];
        }
        let levels = if options.root {
            usize::MAX
        } else {
            options.parent.into()
        };
        if levels > 0 {
            let mut again = Command::new(env::current_exe()?);
            again.args(options.verbose.then_some("--verbose")).args(arguments);
            move_outwards(&mut again, levels).context(if options.root { "--root" } else { "--parent" })?;
            return Err(again.exec()).context("cannot start again");
        }
        Ok(options)
    }

    /// Prints a step of the search for the command, under `--verbose`.
    pub fn announce(&self, step: impl Display) {
        if self.verbose {
            warning!("flux: {}", text::escape(&step.to_string()));
        }
    }
}

/// Gives `command` the address and namespace of the instance so many levels out, or of the outermost.
fn move_outwards(command: &mut Command, levels: usize) -> Result<()> {
    let (mut flux, mut path) = (Client::connect()?, String::from("."));
    for _ in 0..levels {
        if flux.optional_attr("parent-uri")?.is_none() {
            break;
        }
        match flux.optional_attr("parent-kvs-namespace")? {
            Some(namespace) => command.env(NAMESPACE_VARIABLE, namespace),
            None => command.env_remove(NAMESPACE_VARIABLE),
        };
        path.push_str("/..");
        let uri = path.parse::<Locator>()?.resolve()?;
        command.env("FLUX_URI", uri.to_string()).env_remove(PROXY_REMOTE);
        flux = Client::connect_to(&uri)?;
    }
    Ok(())
}
