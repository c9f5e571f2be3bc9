// SPDX-License-Identifier: MPL-2.0
//! Environment variables to set or unset for a job's tasks (RFC 14).

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::ByteString;

/// Variables by name. `None` unsets one. Reading one from JSON refuses names and values that `execve` cannot take.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Environment(BTreeMap<ByteString, Option<ByteString>>);

impl Environment {
    /// Sets a variable.
    pub fn set(&mut self, name: impl Into<ByteString>, value: impl Into<ByteString>) {
        self.0.insert(name.into(), Some(value.into()));
    }

    /// The value of a variable that is set.
    pub fn value(&self, name: &str) -> Option<&ByteString> {
        self.0.get(name)?.as_ref()
    }
}

impl Deref for Environment {
    type Target = BTreeMap<ByteString, Option<ByteString>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Environment {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl FromIterator<(ByteString, ByteString)> for Environment {
    fn from_iter<I: IntoIterator<Item = (ByteString, ByteString)>>(variables: I) -> Environment {
        Environment(variables.into_iter().map(|(name, value)| (name, Some(value))).collect())
    }
}

/// A variable's value as JSON gives it. Workflow tools send numbers and booleans, which stand for their text.
struct Setting(Option<ByteString>);

impl<'de> Deserialize<'de> for Setting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Null => Ok(Setting(None)),
            Value::String(text) if text.contains('\0') => Err(D::Error::custom("a value cannot contain NUL")),
            Value::String(text) => Ok(Setting(Some(ByteString::from_encoded(text)))),
            Value::Array(_) | Value::Object(_) => Err(D::Error::custom("expected a string, or null to unset")),
            scalar => Ok(Setting(Some(ByteString::from_encoded(scalar.to_string())))),
        }
    }
}

impl<'de> Deserialize<'de> for Environment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let variables = BTreeMap::<ByteString, Setting>::deserialize(deserializer)?;
        let mut names = variables.keys().map(ByteString::as_str);
        if let Some(name) = names.find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(D::Error::custom(format_args!(
                "{name:?} cannot be the name of a variable"
            )));
        }
        Ok(Environment(
            variables
                .into_iter()
                .map(|(name, Setting(value))| (name, value))
                .collect(),
        ))
    }
}
