// SPDX-License-Identifier: MPL-2.0
//! The options `input`, `output` and `pty`.

use ferroflux_format::Idset;
use serde::Deserialize;
use serde_json::Value;

use super::{ByteCount, Seconds, Switch};

/// The `input` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct InputOptions {
    /// The source.
    pub stdin: StdinOptions,
    /// The most bytes that the job may be sent.
    pub limit: Option<ByteCount>,
    /// The longest time that input may be held back. The shell holds none back.
    pub batch_timeout: Option<Seconds>,
}

/// The `input.stdin` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StdinOptions {
    #[serde(rename = "type")]
    kind: Option<SourceKind>,
    /// A template for the file that each task reads.
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SourceKind {
    Service,
    File,
}

impl StdinOptions {
    pub(super) fn is_consistent(&self) -> bool {
        self.kind
            .is_none_or(|kind| (kind == SourceKind::File) == self.path.is_some())
    }
}

/// The `output` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct OutputOptions {
    /// Standard output.
    pub stdout: StreamOptions,
    /// Standard error. See [`OutputOptions::stderr_destination`].
    pub stderr: StreamOptions,
    /// The most bytes of each stream to keep in the KVS.
    pub limit: Option<ByteCount>,
    /// Whether an existing file is emptied or added to.
    pub mode: OpenMode,
    /// The longest time that output may be held back. The shell holds back only unfinished lines.
    pub batch_timeout: Option<Seconds>,
}

impl OutputOptions {
    /// The options that say where standard error goes: its own if they do, and otherwise those of standard output.
    pub fn stderr_destination(&self) -> &StreamOptions {
        if self.stderr.kind.is_some() || self.stderr.path.is_some() {
            &self.stderr
        } else {
            &self.stdout
        }
    }
}

/// The options of one output stream.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StreamOptions {
    #[serde(rename = "type")]
    kind: Option<SinkKind>,
    /// A template for the file that it goes to.
    pub path: Option<String>,
    /// Whether each line in the file starts with the rank of its task.
    pub label: Switch,
    buffer: Option<BufferOptions>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SinkKind {
    Kvs,
    File,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct BufferOptions {
    #[serde(rename = "type")]
    kind: BufferKind,
}

/// When a task's output is passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BufferKind {
    /// At once.
    None,
    /// At the end of a line.
    Line,
}

impl StreamOptions {
    /// The buffering, if the options name one.
    pub fn buffering(&self) -> Option<BufferKind> {
        self.buffer.map(|buffer| buffer.kind)
    }

    pub(super) fn is_consistent(&self) -> bool {
        self.kind
            .is_none_or(|kind| (kind == SinkKind::File) == self.path.is_some())
    }
}

/// How an existing output file is opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OpenMode {
    /// It is emptied.
    #[default]
    Truncate,
    /// It is added to.
    Append,
}

/// The `pty` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct PtyOptions {
    /// The tasks that have a terminal.
    pub ranks: Idset,
    /// Whether a user is expected at the terminal of task 0.
    pub interactive: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PtyTable {
    ranks: Option<Value>,
    #[serde(default)]
    interactive: Switch,
    capture: Option<Switch>,
}

impl TryFrom<Value> for PtyOptions {
    type Error = String;

    fn try_from(value: Value) -> Result<PtyOptions, String> {
        let all = || Idset::from(0..=u32::MAX - 1);
        if !value.is_object() {
            let ranks = if Switch::try_from(value)?.0 {
                all()
            } else {
                Idset::new()
            };
            return Ok(PtyOptions {
                ranks,
                interactive: false,
            });
        }
        let table = PtyTable::deserialize(value).map_err(|error| error.to_string())?;
        if table.capture == Some(Switch(false)) {
            return Err("capture can't be turned off: a terminal's output is always part of the job's".into());
        }
        let Switch(interactive) = table.interactive;
        let mut ranks = match table.ranks {
            None if interactive => Idset::new(),
            None => all(),
            Some(Value::String(text)) if text == "all" => all(),
            Some(Value::String(text)) => text.parse().map_err(|error| format!("ranks: {error}"))?,
            Some(other) => other.to_string().parse().map_err(|error| format!("ranks: {error}"))?,
        };
        if interactive {
            ranks.insert(0);
        }
        Ok(PtyOptions { ranks, interactive })
    }
}
