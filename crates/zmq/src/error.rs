// SPDX-License-Identifier: MPL-2.0
//! The errors of libzmq's calls.

use std::ffi::{CStr, c_int};
use std::{fmt, io};

use crate::ffi;

/// An error number from libzmq: the system's, or one of the few that libzmq adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(c_int);

impl Error {
    pub(crate) const INVALID: Self = Self(libc::EINVAL);

    pub(crate) fn last() -> Self {
        Self(ffi::zmq_errno())
    }

    /// The error number, such as `EADDRINUSE`.
    pub fn errno(self) -> i32 {
        self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: `zmq_strerror` returns a string for any number, valid until this thread calls it again.
        let text = unsafe { CStr::from_ptr(ffi::zmq_strerror(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.0).kind(), error)
    }
}

/// Why a message was not queued. No part of it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// The queue is at its high-water mark, or a DEALER has nowhere to queue.
    #[error("the peer's queue is full")]
    Full,
    /// A ROUTER has no peer with the routing id in the first frame.
    #[error("the peer is not connected")]
    Unreachable,
    #[error(transparent)]
    Other(Error),
}

impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        match error.0 {
            libc::EAGAIN => Self::Full,
            libc::EHOSTUNREACH => Self::Unreachable,
            _ => Self::Other(error),
        }
    }
}

/// Makes a call that returns -1 on failure, again if a signal interrupted it.
pub(crate) fn retry(mut call: impl FnMut() -> c_int) -> Result<(), Error> {
    while call() < 0 {
        let error = Error::last();
        if error.0 != libc::EINTR {
            return Err(error);
        }
    }
    Ok(())
}
