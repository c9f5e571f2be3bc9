// SPDX-License-Identifier: MPL-2.0
//! One received frame, in libzmq's own buffer.

use std::ops::Deref;
use std::{fmt, ptr, slice};

use crate::ffi;

/// A frame of a received message. It can own a `Bytes` (`Bytes::from_owner`), which saves copying a large payload. A
/// small frame may share, and keep alive, a receive buffer of 8 KiB.
pub struct Frame(ffi::Msg);

impl Frame {
    pub(crate) fn empty() -> Self {
        let mut msg = ffi::Msg([0; 64]);
        // SAFETY: `msg` has the size and alignment of a `zmq_msg_t`. This call cannot fail. A message holds no pointer
        // into itself (libzmq copies them bytewise through its pipes), so it may be moved afterwards.
        unsafe { ffi::zmq_msg_init(&mut msg) };
        Self(msg)
    }

    pub(crate) fn raw(&mut self) -> *mut ffi::Msg {
        &mut self.0
    }

    /// Whether another frame of the same message follows.
    pub(crate) fn more(&self) -> bool {
        // SAFETY: the message is initialized.
        unsafe { ffi::zmq_msg_more(&self.0) != 0 }
    }
}

impl Deref for Frame {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the message is initialized, and neither call changes it. Its data lives as long as it does.
        unsafe {
            match ffi::zmq_msg_size(&self.0) {
                0 => &[],
                len => slice::from_raw_parts(ffi::zmq_msg_data(ptr::from_ref(&self.0).cast_mut()).cast(), len),
            }
        }
    }
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame(\"{}\")", self.escape_ascii())
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: the message is initialized and not used again. Its buffer's count is atomic, so any thread may do this.
        unsafe { ffi::zmq_msg_close(&mut self.0) };
    }
}
