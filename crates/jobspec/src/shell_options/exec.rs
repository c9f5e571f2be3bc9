// SPDX-License-Identifier: MPL-2.0
//! `attributes.system.exec`: a mock or an outside job shell, in place of the built-in shell.

use ferroflux_format::json;
use serde::Deserialize;

use super::{Seconds, ShellOptionError};
use crate::Object;

/// The settings for the execution service.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExecOptions {
    /// Makes this a mock job, which goes through every state and starts no process.
    pub test: Option<MockOptions>,
    /// A program that is started once on each node, with the job's id as its argument (RFC 16).
    pub job_shell: Option<String>,
}

/// The run that a mock job simulates.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "an object such as {\"run_duration\": \"1s\"}"
)]
pub struct MockOptions {
    /// How long it runs; by default, as long as the jobspec's duration.
    pub run_duration: Option<Seconds>,
    /// The status that it finishes with.
    pub wait_status: u16,
    /// When it fails, if it does.
    pub mock_exception: Option<MockPhase>,
}

/// When a mock job fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MockPhase {
    /// Before its start.
    Init,
    /// Just after its start.
    Run,
}

impl ExecOptions {
    /// Reads and checks the settings.
    pub fn parse(settings: &Object) -> Result<ExecOptions, ShellOptionError> {
        json::from_value(&settings.clone().into()).map_err(ShellOptionError::Exec)
    }
}
