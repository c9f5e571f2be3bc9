// SPDX-License-Identifier: MPL-2.0
//! The report on jobs that did not complete. It ends `--wait`, `flux queue drain --check` and a batch job's output.
//!
//! ```text
//! 190 jobs: task(s) exited with exit code 1
//!   ƒ2Bx (pear): no such mesh
//!   ƒ2By (quince): out/quince.log: disk full
//!   and 188 more
//! ƒ3Qa (fig): Fatal exception type=timeout resource allocation expired
//! 191 of 20000 jobs failed; to run them again: flux job rerun @ƒ2Bw
//! ```

use anyhow::Result;
use ferroflux_client::{Client, FailedJob, FailureGroup, Failures, LastLine};
use ferroflux_format::ArrayId;

use super::console::{Console, ConsoleSink};
use crate::output::{counted, ending};

/// A report on the failures among some jobs.
pub struct FailureReport<'a> {
    pub failures: &'a Failures,
    /// How many jobs there are in all.
    pub total: u64,
    /// Jobs that count as failed, and whose cause has been given already, such as those that were refused.
    pub other_failures: u64,
    /// The array that the jobs make up, if they can be run again through it.
    pub array: Option<ArrayId>,
    /// Whether some have no record, so that a rerun would miss them.
    pub has_unrecorded: bool,
}

impl FailureReport<'_> {
    /// Prints the causes, and then the sum, which is thus the last line of the output.
    pub fn print(&self, flux: &mut Client, sink: &ConsoleSink, console: &mut Console) -> Result<()> {
        self.print_causes(flux, sink, console)?;
        console.say(sink, self.summary())
    }

    /// Prints each common cause, with a few of its jobs.
    pub fn print_causes(&self, flux: &mut Client, sink: &ConsoleSink, console: &mut Console) -> Result<()> {
        let mut unexplained = self.failures.failed() + self.failures.canceled();
        for group in self.failures.explain(flux) {
            unexplained -= group.count;
            for line in lines_of(&group) {
                console.say(sink, line)?;
            }
        }
        if unexplained > 0 {
            console.say(
                sink,
                format_args!("{}: other causes", counted(unexplained as usize, "job")),
            )?;
        }
        Ok(())
    }

    /// Such as `3 of 200 jobs failed, and 197 were canceled`, with the way to run them again.
    pub fn summary(&self) -> String {
        let (failed, canceled) = (self.failures.failed() + self.other_failures, self.failures.canceled());
        let total = counted(self.total as usize, "job");
        let were = if canceled == 1 { "was" } else { "were" };
        let mut summary = match (failed, canceled) {
            (_, 0) => format!("{failed} of {total} failed"),
            (0, _) => format!("{canceled} of {total} {were} canceled"),
            _ => format!("{failed} of {total} failed, and {canceled} {were} canceled"),
        };
        let rerunnable = self.failures.failed() + canceled;
        if self.has_unrecorded && self.array.is_some() {
            summary += "; to run what is left, submit the sweep again with --resume";
        } else if let Some(array) = self.array.filter(|_| rerunnable > 0) {
            let them = if rerunnable == 1 { "it" } else { "them" };
            summary += &format!("; to run {them} again: flux job rerun {array}");
        }
        summary
    }
}

fn lines_of(FailureGroup { count, examples }: &FailureGroup) -> Vec<String> {
    let first = &examples[0];
    let cause = ending::outcome(&first.outcome);
    if *count == 1 {
        let mut lines = vec![format!("{}: {cause}", name_of(first))];
        lines.extend(first.last_line.as_ref().map(|line| format!("  {}", quote(line))));
        return lines;
    }
    // A note is a part of the cause if all the examples have it. Otherwise each job gets its own.
    let notes_differ = examples.iter().any(|job| job.note() != first.note());
    let cause = if notes_differ {
        cause.strip_suffix(first.note()).unwrap_or(&cause).trim_end()
    } else {
        &cause
    };
    let mut lines = vec![format!("{count} jobs: {cause}")];
    for job in examples {
        let mut parts = vec![name_of(job)];
        if notes_differ && !job.note().is_empty() {
            parts.push(job.note().to_owned());
        }
        parts.extend(job.last_line.as_ref().map(quote));
        lines.push(format!("  {}", parts.join(": ")));
    }
    if *count > examples.len() as u64 {
        lines.push(format!("  and {} more", count - examples.len() as u64));
    }
    lines
}

fn name_of(job: &FailedJob) -> String {
    match &job.label {
        Some(label) => format!("{} ({label})", job.id),
        None => job.id.to_string(),
    }
}

fn quote(LastLine { text, file, is_shared }: &LastLine) -> String {
    match file {
        Some(file) if *is_shared => format!("{file}, which other jobs may write to: {text}"),
        Some(file) => format!("{file}: {text}"),
        None => text.clone(),
    }
}
