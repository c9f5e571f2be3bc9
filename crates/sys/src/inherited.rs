// SPDX-License-Identifier: MPL-2.0
//! Descriptors that the parent process left open and named by number, such as `PMI_FD`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Returns a duplicate of the descriptor `fd`, and keeps both from programs that this process starts.
///
/// The original stays open, since a number from outside could as well name a descriptor that something here owns.
pub fn claim(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: neither call touches memory or closes anything, and the duplicate is new, so nothing else owns it.
    unsafe {
        match libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) {
            -1 => Err(io::Error::last_os_error()),
            duplicate => {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                Ok(OwnedFd::from_raw_fd(duplicate))
            }
        }
    }
}
