// SPDX-License-Identifier: MPL-2.0
//! Comparing what a node should have with what it has.

use ferroflux_format::{Idset, size};
use serde::Deserialize;

use crate::Children;

/// Which differences count, for one kind of resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VerifyMode {
    /// All.
    Strict,
    /// Only what is missing.
    AllowExtra,
    /// Only what is extra.
    AllowMissing,
    /// None.
    Ignore,
}

impl VerifyMode {
    fn minds_missing(self) -> bool {
        matches!(self, Self::Strict | Self::AllowExtra)
    }

    fn minds_extra(self) -> bool {
        matches!(self, Self::Strict | Self::AllowMissing)
    }
}

/// The host name and hardware that a node has, or should have.
#[derive(Clone, Copy, Debug)]
pub struct NodeHardware<'a> {
    /// Its name, if that is known.
    pub host: Option<&'a str>,
    /// Its cores and GPUs.
    pub children: &'a Children,
    /// Its bytes of memory.
    pub memory: u64,
}

/// Which differences count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// For the host name, any difference counts unless this is `Ignore`.
    pub hostname: VerifyMode,
    /// For cores.
    pub core: VerifyMode,
    /// For GPUs.
    pub gpu: VerifyMode,
    /// Extra memory never counts, because a site leaves some to the system.
    pub memory: VerifyMode,
}

impl Policy {
    /// One mode for everything.
    pub const fn all(mode: VerifyMode) -> Self {
        Self {
            hostname: mode,
            core: mode,
            gpu: mode,
            memory: mode,
        }
    }

    /// The differences that count, in words, if there are any.
    pub fn compare(&self, expected: NodeHardware, found: NodeHardware) -> Option<String> {
        let only = |ids: Idset, counts: bool| if counts { ids } else { Idset::new() };
        let beyond = |more: &Children, fewer: &Children, minds: fn(VerifyMode) -> bool| Children {
            cores: only(more.cores.difference(&fewer.cores), minds(self.core)),
            gpus: only(more.gpus.difference(&fewer.gpus), minds(self.gpu)),
        };
        let mut faults = Vec::new();
        if let Some((expected, found)) = expected.host.zip(found.host)
            && expected != found
            && self.hostname != VerifyMode::Ignore
        {
            faults.push(format!("the host is {found}, not {expected}"));
        }
        for (word, children) in [
            (
                "missing",
                beyond(expected.children, found.children, VerifyMode::minds_missing),
            ),
            (
                "extra",
                beyond(found.children, expected.children, VerifyMode::minds_extra),
            ),
        ] {
            faults.extend((!children.is_empty()).then(|| format!("{word} resources: {children}")));
        }
        // The margin covers what a topology loses by rounding.
        if self.memory.minds_missing() && expected.memory > found.memory.saturating_add(found.memory / 256) {
            faults.push(format!(
                "missing memory: {} of {}",
                size::format(found.memory),
                size::format(expected.memory)
            ));
        }
        (!faults.is_empty()).then(|| faults.join("; "))
    }
}
