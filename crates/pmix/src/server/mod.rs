// SPDX-License-Identifier: MPL-2.0
//! The server of libpmix, for the tasks of one job on one node.
//!
//! libpmix speaks the protocol and keeps the data. It calls its host for what only the host can do, and each such call
//! becomes a [`Request`]. Its state is global, so a process can start one server, which runs until the process ends.
#![allow(unsafe_code)]

mod callbacks;
mod job;
mod socket;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, io, ptr};

use crate::abi::{Info, Proc, Status, Value};
use crate::{Library, PmixError};
pub use callbacks::{Acknowledgement, Fence, Refusal, Request};
pub use job::{Job, Node};
pub use socket::EVENT_LOOP_VARIABLES;

/// The namespace of the server itself, in which it has rank 0. It is part of the address that clients are given.
pub const SERVER_NAMESPACE: &str = "flux-server";

type Init = unsafe extern "C" fn(*mut callbacks::Module, *mut Info, usize) -> Status;
/// With no callback, these two block until they are done.
type RegisterNamespace =
    unsafe extern "C" fn(*const c_char, c_int, *mut Info, usize, *const c_void, *mut c_void) -> Status;
type RegisterClient =
    unsafe extern "C" fn(*const Proc, libc::uid_t, libc::gid_t, *mut c_void, *const c_void, *mut c_void) -> Status;

/// A running server.
pub struct Server(());

impl Server {
    /// Starts the server, which keeps its files in `directory`. That must be the working directory, and closed to
    /// other users. The process must have been started with [`EVENT_LOOP_VARIABLES`].
    ///
    /// `handler` is called on a thread of libpmix, and must leave each request to another thread to answer.
    pub fn start(
        library: &Library,
        job: &Job,
        directory: &Path,
        handler: impl Fn(Request) + Send + Sync + 'static,
    ) -> Result<Server, PmixError> {
        // Open MPI 4 removes its session directory when it finalizes, so the server's own files must be outside it.
        let sessions = directory.join("sessions");
        fs::create_dir(&sessions).map_err(PmixError::Directory)?;
        let directory = c_string(directory.as_os_str().as_bytes());
        let (host, server_namespace) = (c_string(&job.own_node().name), c_string(SERVER_NAMESPACE));
        let mut module = callbacks::install(job, Box::new(handler));
        let mut settings = [
            Info::new(c"pmix.srv.nspace", Value::string(&server_namespace)),
            Info::new(c"pmix.srv.rank", Value::rank(0)),
            Info::new(c"pmix.srvr.tmpdir", Value::string(&directory)),
            Info::new(c"pmix.sys.tmpdir", Value::string(&directory)),
            Info::new(c"pmix.hname", Value::string(&host)),
            // The server discovers the hardware in any case. This saves each task from doing so again.
            Info::new(c"pmix.srvr.share", Value::bool(true)),
        ];
        let other_listeners = socket::tcp_listeners().map_err(PmixError::Socket)?;
        // SAFETY: this is its type in pmix_server.h. It copies the module and the settings.
        let status = unsafe {
            library.function::<Init>("PMIx_server_init")?(&raw mut module, settings.as_mut_ptr(), settings.len())
        };
        library.check("PMIx_server_init", status)?;
        socket::make_private(&other_listeners).map_err(PmixError::Socket)?;
        register(library, job, &c_string(sessions.as_os_str().as_bytes()))?;
        Ok(Server(()))
    }

    /// Opens a connection, over which the caller relays the bytes of one client. libpmix serves nobody else
    /// until it has that client's greeting, so the caller should have it already.
    pub fn connect(&self) -> io::Result<UnixStream> {
        socket::connect()
    }
}

/// Tells libpmix about the job and about each of its tasks on this node. They keep their files in `directory`.
fn register(library: &Library, job: &Job, directory: &CStr) -> Result<(), PmixError> {
    // SAFETY: these are their types in pmix_server.h.
    let (register_namespace, register_client) = unsafe {
        (
            library.function::<RegisterNamespace>("PMIx_server_register_nspace")?,
            library.function::<RegisterClient>("PMIx_server_register_client")?,
        )
    };
    let (namespace, ranks) = (c_string(&job.namespace), &job.own_node().ranks);
    let status = job.with_keys(directory, |keys| {
        // The name is declared as an array, so it is passed at its full size.
        let name = Proc::new(&namespace, 0);
        let (name, count) = ((&raw const name).cast(), ranks.len() as c_int);
        // SAFETY: it has copied the keys when it returns.
        unsafe { register_namespace(name, count, keys.as_mut_ptr(), keys.len(), ptr::null(), ptr::null_mut()) }
    });
    library.check("PMIx_server_register_nspace", status)?;
    let user = rustix::process::geteuid().as_raw();
    for &rank in ranks {
        let task = Proc::new(&namespace, rank);
        // SAFETY: it copies the name.
        let status = unsafe { register_client(&task, user, job.group, ptr::null_mut(), ptr::null(), ptr::null_mut()) };
        library.check("PMIx_server_register_client", status)?;
    }
    Ok(())
}

/// The text up to its first NUL, which is what C would read.
fn c_string(text: impl AsRef<[u8]>) -> CString {
    let before_nul = text.as_ref().split(|byte| *byte == 0).next();
    CString::new(before_nul.unwrap_or_default()).unwrap_or_default()
}
