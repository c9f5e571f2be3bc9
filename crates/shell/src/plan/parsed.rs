// SPDX-License-Identifier: MPL-2.0
//! Parsing a jobspec once for all the copies of a job, which come one after another.

use std::cell::{Cell, OnceCell};
use std::error::Error;
use std::rc::Rc;

use ferroflux_format::json::JsonError;
use ferroflux_jobspec::{Jobspec, ShellOptions};

/// A larger jobspec carries files, and is not worth the memory of each thread.
const LARGEST_KEPT: usize = 64 << 10;

type Text = Box<[u8]>;

thread_local! {
    static LAST: Cell<Option<(Text, Rc<ParsedJobspec>)>> = const { Cell::new(None) };
}

/// A jobspec, and its shell options once they have been parsed.
pub(super) struct ParsedJobspec {
    pub jobspec: Rc<Jobspec>,
    options: OnceCell<Rc<ShellOptions>>,
}

impl ParsedJobspec {
    pub fn of(text: &[u8]) -> Result<Rc<ParsedJobspec>, JsonError> {
        let (key, parsed) = match LAST.take() {
            Some((key, parsed)) if *key == *text => (Some(key), parsed),
            _ => {
                let parsed = ParsedJobspec {
                    jobspec: Rc::new(Jobspec::from_stored_json(text)?),
                    options: OnceCell::new(),
                };
                ((text.len() <= LARGEST_KEPT).then(|| text.into()), Rc::new(parsed))
            }
        };
        LAST.set(key.map(|key| (key, parsed.clone())));
        Ok(parsed)
    }

    /// The options of the built-in shell. Another shell may have others, so they are read only when asked for.
    pub fn options(&self) -> Result<Rc<ShellOptions>, Box<dyn Error>> {
        if let Some(options) = self.options.get() {
            return Ok(options.clone());
        }
        let options = Rc::new(ShellOptions::of(&self.jobspec)?);
        Ok(self.options.get_or_init(|| options).clone())
    }
}
