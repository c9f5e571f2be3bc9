// SPDX-License-Identifier: MPL-2.0
//! The functions that libpmix calls in its host. Each copies its arguments into a [`Request`].
//!
//! They run on the thread of libpmix, and versions 4 and 5 deadlock if a request is answered on that thread.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::Job;
use crate::abi::{self, Info, Proc, Status, WILDCARD_RANK};

/// Something that a task has done, or asks of the host.
pub enum Request {
    /// A process of the task with this rank has called `PMIx_Init`.
    Connected(u32),
    /// A process of the task with this rank waits in `PMIx_Finalize`.
    Finalized(u32, Acknowledgement),
    /// The job is to be ended. The task gets no answer, and so waits until then. If it exited, its peers might abort
    /// too, and one of their codes might be the first to arrive.
    Abort { rank: u32, exit_code: i32, message: String },
    /// Text for the user, such as the help messages of Open MPI.
    Log {
        rank: u32,
        text: Vec<u8>,
        done: Acknowledgement,
    },
    /// All tasks of this node are in a fence of the whole job, with these bytes.
    Fence(Vec<u8>, Fence),
    /// Tasks want to form a group, which is not supported.
    Group(Refusal),
}

type Done = unsafe extern "C" fn(Status, *mut c_void);
type Release = unsafe extern "C" fn(*mut c_void);
type FenceDone = unsafe extern "C" fn(Status, *const u8, usize, *mut c_void, Release, *mut c_void);
type GroupDone = unsafe extern "C" fn(Status, *const Info, usize, *mut c_void, Option<Release>, *mut c_void);

/// The answer to a request that has no result.
pub struct Acknowledgement {
    callback: Option<Done>,
    context: *mut c_void,
}

/// A fence that waits for the other nodes.
pub struct Fence {
    callback: FenceDone,
    context: *mut c_void,
}

/// The answer to a request for a group.
pub struct Refusal {
    callback: GroupDone,
    context: *mut c_void,
}

// SAFETY: libpmix lets any thread call its callbacks.
unsafe impl Send for Acknowledgement {}
// SAFETY: the same.
unsafe impl Send for Fence {}
// SAFETY: the same.
unsafe impl Send for Refusal {}

impl Acknowledgement {
    pub fn send(self) {
        if let Some(callback) = self.callback {
            // SAFETY: libpmix gave the two together, and they are used once.
            unsafe { callback(Status::SUCCESS, self.context) }
        }
    }
}

impl Refusal {
    pub fn send(self) {
        // SAFETY: libpmix gave the callback with its context, and there are no results to release.
        unsafe {
            (self.callback)(
                Status::NOT_SUPPORTED,
                ptr::null(),
                0,
                self.context,
                None,
                ptr::null_mut(),
            )
        }
    }
}

impl Fence {
    /// Ends the fence. `data` is the bytes of all nodes, this one included, joined in any order.
    pub fn finish(self, data: Vec<u8>) {
        unsafe extern "C" fn release(data: *mut c_void) {
            // SAFETY: this is the box below, which libpmix releases once.
            drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
        }
        let length = data.len();
        let bytes = if length == 0 { ptr::null() } else { data.as_ptr() };
        let owner = Box::into_raw(Box::new(data)).cast();
        // SAFETY: libpmix gave the callback with its context, and the bytes last until it calls `release`.
        unsafe { (self.callback)(Status::SUCCESS, bytes, length, self.context, release, owner) }
    }
}

/// `pmix_server_module_t`: a table of functions, in which null means unsupported. libpmix copies as many as its version
/// has, which is 32 in version 6.1.
pub type Module = [*const (); 64];

struct Host {
    task_count: usize,
    handler: Box<dyn Fn(Request) + Send + Sync>,
}

/// The callbacks have no argument by which they could find it.
static HOST: OnceLock<Host> = OnceLock::new();

/// Makes `handler` take the requests of this process's server.
pub fn install(job: &Job, handler: Box<dyn Fn(Request) + Send + Sync>) -> Module {
    let task_count = job.task_count();
    let is_first = HOST.set(Host { task_count, handler }).is_ok();
    assert!(is_first, "a process can have only one PMIx server");
    let mut module = [ptr::null(); 64];
    module[0] = client_connected as *const ();
    module[1] = client_finalized as *const ();
    module[2] = abort as *const ();
    module[3] = fence as *const ();
    module[8] = spawn as *const ();
    module[17] = log as *const ();
    module[19] = job_control as *const ();
    module[25] = group as *const ();
    module
}

fn host() -> &'static Host {
    HOST.get().expect("libpmix gets the callbacks from `install`")
}

extern "C" fn client_connected(client: &Proc, _object: *mut c_void, _: Option<Done>, _: *mut c_void) -> Status {
    (host().handler)(Request::Connected(client.rank));
    Status::DONE
}

extern "C" fn client_finalized(client: &Proc, _: *mut c_void, callback: Option<Done>, context: *mut c_void) -> Status {
    // Some versions also call this, with no callback, for a client that has gone without finalizing.
    if callback.is_some() {
        (host().handler)(Request::Finalized(client.rank, Acknowledgement { callback, context }));
    }
    Status::SUCCESS
}

/// The client may name the processes to abort, but the whole job ends in any case.
unsafe extern "C" fn abort(
    client: &Proc,
    _object: *mut c_void,
    exit_code: c_int,
    message: *const c_char,
    _targets: *const Proc,
    _target_count: usize,
    _callback: Option<Done>,
    _context: *mut c_void,
) -> Status {
    // SAFETY: the message is null or a string.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    (host().handler)(Request::Abort {
        rank: client.rank,
        exit_code,
        message: message.unwrap_or_default().to_string_lossy().into_owned(),
    });
    Status::SUCCESS
}

unsafe extern "C" fn fence(
    members: *const Proc,
    member_count: usize,
    directives: *const Info,
    directive_count: usize,
    data: *const u8,
    length: usize,
    callback: FenceDone,
    context: *mut c_void,
) -> Status {
    // SAFETY: each array comes with its length, and lasts for this call.
    let (members, directives, data) = unsafe {
        (
            abi::array(members, member_count),
            abi::array(directives, directive_count),
            abi::array(data, length),
        )
    };
    // The nodes of a job have one barrier, in which all of them take part.
    if members.len() != host().task_count && members.iter().all(|member| member.rank != WILDCARD_RANK) {
        return Status::NOT_SUPPORTED;
    }
    // libpmix stops waiting for a client that has died. Such a fence must not succeed.
    let local_status = directives.iter().find(|info| info.key() == c"pmix.loc.col.st");
    if let Some(status) = local_status.and_then(|info| info.value.as_status())
        && status != Status::SUCCESS
    {
        return status;
    }
    (host().handler)(Request::Fence(data.to_vec(), Fence { callback, context }));
    Status::SUCCESS
}

/// Open MPI reports this refusal as an "unknown error", so the cause goes to the task's standard error.
extern "C" fn spawn(
    client: &Proc,
    _directives: *const Info,
    _directive_count: usize,
    _programs: *const c_void,
    _program_count: usize,
    _callback: *const c_void,
    _context: *mut c_void,
) -> Status {
    let text = "flux: MPI_Comm_spawn is not supported. Start all processes as tasks of the job, as \
        `python -m mpi4py.futures` does for an MPIPoolExecutor\n";
    (host().handler)(Request::Log {
        rank: client.rank,
        text: text.into(),
        done: Acknowledgement {
            callback: None,
            context: ptr::null_mut(),
        },
    });
    Status::NOT_SUPPORTED
}

unsafe extern "C" fn log(
    client: &Proc,
    items: *const Info,
    item_count: usize,
    _directives: *const Info,
    _directive_count: usize,
    callback: Option<Done>,
    context: *mut c_void,
) {
    let mut text = Vec::new();
    // SAFETY: the array comes with its length, and lasts for this call.
    for item in unsafe { abi::array(items, item_count) } {
        if [c"pmix.log.stderr", c"pmix.log.stdout"].contains(&item.key()) {
            text.extend(item.value.as_string().unwrap_or_default().to_bytes());
        }
    }
    (host().handler)(Request::Log {
        rank: client.rank,
        text,
        done: Acknowledgement { callback, context },
    });
}

/// libpmix itself removes the files that a client registers for clean-up, but only if its host has this function.
extern "C" fn job_control(
    _client: *const Proc,
    _targets: *const Proc,
    _target_count: usize,
    _directives: *const Info,
    _directive_count: usize,
    _callback: *const c_void,
    _context: *mut c_void,
) -> Status {
    Status::NOT_SUPPORTED
}

/// The refusal must go through the callback. Otherwise libpmix tells only the last task to ask, and the others hang.
extern "C" fn group(
    _operation: c_int,
    _name: *const c_char,
    _members: *const Proc,
    _member_count: usize,
    _directives: *const Info,
    _directive_count: usize,
    callback: GroupDone,
    context: *mut c_void,
) -> Status {
    (host().handler)(Request::Group(Refusal { callback, context }));
    Status::SUCCESS
}
