// SPDX-License-Identifier: MPL-2.0
//! The check of a whole configuration, which reports all of its bad keys at once.

use ferroflux_format::peer_settings::{self, SettingKind, Treatment};
use ferroflux_wire::Error;

use super::{Tbon, Timing};
use crate::attributes::Attributes;
use crate::boot::Bootstrap;
use crate::{AccessPolicy, Config, ModuleSpec, Tree};

const OWN_TABLES: [&str; 4] = ["access", "bootstrap", "heartbeat", "tbon"];
/// Each fault costs another reading of the configuration, so no more than these are looked for.
const MAX_FAULTS: usize = 100;

/// Refuses a configuration that has a table which nothing reads, or that its reader refuses. The error has a line for
/// each fault.
pub fn check(config: &Config, attributes: &Attributes, specs: &[ModuleSpec]) -> Result<(), Error> {
    let mut search = FaultSearch::new(config)?;
    search.check_table_names(specs);
    search.run(&|config| Timing::new(config, attributes).map(drop));
    search.run(&check_topology);
    search.run(&|config| config.optional::<Bootstrap>("bootstrap").map(drop));
    search.run(&|config| AccessPolicy::read(config).map(drop));
    for spec in specs {
        search.run(&spec.check);
    }
    search.finish()
}

fn check_topology(config: &Config) -> Result<(), Error> {
    if let Some(name) = config.table::<Tbon>("tbon")?.topo.filter(|name| name != "custom") {
        Tree::named(&name, 1).map_err(|error| Error::invalid(format_args!("configuration: tbon.topo: {error}")))?;
    }
    Ok(())
}

/// A reader stops at its first fault. To find the next, the bad key is removed from a copy, which is then read again.
struct FaultSearch {
    remaining: Config,
    removed_keys: Vec<String>,
    faults: Vec<Error>,
}

impl FaultSearch {
    /// Begins with the faults of the keys that only flux-core and Fluxion have.
    fn new(config: &Config) -> Result<FaultSearch, Error> {
        let mut search = FaultSearch {
            remaining: config.clone(),
            removed_keys: Vec::new(),
            faults: Vec::new(),
        };
        if let Some(keys) = config.peer_keys() {
            let refused = keys.with(Treatment::Refuse);
            search
                .faults
                .extend(refused.map(|key| Error::invalid(format_args!("configuration: {key}"))));
            search.remaining = Config::from_json(keys.rest.clone().into())?;
        }
        Ok(search)
    }

    fn check_table_names(&mut self, specs: &[ModuleSpec]) {
        let mut known: Vec<&str> = specs
            .iter()
            .flat_map(|spec| spec.tables)
            .chain(&OWN_TABLES)
            .copied()
            .collect();
        known.sort_unstable();
        known.dedup();
        for name in self
            .remaining
            .names()
            .filter(|name| !known.contains(name))
            .take(MAX_FAULTS)
        {
            let keys = self.remaining.get(name).and_then(|table| table.as_object());
            // In a table that only flux-core has, the keys that flux-core knows are already removed. The rest are typos.
            if let Some(keys) = keys.filter(|_| peer_settings::is_listed(SettingKind::ConfigKey, name)) {
                let unknown = |key| Error::invalid(format_args!("configuration: {name}.{key}: unknown field `{key}`"));
                self.faults.extend(keys.keys().map(unknown));
                continue;
            }
            let hint = match crate::nearest(name, known.iter().copied()) {
                Some(near) => format!("did you mean [{near}]?"),
                None => format!("expected one of {}", known.join(", ")),
            };
            self.faults.push(Error::invalid(format_args!(
                "configuration: [{name}] is not supported; {hint}"
            )));
        }
    }

    /// Collects the faults that one reader finds.
    fn run(&mut self, reader: &dyn Fn(&Config) -> Result<(), Error>) {
        while self.faults.len() < MAX_FAULTS {
            let Err(fault) = reader(&self.remaining) else { return };
            let key = key_of(&fault).map(str::to_owned);
            if !self.follows_from_a_removal(key.as_deref()) && !self.faults.iter().any(|old| old.text == fault.text) {
                self.faults.push(fault);
            }
            match key {
                Some(key) if self.remaining.remove(&key) => self.removed_keys.push(key),
                _ => return,
            }
        }
    }

    /// Whether one of our removals may have caused a fault: it is in a table that we have removed a key from, or it names
    /// no key. If it is the user's after all, it is reported once they have fixed the others.
    fn follows_from_a_removal(&self, key: Option<&str>) -> bool {
        let is_below = |removed: &str, table| {
            removed
                .strip_prefix(table)
                .is_some_and(|rest| rest.starts_with(['.', '[']))
        };
        self.removed_keys
            .iter()
            .any(|removed| key.is_none_or(|table| is_below(removed, table)))
    }

    fn finish(mut self) -> Result<(), Error> {
        if self.faults.len() >= MAX_FAULTS {
            self.faults.truncate(MAX_FAULTS);
            self.faults
                .push(Error::invalid("configuration: no more faults were looked for"));
        }
        crate::join_errors(&self.faults)
    }
}

/// The key in an error of the form `configuration: KEY: CAUSE`, which is the form that [`Config::table`] gives.
fn key_of(fault: &Error) -> Option<&str> {
    let (key, _) = fault.text.strip_prefix("configuration: ")?.split_once(": ")?;
    Some(key).filter(|key| !key.contains(' '))
}
