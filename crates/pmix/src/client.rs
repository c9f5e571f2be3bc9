// SPDX-License-Identifier: MPL-2.0
//! A PMIx client: a process that a launcher has started, and that exchanges strings with the others.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::abi::{GLOBAL_SCOPE, Info, Proc, Status, Value, WILDCARD_RANK};
use crate::{Library, PmixError};

// The types of the functions, from pmix.h.
type Init = unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> Status;
type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status;
type Commit = unsafe extern "C" fn() -> Status;
type Fence = unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> Status;
type Get = unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value<'static>) -> Status;
type Finalize = unsafe extern "C" fn(*const Info, usize) -> Status;

/// How long a get waits for a key that its process has not put.
const GET_TIMEOUT_SECONDS: i32 = 60;

/// A connection to the server that the `PMIX_*` variables name. It is meant for a process that exits soon: the library
/// starts threads and sets variables, and the values that it returns are never freed.
pub struct Client {
    library: Library,
    own: Proc,
}

impl Client {
    pub fn connect(library: Library) -> Result<Client, PmixError> {
        let mut own = Proc::new(c"", 0);
        // SAFETY: this is its type, and it only fills in `own`.
        let status = unsafe { library.function::<Init>("PMIx_Init")?(&raw mut own, ptr::null_mut(), 0) };
        library.check("PMIx_Init", status)?;
        Ok(Client { library, own })
    }

    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    /// The number of processes that the launcher has started.
    pub fn size(&self) -> Result<Option<u32>, PmixError> {
        Ok(self.value(WILDCARD_RANK, c"pmix.job.size")?.and_then(Value::as_u32))
    }

    /// Sets a key of this process, which the others can get after the next fence.
    pub fn put(&self, key: &CStr, text: &CStr) -> Result<(), PmixError> {
        let mut value = Value::string(text);
        // SAFETY: this is its type, and it copies the key and the value.
        let status = unsafe { self.library.function::<Put>("PMIx_Put")?(GLOBAL_SCOPE, key.as_ptr(), &raw mut value) };
        self.library.check("PMIx_Put", status)?;
        // SAFETY: this is its type.
        let status = unsafe { self.library.function::<Commit>("PMIx_Commit")?() };
        self.library.check("PMIx_Commit", status)
    }

    /// Waits until every process has called this, and brings their keys to this node.
    pub fn fence(&self) -> Result<(), PmixError> {
        let everyone = Proc::new(self.own.namespace(), WILDCARD_RANK);
        let collect = Info::new(c"pmix.collect", Value::bool(true));
        // SAFETY: this is its type, and each pointer is to one item that outlasts the call.
        let status =
            unsafe { self.library.function::<Fence>("PMIx_Fence")?(&raw const everyone, 1, &raw const collect, 1) };
        self.library.check("PMIx_Fence", status)
    }

    /// The string that the process `rank` has put under `key`, if it has.
    pub fn get(&self, rank: u32, key: &CStr) -> Result<Option<&'static CStr>, PmixError> {
        Ok(self.value(rank, key)?.and_then(Value::as_string))
    }

    fn value(&self, rank: u32, key: &CStr) -> Result<Option<&'static Value<'static>>, PmixError> {
        let process = Proc::new(self.own.namespace(), rank);
        let timeout = Info::new(c"pmix.timeout", Value::int(GET_TIMEOUT_SECONDS));
        let mut value = ptr::null_mut();
        // SAFETY: this is its type, and each pointer is to one item that outlasts the call.
        let status = unsafe {
            let get = self.library.function::<Get>("PMIx_Get")?;
            get(&raw const process, key.as_ptr(), &raw const timeout, 1, &raw mut value)
        };
        if status == Status::NOT_FOUND {
            return Ok(None);
        }
        self.library.check("PMIx_Get", status)?;
        // SAFETY: after a success the value is the caller's, and nothing frees it.
        Ok(unsafe { value.as_ref() })
    }

    /// Disconnects. A launcher takes a process that exits without this for one that has failed.
    pub fn finalize(self) -> Result<(), PmixError> {
        // SAFETY: this is its type.
        let status = unsafe { self.library.function::<Finalize>("PMIx_Finalize")?(ptr::null(), 0) };
        self.library.check("PMIx_Finalize", status)
    }
}
