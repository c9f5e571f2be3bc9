// SPDX-License-Identifier: MPL-2.0
//! The caller's resource limits. With a low one they could stop the monitor or a script at a point of their choice, or
//! cut short a file that it writes. So these hold only for a job.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The soft limits of the monitor and of scripts. `None` is no limit.
const OURS: [(Resource, Option<u64>); 7] = [
    (Resource::As, None),
    (Resource::Cpu, None),
    (Resource::Data, None),
    (Resource::Fsize, None),
    (Resource::Core, Some(0)),
    (Resource::Nofile, Some(1024)),
    (Resource::Stack, Some(8 << 20)),
];

/// The caller's limits.
pub struct CallersLimits([(Resource, Rlimit); OURS.len()]);

impl CallersLimits {
    /// Replaces them by ours.
    pub fn lift() -> io::Result<CallersLimits> {
        let callers = CallersLimits(OURS.map(|(resource, _)| (resource, getrlimit(resource))));
        for (resource, current) in OURS {
            let maximum = getrlimit(resource)
                .maximum
                .zip(current)
                .map(|(hard, soft)| hard.max(soft));
            setrlimit(resource, Rlimit { current, maximum })?;
        }
        Ok(callers)
    }

    pub fn restore(&self) -> io::Result<()> {
        Ok(self
            .0
            .iter()
            .try_for_each(|(resource, limit)| setrlimit(*resource, *limit))?)
    }
}
