// SPDX-License-Identifier: MPL-2.0
//! Prints a job's output log (RFC 24) as its tasks wrote it.

use std::collections::BTreeSet;

use anyhow::Result;
use ferroflux_client::job::{OutputDecoder, OutputItem, TaskOutput};
use ferroflux_format::eventlog;

use super::console::{Console, Sinks};
use crate::output::ending;

/// Prints the output of one job.
#[derive(Default)]
pub struct Printer {
    /// If lines are labelled, what goes before the task's rank.
    label: Option<String>,
    show_redirects: bool,
    decoder: OutputDecoder,
    /// The streams of tasks whose last line is not finished.
    within_line: BTreeSet<(bool, String)>,
}

impl Printer {
    /// With a `label`, each line begins with it and the rank of its task.
    pub fn new(label: Option<String>, show_redirects: bool) -> Printer {
        Printer {
            label,
            show_redirects,
            ..Printer::default()
        }
    }

    /// Prints whole lines of the log.
    pub fn print(&mut self, lines: &[u8], sinks: &Sinks, console: &mut Console) -> Result<()> {
        for line in eventlog::lines(lines) {
            if let Some(item) = self.read(line)? {
                self.show(item, sinks, console)?;
            }
        }
        Ok(())
    }

    /// Decodes one line of the log.
    pub fn read(&mut self, line: &[u8]) -> Result<Option<OutputItem>> {
        Ok(self.decoder.read(line)?)
    }

    /// Prints what a line of the log had.
    pub fn show(&mut self, item: OutputItem, sinks: &Sinks, console: &mut Console) -> Result<()> {
        match item {
            OutputItem::Data(data, times) => (0..times).try_for_each(|_| self.write(&data, sinks, console)),
            OutputItem::Requeued(notice) => {
                self.within_line.clear();
                let (id, attempt, ending) = (notice.id, notice.requeue.attempt, ending::requeue(&notice.requeue));
                let reason = if notice.is_last {
                    ""
                } else {
                    "the job runs again, since "
                };
                console.say(&sinks.err, format_args!("{id}: {reason}attempt {attempt} {ending}"))
            }
            OutputItem::Redirect(_) if !self.show_redirects => Ok(()),
            OutputItem::Redirect(message) | OutputItem::Log(message) => console.say(&sinks.err, message),
        }
    }

    fn write(
        &mut self,
        TaskOutput { is_stderr, rank, bytes }: &TaskOutput,
        sinks: &Sinks,
        console: &mut Console,
    ) -> Result<()> {
        let sink = if *is_stderr { &sinks.err } else { &sinks.out };
        let Some(label) = &self.label else {
            return console.write(sink, bytes);
        };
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
            .print(
                log,
                &Sinks {
                    out: sink.clone(),
                    err: sink,
                },
                &mut console,
            )
            .unwrap();
        console.flush().unwrap();
        assert_eq!(
            std::fs::read_to_string(file.path()).unwrap(),
            "1: a\n1: bc\n1: c\nflux-shell[0]: ERROR: no\\x1b\n"
        );
    }
}
