// SPDX-License-Identifier: MPL-2.0
//! The processor time and memory that child processes use.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::param::{clock_ticks_per_second, page_size};

use crate::proc_stat::{Field, ProcStat};
use crate::reap;

/// The kernel's count of resident pages is approximate, and this process may grow a little while it spawns.
const RSS_TOLERANCE: u64 = 1 << 20;

/// The use of a process and its descendants.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessUsage {
    /// User and system time, summed over the processes.
    pub cpu_time: Duration,
    /// The peak resident memory of the largest process, in bytes.
    pub max_rss: u64,
}

impl ProcessUsage {
    /// The use of a process that has exited, with that of the descendants that were waited for. `parent_rss` is the
    /// result of [`measure_spawns`].
    ///
    /// A child shares its parent's memory until it calls exec, and the kernel counts that toward the child's peak. So
    /// a peak that is no higher than the parent's size is only an upper bound. The pages that the child has touched
    /// are then the better measure.
    pub fn at_exit(usage: &libc::rusage, parent_rss: u64) -> ProcessUsage {
        let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let mut max_rss = usage.ru_maxrss as u64 * 1024;
        if max_rss <= parent_rss + RSS_TOLERANCE {
            let touched = (usage.ru_minflt + usage.ru_majflt) as u64 * page_size() as u64;
            max_rss = max_rss.min(touched);
        }
        ProcessUsage {
            cpu_time: time(usage.ru_utime) + time(usage.ru_stime),
            max_rss,
        }
    }

    /// The use so far of a running process and its descendants.
    pub fn so_far(root: u32) -> ProcessUsage {
        let mut ticks = 0;
        let mut max_rss = 0;
        // A parent is read before its children, so a child that it collects meanwhile is not counted twice.
        reap::visit_tree(root, |pid| {
            let Some(stat) = ProcStat::of(pid) else { return };
            for field in [
                Field::UserTime,
                Field::SystemTime,
                Field::ChildrenUserTime,
                Field::ChildrenSystemTime,
            ] {
                ticks += stat.number(field).unwrap_or(0);
            }
            max_rss = max_rss.max(peak_rss(pid).unwrap_or(0));
        });
        ProcessUsage {
            cpu_time: Duration::from_millis(ticks * 1000 / clock_ticks_per_second()),
            max_rss,
        }
    }
}

fn peak_rss(pid: u32) -> Option<u64> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

/// Calls `spawn`, and also returns the resident size of this process, at which the peak memory of the new children
/// starts. Without this call it would start at the highest size that this process has ever had.
pub fn measure_spawns<T>(spawn: impl FnOnce() -> T) -> (T, u64) {
    /// The command of `clear_refs` that resets the peak, and does nothing else.
    const RESET_PEAK: &[u8] = b"5";
    // The files stay open, so that a launch costs only two system calls more.
    static CLEAR_REFS: LazyLock<Option<File>> = LazyLock::new(|| File::create("/proc/self/clear_refs").ok());
    if let Some(file) = &*CLEAR_REFS {
        let _ = rustix::io::write(file, RESET_PEAK);
    }
    let result = spawn();
    (result, own_rss().unwrap_or(0))
}

fn own_rss() -> Option<u64> {
    static STATM: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());
    let mut buffer = [0; 128];
    let length = STATM.as_ref()?.read_at(&mut buffer, 0).ok()?;
    let pages: u64 = str::from_utf8(&buffer[..length])
        .ok()?
        .split(' ')
        .nth(1)?
        .parse()
        .ok()?;
    Some(pages * page_size() as u64)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;
    use crate::spawn::{Command, SpawnEnvironment, Strings};

    const MIB: u64 = 1 << 20;

    fn peak_of(script: &str) -> u64 {
        let arguments = Strings::from_iter(["sh", "-c", script]);
        let environment = SpawnEnvironment::inherited();
        let (child, parent_rss) = measure_spawns(|| Command::new(&arguments, &environment).spawn().unwrap());
        let pid = WaitId::Pid(Pid::from_raw(child.id().cast_signed()).unwrap());
        waitid(pid, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        let (_, usage) = child.peek().unwrap().unwrap();
        assert!(child.wait().unwrap().success());
        ProcessUsage::at_exit(&usage, parent_rss).max_rss
    }

    #[test]
    fn a_childs_peak_is_not_that_of_its_parent() {
        let held = black_box(vec![1_u8; 64 * MIB as usize]);
        assert!(peak_of(":") < 8 * MIB, "while the parent is large");
        drop(held);
        let peak = peak_of("dd if=/dev/zero of=/dev/null bs=32M count=1 2>/dev/null");
        assert!(
            (32 * MIB..48 * MIB).contains(&peak),
            "{peak} after the parent was large"
        );
    }
}
