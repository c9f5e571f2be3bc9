// SPDX-License-Identifier: MPL-2.0
//! `flux job memo`.

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_client::job::MemberStatus;
use ferroflux_format::JobSelector;
use ferroflux_job::{Object, object};
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_manager;

use super::selection::{IndexOption, request_each};
use super::targets::parse_assignment;
use crate::command::Run;

/// Attach values to an active job, which `flux jobs` shows as {user.KEY}
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job memo $FLUX_JOB_ID step=7 phase=solve")]
pub struct MemoArgs {
    /// Leave the eventlog alone, so that the values are lost at a restart
    #[arg(long)]
    volatile: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The job, or @JOBID for the active jobs of an array
    #[arg(value_name = "JOBID")]
    id: JobSelector,
    /// A dotted key, and JSON or text; `null` removes the key, and `-` reads the value from standard input
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    values: Vec<(String, Json)>,
}

impl Run for MemoArgs {
    fn run(self) -> Result<ExitCode> {
        let mut memo = Json::Object(Object::new());
        for (key, mut value) in self.values {
            if value == "-" {
                let bytes = ferroflux_sys::input::read_from(io::stdin()).context("standard input")?;
                let text = ferroflux_format::text::decode(&bytes).context("standard input")?;
                value = serde_json::from_str(&text).unwrap_or(Json::String(text.into_owned()));
            }
            object::set_path(&mut memo, &key, value)?;
        }
        let memo: Object = serde_json::from_value(memo)?;
        let selection = self.index.select(&[self.id])?;
        request_each("flux-job", &selection, &MemberStatus::ACTIVE, |id| job_manager::Memo {
            id,
            volatile: self.volatile,
            memo: memo.clone(),
        })
    }
}
