// SPDX-License-Identifier: MPL-2.0
//! `flux config`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use ferroflux_client::{Client, Uri};
use ferroflux_format::{duration, json, text};
use ferroflux_service::Config;
use ferroflux_wire::Json;
use ferroflux_wire::proto::broker::{ConfigGet, ConfigLoad, ConfigReload};

use super::system;
use crate::command::Run;
use crate::output::warning;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ValueType {
    Any,
    String,
    Integer,
    Real,
    Boolean,
    Object,
    Array,
    /// A duration, as it is written
    Fsd,
    /// A duration, in whole seconds
    FsdInteger,
    /// A duration, in seconds
    FsdReal,
}

impl ValueType {
    fn of(value: &Json) -> ValueType {
        match value {
            Json::Null => ValueType::Any,
            Json::Bool(_) => ValueType::Boolean,
            Json::Number(number) if number.is_f64() => ValueType::Real,
            Json::Number(_) => ValueType::Integer,
            Json::String(_) => ValueType::String,
            Json::Array(_) => ValueType::Array,
            Json::Object(_) => ValueType::Object,
        }
    }

    fn is_text(self) -> bool {
        matches!(
            self,
            ValueType::String | ValueType::Fsd | ValueType::FsdInteger | ValueType::FsdReal
        )
    }

    /// The value as this type shows it, if it is of this type.
    fn show(self, value: &Json) -> Result<String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let wanted = if self.is_text() { ValueType::String } else { self };
        let name = wanted
            .to_possible_value()
            .map(|name| name.get_name().to_owned())
            .unwrap_or_default();
        ensure!(
            wanted == ValueType::Any || wanted == ValueType::of(value),
            "expected the type {name}, found {value}"
        );
        Ok(match self {
            ValueType::Fsd => duration::parse(&text).map(|_| text)?,
            ValueType::FsdInteger => format!("{}", duration::parse(&text)?.trunc()),
            ValueType::FsdReal => format!("{:.6}", duration::parse(&text)?),
            _ => text,
        })
    }
}

fn current(flux: &mut Client) -> Result<Config> {
    Ok(Config::from_json(flux.call(&ConfigGet)?)?)
}

fn install(flux: &mut Client, config: &Config) -> Result<ExitCode> {
    flux.call(&ConfigLoad(config.to_json()))?;
    warn_of_unused_keys(config);
    Ok(ExitCode::SUCCESS)
}

fn warn_of_unused_keys(config: &Config) {
    for text in config.warnings() {
        warning!("flux-config: warning: {text}");
    }
}

/// Print the configuration as JSON, or one value of it
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux config get --default=easy sched.queue-policy")]
pub struct ConfigGetArgs {
    /// Print this if the key is not set
    #[arg(short, long, value_name = "VALUE", allow_hyphen_values = true)]
    default: Option<String>,
    /// Fail without a message if the key is not set
    #[arg(short, long)]
    quiet: bool,
    /// Require this type
    #[arg(short = 't', long = "type", value_name = "TYPE", default_value = "any")]
    kind: ValueType,
    /// Read this file or directory, rather than ask the instance; system, security and imp are those of /etc/flux
    #[arg(short, long, value_name = "PATH")]
    config_path: Option<PathBuf>,
    /// A dotted key
    key: Option<String>,
}

impl Run for ConfigGetArgs {
    fn run(self) -> Result<ExitCode> {
        let config = match &self.config_path {
            Some(path) => Config::from_path(&system::configuration_path(path))?,
            None => current(&mut Client::connect()?)?,
        };
        let key = self.key.as_deref().unwrap_or_default();
        let value = if key.is_empty() {
            Some(config.to_json())
        } else {
            config.get(key).cloned()
        };
        let text = match (value, self.default) {
            (Some(value), _) => self.kind.show(&value).with_context(|| key.to_owned())?,
            (None, Some(default)) => default,
            (None, None) if self.quiet => return Ok(ExitCode::FAILURE),
            (None, None) => bail!("{key} is not set"),
        };
        writeln!(io::stdout(), "{text}")?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum BuiltinDirectory {
    /// The configuration
    Confdir,
    /// The socket of the system instance
    Rundir,
}

/// Print a directory that is fixed in this program
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  ls $(flux config builtin confdir)/system/conf.d")]
pub struct Builtin {
    /// Give the paths of an installation; there are no others
    #[arg(long = "installed")]
    _installed: bool,
    /// Which one
    name: BuiltinDirectory,
}

impl Run for Builtin {
    fn run(self) -> Result<ExitCode> {
        let path = match self.name {
            BuiltinDirectory::Confdir => system::CONFDIR.into(),
            BuiltinDirectory::Rundir => Uri::system().path().parent().map(PathBuf::from).unwrap_or_default(),
        };
        writeln!(io::stdout(), "{}", path.display())?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Change one value of the running instance's configuration
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux config set --type=fsd tbon.torpid_max 1m")]
pub struct ConfigSetArgs {
    /// The value's type [default: that of the present value]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    kind: Option<ValueType>,
    /// A dotted key
    key: String,
    /// Its new value
    #[arg(allow_hyphen_values = true)]
    value: String,
}

impl Run for ConfigSetArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, ConfigSetArgs { kind, key, value }) = (Client::connect()?, self);
        let mut config = current(&mut flux)?;
        let kind = kind.or_else(|| config.get(&key).map(ValueType::of));
        let kind = kind.with_context(|| format!("{key} is not set yet, so --type is needed"))?;
        let value = match kind {
            _ if kind.is_text() => Json::from(value),
            ValueType::Real => value.parse::<f64>().with_context(|| key.clone())?.into(),
            _ => json::parse(value.as_bytes()).with_context(|| key.clone())?,
        };
        kind.show(&value).with_context(|| key.clone())?;
        config.remove(&key);
        config.merge(Config::from_key(&key, value)?);
        install(&mut flux, &config)
    }
}

/// Remove one value from the running instance's configuration
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux config unset tbon.torpid_max")]
pub struct Unset {
    /// A dotted key
    key: String,
}

impl Run for Unset {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let mut config = current(&mut flux)?;
        config.remove(&self.key);
        install(&mut flux, &config)
    }
}

/// Replace the running instance's configuration. One that is invalid changes nothing
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux config load <queues.toml")]
pub struct ConfigLoadArgs {
    /// A file or a directory [default: TOML or JSON on standard input]
    path: Option<PathBuf>,
}

impl Run for ConfigLoadArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let config = match &self.path {
            Some(path) => Config::from_path(path)?,
            None => {
                let bytes = ferroflux_sys::input::read_from(io::stdin()).context("standard input")?;
                Config::from_text(&text::decode(&bytes)?)?
            }
        };
        install(&mut flux, &config)
    }
}

/// Read the configuration again from its files. One that is invalid changes nothing
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux config reload")]
pub struct ConfigReloadArgs {
    /// On another rank than 0, do nothing
    #[arg(long)]
    follower_noop: bool,
}

impl Run for ConfigReloadArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        if !self.follower_noop || flux.attr("rank")? == "0" {
            flux.call(&ConfigReload)?;
            warn_of_unused_keys(&current(&mut flux)?);
        }
        Ok(ExitCode::SUCCESS)
    }
}
