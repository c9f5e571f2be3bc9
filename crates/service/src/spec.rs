// SPDX-License-Identifier: MPL-2.0
//! The description of a built-in module, and the setup that a broker builds it from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ferroflux_format::{Hostlist, JobId, Rank, UserId};
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::RECOVERY_MODE;

use super::Module;
use crate::{Config, Tree};

/// The brokers that load a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranks {
    /// Rank 0 alone.
    Leader,
    /// Every rank.
    All,
}

/// Where a module runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In the broker's loop. Messages need no switch of threads, but slow work delays the whole broker.
    Loop,
    /// On a thread of its own, where it is also built.
    Thread,
}

/// A built-in module.
#[derive(Clone, Copy, Debug)]
pub struct ModuleSpec {
    /// Its name. It serves this name, and the first word of each of its topics.
    pub name: &'static str,
    /// Other names by which it can be loaded and removed, unless an outside module has them.
    pub aliases: &'static [&'static str],
    /// The brokers that load it.
    pub ranks: Ranks,
    /// Where it runs.
    pub placement: Placement,
    /// Whether it cannot be removed or reloaded.
    pub permanent: bool,
    /// Whether it is loaded in recovery mode; see [`is_in_recovery`].
    pub in_recovery: bool,
    /// The words that `flux module load` may pass to it.
    pub arguments: &'static [&'static str],
    /// The top-level configuration tables that it reads. A table that nothing reads is refused.
    pub tables: &'static [&'static str],
    /// The attributes that `-S` may set for it. An attribute that nothing reads is refused.
    pub attributes: &'static [&'static str],
    /// The attributes that it reads at each use, so that `flux setattr` may change them.
    pub live_attributes: &'static [&'static str],
    /// Checks a configuration, at the start and before each reload.
    pub check: fn(&Config) -> Result<(), Error>,
    /// Builds it, usually as `Ok(Hosted::boxed(service))`. An error stops the start with its text.
    pub build: fn(&Setup) -> Result<Box<dyn Module>, Error>,
}

impl ModuleSpec {
    /// A module in the loop of rank 0 that has no settings. Change the rest with `..ModuleSpec::new(…)`.
    pub const fn new(name: &'static str, build: fn(&Setup) -> Result<Box<dyn Module>, Error>) -> Self {
        let (ranks, placement) = (Ranks::Leader, Placement::Loop);
        ModuleSpec {
            name,
            aliases: &[],
            ranks,
            placement,
            permanent: false,
            in_recovery: true,
            arguments: &[],
            tables: &[],
            attributes: &[],
            live_attributes: &[],
            check: |_| Ok(()),
            build,
        }
    }
}

/// The facts about its broker that a module is built from.
#[derive(Clone)]
pub struct Setup {
    /// This broker's rank.
    pub rank: Rank,
    /// The instance's size, and how its brokers are connected.
    pub tree: Tree,
    /// The host of each rank, in order.
    pub hosts: Arc<Hostlist>,
    /// The user who runs the instance.
    pub owner: UserId,
    /// This broker's own directory. It is removed at the end.
    pub rundir: PathBuf,
    /// Where durable state is kept, if the instance has any.
    pub statedir: Option<PathBuf>,
    /// The job that this instance runs as, if it is nested. [`super::Context::enclosing`] reaches its instance.
    pub enclosing_job: Option<JobId>,
    /// The broker's attributes, such as `local-uri`, `instance-level` and `jobid-path`.
    pub attributes: Arc<BTreeMap<String, String>>,
    /// The configuration.
    pub config: Arc<Config>,
    /// Those of [`ModuleSpec::arguments`] that were passed.
    pub arguments: Vec<String>,
}

impl Setup {
    /// See [`is_in_recovery`].
    pub fn is_in_recovery(&self) -> bool {
        is_in_recovery(&self.attributes)
    }
}

/// Whether a broker with these attributes is in recovery mode, in which stored state is inspected and no job runs.
pub fn is_in_recovery(attributes: &BTreeMap<String, String>) -> bool {
    attributes.get(RECOVERY_MODE).is_some_and(|value| value != "0")
}
