// SPDX-License-Identifier: MPL-2.0
//! `flux module` for scripts that load Fluxion, in an instance that does not have it.
//!
//! The built-in scheduler does the work of both of Fluxion's modules. Their arguments are the keys of their tables, so
//! they are put in the configuration, where they are checked like any other key.

use anyhow::{Context, Result};
use ferroflux_client::{Client, Errno, Error};
use ferroflux_service::Config;
use ferroflux_wire::Json;
use ferroflux_wire::proto::broker::{ConfigGet, ConfigLoad};
use ferroflux_wire::proto::module;

use crate::output::warning;

const MODULES: [&str; 2] = ["sched-fluxion-resource", "sched-fluxion-qmanager"];
const SCHEDULER: &str = "sched";

/// Whether `error` says that the broker lacks the module `name`, and that is one of Fluxion's.
pub fn is_missing(name: &str, error: &Error) -> bool {
    error.errno == Errno::ENOENT && MODULES.contains(&name)
}

/// Applies a module's arguments, and loads the scheduler unless it is loaded.
pub fn load(flux: &mut Client, request: &module::LoadModule) -> Result<()> {
    if !request.args.is_empty() {
        let mut given = Config::default();
        for argument in &request.args {
            let (key, value) = argument.split_once('=').unwrap_or((argument, ""));
            given.merge(Config::from_key(&format!("{}.{key}", request.path), Json::from(value))?);
        }
        let warnings = given.warnings();
        let mut config = Config::from_json(flux.call(&ConfigGet)?)?;
        config.merge(given);
        flux.call(&ConfigLoad(config.to_json()))
            .with_context(|| format!("the arguments of {}", request.path))?;
        for text in warnings {
            warning!("flux-module: warning: {text}");
        }
    }
    match flux.call(&module::LoadModule {
        path: SCHEDULER.into(),
        name: None,
        args: Vec::new(),
        exec: false,
    }) {
        Err(error) if error.errno != Errno::EEXIST => Err(error.into()),
        _ => Ok(()),
    }
}

/// Removes the scheduler, unless the removal of Fluxion's other module already has.
pub fn remove(flux: &mut Client) -> Result<()> {
    match flux.call(&module::Remove {
        name: SCHEDULER.into(),
        cancel: false,
    }) {
        Err(error) if error.errno != Errno::ENOENT => Err(error.into()),
        _ => Ok(()),
    }
}
