// SPDX-License-Identifier: MPL-2.0
//! The context, which owns libzmq's I/O thread and creates sockets.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::retry;
use crate::{Error, Socket, ffi};

/// The major, minor and patch version of the libzmq in use.
pub fn version() -> (i32, i32, i32) {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    ffi::zmq_version(&mut major, &mut minor, &mut patch);
    (major, minor, patch)
}

/// A shared handle to a libzmq context. Its threads start with the first socket.
///
/// Sockets hold a handle too. Dropping the last one waits until closed sockets have sent what they hold, for at most
/// their linger time.
#[derive(Clone, Debug)]
pub struct Context(Arc<RawContext>);

#[derive(Debug)]
struct RawContext(NonNull<c_void>);

// SAFETY: libzmq's contexts are thread-safe.
unsafe impl Send for RawContext {}
// SAFETY: as above.
unsafe impl Sync for RawContext {}

impl Context {
    pub fn new() -> Result<Self, Error> {
        let raw = NonNull::new(ffi::zmq_ctx_new()).ok_or_else(Error::last)?;
        Ok(Self(Arc::new(RawContext(raw))))
    }

    /// A ROUTER socket. The first frame of each message, sent or received, is the peer's routing id. A message for an
    /// unknown peer or a full queue is an error, never dropped (`ZMQ_ROUTER_MANDATORY`).
    pub fn router(&self) -> Result<Socket, Error> {
        let socket = Socket::new(self, ffi::ROUTER)?;
        socket.set_int(ffi::ROUTER_MANDATORY, 1)?;
        Ok(socket)
    }

    /// A DEALER socket.
    pub fn dealer(&self) -> Result<Socket, Error> {
        Socket::new(self, ffi::DEALER)
    }

    pub(crate) fn raw(&self) -> *mut c_void {
        self.0.0.as_ptr()
    }
}

impl Drop for RawContext {
    fn drop(&mut self) {
        // SAFETY: the context is live, and every socket is closed, since each held a handle.
        let _ = retry(|| unsafe { ffi::zmq_ctx_term(self.0.as_ptr()) });
    }
}
