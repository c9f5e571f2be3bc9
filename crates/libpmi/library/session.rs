// SPDX-License-Identifier: MPL-2.0
//! The code that both libraries share: the process's one connection, and C's strings and out-parameters.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::FromRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferroflux_pmi::{Client, ClientError, Code, LaunchEnvironment, Singleton, mapping};

/// A pointer to a result. It may be null, and what it points to need not be initialized.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub type Status<T = ()> = Result<T, Code>;

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

pub struct Session {
    pub client: Client<Stream>,
    pub rank: u32,
    pub size: u32,
    pub spawned: bool,
}

pub enum Stream {
    /// It is never closed, so that the program can initialize PMI again.
    Launcher(ManuallyDrop<File>),
    Alone(Box<Singleton>),
}

impl Session {
    fn open() -> Result<Self, ClientError> {
        let Some(LaunchEnvironment {
            fd,
            rank,
            size,
            spawned,
        }) = LaunchEnvironment::from_env()?
        else {
            let client = Client::init(Stream::Alone(Box::default()))?;
            return Ok(Self {
                client,
                rank: 0,
                size: 1,
                spawned: false,
            });
        };
        // SAFETY: the launcher left this descriptor for us, and it is only read and written.
        let socket = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
        Ok(Self {
            client: Client::init(Stream::Launcher(socket))?,
            rank,
            size,
            spawned,
        })
    }

    /// The ranks on this node.
    pub fn clique(&mut self) -> Status<Vec<u32>> {
        let placement = self.client.get(mapping::KEY)?.unwrap_or_default();
        Ok(mapping::clique(&placement, self.rank, self.size))
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Launcher(socket) => socket.read(buffer),
            Self::Alone(server) => server.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Launcher(socket) => socket.write(bytes),
            Self::Alone(server) => server.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn lock() -> MutexGuard<'static, Option<Session>> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value that a C function returns.
pub fn status(work: impl FnOnce() -> Status) -> c_int {
    work().err().map_or(0, |code| code.0)
}

/// Runs `work` on the connection, if PMI is initialized.
pub fn with<T>(work: impl FnOnce(&mut Session) -> Status<T>) -> Status<T> {
    work(lock().as_mut().ok_or(Code::INIT)?)
}

/// The body of a C function that needs the connection.
pub fn call(work: impl FnOnce(&mut Session) -> Status) -> c_int {
    status(|| with(work))
}

/// Connects, unless that is done. A failure is printed, since its code alone says too little.
pub fn init() -> Status {
    let mut session = lock();
    if session.is_none() {
        match Session::open() {
            Ok(opened) => *session = Some(opened),
            Err(error) => {
                complain(&format!("libpmi: {error}"));
                return Err(error.into());
            }
        }
    }
    Ok(())
}

pub fn is_initialized() -> bool {
    lock().is_some()
}

pub fn finalize() -> Status {
    Ok(lock().take().ok_or(Code::INIT)?.client.finalize()?)
}

/// Prints `message`, asks the launcher to end the program, and exits.
pub fn abort(exit_code: c_int, message: &str) -> ! {
    complain(message);
    // Another thread may hold the connection for as long as a barrier lasts.
    if let Ok(mut session) = SESSION.try_lock()
        && let Some(session) = session.as_mut()
    {
        let _ = session.client.abort(exit_code, message);
    }
    std::process::exit(exit_code)
}

pub fn complain(message: &str) {
    if !message.is_empty() {
        let _ = io::stderr().write_all(format!("{}\n", message.trim_end()).as_bytes());
    }
}

pub fn set(out: Out<c_int>, value: impl TryInto<c_int>) -> Status {
    out.ok_or(Code::INVALID_ARG)?
        .write(value.try_into().map_err(|_| Code::FAIL)?);
    Ok(())
}

/// A string argument. Only [`Text::get`] can look inside, and C alone makes these: each is null or ends in a NUL.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// The string, or `invalid` if it is null or not UTF-8.
    pub fn get(&self, invalid: Code) -> Status<&str> {
        if self.0.is_null() {
            return Err(invalid);
        }
        // SAFETY: the C caller passed a string that lasts for the call, as this value does.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| invalid)
    }
}

/// Copies `text` and a NUL into a caller's buffer, whole or not at all.
///
/// # Safety
/// `buffer` is null or has room for `length` bytes.
pub unsafe fn copy_out(text: &str, buffer: *mut c_char, length: c_int) -> Status {
    if buffer.is_null() {
        return Err(Code::INVALID_ARG);
    }
    if !usize::try_from(length).is_ok_and(|length| text.len() < length) {
        return Err(Code::INVALID_LENGTH);
    }
    // SAFETY: the text and its NUL fit, as just checked.
    unsafe {
        buffer.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), text.len());
        buffer.add(text.len()).write(0);
    }
    Ok(())
}

/// Defines optional functions that fail with no effect. They read no argument, so C's conventions let them take any.
macro_rules! unsupported {
    ($($name:ident),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> std::ffi::c_int {
            ferroflux_pmi::Code::FAIL.0
        }
    )+};
}
pub(crate) use unsupported;
