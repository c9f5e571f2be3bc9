// SPDX-License-Identifier: MPL-2.0
//! Named formats (`--format=long`): a command's own, and those in `flux/COMMAND.{json,toml,yaml}` under the XDG
//! configuration directories. The files are read only when a name is not built in.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ferroflux_format::text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Format, Row};

/// The keys that may stand beside `formats`, each with its table.
const SETTINGS: &[(Option<&str>, &str)] = &[(Some("list"), "hidden-queues")];

/// A format that a command always has.
pub struct Builtin {
    /// Its name for `--format`. Every command has a `default`.
    pub name: &'static str,
    /// Its line in `--format=help`.
    pub description: &'static str,
    /// The format string.
    pub format: &'static str,
}

/// Where a command's formats come from.
pub struct NamedFormats {
    /// The configuration files' name without its extension, such as `flux-resource`.
    pub file: &'static str,
    /// The table in those files that holds `formats`, such as `list`; `None` for the top.
    pub table: Option<&'static str>,
    /// The environment variable that replaces `default`.
    pub variable: &'static str,
    /// The built-in formats.
    pub builtin: &'static [Builtin],
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct NamedFormat {
    #[serde(default)]
    description: String,
    format: String,
}

impl NamedFormats {
    /// The format that the value of `--format` stands for: a format string, a name, or by its absence the default.
    /// `help` and `get-config=NAME` are answered on standard output, and give `None`: the command is then done.
    pub fn select<R: Row>(&self, option: Option<&str>) -> Result<Option<Format<R>>> {
        let from_environment = env::var(self.variable).ok().filter(|choice| !choice.is_empty());
        let choice = option.or(from_environment.as_deref()).unwrap_or("default");
        if choice.contains('{') {
            return Ok(Some(Format::parse(choice)?));
        }
        if let Some(builtin) = self.builtin.iter().find(|builtin| builtin.name == choice) {
            return Ok(Some(Format::parse(builtin.format)?));
        }
        let formats = self.all()?;
        let mut out = io::stdout().lock();
        if choice == "help" {
            writeln!(out, "Named formats:\n")?;
            for (name, entry) in &formats {
                writeln!(out, "  {name:<12} {}", entry.description)?;
            }
            return Ok(None);
        }
        let wanted_as_config = choice.strip_prefix("get-config=");
        let name = wanted_as_config.unwrap_or(choice);
        let Some((_, entry)) = formats.iter().find(|(known, _)| known == name) else {
            let names: Vec<_> = formats.iter().map(|(name, _)| name.as_str()).collect();
            bail!(
                "no format is named '{name}': use one of {}, or a format string with {{fields}}",
                names.join(", ")
            );
        };
        if wanted_as_config.is_some() {
            let table = self.table.map(|table| format!("{table}.")).unwrap_or_default();
            write!(out, "[{table}formats.{name}]\n{}", toml::to_string(entry)?)?;
            return Ok(None);
        }
        Ok(Some(
            Format::parse(&entry.format).with_context(|| format!("the format named '{name}'"))?,
        ))
    }

    /// The value of one of [`SETTINGS`] in the last file that has it.
    pub fn setting<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        let mut setting = T::default();
        self.each_value(key, |value| {
            serde_json::from_value(value)
                .map(|value| setting = value)
                .context(key.to_owned())
        })?;
        Ok(setting)
    }

    /// The built-in formats, then the configured ones.
    fn all(&self) -> Result<Vec<(String, NamedFormat)>> {
        let mut configured = BTreeMap::new();
        self.each_value("formats", |value| {
            let formats =
                serde_path_to_error::deserialize::<_, BTreeMap<String, NamedFormat>>(value).context("formats")?;
            if let Some(builtin) = self.builtin.iter().find(|builtin| formats.contains_key(builtin.name)) {
                bail!("the format '{}' is built in: give yours another name", builtin.name);
            }
            configured.extend(formats);
            Ok(())
        })?;
        let builtin = self.builtin.iter().map(|builtin| {
            (
                builtin.name.into(),
                NamedFormat {
                    description: builtin.description.into(),
                    format: builtin.format.into(),
                },
            )
        });
        Ok(builtin.chain(configured).collect())
    }

    /// Calls `take` with each file's value under `key`, in order of rising precedence.
    fn each_value(&self, key: &str, mut take: impl FnMut(serde_json::Value) -> Result<()>) -> Result<()> {
        for directory in configuration_directories() {
            for extension in ["json", "toml", "yaml"] {
                let path = directory.join("flux").join(self.file).with_extension(extension);
                let taken = self
                    .read(&path, extension)
                    .and_then(|mut table| table.remove(key).map_or(Ok(()), &mut take));
                taken.with_context(|| path.display().to_string())?;
            }
        }
        Ok(())
    }

    fn read(&self, path: &Path, extension: &str) -> Result<BTreeMap<String, serde_json::Value>> {
        let bytes = match ferroflux_sys::input::read(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Vec::new(),
            bytes => bytes?,
        };
        let content = text::decode(&bytes)?;
        let document: serde_json::Value = match extension {
            _ if content.trim().is_empty() => return Ok(BTreeMap::new()),
            "json" => serde_json::from_str(&content)?,
            "toml" => toml::from_str(&content)?,
            _ => serde_saphyr::from_str(&content)?,
        };
        let table = self.table.map_or(Some(&document), |table| document.get(table));
        let table = table
            .map(BTreeMap::<String, serde_json::Value>::deserialize)
            .transpose()?
            .unwrap_or_default();
        match table
            .keys()
            .find(|key| *key != "formats" && !SETTINGS.contains(&(self.table, key)))
        {
            Some(key) => bail!("unknown key '{key}': named formats go in the table 'formats'"),
            None => Ok(table),
        }
    }
}

/// The XDG configuration directories, in order of rising precedence.
fn configuration_directories() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let mut directories: Vec<_> = env::split_paths(&variable("XDG_CONFIG_DIRS").unwrap_or("/etc/xdg".into())).collect();
    directories.reverse();
    let in_home = || Some(Path::new(&variable("HOME")?).join(".config"));
    directories.extend(variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(in_home));
    directories
}
