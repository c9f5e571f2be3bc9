// SPDX-License-Identifier: MPL-2.0
//! `flux env`.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use super::external::is_program;
use crate::command::Run;

/// Print the variables that lead a shell to this `flux` and its instance, or run a command with them
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  eval \"$(flux --parent env)\"\n  flux env DEBUG=1 ./workflow.sh")]
pub struct Env {
    /// The arguments of env(1): settings, and then a command
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run for Env {
    fn run(self) -> Result<ExitCode> {
        let path = search_path()?;
        if !self.command.is_empty() {
            return Err(Command::new("env").env("PATH", path).args(self.command).exec()).context("cannot run env");
        }
        let inherited = ["FLUX_URI", "FLUX_KVS_NAMESPACE"].map(|name| Some((name, env::var_os(name)?)));
        for (name, value) in [("PATH", path)].into_iter().chain(inherited.into_iter().flatten()) {
            let quoted = shlex::bytes::try_quote(value.as_bytes())?;
            io::stdout().write_all(&[b"export ", name.as_bytes(), b"=", &quoted, b"\n"].concat())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// `PATH`, with this program's directory in front unless the first `flux` on it is this one already.
fn search_path() -> Result<OsString> {
    let path = inherited_path();
    let Some(own) = own_path_if_hidden()? else {
        return Ok(path);
    };
    Ok(env::join_paths(
        own.parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(env::split_paths(&path)),
    )?)
}

/// The path of this program, unless the plain name `flux` leads to it from any directory.
pub fn own_path_if_hidden() -> Result<Option<PathBuf>> {
    let own = env::current_exe()?;
    let first = env::split_paths(&inherited_path())
        .map(|directory| directory.join("flux"))
        .find(|flux| is_program(flux));
    let is_found = first.is_some_and(|flux| flux.is_absolute() && flux.canonicalize().is_ok_and(|flux| flux == own));
    Ok((!is_found).then_some(own))
}

fn inherited_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into())
}
