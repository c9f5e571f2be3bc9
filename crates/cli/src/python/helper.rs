// SPDX-License-Identifier: MPL-2.0
//! `flux python-helper`, which only the Python package runs.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::functions::HelperCall;
use crate::command::Run;

/// Internal: answer each line of JSON with {"Ok": VALUE} or {"Err": CAUSE}, for the Python package
#[derive(clap::Parser)]
#[command(hide = true)]
pub struct PythonHelper;

impl Run for PythonHelper {
    fn run(self) -> Result<ExitCode> {
        let mut out = io::stdout().lock();
        for line in io::stdin().lock().split(b'\n') {
            // The caller may go at any time, and leave an answer unread.
            let Ok(line) = line else { break };
            let answer = serde_json::from_slice(&line)
                .map_err(Into::into)
                .and_then(HelperCall::answer);
            let mut reply = serde_json::to_vec(&answer.map_err(|error| format!("{error:#}")))?;
            reply.push(b'\n');
            out.write_all(&reply)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
