// SPDX-License-Identifier: MPL-2.0
//! Settings of flux-core, Fluxion and common site plug-ins that Ferroflux does not implement.
//!
//! Files and scripts that were written for those programs name such settings. One is taken if leaving it out changes
//! no result, and refused if it would. A name that is neither implemented nor in the table is refused as unknown.

mod table;

use std::fmt;

use serde_json::{Map, Value};

use crate::json;
pub use table::SETTINGS;

type Object = Map<String, Value>;

/// Where a setting is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingKind {
    /// A dotted key of the configuration.
    ConfigKey,
    /// A broker attribute, as `-S` sets it.
    Attribute,
    /// A dotted shell option, as `-o` sets it.
    ShellOption,
}

/// How Ferroflux treats a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It is accepted silently, since it asks for what Ferroflux does anyway.
    Silent,
    /// It is taken with a warning. It has no effect, and no result depends on it.
    Warn,
    /// It is refused, since a result would differ without it.
    Refuse,
}

/// A row of [`SETTINGS`].
#[derive(Debug)]
pub struct PeerSetting {
    /// Where it is written.
    pub kind: SettingKind,
    /// Its dotted name.
    pub name: &'static str,
    /// The values that the row is for, as text or compact JSON. With none listed, it is for every value.
    pub values: &'static [&'static str],
    /// How it is treated.
    pub treatment: Treatment,
    /// Why, or what to use instead. A silent row needs no reason.
    pub reason: &'static str,
}

impl PeerSetting {
    fn covers(&self, value: &str) -> bool {
        self.values.is_empty() || self.values.contains(&value)
    }

    /// Whether `object` has this setting, with a value that the row is for.
    fn is_in(&self, object: &Object) -> bool {
        match json::get_dotted(object, self.name) {
            Some(Value::String(text)) => self.covers(text),
            Some(other) => self.covers(&other.to_string()),
            None => false,
        }
    }
}

impl fmt::Display for PeerSetting {
    /// The warning, or the refusal.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.treatment {
            Treatment::Refuse => write!(formatter, "{} is not supported: {}", self.name, self.reason),
            _ => write!(formatter, "{} has no effect: {}", self.name, self.reason),
        }
    }
}

fn rows(kind: SettingKind) -> impl Iterator<Item = &'static PeerSetting> {
    SETTINGS.iter().filter(move |setting| setting.kind == kind)
}

/// The row for one name and value, if there is one.
pub fn find(kind: SettingKind, name: &str, value: &str) -> Option<&'static PeerSetting> {
    rows(kind).find(|setting| setting.name == name && setting.covers(value))
}

/// Whether the table has a row for this top-level name.
pub fn is_listed(kind: SettingKind, name: &str) -> bool {
    rows(kind).any(|setting| setting.name == name)
}

/// An object of settings, split into those of the table and the rest.
#[derive(Debug)]
pub struct Separated {
    /// The settings that are not in the table, which the caller must parse.
    pub rest: Object,
    /// The row of each setting that was taken out.
    pub found: Vec<&'static PeerSetting>,
}

impl Separated {
    /// The settings that get this treatment.
    pub fn with(&self, treatment: Treatment) -> impl Iterator<Item = &'static PeerSetting> {
        self.found
            .iter()
            .copied()
            .filter(move |setting| setting.treatment == treatment)
    }
}

/// Takes the settings of the table out of a copy of `object`. Gives `None`, and copies nothing, if it has none.
pub fn separate(kind: SettingKind, object: &Object) -> Option<Separated> {
    if !rows(kind).any(|setting| setting.is_in(object)) {
        return None;
    }
    let mut separated = Separated {
        rest: object.clone(),
        found: Vec::new(),
    };
    // A row removes the setting that it matches before the next row is tried. So the first matching row decides, and a
    // row for the value `{}` removes a table once its keys have all been removed.
    for setting in rows(kind) {
        if setting.is_in(&separated.rest) {
            json::remove_dotted(&mut separated.rest, setting.name);
            separated.found.push(setting);
        }
    }
    Some(separated)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_row_that_fits_decides_and_unknown_names_stay() {
        let config =
            json!({"tbon": {"zmqdebug": 0, "zmq_io_threads": 4}, "archive": {"period": "1m"}, "systemd": {"x": 1}});
        let separated = separate(SettingKind::ConfigKey, config.as_object().unwrap()).unwrap();
        assert_eq!(
            Value::Object(separated.rest.clone()),
            json!({"tbon": {}, "systemd": {"x": 1}})
        );
        let warned: Vec<_> = separated.with(Treatment::Warn).map(|setting| setting.name).collect();
        assert_eq!(warned, ["archive.period", "tbon.zmq_io_threads"]);
    }

    #[test]
    fn every_row_can_be_reached_and_gives_its_reason() {
        for (index, setting) in SETTINGS.iter().enumerate() {
            let hides = |above: &PeerSetting| {
                above.kind == setting.kind && above.name == setting.name && above.values.is_empty()
            };
            assert!(!SETTINGS[..index].iter().any(hides), "{}", setting.name);
            assert_eq!(
                setting.reason.is_empty(),
                setting.treatment == Treatment::Silent,
                "{}",
                setting.name
            );
        }
    }
}
