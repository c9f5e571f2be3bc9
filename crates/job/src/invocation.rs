// SPDX-License-Identifier: MPL-2.0
//! A job's command and input, as listings show them.

use ferroflux_jobspec::Jobspec;
use serde::{Deserialize, Serialize};

/// The most bytes of either text that are kept. The jobspec has them whole.
const MAX_BYTES: usize = 1024;

/// The texts that tell the jobs of a sweep apart. They are not part of the `Summary`, so that those jobs can share one.
/// Both are in the encoding of `ByteString`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Invocation {
    /// The words of its first command, with a blank between them.
    pub command: Box<str>,
    /// The inputs from which `flux bulksubmit` made it: `attributes.system.job.input`.
    pub input: Option<Box<str>>,
}

impl Invocation {
    /// The invocation of a jobspec.
    pub fn of(jobspec: &Jobspec) -> Invocation {
        let command = jobspec.tasks.first().map_or(&[][..], |task| &task.command);
        let words: Vec<&str> = command.iter().map(|word| word.as_str()).collect();
        let input = jobspec.attributes.system.job.other.get("input");
        Invocation {
            command: shortened(&words.join(" ")),
            input: input.and_then(|input| input.as_str()).map(shortened),
        }
    }
}

fn shortened(text: &str) -> Box<str> {
    if text.len() <= MAX_BYTES {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(MAX_BYTES)]).into()
}
