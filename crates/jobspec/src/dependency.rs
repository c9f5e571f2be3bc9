// SPDX-License-Identifier: MPL-2.0
//! The conditions that a job waits for before it is scheduled (RFC 26), in a jobspec and on the command line.
//!
//! Only the form is checked here. The job manager knows the schemes.

use std::str::FromStr;

use ferroflux_format::JobSelector;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::Object;

/// The schemes whose value is a job, an array, or a list of them.
const AFTER_SCHEMES: [&str; 7] = [
    "after",
    "afterstart",
    "afterany",
    "afterok",
    "afternotok",
    "afterexcept",
    "aftercorr",
];

/// One condition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(expecting = "a dependency: an object with a scheme and a value")]
pub struct Dependency {
    /// The kind of condition, such as `afterok`.
    pub scheme: String,
    /// The scheme's argument, such as a job id. Empty for `singleton`.
    #[serde(default, deserialize_with = "text_or_number")]
    pub value: String,
    /// The scheme's other keys, such as `type` and `scope`.
    #[serde(flatten)]
    pub options: Object,
}

/// Text that is not `SCHEME:VALUE[?KEY=VALUE[&KEY=VALUE...]]`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DependencyError {
    /// A job id with no scheme.
    #[error("the dependency {0:?} needs a scheme: write afterok:{0} to wait for success, or afterany:{0} for any end")]
    BareJobId(String),
    /// No scheme, or nothing after it.
    #[error("invalid dependency {0:?}: expected SCHEME:VALUE, such as afterok:JOBID")]
    Syntax(String),
    /// An option that is not `KEY=VALUE`, or that repeats a key.
    #[error("invalid dependency option {0:?}: expected KEY=VALUE, each key once")]
    Option(String),
}

fn text_or_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(D::Error::custom("expected a string")),
    }
}

impl Dependency {
    /// A dependency with no options.
    pub fn new(scheme: &str, value: impl Into<String>) -> Dependency {
        Dependency {
            scheme: scheme.to_owned(),
            value: value.into(),
            options: Object::new(),
        }
    }

    /// The dependencies that this one stands for: one for each job of a list such as `afterok:A:B:C`, or else itself.
    pub fn split_list(&self) -> Vec<Dependency> {
        if !AFTER_SCHEMES.contains(&self.scheme.as_str()) {
            return vec![self.clone()];
        }
        let on_one = |value: &str| Dependency {
            options: self.options.clone(),
            ..Dependency::new(&self.scheme, value)
        };
        self.value.split(':').map(on_one).collect()
    }

    /// The value of an option, if it is there and is a string.
    pub fn option(&self, key: &str) -> Option<&str> {
        self.options.get(key)?.as_str()
    }
}

impl FromStr for Dependency {
    type Err = DependencyError;

    /// Reads the command-line form. The `string` and `fluid` schemes default to `type=in` and `scope=user`.
    fn from_str(text: &str) -> Result<Dependency, DependencyError> {
        let (condition, query) = text.split_once('?').unwrap_or((text, ""));
        let mut dependency = match condition.split_once(':') {
            Some((scheme, value)) if !scheme.is_empty() && !value.is_empty() => Dependency::new(scheme, value),
            None if condition == "singleton" => Dependency::new(condition, ""),
            None if condition.parse::<JobSelector>().is_ok() => {
                return Err(DependencyError::BareJobId(text.to_owned()));
            }
            _ => return Err(DependencyError::Syntax(text.to_owned())),
        };
        for option in query.split(['&', ';']).filter(|option| !option.is_empty()) {
            let pair = option
                .split_once('=')
                .filter(|(key, _)| !matches!(*key, "" | "scheme" | "value"));
            if pair.is_none_or(|(key, value)| dependency.options.insert(key.to_owned(), value.into()).is_some()) {
                return Err(DependencyError::Option(option.to_owned()));
            }
        }
        if matches!(dependency.scheme.as_str(), "string" | "fluid") {
            dependency.options.entry("type").or_insert("in".into());
            dependency.options.entry("scope").or_insert("user".into());
        }
        Ok(dependency)
    }
}
