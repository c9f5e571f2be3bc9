// SPDX-License-Identifier: MPL-2.0
//! `flux python`: an interpreter that can import the package `flux`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use super::package;
use crate::command::Run;

/// Run Python with the package `flux`
///
/// The interpreter is $FLUX_PYTHON, or the python3 that the package is installed for, or else the one on PATH.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux python -c 'import flux; print(flux.Flux().attr_get(\"size\"))'")]
#[command(disable_help_flag = true)]
pub struct Python {
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// The arguments of Python
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Run for Python {
    fn run(self) -> Result<ExitCode> {
        let flux = env::current_exe().context("cannot find the flux command itself")?;
        let chosen = env::var_os("FLUX_PYTHON").filter(|name| !name.is_empty());
        let mut python = match installed_for(&flux).filter(|_| chosen.is_none()) {
            Some(interpreter) => Command::new(interpreter),
            None => {
                let mut path = package::write_out(&flux)?.into_os_string();
                if let Some(rest) = env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
                    path.extend([":".into(), rest]);
                }
                let mut python = Command::new(chosen.unwrap_or_else(|| "python3".into()));
                python.env("PYTHONPATH", path);
                python
            }
        };
        let error = python.args(self.arguments).exec();
        Err(error).with_context(|| format!("cannot run {}", python.get_program().display()))
    }
}

/// The interpreter beside `flux`, if pip or a distribution has installed the package for it.
fn installed_for(flux: &Path) -> Option<PathBuf> {
    let interpreter = flux.with_file_name("python3");
    let mut versions = fs::read_dir(flux.parent()?.with_file_name("lib")).ok()?.flatten();
    let is_installed = versions.any(|version| {
        version.file_name().as_encoded_bytes().starts_with(b"python3")
            && ["site-packages", "dist-packages"]
                .iter()
                .any(|site| version.path().join(site).join("flux/_native.py").exists())
    });
    (is_installed && interpreter.exists()).then_some(interpreter)
}
