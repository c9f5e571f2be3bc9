// SPDX-License-Identifier: MPL-2.0
//! Resource sets on standard input and output, and the arguments that several `flux R` commands share.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_format::Idset;
use ferroflux_resource::ResourceSet;
use ferroflux_sys::inventory::read_documents;
use serde::Serialize;

use crate::output::warning;

/// Reads the sets that follow one another on standard input, of which there must be `at_least` so many.
pub fn read_sets(at_least: usize) -> Result<Vec<ResourceSet>> {
    ensure!(
        !io::stdin().is_terminal(),
        "this command reads R from standard input: try `flux resource R | flux R ...`"
    );
    let sets: Vec<ResourceSet> = read_documents(io::stdin().lock()).context("invalid R")?;
    let ignored: BTreeSet<_> = sets.iter().flat_map(|set| &set.ignored_types).collect();
    for name in ignored {
        warning!("flux-R: warning: {name:?} is left out: of a node's children, only cores and GPUs are scheduled");
    }
    ensure!(
        sets.len() >= at_least,
        "expected {at_least} or more R objects on standard input, found {}",
        sets.len()
    );
    Ok(sets)
}

/// Combines the sets on standard input from left to right.
pub fn fold_sets(
    at_least: usize,
    combine: impl Fn(&ResourceSet, &ResourceSet) -> Result<ResourceSet>,
) -> Result<ResourceSet> {
    let mut sets = read_sets(at_least)?.into_iter();
    let first = sets.next().unwrap_or_default();
    sets.try_fold(first, |so_far, next| combine(&so_far, &next))
}

/// The union of the sets on standard input.
pub fn read_union() -> Result<ResourceSet> {
    fold_sets(1, |left, right| Ok(left.union(right)?))
}

/// Prints a document on one line.
pub fn print_json(document: &impl Serialize) -> Result<ExitCode> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    serde_json::to_writer(&mut out, document)?;
    writeln!(out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Gives a set the properties that are written as `NAME` or `NAME:RANKS`.
pub fn assign_properties(resources: &mut ResourceSet, assignments: &[String]) -> Result<()> {
    for assignment in assignments {
        let (name, ranks): (_, Idset) = match assignment.split_once(':') {
            Some((name, ranks)) => (
                name,
                ranks.parse().with_context(|| format!("the property {assignment}"))?,
            ),
            None => (assignment, resources.ranks().clone()),
        };
        resources.add_property(name, &ranks)?;
    }
    Ok(())
}
