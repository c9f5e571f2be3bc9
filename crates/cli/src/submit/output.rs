// SPDX-License-Identifier: MPL-2.0
//! Turns a job's output log (RFC 24) back into the bytes that its tasks wrote.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::eventlog;
use serde::Deserialize;
use serde_json::Value;

use super::console::{Console, Sinks};

const LEVELS: [&str; 8] = ["FATAL", "FATAL", "FATAL", "ERROR", "WARN", "NOTICE", "INFO", "DEBUG"];

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow, default)]
    context: Fields<'a>,
}

/// The fields of every kind of event, so that a large one is parsed in a single pass.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    #[serde(borrow)]
    stream: Cow<'a, str>,
    #[serde(borrow)]
    data: Cow<'a, str>,
    /// Task ranks as text, or in a `log` event the number of a shell.
    rank: Value,
    /// A name, or in the header one for each stream.
    encoding: Value,
    repeat: Option<u64>,
    path: String,
    level: usize,
    component: Option<String>,
    message: String,
}

/// Output of a task.
pub struct Data {
    pub is_stderr: bool,
    pub rank: String,
    pub bytes: Vec<u8>,
}

/// What an event of the log has to show.
pub enum Item {
    Data(Data, u64),
    /// Where a stream went instead.
    Redirect(String),
    /// A message of the job shell.
    Log(String),
}

/// Prints the output of one job.
#[derive(Default)]
pub struct Printer {
    /// If lines are labelled, what goes before the task's rank.
    label: Option<String>,
    show_redirects: bool,
    /// The header's default encodings.
    encodings: Value,
    /// The streams of tasks whose last line is not finished.
    within_line: BTreeSet<(bool, String)>,
}

impl Printer {
    /// With a `label`, each line begins with it and the rank of its task.
    pub fn new(label: Option<String>, show_redirects: bool) -> Printer {
        Printer { label, show_redirects, ..Printer::default() }
    }

    /// Prints whole lines of the log.
    pub fn print(&mut self, lines: &[u8], sinks: &Sinks, console: &mut Console) -> Result<()> {
        eventlog::lines(lines)
            .try_for_each(|line| self.read(line)?.map_or(Ok(()), |item| self.show(item, sinks, console)))
    }

    /// Decodes one line of the log.
    pub fn read(&mut self, line: &[u8]) -> Result<Option<Item>> {
        let Entry { name, context } = serde_json::from_slice(line).context("the job's output log is damaged")?;
        let rank = context.rank.as_str().map_or_else(|| context.rank.to_string(), str::to_owned);
        Ok(match &*name {
            "header" => {
                self.encodings = context.encoding;
                None
            }
            "data" if !context.data.is_empty() => {
                let bytes = match context.encoding.as_str().or_else(|| self.encodings[&*context.stream].as_str()) {
                    Some("base64") => BASE64.decode(&*context.data).context("the job's output log is damaged")?,
                    _ => context.data.into_owned().into_bytes(),
                };
                Some(Item::Data(
                    Data { is_stderr: context.stream == "stderr", rank, bytes },
                    context.repeat.unwrap_or(1),
                ))
            }
            "redirect" => Some(Item::Redirect(format!("{rank}: {} redirected to {}", context.stream, context.path))),
            "log" => {
                let shell = if context.rank.is_null() { String::new() } else { format!("[{rank}]") };
                let component = context.component.map(|name| name + ": ").unwrap_or_default();
                let level = LEVELS.get(context.level).unwrap_or(&"TRACE");
                Some(Item::Log(format!("flux-shell{shell}: {level}: {component}{}", context.message.trim_end())))
            }
            _ => None,
        })
    }

    /// Prints what a line of the log had.
    pub fn show(&mut self, item: Item, sinks: &Sinks, console: &mut Console) -> Result<()> {
        match item {
            Item::Data(data, times) => (0..times).try_for_each(|_| self.write(&data, sinks, console)),
            Item::Redirect(_) if !self.show_redirects => Ok(()),
            Item::Redirect(message) | Item::Log(message) => console.say(&sinks.err, message),
        }
    }

    fn write(&mut self, Data { is_stderr, rank, bytes }: &Data, sinks: &Sinks, console: &mut Console) -> Result<()> {
        let sink = if *is_stderr { &sinks.err } else { &sinks.out };
        let Some(label) = &self.label else { return console.write(sink, bytes) };
        let (label, source) = (format!("{label}{rank}: "), (*is_stderr, rank.clone()));
        let mut within_line = self.within_line.remove(&source);
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !within_line {
                console.write(sink, label.as_bytes())?;
            }
            console.write(sink, line)?;
            within_line = !line.ends_with(b"\n");
        }
        self.within_line.extend(within_line.then_some(source));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_labelled_across_events_in_any_encoding() {
        let log = br#"{"timestamp":1,"name":"header","context":{"encoding":{"stdout":"base64"},"count":{"stdout":2}}}
{"timestamp":2,"name":"data","context":{"stream":"stdout","rank":"1","data":"YQpi"}}
{"timestamp":3,"name":"data","context":{"stream":"stdout","rank":"1","data":"c\n","encoding":"UTF-8","repeat":2}}
{"timestamp":4,"name":"data","context":{"stream":"stdout","rank":"0-1","eof":true}}
{"timestamp":5,"name":"log","context":{"level":3,"rank":0,"message":"no\u001b"}}
{"timestamp":6,"name":"novel"}
"#;
        let (file, mut console) = (tempfile::NamedTempFile::new().unwrap(), Console::new());
        let sink = console.create(file.path()).unwrap();
        Printer::new(Some(String::new()), true)
            .print(log, &Sinks { out: sink.clone(), err: sink }, &mut console)
            .unwrap();
        console.flush().unwrap();
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), "1: a\n1: bc\n1: c\nflux-shell[0]: ERROR: no\\x1b\n");
    }
}
