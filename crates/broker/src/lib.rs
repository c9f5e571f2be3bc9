// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the broker, which routes messages and hosts modules. It knows nothing of jobs.

mod attributes;
mod boot;
mod broker;
mod directories;
mod options;
mod proxy;
mod settings;
mod sockets;
pub mod statedir;

pub use boot::{PMIX_CLIENT_COMMAND, run_pmix_client};
pub use broker::{BrokerExit, run, simulated};
pub use directories::is_kept;
use ferroflux_service::*;
use ferroflux_wire::Error;
pub use options::BrokerOptions;
pub use proxy::Proxy;

/// The release of flux-core whose commands and protocols Ferroflux has. Tools read it from the attribute `version`.
pub const COMPATIBLE_VERSION: &str = "0.88.0";

/// Fails if there are any errors, with the number of the first and a line for each.
fn join_errors(errors: &[Error]) -> Result<(), Error> {
    let Some(first) = errors.first() else { return Ok(()) };
    let lines: Vec<_> = errors.iter().map(Error::to_string).collect();
    Err(Error::new(first.errno, lines.join("\n")))
}

/// The choice that a misspelt name most likely meant.
fn nearest<'a>(name: &str, choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances = choices.map(|choice| (strsim::damerau_levenshtein(name, choice), choice));
    distances
        .min()
        .filter(|(distance, _)| *distance <= 2)
        .map(|(_, choice)| choice)
}
