// SPDX-License-Identifier: MPL-2.0
//! libmunge, opened when it is first needed, so that an instance without guests runs where it is not installed.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

use ferroflux_format::UserId;
use libloading::Library;

use crate::SignError;

/// In a setuid program the loader looks for this only in the system's directories.
const NAME: &str = "libmunge.so.2";

const OPTION_ENCODE_TIME: c_int = 6;
const OPTION_SOCKET: c_int = 8;

const SUCCESS: c_int = 0;
/// MUNGE's error codes for an expired and a replayed credential. Neither is an error here: MUNGE's own time to live is
/// only minutes, and each node decodes a job's credential more than once. The terms of J limit its use instead.
const EXPIRED: c_int = 15;
const REPLAYED: c_int = 17;

type Handle = *mut c_void;
type MungeAccess = unsafe extern "C" fn(Handle, c_int, ...) -> c_int;

struct Functions {
    create: unsafe extern "C" fn() -> Handle,
    destroy: unsafe extern "C" fn(Handle),
    set: MungeAccess,
    get: MungeAccess,
    describe: unsafe extern "C" fn(Handle) -> *const c_char,
    encode: unsafe extern "C" fn(*mut *mut c_char, Handle, *const c_void, c_int) -> c_int,
    decode: unsafe extern "C" fn(*const c_char, Handle, *mut *mut c_void, *mut c_int, *mut u32, *mut u32) -> c_int,
    _library: Library,
}

static FUNCTIONS: LazyLock<Result<Functions, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: the library has no initialisers, these are the types that munge.h declares, and it is never closed.
    unsafe {
        let library = Library::new(NAME)?;
        Ok(Functions {
            create: *library.get("munge_ctx_create")?,
            destroy: *library.get("munge_ctx_destroy")?,
            set: *library.get("munge_ctx_set")?,
            get: *library.get("munge_ctx_get")?,
            describe: *library.get("munge_ctx_strerror")?,
            encode: *library.get("munge_encode")?,
            decode: *library.get("munge_decode")?,
            _library: library,
        })
    }
});

/// The contents of a credential that MUNGE has verified.
pub struct Credential {
    pub user: UserId,
    /// When it was made, in seconds since the epoch.
    pub made: u64,
    pub payload: Vec<u8>,
}

/// A MUNGE context, for one call to the daemon.
pub struct Munge {
    functions: &'static Functions,
    handle: Handle,
}

impl Munge {
    pub fn new(socket: Option<&str>) -> Result<Munge, SignError> {
        let missing = |error| SignError::Munge(format!("can't load {NAME}, so is MUNGE installed? {error}"));
        let functions = FUNCTIONS.as_ref().map_err(missing)?;
        // SAFETY: it takes nothing.
        let handle = unsafe { (functions.create)() };
        if handle.is_null() {
            return Err(SignError::Munge("out of memory".into()));
        }
        let munge = Munge { functions, handle };
        if let Some(socket) = socket {
            let socket = CString::new(socket).or(Err(SignError::Munge("its socket's path has a NUL".into())))?;
            // SAFETY: this option takes a string, and copies it.
            munge.check(unsafe { (functions.set)(handle, OPTION_SOCKET, socket.as_ptr()) })?;
        }
        Ok(munge)
    }

    /// Makes a credential of the effective user.
    pub fn encode<const LENGTH: usize>(self, payload: &[u8; LENGTH]) -> Result<String, SignError> {
        let mut text = ptr::null_mut();
        // SAFETY: the payload is that long. On success `text` is a string from malloc, which is ours to free.
        unsafe {
            self.check((self.functions.encode)(
                &mut text,
                self.handle,
                payload.as_ptr().cast(),
                LENGTH as c_int,
            ))?;
            let credential = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            Ok(credential)
        }
    }

    pub fn decode(self, credential: &[u8]) -> Result<Credential, SignError> {
        let credential = CString::new(credential).or(Err(SignError::Signature))?;
        let (mut data, mut length, mut user, mut group) = (ptr::null_mut(), 0, u32::MAX, u32::MAX);
        // SAFETY: the results are written to our variables. `data` is null, or `length` bytes from malloc that are
        // ours to free, whatever the outcome.
        let (outcome, payload) = unsafe {
            let decode = self.functions.decode;
            let outcome = decode(
                credential.as_ptr(),
                self.handle,
                &mut data,
                &mut length,
                &mut user,
                &mut group,
            );
            let length = usize::try_from(length).unwrap_or(0);
            let payload = if data.is_null() {
                Vec::new()
            } else {
                slice::from_raw_parts(data.cast(), length).to_vec()
            };
            libc::free(data);
            (outcome, payload)
        };
        self.check(if matches!(outcome, EXPIRED | REPLAYED) {
            SUCCESS
        } else {
            outcome
        })?;
        let mut made: libc::time_t = 0;
        // SAFETY: this option writes a `time_t`.
        self.check(unsafe { (self.functions.get)(self.handle, OPTION_ENCODE_TIME, &raw mut made) })?;
        Ok(Credential {
            user: UserId(user),
            made: made.try_into().unwrap_or(0),
            payload,
        })
    }

    fn check(&self, outcome: c_int) -> Result<(), SignError> {
        if outcome == SUCCESS {
            return Ok(());
        }
        // SAFETY: the result is null, or a string that lasts until the next call with this handle.
        let text = unsafe {
            let text = (self.functions.describe)(self.handle);
            (!text.is_null()).then(|| CStr::from_ptr(text))
        };
        Err(SignError::Munge(text.map_or_else(
            || format!("error {outcome}"),
            |text| text.to_string_lossy().into(),
        )))
    }
}

impl Drop for Munge {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.functions.destroy)(self.handle) }
    }
}
