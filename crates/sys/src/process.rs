// SPDX-License-Identifier: MPL-2.0
//! Facts that the kernel has about a process: the peer of a socket, its ancestors, and this process's own resource use.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use crate::proc_stat::{Field, ProcStat};

/// The process at the other end of a local socket, when it connected.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Its id, or zero if it is in a namespace that we cannot see.
    pub pid: u32,
    /// Its effective user.
    pub uid: u32,
}

/// Asks the kernel who is at the other end of a local socket.
pub fn peer_of(socket: impl AsFd) -> io::Result<Peer> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: u32::MAX,
    };
    let (socket, mut length) = (socket.as_fd().as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `peer`.
    match unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    } {
        0 => Ok(Peer {
            pid: peer.pid.cast_unsigned(),
            uid: peer.uid,
        }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The answer of getrusage(2) for `who`, such as `libc::RUSAGE_THREAD`.
pub fn usage(who: i32) -> io::Result<libc::rusage> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: the structure is read only after the kernel has filled it.
    unsafe {
        match libc::getrusage(who, usage.as_mut_ptr()) {
            0 => Ok(usage.assume_init()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The parent of a process, that one's parent, and so on.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent_of = |pid: &u32| {
        u32::try_from(ProcStat::of(*pid)?.number(Field::Parent)?)
            .ok()
            .filter(|pid| *pid > 0)
    };
    std::iter::successors(parent_of(&pid), parent_of)
}
