// SPDX-License-Identifier: MPL-2.0
//! `flux uri`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::{Form, Locator};

use crate::command::Run;

/// Print the address of an instance
#[derive(clap::Parser)]
#[command(after_help = "\
Targets:
  JOBID[/JOBID]...  an instance that is a job of this one; .. is the parent, and a leading / the outermost
  pid:PID           the instance of a broker or another process on this host
  slurm:JOBID       the instance in a Slurm job
  local://PATH, ssh://[USER@]HOST[:PORT]/PATH

Example:
  FLUX_URI=$(flux uri --wait $(flux batch -N2 --wrap sleep 60)) flux resource list")]
pub struct Resolve {
    /// Give the local:// form, which works only on the instance's first node
    #[arg(long)]
    local: bool,
    /// Give the ssh:// form, which works from other hosts
    #[arg(long, conflicts_with = "local")]
    remote: bool,
    /// Wait until the job has started its instance
    #[arg(long)]
    wait: bool,
    /// The instance
    target: String,
}

impl Run for Resolve {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let mut locator: Locator = self.target.parse()?;
        locator.wait |= self.wait;
        locator.form = self
            .local
            .then_some(Form::Local)
            .or(self.remote.then_some(Form::Remote))
            .or(locator.form);
        writeln!(io::stdout(), "{}", locator.resolve()?)?;
        Ok(ExitCode::SUCCESS)
    }
}
