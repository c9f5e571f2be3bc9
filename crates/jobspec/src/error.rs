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
    Text(#[from] TextError),
    /// The text is not YAML, or is nested or aliased beyond reason.
    #[error("invalid jobspec: {0}")]
    Yaml(String),
    /// A field is missing, unknown or wrong.
    #[error("invalid jobspec: {0}")]
    Field(#[from] JsonError),
}

impl JobspecError {
    /// The field at `path` is wrong.
    pub fn at(path: impl Display, message: impl Display) -> JobspecError {
        JobspecError::Field(JsonError { path: path.to_string(), message: message.to_string() })
    }
}
