// SPDX-License-Identifier: MPL-2.0
//! Collecting children, and adopting and finding the processes that they leave behind.

use std::fs;
use std::io;

use rustix::process::{WaitId, WaitIdOptions, WaitOptions, getpid, set_child_subreaper, wait, waitid};

/// Makes this process the parent of every descendant whose own parent dies.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Collects one of the [`main_thread_children`] that has exited, if there is one, and returns its id.
pub fn reap_main_thread_child() -> Option<u32> {
    let this_thread = WaitOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    let (pid, _) = wait(WaitOptions::NOHANG | this_thread).ok()??;
    Some(pid.as_raw_pid().cast_unsigned())
}

/// The children of the main thread, which must be the caller.
///
/// The kernel gives adopted processes to the main thread, so in a process that spawns only from other threads these are
/// the orphans. When there is none this costs one system call. A kernel that does not list a thread's children yields
/// the children of all threads.
pub fn main_thread_children() -> Vec<u32> {
    let this_thread = WaitIdOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    if waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT | this_thread).is_err()
    {
        return Vec::new();
    }
    match fs::read_to_string("/proc/thread-self/children") {
        Ok(list) => list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect(),
        Err(_) => processes_with(PARENT_FIELD, std::process::id()),
    }
}

/// The processes of a session. Its id is not used again while it has a member, even if its leader is dead.
pub fn session_members(session: u32) -> Vec<u32> {
    processes_with(SESSION_FIELD, session)
}

/// The processes of a process group.
pub fn group_members(group: u32) -> Vec<u32> {
    processes_with(GROUP_FIELD, group)
}

/// The value that a variable had when process `pid` started its program.
pub fn initial_variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut entries = environment.split(|byte| *byte == 0);
    entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")).map(<[u8]>::to_vec)
}

/// Positions in /proc/PID/stat, counted from the field after the command's name.
const PARENT_FIELD: usize = 1;
const GROUP_FIELD: usize = 2;
const SESSION_FIELD: usize = 3;

fn processes_with(field: usize, value: u32) -> Vec<u32> {
    let read_field = |pid: u32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = stat.rsplit(|byte| *byte == b')').next()?;
        str::from_utf8(after_name).ok()?.split_whitespace().nth(field)?.parse::<u32>().ok()
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| read_field(*pid) == Some(value))
        .collect()
}
