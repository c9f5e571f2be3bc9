// SPDX-License-Identifier: MPL-2.0
//! Reading /proc/PID/stat.

use std::fs;

/// A position in the file, counted from the field after the command's name.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Parent = 1,
    Group = 2,
    Session = 3,
    UserTime = 11,
    SystemTime = 12,
    ChildrenUserTime = 13,
    ChildrenSystemTime = 14,
}

/// The fields after the command's name, which may itself hold spaces and parentheses.
pub(crate) struct ProcStat(String);

impl ProcStat {
    pub fn of(pid: u32) -> Option<ProcStat> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = stat.rsplit(|byte| *byte == b')').next()?;
        Some(ProcStat(str::from_utf8(after_name).ok()?.trim_start().to_owned()))
    }

    pub fn number(&self, field: Field) -> Option<u64> {
        self.0.split(' ').nth(field as usize)?.parse().ok()
    }

    pub fn is_stopped(&self) -> bool {
        self.0.starts_with('T')
    }
}
