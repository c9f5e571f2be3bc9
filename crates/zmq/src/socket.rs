// SPDX-License-Identifier: MPL-2.0
//! Sockets: binding, connecting, and whole messages in and out.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;

use crate::error::retry;
use crate::{Context, Error, Frame, SendError, SocketMonitor, ffi};

/// A socket. Set its options before it binds or connects. Unlike libzmq's default, it does not linger when dropped.
#[derive(Debug)]
pub struct Socket {
    raw: NonNull<c_void>,
    fd: RawFd,
    /// The socket owns its monitor, because libzmq's I/O thread would block if it sent an event to a monitor that was
    /// dropped.
    pub(crate) monitor: Option<Box<SocketMonitor>>,
    context: Context,
}

// SAFETY: a socket may move between threads. It may not be shared by them, and it is not `Sync`.
unsafe impl Send for Socket {}

/// Whether a socket can receive or send without blocking (`ZMQ_EVENTS`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
}

impl Socket {
    pub(crate) fn new(context: &Context, kind: c_int) -> Result<Self, Error> {
        // SAFETY: the context is live.
        let raw = NonNull::new(unsafe { ffi::zmq_socket(context.raw(), kind) }).ok_or_else(Error::last)?;
        let mut socket = Self {
            raw,
            fd: -1,
            monitor: None,
            context: context.clone(),
        };
        socket.set_int(ffi::LINGER, 0)?;
        socket.fd = socket.get_int(ffi::FD)?;
        Ok(socket)
    }

    /// Listens at `endpoint`, and returns the endpoint as bound: with the port chosen for `tcp://HOST:*`.
    pub fn bind(&self, endpoint: &str) -> Result<String, Error> {
        let endpoint = c_string(endpoint)?;
        // SAFETY: the socket is live and the string outlives the call.
        retry(|| unsafe { ffi::zmq_bind(self.raw(), endpoint.as_ptr()) })?;
        let mut bound = [0; 1024];
        self.get(ffi::LAST_ENDPOINT, &mut bound)?;
        Ok(CStr::from_bytes_until_nul(&bound)
            .map_err(|_| Error::INVALID)?
            .to_string_lossy()
            .into_owned())
    }

    /// Starts to connect to `endpoint`. libzmq keeps trying, and connects again after a loss.
    pub fn connect(&self, endpoint: &str) -> Result<(), Error> {
        let endpoint = c_string(endpoint)?;
        // SAFETY: the socket is live and the string outlives the call.
        retry(|| unsafe { ffi::zmq_connect(self.raw(), endpoint.as_ptr()) })
    }

    /// Queues a copy of the frames as one message.
    pub fn send<F: AsRef<[u8]>>(&self, frames: impl IntoIterator<Item = F>) -> Result<(), SendError> {
        let mut frames = frames.into_iter().peekable();
        while let Some(frame) = frames.next() {
            let frame = frame.as_ref();
            let flags = ffi::DONTWAIT | if frames.peek().is_some() { ffi::SNDMORE } else { 0 };
            // SAFETY: the socket is live, and libzmq copies `frame` before it returns.
            retry(|| unsafe { ffi::zmq_send(self.raw(), frame.as_ptr().cast(), frame.len(), flags) })?;
        }
        Ok(())
    }

    /// Replaces the contents of `frames` with the next message. Returns false, with `frames` empty, if none waits.
    pub fn recv(&self, frames: &mut Vec<Frame>) -> Result<bool, Error> {
        frames.clear();
        loop {
            let mut frame = Frame::empty();
            // SAFETY: the socket is live and the frame initialized.
            match retry(|| unsafe { ffi::zmq_msg_recv(frame.raw(), self.raw.as_ptr(), ffi::DONTWAIT) }) {
                // Messages arrive whole, so only the first frame can be missing.
                Err(error) if error.errno() == libc::EAGAIN && frames.is_empty() => return Ok(false),
                result => result?,
            }
            let more = frame.more();
            frames.push(frame);
            if !more {
                return Ok(true);
            }
        }
    }

    /// Whether the socket can receive or send now. This also rearms its descriptor.
    pub fn events(&self) -> Result<Readiness, Error> {
        let events = self.get_int(ffi::EVENTS)?;
        Ok(Readiness {
            readable: events & ffi::POLLIN != 0,
            writable: events & ffi::POLLOUT != 0,
        })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn raw(&self) -> *mut c_void {
        self.raw.as_ptr()
    }

    pub(crate) fn set(&self, option: c_int, value: &[u8]) -> Result<(), Error> {
        // SAFETY: the socket is live, and libzmq reads no more than `value.len()` bytes, at any alignment.
        retry(|| unsafe { ffi::zmq_setsockopt(self.raw(), option, value.as_ptr().cast(), value.len()) })
    }

    pub(crate) fn set_int(&self, option: c_int, value: c_int) -> Result<(), Error> {
        self.set(option, &value.to_ne_bytes())
    }

    fn get<T: Copy>(&self, option: c_int, value: &mut [T]) -> Result<(), Error> {
        let mut len = size_of_val(value);
        // SAFETY: the socket is live, libzmq writes no more than `len` bytes, and both callers pass plain integers.
        retry(|| unsafe { ffi::zmq_getsockopt(self.raw(), option, value.as_mut_ptr().cast(), &mut len) })
    }

    fn get_int(&self, option: c_int) -> Result<c_int, Error> {
        let mut value = [0];
        self.get(option, &mut value)?;
        Ok(value[0])
    }
}

pub(crate) fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::INVALID)
}

/// The descriptor to poll for reading (`ZMQ_FD`). See "Polling" in the crate's documentation.
impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: libzmq keeps the descriptor open until the socket is closed.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.fd
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the socket is live and not used again. A null endpoint stops the monitor, if there is one.
        unsafe {
            ffi::zmq_socket_monitor(self.raw(), std::ptr::null(), 0);
            ffi::zmq_close(self.raw());
        }
    }
}
