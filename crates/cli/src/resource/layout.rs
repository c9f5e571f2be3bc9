// SPDX-License-Identifier: MPL-2.0
//! How a listing of resources is laid out.

use std::collections::BTreeMap;

use crate::output::{ColorOption, Style};

#[derive(clap::Args)]
#[command(about = None, long_about = None, mut_arg("color", |color| color.short('L')))]
pub struct ResourceLayoutArgs {
    /// A format string, or the name of one; `help` lists the names
    #[arg(short = 'o', long, value_name = "FORMAT")]
    pub format: Option<String>,
    /// Leave out the headings
    #[arg(short, long)]
    no_header: bool,
    #[command(flatten)]
    color: ColorOption,
}

impl ResourceLayoutArgs {
    pub fn style(&self) -> Style {
        Style {
            header: !self.no_header,
            color: self.color.enabled(),
            width: None,
        }
    }
}

/// Joins each line to the first before it that has the same key.
pub fn merge_lines<L, K: Ord>(lines: Vec<L>, key: impl Fn(&L) -> K, absorb: impl Fn(&mut L, L)) -> Vec<L> {
    let mut positions = BTreeMap::new();
    let mut merged: Vec<L> = Vec::new();
    for line in lines {
        let position = *positions.entry(key(&line)).or_insert(merged.len());
        match merged.get_mut(position) {
            Some(first) => absorb(first, line),
            None => merged.push(line),
        }
    }
    merged
}
