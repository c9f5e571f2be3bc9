// SPDX-License-Identifier: MPL-2.0
//! The kernel's counters for a job's cgroup. Anyone may read them.

use std::path::PathBuf;
use std::time::Duration;

use ferroflux_format::size;
use serde::{Deserialize, Serialize};

use super::{Cgroup, Controller, read};
use crate::input::KernelLimits;

/// The size of a transparent huge page where the base page has 4 KiB.
const HUGE_PAGE: u64 = 2 << 20;

/// Where the counters of a job's cgroup are. A counter that the machine lacks reads as `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupCounters {
    /// The directory in version 2, which counts processor time with no controller.
    unified: Option<PathBuf>,
    /// The directory that has the memory controller, in either version.
    memory: Option<PathBuf>,
    memory_limit: Option<u64>,
}

impl Cgroup {
    /// Its counters.
    pub fn counters(&self, limits: &KernelLimits) -> CgroupCounters {
        let unified = self.directories.iter().find(|place| place.is_v2);
        let memory = self
            .directories
            .iter()
            .find(|place| place.controllers.contains(&Controller::Memory));
        CgroupCounters {
            unified: unified.map(|place| place.directory.clone()),
            memory: memory.map(|place| place.directory.clone()),
            memory_limit: limits.memory,
        }
    }
}

impl CgroupCounters {
    /// A message for the user, if the kernel has killed any of the job's processes for lack of memory.
    pub fn out_of_memory_message(&self) -> Option<String> {
        if value_of(&self.memory_file("memory.oom_control", "memory.events")?, "oom_kill")? == 0 {
            return None;
        }
        let limit = self
            .memory_limit
            .map(|bytes| format!(", of which the job may use {} on this node", size::format(bytes)));
        Some(format!(
            "a process was killed for lack of memory{}",
            limit.unwrap_or_default()
        ))
    }

    /// The processor time of all processes that have been in the cgroup.
    pub fn cpu_time(&self) -> Option<Duration> {
        value_of(&read(self.unified.as_ref()?, "cpu.stat"), "usage_usec").map(Duration::from_micros)
    }

    /// The most memory that its processes have held at one time, in bytes.
    ///
    /// The kernel's peak includes the page cache, which the job does not need. So the present cache is subtracted. That
    /// misses the cache of files that have been deleted since, so the result is also held to the memory that the
    /// processes have faulted in.
    pub fn peak_memory(&self) -> Option<u64> {
        let peak: u64 = self
            .memory_file("memory.max_usage_in_bytes", "memory.peak")?
            .parse()
            .ok()?;
        let stat = read(self.memory.as_ref()?, "memory.stat");
        let count = |v1_name, v2_name| {
            value_of(&stat, v1_name)
                .or_else(|| value_of(&stat, v2_name))
                .unwrap_or(0)
        };
        let small_pages = count("total_pgfault", "pgfault").saturating_mul(rustix::param::page_size() as u64);
        let huge_pages = value_of(&stat, "thp_fault_alloc")
            .unwrap_or(0)
            .saturating_mul(HUGE_PAGE);
        Some(
            peak.saturating_sub(count("total_cache", "file"))
                .min(small_pages.saturating_add(huge_pages)),
        )
    }

    fn memory_file(&self, v1_name: &str, v2_name: &str) -> Option<String> {
        Some(read(
            self.memory.as_ref()?,
            if self.memory == self.unified { v2_name } else { v1_name },
        ))
    }
}

/// The number on the line `NAME NUMBER`.
fn value_of(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_lack_of_memory_is_reported_only_after_a_kill() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().to_owned();
        fs::write(
            path.join("memory.oom_control"),
            "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n",
        )
        .unwrap();
        fs::write(path.join("memory.events"), "oom 1\noom_kill 2\n").unwrap();
        let version_1 = CgroupCounters {
            unified: None,
            memory: Some(path.clone()),
            memory_limit: Some(64 << 20),
        };
        assert_eq!(version_1.out_of_memory_message(), None);
        let version_2 = CgroupCounters {
            unified: Some(path),
            ..version_1
        };
        assert!(version_2.out_of_memory_message().unwrap().contains("may use 64M"));
    }

    #[test]
    fn the_peak_leaves_out_the_page_cache() {
        const MIB: u64 = 1 << 20;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().to_owned();
        let counters = CgroupCounters {
            unified: Some(path.clone()),
            memory: Some(path.clone()),
            memory_limit: None,
        };
        assert_eq!((counters.peak_memory(), counters.cpu_time()), (None, None));
        fs::write(path.join("cpu.stat"), "usage_usec 1500000\nuser_usec 1\n").unwrap();
        fs::write(path.join("memory.peak"), format!("{}\n", 900 * MIB)).unwrap();
        let peak = |cache: u64, huge_pages: u64| {
            let stat = format!("file_mapped 1\nfile {cache}\npgfault 0\nthp_fault_alloc {huge_pages}\n");
            fs::write(path.join("memory.stat"), stat).unwrap();
            counters.peak_memory().unwrap()
        };
        assert_eq!([peak(800 * MIB, 1000), peak(0, 50)], [100 * MIB; 2]);
        assert_eq!(counters.cpu_time(), Some(Duration::from_millis(1500)));
    }
}
