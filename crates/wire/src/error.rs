// SPDX-License-Identifier: MPL-2.0
//! The error of a remote procedure call: a Linux error number and optional text (RFC 6).

use std::fmt;
use std::io;

/// An error number, with Linux's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub u32);

macro_rules! errnos {
    ($($name:ident = $value:literal,)*) => {
        impl Errno {
            $(#[doc = concat!("`", stringify!($name), "`")] pub const $name: Errno = Errno($value);)*
        }
    };
}

errnos! {
    EPERM = 1, ENOENT = 2, ESRCH = 3, EINTR = 4, EIO = 5, E2BIG = 7, ECHILD = 10, EAGAIN = 11, EACCES = 13,
    EBUSY = 16, EEXIST = 17, ENOTDIR = 20, EISDIR = 21, EINVAL = 22, EFBIG = 27, ENOSPC = 28, EROFS = 30, EPIPE = 32,
    ERANGE = 34, ENAMETOOLONG = 36, ENOSYS = 38, ENOTEMPTY = 39, ELOOP = 40, ENODATA = 61, EPROTO = 71,
    EOVERFLOW = 75, EMSGSIZE = 90, ENOTSUP = 95, ECONNRESET = 104, ETIMEDOUT = 110, EHOSTUNREACH = 113,
    EALREADY = 114, EDQUOT = 122, ECANCELED = 125,
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = io::Error::from_raw_os_error(self.0.cast_signed()).to_string();
        f.write_str(text.split(" (os error").next().unwrap_or_default())
    }
}

/// Why a request failed. It displays as its text, or as the system's words for its number when it has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The kind of failure.
    pub errno: Errno,
    /// The cause, for people. May be empty.
    pub text: String,
}

impl Error {
    /// An error with a number and a cause.
    pub fn new(errno: Errno, text: impl fmt::Display) -> Self {
        Error {
            errno,
            text: text.to_string(),
        }
    }

    /// `EINVAL`: the request is well formed, but its values are wrong.
    pub fn invalid(text: impl fmt::Display) -> Self {
        Error::new(Errno::EINVAL, text)
    }

    /// `EPROTO`: the message is malformed.
    pub fn protocol(text: impl fmt::Display) -> Self {
        Error::new(Errno::EPROTO, text)
    }

    /// `ENOENT`: what the request names does not exist.
    pub fn not_found(text: impl fmt::Display) -> Self {
        Error::new(Errno::ENOENT, text)
    }

    /// `EPERM`: the caller may not do this.
    pub fn denied(text: impl fmt::Display) -> Self {
        Error::new(Errno::EPERM, text)
    }

    /// Whether this is the `ENODATA` that ends a stream normally.
    pub fn is_end(&self) -> bool {
        self.errno == Errno::ENODATA
    }

    /// The same error, with `doing` as a prefix of its text.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Error::new(self.errno, format_args!("{doing}: {self}"))
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Error {
            errno,
            text: String::new(),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(number) => Errno(number.cast_unsigned()).into(),
            None => Error::new(Errno::EIO, error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.text.is_empty() {
            self.errno.fmt(f)
        } else {
            f.write_str(&self.text)
        }
    }
}

impl std::error::Error for Error {}
