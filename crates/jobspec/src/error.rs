// SPDX-License-Identifier: MPL-2.0
//! Why a jobspec is refused.

use std::fmt::Display;

use ferroflux_format::json::JsonError;
use ferroflux_format::text::TextError;

/// A jobspec that cannot be read, or that breaks a rule of RFC 14.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JobspecError {
    /// The file is not text.
    #[error("invalid jobspec: {0}")]
    Text(TextError),
    /// The text is not YAML, or is nested or aliased beyond reason.
    #[error("invalid jobspec: {0}")]
    Yaml(String),
    /// A field is missing, unknown or wrong.
    #[error("invalid jobspec: {0}")]
    Field(JsonError),
}

// These are not sources, since a chain of causes would then show each twice.
impl From<TextError> for JobspecError {
    fn from(error: TextError) -> JobspecError {
        JobspecError::Text(error)
    }
}

impl From<JsonError> for JobspecError {
    fn from(error: JsonError) -> JobspecError {
        JobspecError::Field(error)
    }
}

impl JobspecError {
    /// The field at `path` is wrong.
    pub fn at(path: impl Display, message: impl Display) -> JobspecError {
        JobspecError::Field(JsonError {
            path: path.to_string(),
            message: message.to_string(),
        })
    }
}
