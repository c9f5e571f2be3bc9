// SPDX-License-Identifier: MPL-2.0
//! The resource limits that a job takes from its submitter, and the rules of `--rlimit`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ferroflux_sys::limits::LimitKind;

/// These are properties of a node more than of a session, so they are passed on only when asked for.
const LEFT_TO_THE_NODE: [&str; 6] = ["memlock", "msgqueue", "nice", "rtprio", "rttime", "sigpending"];

/// The limits that a pattern can match. Linux does not enforce `locks`, and flux-core fails a job that sets it.
fn kinds() -> impl Iterator<Item = LimitKind> {
    LimitKind::all().filter(|kind| kind.name() != "locks")
}

/// Soft limits. `None` is no limit.
#[derive(Clone)]
pub struct ProcessLimits(BTreeMap<LimitKind, Option<u64>>);

impl ProcessLimits {
    /// Those of this process that are passed on by default.
    pub fn inherited() -> ProcessLimits {
        let kinds = kinds().filter(|kind| !LEFT_TO_THE_NODE.contains(&kind.name()));
        ProcessLimits(kinds.map(|kind| (kind, kind.current().soft)).collect())
    }

    /// Applies rules that are joined by commas.
    pub fn apply(&mut self, rules: &str) -> Result<()> {
        for rule in rules.split(',') {
            if let Some(pattern) = rule.strip_prefix('-') {
                for kind in matching(pattern)? {
                    self.0.remove(&kind);
                }
            } else if let Some((name, value)) = rule.split_once('=') {
                let soft = match value {
                    "unlimited" | "infinity" | "inf" => None,
                    number => Some(
                        number
                            .parse()
                            .ok()
                            .context(format!("{rule}: expected a number or unlimited"))?,
                    ),
                };
                self.0.insert(name.parse()?, soft);
            } else {
                self.0
                    .extend(matching(rule)?.into_iter().map(|kind| (kind, kind.current().soft)));
            }
        }
        Ok(())
    }

    /// The limits by name, with -1 for none.
    pub fn by_name(&self) -> BTreeMap<String, i64> {
        let number = |soft: Option<u64>| soft.and_then(|soft| i64::try_from(soft).ok()).unwrap_or(-1);
        self.0
            .iter()
            .map(|(kind, &soft)| (kind.name().to_owned(), number(soft)))
            .collect()
    }
}

fn matching(pattern: &str) -> Result<Vec<LimitKind>> {
    if !pattern.contains(['*', '?', '[']) {
        return Ok(vec![pattern.parse()?]);
    }
    let glob = glob::Pattern::new(pattern)?;
    let kinds: Vec<_> = kinds().filter(|kind| glob.matches(kind.name())).collect();
    ensure!(!kinds.is_empty(), "no limit matches {pattern}");
    Ok(kinds)
}
