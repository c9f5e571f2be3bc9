// SPDX-License-Identifier: MPL-2.0
//! The connection for commands that wait for jobs. It reconnects when the instance restarts.

use std::time::Duration;

use anyhow::{Context, Result};
use ferroflux_client::Client;
use ferroflux_format::duration::Fsd;

use crate::output::progress::aside;
use crate::output::warning;

const VARIABLE: &str = "FLUX_RESTART_TIMEOUT";
const DEFAULT: Duration = Duration::from_secs(300);

/// Connects to the instance. If that has a `statedir` and goes away, the command says so and waits for it.
pub fn connect() -> Result<Client> {
    let timeout = match std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
        Some(text) => text.to_string_lossy().parse::<Fsd>().context(VARIABLE)?.0,
        None => DEFAULT,
    };
    let mut flux = Client::connect()?;
    flux.outlast_restarts(timeout, announce)?;
    Ok(flux)
}

/// Says that a command waits because its broker has no connection to this parent.
pub fn explain_wait(parent: &str) {
    aside(|| warning!("flux: this node's broker is waiting for {parent}; the command goes on once that is back"));
}

fn announce(timeout: Duration) {
    let limit = if timeout == Duration::MAX {
        String::new()
    } else {
        format!(" up to {}", Fsd(timeout))
    };
    aside(|| warning!("flux: the instance has gone away; waiting{limit} for it to restart"));
}
