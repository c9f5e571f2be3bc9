// SPDX-License-Identifier: MPL-2.0
//! The configuration: TOML or JSON from files and the command line, merged into one table.
//!
//! Each service reads its own tables into types that refuse unknown keys. The keys of [`peer_settings`] stay in the
//! configuration, so that users get back what they wrote, and are hidden from those types.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use ferroflux_format::peer_settings::{self, Separated, SettingKind, Treatment};
use ferroflux_format::{json, text};
use ferroflux_wire::{Error, Json};
use serde::de::DeserializeOwned;

type ConfigTable = serde_json::Map<String, Json>;

/// The most parts in a dotted key; merging recurses that deep.
const MAX_KEY_PARTS: usize = 32;

/// A whole configuration.
#[derive(Clone, Debug, Default)]
pub struct Config {
    table: ConfigTable,
    /// `table`, split into the keys of [`peer_settings`] and the rest. `None` if it has no such key.
    separated: Option<Arc<Separated>>,
}

impl PartialEq for Config {
    fn eq(&self, other: &Config) -> bool {
        self.table == other.table
    }
}

impl Config {
    fn new(table: ConfigTable) -> Config {
        Config {
            separated: peer_settings::separate(SettingKind::ConfigKey, &table).map(Arc::new),
            table,
        }
    }

    /// Reads a file, as JSON if its name ends in `.json`; or merges the `*.toml` files of a directory in order of name.
    pub fn from_path(path: &Path) -> Result<Config, Error> {
        let at_path = |error: Error| error.context(path.display());
        if !path.is_dir() {
            let bytes = ferroflux_sys::input::read(path).map_err(|error| at_path(error.into()))?;
            let text = text::decode(&bytes).map_err(|error| at_path(Error::invalid(error)))?;
            let parse = if has_extension(path, "json") {
                Config::from_json_text
            } else {
                Config::from_toml
            };
            return parse(&text).map_err(at_path);
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut files: Vec<PathBuf> = entries.map_err(|error| at_path(error.into()))?;
        let hidden = |file: &Path| {
            file.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        files.retain(|file| file.extension() == Some("toml".as_ref()) && !hidden(file) && !file.is_dir());
        files.sort();
        let mut config = Config::default();
        for file in files {
            config.merge(Config::from_path(&file)?);
        }
        Ok(config)
    }

    /// Reads TOML, or JSON if the text begins with a brace.
    pub fn from_text(text: &str) -> Result<Config, Error> {
        if text.trim_start().starts_with('{') {
            Config::from_json_text(text)
        } else {
            Config::from_toml(text)
        }
    }

    /// Takes a JSON object.
    pub fn from_json(value: Json) -> Result<Config, Error> {
        match value {
            Json::Object(table) => Ok(Config::new(table)),
            _ => Err(Error::invalid("a configuration must be a table")),
        }
    }

    /// Reads the value of a `--conf` option: several lines of TOML or JSON, `KEY=VALUE`, a file, or the name of a
    /// file in `flux/config` under an XDG configuration directory.
    pub fn from_option(value: &str) -> Result<Config, Error> {
        if value.contains('\n') || value.starts_with('{') {
            Config::from_text(value)
        } else if let Some((key, value)) = value.split_once('=') {
            Config::from_key(
                key.trim(),
                serde_json::from_str(value).unwrap_or_else(|_| Json::from(value)),
            )
        } else if ["toml", "json"].iter().any(|kind| has_extension(value.as_ref(), kind)) || value.contains('/') {
            Config::from_path(value.as_ref())
        } else {
            let missing = || {
                Error::not_found(format_args!(
                    "no configuration is named {value:?}; expected KEY=VALUE, a .toml or .json file, or a name"
                ))
            };
            Config::from_path(&find_named(value).ok_or_else(missing)?)
        }
    }

    /// The configuration that has only this value, at a dotted key.
    pub fn from_key(key: &str, value: Json) -> Result<Config, Error> {
        if key.split('.').any(str::is_empty) || key.split('.').count() > MAX_KEY_PARTS {
            return Err(Error::invalid(format_args!("{key:?} is not a dotted key")));
        }
        Config::from_json(
            key.rsplit('.')
                .fold(value, |inner, name| Json::from_iter([(name, inner)])),
        )
    }

    fn from_toml(text: &str) -> Result<Config, Error> {
        let refuse = |error: toml::de::Error| Error::invalid(text::with_lookalike(error.to_string().trim_end(), text));
        let table = text.parse::<toml::Table>().map_err(refuse)?;
        Config::from_json(toml_to_json(toml::Value::Table(table)))
    }

    fn from_json_text(text: &str) -> Result<Config, Error> {
        Config::from_json(
            json::parse(text.as_bytes()).map_err(|error| Error::invalid(text::with_lookalike(error, text)))?,
        )
    }

    /// Overrides this configuration with `other`: tables are merged, and any other value is replaced.
    pub fn merge(&mut self, other: Config) {
        merge_tables(&mut self.table, other.table);
        *self = Config::new(std::mem::take(&mut self.table));
    }

    /// Removes the value at a dotted key, as [`json::remove_dotted`] does, and tells whether it was there.
    pub fn remove(&mut self, key: &str) -> bool {
        let removed = json::remove_dotted(&mut self.table, key);
        *self = Config::new(std::mem::take(&mut self.table));
        removed.is_some()
    }

    /// The value at a dotted key.
    pub fn get(&self, key: &str) -> Option<&Json> {
        json::get_dotted(&self.table, key)
    }

    /// Reads the table at a dotted key, if it is there. The error names the key that is wrong.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = json::get_dotted(self.peer_keys().map_or(&self.table, |separated| &separated.rest), key);
        value.map(json::from_value).transpose().map_err(|error| {
            let dot = if error.path.is_empty() || error.path.starts_with('[') {
                ""
            } else {
                "."
            };
            Error::invalid(format_args!(
                "configuration: {key}{dot}{}: {}",
                error.path, error.message
            ))
        })
    }

    /// The keys of flux-core and Fluxion that Ferroflux does not implement, if there are any, and the rest.
    pub fn peer_keys(&self) -> Option<&Separated> {
        self.separated.as_deref()
    }

    /// A warning for each key that is accepted but has no effect.
    pub fn warnings(&self) -> Vec<String> {
        let Some(keys) = self.peer_keys() else {
            return Vec::new();
        };
        keys.with(Treatment::Warn)
            .map(|key| format!("configuration: {key}"))
            .collect()
    }

    /// Reads the table at a dotted key, or gives its default.
    pub fn table<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, Error> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// The dotted keys whose values differ between this one and `other`, or that only one has. An array is one value.
    pub fn changed_keys(&self, other: &Config) -> Vec<String> {
        let mut keys = Vec::new();
        collect_changed_keys("", &self.table, &other.table, &mut keys);
        keys
    }

    /// The names at the top level.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.table.keys().map(String::as_str)
    }

    /// The whole configuration, as a JSON object.
    pub fn to_json(&self) -> Json {
        Json::Object(self.table.clone())
    }
}

fn has_extension(path: &Path, kind: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case(kind))
}

fn find_named(name: &str) -> Option<PathBuf> {
    let home = env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".config")));
    let others = env::var_os("XDG_CONFIG_DIRS").unwrap_or_else(|| "/etc/xdg".into());
    let files = |base: PathBuf| ["toml", "json"].map(|kind| base.join(format!("flux/config/{name}.{kind}")));
    home.into_iter()
        .chain(env::split_paths(&others))
        .flat_map(files)
        .find(|file| file.is_file())
}

fn collect_changed_keys(prefix: &str, old: &ConfigTable, new: &ConfigTable, keys: &mut Vec<String>) {
    let empty = ConfigTable::new();
    for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
        let key = format!("{prefix}{name}");
        match (old.get(name), new.get(name)) {
            (old, new) if old == new => {}
            (Some(Json::Object(old)), Some(Json::Object(new))) => collect_changed_keys(&(key + "."), old, new, keys),
            (Some(Json::Object(only)), None) | (None, Some(Json::Object(only))) if !only.is_empty() => {
                collect_changed_keys(&(key + "."), only, &empty, keys);
            }
            _ => keys.push(key),
        }
    }
}

fn merge_tables(below: &mut ConfigTable, above: ConfigTable) {
    for (name, value) in above {
        match (below.get_mut(&name), value) {
            (Some(Json::Object(inner)), Json::Object(table)) => merge_tables(inner, table),
            (_, value) => drop(below.insert(name, value)),
        }
    }
}

/// JSON has no dates and no infinity, so those become the text that they were written as.
fn toml_to_json(value: toml::Value) -> Json {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) if number.is_finite() => number.into(),
        toml::Value::Float(number) => number.to_string().into(),
        toml::Value::Boolean(flag) => flag.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(toml_to_json).collect(),
        toml::Value::Table(table) => table
            .into_iter()
            .map(|(name, value)| (name, toml_to_json(value)))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_are_laid_over_each_other() {
        let mut config = Config::from_option("[a]\nx = 1\ny = [1]\n").unwrap();
        for option in ["a.y=[2]", "a.z=text", "{\"b\": true}"] {
            config.merge(Config::from_option(option).unwrap());
        }
        assert_eq!(
            config.to_json(),
            json!({"a": {"x": 1, "y": [2], "z": "text"}, "b": true})
        );
    }

    #[test]
    fn a_directory_is_merged_in_order_of_name() {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("b.toml", "\u{feff}[t]\r\nx = 2"),
            ("a.toml", "[t]\nx = 1\ny = 1\n"),
            ("c.txt", "?"),
        ] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        assert_eq!(
            Config::from_path(directory.path()).unwrap().to_json(),
            json!({"t": {"x": 2, "y": 1}})
        );
    }

    #[test]
    fn a_file_is_known_by_its_extension_in_any_case() {
        let file = tempfile::Builder::new().suffix(".JSON").tempfile().unwrap();
        fs::write(&file, r#"{"a": 1}"#).unwrap();
        assert_eq!(Config::from_path(file.path()).unwrap().to_json(), json!({"a": 1}));
    }

    #[test]
    fn a_fault_that_cannot_be_seen_is_named() {
        for text in ["[a]\nb =\u{a0}true", "{\n\"a\":\u{a0}true}"] {
            let error = Config::from_text(text).unwrap_err().to_string();
            assert!(error.ends_with("line 2 has an unusual space, U+00A0"), "{error}");
        }
    }

    #[test]
    fn errors_name_the_key() {
        let config = Config::from_option("a.b=[1, \"two\"]").unwrap();
        let error = config.table::<Vec<u32>>("a.b").unwrap_err().to_string();
        assert!(
            error.contains("a.b[1]: invalid type: string \"two\", expected u32"),
            "{error}"
        );
        assert!(Config::from_option("a..b=1").is_err());
    }
}
