// SPDX-License-Identifier: MPL-2.0
//! The jobspecs of many copies that differ only in text, such as `--seed={cc}` or `--output=out.{cc}`.
//!
//! Building a jobspec costs far more than sending it. So one is built with a marker in the place of each number, and
//! its JSON is cut at the markers. The jobspec of a copy is those pieces, with its number between them.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;

use super::output_files;
use crate::submit::describe::{Fill, NumberLayout, PreparedJob};

/// A jobspec without its environment, with gaps for the number of a copy.
pub struct Stencil {
    /// The JSON before each gap, and how the number is written there.
    pieces: Vec<(String, NumberLayout)>,
    end: String,
}

impl Stencil {
    /// Makes one with `build`, unless the copies differ in nothing, or in more than text, or may share an output file.
    /// Errors are left for the ordinary build to report.
    pub fn new(build: impl FnOnce(&Fill) -> Result<PreparedJob>) -> Option<Stencil> {
        // No user's text holds this by chance, and JSON does not escape it.
        let marker = format!("x{:016x}x", RandomState::new().hash_one(0));
        let fill = Fill::with_marker(&marker);
        let job = build(&fill).ok().filter(|_| fill.used_copy())?;
        if !output_files::all_files_contain(&job.jobspec, &marker) {
            return None;
        }
        let json = String::from_utf8(job.jobspec.to_json()).ok()?;
        // Each gap is a layout between two markers.
        let parts: Vec<_> = json.split(&marker).collect();
        let (end, parts) = parts.split_last()?;
        let mut pieces = Vec::new();
        for pair in parts.chunks(2) {
            pieces.push((pair[0].to_owned(), pair.get(1)?.parse().ok()?));
        }
        Some(Stencil {
            pieces,
            end: (*end).to_owned(),
        })
    }

    /// Replaces the contents of `json` by the jobspec of a copy.
    pub fn write(&self, copy: u32, json: &mut String) {
        json.clear();
        for (text, layout) in &self.pieces {
            json.push_str(text);
            layout.append(copy.into(), json);
        }
        json.push_str(&self.end);
    }
}
