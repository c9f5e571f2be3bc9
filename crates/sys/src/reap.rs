// SPDX-License-Identifier: MPL-2.0
//! Collecting children, and adopting and finding the processes that they leave behind.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::LazyLock;

use rustix::process::{WaitId, WaitIdOptions, WaitOptions, getpid, set_child_subreaper, wait, waitid};

use crate::proc_stat::{Field, ProcStat};

const OWN_CHILDREN: &str = "/proc/thread-self/children";
static KERNEL_LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new(OWN_CHILDREN).exists());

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
    if waitid(
        WaitId::All,
        WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT | this_thread,
    )
    .is_err()
    {
        return Vec::new();
    }
    if *KERNEL_LISTS_CHILDREN {
        read_pids(OWN_CHILDREN.as_ref())
    } else {
        children_of(std::process::id())
    }
}

/// The processes of a session. Its id is not used again while it has a member, even if its leader is dead.
pub fn session_members(session: u32) -> Vec<u32> {
    processes_with(Field::Session, session)
}

/// The processes of a process group.
pub fn group_members(group: u32) -> Vec<u32> {
    processes_with(Field::Group, group)
}

/// The value that a variable had when process `pid` started its program.
pub fn initial_variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut entries = environment.split(|byte| *byte == 0);
    entries
        .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        .map(<[u8]>::to_vec)
}

/// Calls `visit` for a process and each of its descendants. It lists the children of a process after visiting it.
pub fn visit_tree(root: u32, mut visit: impl FnMut(u32)) {
    let mut pending = vec![root];
    while let Some(pid) = pending.pop() {
        visit(pid);
        pending.extend(children_of(pid));
    }
}

/// The process group of a process.
pub fn group_of(pid: u32) -> Option<u32> {
    ProcStat::of(pid)?.number(Field::Group)?.try_into().ok()
}

/// Whether a signal has stopped a process.
pub fn is_stopped(pid: u32) -> bool {
    ProcStat::of(pid).is_some_and(|stat| stat.is_stopped())
}

fn children_of(pid: u32) -> Vec<u32> {
    if !*KERNEL_LISTS_CHILDREN {
        return processes_with(Field::Parent, pid);
    }
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads
        .flat_map(|thread| read_pids(&thread.path().join("children")))
        .collect()
}

fn read_pids(path: &Path) -> Vec<u32> {
    fs::read_to_string(path)
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok())
        .collect()
}

fn processes_with(field: Field, value: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| ProcStat::of(*pid).and_then(|stat| stat.number(field)) == Some(value.into()))
        .collect()
}
