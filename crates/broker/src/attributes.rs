// SPDX-License-Identifier: MPL-2.0
//! A broker's attributes: which there are, who may set each, and what its value must be.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::str::FromStr;
use std::time::Duration;

use ferroflux_format::peer_settings::{self, SettingKind, Treatment};
use ferroflux_format::{Idset, duration};
use ferroflux_wire::{Errno, Error};

use crate::ModuleSpec;

/// When an attribute may be set.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Settable {
    Never,
    AtStart,
    Always,
}

/// The form that an attribute's value must have.
#[derive(Clone, Copy)]
enum ValueForm {
    Text,
    Count,
    Level,
    ExitCode,
    /// A duration, or `none`.
    Duration,
    Idset,
    OneOf(&'static [&'static str]),
}

use Settable::{Always, AtStart, Never};

const FLAG: ValueForm = ValueForm::OneOf(&["0", "1"]);

/// Each attribute that a user may set, with its default. The broker's other attributes are read-only.
const SETTABLE: &[(&str, Settable, ValueForm, Option<&str>)] = &[
    (
        "broker.boot-method",
        AtStart,
        ValueForm::OneOf(&["single", "simple", "pmix", "config"]),
        None,
    ),
    ("broker.cleanup-timeout", Always, ValueForm::Duration, Some("none")),
    ("broker.critical-ranks", AtStart, ValueForm::Idset, None),
    ("broker.exit-norestart", AtStart, ValueForm::ExitCode, None),
    ("broker.module-nopanic", Always, ValueForm::Text, None),
    ("broker.quorum", AtStart, ValueForm::Count, None),
    ("broker.quorum-warn", AtStart, ValueForm::Duration, Some("1m")),
    ("broker.rc2_none", AtStart, ValueForm::Text, None),
    ("broker.sd-notify", AtStart, FLAG, None),
    ("broker.shutdown-timeout", Always, ValueForm::Duration, Some("none")),
    ("broker.shutdown-warn", Always, ValueForm::Duration, Some("1m")),
    ("config.path", AtStart, ValueForm::Text, None),
    ("hostname", AtStart, ValueForm::Text, None),
    ("local-uri", AtStart, ValueForm::Text, None),
    ("log-critical-level", Always, ValueForm::Level, Some("2")),
    ("log-filename", AtStart, ValueForm::Text, None),
    ("log-forward-level", Always, ValueForm::Level, Some("3")),
    ("log-level", Always, ValueForm::Level, Some("7")),
    ("log-ring-size", Always, ValueForm::Count, Some("1024")),
    ("log-stderr-level", Always, ValueForm::Level, Some("3")),
    (
        "log-stderr-mode",
        Always,
        ValueForm::OneOf(&["leader", "local"]),
        Some("leader"),
    ),
    ("rundir", AtStart, ValueForm::Text, None),
    ("rundir-cleanup", AtStart, FLAG, None),
    ("statedir", AtStart, ValueForm::Text, None),
    ("statedir-cleanup", AtStart, FLAG, None),
    ("tbon.connect_timeout", AtStart, ValueForm::Duration, None),
    ("tbon.fanout", AtStart, ValueForm::Count, None),
    ("tbon.interface-hint", AtStart, ValueForm::Text, None),
    ("tbon.prefertcp", AtStart, FLAG, None),
    ("tbon.tcp_user_timeout", AtStart, ValueForm::Duration, None),
    ("tbon.topo", AtStart, ValueForm::Text, None),
    ("tbon.torpid_max", AtStart, ValueForm::Duration, None),
    ("tbon.torpid_min", AtStart, ValueForm::Duration, None),
];

/// Users may set any attribute whose name has one of these prefixes.
const FREE_PREFIXES: [&str; 2] = ["test.", "vendor."];

/// The attributes of one broker.
pub struct Attributes {
    values: BTreeMap<String, String>,
    /// The settable attributes that are not in [`SETTABLE`]: those of modules, and those made by `flux setattr --force`.
    others: BTreeMap<String, Settable>,
    warnings: Vec<String>,
}

impl Attributes {
    /// Applies the attributes of the command line over the defaults. The error has a line for each bad one.
    pub fn new(given: &[(String, String)], specs: &[ModuleSpec]) -> Result<Attributes, Error> {
        let defaults = SETTABLE
            .iter()
            .filter_map(|(name, .., value)| Some((name.to_string(), (*value)?.to_owned())));
        let fixed = specs
            .iter()
            .flat_map(|spec| spec.attributes)
            .map(|name| (name.to_string(), AtStart));
        let live = specs
            .iter()
            .flat_map(|spec| spec.live_attributes)
            .map(|name| (name.to_string(), Always));
        let others = fixed.chain(live).collect();
        let mut attributes = Attributes {
            values: defaults.collect(),
            others,
            warnings: Vec::new(),
        };
        let mut faults = Vec::new();
        for (name, value) in given {
            let checked = match attributes.rule(name) {
                (Never, _) => attributes.take_from_peer(name, value),
                (_, form) => check(name, value, form),
            };
            faults.extend(checked.err());
            attributes.set(name, value);
        }
        crate::join_errors(&faults)?;
        Ok(attributes)
    }

    /// Takes an attribute that only flux-core has, if no result depends on it.
    fn take_from_peer(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let setting = peer_settings::find(SettingKind::Attribute, name, value).ok_or_else(|| self.unknown(name))?;
        match setting.treatment {
            Treatment::Refuse => return Err(Error::invalid(format_args!("attribute {setting}"))),
            Treatment::Warn => self.warnings.push(format!("attribute {setting}")),
            Treatment::Silent => {}
        }
        if name == "cron.directory" {
            require_no_crontabs(value).map_err(|error| error.context(name))?;
        }
        Ok(())
    }

    /// A warning for each attribute of the command line that has no effect.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn rule(&self, name: &str) -> (Settable, ValueForm) {
        match SETTABLE.iter().find(|rule| rule.0 == name) {
            Some(&(_, settable, form, _)) => (settable, form),
            None if FREE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => (Always, ValueForm::Text),
            None => (self.others.get(name).copied().unwrap_or(Never), ValueForm::Text),
        }
    }

    fn unknown(&self, name: &str) -> Error {
        let names = SETTABLE
            .iter()
            .map(|rule| rule.0)
            .chain(self.others.keys().map(String::as_str));
        let hint = crate::nearest(name, names).map_or_else(String::new, |near| format!("; did you mean {near}?"));
        Error::not_found(format_args!("no attribute named {name:?} can be set{hint}"))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn all(&self) -> &BTreeMap<String, String> {
        &self.values
    }

    /// The value of an attribute whose form is a number, or zero if it is not set.
    pub fn number<T: FromStr + Default>(&self, name: &str) -> T {
        self.get(name).and_then(|value| value.parse().ok()).unwrap_or_default()
    }

    /// The value of an attribute whose form is a duration, unless that is zero, infinite or not set.
    pub fn duration(&self, name: &str) -> Option<Duration> {
        let seconds = duration::parse(self.get(name)?).ok()?;
        (seconds > 0.0 && seconds.is_finite()).then(|| duration::saturating(seconds))
    }

    pub fn is_fixed(&self, name: &str) -> bool {
        self.rule(name).0 != Always
    }

    /// Sets an attribute for the broker itself.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.values.insert(name.into(), value.to_string());
    }

    /// Sets an attribute for the broker itself, unless a user has.
    pub fn set_default(&mut self, name: &str, value: impl ToString) {
        self.values.entry(name.into()).or_insert_with(|| value.to_string());
    }

    /// Sets an attribute for a user of a running broker. `force` allows a new name.
    pub fn change(&mut self, name: String, value: String, force: bool) -> Result<(), Error> {
        match self.rule(&name) {
            (Always, form) => check(&name, &value, form)?,
            (AtStart, _) => {
                return Err(Error::new(
                    Errno::EPERM,
                    "it can be set only when the broker starts, with -S",
                ));
            }
            (Never, _) if self.values.contains_key(&name) => return Err(Error::denied("it is read-only")),
            (Never, _) if force => {
                self.others.insert(name.clone(), Always);
            }
            (Never, _) => return Err(self.unknown(&name)),
        }
        self.values.insert(name, value);
        Ok(())
    }
}

/// Service files name a directory of crontabs that is usually empty or absent. One that holds a crontab, such as that of
/// a nightly backup, must not seem to be obeyed.
fn require_no_crontabs(directory: &str) -> Result<(), Error> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.map_err(|error| Error::from(error).context(directory))?,
    };
    for entry in entries {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            let cause = "would never run, since there is no `flux cron`; move it to the system's cron";
            return Err(Error::invalid(format_args!("{} {cause}", entry.path().display())));
        }
    }
    Ok(())
}

fn check(name: &str, value: &str, form: ValueForm) -> Result<(), Error> {
    let (holds, expected) = match form {
        ValueForm::Text => return Ok(()),
        ValueForm::Count => (value.parse::<u32>().is_ok(), "a whole number".into()),
        ValueForm::ExitCode => (value.parse::<u8>().is_ok(), "an exit code, up to 255".into()),
        ValueForm::Level => (
            value.parse::<i32>().is_ok_and(|level| level <= 7),
            "a log level, up to 7".into(),
        ),
        ValueForm::Duration => (
            value == "none" || duration::parse(value).is_ok(),
            "a duration such as 30s, or none".into(),
        ),
        ValueForm::Idset => (value.parse::<Idset>().is_ok(), "a set of ranks such as 0-3,7".into()),
        ValueForm::OneOf(choices) => (choices.contains(&value), choices.join(" or ")),
    };
    if holds {
        Ok(())
    } else {
        Err(Error::invalid(format_args!(
            "{name}: expected {expected}, found {value:?}"
        )))
    }
}
