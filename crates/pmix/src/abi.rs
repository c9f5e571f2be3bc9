// SPDX-License-Identifier: MPL-2.0
//! The structs and constants of libpmix that Ferroflux uses. They are the same in versions 3 to 6 on 64-bit Linux.
//!
//! The structs are filled here, since the library's own functions for that are not in every version.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::{ptr, slice};

/// `pmix_status_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Status = Status(0);
    pub const NOT_FOUND: Status = Status(-46);
    pub const NOT_SUPPORTED: Status = Status(-47);
    /// The operation has succeeded already, so its callback will not be called.
    pub const DONE: Status = Status(-157);
}

/// `pmix_data_type_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType(pub u16);

impl DataType {
    pub const BOOL: DataType = DataType(1);
    pub const STRING: DataType = DataType(3);
    pub const INT: DataType = DataType(6);
    pub const U16: DataType = DataType(13);
    pub const U32: DataType = DataType(14);
    pub const STATUS: DataType = DataType(20);
    pub const INFO: DataType = DataType(24);
    pub const DATA_ARRAY: DataType = DataType(39);
    pub const RANK: DataType = DataType(40);
}

/// The rank that stands for all processes of a namespace.
pub const WILDCARD_RANK: u32 = u32::MAX - 1;

/// The `pmix_scope_t` of data that all processes may get.
pub const GLOBAL_SCOPE: u8 = 3;

/// `pmix_proc_t`: the name of a process.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Proc {
    namespace: [u8; 256],
    pub rank: u32,
}

impl Proc {
    /// # Panics
    /// If the namespace has over 255 bytes.
    pub fn new(namespace: &CStr, rank: u32) -> Proc {
        Proc {
            namespace: padded(namespace),
            rank,
        }
    }

    pub fn namespace(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.namespace).unwrap_or_default()
    }
}

/// `pmix_value_t`. It borrows the string or array that it points to.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Value<'a> {
    kind: DataType,
    data: ValueData,
    borrowed: PhantomData<&'a ()>,
}

#[repr(C)]
#[derive(Clone, Copy)]
union ValueData {
    flag: u8,
    int: c_int,
    u16: u16,
    u32: u32,
    string: *const c_char,
    array: *const c_void,
    whole: [usize; 3],
}

impl<'a> Value<'a> {
    fn new(kind: DataType, fill: impl FnOnce(&mut ValueData)) -> Value<'a> {
        let mut data = ValueData { whole: [0; 3] };
        fill(&mut data);
        Value {
            kind,
            data,
            borrowed: PhantomData,
        }
    }

    pub fn bool(flag: bool) -> Value<'a> {
        Value::new(DataType::BOOL, |data| data.flag = flag.into())
    }

    pub fn int(number: c_int) -> Value<'a> {
        Value::new(DataType::INT, |data| data.int = number)
    }

    pub fn u16(number: u16) -> Value<'a> {
        Value::new(DataType::U16, |data| data.u16 = number)
    }

    pub fn u32(number: u32) -> Value<'a> {
        Value::new(DataType::U32, |data| data.u32 = number)
    }

    pub fn rank(rank: u32) -> Value<'a> {
        Value::new(DataType::RANK, |data| data.u32 = rank)
    }

    pub fn string(text: &'a CStr) -> Value<'a> {
        Value::new(DataType::STRING, |data| data.string = text.as_ptr())
    }

    pub fn array(array: &'a InfoArray<'a>) -> Value<'a> {
        Value::new(DataType::DATA_ARRAY, |data| data.array = ptr::from_ref(array).cast())
    }

    /// The number, if this is a `u16`, a `u32` or a rank.
    pub fn as_u32(&self) -> Option<u32> {
        // SAFETY: the type says which field is set.
        unsafe {
            match self.kind {
                DataType::U16 => Some(self.data.u16.into()),
                DataType::U32 | DataType::RANK => Some(self.data.u32),
                _ => None,
            }
        }
    }

    /// The status, if this is one.
    pub fn as_status(&self) -> Option<Status> {
        if self.kind != DataType::STATUS {
            return None;
        }
        // SAFETY: the type says which field is set.
        Some(Status(unsafe { self.data.int }))
    }

    /// The text, if this is a string.
    pub fn as_string(&self) -> Option<&'a CStr> {
        // SAFETY: the type says which field is set, and a string is null or lasts for 'a.
        unsafe {
            (self.kind == DataType::STRING && !self.data.string.is_null()).then(|| CStr::from_ptr(self.data.string))
        }
    }
}

/// `pmix_info_t`: a key and its value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Info<'a> {
    key: [u8; 512],
    flags: u32,
    pub value: Value<'a>,
}

impl<'a> Info<'a> {
    /// # Panics
    /// If the key has over 511 bytes.
    pub fn new(key: &CStr, value: Value<'a>) -> Info<'a> {
        Info {
            key: padded(key),
            flags: 0,
            value,
        }
    }

    pub fn key(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.key).unwrap_or_default()
    }
}

/// A `pmix_data_array_t` of [`Info`].
#[repr(C)]
pub struct InfoArray<'a> {
    kind: DataType,
    length: usize,
    items: *const Info<'a>,
}

impl<'a> InfoArray<'a> {
    pub fn new(items: &'a [Info<'a>]) -> InfoArray<'a> {
        InfoArray {
            kind: DataType::INFO,
            length: items.len(),
            items: items.as_ptr(),
        }
    }
}

const _: () = assert!(size_of::<Proc>() == 260 && size_of::<Value>() == 32);
const _: () = assert!(size_of::<Info>() == 552 && size_of::<InfoArray>() == 24);

/// An array that libpmix passes as a pointer and a length. An empty one may be null.
///
/// # Safety
/// Unless it is null, `items` must point to `length` items that last for `'a`.
pub unsafe fn array<'a, T>(items: *const T, length: usize) -> &'a [T] {
    if items.is_null() {
        return &[];
    }
    // SAFETY: the caller has promised it.
    unsafe { slice::from_raw_parts(items, length) }
}

fn padded<const SIZE: usize>(text: &CStr) -> [u8; SIZE] {
    let bytes = text.to_bytes_with_nul();
    let mut field = [0; SIZE];
    field[..bytes.len()].copy_from_slice(bytes);
    field
}
